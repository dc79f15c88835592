"""The likely mistakes that show in a call's shapes and dtypes. Those that need its values are in watch.py."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._warnings import warn
from .declaration import Axes, Inputs, Kind, Op, Options
from .torch_private import assume_constant_result

TWO_LOGITS = (
    "For a binary task give each label two logits: a head with two outputs, or torch.cat([-z, z], dim) / 2 "
    "for a logit z, with class indices such as target.long()"
)
_SIGMOID = "For one logit a label, as in binary segmentation, pass sigmoid=True"


class Doubt(NamedTuple):
    message: str
    needs_grad_mode: bool = False


def doubts_about(op: Op, inputs: Inputs, options: Options) -> list[Doubt]:
    """Of a checked call. No message holds a size, which would fix it in a compiled graph."""
    return [*_one_class(op, inputs, options), *_lone_float64(op, inputs), *_dropped_gradients(op, inputs)]


def voice(doubts: Sequence[Doubt]) -> None:
    for doubt in doubts:
        if not doubt.needs_grad_mode or torch.is_grad_enabled():
            _warn_even_while_tracing(doubt.message)


@assume_constant_result
def _warn_even_while_tracing(message: str) -> bool:
    """Dynamo runs it once, and leaves it out of the graph."""
    warn(message)
    return True


def _one_class(op: Op, inputs: Inputs, options: Options) -> list[Doubt]:
    if op.pointwise or "sigmoid" in op.name:
        return []
    dim = op.named_options(options)["dim"]
    if cast(Tensor, inputs[0]).shape[dim] != 1:
        return []
    fix = _SIGMOID if op.has_sigmoid_form else TWO_LOGITS
    name = op.inputs[0].name
    return [Doubt(f"only one class: {name} has size 1 along dim, so its probability is always 1. {fix}")]


def _lone_float64(op: Op, inputs: Inputs) -> list[Doubt]:
    """A float64 model has chosen the reference. A float32 model with an operand from NumPy has not."""
    wide, has_narrow = [], False
    for operand, x in zip(op.inputs, inputs, strict=True):
        if isinstance(x, Tensor) and operand.axes.has_rows and x.is_floating_point():
            is_models = operand is op.inputs[0] or (
                operand.axes is Axes.ALL and operand.kind is Kind.DIFFERENTIABLE
            )
            if x.dtype == torch.float64:
                wide.append(operand.name)
            elif is_models:
                has_narrow = True
    if not (wide and has_narrow):
        return []
    return [
        Doubt(
            f"float64 beside a narrower dtype: {' and '.join(wide)} sends the whole call to the "
            f"reference, which takes far more time and memory than the kernels. Pass {wide[0]}.float(), or "
            "make all inputs float64 if you want that precision"
        )
    ]


def _dropped_gradients(op: Op, inputs: Inputs) -> list[Doubt]:
    return [
        Doubt(
            f"no gradient for {operand.name}: it requires one, but the op treats it as a constant. "
            f"Pass {operand.name}.detach()"
            + (f", or to learn it, {operand.how_to_learn}" if operand.how_to_learn else ""),
            needs_grad_mode=True,
        )
        for operand, x in zip(op.inputs, inputs, strict=True)
        if op.differentiable and operand.kind is Kind.CONSTANT and isinstance(x, Tensor) and x.requires_grad
    ]
