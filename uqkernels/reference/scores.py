"""A softmax's scores, and the KL divergence between two softmaxes."""

import math

import torch
from torch import Tensor

from .jsd import shifted_logits
from .rows import Labels, blank, nan_unless
from .special import never_negative


def log_softmax(logits: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
    """ln p, and ln Σ exp of the logits less the largest. That is log1p of the other classes' sum."""
    shifted = shifted_logits(logits, temperature)
    is_largest = shifted.argmax(-1, keepdim=True) == torch.arange(logits.shape[-1], device=logits.device)
    log_sum = torch.where(is_largest, 0.0 * shifted, shifted.exp()).sum(-1, keepdim=True).log1p()
    return shifted - log_sum, log_sum.squeeze(-1)


def split_absent(log_p: Tensor) -> tuple[Tensor, Tensor]:
    """p, and ln p with 0 where that is -inf, so that their product and its gradients are 0 there."""
    return log_p.exp(), torch.where(log_p == -math.inf, 0.0, log_p)


def token_scores(
    logits: Tensor, temperature: Tensor, target: Tensor | None, *, ignore_index: int
) -> tuple[Tensor, ...]:
    """After the public fields come the two parts of `logsumexp` = row_max / temperature + log_sum."""
    labels = None if target is None else Labels.of(target, logits.shape[-1], ignore_index)
    if labels is not None:
        logits = nan_unless((labels.in_range | ~labels.counts).unsqueeze(-1), blank(labels.counts, logits))
    log_p, log_sum = log_softmax(logits, temperature)
    p, finite_log_p = split_absent(log_p)
    nan_if_invalid = 0.0 * log_sum.detach()

    log_prob = 0.0 * log_sum
    if labels is not None:
        log_prob = torch.where(labels.one_hot, log_p, 0.0).sum(-1)
        log_prob = torch.where(log_prob == -math.inf, -math.inf, log_prob)  # and so has no gradient
    entropy = never_negative(-(p * finite_log_p).sum(-1))
    varentropy = (p * (finite_log_p + entropy.unsqueeze(-1)).square()).sum(-1)
    is_finite = logits > -math.inf
    mean_logit = torch.where(is_finite, logits, 0.0).sum(-1) / is_finite.sum(-1) / temperature
    row_max = logits.max(-1).values + nan_if_invalid
    scores = (
        log_prob,
        entropy,
        row_max / temperature + log_sum,
        varentropy.detach(),
        mean_logit.detach() + nan_if_invalid,
        row_max.detach(),
        log_sum + (row_max - row_max.detach()) / temperature,
    )
    return scores if labels is None else tuple([torch.where(labels.counts, x, 0.0) for x in scores])


def kl_divergence(
    p_logits: Tensor, temperature: Tensor, q_logits: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    counts = p_logits.new_ones(p_logits.shape[:-1], dtype=torch.bool) if mask is None else mask
    logits = blank(counts, torch.stack([p_logits, q_logits], -2))
    is_valid = logits.amax(-1, keepdim=True).isfinite().all(-2, keepdim=True)
    log_both = log_softmax(nan_unless(is_valid, logits), temperature)[0]
    is_absent = log_both == -math.inf
    is_infinite = (is_absent[..., 1, :] & ~is_absent[..., 0, :]).any(-1)
    both, log_both = split_absent(log_both)
    (p, q), (log_p, log_q) = both.unbind(-2), log_both.unbind(-2)
    # With t = ln(p / q), no term p t + q - p is negative. Where p is near q, q - p = p expm1(-t).
    t = log_p - log_q
    is_near = (t.abs() < 1) & ~is_absent.any(-2)
    near = torch.where(is_near, t, 0.0)
    divergence = torch.where(is_near, p * (near + torch.expm1(-near)), p * t + (q - p)).sum(-1)
    divergence = torch.where(is_infinite, math.inf, never_negative(divergence))  # and so has no gradient
    return torch.where(counts, divergence, 0.0), counts.to(divergence.dtype)
