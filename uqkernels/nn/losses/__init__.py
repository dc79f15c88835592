"""Each loss as a module: the constructor takes the function's settings, and `forward` a batch's tensors.

The pickles of 0.1.0 look for the classes here.
"""

from .base import _Loss as _Loss
from .divergences import JSDivergence, KLDivergence
from .evidential import DirichletKL, EvidentialLoss, MixtureLoss, MixtureTargetKL
from .gaussian import Fisher8Loss, GaussianNLL

__all__ = [
    "DirichletKL",
    "EvidentialLoss",
    "Fisher8Loss",
    "GaussianNLL",
    "JSDivergence",
    "KLDivergence",
    "MixtureLoss",
    "MixtureTargetKL",
]
