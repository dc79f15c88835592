"""Published uncertainty methods as thin modules over the fused ops, and a loop that trains them."""

from .base import Method, MethodOutput
from .etn import ETN, ImageClassifierAdapter, LanguageModelAdapter, SequenceClassifierAdapter
from .fisher8 import Fisher8, Fisher8Prediction, StepReadout, local_kl_variance
from .gem import GEM, GEMPrediction, apply_spectral_norm
from .guide import (
    GUIDE,
    GUIDEPrediction,
    ResidualBlock,
    ResidualMLP,
    count_classes,
    long_tailed_subset,
    resnet32,
    shifted_prior,
    stratified_split,
    subset_with_prior,
)
from .rejection import RejectionThreshold
from .training import fit

__all__ = [
    "ETN",
    "GEM",
    "GUIDE",
    "Fisher8",
    "Fisher8Prediction",
    "GEMPrediction",
    "GUIDEPrediction",
    "ImageClassifierAdapter",
    "LanguageModelAdapter",
    "Method",
    "MethodOutput",
    "RejectionThreshold",
    "ResidualBlock",
    "ResidualMLP",
    "SequenceClassifierAdapter",
    "StepReadout",
    "apply_spectral_norm",
    "count_classes",
    "fit",
    "local_kl_variance",
    "long_tailed_subset",
    "resnet32",
    "shifted_prior",
    "stratified_split",
    "subset_with_prior",
]
