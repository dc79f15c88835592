"""The losses as modules, two output layers, and a schedule for the KL's weight."""

from uqkernels.nn.annealing import KLAnnealing
from uqkernels.nn.heads import EvidentialHead, MixtureHead
from uqkernels.nn.losses import (
    DirichletKL,
    EvidentialLoss,
    Fisher8Loss,
    GaussianNLL,
    JSDivergence,
    MixtureLoss,
    MixtureTargetKL,
)

__all__ = [
    "DirichletKL",
    "EvidentialHead",
    "EvidentialLoss",
    "Fisher8Loss",
    "GaussianNLL",
    "JSDivergence",
    "KLAnnealing",
    "MixtureHead",
    "MixtureLoss",
    "MixtureTargetKL",
]
