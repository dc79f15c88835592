"""Argument checks. The kernels trust their operands, so nothing may get past these."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..backends.geometry import Geometry
from ..backends.kernels import Axes, Kernel, Kind, Operand, Options, Value
from .signatures import CHOICES, OPTION_TYPES

MAX_CLASSES = 2**24  # the kernels compare class indices as float32
MAX_MEMBERS = 1024  # the GPU keeps a sum for each member in shared memory
MAX_ROWS = 2**31 - 1  # the GPU splits row numbers with 32-bit divisions
MAX_POINTS = 4_000_000_000  # and counts the points of a Gaussian op in 32 bits
MAX_CLIP = 60.0  # MAX_CLASSES concentrations of exp(60) still sum to a float32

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
    if isinstance(value, Tensor) or torch.compiler.is_compiling():
        return value
    if type(value) is float and above < value < math.inf and value >= least:
        return value
    return number(name, value, above=above, least=least)


def checked_kl_weight(kl_weight: Tensor | float | None, logits: Tensor, dim: int) -> Tensor | float:
    """The default shrinks with the number of classes, because the KL grows with it."""
    if kl_weight is not None:
        return scalar("kl_weight", kl_weight, least=0)
    check_tensor("logits", logits)
    check_axis("dim", dim, "logits", logits)
    return 0.1 / max(logits.shape[dim], 1)


def soft_label_options(target: Tensor, label_smoothing: float) -> Options:
    """What a loss's kernel for soft labels adds to its options; nothing if hard labels will do."""
    if type(label_smoothing) is not float:
        label_smoothing = number("label_smoothing", label_smoothing)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must lie between 0 and 1, got {label_smoothing}")
    if not (isinstance(target, Tensor) and target.is_floating_point()):
        return (label_smoothing,) if label_smoothing > 0 else ()
    has_tangent = forward_ad._current_level >= 0 and forward_ad.unpack_dual(target).tangent is not None
    if has_tangent or (target.requires_grad and torch.is_grad_enabled()):
        raise ValueError("target gets no gradient, but it requires one; pass target.detach()")
    return (label_smoothing,)


def member_axis(member_dim: int) -> int:
    """To a kernel, None means one member and no such axis."""
    if member_dim is None:
        raise TypeError("member_dim must be an int, got None")
    return member_dim


def check_axis(name: str, axis: object, tensor_name: str, tensor: Tensor) -> None:
    if isinstance(axis, bool) or not isinstance(axis, int):
        raise TypeError(f"{name} must be an int, got {type(axis).__name__}")
    if not -tensor.dim() <= axis < tensor.dim():
        raise ValueError(
            f"{name}={axis} is not an axis of {tensor_name}, whose shape is {list(tensor.shape)}"
        )


def _check_options(named: dict[str, Any]) -> None:
    for name, value in named.items():
        if name in CHOICES:
            check_choice(name, value, CHOICES[name])
        if OPTION_TYPES[name] == "bool" and not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {value!r}")
    if "clip" in named and number("clip", named["clip"], above=0) > MAX_CLIP:
        raise ValueError(f"clip must be at most {MAX_CLIP}, got {named['clip']}")
    ignore_index = named.get("ignore_index", 0)
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index must be an int, got {type(ignore_index).__name__}")
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index must fit in 64 bits, got {ignore_index}")


def _check_type(operand: Operand, value: Tensor) -> None:
    name, dtype = operand.name, value.dtype
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(f"{name} must be an ordinary dense tensor")
    if operand.kind is Kind.LABEL and not (operand.axes is Axes.ROW_CLASS and dtype.is_floating_point):
        if dtype.is_floating_point:
            raise TypeError(
                f"{name} must hold integer class indices, got {dtype}; soft labels are not supported"
            )
        if dtype.is_complex or dtype == torch.bool:
            raise TypeError(f"{name} must hold integer class indices, got {dtype}")
    elif operand.kind is Kind.MASK:
        if dtype != torch.bool:
            raise TypeError(f"{name} must be a bool tensor, got {dtype}")
    elif dtype not in _FLOATS and not (operand.axes is Axes.SCALAR and dtype in (torch.int64, torch.int32)):
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {dtype}")


def _check_axes(kernel: Kernel, first: Tensor, options: Options) -> None:
    name, named = kernel.inputs[0].name, kernel.named_options(options)
    if kernel.pointwise:
        if first.numel() > MAX_POINTS:
            raise ValueError(f"{name} must have at most {MAX_POINTS} points, got {first.numel()}")
        if options[0] is not None:
            check_axis("output_dim", options[0], name, first)
        return
    dim, member_dim = options[0], named.get("member_dim")
    check_axis("dim", dim, name, first)
    if not 1 <= first.shape[dim] <= MAX_CLASSES:
        raise ValueError(
            f"{name} must have 1 to {MAX_CLASSES} classes, got {first.shape[dim]} along dim={dim}"
        )
    if member_dim is not None:
        check_axis("member_dim", member_dim, name, first)
        if member_dim % first.dim() == dim % first.dim():
            raise ValueError(f"member_dim={member_dim} and dim={dim} are the same axis of {name}")


def _check_soft_target(geometry: Geometry, target: Tensor, logits: Tensor, ignore_index: int) -> None:
    """Its type says whether it holds soft labels or class indices, and its shape must agree."""
    soft, indices = geometry.shape_of(Axes.ROW_CLASS), geometry.shape_of(Axes.ROW)
    if tuple(target.shape) != (soft if target.is_floating_point() else indices):
        raise ValueError(
            f"target must be floating soft labels of shape {list(soft)} or integer class indices of shape "
            f"{list(indices)} to go with logits of shape {list(logits.shape)}, "
            f"got {target.dtype} of shape {list(target.shape)}"
        )
    if target.is_floating_point() and 0 <= ignore_index < geometry.shape_of(Axes.CLASS)[0]:
        raise ValueError(
            f"ignore_index={ignore_index} names a class, which soft labels cannot ignore; "
            "a row of zeros in target does not count"
        )


def _check_shape(geometry: Geometry, operand: Operand, value: Tensor, first_name: str, first: Tensor) -> None:
    if tuple(value.shape) == geometry.shape_of(geometry.axes_given(operand, value)):
        return
    if operand.axes is Axes.SCALAR:
        raise ValueError(f"{operand.name} must be a number or a 0-d tensor, got shape {list(value.shape)}")
    allowed = " or ".join(str(list(geometry.shape_of(a))) for a in (operand.axes, operand.shared_axes) if a)
    raise ValueError(
        f"{operand.name} must have shape {allowed} to go with {first_name} of shape {list(first.shape)}, "
        f"got {list(value.shape)}"
    )


def check_call(kernel: Kernel, inputs: tuple[Value, ...], options: Options) -> None:
    for operand, value in zip(kernel.inputs, inputs, strict=True):
        if isinstance(value, Tensor):
            _check_type(operand, value)
        elif operand.axes is not Axes.SCALAR and not (value is None and operand.optional):
            check_tensor(operand.name, value)
    first, first_name = inputs[0], kernel.inputs[0].name
    assert isinstance(first, Tensor)
    _check_options(kernel.named_options(options))
    _check_axes(kernel, first, options)
    geometry = Geometry.of(kernel, inputs, options)
    if not 1 <= geometry.members <= MAX_MEMBERS:
        raise ValueError(f"there must be 1 to {MAX_MEMBERS} members along member_dim, got {geometry.members}")
    if geometry.rows > MAX_ROWS:
        raise ValueError(f"{first_name} must have at most {MAX_ROWS} rows, got {geometry.rows}")
    shares_logits = kernel.named_inputs(inputs).get("member_scale") is not None
    if shares_logits and geometry.member_axis is not None and first.shape[geometry.member_axis] != 1:
        raise ValueError(
            f"with member_scale, logits must have size 1 along member_dim, got {list(first.shape)}"
        )
    for operand, value in zip(kernel.inputs[1:], inputs[1:], strict=True):
        if isinstance(value, Tensor):
            if operand.kind is Kind.LABEL and operand.axes is Axes.ROW_CLASS:
                _check_soft_target(geometry, value, first, kernel.named_options(options)["ignore_index"])
            _check_shape(geometry, operand, value, first_name, first)
            if value.device != first.device and not (operand.axes is Axes.SCALAR and value.is_cpu):
                raise ValueError(
                    f"{operand.name} is on {value.device}, but {first_name} is on {first.device}"
                )
