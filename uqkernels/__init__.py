"""Fused, numerically stable kernels for uncertainty quantification in PyTorch."""

import importlib
from typing import TYPE_CHECKING

from . import _aliases
from ._warnings import UsageWarning
from .ops.dirichlet import dirichlet_kl, dirichlet_uncertainty, evidential_loss
from .ops.fisher import fisher8_loss, fisher_precondition, gaussian_nll
from .ops.jsd import entropy, js_divergence, kl_divergence, uncertainty_decomposition
from .ops.mixture import fisher_proxy, mixture_loss, mixture_target_kl, mixture_uncertainty
from .ops.regression import (
    evidential_regression_loss,
    evidential_regression_uncertainty,
    gaussian_decomposition,
)
from .ops.results import Decomposition, EvidentialUncertainty, GaussianDecomposition, TokenScores
from .ops.scores import token_scores
from .ops.streaming import StreamingDecomposition
from .ops.top_k import TopK
from .runtime.backends.selection import active_backend, use_backend
from .scaling.linear_logits import LinearLogits

_aliases.install()

__version__ = "0.2.0"

__all__ = [
    "Decomposition",
    "EvidentialUncertainty",
    "GaussianDecomposition",
    "LinearLogits",
    "StreamingDecomposition",
    "TokenScores",
    "TopK",
    "UsageWarning",
    "active_backend",
    "dirichlet_kl",
    "dirichlet_uncertainty",
    "entropy",
    "evidential_loss",
    "evidential_regression_loss",
    "evidential_regression_uncertainty",
    "fisher8_loss",
    "fisher_precondition",
    "fisher_proxy",
    "fit",
    "gaussian_decomposition",
    "gaussian_nll",
    "js_divergence",
    "kl_divergence",
    "methods",
    "metrics",
    "mixture_loss",
    "mixture_target_kl",
    "mixture_uncertainty",
    "nn",
    "plot",
    "token_scores",
    "uncertainty_decomposition",
    "use_backend",
]

if TYPE_CHECKING:
    from . import methods, metrics, nn, plot
    from .methods import fit
else:

    def __getattr__(name: str) -> object:
        """The layers above the ops load on first use, to keep the import quick."""
        if name == "fit":
            return importlib.import_module(".methods", __name__).fit
        if name in ("methods", "metrics", "nn", "plot"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
