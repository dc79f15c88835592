"""The quality of predicted class probabilities: `probs` is [..., C] and `target` holds class indices."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ._inputs import Values, as_array, check_bins, sklearn_metrics

# Wide enough for rows rounded to bfloat16, narrow enough to catch logits.
_ROW_SUM_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False)
class RiskCoverage:
    """The error rate (`risk`) among the most confident share (`coverage`) of inputs, and its mean, `area`."""

    coverage: NDArray[np.float64]
    risk: NDArray[np.float64]
    area: float


def nll(probs: Values, target: Values) -> float:
    """Mean −ln p_y in nats. A probability counts as at least 2⁻⁵², so one row adds at most 36."""
    rows, labels = rows_and_labels(probs, target)
    return float(sklearn_metrics().log_loss(labels, rows, labels=np.arange(rows.shape[1])))


def brier(probs: Values, target: Values) -> float:
    """Mean ‖e_y − p‖², summed over the classes: between 0 and 2."""
    rows, labels = rows_and_labels(probs, target)
    classes = np.arange(rows.shape[1])
    return float(sklearn_metrics().brier_score_loss(labels, rows, labels=classes, scale_by_half=False))


def ece(probs: Values, target: Values, *, bins: int = 15) -> float:
    """Expected calibration error: mean |accuracy − confidence| over equal bins (lo, hi] of confidence."""
    check_bins(bins, 1)
    rows, labels = rows_and_labels(probs, target)
    confidence = rows.max(axis=1)
    bin_of_row = np.ceil(confidence * bins).astype(np.intp) - 1
    gaps = np.bincount(bin_of_row, weights=(rows.argmax(axis=1) == labels) - confidence)
    return float(np.abs(gaps).sum() / len(rows))


def risk_coverage(confidence: Values, correct: Values) -> RiskCoverage:
    """The curve of selective prediction, one point an input. Tied inputs share their errors equally."""
    scores, hits = as_array("confidence", confidence), as_array("correct", correct)
    if scores.shape != hits.shape:
        raise ValueError(f"confidence {scores.shape} and correct {hits.shape} must have one shape")
    if not np.isin(hits, (0, 1)).all():
        raise ValueError("correct must be boolean, such as prediction == target")
    _, tie, sizes = np.unique(-scores.ravel(), return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(tie, weights=1 - hits.ravel()) / sizes, sizes)
    kept = np.arange(1, errors.size + 1)
    risk = errors.cumsum() / kept
    return RiskCoverage(kept / errors.size, risk, float(risk.mean()))


def rows_and_labels(probs: Values, target: Values) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    rows, labels = as_array("probs", probs), as_array("target", target)
    if rows.ndim == 0 or rows.shape[:-1] != labels.shape or rows.shape[-1] < 2:
        raise ValueError(
            f"probs {rows.shape} must have the shape of target {labels.shape} and then at least 2 classes"
        )
    classes = rows.shape[-1]
    rows, labels = rows.reshape(-1, classes), labels.ravel()
    sums = rows.sum(axis=1, keepdims=True)
    if rows.min() < 0 or np.abs(sums - 1).max() > _ROW_SUM_TOLERANCE:
        raise ValueError("probs must be non-negative and sum to 1 over the last axis; are they logits?")
    invalid = (labels < 0) | (labels >= classes) | (labels != np.floor(labels))
    if invalid.any():
        raise ValueError(f"target must hold integers in [0, {classes}), got {labels[invalid][0]:g}")
    return rows / sums, labels.astype(np.intp)
