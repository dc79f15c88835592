"""Pictures of uncertainty, drawn with matplotlib (the `plot` extra).

Each function takes tensors on any device, arrays or lists. It draws on `ax`, or else on a new pyplot figure,
and returns the axes.
"""

from .classification import reliability_diagram, risk_coverage, score_histograms
from .images import uncertainty_map
from .regression import interval_coverage, regression_bands
from .text import tokens

__all__ = [
    "interval_coverage",
    "regression_bands",
    "reliability_diagram",
    "risk_coverage",
    "score_histograms",
    "tokens",
    "uncertainty_map",
]
