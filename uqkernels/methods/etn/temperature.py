"""Temperature scaling: ETN's starting point, and the baseline that it has to beat."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._warnings import warn
from .. import ranks

TEMPERATURE_RANGE = (0.01, 100.0)


@torch.no_grad()
def fit_temperature(batches: Sequence[tuple[Tensor, Tensor]], group: ranks.Group = None) -> float:
    """The T that minimises the NLL of softmax(logits / T) over (logits [N, C], target [N]) batches.

    The NLL is convex in 1/T, with derivative Σ (E_p[z] − z_y), so bisection on that derivative finds it.

    Without an error in the data the minimum lies at T = 0. But N rows cannot show an error rate below
    1 / (N + 2), by Laplace's rule, so T goes below 1 only until the softmax expects that rate.
    """

    def total(of_batch: Callable[[Tensor, Tensor], Tensor]) -> float:
        own = sum(of_batch(logits.float(), target.long()).sum().item() for logits, target in batches)
        value = sum(ranks.gather(own, group))
        if not math.isfinite(value):
            raise ValueError("logits must be finite or -inf, and finite at the target")
        return value

    def derivative(temperature: float) -> float:
        def of_batch(logits: Tensor, target: Tensor) -> Tensor:
            gaps = logits - logits.gather(1, target[:, None])
            return torch.softmax(gaps / temperature, 1) * gaps.nan_to_num(neginf=0)

        return total(of_batch)

    def expected_errors(temperature: float) -> float:
        """Ties for the top are left out, since no temperature changes them."""
        return total(lambda z, _: torch.softmax(z / temperature, 1) * (z < z.amax(1, keepdim=True)))

    rows = total(lambda _, target: torch.ones_like(target))
    if not rows:
        raise ValueError("the temperature needs a labelled row, and the training data has none")
    if total(lambda z, _: (z >= 0).all(1) & ((z.sum(1) - 1).abs() < 0.01)) == rows:
        warn("the logits look like probabilities: every row is non-negative and sums to 1. Pass their log.")
    best = _bisect(lambda temperature: derivative(temperature) > 0, *TEMPERATURE_RANGE)
    if best < 1 and expected_errors(best) < rows / (rows + 2):
        return _bisect(lambda temperature: expected_errors(temperature) < rows / (rows + 2), best, 1.0)
    return best


def _bisect(is_too_low: Callable[[float], bool], low: float, high: float) -> float:
    while high / low > 1.001:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if is_too_low(middle) else (low, middle)
    return math.sqrt(low * high)
