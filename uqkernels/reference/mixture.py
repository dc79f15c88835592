"""Mixtures of Dirichlet heads."""

import math
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from .dirichlet import centered, concentration_of, gated, kl_between, kl_penalty, normalized
from .labels import SoftLabels
from .rows import Labels, blank, blank_optional, member_weights, mix, nan_unless
from .special import at_most, categorical_kl, g, never_negative, shannon_entropy


def _head_logits(logits: Tensor, member_scale: Tensor | None, center: bool) -> Tensor:
    logits = centered(logits) if center else logits
    if member_scale is None:
        return logits
    absent = logits == -math.inf
    return torch.where(absent, -math.inf, torch.where(absent, 0.0, logits) * member_scale.unsqueeze(-1))


def head_concentrations(
    logits: Tensor,
    member_scale: Tensor | None,
    scale: Tensor | None,
    prior: Tensor,
    activation: str,
    clip: float,
    center: bool,
    counts: Tensor | None = None,
) -> Tensor:
    """Every head's concentrations, [..., K, C]."""
    if counts is not None:
        logits = blank(counts, logits)
        member_scale, scale = blank_optional(counts, member_scale), blank_optional(counts, scale)
    return concentration_of(_head_logits(logits, member_scale, center), scale, prior, activation, clip)


def mixture_loss(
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
    center: bool,
    kl_mask_target: bool,
    ignore_index: int,
    label_smoothing: float = 0.0,
) -> tuple[Tensor, Tensor]:
    labels = SoftLabels.of(target, logits.shape[-1], ignore_index, label_smoothing)
    counts = labels.top.counts
    alpha = head_concentrations(
        labels.admit(logits), member_scale, scale, prior, activation, clip, center, counts
    )
    w = member_weights(None if weights is None else blank(counts, weights.expand(alpha.shape[:-1])), alpha)
    p = gated(mix(w, normalized(alpha)), blank_optional(counts, gate))
    y, complement = labels.y.unsqueeze(-2), labels.complement.unsqueeze(-2)
    penalty = kl_penalty(alpha, y, complement, kl_weight, kl_mask_target)
    return labels.top.finish(labels.cross_entropy(p) + (w * penalty).sum(-1))


@wraps(mixture_loss, assigned=())  # for its signature
def soft_mixture_loss(*inputs: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """The same loss. It is an op of its own because its kernels are compiled apart."""
    return mixture_loss(*inputs, **options)


def mixture_target_kl(
    logits: Tensor,
    scale: Tensor | None,
    prior: Tensor,
    member_scale: Tensor | None,
    target: Tensor,
    *,
    activation: str,
    clip: float,
    center: bool,
    concentration: float,
    reverse: bool,
    ignore_index: int,
) -> tuple[Tensor, Tensor]:
    labels = Labels.of(target, logits.shape[-1], ignore_index)
    alpha = head_concentrations(logits, member_scale, scale, prior, activation, clip, center, labels.counts)
    wanted = 1 + (concentration - 1) * labels.one_hot.unsqueeze(-2).to(alpha.dtype)
    return labels.finish((kl_between(alpha, wanted) if reverse else kl_between(wanted, alpha)).mean(-1))


def _prediction(probs: Tensor, logits: Tensor, factors: Tensor) -> Tensor:
    """Of the classes that the clip or rounding may have tied, the first with the largest Σ factor · e^u."""
    is_tied = probs >= probs.amax(-1, keepdim=True) * (1 - 1e-15)
    terms = logits.clamp(-1e30, 1e30)
    if terms.shape[-2] > 1:
        terms = terms + factors.log().unsqueeze(-1)
    largest = terms.amax(-2)
    evidence = largest + (terms - largest.unsqueeze(-2)).exp().sum(-2).log()
    return torch.where(is_tied, evidence, -math.inf).argmax(-1)


def mixture_uncertainty(
    logits: Tensor,
    scale: Tensor | None,
    prior: Tensor,
    member_scale: Tensor | None,
    weights: Tensor | None,
    gate: Tensor | None,
    *,
    activation: str,
    clip: float,
    center: bool,
) -> tuple[Tensor, ...]:
    logits = _head_logits(logits, member_scale, center)
    alpha = concentration_of(logits, scale, prior, activation, clip)
    w, p, strengths = member_weights(weights, alpha), normalized(alpha), alpha.sum(-1)
    mean = mix(w, p)
    probs = at_most(gated(mean, gate), 1)
    information = (g(alpha).sum(-1) - g(strengths)) / strengths
    epistemic = never_negative((w * (categorical_kl(p, mean.unsqueeze(-2)) + information)).sum(-1))
    total = shannon_entropy(mean)
    strength = (w * strengths).sum(-1)
    confidence = probs.detach().amax(-1)
    prediction = _prediction(probs.detach(), logits.detach(), (w / strengths).detach())
    valid = ~confidence.isnan()
    vacuity = logits.shape[-1] * prior / strength
    vacuity = vacuity if activation == "identity" else at_most(vacuity, 1)
    scores = (shannon_entropy(probs), total, never_negative(total - epistemic), epistemic, strength, vacuity)
    return (prediction * valid, confidence, *(nan_unless(valid, score) for score in scores), probs)


def fisher_proxy(logits: Tensor, target: Tensor | None, *, ignore_index: int) -> tuple[Tensor]:
    if target is None:
        target, ignore_index = logits.sum(-2).argmax(-1), -1
    labels = Labels.of(target, logits.shape[-1], ignore_index)
    distance = (labels.one_hot.unsqueeze(-2).to(logits.dtype) - logits.softmax(-1)).square().sum(-1)
    valid = labels.in_range & ~distance.isnan().any(-1)
    return (torch.where(labels.counts.unsqueeze(-1), nan_unless(valid.unsqueeze(-1), distance), 0.0),)
