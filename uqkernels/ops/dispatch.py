"""The three ways from a public function to its numbers.

Plain tensors go straight to a cached plan. Tracers get the registered op, which stays opaque to them.
Whatever must see through the op (torch.func, forward-mode AD, tensor wrappers) gets the reference.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..backends import reference
from ..backends.kernels import Kernel, Options, Value
from ..backends.selection import pick, resolve
from .checks import check_call
from .plans import route_for


def run(kernel: Kernel, inputs: tuple[Value, ...], options: Options) -> Sequence[Tensor]:
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    traced = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()
    if not (transformed or traced) and (route := route_for(kernel, inputs, options, pick.name)):
        return route.call(inputs)
    check_call(kernel, inputs, options)
    if (
        transformed
        or (not traced and any(_is_wrapper(x) for x in inputs))
        or _is_reference(pick.name, cast(Tensor, inputs[0]).device, reference.wants_float64(kernel, inputs))
    ):
        return reference.evaluate(kernel, inputs, options)
    # A product keeps a float symbolic under torch.compile, where torch.tensor would bake it in.
    tensors = [
        x if x is None or isinstance(x, Tensor) else torch.ones((), dtype=torch.float32, device="cpu") * x
        for x in inputs
    ]
    return getattr(torch.ops.uqkernels, kernel.name)(*tensors, *options, pick.name)[1:]


def _is_wrapper(x: Value) -> bool:
    return isinstance(x, Tensor) and (
        type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ or not torch._C._has_storage(x)
    )


def _is_reference(backend: str, device: torch.device, float64: bool) -> bool:
    return resolve(backend, device, float64) is None


# What torch.compiler.assume_constant_result does, without the second it takes to import Dynamo.
_is_reference._dynamo_marked_constant = True  # type: ignore[attr-defined]
