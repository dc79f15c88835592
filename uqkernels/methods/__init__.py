"""Published uncertainty methods as thin modules over the fused ops, and a loop that trains them."""

from uqkernels.methods.base import Method, MethodOutput
from uqkernels.methods.etn import ETN
from uqkernels.methods.etn_adapters import (
    ImageClassifierAdapter,
    LanguageModelAdapter,
    SequenceClassifierAdapter,
)
from uqkernels.methods.gem import GEM, GEMPrediction
from uqkernels.methods.spectral import apply_spectral_norm
from uqkernels.methods.training import fit

__all__ = [
    "ETN",
    "GEM",
    "GEMPrediction",
    "ImageClassifierAdapter",
    "LanguageModelAdapter",
    "Method",
    "MethodOutput",
    "SequenceClassifierAdapter",
    "apply_spectral_norm",
    "fit",
]
