"""Entropy, the Jensen-Shannon divergence and the decomposition of an ensemble's uncertainty."""

import torch
from torch import Tensor

from ..backends.kernels import Axes, Kind, Operand
from ..reference import jsd as reference
from .checks import member_axis, number, scalar
from .dispatch import run
from .library import define
from .results import Decomposition
from .signatures import LOGITS, PROBS, per_row

_TEMPERATURE = Operand("temperature", Axes.SCALAR, Kind.CONSTANT)

ENTROPY = define(
    reference.entropy,
    inputs=(LOGITS, _TEMPERATURE),
    outputs=per_row("entropy"),
    options=("dim",),
    row_slots=3,
)


def entropy(logits: Tensor, *, temperature: Tensor | float = 1.0, dim: int = -1) -> Tensor:
    """The entropy of softmax(logits / temperature) for each row, in nats."""
    return run(ENTROPY, (logits, scalar("temperature", temperature, above=0)), (dim,))[0]


UNCERTAINTY_DECOMPOSITION = define(
    reference.uncertainty_decomposition,
    inputs=(
        LOGITS,
        _TEMPERATURE,
        Operand("weights", Axes.ROW_MEMBER, Kind.CONSTANT, optional=True, shared_axes=Axes.MEMBER),
    ),
    outputs=(*per_row("total", "aleatoric", "epistemic"), PROBS),
    options=("dim", "member_dim", "from_logits", "return_probs"),
    member_slots=5,
)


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
    return Decomposition(*run(UNCERTAINTY_DECOMPOSITION, (logits, temperature, weights), options))


JS_DIVERGENCE = define(
    reference.js_divergence,
    inputs=(
        Operand("p_logits", Axes.ALL),
        _TEMPERATURE,
        Operand("q_logits", Axes.ALL),
        Operand("mask", Axes.ROW, Kind.MASK, optional=True),
    ),
    outputs=per_row("loss"),
    options=("dim", "beta", "reduction"),
    row_slots=10,
)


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
    return run(JS_DIVERGENCE, inputs, (dim, beta, reduction))[0]
