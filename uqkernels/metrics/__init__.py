"""Evaluation metrics. They take tensors on any device, arrays or lists, and compute in float64."""

from uqkernels.metrics.classification import RiskCoverage, brier, ece, nll, risk_coverage
from uqkernels.metrics.detection import aupr, auroc, fpr_at_tpr

__all__ = [
    "RiskCoverage",
    "aupr",
    "auroc",
    "brier",
    "ece",
    "fpr_at_tpr",
    "nll",
    "risk_coverage",
]
