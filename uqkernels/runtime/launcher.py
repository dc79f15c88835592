"""The launcher: checks a call, works out all that its shapes, strides and dtypes settle, and is cached."""

import warnings
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, is_grad_enabled

from .autograd import Passes, Upstream, with_second_derivative
from .backends import reference
from .backends.base import Backend, Launch
from .backends.selection import resolve
from .checks import check_call, check_labels
from .declaration import Axes, Deferred, Inputs, Kind, Op, Operand, Options, Value
from .eager import EagerPasses, ReferenceLauncher, copied, layouts_of
from .geometry import Geometry, empty_results
from .layout import Strides, describe, strides_of
from .storage import Reach, check_reaches, reaches_of
from .torch_private import allocator, is_lazy_zero, tensor_guard

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

# Allocating the saved statistics is a tenth of a small call on the CPU, so those share a few buffers.
_SPARE_SIZE = 1024
_spare_stats: deque[Tensor] = deque(maxlen=8)

CACHE_CAPACITY = 4096
_MOST_VARIANTS = 32
#: By what is quick to hash. The launchers under one key differ in the rest, such as their dtypes.
cache: dict[tuple, tuple["Launcher | ReferenceLauncher", ...]] = {}


def launcher_for(
    op: Op, inputs: Inputs, options: Options, backend: str, create: bool = True
) -> "Launcher | ReferenceLauncher | None":
    """One lookup for a repeated call. None unless all the tensors are plain and have memory."""
    first: Any = inputs[0]
    if type(first) not in PLAIN_TYPES:
        return None
    try:
        # The options' types count, since 1 == 1.0 == True and only one of them passes the checks.
        key = (op, backend, options, first.numel(), first.stride(), *map(type, (*inputs, *options)))
        variants = cache.get(key, ())
    except (TypeError, RuntimeError):  # an unhashable option, or a tensor without strides
        return None
    for launcher in variants:
        for i, is_alike in launcher.guards:
            if not is_alike(inputs[i]):
                break
        else:
            check_reaches(launcher.reaches, inputs)
            return launcher
    if not (create and are_plain([x for x in inputs if isinstance(x, (Tensor, Deferred))])):
        return None
    check_call(op, inputs, options)
    if first.is_meta:
        return None
    fused = resolve(backend, first.device, reference.wants_float64(op, inputs))
    launcher = Launcher(op, inputs, options, fused) if fused else ReferenceLauncher(op, inputs, options)
    if len(cache) >= CACHE_CAPACITY:
        cache.clear()  # dropping only the oldest would fragment the heap more and more
    cache[key] = (launcher, *variants)[:_MOST_VARIANTS]
    return launcher


def are_plain(tensors: Sequence[Any]) -> bool:
    """Whether each is just the numbers at its address: no subclass, wrapper, lazy negation or lazy zero."""
    try:
        for x in tensors:
            if x is not None and (
                type(x) not in PLAIN_TYPES or x.is_neg() or (not x.data_ptr() and is_lazy_zero(x))
            ):
                return False
    except RuntimeError:  # a wrapper has no address
        return False
    return True


class _Backward(NamedTuple):
    """A prepared backward pass. An input that all rows share gets a float32 gradient for each row."""

    launch: Launch | None
    allocators: list[tuple[int, Callable[[], Tensor]]]  # each with its gradient's position in the launch
    shared: dict[int, tuple[int, list[int]]]  # by place among the gradients: the input, and the axes to sum
    reaches: list[Reach]  # of the upstream gradients


class Launcher(EagerPasses):
    """One op on one fused backend, for checked inputs of one layout.

    Each pass can write into given buffers, `out`, of any strides. They must overlap no other operand.
    A `quiet` forward pass does not warn about its inputs' values.
    """

    def __init__(self, op: Op, inputs: Inputs, options: Options, backend: Backend) -> None:
        super().__init__(op, inputs, options, kernel_glances=backend.name == "cpu")
        first = cast(Tensor, inputs[0])
        self.backend, self.device = backend, first.device
        self._geometry = geometry = Geometry.of(op, inputs, options)
        self._is_empty = first.numel() == 0
        conversions = (_conversion(*pair, self.device) for pair in zip(op.inputs, inputs, strict=True))
        self._conversions = [(i, convert) for i, convert in enumerate(conversions) if convert]
        self._input_strides = [
            strides_of(
                geometry, geometry.axes_given(operand, x) if isinstance(x, Tensor) else operand.axes, x
            )
            for operand, x in zip(op.inputs, self._readable(inputs), strict=True)
        ]
        # Meta tensors: the shapes, strides and dtypes of what the forward pass returns.
        self.output_models, self.stats_model = empty_results(op, geometry, _meta(first), options)
        self._new_outputs = [allocator(model, self.device) for model in self.output_models]
        self._new_stats = allocator(self.stats_model, self.device)
        self._disabled_outputs = [None] * (len(op.outputs) - len(self.output_models))
        self._absent = [*self._disabled_outputs, *[None] * len(inputs)]  # and, to begin with, the gradients
        self._forward = self._prepare(self.output_models)
        self._is_direct = self._forward is not None and not self._conversions
        self._new_private_stats = self._new_stats
        is_small = first.is_cpu and self.stats_model.numel() <= _SPARE_SIZE
        # Deterministic mode promises that new memory is filled.
        if self._is_direct and is_small and not torch.are_deterministic_algorithms_enabled():
            self.spare_stats = _spare_stats
            model = torch.empty(_SPARE_SIZE, dtype=torch.float32, device="meta")
            self._new_private_stats = allocator(model, self.device)
        self._last_backward: tuple[Any, Any, Any] = (None, None, None)
        # These three are keyed by the strides that they were made for.
        self._forwards_into: dict[tuple, Launch | None] = {}
        self._backwards: dict[tuple, _Backward] = {}
        self._restrided: dict[tuple, Launcher] = {}

    def start(self, inputs: Inputs) -> tuple[list[Tensor], Tensor]:
        launch: Any = self._forward
        if not self._is_direct:
            return self.forward(inputs)
        outputs = []
        for new in self._new_outputs:
            outputs.append(new())
        try:
            stats = self.spare_stats.pop() if self.spare_stats else self._new_private_stats()
        except IndexError:  # another thread has just taken the last
            stats = self._new_private_stats()
        needs_look = launch([*inputs, *outputs, *self._disabled_outputs, stats])
        if needs_look or self._watch_is_due:
            self._review(inputs, needs_look, quiet=False)
        return outputs, stats

    def forward(
        self, inputs: Inputs, out: Sequence[Tensor] | None = None, quiet: bool = False
    ) -> tuple[list[Tensor], Tensor]:
        if out is None:
            launch, outputs = self._forward, []
            for new in self._new_outputs:
                outputs.append(new())
        else:
            key, outputs = _strides(out), list(out)
            if key not in self._forwards_into:
                self._forwards_into[key] = self._prepare(out)
            launch = self._forwards_into[key]
        if launch is None:
            return outputs, self._forward_by_copy(inputs, outputs, quiet)
        readable, stats = self._readable(inputs) if self._conversions else inputs, self._new_stats()
        needs_look = launch([*readable, *outputs, *self._disabled_outputs, stats])
        if needs_look or self._watch_is_due:
            self._review(inputs, needs_look, quiet)
        return outputs, stats

    def _review(self, inputs: Inputs, kernel_asked: bool | None, quiet: bool) -> None:
        if kernel_asked:
            check_labels(self.op, inputs, self.options)
        if not quiet:
            self._look_at(inputs)

    def backward(
        self,
        inputs: Inputs,
        stats: Tensor,
        upstream: Upstream,
        needs_grad: tuple[bool, ...],
        out: Sequence[Tensor] | None = None,
    ) -> list[Tensor]:
        # A repeated call with one upstream gradient, as a loss has, skips the lookup.
        last_needs_grad, is_alike, prepared = self._last_backward
        is_repeated = needs_grad is last_needs_grad and out is None and upstream[0] is not None
        if not (is_repeated and is_alike(upstream[0])):
            if not are_plain(upstream):  # such as the batch of a vectorised Jacobian
                return copied(reference.gradients(self.op, inputs, self.options, upstream, needs_grad), out)
            prepared = self._backward_for(inputs, upstream, needs_grad, out)
        if is_grad_enabled():
            with torch.no_grad():
                gradients = self.backward(inputs, stats, upstream, needs_grad, out)
            return with_second_derivative(self.op, inputs, self.options, upstream, needs_grad, gradients)

        launch, allocators, shared, reaches = prepared
        if reaches:
            check_reaches(reaches, upstream)
        if launch is None:
            return self._backward_by_copy(inputs, stats, upstream, needs_grad, out)

        readable = self._readable(inputs) if self._conversions else inputs
        values, gradients = [*readable, *upstream, *self._absent, stats], []
        for position, new in allocators:
            place = len(gradients)
            values[position] = gradient = new() if out is None or place in shared else out[place]
            gradients.append(gradient)
        launch(values)
        for place in shared:
            i, axes = shared[place]
            total = gradients[place].sum(axes) if axes else gradients[place]
            gradients[place] = total.to(cast(Tensor, inputs[i])) if out is None else out[place].copy_(total)
        return gradients

    def _backward_for(
        self, inputs: Inputs, upstream: Upstream, needs_grad: tuple[bool, ...], out: Sequence[Tensor] | None
    ) -> _Backward:
        key: tuple = needs_grad if out is None else needs_grad + _strides(out)
        for u in upstream:
            key += (None,) if u is None else (u.stride(), u.dtype)
        prepared = self._backwards.get(key)
        if prepared is None:
            prepared = self._backwards[key] = self._prepare_backward(inputs, upstream, needs_grad, out)
            if out is None and len(upstream) == 1 and upstream[0] is not None:
                self._last_backward = needs_grad, tensor_guard(upstream[0]), prepared
        return prepared

    def for_restored(self, inputs: Inputs) -> Passes:
        """Any strides will do, since the order of the saved statistics depends on none."""
        layouts = layouts_of(inputs)
        launcher = self
        if layouts != self._layouts:
            self._check_unchanged(layouts)
            launcher = self._for_strides_of(inputs)
        check_reaches(launcher.reaches, inputs)
        return launcher

    def _for_strides_of(self, inputs: Inputs) -> "Launcher":
        key = _strides(inputs)
        if key not in self._restrided:
            self._restrided[key] = Launcher(self.op, inputs, self.options, self.backend)
        return self._restrided[key]

    def _readable(self, inputs: Inputs) -> list[Value]:
        values = list(inputs)
        for i, convert in self._conversions:
            values[i] = convert(cast(Tensor, values[i]))
        return values

    def _prepare(self, outputs: Upstream, gradients: Sequence[Strides | None] = ()) -> Launch | None:
        """None if there is nothing to read, or if the operands cannot be read in place."""
        if self._is_empty:
            return None
        output_strides = [
            strides_of(self._geometry, operand.axes, output)
            for operand, output in zip(self.op.outputs, [*outputs, *self._disabled_outputs], strict=True)
        ]
        options = self.op.named_options(self.options)
        call = describe(
            self.op, options, self.device, self._geometry, self._input_strides, output_strides, gradients
        )
        return None if call is None else self.backend.prepare(call)

    def _prepare_backward(
        self, inputs: Inputs, upstream: Upstream, needs_grad: tuple[bool, ...], out: Sequence[Tensor] | None
    ) -> _Backward:
        geometry, allocators, shared = self._geometry, [], {}
        first_gradient = len(self.op.inputs) + len(self.op.outputs)
        strides: list[Strides | None] = [None] * len(inputs)
        for place, i in enumerate(i for i, need in enumerate(needs_grad) if need):
            operand, value = self.op.inputs[i], cast(Tensor, inputs[i])
            axes = Axes.ROW if operand.axes is Axes.SCALAR else operand.axes
            if geometry.axes_given(operand, value) is not axes:
                model = torch.empty(geometry.shape_of(axes), dtype=torch.float32, device="meta")
                shared[place] = (
                    i,
                    [n for n, axis in enumerate(geometry.axes(axes)) if axis in geometry.row_axes],
                )
            elif out is None:
                model = _meta(value).clone()  # lays it out as empty_like does, without its slow Python
            else:
                model = out[place]
            allocators.append((first_gradient + i, allocator(model, self.device)))
            strides[i] = strides_of(geometry, axes, model)
        # A loss's own upstream gradient is autograd's, and the check would be 2% of a small call.
        names = [f"the gradient of {operand.name}" for operand in self.op.outputs]
        reaches = reaches_of(names, upstream) if self.output_models[0].dim() else []
        return _Backward(self._prepare(upstream, strides), allocators, shared, reaches)

    def _forward_by_copy(self, inputs: Inputs, outputs: list[Tensor], quiet: bool) -> Tensor:
        if self._is_empty:
            for output in outputs:
                output.zero_()
            return self._new_stats().zero_()
        contiguous = _contiguous(inputs)
        results, stats = self._for_strides_of(contiguous).forward(contiguous, quiet=quiet)
        copied(results, outputs)
        return stats

    def _backward_by_copy(
        self,
        inputs: Inputs,
        stats: Tensor,
        upstream: Upstream,
        needs_grad: tuple[bool, ...],
        out: Sequence[Tensor] | None,
    ) -> list[Tensor]:
        if out is None:
            out = [
                torch.empty_like(cast(Tensor, x)) for x, need in zip(inputs, needs_grad, strict=True) if need
            ]
        if self._is_empty:
            return [gradient.zero_() for gradient in out]
        contiguous, upstream = _contiguous(inputs), cast(Upstream, _contiguous(upstream))
        return copied(self._for_strides_of(contiguous).backward(contiguous, stats, upstream, needs_grad), out)


def _conversion(operand: Operand, value: Value, device: torch.device) -> Callable[[Tensor], Value] | None:
    """What makes a small input readable, if it is not: a scalar left on the host, or an unusual dtype."""
    if not isinstance(value, Tensor):
        return None
    if value.device != device:
        return partial(_read_on_host, operand.name)
    if value.dtype in _FLOATS or operand.kind is Kind.MASK:
        return None
    if operand.kind is Kind.LABEL:
        return None if value.dtype in _INTEGERS else Tensor.long
    return Tensor.float


def _read_on_host(name: str, scalar: Tensor) -> float:
    if torch.cuda.is_current_stream_capturing():
        warnings.warn(
            f"{name} is a CPU tensor, so the CUDA graph that is being captured will keep its present value "
            "in every replay; move it, or the module that holds it, to the GPU",
            stacklevel=2,
        )
    return float(scalar.item())


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _strides(values: Sequence[Value]) -> tuple:
    return tuple([x.stride() for x in values if isinstance(x, Tensor)])


def _contiguous(values: Sequence[Value]) -> Inputs:
    return tuple(x.contiguous() if isinstance(x, Tensor) else x for x in values)
