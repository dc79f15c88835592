"""Reads an output layer's parameters, where they say exactly what it computes."""

import inspect
import sys
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..runtime.declaration import is_dtensor
from ..runtime.torch_private import assume_constant_result, module_hooks

_TENSOR_PARALLEL, _FSDP = "torch.distributed.tensor", "torch.distributed.fsdp"


class Head(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    adapters: tuple[tuple[Tensor, Tensor], ...]


def read_head(hidden: Tensor, head: Any) -> Head:
    """An adapter's first, narrow layer is applied to `hidden` here, with its dropout."""
    lora = sys.modules.get("peft.tuners.lora")  # a head cannot be PEFT's unless that is imported
    if lora is None or type(head) is not lora.Linear:
        _check_linear("head", head)
        return Head(_as_parallel_input(hidden, head), head.weight, head.bias, ())
    _check_unchanged("head", head)
    _check_linear("head.base_layer", head.base_layer)
    if head.disable_adapters and head.merged:
        raise ValueError("head has a LoRA adapter that is both merged and disabled; unmerge it first")
    bias, adapters = head.base_layer.bias, []
    for name in [] if head.disable_adapters or head.merged else head.active_adapters:
        if name not in head.lora_A:
            continue
        if name in head.lora_variant:
            variant = type(head.lora_variant[name]).__name__
            raise TypeError(f"head's adapter {name!r} is a {variant}, and only plain LoRA can be read")
        down, up, scaling = head.lora_A[name], head.lora_B[name], head.scaling[name]
        _check_linear(f"head.lora_B.{name}", up)
        adapters.append(
            (scaling * _apply(down, head.lora_dropout[name](hidden.to(down.weight.dtype))), up.weight)
        )
        if up.bias is not None:
            total = scaling * up.bias if bias is None else bias + scaling * up.bias
            bias = total.to(head.base_layer.weight.dtype)
    return Head(hidden, head.base_layer.weight, bias, tuple(adapters))


def _apply(layer: nn.Linear, x: Tensor) -> Tensor:
    """Outside the model's forward pass, FSDP2 may have sharded the layer again."""
    if is_dtensor(layer.weight) and not is_dtensor(x) and not module_hooks(layer):
        from .sharded.layout import unshard

        return nn.functional.linear(x, unshard(layer.weight, x))
    return layer(x)


def _as_parallel_input(hidden: Tensor, head: nn.Module) -> Tensor:
    """A tensor-parallel layer's hook makes a DTensor of its input. Its other one only places the logits."""
    for hook in module_hooks(head, before_forward=True):
        if _module_of(hook).startswith(_TENSOR_PARALLEL):
            result = hook(head, (hidden,))
            hidden = result[0] if isinstance(result, tuple) else result
    return hidden


@assume_constant_result
def _module_of(hook: Any) -> str:
    """Where its code comes from. `distribute_module` wraps the functions that it is given, a user's too."""
    if inspect.isfunction(hook) and hook.__module__.startswith(_TENSOR_PARALLEL):
        given = inspect.getclosurevars(hook).nonlocals
        hook = given.get("input_fn", given.get("output_fn", hook))
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def _check_linear(name: str, layer: Any) -> None:
    if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward:
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        raise TypeError(f"{name} must be an nn.Linear, with or without a PEFT LoRA adapter, got {kind}")
    _check_unchanged(name, layer)


def _check_unchanged(name: str, layer: nn.Module) -> None:
    if not all(_module_of(hook).startswith((_TENSOR_PARALLEL, _FSDP)) for hook in module_hooks(layer)):
        raise ValueError(f"{name} ({type(layer).__name__}) has hooks, which LinearLogits would not run")
    if "forward" in layer.__dict__:
        raise ValueError(f"{name} ({type(layer).__name__}) has a replaced forward, which would not be run")
