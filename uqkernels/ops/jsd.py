"""Entropy, the Jensen-Shannon divergence and the decomposition of an ensemble's uncertainty."""

import torch
from torch import Tensor

from ..backends import kernels
from .checks import member_axis, number, scalar
from .dispatch import run
from .results import Decomposition


def entropy(logits: Tensor, *, temperature: Tensor | float = 1.0, dim: int = -1) -> Tensor:
    """The entropy of softmax(logits / temperature) for each row, in nats."""
    return run(kernels.ENTROPY, (logits, scalar("temperature", temperature, above=0)), (dim,))[0]


def uncertainty_decomposition(
    logits: Tensor,
    weights: Tensor | None = None,
    *,
    temperature: Tensor | float = 1.0,
    from_logits: bool = True,
    return_probs: bool = False,
    member_dim: int,
    dim: int = -1,
) -> Decomposition:
    """Splits the entropy of an ensemble's mean prediction into an aleatoric and an epistemic part.

    Args:
        logits: every member's logits, with the members along `member_dim` and the classes along `dim`.
        weights: non-negative, shaped like the logits without `dim`, or `[K]`; divided by their sum.
            None is uniform. They get no gradient.
        temperature: divides the logits; a number or a 0-d tensor.
        from_logits: False takes probabilities, zeros included, and divides each row by its sum.
        return_probs: whether to return the mean probabilities too.
    """
    temperature = scalar("temperature", temperature, above=0)
    if not from_logits and (isinstance(temperature, Tensor) or temperature != 1):
        raise ValueError(f"temperature must be the number 1 with from_logits=False, got {temperature}")
    if isinstance(weights, Tensor) and weights.requires_grad and torch.is_grad_enabled():
        raise ValueError("weights get no gradient from uncertainty_decomposition; pass weights.detach()")
    options = (dim, member_axis(member_dim), from_logits, return_probs)
    return Decomposition(*run(kernels.UNCERTAINTY_DECOMPOSITION, (logits, temperature, weights), options))


def js_divergence(
    p_logits: Tensor,
    q_logits: Tensor,
    *,
    beta: float = 0.5,
    temperature: Tensor | float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    dim: int = -1,
) -> Tensor:
    """beta · KL(p ‖ m) + (1 − beta) · KL(q ‖ m), where m = beta · p + (1 − beta) · q.

    p and q are the softmax of their logits over `temperature`. `mask` is true where a row counts.
    """
    beta = number("beta", beta, above=0)
    if beta >= 1:
        raise ValueError(f"beta must lie strictly between 0 and 1, got {beta}")
    inputs = (p_logits, scalar("temperature", temperature, above=0), q_logits, mask)
    return run(kernels.JS_DIVERGENCE, inputs, (dim, beta, reduction))[0]
