"""Checked plans, remembered by the layout of their inputs, so that a repeated call costs one lookup."""

from torch import Tensor

from ..backends.kernels import Kernel, Options, Value
from ..backends.plan import Plan
from ..backends.reference import ReferencePlan, wants_float64
from ..backends.selection import resolve
from .checks import check_call

_CAPACITY = 4096
_plans: dict[tuple, Plan | ReferencePlan] = {}


def plan_for(
    kernel: Kernel, inputs: tuple[Value, ...], options: Options, backend: str
) -> Plan | ReferencePlan:
    try:
        layouts = [
            (x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else type(x) for x in inputs
        ]
        key = (kernel, backend, options, *layouts)
        plan = _plans.get(key)
    except (TypeError, RuntimeError):  # an unhashable option, or a tensor without strides
        check_call(kernel, inputs, options)
        raise
    if plan is None:
        check_call(kernel, inputs, options)
        assert isinstance(inputs[0], Tensor)
        fused = resolve(backend, inputs[0].device, wants_float64(kernel, inputs))
        plan = ReferencePlan(kernel, options) if fused is None else Plan(kernel, fused, inputs, options)
        if len(_plans) >= _CAPACITY:
            _plans.clear()
        _plans[key] = plan
    return plan
