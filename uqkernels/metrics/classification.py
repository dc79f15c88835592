"""The quality of predicted class probabilities, and of a confidence in them."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ._inputs import Values, as_array, as_mask, as_tensor, check_bins, same_points
from ._probs import labelled_rows

_LEAST_PROBABILITY = 2.0**-52


@dataclass(frozen=True, eq=False)
class RiskCoverage:
    """The curve of selective prediction, with one point for each of N inputs.

    Attributes:
        coverage: `[N]`, the share of the inputs that is kept, the most confident first.
        risk: `[N]`, the error rate among those.
        area: the mean of `risk`; lower is better.

    Example:
        >>> from uqkernels import metrics
        >>> metrics.risk_coverage([0.9, 0.1], [True, False])
        RiskCoverage(coverage=array([0.5, 1. ]), risk=array([0. , 0.5]), area=0.25)
    """

    coverage: NDArray[np.float64]
    risk: NDArray[np.float64]
    area: float


def nll(probs: Values, target: Values, *, dim: int = -1, ignore_index: int = -100) -> float:
    """The negative log-likelihood: the mean of −ln probs[target].

    Args:
        probs: `[..., C]`, probabilities that sum to 1 over the classes.
        target: `[...]`, class indices; it may keep the class axis, with one entry.
        dim: the class axis of `probs`; 1 for maps `[B, C, H, W]`.
        ignore_index: rows with this target are left out, whatever they hold.

    Returns:
        Nats. A probability counts as at least 2⁻⁵², so one row adds at most 36.

    Example:
        >>> from uqkernels import metrics
        >>> round(metrics.nll([[0.5, 0.5], [0.0, 1.0]], [0, 1]), 4)
        0.3466
    """
    total, count = 0.0, 0
    for rows, labels in labelled_rows(probs, target, dim, ignore_index):
        total -= float(rows.gather(1, labels[:, None]).clamp(min=_LEAST_PROBABILITY).log().sum())
        count += len(rows)
    return total / count


def brier(probs: Values, target: Values, *, dim: int = -1, ignore_index: int = -100) -> float:
    """The Brier score: the mean of ‖one_hot(target) − probs‖², summed over the classes.

    Args:
        probs: `[..., C]`, probabilities that sum to 1 over the classes.
        target: `[...]`, class indices; it may keep the class axis, with one entry.
        dim: the class axis of `probs`; 1 for maps `[B, C, H, W]`.
        ignore_index: rows with this target are left out, whatever they hold.

    Returns:
        A number between 0 and 2; lower is better.

    Example:
        >>> from uqkernels import metrics
        >>> metrics.brier([[0.5, 0.5], [0.0, 1.0]], [0, 1])
        0.25
    """
    total, count = 0.0, 0
    for rows, labels in labelled_rows(probs, target, dim, ignore_index):
        total += float(rows.scatter(1, labels[:, None], rows.gather(1, labels[:, None]) - 1).square().sum())
        count += len(rows)
    return total / count


def ece(probs: Values, target: Values, *, bins: int = 15, dim: int = -1, ignore_index: int = -100) -> float:
    """The expected calibration error.

        Σ over bins of (the bin's share of the rows) · |its accuracy − its mean confidence|

    Args:
        probs: `[..., C]`, probabilities that sum to 1 over the classes.
        target: `[...]`, class indices; it may keep the class axis, with one entry.
        bins: the number of equal bins (low, high] of the confidence, a row's largest probability.
        dim: the class axis of `probs`; 1 for maps `[B, C, H, W]`.
        ignore_index: rows with this target are left out, whatever they hold.

    Returns:
        A number between 0 and 1; lower is better.

    Example:
        >>> from uqkernels import metrics
        >>> metrics.ece([[0.75, 0.25], [0.75, 0.25]], [0, 1])
        0.25
    """
    return calibration_error(*confidence_bins(probs, target, bins, dim, ignore_index))


def confidence_bins(probs: Values, target: Values, bins: int, dim: int, ignore_index: int) -> Tensor:
    """`[3, occupied bins]`: each one's share of the rows, its mean confidence and its accuracy."""
    check_bins(bins, 1)
    sums = torch.zeros(3, bins, dtype=torch.float64, device="cpu")
    for rows, labels in labelled_rows(probs, target, dim, ignore_index):
        confidence, prediction = rows.max(1)
        values = torch.stack([torch.ones_like(confidence), confidence, prediction == labels])
        sums.index_add_(1, (confidence * bins).ceil().long() - 1, values)
    sums = sums[:, sums[0] > 0]
    return torch.cat([sums[:1] / sums[0].sum(), sums[1:] / sums[0]])


def calibration_error(share: Tensor, confidence: Tensor, accuracy: Tensor) -> float:
    return float(share @ (accuracy - confidence).abs())


def risk_coverage(confidence: Values, correct: Values, *, mask: Values | None = None) -> RiskCoverage:
    """The error rate among the k most confident inputs, for each k. Tied inputs share their errors equally.

    Args:
        confidence: `[...]`, any score that is higher where the prediction is more trusted.
        correct: `[...]`, bool; whether the prediction was right.
        mask: `[...]`, bool; true where an input counts, such as `target != 255`.

    Returns:
        A `RiskCoverage`, with one point for each input.

    Example:
        >>> from uqkernels import metrics
        >>> metrics.risk_coverage([0.9, 0.8, 0.3, 0.1], [True, True, False, False]).risk.round(2)
        array([0.  , 0.  , 0.33, 0.5 ])
    """
    given, right = as_tensor("confidence", confidence), as_tensor("correct", correct)
    if not same_points(given.shape, right.shape):
        raise ValueError(
            f"confidence {tuple(given.shape)} and correct {tuple(right.shape)} must have one shape"
        )
    if mask is not None:
        valid = as_mask(mask, "confidence", given.shape)
        given, right = given[valid], right.reshape(given.shape)[valid]
    scores, hits = as_array("confidence", given), as_array("correct", right)
    if not np.isin(hits, (0, 1)).all():
        order = "; confidence comes first" if np.isin(scores, (0, 1)).all() else ""
        raise ValueError(f"correct must be boolean, such as prediction == target{order}")
    _, tie, sizes = np.unique(-scores.ravel(), return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(tie, weights=1 - hits.ravel()) / sizes, sizes)
    kept = np.arange(1, errors.size + 1)
    risk = errors.cumsum() / kept
    return RiskCoverage(kept / errors.size, risk, float(risk.mean()))
