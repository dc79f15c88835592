"""The one autograd Function behind every op."""

from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from ..backends.kernels import Kernel, Kind, Options, Value
from ..backends.plan import Plan, are_plain
from ..backends.reference import ReferencePlan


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


class KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, *inputs: Value) -> tuple[Tensor, ...]:
        outputs, saved = passes.forward(inputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in inputs])
        # The saved numbers bypass save_for_backward: activation checkpointing would drop them, and might
        # recompute them on another backend, whose numbers mean something else.
        ctx.state = passes, saved, [x if type(x) is float else None for x in inputs]
        if len(outputs) > 1:
            results = zip([x for x in outputs if x is not saved], passes.kernel.outputs, strict=False)
            constants = [x for x, operand in results if operand.kind is not Kind.DIFFERENTIABLE]
            ctx.mark_non_differentiable(*constants, *[x for x in outputs if x is saved])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        passes, saved, floats = ctx.state
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.state = None
        inputs = tuple([x if x is not None else number for x, number in zip(tensors, floats, strict=True)])
        if isinstance(passes, Plan) and not are_plain(upstream):
            passes = ReferencePlan(passes.kernel, passes.options)
        gradients = passes.backward(inputs, saved, upstream, ctx.needs_input_grad[1:])
        if torch.is_grad_enabled() and isinstance(passes, Plan):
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


def call(passes: Passes, inputs: tuple[Value, ...]) -> Sequence[Tensor]:
    """The outputs, with a node in the graph if any input needs a gradient."""
    if torch.is_grad_enabled():
        differentiable = False
        for index, value in enumerate(inputs):
            if isinstance(value, Tensor) and value.requires_grad:
                if passes.kernel.inputs[index].kind is Kind.DIFFERENTIABLE:
                    differentiable = True
                else:
                    inputs = (*inputs[:index], value.detach(), *inputs[index + 1 :])
        if differentiable:
            return KernelFunction.apply(passes, *inputs)
    return passes.forward(inputs)[0]
