"""The losses as modules, two output layers, and a schedule for the KL's weight."""

from .annealing import KLAnnealing
from .density import FeatureDensity
from .heads import EvidentialHead, MixtureHead
from .losses import (
    DirichletKL,
    EvidentialLoss,
    Fisher8Loss,
    GaussianNLL,
    JSDivergence,
    KLDivergence,
    MixtureLoss,
    MixtureTargetKL,
)
from .regression import EvidentialRegressionHead, EvidentialRegressionLoss

__all__ = [
    "DirichletKL",
    "EvidentialHead",
    "EvidentialLoss",
    "EvidentialRegressionHead",
    "EvidentialRegressionLoss",
    "FeatureDensity",
    "Fisher8Loss",
    "GaussianNLL",
    "JSDivergence",
    "KLAnnealing",
    "KLDivergence",
    "MixtureHead",
    "MixtureLoss",
    "MixtureTargetKL",
]
