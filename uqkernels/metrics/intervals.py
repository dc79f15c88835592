"""The width of a central interval in standard deviations: a Gaussian's, or split conformal."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import torch
from torch import Tensor

from ..runtime.torch_private import assume_constant_result
from ._inputs import Values, as_tensor

_ROUNDING = 1e-9  # 100 · 0.07 is a little over 7 in floating point


def interval_half_width(level: float, calibration_scores: Values | None = None) -> Tensor:
    """How many standard deviations an interval must reach to either side to hold `level` of the targets.

    For a Gaussian that is Φ⁻¹((1 + level) / 2). Given n scores it is the ⌈(n + 1) · level⌉-th smallest (split
    conformal prediction). A new point that is exchangeable with those then lies inside with a chance of at
    least `level`, whatever the model and the noise.

    Args:
        level: between 0 and 1. With n scores, at most n / (n + 1).
        calibration_scores: `[n]`, or `[n, K]` for K outputs: |target − mean| / std on rows that the model was
            not trained on. NaN marks a missing one.

    Returns:
        A float64 tensor on the CPU: 0-d for one output, else `[K]`.

    Example:
        >>> from uqkernels import metrics
        >>> metrics.interval_half_width(0.95)
        tensor(1.9600, dtype=torch.float64)
        >>> metrics.interval_half_width(0.6, [0.1, 0.5, 2.5, 4.0])
        tensor(2.5000, dtype=torch.float64)
    """
    widths = half_widths([level], calibration_scores)[0]
    return widths[0] if len(widths) == 1 else widths


def half_widths(levels: Sequence[float], calibration_scores: Values | None) -> Tensor:
    """`[levels, outputs]`."""
    if calibration_scores is None:
        widths = [[gaussian_half_width(level)] for level in levels]
        return torch.tensor(widths, dtype=torch.float64, device="cpu").view(-1, 1)
    scores, counts = _sorted(calibration_scores)
    ranks = [[conformal_rank(level, count) - 1 for count in counts] for level in levels]
    return scores.gather(0, torch.tensor(ranks, dtype=torch.int64, device="cpu").view(-1, len(counts)))


def gaussian_half_width(level: float) -> float:
    """In Python's floats, so that an exported graph holds a constant."""
    return _upper_quantile((1 - _checked(level)) / 2)


@assume_constant_result
def _upper_quantile(tail: float) -> float:
    return -NormalDist().inv_cdf(tail)


def conformal_rank(level: float, count: int) -> int:
    """Which of `count` ascending scores, from 1, is the half-width at that level."""
    level = _checked(level)
    rank = max(math.ceil((count + 1) * level - _ROUNDING), 1)
    if rank > count:
        needed = math.ceil(level / (1 - level) - _ROUNDING)
        raise ValueError(
            f"level={level} needs at least {needed} calibration rows, but there are {count}; "
            f"calibrate on more, or pass a level of at most {math.floor(1e4 * count / (count + 1)) / 1e4}"
        )
    return rank


def highest_level(calibration_scores: Values) -> float:
    count = min(_sorted(calibration_scores)[1])
    return count / (count + 1)


def _checked(level: float) -> float:
    if torch.compiler.is_dynamo_compiling():  # which would make a second level symbolic
        level = torch.fx.experimental.symbolic_shapes.guard_scalar(level)
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1 (0.95 for a 95% interval), got {level}")
    return float(level)


def _sorted(calibration_scores: Values) -> tuple[Tensor, list[int]]:
    """`[n, K]` with the missing ones last, and how many each output has."""
    scores = as_tensor("calibration_scores", calibration_scores).double()
    if scores.dim() not in (1, 2) or not scores.numel():
        raise ValueError(
            f"calibration_scores must be [n] or [n, K] and not empty, got shape {list(scores.shape)}; "
            "has the model been calibrated?"
        )
    if (scores < 0).any():
        raise ValueError("calibration_scores must not be negative: they are abs(target − mean) / std")
    scores = scores.reshape(len(scores), -1)
    counts = (~scores.isnan()).sum(0).tolist()
    if not all(counts):
        raise ValueError("calibration_scores holds only NaN for some output")
    return scores.sort(0).values, counts
