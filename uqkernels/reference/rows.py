"""What the families share: labels, member weights, and rows that are invalid or do not count."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


def nan_unless(valid: Tensor, x: Tensor) -> Tensor:
    """A product, not a selection, so that the gradient is NaN too."""
    return x * torch.where(valid, 1.0, math.nan)


def nan_if_negative(x: Tensor) -> Tensor:
    return nan_unless(x >= 0, x)


def blank(counts: Tensor, x: Tensor) -> Tensor:
    """Puts ones in the rows that do not count, so that nothing they hold reaches a gradient."""
    return torch.where(counts.reshape(counts.shape + (1,) * (x.dim() - counts.dim())), x, 1.0)


def blank_optional(counts: Tensor, x: Tensor | None) -> Tensor | None:
    return None if x is None else blank(counts, x)


class Labels(NamedTuple):
    counts: Tensor
    in_range: Tensor
    one_hot: Tensor

    @staticmethod
    def of(target: Tensor, classes: int, ignore_index: int) -> "Labels":
        in_range = (target >= 0) & (target < classes)
        index = torch.where(in_range, target, 0).unsqueeze(-1)
        return Labels(target != ignore_index, in_range, index == torch.arange(classes, device=target.device))

    def finish(self, loss: Tensor, weight: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        """Each row's weighted loss and its weight in the mean."""
        weighted = nan_unless(self.in_range | ~self.counts, loss * weight)
        return torch.where(self.counts, weighted, 0.0), self.counts.to(loss.dtype) * weight


def split_at(one_hot: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The label's entry, and the sum of the others (a total minus that entry would cancel)."""
    return torch.where(one_hot, x, 0.0).sum(-1), torch.where(one_hot, 0.0, x).sum(-1)


def member_weights(weights: Tensor | None, members: Tensor) -> Tensor:
    """Normalised weights [..., K] for `members` [..., K, C]."""
    if weights is None:
        weights = members.new_ones(members.shape[-2])
    weights = nan_if_negative(weights).expand(members.shape[:-1])
    return weights / weights.sum(-1, keepdim=True)


def mix(weights: Tensor, p: Tensor) -> Tensor:
    return (weights.unsqueeze(-1) * p).sum(-2)
