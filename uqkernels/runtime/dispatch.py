"""The three ways from a public function to its results.

Plain tensors go straight to a cached launcher. Tracers get the registered op, which stays opaque to them.
Whatever must see through the op (torch.func, forward-mode AD, tensor wrappers, ONNX) gets the reference.
A `Deferred` input, such as `LinearLogits`, takes the call over before any of them, and so does a DTensor.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from . import onnx
from .autograd import apply_to_plain_tensors
from .backends import reference
from .backends.selection import requested, resolve
from .checks import check_call
from .coercion import coerced
from .declaration import Deferred, Inputs, Op, Options, Value, is_sharded
from .doubts import doubts_about, voice
from .launcher import launcher_for
from .torch_private import (
    assume_constant_result,
    dispatch_mode_count,
    forward_ad_is_active,
    functorch_is_active,
    has_storage,
    jit_is_tracing,
)

#: Filled by a higher layer: "sharded" takes the calls that have a DTensor.
HANDLERS: dict[str, Callable[[Op, tuple, Options], Sequence[Tensor]]] = {}


def run(op: Op, inputs: tuple[Any, ...], options: Options) -> Sequence[Tensor]:
    """The op's outputs, with a node in autograd's graph if any input needs a gradient."""
    compiling = is_compiling()
    backend = requested(compiling)
    transformed = functorch_is_active() or forward_ad_is_active()
    traced = compiling or dispatch_mode_count() or jit_is_tracing()
    launcher = None if transformed or traced else launcher_for(op, inputs, options, backend, False)
    if launcher is None:
        inputs, options = coerced(op, inputs, options)
        launcher = None if transformed or traced else launcher_for(op, inputs, options, backend)
    if launcher is not None:
        if launcher.doubts:
            voice(launcher.doubts)
        if not (launcher.grad_positions and is_grad_enabled()):
            outputs, stats = launcher.start(inputs)
            launcher.spare_stats.append(stats)
            return outputs
        return apply_to_plain_tensors(launcher, inputs, *map(inputs.__getitem__, launcher.grad_positions))

    if any(is_sharded(x) for x in inputs):
        return HANDLERS["sharded"](op, inputs, options)
    for x in inputs:
        if isinstance(x, Deferred):
            return x._run(op, inputs, options)
    check_and_warn(op, inputs, options)
    if onnx.is_exporting():
        with onnx.exportable():
            return reference.evaluate(op, inputs, options)
    device = cast(Tensor, inputs[0]).device
    if (
        transformed
        or (not traced and any(_is_wrapper(x) and not is_pending(x) for x in inputs))
        or is_reference(backend, device, reference.wants_float64(op, inputs))
    ):
        return reference.evaluate(op, inputs, options)
    tensors = [as_tensor_on(device, x) for x in inputs]
    # Inductor's disk cache is keyed by the graph and holds the saved statistics' size, which may change from
    # one version to the next. So the graph names it, in a suffix that the registered op ignores.
    tagged = f"{backend}@{len(op.row_stat_names)}+{len(op.member_stat_names)}"
    positional, keywords = op.schema_arguments(options)
    return getattr(torch.ops.uqkernels, op.name)(*tensors, *positional, tagged, **keywords)[1:]


def check_and_warn(op: Op, inputs: Inputs, options: Options) -> None:
    """For a call that does not come from a launcher's cache."""
    check_call(op, inputs, options)
    voice(doubts_about(op, inputs, options))


def is_eager(x: Tensor) -> bool:
    """Whether it is an ordinary tensor, which nothing traces or transforms."""
    traced = is_compiling() or dispatch_mode_count() or jit_is_tracing()
    return not (traced or functorch_is_active() or forward_ad_is_active() or _is_wrapper(x))


def can_read(x: Tensor) -> bool:
    """Whether its values can be looked at, without waiting for a device or breaking a trace."""
    traced = is_compiling() or dispatch_mode_count() or jit_is_tracing() or functorch_is_active()
    return not traced and x.is_cpu and not _is_wrapper(x)


def as_tensor_on(device: torch.device, value: Value) -> Tensor | None:
    """A CPU scalar must not reach a GPU's op: Inductor would hand it to the CUDA graph that holds the op."""
    if value is None or (isinstance(value, Tensor) and value.device == device):
        return value
    # A product keeps a float symbolic under torch.compile, where torch.tensor would bake it in.
    return torch.ones((), dtype=torch.float32, device=device) * value


def is_pending(x: Value) -> bool:
    """Whether it is the result of a collective, as from a parallel layer. The registered op waits for it."""
    return isinstance(x, Tensor) and hasattr(x, "trigger_wait")


def _is_wrapper(x: Value) -> bool:
    return isinstance(x, Tensor) and (
        type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ or not has_storage(x)
    )


@assume_constant_result
def is_reference(backend: str, device: torch.device, float64: bool) -> bool:
    return resolve(backend, device, float64) is None
