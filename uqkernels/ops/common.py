"""What the families share: the types of the choices, operands, options, statistics and argument checks."""

from dataclasses import replace
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..runtime.checks import check_axis, check_tensor, number, scalar
from ..runtime.declaration import Axes, Kind, Op, Operand, Option, Options, Stats
from ..runtime.declaration import Reduction as Reduction
from ..runtime.torch_private import forward_ad_is_active
from ..scaling.linear_logits import LinearLogits
from .evidence import lack_of_evidence

Activation = Literal["exp", "softplus", "relu", "identity"]
DataTerm = Literal["log", "brier", "mse", "digamma"]
RegressionActivation = Literal["softplus", "identity"]
Normalize = Literal["batch", "point", "none"]

MAX_CLIP = 60.0  # MAX_CLASSES concentrations of exp(60) still sum to a float32


def _check_clip(clip: float) -> None:
    if number("clip", clip, above=0) > MAX_CLIP:
        raise ValueError(f"clip must be at most {MAX_CLIP}, got {clip}")


ACTIVATION = Option("activation", "str", get_args(Activation))
CLIP = Option("clip", "float", check=_check_clip)
CENTER = Option("center", "bool", default=False)
KL_MASK_TARGET = Option("kl_mask_target", "bool")
LABEL_SMOOTHING = Option("label_smoothing", "float")
BETA = Option("beta", "float")
FROM_LOGITS = Option("from_logits", "bool")
RETURN_PROBS = Option("return_probs", "bool")

LOGITS = Operand("logits", Axes.ALL)
EVIDENCE = (
    replace(LOGITS, look=lack_of_evidence),
    Operand("scale", Axes.ROW, optional=True),
    Operand("prior", Axes.SCALAR),
)
GATE = Operand("gate", Axes.ROW_CLASS, optional=True)
TARGET = Operand("target", Axes.ROW, Kind.LABEL)
KL_WEIGHT = Operand(
    "kl_weight",
    Axes.SCALAR,
    Kind.CONSTANT,
    how_to_learn="pass kl_weight=0 and add kl_weight * dirichlet_kl(alpha) yourself",
)
TEMPERATURE = Operand(
    "temperature", Axes.SCALAR, Kind.CONSTANT, how_to_learn="leave it out and pass logits / temperature"
)
POINT_MASK = Operand("mask", Axes.ALL, Kind.MASK, optional=True)
PROBS = Operand("probs", Axes.ROW_CLASS, enabled_by=RETURN_PROBS.name)

SOFTMAX_STATS = Stats("SoftmaxStats", "row_max inv_sum mean_exponent")
PAIR_KL_STATS = Stats(
    "PairKlStats",
    "inv_strength ratio residual delta_alpha delta_beta common_term top_class top_gap top_grad_log_alpha",
)
CENTER_STATS = Stats("CenterStats", "mean_logit mean_logit_error inv_count", enabled_by=CENTER.name)
LABEL_STATS = Stats("LabelStats", "top_label inv_label_sum label_rest")


def per_row(*names: str) -> tuple[Operand, ...]:
    return tuple(Operand(name, Axes.ROW) for name in names)


def per_point(*names: str) -> tuple[Operand, ...]:
    return tuple(Operand(name, Axes.ALL) for name in names)


def with_soft_target(loss: Op) -> tuple[Operand, ...]:
    """Its inputs, with a target that may also be a distribution over the classes."""
    soft_target = replace(TARGET, axes=Axes.ROW_CLASS, shared_axes=Axes.ROW)
    return tuple(soft_target if operand is TARGET else operand for operand in loss.inputs)


def checked_kl_weight(
    kl_weight: Tensor | float | None, logits: Tensor | LinearLogits, dim: int
) -> Tensor | float:
    """The default shrinks with the number of classes, because the KL grows with it."""
    if kl_weight is not None:
        return scalar("kl_weight", kl_weight, least=0)
    try:
        return 0.1 / max(logits.shape[dim], 1)
    except (AttributeError, IndexError, TypeError):
        tensor = logits._stand_in() if isinstance(logits, LinearLogits) else logits
        check_tensor("logits", tensor)
        check_axis("dim", dim, "logits", tensor)
        raise


def soft_label_options(target: Tensor, label_smoothing: float) -> Options:
    """What a loss's op for soft labels adds to its options; nothing if hard labels will do."""
    if type(label_smoothing) is not float:
        label_smoothing = number("label_smoothing", label_smoothing)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must lie between 0 and 1, got {label_smoothing}")
    if not (isinstance(target, Tensor) and target.is_floating_point()):
        return (label_smoothing,) if label_smoothing > 0 else ()
    has_tangent = forward_ad_is_active() and forward_ad.unpack_dual(target).tangent is not None
    if has_tangent or (target.requires_grad and torch.is_grad_enabled()):
        raise ValueError("target gets no gradient, but it requires one; pass target.detach()")
    return (label_smoothing,)


def check_temperature_applies(temperature: Tensor | float, from_logits: bool) -> None:
    if not from_logits and (isinstance(temperature, Tensor) or temperature != 1):
        raise ValueError(f"temperature must be the number 1 with from_logits=False, got {temperature}")


def member_axis(member_dim: int) -> int:
    """To an op, None means one member and no such axis."""
    if member_dim is None:
        raise TypeError("member_dim must be an int, got None")
    return member_dim
