"""A sweep runs a step on all of a rank's rows. It is a registered op, so tracers do not look inside.

No collective is in a sweep: a compiler must see those, to keep them in one order on all ranks.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...runtime.backends.selection import use_backend
from ..autograd import by_tensor, empty_gradients, flatten_job, unflatten_job
from ..chunks import Job, LogitsBuffer, StoredInput, members_of, rows_per_chunk
from ..projection import take_rows

FunctionT = TypeVar("FunctionT", bound=Callable)

# A step that copies stored logits gets a sixteenth of them at a time, within these numbers of elements.
_BLOCKS = 16
_LEAST_BLOCK, _CPU_BLOCK, _GPU_BLOCK = 1 << 16, 1 << 20, 1 << 26

_STEPS: dict[str, Callable] = {}


def step(function: FunctionT) -> FunctionT:
    """Lets a sweep run it. A compiled graph finds it by its name."""
    _STEPS[function.__name__] = function
    return function


def measure(job: Job) -> list[Tensor]:
    tensors: list[Tensor] = []
    numbers: list[float] = []
    layout = flatten_job(job, tensors, numbers)
    return torch.ops.uqkernels.shard_measure(layout, [x.detach() for x in tensors], numbers)


def link(job: Job, values: list[Tensor]) -> list[Tensor]:
    tensors: list[Tensor] = []
    numbers: list[float] = []
    layout = flatten_job(job, tensors, numbers)
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return values
    return torch.ops.uqkernels.shard_link(layout, tensors, numbers, values)


class _Sweep:
    """The options of its job are those that `ClassShard` writes."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._names, self._row_axes, self._copies, self.columns, self._widths = job.options
        self._first = (members_of(job.inputs[0]) or job.inputs)[0]
        self._rows = torch.Size(self._first.shape[: self._row_axes])
        self.is_empty = 0 in self._first.shape
        self.is_whole = not (self._copies or job.projections)

    def empty_columns(self) -> list[Tensor]:
        shapes = [(*self._rows, width) if width else self._rows for width in self._widths]
        return [torch.empty(shape, dtype=torch.float64, device=self._first.device) for shape in shapes]

    def empty_gradients(self, tensors: Sequence[Tensor], needs_grad: Sequence[bool]) -> dict[Tensor, Tensor]:
        if self.is_whole:
            return {x: torch.empty_like(x) for x, need in zip(tensors, needs_grad, strict=True) if need}
        return empty_gradients(self.job, tensors, needs_grad)

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            torch.no_grad(),
            torch.autocast(self._first.device.type, enabled=False),
            use_backend(self.job.backend),
        ):
            yield

    def _rows_per_block(self, with_gradients: bool) -> int:
        if self.job.projections:
            return rows_per_chunk(self.job, with_gradients or self._copies)
        elements = math.prod(self._first.shape)
        most = _CPU_BLOCK if self._first.device.type == "cpu" else _GPU_BLOCK
        return max(1, min(max(elements // _BLOCKS, _LEAST_BLOCK), most) * self._rows.numel() // elements)

    def blocks(self, gradients: dict[Tensor, Tensor]) -> Iterator[tuple[Callable, dict, dict]]:
        """For each: what takes its rows of a column, the step's arguments, and the gradients' buffers."""
        if self.is_whole:
            arguments = dict(zip(self._names, self.job.inputs, strict=True))
            grads = {
                name: gradients[x]
                for name, x in arguments.items()
                if isinstance(x, Tensor) and x in gradients
            }
            yield (lambda x: x), arguments, grads
            return
        count, axes = self._rows.numel(), self._row_axes
        size = min(self._rows_per_block(bool(gradients)), count)
        sources = {
            name: LogitsBuffer(x, size, gradients)
            if members_of(x)
            else StoredInput(x, axes if rows else None, gradients)
            for name, x, rows in zip(self._names, self.job.inputs, self.job.per_row, strict=True)
        }
        for start in range(0, count, size):
            rows = slice(start, min(start + size, count))
            arguments = {name: source.take(rows) for name, source in sources.items()}
            grads = {
                name: source.gradient_buffer(rows) for name, source in sources.items() if source.requires_grad
            }
            yield (lambda x, rows=rows: take_rows(x, axes, rows)), arguments, grads
            for name, gradient in grads.items():
                sources[name].backward(rows, gradient)


def _measure(layout: str, tensors: list, numbers: list) -> list[Tensor]:
    sweep = _Sweep(unflatten_job(layout, tensors, numbers))
    columns = sweep.empty_columns()
    if sweep.is_empty:
        return [x.zero_() for x in columns]
    with sweep.running():
        for rows_of, arguments, _ in sweep.blocks({}):
            found = _STEPS[sweep.job.name](**arguments)
            for name, column in zip(sweep.columns, columns, strict=True):
                rows_of(column).copy_(found[name])
    return columns


def _gradients(layout: str, tensors: list, numbers: list, needs_grad: list, upstream: list) -> list[Tensor]:
    # Detaching also tells apart the uses of a tensor that was passed twice.
    tensors = [x.detach().requires_grad_(need) for x, need in zip(tensors, needs_grad, strict=True)]
    sweep = _Sweep(unflatten_job(layout, tensors, numbers))
    gradients = sweep.empty_gradients(tensors, needs_grad)
    if sweep.is_empty:
        return [x.zero_() for x in gradients.values()]
    with sweep.running():
        for rows_of, arguments, grads in sweep.blocks(gradients):
            named = {name: rows_of(x) for name, x in zip(sweep.columns, upstream, strict=True)}
            _STEPS[sweep.job.name](**arguments, upstream=named, grads=grads)
    return list(gradients.values())


def _fake_measure(layout: str, tensors: list, numbers: list) -> list[Tensor]:
    return _Sweep(unflatten_job(layout, tensors, numbers)).empty_columns()


def _fake_gradients(
    layout: str, tensors: list, numbers: list, needs_grad: list, upstream: list
) -> list[Tensor]:
    tensors = [x.detach() for x in tensors]
    return list(_Sweep(unflatten_job(layout, tensors, numbers)).empty_gradients(tensors, needs_grad).values())


def _link(layout: str, tensors: list, numbers: list, values: list) -> list[Tensor]:
    return [x.clone() for x in values]


def _setup_context(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    layout, tensors, numbers, _ = inputs
    # Autograd cannot save what a teacher made in inference mode.
    constants = [x if x.is_inference() else None for x in tensors]
    ctx.save_for_backward(*[None if x.is_inference() else x for x in tensors])
    ctx.state = layout, constants, numbers, [x.requires_grad for x in tensors]


def _differentiate(ctx: Any, upstream: list) -> tuple:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "create_graph=True does not work with sharded classes; redistribute the logits to whole rows"
        )
    layout, constants, numbers, needs_grad = ctx.state
    tensors = [constant if x is None else x for x, constant in zip(ctx.saved_tensors, constants, strict=True)]
    gradients = torch.ops.uqkernels.shard_gradients(layout, tensors, numbers, needs_grad, upstream)
    return None, by_tensor(gradients, needs_grad), None, list(upstream)


_library = torch.library.Library("uqkernels", "FRAGMENT")


def _define(name: str, more_arguments: str, real: Callable, fake: Callable) -> None:
    _library.define(f"{name}(str layout, Tensor[] tensors, Scalar[] numbers{more_arguments}) -> Tensor[]")
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"uqkernels::{name}", fake, lib=_library)


_define("shard_measure", "", _measure, _fake_measure)
_define("shard_link", ", Tensor[] values", _link, _link)
_define("shard_gradients", ", bool[] needs_grad, Tensor[] upstream", _gradients, _fake_gradients)
torch.library.register_autograd(
    "uqkernels::shard_link", _differentiate, setup_context=_setup_context, lib=_library
)
