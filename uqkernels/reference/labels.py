"""A loss's labels as a distribution y over the classes. A hard label is the case of a one-hot y."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .rows import Labels, blank, nan_if_negative, nan_unless, split_at
from .special import never_negative


class SoftLabels(NamedTuple):
    top: Labels  # each row's likeliest class
    unsmoothed: Tensor
    y: Tensor
    complement: Tensor  # 1 − y

    @staticmethod
    def of(target: Tensor, classes: int, ignore_index: int, smoothing: float) -> "SoftLabels":
        if target.is_floating_point():
            valid = (target >= 0).all(-1) & (target.sum(-1) < math.inf)
            counts = (target != 0).any(-1)
            given = blank(counts & valid, target)
            given = given / given.sum(-1, keepdim=True)
            top = Labels(counts, valid, Labels.of(given.argmax(-1), classes, -1).one_hot)
        else:
            top = Labels.of(target, classes, ignore_index)
            given = top.one_hot.double()
        y = (1 - smoothing) * given + smoothing / classes
        # 1 − y multiplies a concentration, which may be large enough to show what the subtraction loses.
        rest = split_at(top.one_hot, y)[1].unsqueeze(-1)
        return SoftLabels(top, given, y, torch.where(top.one_hot, rest, 1 - y))

    def admit(self, logits: Tensor) -> Tensor:
        """Makes the logits of a row with an invalid target NaN, and so their gradient."""
        valid = self.top.in_range | ~self.top.counts
        return nan_unless(valid.reshape(valid.shape + (1,) * (logits.dim() - valid.dim())), logits)

    def cross_entropy(self, p: Tensor) -> Tensor:
        """−Σ y ln p. The likeliest class's term comes from the sum of the others, in case its p is near 1."""
        one_hot = self.top.one_hot
        p_target, p_rest = split_at(one_hot, p)
        others = -(self.y * torch.where(one_hot | (self.y == 0), 1.0, p).log()).sum(-1)
        return never_negative(others + split_at(one_hot, self.y)[0] * torch.log1p(p_rest / p_target))

    def weight(self, class_weight: Tensor | None) -> Tensor | float:
        """The mean of the class weights before smoothing. An invalid row's is 1, to affect no other row."""
        if class_weight is None:
            return 1.0
        weights = torch.where(self.unsmoothed == 0, 0.0, self.unsmoothed * nan_if_negative(class_weight))
        return torch.where(self.top.in_range, weights.sum(-1), 1.0)
