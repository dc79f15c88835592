"""Dirichlet evidence, gate and KL."""

import math

import torch
from torch import Tensor

from .rows import Labels, blank, blank_optional, nan_unless, split_at
from .special import categorical_kl, digamma_remainder, never_negative, stirling_remainder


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
        evidence = evidence * scale.reshape(scale.shape + (1,) * (evidence.dim() - scale.dim()))
    return _positive(evidence + prior)


def _positive(alpha: Tensor) -> Tensor:
    return nan_unless((alpha > 0) & (alpha < math.inf), alpha)


def normalized(x: Tensor) -> Tensor:
    return x / x.sum(-1, keepdim=True)


def gated(p: Tensor, gate: Tensor | None) -> Tensor:
    return p if gate is None else normalized(p * nan_unless(gate >= 0, gate))


def log_loss(one_hot: Tensor, p: Tensor) -> Tensor:
    own, others = split_at(one_hot, p)
    return torch.log1p(others / own)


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


def weighted_kl(alpha: Tensor, kl_weight: Tensor) -> Tensor:
    """A weight of 0 skips the term, whatever `alpha` holds."""
    return kl_weight * kl_to_uniform(torch.where(kl_weight == 0, 1.0, alpha))


def kl_penalty(alpha: Tensor, one_hot: Tensor, kl_weight: Tensor, mask_target: bool) -> Tensor:
    return weighted_kl(torch.where(one_hot & mask_target, 1.0, alpha), kl_weight)


def squared_term(name: str, y: Tensor, p: Tensor, strength: Tensor) -> Tensor:
    """The "brier" or the "mse" data term."""
    brier = (y - p).square().sum(-1)
    return brier if name == "brier" else brier + (p * (1 - p)).sum(-1) / (strength + 1)


def dirichlet_kl(alpha: Tensor) -> tuple[Tensor]:
    return (kl_to_uniform(_positive(alpha)),)


def dirichlet_pair_kl(alpha: Tensor, other: Tensor) -> tuple[Tensor]:
    return (kl_between(_positive(alpha), _positive(other)),)


def _data_term(name: str, alpha: Tensor, one_hot: Tensor, gate: Tensor | None) -> Tensor:
    p = gated(normalized(alpha), gate)
    strength = alpha.sum(-1)
    if name == "log":
        return log_loss(one_hot, p)
    if name == "digamma":
        own, _ = split_at(one_hot, alpha)
        return log_loss(one_hot, p) + digamma_remainder(strength) - digamma_remainder(own)
    return squared_term(name, one_hot.to(p.dtype), p, strength)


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
    data_term: str,
    kl_mask_target: bool,
    ignore_index: int,
) -> tuple[Tensor, Tensor]:
    labels = Labels.of(target, logits.shape[-1], ignore_index)
    counts = labels.counts
    alpha = concentration_of(blank(counts, logits), blank_optional(counts, scale), prior, activation, clip)
    loss = _data_term(data_term, alpha, labels.one_hot, blank_optional(counts, gate))
    loss = loss + kl_penalty(alpha, labels.one_hot, kl_weight, kl_mask_target)
    if class_weight is None:
        return labels.finish(loss)
    return labels.finish(loss, split_at(labels.one_hot, class_weight)[0])
