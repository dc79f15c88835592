"""The one autograd Function behind every op, and the one that differentiates a fused gradient."""

from collections import deque
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, is_grad_enabled

from .backends import reference
from .declaration import Inputs, Kind, Op, Options, Value
from .storage import Reach, check_reaches, savable
from .torch_private import direct_apply, graph_is_retained, saved_tensors_hooks

Upstream = Sequence[Tensor | None]  # a gradient for each output, or None


class Passes:
    """An op's forward and backward pass, for inputs with the types and `requires_grad` of `inputs`.

    On small tensors a call costs what its Python costs, so all that can be is worked out here, once.
    """

    reads_memory = False  # a traced call's tensors have none
    reaches: Sequence[Reach] = ()

    def __init__(self, op: Op, inputs: Inputs, options: Options) -> None:
        self.op, self.options = op, options
        self.needs_grad = tuple(
            isinstance(x, Tensor) and x.requires_grad and operand.kind is Kind.DIFFERENTIABLE
            for operand, x in zip(op.inputs, inputs, strict=True)
        )
        self.grad_positions = [i for i, need in enumerate(self.needs_grad) if need]
        self.tensor_positions = [i for i, x in enumerate(inputs) if isinstance(x, Tensor)]
        self.has_parameter = any(isinstance(x, torch.nn.Parameter) for x in inputs)
        self.spare_stats: deque[Any] = deque(maxlen=0)  # those that are done with, for `start` to reuse
        self.has_inference_tensor = any(isinstance(x, Tensor) and x.is_inference() for x in inputs)

    def start(self, inputs: Inputs) -> tuple[list[Tensor], Any]:
        """`forward`, for a caller that keeps the statistics to itself."""
        return self.forward(inputs)

    def forward(self, inputs: Inputs) -> tuple[list[Tensor], Any]:
        """The outputs and the saved statistics."""
        raise NotImplementedError

    def backward(
        self, inputs: Inputs, stats: Any, upstream: Upstream, needs_grad: tuple[bool, ...]
    ) -> list[Tensor]:
        """The gradients of the inputs that need one."""
        raise NotImplementedError

    def for_restored(self, inputs: Inputs) -> "Passes":
        """The passes for inputs that may have come back from autograd with another layout."""
        return self


class OpFunction(torch.autograd.Function):
    """Only the inputs that need a gradient are arguments of their own, since each argument costs time."""

    @staticmethod
    def forward(ctx: Any, passes: Passes, inputs: Inputs, *variables: Tensor) -> tuple[Tensor, ...]:
        outputs, stats = passes.start(inputs)
        # Assigning to an input's `.data` escapes autograd's checks, so an alias keeps what was read.
        # But a hook that offloads or drops the saved tensors must be able to free it.
        has_aliases = passes.reads_memory and saved_tensors_hooks(True) is None
        tensors: list[Any] = []
        kept: list[Any] = list(inputs)
        if passes.has_inference_tensor:
            kept, has_aliases = [savable(x) if isinstance(x, Tensor) else x for x in inputs], False
        for i in passes.tensor_positions:
            tensors.append(x := kept[i])
            kept[i] = x.data if has_aliases else None
        ctx.save_for_backward(*tensors)
        # The statistics bypass save_for_backward: activation checkpointing would drop them, and might
        # recompute them on another backend, whose statistics mean something else.
        ctx.state = passes, stats, kept, has_aliases
        if len(outputs) > 1:
            ctx.set_materialize_grads(False)
            declared = zip(passes.op.outputs, [x for x in outputs if x is not stats], strict=False)
            constants = [x for operand, x in declared if operand.kind is not Kind.DIFFERENTIABLE]
            ctx.mark_non_differentiable(*constants, *[x for x in outputs if x is stats])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors  # first, because it explains a second backward pass through a freed graph
        passes, stats, inputs, has_aliases = ctx.state
        needs_grad, spare_stats = passes.needs_grad, passes.spare_stats
        if has_aliases and not is_grad_enabled():
            if passes.has_parameter:  # raises if `Module.to` has changed its dtype or device
                passes.for_restored(_with_saved(passes, inputs, tensors))
            check_reaches(passes.reaches, inputs)
        else:
            if has_aliases:  # a second derivative needs the inputs themselves
                _check_not_swapped(passes, inputs, tensors)
            inputs = _with_saved(passes, inputs, tensors)
            passes = passes.for_restored(inputs)
        gradients = passes.backward(inputs, stats, upstream, needs_grad)
        if not graph_is_retained():
            ctx.state = None
            spare_stats.append(stats)
        return None, None, *gradients


def _with_saved(passes: Passes, kept: list[Any], tensors: Sequence[Tensor]) -> Inputs:
    inputs = kept.copy()
    for index, i in enumerate(passes.tensor_positions):
        inputs[i] = tensors[index]
    return tuple(inputs)


def _check_not_swapped(passes: Passes, aliases: list[Any], tensors: Sequence[Tensor]) -> None:
    for i, x in zip(passes.tensor_positions, tensors, strict=True):
        if (x.data_ptr(), x.stride()) != (aliases[i].data_ptr(), aliases[i].stride()):
            name = passes.op.inputs[i].name
            raise RuntimeError(f"{name}.data was replaced between the forward and the backward pass")


apply_to_plain_tensors = direct_apply(OpFunction)


def with_second_derivative(
    op: Op, inputs: Inputs, options: Options, upstream: Upstream, needs_grad: Sequence[bool], gradients: list
) -> list[Tensor]:
    """The fused `gradients`, tied in grad mode to the inputs and upstream gradients that they came from."""
    if not is_grad_enabled():
        return gradients
    return list(_FusedGradients.apply(op, options, needs_grad, gradients, *inputs, *upstream))


class _FusedGradients(torch.autograd.Function):
    """Its value is the fused gradients; its derivative is that of the reference's gradients."""

    @staticmethod
    def forward(
        ctx: Any, op: Op, options: Options, needs_grad: Sequence[bool], gradients: list, *sources: Value
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in sources])
        ctx.state = op, options, needs_grad, [None if isinstance(x, Tensor) else x for x in sources]
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, *vectors: Tensor | None) -> tuple[Tensor | None, ...]:
        op, options, needs_grad, numbers = ctx.state
        sources = [number if x is None else x for x, number in zip(ctx.saved_tensors, numbers, strict=True)]
        count = len(op.inputs)
        is_variable = [*needs_grad, *ctx.needs_input_grad[4 + count :]]
        create_graph = is_grad_enabled()
        with torch.enable_grad():
            # Views make the derivatives partial ones: an upstream gradient may itself depend on an input.
            sources = [x[...] if variable else x for x, variable in zip(sources, is_variable, strict=True)]
            gradients = reference.gradients(op, tuple(sources[:count]), options, sources[count:], needs_grad)
        variables = [cast(Tensor, x) for x, variable in zip(sources, is_variable, strict=True) if variable]
        found = iter(reference.vector_jacobian_product(gradients, variables, vectors, create_graph))
        return None, None, None, None, *[next(found) if variable else None for variable in is_variable]
