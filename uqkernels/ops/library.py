"""Registers each kernel as `torch.ops.uqkernels.<name>` and `<name>_backward`, for compile and export."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from ..backends.geometry import Geometry, empty_outputs
from ..backends.kernels import Kernel, Kind, Operand, Options, Value
from ..backends.plan import PLAIN_TYPES, Plan
from .autograd import Route, first_order_only
from .plans import route_for
from .signatures import OPTION_TYPES

KERNELS: list[Kernel] = []
_library = torch.library.Library("uqkernels", "DEF")


class Dispatched:
    """The two passes as calls of the registered ops. The forward one returns the saved numbers first."""

    def __init__(self, kernel: Kernel, options: Options, backend: str) -> None:
        self.kernel, self.options, self.backend = kernel, options, backend

    def forward(self, inputs: tuple[Value, ...]) -> tuple[list[Tensor], Tensor]:
        with torch._C._AutoDispatchBelowAutograd():
            results = getattr(torch.ops.uqkernels, self.kernel.name)(*inputs, *self.options, self.backend)
        return results, results[0]

    def backward(
        self,
        inputs: tuple[Value, ...],
        saved: Tensor,
        upstream: Sequence[Tensor | None],
        needed: tuple[bool, ...],
    ) -> list[Tensor | None]:
        op = getattr(torch.ops.uqkernels, f"{self.kernel.name}_backward")
        found = iter(op(*inputs, *self.options, self.backend, saved, upstream[1:], needed))
        return [next(found) if need else None for need in needed]


def _unpack(kernel: Kernel, args: tuple) -> tuple[tuple[Value, ...], Options, str]:
    count = len(kernel.inputs)
    return args[:count], args[count:-1], args[-1]


def _fused_plan(kernel: Kernel, inputs: tuple[Value, ...], options: Options, backend: str) -> Plan:
    route = route_for(kernel, tuple(map(_plain, inputs)), options, backend)
    if route is None or not isinstance(route.passes, Plan):
        raise RuntimeError(
            f"this graph was traced for a fused {kernel.name}, but no backend can serve it here"
        )
    return route.passes


def _plain(x: Value) -> Value:
    """The dispatcher has dealt with subclasses by now, so their numbers can be read as they lie."""
    return x.as_subclass(Tensor) if isinstance(x, Tensor) and type(x) not in PLAIN_TYPES else x


def _forward(kernel: Kernel, *args: Any) -> list[Tensor]:
    inputs, options, backend = _unpack(kernel, args)
    outputs, saved = _fused_plan(kernel, inputs, options, backend).forward(inputs)
    return [saved, *outputs]


def _fake_forward(kernel: Kernel, *args: Any) -> list[Tensor]:
    inputs, options, _ = _unpack(kernel, args)
    geometry = Geometry.of(kernel, inputs, options)
    *outputs, saved = empty_outputs(kernel, geometry, cast(Tensor, inputs[0]), options)
    return [saved, *outputs]


def _differentiable_forward(kernel: Kernel, *args: Any) -> list[Tensor]:
    inputs, options, backend = _unpack(kernel, args)
    return list(Route(Dispatched(kernel, options, backend), inputs).call(inputs))


def _backward(kernel: Kernel, *args: Any) -> list[Tensor]:
    saved, upstream, needed = args[-3:]
    inputs, options, backend = _unpack(kernel, args[:-3])
    plan = _fused_plan(kernel, inputs, options, backend)
    plan.check_backward(inputs, saved, upstream, needed)
    return [x for x in plan.backward(inputs, saved, upstream, tuple(needed)) if x is not None]


def _fake_backward(kernel: Kernel, *args: Any) -> list[Tensor]:
    return [torch.empty_like(x) for x, need in zip(args, args[-1], strict=False) if need]


def _differentiable_backward(kernel: Kernel, *args: Any) -> list[Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        gradients = getattr(torch.ops.uqkernels, f"{kernel.name}_backward")(*args)
    return first_order_only(kernel, gradients, [*args[: len(kernel.inputs)], *args[-2]])


def _register(
    name: str, arguments: str, kernel: Kernel, real: Callable, autograd: Callable, fake: Callable
) -> None:
    _library.define(f"{name}({arguments}) -> Tensor[]")
    _library.impl(name, partial(real, kernel), "CompositeExplicitAutograd")
    _library.impl(name, partial(autograd, kernel), "Autograd")
    torch.library.register_fake(f"uqkernels::{name}", partial(fake, kernel), lib=_library)


def define(
    reference: Callable[..., tuple[Tensor, ...]],
    *,
    inputs: tuple[Operand, ...],
    outputs: tuple[Operand, ...],
    options: tuple[str, ...],
    row_slots: int = 0,
    member_slots: int = 0,
) -> Kernel:
    """A new kernel. It has the name of its `reference`, under which every backend looks for it."""
    name = reference.__name__
    kernel = Kernel(name, reference, inputs, outputs, options, row_slots, member_slots)
    tensors = [f"Tensor{'?' if operand.optional else ''} {operand.name}" for operand in inputs]
    arguments = ", ".join([*tensors, *(f"{OPTION_TYPES[key]} {key}" for key in options), "str backend"])
    _register(name, arguments, kernel, _forward, _differentiable_forward, _fake_forward)
    if inputs[0].kind is Kind.DIFFERENTIABLE:
        arguments += ", Tensor saved, Tensor?[] upstream, bool[] needed"
        _register(f"{name}_backward", arguments, kernel, _backward, _differentiable_backward, _fake_backward)
    KERNELS.append(kernel)
    return kernel
