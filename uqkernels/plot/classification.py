"""Calibration, the detection of out-of-distribution (OOD) inputs, and selective prediction."""

from typing import TYPE_CHECKING

import numpy as np

from .. import metrics
from ..metrics._inputs import Values, check_bins
from ..metrics.classification import calibration_error, confidence_bins
from ..metrics.detection import SPLIT_BY_LABEL, check_two_groups
from ._axes import axes_or_new, finite_array, named

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def reliability_diagram(
    probs: Values,
    target: Values,
    *,
    bins: int = 15,
    dim: int = -1,
    ignore_index: int = -100,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Accuracy against mean confidence in each bin of `metrics.ece`; a dot's area grows with its inputs.

    Args:
        probs: `[..., C]`, probabilities that sum to 1 over the classes.
        target: `[...]`, class indices; it may keep the class axis, with one entry.
        bins: the number of equal bins of the confidence.
        dim: the class axis of `probs`; 1 for maps `[B, C, H, W]`.
        ignore_index: rows with this target are left out, whatever they hold.
        label: a name for the legend. Reuse `ax` to compare models.
        ax: where to draw; None makes a new pyplot figure.

    Returns:
        The axes.

    Example:
        >>> from uqkernels import plot
        >>> ax = plot.reliability_diagram([[0.75, 0.25], [0.75, 0.25]], [0, 1], label="ours")
        >>> ax.get_legend_handles_labels()[1]
        ['ours, ECE 0.250']
    """
    occupied = confidence_bins(probs, target, bins, dim, ignore_index)
    error, (shares, x, y) = calibration_error(*occupied), occupied.numpy()

    ax = axes_or_new(ax)
    ax.axline((0, 0), slope=1, color="0.6", linestyle="--", linewidth=1, zorder=1)
    (line,) = ax.plot(x, y, linewidth=1.2, label=named(label, f"ECE {error:.3f}"))
    ax.scatter(x, y, s=10 + 400 * shares, color=line.get_color(), alpha=0.7, clip_on=False)
    ax.set(xlim=(0, 1.03), ylim=(-0.03, 1.03), xlabel="confidence", ylabel="accuracy")
    ax.legend(loc="upper left")
    return ax


def score_histograms(
    in_distribution: Values,
    out_of_distribution: Values,
    *,
    bins: int = 40,
    log: bool = False,
    score_name: str = "score",
    ax: "Axes | None" = None,
) -> "Axes":
    """A score's spread over in-distribution and OOD inputs, as shares of each group in common bins.

    Args:
        in_distribution: `[...]`, the scores of inputs like the training data.
        out_of_distribution: `[...]`, the scores of the others; of any size.
        bins: the number of bins.
        log: spaces the bins logarithmically, which suits `strength`, `vacuity` and `epistemic`.
        score_name: the label of the horizontal axis.
        ax: where to draw; None makes a new pyplot figure.

    Returns:
        The axes.

    Example:
        >>> from uqkernels import plot
        >>> plot.score_histograms([90, 400, 2000], [11, 30], log=True, score_name="strength").get_xscale()
        'log'
    """
    check_bins(bins, 1)
    groups = {
        "in distribution": finite_array("in_distribution", in_distribution, log=log).ravel(),
        "out of distribution": finite_array("out_of_distribution", out_of_distribution, log=log).ravel(),
    }
    check_two_groups(
        f"score_histograms({SPLIT_BY_LABEL})",
        in_distribution=in_distribution,
        out_of_distribution=out_of_distribution,
    )
    if log:
        groups = {name: np.log(scores) for name, scores in groups.items()}
    edges = np.histogram_bin_edges(np.concatenate(list(groups.values())), bins)

    ax = axes_or_new(ax)
    for name, scores in groups.items():
        shares = np.histogram(scores, edges)[0] / len(scores)
        ax.stairs(shares, np.exp(edges) if log else edges, fill=True, alpha=0.6, label=name)
    ax.set(xscale="log" if log else "linear", xlabel=score_name, ylabel="share of the group")
    ax.legend()
    return ax


def risk_coverage(
    confidence: Values,
    correct: Values,
    *,
    mask: Values | None = None,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The error rate among the most confident share of the inputs: the curve of `metrics.risk_coverage`.

    Args:
        confidence: `[...]`, any score that is higher where the prediction is more trusted.
        correct: `[...]`, bool; whether the prediction was right.
        mask: `[...]`, bool; true where an input counts.
        label: a name for the legend. Reuse `ax` to compare scores.
        ax: where to draw; None makes a new pyplot figure.

    Returns:
        The axes.

    Example:
        >>> from uqkernels import plot
        >>> plot.risk_coverage([0.9, 0.1], [True, False]).get_legend_handles_labels()[1]
        ['area 0.2500']
    """
    curve = metrics.risk_coverage(confidence, correct, mask=mask)
    ax = axes_or_new(ax)
    ax.plot(curve.coverage, curve.risk, label=named(label, f"area {curve.area:.4f}"))
    ax.set(xlim=(0, 1), xlabel="coverage", ylabel="error rate")
    ax.legend(loc="upper left")
    return ax
