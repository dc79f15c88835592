"""GEM-FI: a gated mixture of evidential heads, scaled by the density of the features."""

from .model import GEM
from .readout import GEMPrediction
from .spectral import apply_spectral_norm

__all__ = ["GEM", "GEMPrediction", "apply_spectral_norm"]
