"""Running a fused kernel. All that depends only on shapes, strides and types is worked out once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, cast

import torch
from torch import Tensor

from .geometry import Geometry, empty_outputs, returned_outputs
from .kernels import Axes, Kernel, Kind, Operand, Options, Value
from .labels import check_labels
from .layout import Call, Placed, describe, place

# Takes the inputs, outputs, gradients and saved numbers of a Call; true if a label was out of range.
Launch = Callable[[Sequence[Value]], bool]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_has_storage = torch._C._has_storage


def are_plain(tensors: Sequence[Tensor | None]) -> bool:
    """Whether each is just the numbers at its address: no subclass, wrapper, lazy negation or lazy zero."""
    for x in tensors:
        if x is not None and (
            type(x) not in PLAIN_TYPES or not _has_storage(x) or x.is_neg() or x._is_zerotensor()
        ):
            return False
    return True


class Backend(Protocol):
    name: str

    def prepare(self, call: Call) -> Launch: ...


def _allocator(model: Tensor, device: torch.device) -> Callable[[], Tensor]:
    # What compiled graphs allocate with: a third of the cost, but without deterministic mode's filling.
    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)
    if direct and device.type == "cpu" and not torch.are_deterministic_algorithms_enabled():
        return partial(direct, tuple(model.shape), model.stride(), model.dtype)
    return partial(torch.empty_strided, model.shape, model.stride(), dtype=model.dtype, device=device)


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _conversion(operand: Operand, value: Value, device: torch.device) -> Callable[[Tensor], Value] | None:
    """What makes a small input readable, if it is not: a scalar left on the host, or an unusual type."""
    if not isinstance(value, Tensor):
        return None
    if value.device != device:
        return float
    if value.dtype in _FLOATS or operand.kind is Kind.MASK:
        return None
    if operand.kind is Kind.LABEL:
        return None if value.dtype in _INTEGERS else Tensor.long
    return Tensor.float


def _contiguous(values: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(value.contiguous() if isinstance(value, Tensor) else value for value in values)


class Plan:
    """The passes of one kernel on one backend, for checked inputs of one layout."""

    def __init__(self, kernel: Kernel, backend: Backend, inputs: tuple[Value, ...], options: Options) -> None:
        first = cast(Tensor, inputs[0])
        self.kernel, self.backend, self.options, self.device = kernel, backend, options, first.device
        self._geometry = Geometry.of(kernel, inputs, options)
        self._is_empty = first.numel() == 0
        conversions = (_conversion(*pair, self.device) for pair in zip(kernel.inputs, inputs, strict=True))
        self._conversions = [(i, convert) for i, convert in enumerate(conversions) if convert]
        self._inputs = [
            self._place_input(operand, value)
            for operand, value in zip(kernel.inputs, self._readable(inputs), strict=True)
        ]
        self._models = empty_outputs(kernel, self._geometry, _meta(first), options)
        *self._new_outputs, self._new_saved = [_allocator(model, self.device) for model in self._models]
        self._omitted = [None] * (len(kernel.outputs) - len(returned_outputs(kernel, options)))
        self._launch = self._prepare(self._models[:-1])
        self._backward_passes: dict[tuple, _BackwardPass] = {}
        self._compact_plan: Plan | None = None

    def forward(self, inputs: tuple[Value, ...]) -> tuple[list[Tensor], Tensor]:
        outputs, saved = [], self._new_saved()
        for new in self._new_outputs:
            outputs.append(new())
        if self._launch is not None:
            readable = self._readable(inputs) if self._conversions else inputs
            if self._launch([*readable, *outputs, *self._omitted, saved]):
                check_labels(self.kernel, inputs, self.options)
        elif self._is_empty:
            for output in (*outputs, saved):
                output.zero_()
        else:
            compact = _contiguous(inputs)
            results, saved = self._for_compact(compact).forward(compact)
            for output, result in zip(outputs, results, strict=True):
                output.copy_(result)
        return outputs, saved

    def backward(
        self,
        inputs: tuple[Value, ...],
        saved: Tensor,
        upstream: Sequence[Tensor | None],
        needed: tuple[bool, ...],
    ) -> list[Tensor | None]:
        key: tuple = needed
        for u in upstream:
            key += (None,) if u is None else (u.stride(), u.dtype)
        backward = self._backward_passes.get(key)
        if backward is None:
            backward = self._backward_passes[key] = _BackwardPass(self, inputs, upstream, needed)
        if backward.launch is None:
            return self.backward_by_copy(inputs, saved, upstream, needed)
        gradients: list[Tensor | None] = [None] * len(needed)
        for index, new in backward.new_gradients:
            gradients[index] = new()
        readable = self._readable(inputs) if self._conversions else inputs
        backward.launch([*readable, *upstream, *self._omitted, *gradients, saved])
        for index, row_axes in backward.shared:
            per_row, shared = cast(Tensor, gradients[index]), cast(Tensor, inputs[index])
            gradients[index] = (per_row.sum(row_axes) if row_axes else per_row).to(shared)
        return gradients

    def check_backward(
        self,
        inputs: tuple[Value, ...],
        saved: Tensor,
        upstream: Sequence[Tensor | None],
        needed: Sequence[bool],
    ) -> None:
        """Autograd guarantees all this; a direct caller of the registered op does not."""
        given = [*upstream, saved]
        fits = len(given) == len(self._models) and saved.is_contiguous()
        for x, model in zip(given, self._models, strict=False):
            fits &= x is None or (x.shape, x.dtype, x.device) == (model.shape, model.dtype, self.device)
        for operand, value, need in zip(self.kernel.inputs, inputs, needed, strict=True):
            fits &= not need or (value is not None and operand.kind is Kind.DIFFERENTIABLE)
        if not fits:
            raise ValueError(f"saved, upstream and needed do not match this call of {self.kernel.name}")

    def backward_by_copy(
        self,
        inputs: tuple[Value, ...],
        saved: Tensor,
        upstream: Sequence[Tensor | None],
        needed: tuple[bool, ...],
    ) -> list[Tensor | None]:
        """Takes any strides, since the order of the saved numbers depends on none."""
        gradients = [
            torch.zeros_like(cast(Tensor, x)) if need else None
            for x, need in zip(inputs, needed, strict=True)
        ]
        if not self._is_empty:
            compact = _contiguous(inputs)
            upstream = [None if u is None else u.contiguous() for u in upstream]
            results = self._for_compact(compact).backward(compact, saved, upstream, needed)
            for gradient, result in zip(gradients, results, strict=True):
                if gradient is not None and result is not None:
                    gradient.copy_(result)
        return gradients

    def _for_compact(self, compact: tuple[Value, ...]) -> "Plan":
        if self._compact_plan is None:
            self._compact_plan = Plan(self.kernel, self.backend, compact, self.options)
        return self._compact_plan

    def _readable(self, inputs: tuple[Value, ...]) -> Sequence[Value]:
        values = list(inputs)
        for index, convert in self._conversions:
            values[index] = convert(cast(Tensor, values[index]))
        return values

    def _place_input(self, operand: Operand, value: Value) -> Placed | None:
        axes = self._geometry.axes_given(operand, value) if isinstance(value, Tensor) else operand.axes
        return place(self._geometry, axes, value)

    def _prepare(
        self, outputs: Sequence[Tensor | None], gradients: Sequence[Placed | None] = ()
    ) -> Launch | None:
        if self._is_empty:
            return None
        placed = [
            place(self._geometry, operand.axes, output)
            for operand, output in zip(self.kernel.outputs, [*outputs, *self._omitted], strict=True)
        ]
        options = self.kernel.named_options(self.options)
        call = describe(self.kernel, options, self.device, self._geometry, self._inputs, placed, gradients)
        return None if call is None else self.backend.prepare(call)


class _BackwardPass:
    """An input that all rows share gets a float32 gradient for each row, which is summed afterwards."""

    def __init__(
        self,
        plan: Plan,
        inputs: tuple[Value, ...],
        upstream: Sequence[Tensor | None],
        needed: tuple[bool, ...],
    ) -> None:
        geometry = plan._geometry
        self.new_gradients: list[tuple[int, Callable[[], Tensor]]] = []
        self.shared: list[tuple[int, list[int]]] = []
        placed: list[Placed | None] = [None] * len(inputs)
        for index, (operand, value) in enumerate(zip(plan.kernel.inputs, inputs, strict=True)):
            if not needed[index]:
                continue
            assert isinstance(value, Tensor)
            axes = Axes.ROW if operand.axes is Axes.SCALAR else operand.axes
            if geometry.axes_given(operand, value) is axes:
                model = _meta(value).clone()  # lays it out as empty_like does, without its slow Python
            else:
                model = torch.empty(geometry.shape_of(axes), dtype=torch.float32, device="meta")
                row_axes = [i for i, axis in enumerate(geometry.axes(axes)) if axis in geometry.row_axes]
                self.shared.append((index, row_axes))
            self.new_gradients.append((index, _allocator(model, plan.device)))
            placed[index] = place(geometry, axes, model)
        self.launch = plan._prepare(upstream, placed)
