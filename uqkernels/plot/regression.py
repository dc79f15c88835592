"""Gaussian predictions along one input, and how often their intervals hold the target."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..metrics._inputs import Values
from ..metrics.intervals import half_widths, highest_level
from ..metrics.regression import check_order, coverages
from ._axes import axes_or_new, finite_array, named

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def regression_bands(
    x: Values,
    mean: Values,
    std: Values,
    target: Values | None = None,
    *,
    levels: float | Sequence[float] = (0.5, 0.95),
    calibration_scores: Values | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The predicted mean over `x`, the bands of `metrics.interval_half_width`, and the targets as dots.

    Args:
        x: `[N]` or `[N, 1]`, in any order.
        mean: `[N]` or `[N, 1]`, the predicted means.
        std: `[N]` or `[N, 1]`, the predicted standard deviations.
        target: `[N]` or `[N, 1]`; None draws no dots.
        levels: the predicted mass that each band holds.
        calibration_scores: of one output, such as a calibrated `Fisher8` holds; the bands are then conformal.
        ax: where to draw; None makes a new pyplot figure.

    Returns:
        The axes.

    Example:
        >>> from uqkernels import plot
        >>> plot.regression_bands([0, 1, 2], [0, 1, 4], [0.1, 0.2, 0.4]).get_legend_handles_labels()[1]
        ['mean', '50%', '95%']
    """
    given = {"x": x, "mean": mean, "std": std} | ({} if target is None else {"target": target})
    arrays = {name: finite_array(name, values) for name, values in given.items()}
    for name, array in arrays.items():
        if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
            raise ValueError(f"{name} must be [N] or [N, 1], got shape {list(array.shape)}")
        if len(array) != len(arrays["x"]):
            raise ValueError(f"{name} has {len(array)} points, but x has {len(arrays['x'])}")
    if arrays["std"].min() < 0:
        raise ValueError(f"std must not be negative, got {arrays['std'].min():g}; is it a log variance?")
    ascending = np.unique(levels).tolist()
    widths = half_widths(ascending, calibration_scores)
    if widths.shape[1] != 1:
        raise ValueError(f"calibration_scores must be of one output, got {widths.shape[1]}; pass one column")
    order = arrays["x"].ravel().argsort(kind="stable")
    xs, means, stds, *targets = (array.ravel()[order] for array in arrays.values())
    if targets:
        check_order(*map(torch.from_numpy, (means, stds, targets[0])))

    ax = axes_or_new(ax)
    (line,) = ax.plot(xs, means, label="mean")
    for rank, (level, width) in enumerate(zip(ascending, widths[:, 0].tolist(), strict=True)):
        lower, upper, label = means - width * stds, means + width * stds, f"{100 * level:g}%"
        ax.fill_between(xs, lower, upper, facecolor=line.get_color(), alpha=0.35 / (1 + rank), label=label)
    if targets:
        ax.scatter(xs, targets[0], s=8, color="0.2", label="target")
    ax.legend()
    return ax


def interval_coverage(
    mean: Values,
    std: Values,
    target: Values,
    *,
    mask: Values | None = None,
    calibration_scores: Values | None = None,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """`metrics.interval_coverage` against the level. Below the diagonal, the intervals are too narrow.

    The levels run from 1% to 99%, or as far as `calibration_scores` reach. The legend gives the mean distance
    from the diagonal.

    Args:
        mean: `[...]`, the predicted means.
        std: `[...]`, the predicted standard deviations, positive.
        target: `[...]`.
        mask: `[...]`, bool; true where a point is valid.
        calibration_scores: such as a calibrated `Fisher8` holds; the intervals are then conformal.
        label: a name for the legend. Reuse `ax` to compare models.
        ax: where to draw; None makes a new pyplot figure.

    Returns:
        The axes.

    Example:
        >>> from uqkernels import plot
        >>> plot.interval_coverage([0, 0], [1, 1], [9, -9], label="ours").get_legend_handles_labels()[1]
        ['ours, mean gap 0.500']
    """
    levels = np.arange(1, 100) / 100
    if calibration_scores is not None:
        levels = levels[levels <= highest_level(calibration_scores)]
    covered = coverages(mean, std, target, levels.tolist(), mask, calibration_scores)

    ax = axes_or_new(ax)
    ax.axline((0, 0), slope=1, color="0.6", linestyle="--", linewidth=1, zorder=1)
    ax.plot(levels, covered, label=named(label, f"mean gap {np.abs(covered - levels).mean():.3f}"))
    ax.set(xlim=(0, 1), ylim=(0, 1.01), xlabel="level of the interval", ylabel="share of targets inside")
    ax.legend(loc="upper left")
    return ax
