"""One more member for the running decomposition of an ensemble.

`weight_ratio` is the weight so far over the new member's. Each result is moved by `dither` float32 ulps, so
that rounding it into a float32 state is right on average, however small the step.
"""

import torch
from torch import Tensor

from .jsd import bernoulli, decompose, probabilities
from .special import shannon_entropy


def _mean(old: Tensor, member: Tensor, weight_ratio: Tensor, dither: Tensor) -> Tensor:
    mean = (weight_ratio * old + member) / (1 + weight_ratio)
    ulp = (mean.log2().ceil() - 24).exp2()  # at a power of two, such as 1, the smaller one below it
    return torch.maximum(mean + dither * ulp, torch.minimum(old, member))


def _scores(
    probs: Tensor, p: Tensor, aleatoric: Tensor, epistemic: Tensor, weight_ratio: Tensor, dither: Tensor
) -> tuple[Tensor, Tensor]:
    """The chain rule, with the JSD between the mean so far and the new member."""
    weights = torch.stack([weight_ratio.reshape(()), weight_ratio.new_ones(())])
    divergence = decompose(torch.stack([probs, p], -2), weights)[2]
    return (
        _mean(aleatoric, shannon_entropy(p), weight_ratio, dither),
        _mean(epistemic, divergence * (1 + weight_ratio), weight_ratio, dither),
    )


def streaming_update(
    logits: Tensor,
    temperature: Tensor,
    weight_ratio: Tensor,
    dither: Tensor,
    probs: Tensor,
    aleatoric: Tensor,
    epistemic: Tensor,
    *,
    from_logits: bool,
) -> tuple[Tensor, ...]:
    p = probabilities(logits, temperature, from_logits)
    return _mean(probs, p, weight_ratio, dither), *_scores(
        probs, p, aleatoric, epistemic, weight_ratio, dither
    )


def sigmoid_streaming_update(
    logits: Tensor,
    temperature: Tensor,
    weight_ratio: Tensor,
    dither: Tensor,
    probs: Tensor,
    complement: Tensor,
    aleatoric: Tensor,
    epistemic: Tensor,
    *,
    from_logits: bool,
) -> tuple[Tensor, ...]:
    old, p = torch.stack([probs, complement], -1), bernoulli(logits, temperature, from_logits)
    means = _mean(old, p, weight_ratio, dither).unbind(-1)
    return *means, *_scores(old, p, aleatoric, epistemic, weight_ratio, dither)
