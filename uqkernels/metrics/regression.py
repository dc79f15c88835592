"""Metrics of Gaussian predictions.

`mean`, `std` and `target` are tensors, arrays or lists of one shape, in the user's units; `mask`, of that
shape too, is true where a point is valid. `[N]` and `[N, 1]` count as one shape. All points are pooled,
so pass one column to score one output.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._warnings import warn
from ..ops.fisher import gaussian_nll
from ..runtime.backends.selection import use_backend
from ._inputs import Values, as_mask, as_tensor, check_bins, same_points, uncopied
from .intervals import half_widths

_ROWS_TO_TELL_THE_ORDER = 20


def rmse(mean: Values, target: Values, *, mask: Values | None = None) -> float:
    """The root mean squared error, √(mean of (target − mean)²).

    Args:
        mean: `[...]`, the predicted means.
        target: `[...]`.
        mask: `[...]`, bool; true where a point is valid.

    Returns:
        A number in the target's units.

    Example:
        >>> from uqkernels import metrics
        >>> metrics.rmse([0.0, 0.0], [1.0, 7.0])
        5.0
    """
    mean, target = _points(mask, mean=mean, target=target)
    return float((target - mean).square().mean().sqrt())


def regression_nll(mean: Values, std: Values, target: Values, *, mask: Values | None = None) -> float:
    """The Gaussian negative log-likelihood: the mean of ln std + ((target − mean) / std)² / 2 + ln(2π) / 2.

    Args:
        mean: `[...]`, the predicted means.
        std: `[...]`, the predicted standard deviations, positive.
        target: `[...]`.
        mask: `[...]`, bool; true where a point is valid.

    Returns:
        Nats for each point.

    Example:
        >>> from uqkernels import metrics
        >>> round(metrics.regression_nll([0.0], [1.0], [0.0]), 4)
        0.9189
    """
    mean, std, target = _points(mask, mean=mean, std=std, target=target)
    with use_backend("reference"):  # the one for float64, whichever the user has pinned
        return float(gaussian_nll(mean, 2 * std.log(), target, full=True))


def interval_coverage(
    mean: Values,
    std: Values,
    target: Values,
    *,
    level: float = 0.95,
    mask: Values | None = None,
    calibration_scores: Values | None = None,
) -> float:
    """The share of targets with |target − mean| ≤ std · `interval_half_width(level)`.

    Args:
        mean: `[...]`, the predicted means.
        std: `[...]`, the predicted standard deviations, positive.
        target: `[...]`.
        level: the share that the central interval is meant to hold, between 0 and 1.
        mask: `[...]`, bool; true where a point is valid.
        calibration_scores: scores the conformal interval of `interval_half_width` in place of the Gaussian
            one; pass those of a calibrated `Fisher8`. K outputs run along the last axis of `mean`.

    Returns:
        A number between 0 and 1; near `level` for a calibrated model.

    Example:
        >>> from uqkernels import metrics
        >>> metrics.interval_coverage([0.0, 0.0], [1.0, 1.0], [1.9, 2.0])
        0.5
    """
    return coverages(mean, std, target, [level], mask, calibration_scores)[0]


def coverages(
    mean: Values,
    std: Values,
    target: Values,
    levels: Sequence[float],
    mask: Values | None,
    calibration_scores: Values | None,
) -> list[float]:
    """`interval_coverage` at each of `levels`."""
    widths, shape = half_widths(levels, calibration_scores), uncopied("mean", mean).shape
    outputs = widths.shape[1]
    if outputs > 1 and (len(shape) < 2 or shape[-1] != outputs):
        raise ValueError(f"calibration_scores has {outputs} outputs, but mean has shape {list(shape)}")
    output = torch.arange(outputs, device="cpu").expand(shape if outputs > 1 else (*shape, 1))
    mean, std, target, output = _points(mask, mean=mean, std=std, target=target, output=output)
    error, output = (target - mean).abs(), output.long()
    return [float((error <= width[output] * std).double().mean()) for width in widths]


def regression_ece(
    mean: Values, std: Values, target: Values, *, bins: int = 10, mask: Values | None = None
) -> float:
    """The mean of |q_j − 1 / bins|, where q_j is the share of Φ((target − mean) / std) in bin j.

    Args:
        mean: `[...]`, the predicted means.
        std: `[...]`, the predicted standard deviations, positive.
        target: `[...]`.
        bins: the number of equal bins of [0, 1]; at least 2.
        mask: `[...]`, bool; true where a point is valid.

    Returns:
        A non-negative number; lower is better. Few points make it large even for a calibrated model.

    Example:
        >>> from uqkernels import metrics
        >>> metrics.regression_ece([0.0, 0.0], [1.0, 1.0], [1.0, 2.0], bins=2)
        0.5
    """
    check_bins(bins, 2)
    mean, std, target = _points(mask, mean=mean, std=std, target=target)
    shares = torch.histc(torch.special.ndtr((target - mean) / std), bins, 0, 1) / len(target)
    return float((shares - 1 / bins).abs().mean())


def weak_lensing_score(mean: Values, std: Values, target: Values, *, mask: Values | None = None) -> float:
    """−mean over samples of Σ over outputs of (r² / std² + ln std² + 1000 r²), with r = target − mean.

    Args:
        mean: `[N, ...]`, the predicted means; samples run along the first axis.
        std: `[N, ...]`, the predicted standard deviations, positive.
        target: `[N, ...]`.
        mask: `[N, ...]`, bool; true where a point is valid. A sample with no valid output is left out.

    Returns:
        A number; higher is better.

    Example:
        >>> from uqkernels import metrics
        >>> metrics.weak_lensing_score([[0.0, 0.0]], [[1.0, 1.0]], [[0.5, 0.0]])
        -250.25
    """
    rows = len(torch.atleast_1d(as_tensor("mean", mean)))
    mean, std, target = _points(mask, mean=mean, std=std, target=target)
    samples = rows if mask is None else int(as_tensor("mask", mask).reshape(rows, -1).bool().any(1).sum())
    with use_backend("reference"):
        misfit = 2 * gaussian_nll(mean, 2 * std.log(), target, reduction="sum")
    return -float(misfit + 1000 * (target - mean).square().sum()) / samples


def _points(mask: Values | None, **named: Values) -> list[Tensor]:
    """The unmasked points of each argument, as float64 vectors on the CPU."""
    tensors = {name: as_tensor(name, values) for name, values in named.items()}
    shape = tensors["mean"].shape
    for name, tensor in tensors.items():
        if not same_points(tensor.shape, shape):
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but mean has shape {list(shape)}")
    valid = slice(None) if mask is None else as_mask(mask, "mean", shape).flatten()
    points = {name: tensor.flatten()[valid].double() for name, tensor in tensors.items()}
    if not len(points["mean"]):
        raise ValueError("there is no point to score: the inputs are empty or all masked")
    for name, values in points.items():
        if not values.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinite values; leave missing points out with `mask`")
    if "std" in points:
        if points["std"].min() <= 0:
            raise ValueError(
                f"std must be positive, got {float(points['std'].min())}; is it a log variance, or is the "
                "order not (mean, std, target)?"
            )
        check_order(points["mean"], points["std"], points["target"])
    return list(points.values())


def check_order(mean: Tensor, std: Tensor, target: Tensor) -> None:
    """Other libraries put the spread last, and with positive targets that order raises no error."""
    if len(mean) < _ROWS_TO_TELL_THE_ORDER or target.min() <= 0:
        return
    target_above, std_above = (float((x > mean).double().mean()) for x in (target, std))
    if not 0.05 < target_above < 0.95 and 0.25 < std_above < 0.75:
        warn(
            "std and target look swapped: std lies on both sides of mean, and target on one. "
            "The order is (mean, std, target)"
        )
