"""What GEM's small networks make of the features, and the prediction that follows from it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...ops.mixture import mixture_uncertainty
from ...ops.results import EvidentialUncertainty, EvidentialUncertaintyWithProbs
from ...runtime.result import register_result
from .settings import Settings


@register_result
@dataclass(frozen=True, eq=False, kw_only=True)
class GEMPrediction(EvidentialUncertaintyWithProbs):
    """What `GEM.predict` returns: the fields of `EvidentialUncertainty`, `probs` included, and four more.

    For feature maps each `[N]` is `[N, H, W]`, and the classes and the heads lie along GEM's `dim`.

    Attributes:
        energy: `[N]`, the output of the energy network.
        log_density: `[N]`, of the features under the class Gaussians; 0 with `density="off"`.
        rho: `[N]`, the factor between 0 and 1 that the density puts on the evidence.
        weights: `[N, K]`, the router's.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from uqkernels.methods import GEM
        >>> result = GEM(nn.Identity(), 8, 5, density="off").predict(torch.randn(2, 8))
        >>> result.probs.shape, result.weights.shape, result.rho
        (torch.Size([2, 5]), torch.Size([2, 3]), tensor([1., 1.]))
    """

    energy: Tensor
    log_density: Tensor
    rho: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Readout:
    """The small networks' outputs for N rows of features."""

    energy: Tensor  # [N]
    gate: Tensor  # [N, C]
    routing: Tensor  # [N, K], before the softmax
    logits: Tensor  # [N, K, C]
    rho: Tensor | None  # [N]

    def first(self, rows: int) -> "Readout":
        rho = None if self.rho is None else self.rho[:rows]
        return Readout(self.energy[:rows], self.gate[:rows], self.routing[:rows], self.logits[:rows], rho)

    def scores(
        self, settings: Settings, weights: Tensor, return_probs: bool = False
    ) -> EvidentialUncertainty:
        options = {"gate": self.gate, "return_probs": return_probs, **evidence(settings, self.rho)}
        return mixture_uncertainty(self.logits, weights, member_dim=1, **options)


def evidence(settings: Settings, rho: Tensor | None) -> dict[str, Any]:
    """The ops' keywords that turn a head's logits into concentrations."""
    return {"activation": "exp", "prior": settings.epsilon, "clip": settings.clip, "scale": rho}
