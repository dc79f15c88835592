"""Published uncertainty methods as thin modules over the fused ops, and a loop that trains them."""

from uqkernels.methods.base import Method, MethodOutput
from uqkernels.methods.etn import ETN
from uqkernels.methods.etn_adapters import (
    ImageClassifierAdapter,
    LanguageModelAdapter,
    SequenceClassifierAdapter,
)
from uqkernels.methods.fisher8 import Fisher8, Fisher8Prediction
from uqkernels.methods.fisher8_diagnostics import StepReadout, local_kl_variance
from uqkernels.methods.gem import GEM, GEMPrediction
from uqkernels.methods.guide import GUIDE, GUIDEPrediction
from uqkernels.methods.guide_blocks import ResidualBlock, ResidualMLP, resnet32
from uqkernels.methods.long_tail import (
    count_classes,
    long_tailed_subset,
    shifted_prior,
    stratified_split,
    subset_with_prior,
)
from uqkernels.methods.spectral import apply_spectral_norm
from uqkernels.methods.training import fit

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
