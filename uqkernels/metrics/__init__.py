"""Evaluation metrics. They take tensors on any device, arrays or lists, and compute in float64."""

from .classification import RiskCoverage, brier, ece, nll, risk_coverage
from .detection import aupr, auroc, fpr_at_tpr
from .intervals import interval_half_width
from .long_tail import ShotAccuracy, shot_accuracy
from .regression import (
    interval_coverage,
    regression_ece,
    regression_nll,
    rmse,
    weak_lensing_score,
)

__all__ = [
    "RiskCoverage",
    "ShotAccuracy",
    "aupr",
    "auroc",
    "brier",
    "ece",
    "fpr_at_tpr",
    "interval_coverage",
    "interval_half_width",
    "nll",
    "regression_ece",
    "regression_nll",
    "risk_coverage",
    "rmse",
    "shot_accuracy",
    "weak_lensing_score",
]
