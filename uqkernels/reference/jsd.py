"""Entropy, the Jensen-Shannon divergence and the decomposition of an ensemble's uncertainty."""

import math

import torch
from torch import Tensor

from .dirichlet import normalized
from .rows import blank, member_weights, mix, nan_unless
from .special import at_most, categorical_kl, never_negative, shannon_entropy


def shifted_logits(logits: Tensor, temperature: Tensor) -> Tensor:
    """Less the largest, over the temperature; NaN throughout an invalid row."""
    temperature = nan_unless((temperature > 0) & (temperature < math.inf), temperature)
    # With the largest logit as the origin, autograd finds its gradient as minus the sum of the others'.
    valid = logits.amax(-1, keepdim=True).isfinite()
    logits = nan_unless(valid, logits)
    largest, position = logits.max(-1, keepdim=True)
    is_largest = position == torch.arange(logits.shape[-1], device=logits.device)
    shifted = nan_unless(valid, torch.where(is_largest, 0.0, logits - largest))
    return shifted / temperature


def _softmax(logits: Tensor, temperature: Tensor) -> Tensor:
    return shifted_logits(logits, temperature).softmax(-1)


def probabilities(x: Tensor, temperature: Tensor, from_logits: bool) -> Tensor:
    if from_logits:
        return _softmax(x, temperature)
    valid = (x >= 0) & (x < math.inf) & (temperature == 1)
    # The selection makes the gradient at a probability of 0 vanish.
    return normalized(nan_unless(valid, torch.where(x == 0, 0.0, x)))


def bernoulli(x: Tensor, temperature: Tensor, from_logits: bool) -> Tensor:
    """p and 1 − p of each number, along a new last axis."""
    if from_logits:
        # The larger of the two logits is 0, so that +inf is certainty too.
        return _softmax(
            torch.stack([torch.where(x > 0, 0.0, x), torch.where(x > 0, -x, 0.0)], -1), temperature
        )
    x = torch.where((x == 0) | (x == 1), x.detach(), x)
    return probabilities(torch.stack([x, 1 - x], -1), temperature, from_logits)


def decompose(p: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    w = member_weights(weights, p)
    mean = mix(w, p)
    aleatoric = (w * shannon_entropy(p)).sum(-1)
    epistemic = never_negative((w * categorical_kl(p, mean.unsqueeze(-2))).sum(-1))
    return aleatoric + epistemic, aleatoric, epistemic, at_most(mean, 1)


def entropy(logits: Tensor, temperature: Tensor) -> tuple[Tensor]:
    return (shannon_entropy(_softmax(logits, temperature)),)


def uncertainty_decomposition(
    logits: Tensor, temperature: Tensor, weights: Tensor | None, *, from_logits: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return decompose(probabilities(logits, temperature, from_logits), weights)


def sigmoid_entropy(logits: Tensor, temperature: Tensor) -> tuple[Tensor]:
    return (shannon_entropy(bernoulli(logits, temperature, True)),)


def sigmoid_decomposition(
    logits: Tensor, temperature: Tensor, weights: Tensor | None, *, from_logits: bool
) -> tuple[Tensor, ...]:
    """The class axis has size 1."""
    *scores, probs = decompose(bernoulli(logits[..., 0], temperature, from_logits), weights)
    return *scores, probs[..., 0]


def js_divergence(
    p_logits: Tensor, temperature: Tensor, q_logits: Tensor, mask: Tensor | None, *, beta: float
) -> tuple[Tensor, Tensor]:
    counts = p_logits.new_ones(p_logits.shape[:-1], dtype=torch.bool) if mask is None else mask
    p = _softmax(blank(counts, torch.stack([p_logits, q_logits], -2)), temperature)
    one = p.new_ones(())
    _, _, divergence, _ = decompose(p, torch.stack([one * beta, one * (1 - beta)]))
    return torch.where(counts, divergence, 0.0), counts.to(p.dtype)
