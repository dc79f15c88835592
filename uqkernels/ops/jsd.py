"""Entropy, the Jensen-Shannon and KL divergences, and the decomposition of an ensemble's uncertainty."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, overload

import torch
from torch import Tensor

from ..reference import jsd as reference
from ..reference import scores as scores_reference
from ..runtime.checks import check_axis, check_tensor, number, scalar
from ..runtime.declaration import (
    DIM,
    MEMBER_DIM,
    OUTPUT_DIM,
    REDUCTION,
    Axes,
    Kind,
    Op,
    Operand,
    Stats,
)
from ..runtime.dispatch import run
from ..runtime.registration import register
from ..scaling.chunked import ChunkedLogits, stack_members
from ..scaling.linear_logits import LinearLogits
from .common import (
    BETA,
    FROM_LOGITS,
    LOGITS,
    PROBS,
    RETURN_PROBS,
    SOFTMAX_STATS,
    TEMPERATURE,
    Reduction,
    check_temperature_applies,
    member_axis,
    per_point,
    per_row,
)
from .results import Decomposition, DecompositionWithProbs
from .top_k import TopK, divergence

ENSEMBLE_STATS = Stats("MemberStats", "row_max inv_sum mean_exponent weight baseline top_centered")

ENTROPY = register(
    Op(
        reference.entropy,
        inputs=(LOGITS, TEMPERATURE),
        outputs=per_row("entropy"),
        options=(DIM,),
        row_stats=(SOFTMAX_STATS,),
        light=True,
        has_sigmoid_form=True,
    )
)

SIGMOID_ENTROPY = register(
    Op(reference.sigmoid_entropy, inputs=ENTROPY.inputs, outputs=per_point("entropy"), options=(OUTPUT_DIM,))
)


def entropy(
    logits: Tensor | LinearLogits, *, temperature: Tensor | float = 1.0, sigmoid: bool = False, dim: int = -1
) -> Tensor:
    """The entropy of each row's softmax, which is never stored.

        p = softmax(logits / temperature)        H(p) = −Σ p ln p

    A `DTensor` may be sharded along its rows, its classes or both.

    Args:
        logits: `[..., C]`, a tensor or `LinearLogits`. A logit of `-inf` has probability 0.
        temperature: a positive number or a 0-d tensor, which gets no gradient.
        sigmoid: makes each logit a Bernoulli of its own, as in binary and multi-label tasks. There is then no
            class axis.
        dim: the class axis, shown last in these shapes.

    Returns:
        `[...]`, in nats; with `sigmoid`, of the logits' shape.

    Example:
        >>> import torch, uqkernels
        >>> uqkernels.entropy(torch.tensor([[0.0, 0.0], [3.0, 0.0]]))
        tensor([0.6931, 0.1909])
        >>> uqkernels.entropy(torch.tensor([0.0, 3.0]), sigmoid=True)
        tensor([0.6931, 0.1909])
    """
    temperature = scalar("temperature", temperature, above=0)
    if sigmoid:
        return run(SIGMOID_ENTROPY, (_stored(logits), temperature), (None,))[0]
    return run(ENTROPY, (logits, temperature), (dim,))[0]


def _stored(logits: Any) -> Tensor:
    """Where the results are as large as the logits, chunks would save little."""
    return logits.materialize() if isinstance(logits, ChunkedLogits) else logits


UNCERTAINTY_DECOMPOSITION = register(
    Op(
        reference.uncertainty_decomposition,
        inputs=(
            LOGITS,
            TEMPERATURE,
            Operand("weights", Axes.ROW_MEMBER, Kind.CONSTANT, optional=True, shared_axes=Axes.MEMBER),
        ),
        outputs=(*per_row("total", "aleatoric", "epistemic"), PROBS),
        options=(DIM, MEMBER_DIM, FROM_LOGITS, RETURN_PROBS),
        member_stats=(ENSEMBLE_STATS,),
        light=True,
        has_sigmoid_form=True,
    )
)
# A row is one logit of every member, so its class axis has size 1.
SIGMOID_DECOMPOSITION = register(
    Op(
        reference.sigmoid_decomposition,
        inputs=UNCERTAINTY_DECOMPOSITION.inputs,
        outputs=(*per_row("total", "aleatoric", "epistemic"), replace(PROBS, axes=Axes.ROW)),
        options=UNCERTAINTY_DECOMPOSITION.options,
    )
)


@overload
def uncertainty_decomposition(
    logits: Tensor | Sequence[Tensor | LinearLogits],
    weights: Tensor | None = ...,
    *,
    temperature: Tensor | float = ...,
    from_logits: bool = ...,
    sigmoid: bool = ...,
    return_probs: Literal[True],
    member_dim: int,
    dim: int = ...,
) -> DecompositionWithProbs: ...
@overload
def uncertainty_decomposition(
    logits: Tensor | Sequence[Tensor | LinearLogits],
    weights: Tensor | None = ...,
    *,
    temperature: Tensor | float = ...,
    from_logits: bool = ...,
    sigmoid: bool = ...,
    return_probs: bool = ...,
    member_dim: int,
    dim: int = ...,
) -> Decomposition: ...
def uncertainty_decomposition(
    logits: Tensor | Sequence[Tensor | LinearLogits],
    weights: Tensor | None = None,
    *,
    temperature: Tensor | float = 1.0,
    from_logits: bool = True,
    sigmoid: bool = False,
    return_probs: bool = False,
    member_dim: int,
    dim: int = -1,
) -> Decomposition:
    """Splits the entropy of an ensemble's mean prediction into an aleatoric and an epistemic part.

    With w the weights over their sum:

        p_k = softmax(logits_k / temperature)        probs = Σ_k w_k p_k
        total = H(probs)        aleatoric = Σ_k w_k H(p_k)        epistemic = Σ_k w_k KL(p_k ‖ probs)

    A `DTensor` may be sharded along its rows, its classes or both. Sharded members, `return_probs` and
    `from_logits=False` redistribute it to whole rows.

    Args:
        logits: `[..., K, C]`, every member's; or a list of K tensors or `LinearLogits` of `[..., C]`, with
            `member_dim=0`.
        weights: `[..., K]` or `[K]`, non-negative. None is uniform. They get no gradient.
        temperature: a positive number or a 0-d tensor, which gets no gradient.
        from_logits: False takes probabilities, zeros included, and divides each row by its sum.
        sigmoid: makes each logit, or probability, a Bernoulli of its own, as in binary and multi-label tasks.
            There is then no class axis, and every field keeps all axes but the members'.
        return_probs: whether to return `probs` too.
        member_dim: the axis of the members, shown as K in these shapes.
        dim: the class axis, shown last.

    Returns:
        A `Decomposition`. Each field is `[...]`, but `probs` is `[..., C]` or None.

    Example:
        >>> import torch, uqkernels
        >>> members = torch.tensor([[3.0, 0.0], [0.0, 3.0]])
        >>> result = uqkernels.uncertainty_decomposition(members, member_dim=0)
        >>> result.total, result.aleatoric, result.epistemic
        (tensor(0.6931), tensor(0.1909), tensor(0.5023))
    """
    temperature = scalar("temperature", temperature, above=0)
    check_temperature_applies(temperature, from_logits)
    if isinstance(weights, Tensor) and weights.requires_grad and torch.is_grad_enabled():
        raise ValueError("weights get no gradient from uncertainty_decomposition; pass weights.detach()")
    options = (dim, member_axis(member_dim), from_logits, return_probs)
    members = stack_members(logits, member_dim) if isinstance(logits, (list, tuple)) else logits
    if sigmoid:
        members = _stored(members)
        check_tensor("logits", members)
        check_axis("member_dim", member_dim, "logits", members)
        options = (-1, member_dim % members.dim(), from_logits, return_probs)
        inputs = (members.unsqueeze(-1), temperature, weights)
        return Decomposition(*run(SIGMOID_DECOMPOSITION, inputs, options))
    return Decomposition(*run(UNCERTAINTY_DECOMPOSITION, (members, temperature, weights), options))


JS_DIVERGENCE = register(
    Op(
        reference.js_divergence,
        inputs=(
            Operand("p_logits", Axes.ALL),
            TEMPERATURE,
            Operand("q_logits", Axes.ALL),
            Operand("mask", Axes.ROW, Kind.MASK, optional=True),
        ),
        outputs=per_row("loss"),
        options=(DIM, BETA, REDUCTION),
        member_stats=(ENSEMBLE_STATS,),
        fixed_members=2,
        light=True,
    )
)


def js_divergence(
    p_logits: Tensor | LinearLogits | TopK,
    q_logits: Tensor | LinearLogits | TopK,
    *,
    beta: float = 0.5,
    temperature: Tensor | float = 1.0,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
    dim: int = -1,
) -> Tensor:
    """The generalised Jensen-Shannon divergence between two softmaxes. Both sides get gradients.

        p = softmax(p_logits / temperature)        q = softmax(q_logits / temperature)
        m = beta · p + (1 − beta) · q              loss = beta · KL(p ‖ m) + (1 − beta) · KL(q ‖ m)

    A `DTensor` may be sharded along its rows, its classes or both.

    Args:
        p_logits: `[..., C]`: a tensor, `LinearLogits` or a `TopK`.
        q_logits: likewise, but only one side can be a `TopK`.
        beta: the weight of p, strictly between 0 and 1.
        temperature: a positive number or a 0-d tensor, which gets no gradient.
        mask: `[...]`, bool; true where a row is valid.
        reduction: "mean" over the valid rows, "sum" or "none".
        dim: the class axis, shown last in these shapes.

    Returns:
        A 0-d tensor, or `[...]` with `reduction="none"`; in nats.

    Example:
        >>> import torch, uqkernels
        >>> uqkernels.js_divergence(torch.tensor([[3.0, 0.0]]), torch.tensor([[0.0, 3.0]]))
        tensor(0.5023)
    """
    beta = number("beta", beta, above=0)
    if beta >= 1:
        raise ValueError(f"beta must lie strictly between 0 and 1, got {beta}")
    temperature = scalar("temperature", temperature, above=0)
    return divergence(JS_DIVERGENCE, p_logits, temperature, q_logits, mask, (dim, beta, reduction))


KL_DIVERGENCE = register(
    Op(
        scores_reference.kl_divergence,
        inputs=JS_DIVERGENCE.inputs,
        outputs=per_row("loss"),
        options=(DIM, REDUCTION),
        row_stats=(
            Stats("SoftmaxPairStats", "p_max p_inv_sum q_max q_inv_sum log_sum_ratio"),
            Stats("DivergenceStats", "kl top_centered"),
        ),
        fixed_members=2,
        light=True,
    )
)


def kl_divergence(
    p_logits: Tensor | LinearLogits | TopK,
    q_logits: Tensor | LinearLogits | TopK,
    *,
    temperature: Tensor | float = 1.0,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
    dim: int = -1,
) -> Tensor:
    """KL(p ‖ q) between two softmaxes, which is never negative. Both sides get gradients.

        p = softmax(p_logits / temperature)        q = softmax(q_logits / temperature)
        loss = Σ p ln(p / q)

    A row in which q is 0 where p is not gives `+inf`, and a zero gradient.

    A `DTensor` may be sharded along its rows, its classes or both.

    Args:
        p_logits: `[..., C]`: a tensor, `LinearLogits` or a `TopK`. For the forward KL, the teacher's.
        q_logits: likewise, but only one side can be a `TopK`.
        temperature: a positive number or a 0-d tensor, which gets no gradient.
        mask: `[...]`, bool; true where a row is valid.
        reduction: "mean" over the valid rows, "sum" or "none".
        dim: the class axis, shown last in these shapes.

    Returns:
        A 0-d tensor, or `[...]` with `reduction="none"`; in nats.

    Example:
        >>> import torch, uqkernels
        >>> uqkernels.kl_divergence(torch.tensor([[3.0, 0.0]]), torch.tensor([[0.0, 3.0]]))
        tensor(2.7154)
    """
    temperature = scalar("temperature", temperature, above=0)
    return divergence(KL_DIVERGENCE, p_logits, temperature, q_logits, mask, (dim, reduction))
