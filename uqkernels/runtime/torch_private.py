"""Every private name of torch that the package uses, each with a fallback for a torch that lacks it.

A fallback may be slower or more cautious, and gives the same results.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

FunctionT = TypeVar("FunctionT", bound=Callable)


def _find(path: str, fallback: Any = None) -> Any:
    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        return fallback


def _succeeds(function: Callable, *arguments: object) -> bool:
    try:
        function(*arguments)
    except RuntimeError:
        return False
    return True


# What surrounds a call.


class _RefusedByFunctorch(torch.autograd.Function):
    """torch.func refuses a Function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _probe_functorch() -> bool:
    return not torch.compiler.is_compiling() and not _succeeds(_RefusedByFunctorch.apply)


def _probe_forward_ad() -> bool:
    return not torch.compiler.is_compiling() and _succeeds(forward_ad.make_dual, *torch.zeros(2))


def _read_forward_ad_level() -> bool:
    return forward_ad._current_level >= 0


functorch_is_active: Callable[[], bool] = _find("_C._are_functorch_transforms_active", _probe_functorch)
forward_ad_is_active = _read_forward_ad_level if hasattr(forward_ad, "_current_level") else _probe_forward_ad
jit_is_tracing: Callable[[], bool] = _find("_C._is_tracing", torch.jit.is_tracing)
# Assuming that there is one sends every call through the registered op.
dispatch_mode_count: Callable[[], int] = _find("_C._len_torch_dispatch_stack", lambda: 1)


def assume_constant_result(function: FunctionT) -> FunctionT:
    """`torch.compiler.assume_constant_result`, without the second that it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Tensors.

has_storage: Callable[[Tensor], bool] = _find("_C._has_storage", partial(_succeeds, Tensor.data_ptr))
is_lazy_zero: Callable[[Tensor], bool] = _find(
    "Tensor._is_zerotensor", lambda x: x.numel() > 0 and not x.is_meta and x.data_ptr() == 0
)
_empty_strided_cpu = _find("_C._dynamo.guards._empty_strided_cpu")


def allocator(model: Tensor, device: torch.device) -> Callable[[], Tensor]:
    """Makes empty tensors with the shape, strides and dtype of `model`."""
    # What compiled graphs allocate with: a third of the cost, but without deterministic mode's filling.
    if _empty_strided_cpu and device.type == "cpu" and not torch.are_deterministic_algorithms_enabled():
        return partial(_empty_strided_cpu, tuple(model.shape), model.stride(), model.dtype)
    return partial(torch.empty_strided, model.shape, model.stride(), dtype=model.dtype, device=device)


_TensorGuards = _find("_C._dynamo.guards.TensorGuards")


def tensor_guard(model: Tensor) -> Callable[[Any], bool]:
    """Whether a tensor is as plain as `model`, with its shape, strides, dtype, device and `requires_grad`."""
    if _TensorGuards is not None:  # what guards a compiled graph: a quarter of the cost
        sizes, strides = [list(model.shape)], [list(model.stride())]
        return _TensorGuards(model, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    wanted = _traits(model)
    return lambda x: _traits(x) == wanted


def _traits(x: Tensor) -> tuple:
    try:
        return (
            x.shape,
            x.stride(),
            x.dtype,
            x.device,
            x.requires_grad,
            x.is_neg(),
            not x.data_ptr(),
            x.is_inference(),
        )
    except RuntimeError:  # it has no strides or no address
        return ()


current_cuda_device: Callable[[], int] = _find("_C._cuda_getDevice", torch.cuda.current_device)
# The handle of a device's current stream, without the Python object around it.
current_raw_stream: Callable[[int], int] = _find(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


def _gamma_grad_by_differences(shape: Tensor, draws: Tensor) -> Tensor:
    """A draw keeps its quantile F as the shape moves, so its derivative is −(∂F/∂shape) / density."""
    a, x = shape.double(), draws.double()
    step = 1e-4 * torch.minimum(a, a.sqrt())
    rise = torch.special.gammainc(a + step, x) - torch.special.gammainc(a - step, x)
    density = torch.exp((a - 1) * x.log() - x - a.lgamma())
    return (-rise / (2 * step * density)).to(shape.dtype)


# The derivative of draws from Gamma(shape, 1) with respect to the shape.
standard_gamma_grad: Callable[[Tensor, Tensor], Tensor] = _find(
    "_standard_gamma_grad", _gamma_grad_by_differences
)


_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def module_hooks(module: torch.nn.Module, *, before_forward: bool = False) -> list:
    """Those that calling the module would run. Without these names, none can be seen."""
    names = _HOOKS[:1] if before_forward else _HOOKS
    return [hook for name in names for hook in getattr(module, name, {}).values()]


# Autograd.

# Whether the running backward pass has `retain_graph`.
graph_is_retained: Callable[[], bool] = _find("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
# None if no saved-tensor hooks are in effect. The argument is `ignore_is_tracing`.
saved_tensors_hooks: Callable[[bool], object] = _find(
    "_C._autograd._top_saved_tensors_default_hooks", lambda _: "perhaps"
)
_AutoDispatchBelowAutograd = _find("_C._AutoDispatchBelowAutograd")


def call_below_autograd(op: Callable[..., list[Tensor]], *arguments: object) -> list[Tensor]:
    """Calls a registered op without entering its autograd kernel."""
    if _AutoDispatchBelowAutograd is not None:
        with _AutoDispatchBelowAutograd():
            return op(*arguments)
    with torch.inference_mode():
        results = op(*arguments)
    return [x.clone() for x in results]  # autograd refuses inference tensors


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python wrappers that torch puts around its two passes.

    They serve torch.func and other spellings of `backward`, and cost as much as a small kernel.
    """
    if (node := getattr(function, "_backward_cls", None)) is not None:
        node.apply = function.backward
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


# A value that follows a backward pass onto autograd's threads, as torch's own thread-local state does.

_KEY = "uqkernels"
_stash, _fetch = _find("_C._stash_obj_in_tls"), _find("_C._get_obj_in_tls")
_contains, _remove = _find("_C._is_key_in_tls"), _find("_C._remove_obj_from_tls")
_CAN_SHARE = all((_stash, _fetch, _contains, _remove))


def shared_with_autograd() -> str | None:
    return _fetch(_KEY) if _CAN_SHARE and _contains(_KEY) else None


def share_with_autograd(value: str) -> Callable[[], object]:
    """Returns what undoes it. Where nothing can be shared, backward passes stay on this thread instead."""
    if not _CAN_SHARE:
        return partial(torch.autograd.set_multithreading_enabled(False).__exit__, None, None, None)
    previous = shared_with_autograd()
    _stash(_KEY, value)
    # A Python object that is left in there can deadlock the thread's exit.
    return partial(_remove, _KEY) if previous is None else partial(_stash, _KEY, previous)
