"""Argument checks. The kernels trust their operands, so nothing may get past these."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .declaration import Axes, Inputs, Kind, Op, Operand, Option, Options
from .doubts import TWO_LOGITS
from .geometry import Geometry
from .storage import check_storage

MAX_CLASSES = 2**24  # the kernels compare class indices as float32
MAX_MEMBERS = 1024  # the GPU keeps a sum for each member in shared memory
MAX_ROWS = 2**31 - 1  # the GPU splits row numbers with 32-bit divisions
MAX_POINTS = 4_000_000_000  # and counts the points of a pointwise op in 32 bits

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def integer(name: str, value: int, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def number(name: str, value: Any, *, above: float = -math.inf, least: float = -math.inf) -> float:
    """A finite real number as a float."""
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, (int, Real)):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        value = float(value)
    if not (above < value < math.inf and value >= least):
        bound = (
            f" above {above}" if above > -math.inf else f" of at least {least}" if least > -math.inf else ""
        )
        raise ValueError(f"{name} must be a finite number{bound}, got {value}")
    return value


def scalar(name: str, value: Any, *, above: float = -math.inf, least: float = -math.inf) -> Tensor | float:
    """A number or a 0-d tensor. Looking at the value while compiling would recompile for each new one."""
    if is_dynamo_compiling() or (type(value) is float and above < value < math.inf and value >= least):
        return value
    is_opaque = isinstance(value, (Tensor, torch.SymFloat, torch.SymInt))
    return value if is_opaque else number(name, value, above=above, least=least)


def _check_int(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")


def check_axis(name: str, axis: int, tensor_name: str, tensor: Tensor) -> None:
    _check_int(name, axis)
    if not -tensor.dim() <= axis < tensor.dim():
        raise ValueError(
            f"{name}={axis} is not an axis of {tensor_name}, whose shape is {list(tensor.shape)}"
        )


def _check_option(option: Option, value: Any) -> None:
    if option.choices:
        check_choice(option.name, value, option.choices)
    if option.type == "bool" and not isinstance(value, bool):
        raise TypeError(f"{option.name} must be True or False, got {value!r}")
    if option.type == "int":
        _check_int(option.name, value)
        if not -(2**63) <= value < 2**63:
            raise ValueError(f"{option.name} must fit in 64 bits, got {value}")
    if option.check is not None:
        option.check(value)


def _check_type(operand: Operand, value: Tensor) -> None:
    name, dtype = operand.name, value.dtype
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(f"{name} must be an ordinary dense tensor")
    if operand.kind is Kind.LABEL and not (operand.axes is Axes.ROW_CLASS and dtype.is_floating_point):
        if dtype.is_floating_point:
            raise TypeError(
                f"{name} must hold integer class indices, got {dtype}; soft labels are not supported"
            )
        if dtype.is_complex:
            raise TypeError(f"{name} must hold integer class indices, got {dtype}")
    elif operand.kind is Kind.MASK:
        if dtype != torch.bool:
            raise TypeError(
                f"{name} must be a bool or integer tensor, got {dtype}; if it holds 1 where valid and 0 "
                f"elsewhere, pass {name}.bool()"
            )
    elif dtype not in _FLOATS and not (operand.axes is Axes.SCALAR and dtype in (torch.int64, torch.int32)):
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {dtype}")


def _exceeds(size: int, limit: int) -> bool:
    """In a graph the comparison would become a guard on a dynamic size. Its launcher checks when it runs."""
    return not is_compiling() and size > limit


def _check_axes(op: Op, first: Tensor, named: dict[str, Any]) -> None:
    name = op.inputs[0].name
    if op.pointwise:
        if _exceeds(first.numel(), MAX_POINTS):
            raise ValueError(f"{name} must have at most {MAX_POINTS} points, got {first.numel()}")
        if named["output_dim"] is not None:
            check_axis("output_dim", named["output_dim"], name, first)
        return
    dim, member_dim = named["dim"], named.get("member_dim")
    check_axis("dim", dim, name, first)
    if first.shape[dim] == 0 or _exceeds(first.shape[dim], MAX_CLASSES):
        raise ValueError(
            f"{name} must have 1 to {MAX_CLASSES} classes, got {first.shape[dim]} along dim={dim}"
        )
    if member_dim is not None:
        check_axis("member_dim", member_dim, name, first)
        if member_dim % first.dim() == dim % first.dim():
            raise ValueError(f"member_dim={member_dim} and dim={dim} are the same axis of {name}")


def _check_soft_labels(
    geometry: Geometry, name: str, labels: Tensor, first_name: str, first: Tensor, ignore_index: int
) -> None:
    """The dtype says whether they are soft labels or class indices, and the shape must agree."""
    soft, indices = geometry.shape_of(Axes.ROW_CLASS), geometry.shape_of(Axes.ROW)
    if tuple(labels.shape) != (soft if labels.is_floating_point() else indices):
        raise ValueError(
            f"{name} must be floating soft labels of shape {list(soft)} or integer class indices of shape "
            f"{list(indices)} to go with {first_name} of shape {list(first.shape)}, "
            f"got {labels.dtype} of shape {list(labels.shape)}{_label_hint(geometry, labels)}"
        )
    if labels.is_floating_point() and 0 <= ignore_index < geometry.shape_of(Axes.CLASS)[0]:
        raise ValueError(
            f"ignore_index={ignore_index} names a class, which soft labels cannot ignore; "
            f"a row of zeros in {name} is ignored"
        )


def _check_shape(geometry: Geometry, operand: Operand, value: Tensor, first_name: str, first: Tensor) -> None:
    if tuple(value.shape) == geometry.shape_of(geometry.axes_given(operand, value)):
        return
    if operand.axes is Axes.SCALAR:
        raise ValueError(f"{operand.name} must be a number or a 0-d tensor, got shape {list(value.shape)}")
    hint = _label_hint(geometry, value) if operand.kind is Kind.LABEL else ""
    allowed = " or ".join(str(list(geometry.shape_of(a))) for a in (operand.axes, operand.shared_axes) if a)
    raise ValueError(
        f"{operand.name} must have shape {allowed} to go with {first_name} of shape {list(first.shape)}, "
        f"got {list(value.shape)}{hint}"
    )


def _label_hint(geometry: Geometry, labels: Tensor) -> str:
    """The fix, if their shape shows a common mistake."""
    shape, given = geometry.shape, tuple(labels.shape)
    if geometry.member_axis is not None:
        return ""
    rows, class_axis = geometry.shape_of(Axes.ROW), geometry.class_axes[0]
    if labels.is_floating_point() and shape[class_axis] == 1:
        return f". {TWO_LOGITS}"
    if labels.is_floating_point() and given in (rows, (*rows[:class_axis], 1, *rows[class_axis:])):
        return "; if it holds class indices, cast it with .long()"
    if len(shape) > 2 and class_axis != 1 and given in ((shape[0], *shape[2:]), (shape[0], 1, *shape[2:])):
        return "; if the classes lie along axis 1, pass dim=1"
    return f"; if it is one-hot, pass its argmax({class_axis})" if given == shape else ""


def check_call(op: Op, inputs: Inputs, options: Options) -> None:
    """Checks all that can be checked without reading a tensor's values."""
    for operand, value in zip(op.inputs, inputs, strict=True):
        if isinstance(value, Tensor):
            _check_type(operand, value)
            check_storage(operand.name, value)
        elif operand.axes is not Axes.SCALAR and not (value is None and operand.optional):
            check_tensor(operand.name, value)
    for option, value in zip(op.options, options, strict=True):
        _check_option(option, value)
    first, first_name, named = cast(Tensor, inputs[0]), op.inputs[0].name, op.named_options(options)
    _check_axes(op, first, named)
    geometry = Geometry.of(op, inputs, options)
    if geometry.members == 0 or _exceeds(geometry.members, MAX_MEMBERS):
        raise ValueError(f"there must be 1 to {MAX_MEMBERS} members along member_dim, got {geometry.members}")
    if _exceeds(geometry.rows, MAX_ROWS):
        raise ValueError(f"{first_name} must have at most {MAX_ROWS} rows, got {geometry.rows}")
    for operand, value in zip(op.inputs[1:], inputs[1:], strict=True):
        if not isinstance(value, Tensor):
            continue
        if (
            operand.expands_members
            and geometry.member_axis is not None
            and first.shape[geometry.member_axis] != 1
        ):
            raise ValueError(
                f"with {operand.name}, {first_name} must have size 1 along member_dim, "
                f"got {list(first.shape)}"
            )
        if operand.kind is Kind.LABEL and operand.axes.has_classes:
            _check_soft_labels(geometry, operand.name, value, first_name, first, named["ignore_index"])
        _check_shape(geometry, operand, value, first_name, first)
        if value.device != first.device and not (operand.axes is Axes.SCALAR and value.is_cpu):
            raise ValueError(f"{operand.name} is on {value.device}, but {first_name} is on {first.device}")


def check_labels(op: Op, inputs: Inputs, options: Options) -> None:
    """Raises for a label that is out of range. It has to read them, so only CPU tensors get this check."""
    for operand, value in zip(op.inputs, inputs, strict=True):
        if operand.kind is Kind.LABEL and isinstance(value, Tensor) and not value.is_floating_point():
            named, labels = op.named_options(options), value.long()
            classes, ignore_index = cast(Tensor, inputs[0]).shape[named["dim"]], named["ignore_index"]
            bad = labels[((labels < 0) | (labels >= classes)) & (labels != ignore_index)]
            if bad.numel():
                raise ValueError(
                    f"{operand.name} holds {bad[0].item()}, which is neither a class in [0, {classes}) "
                    f"nor ignore_index ({ignore_index})"
                )
