"""Results with several fields. They are pytrees, so they pass through torch.compile, export and vmap."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class EvidentialUncertainty:
    """What a Dirichlet, or a mixture of them, says about each row. Entropies are in nats.

    Attributes:
        prediction: the most probable class after the gate (int64; no gradient).
        confidence: its probability (no gradient).
        entropy: of the gated mean probabilities.
        total: of the mean probabilities before the gate; `aleatoric + epistemic`.
        aleatoric: the expected entropy of a draw from the mixture.
        epistemic: the mutual information between the class and that draw.
        strength: the heads' mean total concentration; low for unfamiliar inputs.
        vacuity: the prior's share of `strength`.
        probs: the gated mean probabilities, if `return_probs` was set.
    """

    prediction: Tensor
    confidence: Tensor
    entropy: Tensor
    total: Tensor
    aleatoric: Tensor
    epistemic: Tensor
    strength: Tensor
    vacuity: Tensor
    probs: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Decomposition:
    """An ensemble's uncertainty about each row, in nats.

    Attributes:
        total: the entropy of the mean probabilities; `aleatoric + epistemic`.
        aleatoric: the members' mean entropy.
        epistemic: their generalised Jensen-Shannon divergence.
        probs: the mean probabilities, if `return_probs` was set.
    """

    total: Tensor
    aleatoric: Tensor
    epistemic: Tensor
    probs: Tensor | None = None


for _result in (EvidentialUncertainty, Decomposition):
    torch.export.register_dataclass(_result, serialized_type_name=f"uqkernels.{_result.__name__}")
