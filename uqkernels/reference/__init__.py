"""The ops in plain PyTorch: their readable definition, and the fallback on any device.

Every function takes float64 tensors whose last axes are members and classes, in that order, and
returns a tuple. A loss returns each row's value and each row's weight in the mean.
"""

from .dirichlet import dirichlet_kl, dirichlet_pair_kl, evidential_loss
from .fisher import fisher8_loss, fisher_precondition, gaussian_nll
from .jsd import entropy, js_divergence, uncertainty_decomposition
from .mixture import fisher_proxy, mixture_loss, mixture_target_kl, mixture_uncertainty
from .soft_labels import soft_evidential_loss, soft_mixture_loss

__all__ = [
    "dirichlet_kl",
    "dirichlet_pair_kl",
    "entropy",
    "evidential_loss",
    "fisher8_loss",
    "fisher_precondition",
    "fisher_proxy",
    "gaussian_nll",
    "js_divergence",
    "mixture_loss",
    "mixture_target_kl",
    "mixture_uncertainty",
    "soft_evidential_loss",
    "soft_mixture_loss",
    "uncertainty_decomposition",
]
