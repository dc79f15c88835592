"""Calling the reference: float64, members and classes last, then the reduction."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from ..declaration import Axes, Inputs, Kind, Op, Operand, Options, Value
from ..geometry import Geometry
from ..storage import savable


def wants_float64(op: Op, inputs: Inputs) -> bool:
    """Inputs without rows, such as class weights, do not promote: they often come from NumPy."""
    for operand, value in zip(op.inputs, inputs, strict=True):
        if isinstance(value, Tensor) and value.dtype == torch.float64 and operand.axes.has_rows:
            return True
    return False


def _order(geometry: Geometry, axes: Axes) -> list[int]:
    """The permutation that puts an operand's row axes first and its class axes last."""
    own = geometry.axes(axes)
    return [
        own.index(a) for a in (*geometry.row_axes, geometry.member_axis, *geometry.class_axes) if a in own
    ]


def _to_reference(
    op: Op, geometry: Geometry, operand: Operand, value: Value, device: torch.device
) -> Tensor | None:
    if value is None:
        return None
    if not isinstance(value, Tensor):
        return torch.ones((), dtype=torch.float64, device=device) * value
    is_index = operand.kind is Kind.LABEL and not value.is_floating_point()
    dtype = torch.int64 if is_index else torch.bool if operand.kind is Kind.MASK else torch.float64
    value = (value if operand.kind is Kind.DIFFERENTIABLE else value.detach()).to(device).to(dtype)
    value = savable(value) if torch.is_grad_enabled() else value
    value = value.permute(_order(geometry, geometry.axes_given(operand, value)))
    if op.pointwise:
        return value.flatten(len(geometry.row_axes)) if geometry.class_axes else value.unsqueeze(-1)
    if (
        operand.axes is Axes.ALL
        and "member_dim" in [x.name for x in op.options]
        and geometry.member_axis is None
    ):
        return value.unsqueeze(-2)
    return value


def _from_reference(geometry: Geometry, operand: Operand, result: Tensor) -> Tensor:
    shape, order = geometry.shape_of(operand.axes), _order(geometry, operand.axes)
    return result.reshape([shape[i] for i in order]).permute([order.index(i) for i in range(len(order))])


def evaluate(op: Op, inputs: Inputs, options: Options) -> list[Tensor]:
    """The outputs as ordinary differentiable PyTorch code. Autocast leaves float64 alone."""
    home = cast(Tensor, inputs[0]).device
    device = torch.device("cpu") if home.type == "mps" else home  # which has no float64
    geometry, named = Geometry.of(op, inputs, options), op.named_options(options)
    results = op.reference(
        *[_to_reference(op, geometry, o, v, device) for o, v in zip(op.inputs, inputs, strict=True)],
        **{option.name: named[option.name] for option in op.kernel_options if option.name != "reduction"},
    )
    reduction = named.get("reduction", "none")
    if reduction == "none":
        operands = op.enabled_outputs(options)
        outputs = [_from_reference(geometry, o, result) for o, result in zip(operands, results, strict=False)]
    else:
        total, weight = results[0].sum(), results[1].sum()
        outputs = [total if reduction == "sum" else total / torch.where(weight == 0, torch.inf, weight)]
    dtype = torch.float64 if wants_float64(op, inputs) else torch.float32
    return [(x.to(dtype) if x.is_floating_point() else x).to(home) for x in outputs]


def gradients(
    op: Op, inputs: Inputs, options: Options, upstream: Sequence[Tensor | None], needs_grad: Sequence[bool]
) -> list[Tensor]:
    """Of the inputs that need one. In grad mode they can be differentiated again."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view of its own for each input, in case one tensor was passed twice.
        inputs = tuple(
            cast(Tensor, x)[...].requires_grad_() if need else x
            for x, need in zip(inputs, needs_grad, strict=True)
        )
        outputs = evaluate(op, inputs, options)
    variables = [cast(Tensor, x) for x, need in zip(inputs, needs_grad, strict=True) if need]
    return vector_jacobian_product(outputs, variables, upstream, create_graph)


def vector_jacobian_product(
    outputs: Sequence[Tensor], variables: list[Tensor], vectors: Sequence[Tensor | None], create_graph: bool
) -> list[Tensor]:
    """`torch.autograd.grad`, but it skips an output without a vector or a graph, and never returns None."""
    pairs = [(y, v) for y, v in zip(outputs, vectors, strict=True) if v is not None and y.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in variables]
    outputs, vectors = [y for y, _ in pairs], [v for _, v in pairs]
    return list(
        torch.autograd.grad(outputs, variables, vectors, create_graph=create_graph, materialize_grads=True)
    )
