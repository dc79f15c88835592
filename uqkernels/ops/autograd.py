"""The one autograd Function behind every op."""

from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from ..backends.kernels import Kernel, Kind, Options, Value
from ..backends.plan import Plan, are_plain
from ..backends.reference import ReferencePlan
from .split import picker, split_for

_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def _layouts(tensors: Sequence[Tensor]) -> list[tuple]:
    return [(x.shape, x.dtype, x.device, x.stride()) for x in tensors]


class Passes(Protocol):
    kernel: Kernel
    options: Options

    def forward(self, inputs: tuple[Value, ...]) -> tuple[list[Tensor], Any]: ...

    def backward(
        self,
        inputs: tuple[Value, ...],
        saved: Any,
        upstream: Sequence[Tensor | None],
        needed: tuple[bool, ...],
    ) -> list[Tensor | None]: ...


class Route:
    """How inputs of the same types and `requires_grad` as `inputs` go through `passes` and autograd.

    On small tensors a call costs what its Python costs, so all that can be is worked out here, once.
    """

    def __init__(self, passes: Passes, inputs: tuple[Value, ...]) -> None:
        self.passes, self.split = passes, split_for(*map(type, inputs))
        self.is_fused = isinstance(passes, Plan)
        self.layouts = _layouts(self.split.tensors(inputs)) if self.is_fused else []
        self.has_parameter = any(isinstance(x, torch.nn.Parameter) for x in inputs)
        self.needed = tuple(
            isinstance(x, Tensor) and x.requires_grad and operand.kind is Kind.DIFFERENTIABLE
            for operand, x in zip(passes.kernel.inputs, inputs, strict=True)
        )
        self.has_variables = any(self.needed)
        self.variables = picker([i for i, need in enumerate(self.needed) if need])

    def call(self, inputs: tuple[Value, ...]) -> Sequence[Tensor]:
        """The outputs, with a node in the graph if any input needs a gradient."""
        if self.has_variables and torch.is_grad_enabled():
            return KernelFunction.apply((self, inputs), *self.variables(inputs))
        return self.passes.forward(inputs)[0]

    def check_only_strides_differ(self, tensors: Sequence[Tensor]) -> None:
        operands = self.split.tensors(self.passes.kernel.inputs)
        for operand, now, before in zip(operands, _layouts(tensors), self.layouts, strict=True):
            if now[:-1] != before[:-1]:
                raise RuntimeError(
                    f"{operand.name} changed from {before[:-1]} to {now[:-1]} between the forward and the "
                    f"backward pass of {self.passes.kernel.name}"
                )


class KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Route, tuple[Value, ...]], *variables: Tensor) -> tuple[Tensor, ...]:
        route, inputs = call
        outputs, saved = route.passes.forward(inputs)
        ctx.save_for_backward(*route.split.tensors(inputs))
        # An offloading hook may hand back other strides, and `Module.to` swaps a parameter's data.
        may_change = route.has_parameter or _saving_hooks(True) is not None
        # The saved numbers bypass save_for_backward: activation checkpointing would drop them, and might
        # recompute them on another backend, whose numbers mean something else.
        ctx.state = route, saved, route.split.others(inputs), may_change
        if len(outputs) > 1:
            ctx.set_materialize_grads(False)
            results = zip([x for x in outputs if x is not saved], route.passes.kernel.outputs, strict=False)
            constants = [x for x, operand in results if operand.kind is not Kind.DIFFERENTIABLE]
            ctx.mark_non_differentiable(*constants, *[x for x in outputs if x is saved])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        route, saved, others, may_change = ctx.state
        if not _keeps_graph():
            ctx.state = None
        passes, inputs, is_fused = route.passes, route.split.join(tensors + others), route.is_fused
        backward = passes.backward
        if is_fused and not are_plain(upstream):
            backward, is_fused = ReferencePlan(passes.kernel, passes.options).backward, False
        elif may_change and is_fused and _layouts(tensors) != route.layouts:
            route.check_only_strides_differ(tensors)
            backward = passes.backward_by_copy
        gradients = route.variables(backward(inputs, saved, upstream, route.needed))
        if is_fused and torch.is_grad_enabled():
            gradients = first_order_only(passes.kernel, gradients, [*inputs, *upstream])
        return None, *gradients


class _FirstOrderOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, gradients: Sequence[Tensor | None], *sources: Value) -> tuple:
        ctx.kernel = kernel
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, *unused: Tensor) -> NoReturn:
        raise RuntimeError(
            f"the fused {ctx.kernel.name} has no second derivative; "
            "call it under uqkernels.use_backend('reference')"
        )


def first_order_only(kernel: Kernel, gradients: list, sources: Sequence[Value]) -> list:
    """Ties gradients to all that they depend on, so that differentiating them raises and is never 0."""
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in sources):
        return list(_FirstOrderOnly.apply(kernel, gradients, *sources))
    return gradients
