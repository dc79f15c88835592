"""One Dirichlet for each row: its KL, its loss and its uncertainty."""

from typing import Literal, get_args, overload

from torch import Tensor

from ..reference import dirichlet as reference
from ..runtime.checks import scalar
from ..runtime.declaration import DIM, IGNORE_INDEX, REDUCTION, Axes, Kind, Op, Operand, Option, Stats
from ..runtime.dispatch import run
from ..runtime.registration import register
from ..scaling.linear_logits import LinearLogits
from .common import (
    ACTIVATION,
    CENTER,
    CENTER_STATS,
    CLIP,
    EVIDENCE,
    GATE,
    KL_MASK_TARGET,
    KL_WEIGHT,
    LABEL_SMOOTHING,
    LABEL_STATS,
    PAIR_KL_STATS,
    TARGET,
    Activation,
    DataTerm,
    Reduction,
    checked_kl_weight,
    per_row,
    soft_label_options,
    with_soft_target,
)
from .mixture import MIXTURE_UNCERTAINTY
from .results import EvidentialUncertainty, EvidentialUncertaintyWithProbs

_ALPHA = Operand("alpha", Axes.ALL)

DIRICHLET_KL = register(
    Op(
        reference.dirichlet_kl,
        inputs=(_ALPHA,),
        outputs=per_row("kl"),
        options=(DIM,),
        row_stats=(Stats("UniformKlStats", "common_term"),),
        light=True,
    )
)
DIRICHLET_PAIR_KL = register(
    Op(
        reference.dirichlet_pair_kl,
        inputs=(_ALPHA, Operand("other", Axes.ALL, shared_axes=Axes.CLASS)),
        outputs=per_row("kl"),
        options=(DIM,),
        row_stats=(PAIR_KL_STATS,),
    )
)


def dirichlet_kl(alpha: Tensor, other: Tensor | None = None, *, dim: int = -1) -> Tensor:
    """The KL divergence between two Dirichlet distributions, for each row.

    With β for `other`, S = Σ α and B = Σ β, in a form that does not cancel at large concentrations:

        KL[Dir(α) ‖ Dir(β)] = ln Γ(S) − ln Γ(B) + Σ [ln Γ(β) − ln Γ(α) + (α − β) (ψ(α) − ψ(S))]

    A `DTensor` may be sharded along its rows, its classes or both.

    Args:
        alpha: `[..., C]`, positive concentrations.
        other: `[..., C]` or `[C]`, positive concentrations. None means all ones.
        dim: the class axis, shown last in these shapes.

    Returns:
        `[...]`, in nats.

    Example:
        >>> import torch, uqkernels
        >>> uqkernels.dirichlet_kl(torch.tensor([[2.0, 3.0], [1e8, 1e8]]))
        tensor([0.2349, 8.8311])
    """
    if other is None:
        return run(DIRICHLET_KL, (alpha,), (dim,))[0]
    return run(DIRICHLET_PAIR_KL, (alpha, other), (dim,))[0]


EVIDENTIAL_LOSS = register(
    Op(
        reference.evidential_loss,
        inputs=(
            *EVIDENCE,
            GATE,
            TARGET,
            KL_WEIGHT,
            Operand(
                "class_weight",
                Axes.CLASS,
                Kind.CONSTANT,
                optional=True,
                how_to_learn="pass reduction='none' and weigh the rows yourself",
            ),
        ),
        outputs=per_row("loss"),
        options=(
            DIM,
            ACTIVATION,
            CLIP,
            CENTER,
            Option("data_term", "str", get_args(DataTerm)),
            KL_MASK_TARGET,
            IGNORE_INDEX,
            REDUCTION,
        ),
        row_stats=(
            Stats("EvidentialStats", "inv_total linear quadratic target_grad_log_alpha kl_common_term"),
        ),
        member_stats=(CENTER_STATS,),
        light=True,
    )
)
SOFT_EVIDENTIAL_LOSS = register(
    Op(
        reference.soft_evidential_loss,
        inputs=with_soft_target(EVIDENTIAL_LOSS),
        outputs=per_row("loss"),
        options=(*EVIDENTIAL_LOSS.options, LABEL_SMOOTHING),
        row_stats=(
            Stats("SoftEvidentialStats", "weight inv_total p_rest kl_common_term linear damping gap_grad"),
            LABEL_STATS,
        ),
        member_stats=(CENTER_STATS,),
    )
)


def evidential_loss(
    logits: Tensor | LinearLogits,
    target: Tensor,
    *,
    data_term: DataTerm = "log",
    kl_weight: Tensor | float | None = None,
    kl_mask_target: bool = True,
    gate: Tensor | None = None,
    activation: Activation = "exp",
    prior: Tensor | float = 1.0,
    clip: float = 30.0,
    center: bool = False,
    scale: Tensor | None = None,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    dim: int = -1,
) -> Tensor:
    """The loss of evidential deep learning: a data term, plus a KL that penalises evidence.

        α = scale · activation(logits) + prior        S = Σ α        p ∝ α · gate
        loss = data term + kl_weight · KL[Dir(α) ‖ Dir(1)]

    With y the labels as a distribution over the classes, the data terms are

        "log"      −Σ y ln p                "mse"      ‖y − p‖² + Σ p (1 − p) / (S + 1)
        "brier"    ‖y − p‖²                 "digamma"  Σ y (ψ(S) − ψ(α))

    A `DTensor` may be sharded along its rows, its classes or both. Soft labels and `label_smoothing`
    redistribute it to whole rows.

    Args:
        logits: `[..., C]`, a tensor or `LinearLogits`.
        target: `[...]`, class indices; or `[..., C]`, floating soft labels. Each row of those is divided by
            its sum, and a row of zeros is ignored. They get no gradient.
        data_term: one of the four above.
        kl_weight: a number or a 0-d tensor, which gets no gradient. None means 0.1 / C.
        kl_mask_target: whether the KL sees y + (1 − y) α in place of α, which is 1 at a hard label.
        gate: `[..., C]`, positive factors on the probabilities; for "log" and "brier" only.
        activation: "exp", "softplus", "relu" or "identity".
        prior: a number, or a 0-d tensor that may be learned.
        clip: "exp" sees the logits clamped to ±clip; at most 60.
        center: first subtracts from the logits the mean of their row's finite ones. Cross-entropy leaves that
            offset free, so a model that was trained with it needs this.
        scale: `[...]`, a factor on each row's evidence.
        class_weight: `[C]`; weighs each row by its target's entry, or by their mean under soft labels.
        ignore_index: rows with this class index are ignored.
        label_smoothing: the share of each row's labels that is spread evenly over the classes.
        reduction: "mean" over the valid rows, "sum" or "none".
        dim: the class axis, shown last in these shapes.

    Returns:
        A 0-d tensor, or `[...]` with `reduction="none"`.

    Example:
        >>> import torch, uqkernels
        >>> logits = torch.tensor([[2.0, 0.0, -1.0], [0.5, 1.5, 0.0]], requires_grad=True)
        >>> loss = uqkernels.evidential_loss(logits, torch.tensor([0, 1]))
        >>> loss.backward()
        >>> round(loss.item(), 3), logits.grad.shape
        (0.487, torch.Size([2, 3]))
        >>> pretrained = torch.tensor([[-80.0, -70.0, -75.0]])
        >>> uqkernels.evidential_loss(pretrained, torch.tensor([2]), center=True, kl_weight=0)
        tensor(4.3335)
    """
    if gate is not None and data_term in ("mse", "digamma"):
        raise ValueError(f"gate needs data_term 'log' or 'brier', got {data_term!r}")
    kl_weight = checked_kl_weight(kl_weight, logits, dim)
    soft = soft_label_options(target, label_smoothing)
    return run(
        SOFT_EVIDENTIAL_LOSS if soft else EVIDENTIAL_LOSS,
        (logits, scale, scalar("prior", prior, least=0), gate, target, kl_weight, class_weight),
        (dim, activation, clip, center, data_term, kl_mask_target, ignore_index, reduction, *soft),
    )[0]


@overload
def dirichlet_uncertainty(
    logits: Tensor | LinearLogits,
    *,
    gate: Tensor | None = ...,
    activation: Activation = ...,
    prior: Tensor | float = ...,
    clip: float = ...,
    center: bool = ...,
    scale: Tensor | None = ...,
    return_probs: Literal[True],
    dim: int = ...,
) -> EvidentialUncertaintyWithProbs: ...
@overload
def dirichlet_uncertainty(
    logits: Tensor | LinearLogits,
    *,
    gate: Tensor | None = ...,
    activation: Activation = ...,
    prior: Tensor | float = ...,
    clip: float = ...,
    center: bool = ...,
    scale: Tensor | None = ...,
    return_probs: bool = ...,
    dim: int = ...,
) -> EvidentialUncertainty: ...
def dirichlet_uncertainty(
    logits: Tensor | LinearLogits,
    *,
    gate: Tensor | None = None,
    activation: Activation = "exp",
    prior: Tensor | float = 1.0,
    clip: float = 30.0,
    center: bool = False,
    scale: Tensor | None = None,
    return_probs: bool = False,
    dim: int = -1,
) -> EvidentialUncertainty:
    """The prediction and uncertainty scores of one evidential head. Pass the settings it was trained with.

        α = scale · activation(logits) + prior        strength = S = Σ α        p = α / S
        total = H(p)        aleatoric = ψ(S + 1) − Σ p ψ(α + 1)        epistemic = total − aleatoric
        probs ∝ p · gate        entropy = H(probs)        vacuity = C · prior / S

    A `DTensor` may be sharded along its rows, its classes or both. `return_probs` redistributes it to whole
    rows.

    Args:
        logits: `[..., C]`, a tensor or `LinearLogits`.
        gate: `[..., C]`, positive factors on the probabilities.
        activation: "exp", "softplus", "relu" or "identity".
        prior: a number, or a 0-d tensor that may be learned.
        clip: "exp" sees the logits clamped to ±clip; at most 60.
        center: first subtracts from the logits the mean of their row's finite ones. Cross-entropy leaves that
            offset free, so a model that was trained with it needs this.
        scale: `[...]`, a factor on each row's evidence.
        return_probs: whether to return `probs` too.
        dim: the class axis, shown last in these shapes.

    Returns:
        An `EvidentialUncertainty`. Each field is `[...]`, but `probs` is `[..., C]` or None.

    Example:
        >>> import torch, uqkernels
        >>> result = uqkernels.dirichlet_uncertainty(torch.tensor([[0.0, 4.0, 0.0], [-3.0, -4.0, -4.0]]))
        >>> result.prediction, result.vacuity
        (tensor([1, 0]), tensor([0.0503, 0.9720]))
    """
    outputs = run(
        MIXTURE_UNCERTAINTY,
        (logits, scale, scalar("prior", prior, least=0), None, None, gate),
        (dim, None, activation, clip, center, return_probs),
    )
    return EvidentialUncertainty(*outputs)
