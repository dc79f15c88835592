"""Mixtures of Dirichlet heads."""

from torch import Tensor

from ..backends.kernels import Axes, Kind, Operand
from ..reference import mixture as reference
from ..reference.soft_labels import soft_mixture_loss
from .checks import checked_kl_weight, member_axis, number, scalar, soft_label_options
from .dispatch import run
from .library import define
from .results import EvidentialUncertainty
from .signatures import EVIDENCE, GATE, KL_WEIGHT, PROBS, TARGET, per_row, with_soft_target

_HEADS = (*EVIDENCE, Operand("member_scale", Axes.ROW_MEMBER, optional=True))
_WEIGHTS = Operand("weights", Axes.ROW_MEMBER, optional=True, shared_axes=Axes.MEMBER)

MIXTURE_LOSS = define(
    reference.mixture_loss,
    inputs=(*_HEADS, _WEIGHTS, GATE, TARGET, KL_WEIGHT),
    outputs=per_row("loss"),
    options=("dim", "member_dim", "activation", "clip", "kl_mask_target", "ignore_index", "reduction"),
    row_slots=3,
    member_slots=6,
)
SOFT_MIXTURE_LOSS = define(
    soft_mixture_loss,
    inputs=with_soft_target(MIXTURE_LOSS),
    outputs=per_row("loss"),
    options=(*MIXTURE_LOSS.options, "label_smoothing"),
    row_slots=6,
    member_slots=5,
)


def mixture_loss(
    logits: Tensor,
    weights: Tensor | None,
    target: Tensor,
    *,
    kl_weight: Tensor | float | None = None,
    kl_mask_target: bool = False,
    gate: Tensor | None = None,
    activation: str = "exp",
    prior: Tensor | float = 1.0,
    clip: float = 30.0,
    scale: Tensor | None = None,
    member_scale: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    member_dim: int,
    dim: int = -1,
) -> Tensor:
    """−ln of the mixture's gated probability of the target, plus `kl_weight` times the heads' mean KL.

    Args:
        logits: every head's logits, with the heads along `member_dim` and the classes along `dim`.
        weights: non-negative, shaped like the logits without `dim`, or `[K]`; divided by their sum.
            None is uniform.
        target: class indices, one for each row; or soft labels, shaped like the logits without `member_dim`.
        gate: positive factors on the mixed probabilities, shaped like the logits without `member_dim`.
        member_scale: makes K heads from shared logits, which then have size 1 along `member_dim`.
            It is shaped like the weights of each row, and head k's logits are `member_scale[k] · logits`.

    The other arguments mean what they do in `evidential_loss`.
    """
    kl_weight = checked_kl_weight(kl_weight, logits, dim)
    soft = soft_label_options(target, label_smoothing)
    return run(
        SOFT_MIXTURE_LOSS if soft else MIXTURE_LOSS,
        (logits, scale, scalar("prior", prior, least=0), member_scale, weights, gate, target, kl_weight),
        (dim, member_axis(member_dim), activation, clip, kl_mask_target, ignore_index, reduction, *soft),
    )[0]


MIXTURE_TARGET_KL = define(
    reference.mixture_target_kl,
    inputs=(*_HEADS, TARGET),
    outputs=per_row("loss"),
    options=(
        "dim",
        "member_dim",
        "activation",
        "clip",
        "concentration",
        "reverse",
        "ignore_index",
        "reduction",
    ),
    member_slots=9,
)


def mixture_target_kl(
    logits: Tensor,
    target: Tensor,
    *,
    concentration: float,
    reverse: bool = False,
    activation: str = "exp",
    prior: Tensor | float = 1.0,
    clip: float = 30.0,
    scale: Tensor | None = None,
    member_scale: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    member_dim: int,
    dim: int = -1,
) -> Tensor:
    """The heads' mean KL[Dir(t) ‖ Dir(α_k)], where t is `concentration` at the target and 1 elsewhere.

    `reverse` swaps the KL's arguments. The others mean what they do in `mixture_loss`.
    """
    concentration = number("concentration", concentration, above=0)
    return run(
        MIXTURE_TARGET_KL,
        (logits, scale, scalar("prior", prior, least=0), member_scale, target),
        (dim, member_axis(member_dim), activation, clip, concentration, reverse, ignore_index, reduction),
    )[0]


MIXTURE_UNCERTAINTY = define(
    reference.mixture_uncertainty,
    inputs=(*_HEADS, _WEIGHTS, GATE),
    outputs=(
        Operand("prediction", Axes.ROW, Kind.LABEL),
        Operand("confidence", Axes.ROW, Kind.CONSTANT),
        *per_row("entropy", "total", "aleatoric", "epistemic", "strength", "vacuity"),
        PROBS,
    ),
    options=("dim", "member_dim", "activation", "clip", "return_probs"),
    row_slots=3,
    member_slots=6,
)


def mixture_uncertainty(
    logits: Tensor,
    weights: Tensor | None = None,
    *,
    gate: Tensor | None = None,
    activation: str = "exp",
    prior: Tensor | float = 1.0,
    clip: float = 30.0,
    scale: Tensor | None = None,
    member_scale: Tensor | None = None,
    return_probs: bool = False,
    member_dim: int,
    dim: int = -1,
) -> EvidentialUncertainty:
    """The prediction and uncertainty scores of a mixture; the arguments are those of `mixture_loss`."""
    outputs = run(
        MIXTURE_UNCERTAINTY,
        (logits, scale, scalar("prior", prior, least=0), member_scale, weights, gate),
        (dim, member_axis(member_dim), activation, clip, return_probs),
    )
    return EvidentialUncertainty(*outputs)


FISHER_PROXY = define(
    reference.fisher_proxy,
    inputs=(
        Operand("logits", Axes.ALL, Kind.CONSTANT),
        Operand("target", Axes.ROW, Kind.LABEL, optional=True),
    ),
    outputs=(Operand("proxy", Axes.ROW_MEMBER, Kind.CONSTANT),),
    options=("dim", "member_dim", "ignore_index"),
)


def fisher_proxy(
    logits: Tensor, target: Tensor | None = None, *, ignore_index: int = -100, member_dim: int, dim: int = -1
) -> Tensor:
    """‖one_hot(target) − softmax(logits)‖² for each head of each row; no gradient.

    Without a target, the argmax of the heads' mean logits stands in. An ignored row gives 0.
    """
    return run(FISHER_PROXY, (logits, target), (dim, member_axis(member_dim), ignore_index))[0]
