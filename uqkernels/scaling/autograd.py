"""A chunked job as one node of autograd's graph, and as one registered op for tracers.

A reduced loss finds its gradients in the forward pass, while each chunk's logits exist, and the backward pass
only scales them. Any other job makes the logits again.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.autograd import Upstream
from ..runtime.backends.reference import wants_float64
from ..runtime.declaration import OPS
from ..runtime.geometry import Geometry, empty_results
from ..runtime.storage import check_storage
from ..runtime.torch_private import graph_is_retained, saved_tensors_hooks
from .chunks import ROW_FUNCTIONS, Job, common_dtype, members_of, run_chunks
from .projection import Projection

_DTYPES = {str(x): x for x in (torch.float32, torch.bfloat16, torch.float16, torch.float64)}
_TUPLES: dict[str, Any] = {"job": Job._make, "projection": Projection._make, "tuple": tuple}


def apply(job: Job, traced: bool) -> list[Tensor]:
    """The job's outputs, with a node in autograd's graph if any of its tensors needs a gradient."""
    tensors: list[Tensor] = []
    numbers: list[float] = []
    layout = flatten_job(job, tensors, numbers)
    needs_grad = [x.requires_grad and torch.is_grad_enabled() for x in tensors]
    # In float16 a gradient is lost to underflow unless it has the loss scale, which only backward knows.
    early = job.reduced and not any(x.dtype == torch.float16 for x in job.projections)
    if traced:
        results = torch.ops.uqkernels.chunked(layout, tensors, numbers, needs_grad, early)
        return results[sum(needs_grad) if early else 0 :]
    # Activation checkpointing would throw early gradients away.
    early = early and saved_tensors_hooks(True) is None
    if not early and any(needs_grad):  # autograd cannot save what a teacher made in inference mode
        tensors = [x.clone() if x.is_inference() else x for x in tensors]
    return list(_Chunked.apply(layout, numbers, needs_grad, early, *tensors))


def flatten_job(value: Any, tensors: list[Tensor], numbers: list[float]) -> str:
    """A registered op takes only flat lists, so the job's structure goes into a string, in prefix order."""
    if isinstance(value, tuple):
        kind = "job" if isinstance(value, Job) else "projection" if isinstance(value, Projection) else "tuple"
        return " ".join([f"{kind}:{len(value)}", *[flatten_job(x, tensors, numbers) for x in value]])
    if isinstance(value, Tensor):
        tensors.append(value)
        return "tensor"
    if value is None or isinstance(value, (bool, str, torch.dtype)):
        return f"{'str' if isinstance(value, str) else 'constant'}:{value}"
    numbers.append(value)
    return "number"


def _unflatten(words: Iterator[str], tensors: Iterator[Tensor], numbers: Iterator[float]) -> Any:
    kind, _, text = next(words).partition(":")
    if kind in _TUPLES:
        return _TUPLES[kind]([_unflatten(words, tensors, numbers) for _ in range(int(text))])
    if kind == "constant":
        return {"None": None, "True": True, "False": False, **_DTYPES}[text]
    return text if kind == "str" else next(tensors if kind == "tensor" else numbers)


def unflatten_job(layout: str, tensors: Sequence[Tensor], numbers: Sequence[float]) -> Job:
    return _unflatten(iter(layout.split()), iter(tensors), iter(numbers))


def empty_gradients(job: Job, tensors: Sequence[Tensor], needs_grad: Sequence[bool]) -> dict[Tensor, Tensor]:
    """What the chunks add to is float32 at least; what each writes its own rows of has its tensor's dtype."""
    shared = {
        x for x, rows in zip(job.inputs, job.per_row, strict=True) if isinstance(x, Tensor) and not rows
    }
    parameters = {x for p in job.projections for x in (p.bias, *(weight for _, weight in p.terms))}
    gradients = {}
    for x, need in zip(tensors, needs_grad, strict=True):
        if need:
            is_sum = x in shared or x in parameters
            dtype = torch.promote_types(x.dtype, torch.float32) if is_sum else x.dtype
            gradients[x] = (x.new_zeros if x in shared else x.new_empty)(x.shape, dtype=dtype)
    return gradients


def _run(
    layout: str,
    tensors: Sequence[Tensor],
    numbers: Sequence[float],
    needs_grad: Sequence[bool],
    upstream: Upstream | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """The gradients and the outputs."""
    for x in tensors:
        check_storage("a tensor of LinearLogits", x)
    # Detaching also tells apart the uses of a tensor that was passed twice.
    tensors = [x.detach().requires_grad_(need) for x, need in zip(tensors, needs_grad, strict=True)]
    job = unflatten_job(layout, tensors, numbers)
    gradients = empty_gradients(job, tensors, needs_grad)
    return list(gradients.values()), run_chunks(job, gradients, upstream)


def by_tensor(gradients: Sequence[Tensor], needs_grad: Sequence[bool]) -> list[Tensor | None]:
    """Autograd itself rounds each to its tensor's dtype."""
    found = iter(gradients)
    return [next(found) if need else None for need in needs_grad]


def _refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("create_graph=True does not work through LinearLogits; call its materialize()")


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layout: str, numbers: list[float], needs_grad: list[bool], early: bool, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        gradients, outputs = _run(layout, tensors, numbers, [need and early for need in needs_grad])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(gradients if early else tensors))
        ctx.state = layout, numbers, needs_grad, early
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        layout, numbers, needs_grad, early = ctx.state
        if all(x is None for x in upstream):
            return (None,) * (4 + len(needs_grad))
        if early:
            scale = Tensor.mul if graph_is_retained() else Tensor.mul_
            gradients = [scale(x, upstream[0].to(x.device)) for x in ctx.saved_tensors]
        else:
            gradients, _ = _run(layout, ctx.saved_tensors, numbers, needs_grad, upstream)
        return None, None, None, None, *by_tensor(gradients, needs_grad)


# The same for tracers. The forward op returns its early gradients first.

_ARGUMENTS = "str layout, Tensor[] tensors, Scalar[] numbers, bool[] needs_grad"
_library = torch.library.Library("uqkernels", "FRAGMENT")
_library.define(f"chunked({_ARGUMENTS}, bool early) -> Tensor[]")
_library.define(f"chunked_backward({_ARGUMENTS}, Tensor?[] upstream) -> Tensor[]")


def _forward(layout: str, tensors: list, numbers: list, needs_grad: list, early: bool) -> list[Tensor]:
    gradients, outputs = _run(layout, tensors, numbers, [need and early for need in needs_grad])
    return [*gradients, *outputs]


def _backward(*arguments: Any) -> list[Tensor]:
    return _run(*arguments)[0]


def _fake_backward(layout: str, tensors: list, numbers: list, needs_grad: list, *_: Any) -> list[Tensor]:
    tensors = [x.detach() for x in tensors]
    return list(empty_gradients(unflatten_job(layout, tensors, numbers), tensors, needs_grad).values())


def _fake_forward(layout: str, tensors: list, numbers: list, needs_grad: list, early: bool) -> list[Tensor]:
    job = unflatten_job(layout, tensors, numbers)
    first = job.projections[0]
    row_shape, inputs = first.shape[:-1], []
    for x, has_rows in zip(job.inputs, job.per_row, strict=True):  # as a chunk of one row
        if members := members_of(x):
            shape = (1, first.shape[-1]) if isinstance(x, Projection) else (1, len(x), first.shape[-1])
            x = torch.empty(shape, dtype=common_dtype(members), device=first.device)
        elif has_rows and x is not None:
            x = x.new_empty((1, *x.shape[len(row_shape) :]))
        inputs.append(x)
    if job.name in OPS:
        op, chunk = OPS[job.name], tuple(inputs)
        models, _ = empty_results(op, Geometry.of(op, chunk, job.options), chunk[0], job.options)
        if wants_float64(op, chunk):
            models = [x.double() if x.is_floating_point() else x for x in models]
    else:
        models = list(ROW_FUNCTIONS[job.name](*inputs, *job.options))
    outputs = [x.new_empty(() if job.reduced else (*row_shape, *x.shape[1:])) for x in models]
    return [*(_fake_backward(layout, tensors, numbers, needs_grad) if early else []), *outputs]


def _setup_context(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    layout, tensors, numbers, needs_grad, early = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*(output[:-1] if early else tensors))
    ctx.state = layout, numbers, needs_grad, early, [x.requires_grad for x in tensors]


def _differentiate(ctx: Any, upstream: list) -> tuple:
    _refuse_second_derivatives()
    layout, numbers, needs_grad, early, requires_grad = ctx.state
    if not early:
        needs_grad = requires_grad
        gradients = torch.ops.uqkernels.chunked_backward(
            layout, ctx.saved_tensors, numbers, needs_grad, upstream
        )
    elif any(now and not traced for now, traced in zip(requires_grad, needs_grad, strict=True)):
        raise RuntimeError(
            "a tensor of LinearLogits needs a gradient that it did not need when it was traced"
        )
    else:
        gradients = [x * upstream[-1] for x in ctx.saved_tensors]
    return None, by_tensor(gradients, needs_grad), None, None, None


_library.impl("chunked", _forward, "CompositeExplicitAutograd")
_library.impl("chunked_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("uqkernels::chunked", _fake_forward, lib=_library)
torch.library.register_fake("uqkernels::chunked_backward", _fake_backward, lib=_library)
torch.library.register_autograd(
    "uqkernels::chunked", _differentiate, setup_context=_setup_context, lib=_library
)
