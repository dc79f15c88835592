"""Dirichlet evidence, gate and KL."""

from torch import Tensor

from ..backends.kernels import Axes, Kind, Operand
from ..reference import dirichlet as reference
from ..reference.soft_labels import soft_evidential_loss
from .checks import checked_kl_weight, scalar, soft_label_options
from .dispatch import run
from .library import define
from .mixture import MIXTURE_UNCERTAINTY
from .results import EvidentialUncertainty
from .signatures import EVIDENCE, GATE, KL_WEIGHT, TARGET, per_row, with_soft_target

_ALPHA = Operand("alpha", Axes.ALL)

DIRICHLET_KL = define(
    reference.dirichlet_kl, inputs=(_ALPHA,), outputs=per_row("kl"), options=("dim",), row_slots=1
)
DIRICHLET_PAIR_KL = define(
    reference.dirichlet_pair_kl,
    inputs=(_ALPHA, Operand("other", Axes.ALL, shared_axes=Axes.CLASS)),
    outputs=per_row("kl"),
    options=("dim",),
    row_slots=9,
)


def dirichlet_kl(alpha: Tensor, other: Tensor | None = None, *, dim: int = -1) -> Tensor:
    """KL[Dir(alpha) ‖ Dir(other)] for each row.

    Args:
        alpha: positive concentrations.
        other: concentrations of alpha's shape, or `[C]`; None means all ones.
        dim: the class axis.
    """
    if other is None:
        return run(DIRICHLET_KL, (alpha,), (dim,))[0]
    return run(DIRICHLET_PAIR_KL, (alpha, other), (dim,))[0]


EVIDENTIAL_LOSS = define(
    reference.evidential_loss,
    inputs=(
        *EVIDENCE,
        GATE,
        TARGET,
        KL_WEIGHT,
        Operand("class_weight", Axes.CLASS, Kind.CONSTANT, optional=True),
    ),
    outputs=per_row("loss"),
    options=("dim", "activation", "clip", "data_term", "kl_mask_target", "ignore_index", "reduction"),
    row_slots=5,
)
SOFT_EVIDENTIAL_LOSS = define(
    soft_evidential_loss,
    inputs=with_soft_target(EVIDENTIAL_LOSS),
    outputs=per_row("loss"),
    options=(*EVIDENTIAL_LOSS.options, "label_smoothing"),
    row_slots=10,
)


def evidential_loss(
    logits: Tensor,
    target: Tensor,
    *,
    data_term: str = "log",
    kl_weight: Tensor | float | None = None,
    kl_mask_target: bool = True,
    gate: Tensor | None = None,
    activation: str = "exp",
    prior: Tensor | float = 1.0,
    clip: float = 30.0,
    scale: Tensor | None = None,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    dim: int = -1,
) -> Tensor:
    """A data term plus `kl_weight · KL[Dir(α) ‖ Dir(1)]`, where α = scale · activation(logits) + prior.

    Args:
        logits: any rank, with the classes along `dim`.
        target: class indices, shaped like the logits without `dim`; or soft labels y, floating and shaped
            like the logits. Each row of those is divided by its sum, and a row of zeros does not count.
            They get no gradient.
        data_term: "log", "brier", "mse" or "digamma".
        kl_weight: a number or a 0-d tensor; None means 0.1 / C.
        kl_mask_target: whether the KL sees y + (1 − y) α in place of α, which is 1 at a hard label.
        gate: positive factors on the probabilities, shaped like the logits ("log" and "brier" only).
        activation: "exp", "softplus", "relu" or "identity".
        prior: a number, or a 0-d tensor that may be learned.
        clip: "exp" sees the logits clamped to ±clip; at most 60.
        scale: a factor on each row's evidence.
        class_weight: `[C]`; weighs each row by its target's entry, or by their mean under soft labels.
        ignore_index: rows with this class index do not count.
        label_smoothing: the share of each row's labels that is spread evenly over the classes.
        reduction: "mean", "sum" or "none".
        dim: the class axis.
    """
    if gate is not None and data_term in ("mse", "digamma"):
        raise ValueError(f"gate needs data_term 'log' or 'brier', got {data_term!r}")
    kl_weight = checked_kl_weight(kl_weight, logits, dim)
    soft = soft_label_options(target, label_smoothing)
    return run(
        SOFT_EVIDENTIAL_LOSS if soft else EVIDENTIAL_LOSS,
        (logits, scale, scalar("prior", prior, least=0), gate, target, kl_weight, class_weight),
        (dim, activation, clip, data_term, kl_mask_target, ignore_index, reduction, *soft),
    )[0]


def dirichlet_uncertainty(
    logits: Tensor,
    *,
    gate: Tensor | None = None,
    activation: str = "exp",
    prior: Tensor | float = 1.0,
    clip: float = 30.0,
    scale: Tensor | None = None,
    return_probs: bool = False,
    dim: int = -1,
) -> EvidentialUncertainty:
    """The prediction and uncertainty scores of one evidential head.

    The arguments mean what they do in `evidential_loss`; pass the ones that the head was trained with.
    """
    outputs = run(
        MIXTURE_UNCERTAINTY,
        (logits, scale, scalar("prior", prior, least=0), None, None, gate),
        (dim, None, activation, clip, return_probs),
    )
    return EvidentialUncertainty(*outputs)
