"""Calling the reference: float64, members and classes last, then the reduction."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from .geometry import Geometry, returned_outputs
from .kernels import Axes, Kernel, Kind, Operand, Options, Value
from .labels import check_labels

_HANDLED_HERE = ("dim", "member_dim", "output_dim", "reduction", "return_probs")


def wants_float64(kernel: Kernel, inputs: tuple[Value, ...]) -> bool:
    """Scalars and class weights do not promote: they often come from NumPy."""
    for operand, value in zip(kernel.inputs, inputs, strict=True):
        if isinstance(value, Tensor) and value.dtype == torch.float64 and operand.axes.value[0]:
            return True
    return False


def _order(geometry: Geometry, axes: Axes) -> list[int]:
    """The permutation that puts an operand's row axes first and its class axes last."""
    own = geometry.axes(axes)
    return [
        own.index(a) for a in (*geometry.row_axes, geometry.member_axis, *geometry.class_axes) if a in own
    ]


def _to_reference(
    kernel: Kernel, geometry: Geometry, operand: Operand, value: Value, device: torch.device
) -> Tensor | None:
    if value is None:
        return None
    if not isinstance(value, Tensor):
        return torch.ones((), dtype=torch.float64, device=device) * value
    is_index = operand.kind is Kind.LABEL and not value.is_floating_point()
    dtype = torch.int64 if is_index else torch.bool if operand.kind is Kind.MASK else torch.float64
    value = (value if operand.kind is Kind.DIFFERENTIABLE else value.detach()).to(device).to(dtype)
    value = value.permute(_order(geometry, geometry.axes_given(operand, value)))
    if kernel.pointwise:
        return value.flatten(len(geometry.row_axes)) if geometry.class_axes else value.unsqueeze(-1)
    if operand.axes is Axes.ALL and "member_dim" in kernel.options and geometry.member_axis is None:
        return value.unsqueeze(-2)
    return value


def _from_reference(geometry: Geometry, operand: Operand, result: Tensor) -> Tensor:
    shape, order = geometry.shape_of(operand.axes), _order(geometry, operand.axes)
    return result.reshape([shape[i] for i in order]).permute([order.index(i) for i in range(len(order))])


def evaluate(kernel: Kernel, inputs: tuple[Value, ...], options: Options) -> list[Tensor]:
    """The outputs as ordinary differentiable PyTorch code. Autocast leaves float64 alone."""
    home = cast(Tensor, inputs[0]).device
    device = torch.device("cpu") if home.type == "mps" else home  # which has no float64
    geometry, named = Geometry.of(kernel, inputs, options), kernel.named_options(options)
    results = kernel.reference(
        *[_to_reference(kernel, geometry, o, v, device) for o, v in zip(kernel.inputs, inputs, strict=True)],
        **{name: value for name, value in named.items() if name not in _HANDLED_HERE},
    )
    reduction = named.get("reduction", "none")
    if reduction == "none":
        operands = returned_outputs(kernel, options)
        outputs = [_from_reference(geometry, o, result) for o, result in zip(operands, results, strict=False)]
    else:
        total, weight = results[0].sum(), results[1].sum()
        outputs = [total if reduction == "sum" else total / torch.where(weight == 0, torch.inf, weight)]
    dtype = torch.float64 if wants_float64(kernel, inputs) else torch.float32
    return [(x.to(dtype) if x.is_floating_point() else x).to(home) for x in outputs]


class ReferencePlan:
    """Saves what a fused plan saves, the inputs, so that checkpointing may recompute on any backend."""

    def __init__(self, kernel: Kernel, options: Options) -> None:
        self.kernel, self.options = kernel, options

    def forward(self, inputs: tuple[Value, ...]) -> tuple[list[Tensor], None]:
        if cast(Tensor, inputs[0]).is_cpu:
            check_labels(self.kernel, inputs, self.options)
        # Views made inside a custom Function could not be modified in place by the caller.
        return [x.clone() for x in evaluate(self.kernel, inputs, self.options)], None

    def backward(
        self,
        inputs: tuple[Value, ...],
        saved: Tensor | None,
        upstream: Sequence[Tensor | None],
        needed: tuple[bool, ...],
    ) -> list[Tensor | None]:
        used = [i for i, gradient in enumerate(upstream) if gradient is not None]
        wanted = [i for i, need in enumerate(needed) if need]

        def outputs_of(*variables: Tensor) -> list[Tensor]:
            values = list(inputs)
            for index, variable in zip(wanted, variables, strict=True):
                values[index] = variable
            outputs = evaluate(self.kernel, tuple(values), self.options)
            return [outputs[i] for i in used]

        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # A view of its own for each input, in case one tensor was passed twice.
            variables = [cast(Tensor, inputs[i])[...] for i in wanted]
            pairs = [
                (output, cast(Tensor, upstream[i]))
                for i, output in zip(used, outputs_of(*variables), strict=True)
                if output.requires_grad
            ]
        gradients: Sequence[Tensor] = [torch.zeros_like(variable) for variable in variables]
        if pairs:
            outputs, signals = zip(*pairs, strict=True)
            gradients = torch.autograd.grad(
                outputs, variables, signals, create_graph=create_graph, materialize_grads=True
            )
        found = dict(zip(wanted, gradients, strict=True))
        return [found.get(i) for i in range(len(inputs))]
