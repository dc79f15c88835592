"""Dirichlet evidence, gate and KL."""

import math
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from .labels import SoftLabels
from .rows import blank, blank_optional, nan_if_negative, nan_unless
from .special import categorical_kl, digamma_remainder, never_negative, stirling_remainder


def centered(logits: Tensor) -> Tensor:
    """Less the mean of each row's finite entries."""
    finite = logits.isfinite()
    total, count = torch.where(finite, logits, 0.0).sum(-1, keepdim=True), finite.sum(-1, keepdim=True)
    return logits - total / count.clamp(min=1)


def concentration_of(
    logits: Tensor, scale: Tensor | None, prior: Tensor, activation: str, clip: float
) -> Tensor:
    """α = scale · f(logits) + prior, where f(−∞) = 0."""
    absent = logits == -math.inf
    u = nan_unless(~logits.isnan(), torch.where(absent, 0.0, logits))
    if activation == "exp":
        # Spelled out, because torch versions differ on the slope of clamp at its bounds.
        evidence = torch.where(u.abs() > clip, u.detach().sign() * clip, u).exp()
    elif activation == "softplus":
        evidence = torch.nn.functional.softplus(u, threshold=40)
    else:
        evidence = u.relu() if activation == "relu" else u
    evidence = torch.where(absent, 0.0, evidence)
    if scale is not None:
        evidence = evidence * nan_if_negative(scale).reshape(
            scale.shape + (1,) * (evidence.dim() - scale.dim())
        )
    return _positive(evidence + nan_if_negative(prior))


def _positive(alpha: Tensor) -> Tensor:
    return nan_unless((alpha > 0) & (alpha < math.inf), alpha)


def normalized(x: Tensor) -> Tensor:
    return x / x.sum(-1, keepdim=True)


def gated(p: Tensor, gate: Tensor | None) -> Tensor:
    return p if gate is None else normalized(p * nan_if_negative(gate))


def kl_between(alpha: Tensor, beta: Tensor) -> Tensor:
    """KL[Dir(α) ‖ Dir(β)]: Σβ times a categorical KL, plus what Stirling's formula leaves over."""
    alpha_sum, beta_sum = alpha.sum(-1, keepdim=True), beta.sum(-1, keepdim=True)
    per_class = stirling_remainder(beta) - stirling_remainder(alpha)
    per_class = per_class + (beta - alpha) * (digamma_remainder(alpha_sum) - digamma_remainder(alpha))
    categorical = categorical_kl(beta / beta_sum, alpha / alpha_sum).unsqueeze(-1)
    per_row = beta_sum * categorical - stirling_remainder(beta_sum) + stirling_remainder(alpha_sum)
    return never_negative(per_class.sum(-1) + per_row.squeeze(-1))


def kl_to_uniform(alpha: Tensor) -> Tensor:
    """KL[Dir(α) ‖ Dir(1)] = Σ h(α) − h(S) + (C − 1) ψ(S) − ln Γ(C) − C + 1."""

    def h(x: Tensor) -> Tensor:
        return (x - 1) * digamma_remainder(x) - stirling_remainder(x) - x.log() + 1

    strength = alpha.sum(-1)
    classes = alpha.new_ones(()) * alpha.shape[-1]
    constant = (classes - 1) * (classes.log() - 1) - torch.lgamma(classes)
    spread = (classes - 1) * ((strength / classes).log() + digamma_remainder(strength))
    return never_negative(h(alpha).sum(-1) - h(strength) + spread + constant)


def kl_penalty(alpha: Tensor, y: Tensor, complement: Tensor, kl_weight: Tensor, mask_target: bool) -> Tensor:
    """A weight of 0 skips the term, whatever `alpha` holds."""
    seen = y + complement * alpha if mask_target else alpha
    return nan_if_negative(kl_weight) * kl_to_uniform(torch.where(kl_weight == 0, 1.0, seen))


def dirichlet_kl(alpha: Tensor) -> tuple[Tensor]:
    return (kl_to_uniform(_positive(alpha)),)


def dirichlet_pair_kl(alpha: Tensor, other: Tensor) -> tuple[Tensor]:
    return (kl_between(_positive(alpha), _positive(other)),)


def _data_term(name: str, alpha: Tensor, labels: SoftLabels, gate: Tensor | None) -> Tensor:
    p, strength = gated(normalized(alpha), gate), alpha.sum(-1)
    if name == "log":
        return labels.cross_entropy(p)
    if name == "digamma":
        remainders = digamma_remainder(strength.unsqueeze(-1)) - digamma_remainder(alpha)
        return never_negative(labels.cross_entropy(p) + (labels.y * remainders).sum(-1))
    brier = (labels.y - p).square().sum(-1)
    return brier if name == "brier" else brier + (p * (1 - p)).sum(-1) / (strength + 1)


def evidential_loss(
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
    center: bool,
    data_term: str,
    kl_mask_target: bool,
    ignore_index: int,
    label_smoothing: float = 0.0,
) -> tuple[Tensor, Tensor]:
    labels = SoftLabels.of(target, logits.shape[-1], ignore_index, label_smoothing)
    counts = labels.top.counts
    logits = blank(counts, labels.admit(logits))
    logits = centered(logits) if center else logits
    alpha = concentration_of(logits, blank_optional(counts, scale), prior, activation, clip)
    loss = _data_term(data_term, alpha, labels, blank_optional(counts, gate))
    loss = loss + kl_penalty(alpha, labels.y, labels.complement, kl_weight, kl_mask_target)
    return labels.top.finish(loss, labels.weight(class_weight))


@wraps(evidential_loss, assigned=())  # for its signature
def soft_evidential_loss(*inputs: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """The same loss. It is an op of its own because its kernels are compiled apart."""
    return evidential_loss(*inputs, **options)
