"""The two losses for a distribution y over the classes: soft labels, smoothed labels, or both."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .dirichlet import concentration_of, gated, normalized, squared_term, weighted_kl
from .mixture import head_concentrations
from .rows import Labels, blank, blank_optional, member_weights, mix, nan_unless, split_at
from .special import digamma_remainder, never_negative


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
            given = normalized(blank(counts & valid, target))
            top = Labels(counts, valid, Labels.of(given.argmax(-1), classes, -1).one_hot)
        else:
            top = Labels.of(target, classes, ignore_index)
            given = top.one_hot.double()
        y = (1 - smoothing) * given + smoothing / classes
        # 1 − y multiplies a concentration, which may be large enough to show what the subtraction loses.
        miss = split_at(top.one_hot, y)[1].unsqueeze(-1)
        return SoftLabels(top, given, y, torch.where(top.one_hot, miss, 1 - y))

    def admit(self, logits: Tensor) -> Tensor:
        """Makes the logits of a row with an invalid target NaN, and so their gradient."""
        valid = self.top.in_range | ~self.top.counts
        return nan_unless(valid.reshape(valid.shape + (1,) * (logits.dim() - valid.dim())), logits)


def _cross_entropy(y: Tensor, p: Tensor) -> Tensor:
    return never_negative(-(y * torch.where((y == 0) & (p == 0), 1.0, p).log()).sum(-1))


def _penalty(alpha: Tensor, y: Tensor, complement: Tensor, kl_weight: Tensor, mask_target: bool) -> Tensor:
    return weighted_kl(y + complement * alpha if mask_target else alpha, kl_weight)


def _data_term(name: str, alpha: Tensor, y: Tensor, gate: Tensor | None) -> Tensor:
    p, strength = gated(normalized(alpha), gate), alpha.sum(-1, keepdim=True)
    if name == "log":
        return _cross_entropy(y, p)
    if name == "digamma":
        remainders = digamma_remainder(strength) - digamma_remainder(alpha)
        return never_negative(_cross_entropy(y, p) + (y * remainders).sum(-1))
    return squared_term(name, y, p, strength.squeeze(-1))


def soft_evidential_loss(
    logits: Tensor,
    scale: Tensor | None,
    prior: Tensor,
    gate: Tensor | None,
    target: Tensor,
    kl_weight: Tensor,
    class_weight: Tensor | None,
    *,
    activation: str,
    clip: float,
    data_term: str,
    kl_mask_target: bool,
    ignore_index: int,
    label_smoothing: float,
) -> tuple[Tensor, Tensor]:
    labels = SoftLabels.of(target, logits.shape[-1], ignore_index, label_smoothing)
    counts = labels.top.counts
    logits = blank(counts, labels.admit(logits))
    alpha = concentration_of(logits, blank_optional(counts, scale), prior, activation, clip)
    loss = _data_term(data_term, alpha, labels.y, blank_optional(counts, gate))
    loss = loss + _penalty(alpha, labels.y, labels.complement, kl_weight, kl_mask_target)
    if class_weight is None:
        return labels.top.finish(loss)
    weight = (labels.unsmoothed * class_weight).sum(-1)
    return labels.top.finish(loss, torch.where(labels.top.in_range, weight, 1.0))


def soft_mixture_loss(
    logits: Tensor,
    scale: Tensor | None,
    prior: Tensor,
    member_scale: Tensor | None,
    weights: Tensor | None,
    gate: Tensor | None,
    target: Tensor,
    kl_weight: Tensor,
    *,
    activation: str,
    clip: float,
    kl_mask_target: bool,
    ignore_index: int,
    label_smoothing: float,
) -> tuple[Tensor, Tensor]:
    labels = SoftLabels.of(target, logits.shape[-1], ignore_index, label_smoothing)
    counts = labels.top.counts
    alpha = head_concentrations(labels.admit(logits), member_scale, scale, prior, activation, clip, counts)
    w = member_weights(None if weights is None else blank(counts, weights.expand(alpha.shape[:-1])), alpha)
    p = gated(mix(w, normalized(alpha)), blank_optional(counts, gate))
    y, complement = labels.y.unsqueeze(-2), labels.complement.unsqueeze(-2)
    penalty = _penalty(alpha, y, complement, kl_weight, kl_mask_target)
    return labels.top.finish(_cross_entropy(labels.y, p) + (w * penalty).sum(-1))
