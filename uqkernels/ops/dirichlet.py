"""Dirichlet evidence, gate and KL."""

from torch import Tensor

from ..backends import kernels
from .checks import check_axis, check_tensor, scalar, soft_label_options
from .dispatch import run
from .results import EvidentialUncertainty


def checked_kl_weight(kl_weight: Tensor | float | None, logits: Tensor, dim: int) -> Tensor | float:
    """The default shrinks with the number of classes, because the KL grows with it."""
    if kl_weight is not None:
        return scalar("kl_weight", kl_weight, least=0)
    check_tensor("logits", logits)
    check_axis("dim", dim, "logits", logits)
    return 0.1 / max(logits.shape[dim], 1)


def dirichlet_kl(alpha: Tensor, other: Tensor | None = None, *, dim: int = -1) -> Tensor:
    """KL[Dir(alpha) ‖ Dir(other)] for each row.

    Args:
        alpha: positive concentrations.
        other: concentrations of alpha's shape, or `[C]`; None means all ones.
        dim: the class axis.
    """
    if other is None:
        return run(kernels.DIRICHLET_KL, (alpha,), (dim,))[0]
    return run(kernels.DIRICHLET_PAIR_KL, (alpha, other), (dim,))[0]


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
        kernels.SOFT_EVIDENTIAL_LOSS if soft else kernels.EVIDENTIAL_LOSS,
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
        kernels.MIXTURE_UNCERTAINTY,
        (logits, scale, scalar("prior", prior, least=0), None, None, gate),
        (dim, None, activation, clip, return_probs),
    )
    return EvidentialUncertainty(*outputs)
