"""The loop over chunks of rows: make a chunk's logits, run an op on them, and take their gradient back."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.autograd import Upstream
from ..runtime.backends.native import CpuBackend
from ..runtime.backends.reference import vector_jacobian_product
from ..runtime.backends.selection import requested, resolve, use_backend
from ..runtime.declaration import OPS, Options
from ..runtime.manual import ForwardPass
from .projection import Projection, Projector, take_rows

# For the logits of one chunk and their gradients. A GPU's matmuls need thousands of rows to reach full speed.
CPU_BYTES = 512 << 20
GPU_BYTES = 2 << 30
CPU_MAX_ROWS = 512  # more only adds pages to fault in
_ROW_MULTIPLE = 32
_ROW_ALIGNMENT = 64  # bytes

#: What can be chunked besides the ops: PyTorch code that treats each row alone, by name.
ROW_FUNCTIONS: dict[str, Callable[..., Sequence[Tensor]]] = {}


class Job(NamedTuple):
    """A call of an op or a row function on logits that are not stored.

    Attributes:
        inputs: as the op takes them, but logits may be a `Projection`, or a tuple of members.
        per_row: for each input, whether its leading axes run over the rows.
        options: those of a chunk, whose logits are `[rows, C]` or `[rows, members, C]`.
        reduced: whether the one output is a sum over the rows.
        denominator: of that sum, if it is to be a mean.
    """

    name: str
    inputs: tuple[Any, ...]
    per_row: tuple[bool, ...]
    options: Options
    reduced: bool
    denominator: Tensor | None
    backend: Any

    @property
    def projections(self) -> list[Projection]:
        return [x for value in self.inputs for x in members_of(value) if isinstance(x, Projection)]


def members_of(value: Any) -> tuple:
    """What a chunk's logits are made from; nothing if the input is an ordinary one."""
    return (value,) if isinstance(value, Projection) else value if isinstance(value, tuple) else ()


def common_dtype(members: Sequence[Projection | Tensor]) -> torch.dtype:
    return reduce(torch.promote_types, [x.dtype for x in members])


def rows_per_chunk(job: Job, with_gradients: bool) -> int:
    projections = job.projections
    if chosen := [x.chunk_rows for x in projections if x.chunk_rows is not None]:
        return min(chosen)
    row_bytes = 0
    for members in filter(None, map(members_of, job.inputs)):
        buffers = 2 if with_gradients and any(x.requires_grad for x in members) else 1
        row_bytes += buffers * len(members) * members[0].shape[-1] * common_dtype(members).itemsize
    if job.name not in OPS:  # PyTorch code makes float32 temporaries
        row_bytes += (4 if with_gradients else 1) * 4 * projections[0].shape[-1]
    if projections[0].device.type == "cpu":
        rows = min(CPU_BYTES // row_bytes, CPU_MAX_ROWS)
    else:
        rows = GPU_BYTES // row_bytes
    return rows // _ROW_MULTIPLE * _ROW_MULTIPLE or max(rows, 1)


def _ask_for_huge_pages(buffer: Tensor) -> None:
    """A matmul's output is faulted in twice as fast, and a bfloat16 matmul misses the TLB less."""
    if buffer.is_cpu and isinstance(backend := resolve(requested(), buffer.device), CpuBackend):
        backend.ask_for_huge_pages(buffer)


def _chunk_buffer(shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Its rows are aligned at any number of classes, as the fastest matmuls and kernels of a GPU need."""
    multiple, classes = _ROW_ALIGNMENT // dtype.itemsize, shape[-1]
    buffer = torch.empty((*shape[:-1], classes + -classes % multiple), dtype=dtype, device=device)
    _ask_for_huge_pages(buffer)
    return buffer[..., :classes]


class StoredInput:
    """An input that is stored: a tensor with rows, or a value that all rows share."""

    def __init__(self, value: Any, row_axes: int | None, gradients: dict[Tensor, Tensor]) -> None:
        self._value, self._row_axes = value, row_axes
        self._gradient = gradients.get(value) if isinstance(value, Tensor) else None
        self.requires_grad = self._gradient is not None

    def take(self, rows: slice) -> Any:
        if self._row_axes is None or self._value is None:
            return self._value
        return take_rows(self._value, self._row_axes, rows).detach().requires_grad_(self.requires_grad)

    def gradient_buffer(self, rows: slice) -> Tensor:
        assert self._gradient is not None
        if self._row_axes is None:
            return torch.empty_like(self._value)
        return take_rows(self._gradient, self._row_axes, rows)

    def backward(self, rows: slice, gradient: Tensor) -> None:
        if self._row_axes is None and self._gradient is not None:
            self._gradient.add_(gradient)


class LogitsBuffer:
    """Logits that are made anew for each chunk, in one buffer, with another for their gradient."""

    def __init__(self, value: Any, chunk_rows: int, gradients: dict[Tensor, Tensor]) -> None:
        self._members = members = members_of(value)
        self._has_member_axis, self._gradients = not isinstance(value, Projection), gradients
        self._projectors = [Projector(x, gradients) if isinstance(x, Projection) else None for x in members]
        self.requires_grad = any(x.requires_grad for x in members)
        shape = (len(members), chunk_rows, members[0].shape[-1])
        new = partial(_chunk_buffer, shape, common_dtype(members), members[0].device)
        self._logits = new()
        self._grad_logits = new() if self.requires_grad else self._logits

    def _as_operand(self, buffer: Tensor, rows: slice) -> Tensor:
        chunk = buffer[:, : rows.stop - rows.start]
        return chunk.transpose(0, 1) if self._has_member_axis else chunk[0]

    def take(self, rows: slice) -> Tensor:
        chunk = self._logits[:, : rows.stop - rows.start]
        for member, projector, logits in zip(self._members, self._projectors, chunk, strict=True):
            if projector is None:
                logits.copy_(take_rows(member, member.dim() - 1, rows))
            else:
                projector.forward(rows, logits)
        return self._as_operand(self._logits, rows).detach().requires_grad_(self.requires_grad)

    def gradient_buffer(self, rows: slice) -> Tensor:
        return self._as_operand(self._grad_logits, rows)

    def backward(self, rows: slice, gradient: Tensor) -> None:
        count = rows.stop - rows.start
        for k, (member, projector) in enumerate(zip(self._members, self._projectors, strict=True)):
            if member.requires_grad and projector is not None:
                projector.backward(rows, self._logits[k, :count], self._grad_logits[k, :count])
            elif member.requires_grad:
                take_rows(self._gradients[member], member.dim() - 1, rows).copy_(self._grad_logits[k, :count])


class _AutogradPass:
    """A `ForwardPass` of a row function."""

    def __init__(self, job: Job, inputs: tuple) -> None:
        self._variables = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
        with torch.enable_grad():
            self.outputs = list(ROW_FUNCTIONS[job.name](*inputs, *job.options))
            if job.denominator is not None:
                self.outputs[0] = self.outputs[0] / job.denominator.clamp_min(1)

    def backward(self, upstream: Upstream, *, out: Sequence[Tensor]) -> None:
        gradients = vector_jacobian_product(self.outputs, self._variables, upstream, create_graph=False)
        for buffer, gradient in zip(out, gradients, strict=True):
            buffer.copy_(gradient)


def run_chunks(job: Job, gradients: dict[Tensor, Tensor], upstream: Upstream | None) -> list[Tensor]:
    """Returns the outputs, and fills the `gradients` of the job's tensors that require one.

    Without `upstream`, those are the gradients of a reduced loss itself.
    """
    first = job.projections[0]
    row_shape = torch.Size(first.shape[:-1])
    count, row_axes = row_shape.numel(), len(row_shape)
    step = min(rows_per_chunk(job, bool(gradients)), max(count, 1))
    # Inside a registered op autograd is switched off in a way that only this undoes. The reference and the
    # row functions need it.
    autograd = torch.inference_mode(False) if gradients else torch.no_grad()
    with (
        autograd,
        torch.no_grad(),
        torch.autocast(first.device.type, enabled=False),
        use_backend(job.backend),
    ):
        for gradient in gradients.values():
            _ask_for_huge_pages(gradient)
        sources = [
            LogitsBuffer(x, step, gradients)
            if members_of(x)
            else StoredInput(x, row_axes if rows else None, gradients)
            for x, rows in zip(job.inputs, job.per_row, strict=True)
        ]
        outputs: list[Tensor] = []
        partial_sums = []
        for start in range(0, max(count, 1), step):
            rows = slice(start, min(start + step, count))
            chunk_upstream = upstream
            if upstream is not None and not job.reduced:
                chunk_upstream = [None if x is None else take_rows(x, row_axes, rows) for x in upstream]
            results = _run_chunk(job, sources, rows, chunk_upstream)
            if job.reduced:
                partial_sums.append(results[0])
            elif upstream is None:
                outputs = outputs or [x.new_empty(row_shape + x.shape[1:]) for x in results]
                for output, result in zip(outputs, results, strict=True):
                    take_rows(output, row_axes, rows).copy_(result)
        return [torch.stack(partial_sums).sum()] if job.reduced else outputs


def _run_chunk(
    job: Job, sources: list[StoredInput | LogitsBuffer], rows: slice, upstream: Upstream | None
) -> list[Tensor]:
    inputs = tuple(source.take(rows) for source in sources)
    forward: ForwardPass | _AutogradPass
    if job.name in OPS:
        forward = ForwardPass(OPS[job.name], inputs, job.options, denominator=job.denominator)
    else:
        forward = _AutogradPass(job, inputs)
    if variables := [source for source in sources if source.requires_grad]:
        buffers = [source.gradient_buffer(rows) for source in variables]
        forward.backward([torch.ones_like(forward.outputs[0])] if upstream is None else upstream, out=buffers)
        for source, gradient in zip(variables, buffers, strict=True):
            source.backward(rows, gradient)
    return [x.detach() for x in forward.outputs]
