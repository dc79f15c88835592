"""A threshold on one of a prediction's scores, beyond which a row is not to be trusted."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._warnings import warn

HIGHER_IS_BETTER = {
    **dict.fromkeys(("confidence", "strength", "log_density", "rho"), True),
    **dict.fromkeys(("entropy", "total", "aleatoric", "epistemic", "vacuity", "energy", "std"), False),
}


@dataclass(frozen=True)
class RejectionThreshold:
    """What `Method.fit_threshold` finds, and `Method.rejects` applies.

    Attributes:
        score: the field of the prediction that is compared.
        value: the worst score that is still kept; a list, if the method has several outputs.
        higher_is_better: True for a confidence, False for an uncertainty.

    Example:
        >>> import torch, uqkernels
        >>> from uqkernels.methods import RejectionThreshold
        >>> prediction = uqkernels.dirichlet_uncertainty(torch.tensor([[5.0, 0.0], [0.0, 0.0]]))
        >>> RejectionThreshold("strength", 10.0, higher_is_better=True).rejects(prediction)
        tensor([False,  True])
    """

    score: str
    value: float | list[float]
    higher_is_better: bool

    def rejects(self, prediction: Any) -> Tensor:
        """Which rows are beyond the threshold, or hold a NaN.

        Args:
            prediction: a result that has the score as a field.

        Returns:
            Booleans of the score's shape.
        """
        scores = score_of(prediction, self.score)
        limit = scores.new_tensor(self.value)
        kept = (scores >= limit if self.higher_is_better else scores <= limit) & scores.isfinite()
        for other in vars(prediction).values():
            if isinstance(other, Tensor) and other.is_floating_point() and other.dim() == scores.dim():
                kept = kept & ~other.isnan()
        return ~kept


def score_of(prediction: Any, name: str) -> Tensor:
    """In at least float32, so that a threshold is not rounded."""
    fields = getattr(prediction, "__dict__", {})
    floating = {key: x for key, x in fields.items() if isinstance(x, Tensor) and x.is_floating_point()}
    if not floating:
        raise TypeError(f"prediction must be what predict returns, got {type(prediction).__name__}")
    rank = min([x.dim() for x in floating.values()])
    if name not in floating or floating[name].dim() > rank:
        choices = [key for key, x in floating.items() if x.dim() == rank]
        raise ValueError(f"score must be one of {choices}, got {name!r}")
    return floating[name].to(torch.promote_types(floating[name].dtype, torch.float32))


def threshold_for(scores: Tensor, name: str, coverage: float, higher_is_better: bool) -> RejectionThreshold:
    """From scores [n, outputs]. The rank is split conformal's: a new row is kept with chance `coverage`."""
    if not scores.isfinite().all():
        raise FloatingPointError(f"val_loader gave a non-finite {name}; look for NaN or inf in its batches")
    # The nudges keep a product that is whole on paper from being rounded up.
    rank = max(math.ceil(coverage * (len(scores) + 1) - 1e-9), 1)
    if rank > len(scores):
        needed = max(math.ceil(coverage / (1 - coverage) - 1e-9), 1)
        raise ValueError(f"coverage={coverage} needs {needed} rows in val_loader, got {len(scores)}")
    sign = -1 if higher_is_better else 1
    limits = (sign * scores).kthvalue(rank, dim=0).values
    if rank < len(scores) and not (sign * scores > limits).any():
        warn(f"the threshold rejects no row of val_loader, whose worst {name} is tied; choose another score")
    return RejectionThreshold(name, (sign * limits).squeeze(0).tolist(), higher_is_better)
