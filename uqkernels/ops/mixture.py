"""Mixtures of Dirichlet heads."""

from typing import Literal, overload

from torch import Tensor

from ..reference import mixture as reference
from ..runtime.checks import number, scalar
from ..runtime.declaration import (
    DIM,
    IGNORE_INDEX,
    MEMBER_DIM,
    REDUCTION,
    Axes,
    Kind,
    Op,
    Operand,
    Option,
    Stats,
)
from ..runtime.dispatch import run
from ..runtime.registration import register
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
    PROBS,
    RETURN_PROBS,
    TARGET,
    Activation,
    Reduction,
    checked_kl_weight,
    member_axis,
    per_row,
    soft_label_options,
    with_soft_target,
)
from .results import EvidentialUncertainty, EvidentialUncertaintyWithProbs

_HEADS = (*EVIDENCE, Operand("member_scale", Axes.ROW_MEMBER, optional=True, expands_members=True))
_HEAD_OPTIONS = (DIM, MEMBER_DIM, ACTIVATION, CLIP, CENTER)
_WEIGHTS = Operand("weights", Axes.ROW_MEMBER, optional=True, shared_axes=Axes.MEMBER)

MIXTURE_LOSS = register(
    Op(
        reference.mixture_loss,
        inputs=(*_HEADS, _WEIGHTS, GATE, TARGET, KL_WEIGHT),
        outputs=per_row("loss"),
        options=(*_HEAD_OPTIONS, KL_MASK_TARGET, IGNORE_INDEX, REDUCTION),
        row_stats=(Stats("MixtureStats", "grad_rest grad_target mean_kl"),),
        member_stats=(
            Stats("MixtureHeadStats", "weight inv_strength alpha_target alpha_rest kl kl_common_term"),
            CENTER_STATS,
        ),
    )
)
SOFT_MIXTURE_LOSS = register(
    Op(
        reference.soft_mixture_loss,
        inputs=with_soft_target(MIXTURE_LOSS),
        outputs=per_row("loss"),
        options=(*MIXTURE_LOSS.options, LABEL_SMOOTHING),
        row_stats=(Stats("SoftMixtureStats", "inv_total p_rest mean_kl"), LABEL_STATS),
        member_stats=(
            Stats("SoftHeadStats", "weight inv_strength kl kl_common_term"),
            Stats("SoftHeadBaseline", "baseline"),
            CENTER_STATS,
        ),
    )
)


def mixture_loss(
    logits: Tensor,
    weights: Tensor | None,
    target: Tensor,
    *,
    kl_weight: Tensor | float | None = None,
    kl_mask_target: bool = False,
    gate: Tensor | None = None,
    activation: Activation = "exp",
    prior: Tensor | float = 1.0,
    clip: float = 30.0,
    center: bool = False,
    scale: Tensor | None = None,
    member_scale: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    member_dim: int,
    dim: int = -1,
) -> Tensor:
    """The log loss of a mixture of K evidential heads, plus a KL that penalises each head's evidence.

    With w the weights over their sum, and y the labels as a distribution over the classes:

        α_k = scale · activation(logits_k) + prior        p ∝ gate · Σ_k w_k α_k / Σ α_k
        loss = −Σ y ln p + kl_weight · Σ_k w_k KL[Dir(α_k) ‖ Dir(1)]

    A `DTensor` that is sharded along its members or classes is redistributed to whole rows.

    Args:
        logits: `[..., K, C]`.
        weights: `[..., K]` or `[K]`, non-negative. None is uniform.
        target: `[...]`, class indices; or `[..., C]`, floating soft labels. Each row of those is divided by
            its sum, and a row of zeros is ignored. They get no gradient.
        kl_weight: a number or a 0-d tensor, which gets no gradient. None means 0.1 / C.
        kl_mask_target: whether the KL sees y + (1 − y) α in place of α, which is 1 at a hard label.
        gate: `[..., C]`, positive factors on the mixed probabilities.
        activation: "exp", "softplus", "relu" or "identity".
        prior: a number, or a 0-d tensor that may be learned.
        clip: "exp" sees the logits clamped to ±clip; at most 60.
        center: first subtracts from each head's logits the mean of its finite ones.
        scale: `[...]`, a factor on each row's evidence.
        member_scale: `[..., K]`; makes K heads, `member_scale[k] · logits`, from logits `[..., 1, C]`.
        ignore_index: rows with this class index are ignored.
        label_smoothing: the share of each row's labels that is spread evenly over the classes.
        reduction: "mean" over the valid rows, "sum" or "none".
        member_dim: the axis of the heads, shown as K in these shapes.
        dim: the class axis, shown last.

    Returns:
        A 0-d tensor, or `[...]` with `reduction="none"`.

    Example:
        >>> import torch, uqkernels
        >>> logits = torch.tensor([[[2.0, 0.0], [0.0, 2.0]]])  # one row, two heads, two classes
        >>> uqkernels.mixture_loss(logits, None, torch.tensor([0]), kl_weight=0, member_dim=1)
        tensor(0.6931)
    """
    kl_weight = checked_kl_weight(kl_weight, logits, dim)
    soft = soft_label_options(target, label_smoothing)
    head_options = dim, member_axis(member_dim), activation, clip, center
    return run(
        SOFT_MIXTURE_LOSS if soft else MIXTURE_LOSS,
        (logits, scale, scalar("prior", prior, least=0), member_scale, weights, gate, target, kl_weight),
        (*head_options, kl_mask_target, ignore_index, reduction, *soft),
    )[0]


MIXTURE_TARGET_KL = register(
    Op(
        reference.mixture_target_kl,
        inputs=(*_HEADS, TARGET),
        outputs=per_row("loss"),
        options=(
            *_HEAD_OPTIONS,
            Option("concentration", "float"),
            Option("reverse", "bool"),
            IGNORE_INDEX,
            REDUCTION,
        ),
        member_stats=(PAIR_KL_STATS, CENTER_STATS),
    )
)


def mixture_target_kl(
    logits: Tensor,
    target: Tensor,
    *,
    concentration: float,
    reverse: bool = False,
    activation: Activation = "exp",
    prior: Tensor | float = 1.0,
    clip: float = 30.0,
    center: bool = False,
    scale: Tensor | None = None,
    member_scale: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    member_dim: int,
    dim: int = -1,
) -> Tensor:
    """The mean KL from a Dirichlet that is sharp at the target to each of K evidential heads.

        α_k = scale · activation(logits_k) + prior        t = concentration at the target, 1 elsewhere
        loss = Σ_k KL[Dir(t) ‖ Dir(α_k)] / K

    A `DTensor` that is sharded along its members or classes is redistributed to whole rows.

    Args:
        logits: `[..., K, C]`.
        target: `[...]`, class indices.
        concentration: a positive number.
        reverse: swaps the KL's arguments.
        activation: "exp", "softplus", "relu" or "identity".
        prior: a number, or a 0-d tensor that may be learned.
        clip: "exp" sees the logits clamped to ±clip; at most 60.
        center: first subtracts from each head's logits the mean of its finite ones.
        scale: `[...]`, a factor on each row's evidence.
        member_scale: `[..., K]`; makes K heads, `member_scale[k] · logits`, from logits `[..., 1, C]`.
        ignore_index: rows with this class index are ignored.
        reduction: "mean" over the valid rows, "sum" or "none".
        member_dim: the axis of the heads, shown as K in these shapes.
        dim: the class axis, shown last.

    Returns:
        A 0-d tensor, or `[...]` with `reduction="none"`.

    Example:
        >>> import torch, uqkernels
        >>> logits = torch.tensor([[[3.0, 0.0], [1.0, 0.0]]])  # one row, two heads, two classes
        >>> uqkernels.mixture_target_kl(logits, torch.tensor([0]), concentration=20, member_dim=1)
        tensor(1.7095)
    """
    concentration = number("concentration", concentration, above=0)
    head_options = dim, member_axis(member_dim), activation, clip, center
    return run(
        MIXTURE_TARGET_KL,
        (logits, scale, scalar("prior", prior, least=0), member_scale, target),
        (*head_options, concentration, reverse, ignore_index, reduction),
    )[0]


MIXTURE_UNCERTAINTY = register(
    Op(
        reference.mixture_uncertainty,
        inputs=(*_HEADS, _WEIGHTS, GATE),
        outputs=(
            Operand("prediction", Axes.ROW, Kind.LABEL),
            Operand("confidence", Axes.ROW, Kind.CONSTANT),
            *per_row("entropy", "total", "aleatoric", "epistemic", "strength", "vacuity"),
            PROBS,
        ),
        options=(*_HEAD_OPTIONS, RETURN_PROBS),
        row_stats=(Stats("UncertaintyStats", "inv_gated entropy strength"),),
        member_stats=(
            Stats("HeadStats", "weight inv_strength excess excess_grad_log"),
            Stats("HeadUncertainty", "aleatoric epistemic"),
            CENTER_STATS,
        ),
    )
)


@overload
def mixture_uncertainty(
    logits: Tensor,
    weights: Tensor | None = ...,
    *,
    gate: Tensor | None = ...,
    activation: Activation = ...,
    prior: Tensor | float = ...,
    clip: float = ...,
    center: bool = ...,
    scale: Tensor | None = ...,
    member_scale: Tensor | None = ...,
    return_probs: Literal[True],
    member_dim: int,
    dim: int = ...,
) -> EvidentialUncertaintyWithProbs: ...
@overload
def mixture_uncertainty(
    logits: Tensor,
    weights: Tensor | None = ...,
    *,
    gate: Tensor | None = ...,
    activation: Activation = ...,
    prior: Tensor | float = ...,
    clip: float = ...,
    center: bool = ...,
    scale: Tensor | None = ...,
    member_scale: Tensor | None = ...,
    return_probs: bool = ...,
    member_dim: int,
    dim: int = ...,
) -> EvidentialUncertainty: ...
def mixture_uncertainty(
    logits: Tensor,
    weights: Tensor | None = None,
    *,
    gate: Tensor | None = None,
    activation: Activation = "exp",
    prior: Tensor | float = 1.0,
    clip: float = 30.0,
    center: bool = False,
    scale: Tensor | None = None,
    member_scale: Tensor | None = None,
    return_probs: bool = False,
    member_dim: int,
    dim: int = -1,
) -> EvidentialUncertainty:
    """The prediction and uncertainty scores of a mixture of K heads. Pass the settings it was trained with.

    With w the weights over their sum:

        α_k = scale · activation(logits_k) + prior        S_k = Σ α_k        p = Σ_k w_k α_k / S_k
        total = H(p)        aleatoric = Σ_k w_k [ψ(S_k + 1) − Σ α_k ψ(α_k + 1) / S_k]
        epistemic = total − aleatoric        strength = Σ_k w_k S_k        vacuity = C · prior / strength
        probs ∝ p · gate        entropy = H(probs)

    A `DTensor` that is sharded along its members or classes is redistributed to whole rows.

    Args:
        logits: `[..., K, C]`.
        weights: `[..., K]` or `[K]`, non-negative. None is uniform.
        gate: `[..., C]`, positive factors on the mixed probabilities.
        activation: "exp", "softplus", "relu" or "identity".
        prior: a number, or a 0-d tensor that may be learned.
        clip: "exp" sees the logits clamped to ±clip; at most 60.
        center: first subtracts from each head's logits the mean of its finite ones.
        scale: `[...]`, a factor on each row's evidence.
        member_scale: `[..., K]`; makes K heads, `member_scale[k] · logits`, from logits `[..., 1, C]`.
        return_probs: whether to return `probs` too.
        member_dim: the axis of the heads, shown as K in these shapes.
        dim: the class axis, shown last.

    Returns:
        An `EvidentialUncertainty`. Each field is `[...]`, but `probs` is `[..., C]` or None.

    Example:
        >>> import torch, uqkernels
        >>> agree, disagree = [[5.0, 0.0], [5.0, 0.0]], [[5.0, 0.0], [0.0, 5.0]]
        >>> uqkernels.mixture_uncertainty(torch.tensor([agree, disagree]), member_dim=1).epistemic
        tensor([0.0030, 0.6259])
    """
    outputs = run(
        MIXTURE_UNCERTAINTY,
        (logits, scale, scalar("prior", prior, least=0), member_scale, weights, gate),
        (dim, member_axis(member_dim), activation, clip, center, return_probs),
    )
    return EvidentialUncertainty(*outputs)


FISHER_PROXY = register(
    Op(
        reference.fisher_proxy,
        inputs=(
            Operand("logits", Axes.ALL, Kind.CONSTANT),
            Operand("target", Axes.ROW, Kind.LABEL, optional=True),
        ),
        outputs=(Operand("proxy", Axes.ROW_MEMBER, Kind.CONSTANT),),
        options=(DIM, MEMBER_DIM, IGNORE_INDEX),
        light=True,
    )
)


def fisher_proxy(
    logits: Tensor, target: Tensor | None = None, *, ignore_index: int = -100, member_dim: int, dim: int = -1
) -> Tensor:
    """Each head's squared gradient of the cross-entropy, which stands in for its Fisher information.

        proxy_k = ‖one_hot(target) − softmax(logits_k)‖²

    A `DTensor` that is sharded along its members or classes is redistributed to whole rows.

    Args:
        logits: `[..., K, C]`.
        target: `[...]`, class indices. None means the argmax of the heads' mean logits.
        ignore_index: rows with this class index give 0.
        member_dim: the axis of the heads, shown as K in these shapes.
        dim: the class axis, shown last.

    Returns:
        `[..., K]`, without gradient.

    Example:
        >>> import torch, uqkernels
        >>> logits = torch.tensor([[[0.0, 0.0], [2.0, 0.0]]])  # one row, two heads, two classes
        >>> uqkernels.fisher_proxy(logits, torch.tensor([0]), member_dim=1)
        tensor([[0.5000, 0.0284]])
    """
    return run(FISHER_PROXY, (logits, target), (dim, member_axis(member_dim), ignore_index))[0]
