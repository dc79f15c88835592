"""Checked plans, remembered by the layout of their inputs, so that a repeated call costs one lookup."""

from typing import cast

import torch
from torch import Tensor

from ..backends.kernels import Kernel, Options, Value
from ..backends.plan import Plan, are_plain
from ..backends.reference import ReferencePlan, wants_float64
from ..backends.selection import resolve
from .autograd import Route
from .checks import check_call
from .split import split_for

_CAPACITY = 4096
_plans: dict[tuple, Route] = {}
_has_storage = torch._C._has_storage


def route_for(kernel: Kernel, inputs: tuple[Value, ...], options: Options, backend: str) -> Route | None:
    """None unless all the tensors are plain and have memory."""
    split = split_for(*map(type, inputs))
    if split.has_subclass:
        return None
    key: tuple = (kernel, backend, options, split)
    try:
        for x in split.tensors(inputs):
            key += (x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_neg(), _has_storage(x))
        route = _plans.get(key)
    except (TypeError, RuntimeError):  # an unhashable option, or a tensor without strides
        check_call(kernel, inputs, options)
        raise
    if route is None and are_plain(split.tensors(inputs)):
        check_call(kernel, inputs, options)
        first = cast(Tensor, inputs[0])
        if first.is_meta:
            return None
        fused = resolve(backend, first.device, wants_float64(kernel, inputs))
        plan = ReferencePlan(kernel, options) if fused is None else Plan(kernel, fused, inputs, options)
        if len(_plans) >= _CAPACITY:
            _plans.clear()  # dropping only the oldest would fragment the heap more and more
        route = _plans[key] = Route(plan, inputs)
    return route
