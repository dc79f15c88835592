"""Arguments as other libraries spell them, turned into those that the ops declare."""

from typing import Any

import numpy as np
from torch import Tensor

from .declaration import Axes, Deferred, Kind, Op, Options


def coerced(op: Op, inputs: tuple[Any, ...], options: Options) -> tuple[tuple[Any, ...], Options]:
    """The same call, with Python's numbers for NumPy's, bool masks, and no class axis on class indices.

    It leaves alone what it does not recognise, for the checks to explain.
    """
    options = tuple([python_scalar(value) for value in options])
    values = list(inputs)
    for i, (operand, x) in enumerate(zip(op.inputs, inputs, strict=True)):
        if operand.kind in (Kind.LABEL, Kind.MASK) and _is_integral(x):
            if operand.axes is not Axes.ALL:
                x = _without_class_axis(x, inputs[0], op.named_options(options))
            values[i] = as_mask(x) if operand.kind is Kind.MASK else x
    return tuple(values), options


def python_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def as_mask(mask: Any) -> Any:
    """Takes integers, such as an `attention_mask`. Not floats: an additive mask is 0 where valid."""
    return mask.bool() if _is_integral(mask) else mask


def _is_integral(x: Any) -> bool:
    return isinstance(x, Tensor) and not (x.is_floating_point() or x.is_complex() or x.is_quantized)


def _without_class_axis(x: Tensor, first: Any, named: dict[str, Any]) -> Tensor:
    """`[B, 1, H, W]` becomes `[B, H, W]`, if those are the rows."""
    first = first._stand_in() if isinstance(first, Deferred) else first
    axes = [axis for axis in (named.get("dim"), named.get("member_dim")) if axis is not None]
    if not (isinstance(first, Tensor) and axes and x.dim() == first.dim() - len(axes) + 1):
        return x
    rank = first.dim()
    if not all(isinstance(axis, int) and -rank <= axis < rank for axis in axes):
        return x
    class_axis, *member_axes = [axis % rank for axis in axes]
    kept = [axis for axis in range(rank) if axis not in member_axes]
    shape = [1 if axis == class_axis else first.shape[axis] for axis in kept]
    return x.squeeze(kept.index(class_axis)) if class_axis in kept and list(x.shape) == shape else x
