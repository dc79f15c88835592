"""Mixtures of Dirichlet heads."""

from torch import Tensor

from ..backends import kernels
from .checks import member_axis, number, scalar, soft_label_options
from .dirichlet import checked_kl_weight
from .dispatch import run
from .results import EvidentialUncertainty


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
        kernels.SOFT_MIXTURE_LOSS if soft else kernels.MIXTURE_LOSS,
        (logits, scale, scalar("prior", prior, least=0), member_scale, weights, gate, target, kl_weight),
        (dim, member_axis(member_dim), activation, clip, kl_mask_target, ignore_index, reduction, *soft),
    )[0]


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
        kernels.MIXTURE_TARGET_KL,
        (logits, scale, scalar("prior", prior, least=0), member_scale, target),
        (dim, member_axis(member_dim), activation, clip, concentration, reverse, ignore_index, reduction),
    )[0]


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
        kernels.MIXTURE_UNCERTAINTY,
        (logits, scale, scalar("prior", prior, least=0), member_scale, weights, gate),
        (dim, member_axis(member_dim), activation, clip, return_probs),
    )
    return EvidentialUncertainty(*outputs)


def fisher_proxy(
    logits: Tensor, target: Tensor | None = None, *, ignore_index: int = -100, member_dim: int, dim: int = -1
) -> Tensor:
    """‖one_hot(target) − softmax(logits)‖² for each head of each row; no gradient.

    Without a target, the argmax of the heads' mean logits stands in. An ignored row gives 0.
    """
    return run(kernels.FISHER_PROXY, (logits, target), (dim, member_axis(member_dim), ignore_index))[0]
