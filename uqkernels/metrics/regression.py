"""Metrics of Gaussian predictions.

`mean`, `std` and `target` are tensors, arrays or lists of one shape, in the user's units; `mask`, of that
shape too, is true where a point counts. All points are pooled, so pass one column to score one output.
"""

import torch
from torch import Tensor

from ..ops.fisher import gaussian_nll
from ._inputs import Values, as_tensor, check_bins


def rmse(mean: Values, target: Values, *, mask: Values | None = None) -> float:
    """The root mean squared error."""
    mean, target = _points(mask, mean=mean, target=target)
    return float((target - mean).square().mean().sqrt())


def regression_nll(mean: Values, std: Values, target: Values, *, mask: Values | None = None) -> float:
    """The mean Gaussian negative log-likelihood in nats, ln(2π)/2 included."""
    mean, std, target = _points(mask, mean=mean, std=std, target=target)
    return float(gaussian_nll(mean, 2 * std.log(), target, full=True))


def interval_coverage(
    mean: Values, std: Values, target: Values, *, level: float = 0.95, mask: Values | None = None
) -> float:
    """The share of targets inside the central interval that holds `level` of the predicted mass."""
    mean, std, target = _points(mask, mean=mean, std=std, target=target)
    return float(((target - mean).abs() <= interval_half_width(level) * std).double().mean())


def regression_ece(
    mean: Values, std: Values, target: Values, *, bins: int = 10, mask: Values | None = None
) -> float:
    """mean_j |q_j − 1/bins|, where q_j is the share of Φ((y − μ)/σ) in the j-th of `bins` equal bins."""
    check_bins(bins, 2)
    mean, std, target = _points(mask, mean=mean, std=std, target=target)
    shares = torch.histc(torch.special.ndtr((target - mean) / std), bins, 0, 1) / len(target)
    return float((shares - 1 / bins).abs().mean())


def weak_lensing_score(mean: Values, std: Values, target: Values, *, mask: Values | None = None) -> float:
    """−mean over samples of Σ over outputs of (r²/σ² + ln σ² + 1000 r²); higher is better.

    Samples run along the first axis. One whose outputs are all masked does not count.
    """
    rows = len(torch.atleast_1d(as_tensor("mean", mean)))
    mean, std, target = _points(mask, mean=mean, std=std, target=target)
    samples = rows if mask is None else int(as_tensor("mask", mask).reshape(rows, -1).any(1).sum())
    misfit = 2 * gaussian_nll(mean, 2 * std.log(), target, reduction="sum")
    return -float(misfit + 1000 * (target - mean).square().sum()) / samples


def interval_half_width(level: float) -> Tensor:
    """How many deviations a central Gaussian interval of mass `level` reaches to either side."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1 (0.95 for a 95% interval), got {level}")
    return -torch.special.ndtri(torch.tensor((1 - level) / 2, dtype=torch.float64, device="cpu"))


def _points(mask: Values | None, **named: Values) -> list[Tensor]:
    """The unmasked points of each argument, as float64 vectors on the CPU."""
    tensors = {name: as_tensor(name, values) for name, values in named.items()}
    shape = tensors["mean"].shape
    counted = torch.ones(shape, dtype=torch.bool) if mask is None else as_tensor("mask", mask)
    for name, tensor in {**tensors, "mask": counted}.items():
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but mean has shape {list(shape)}")
    if counted.dtype != torch.bool:
        raise TypeError(f"mask must be boolean, got {counted.dtype}")
    if not counted.any():
        raise ValueError("there is no point to score: the inputs are empty or all masked")
    points = {name: tensor[counted].double() for name, tensor in tensors.items()}
    for name, values in points.items():
        if not values.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinite values; leave missing points out with `mask`")
    if "std" in points and points["std"].min() <= 0:
        raise ValueError(f"std must be positive, got {float(points['std'].min())}")
    return list(points.values())
