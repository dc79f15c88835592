"""Results with several fields. `runtime/result.py` has what they can all do."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from ..runtime.result import Result, register_result


@register_result
@dataclass(frozen=True, eq=False)
class EvidentialUncertainty(Result):
    """What a Dirichlet, or a mixture of them, says about each row. Entropies are in nats.

    Each field has one number for each row, `[...]`, but `probs` is `[..., C]`.

    Attributes:
        prediction: the most probable class after the gate (int64; no gradient).
        confidence: its probability (no gradient).
        entropy: of the gated mean probabilities.
        total: of the mean probabilities before the gate; `aleatoric + epistemic`.
        aleatoric: the expected entropy of a draw from the mixture.
        epistemic: the mutual information between the class and that draw.
        strength: the heads' mean total concentration; low for out-of-distribution inputs.
        vacuity: the prior's share of `strength`.
        probs: the gated mean probabilities, if `return_probs` was set.

    Example:
        >>> import torch, uqkernels
        >>> result = uqkernels.dirichlet_uncertainty(torch.zeros(1, 2), return_probs=True)
        >>> result.strength, result.probs
        (tensor([4.]), tensor([[0.5000, 0.5000]]))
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


@register_result
@dataclass(frozen=True, eq=False)
class Decomposition(Result):
    """An ensemble's uncertainty about each row, in nats.

    Each field has one number for each row, `[...]`, but `probs` is `[..., C]`.

    Attributes:
        total: the entropy of the mean probabilities; `aleatoric + epistemic`.
        aleatoric: the members' mean entropy.
        epistemic: their generalised Jensen-Shannon divergence.
        probs: the mean probabilities, if `return_probs` was set.

    Example:
        >>> import torch, uqkernels
        >>> result = uqkernels.uncertainty_decomposition(torch.eye(2), return_probs=True, member_dim=0)
        >>> result.total, result.probs
        (tensor(0.6931), tensor([0.5000, 0.5000]))
    """

    total: Tensor
    aleatoric: Tensor
    epistemic: Tensor
    probs: Tensor | None = None


@register_result
@dataclass(frozen=True, eq=False)
class GaussianDecomposition(Result):
    """A regression's prediction and its uncertainty, which is in variances. Each field is `[...]`.

    Attributes:
        mean: the prediction.
        total: the variance of the target around it; `aleatoric + epistemic`.
        aleatoric: the expected variance of the noise.
        epistemic: the variance of the predicted mean itself.

    Example:
        >>> import torch, uqkernels
        >>> result = uqkernels.gaussian_decomposition(torch.tensor([1.0, 3.0]), torch.zeros(2), member_dim=0)
        >>> result.mean, result.total.sqrt()
        (tensor(2.), tensor(1.4142))
    """

    mean: Tensor
    total: Tensor
    aleatoric: Tensor
    epistemic: Tensor


@register_result
@dataclass(frozen=True, eq=False)
class TokenScores(Result):
    """What a softmax p of the tempered logits z says about each row, in nats.

    Each field is `[...]`, but for the K ids of a `target` and the `top_k` classes, which are `[..., K]`.

    Attributes:
        log_prob: ln p at the target, if there was one. Where it is `-inf`, it sends no gradient.
        entropy: H(p).
        logsumexp: ln Σ exp(z).
        varentropy: the variance of ln p under p (no gradient).
        mean_logit: the mean of the finite z (no gradient).
        top_logits: the `top_k` largest z in descending order, if any were asked for (no gradient).
        top_ids: their classes (int64); of equal logits, the lower class comes first.

    Example:
        >>> import torch, uqkernels
        >>> scores = uqkernels.token_scores(torch.tensor([[0.0, 3.0, 1.0]]), top_k=2)
        >>> scores.top_logits - scores.logsumexp.unsqueeze(-1)
        tensor([[-0.1698, -2.1698]])
    """

    log_prob: Tensor | None
    entropy: Tensor
    logsumexp: Tensor
    varentropy: Tensor
    mean_logit: Tensor
    top_logits: Tensor | None = None
    top_ids: Tensor | None = None


# What `return_probs=True` returns. Only a type checker tells these from the classes above.
if TYPE_CHECKING:

    class EvidentialUncertaintyWithProbs(EvidentialUncertainty):
        probs: Tensor

    class DecompositionWithProbs(Decomposition):
        probs: Tensor

else:
    EvidentialUncertaintyWithProbs, DecompositionWithProbs = EvidentialUncertainty, Decomposition
