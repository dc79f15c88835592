"""The two passes driven by hand, outside autograd, as a chunked op has to drive them.

Such a caller reuses its buffers from chunk to chunk, and divides a mean by the count of the whole batch.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .autograd import Upstream
from .backends.reference import wants_float64
from .backends.selection import requested
from .checks import check_call, check_tensor, scalar
from .declaration import REDUCTION, Inputs, Op, Options
from .geometry import Geometry, empty_results
from .launcher import are_plain, launcher_for


class ForwardPass:
    """Runs an op's forward pass. Its results are `outputs`; the inputs must not change before `backward`.

    Args:
        out: a buffer for each output, of any strides. No buffer may overlap another operand.
        denominator: what a "mean" divides by in place of its own count; a number or a 0-d tensor, which is
            not waited for. The mean is 0 if it is.
    """

    @torch.no_grad()
    def __init__(
        self,
        op: Op,
        inputs: Inputs,
        options: Options,
        *,
        out: Sequence[Tensor] | None = None,
        denominator: Tensor | float | None = None,
    ) -> None:
        check_call(op, inputs, options)
        first = cast(Tensor, inputs[0])
        dtype = torch.float64 if wants_float64(op, inputs) else torch.float32
        self._factor: Tensor | float | None = None
        if denominator is not None:
            self._factor, options = _reciprocal(denominator, dtype), _summing(op, options)
        launcher = launcher_for(op, inputs, options, requested())
        if launcher is None:
            raise TypeError(f"the inputs of {op.name} must be plain tensors with memory")
        if out is not None:
            models, _ = empty_results(op, Geometry.of(op, inputs, options), first.to("meta"), options)
            wanted = [(x.shape, dtype if x.is_floating_point() else x.dtype, first.device) for x in models]
            _check_buffers("out", out, wanted)
        self._launcher, self._inputs = launcher, inputs
        self._stats: Any
        self.outputs, self._stats = launcher.forward(inputs, out)
        if self._factor is not None:
            self.outputs[0].mul_(self._factor)

    @torch.no_grad()
    def backward(self, upstream: Upstream, *, out: Sequence[Tensor] | None = None) -> list[Tensor]:
        """The gradients of the inputs that require one, given a gradient or None for each output."""
        launcher = self._launcher
        if len(upstream) != len(self.outputs):
            raise ValueError(f"upstream must have {len(self.outputs)} entries, got {len(upstream)}")
        for gradient, output in zip(upstream, self.outputs, strict=True):
            if gradient is not None:
                _check_like("upstream", gradient, (output.shape, output.dtype, output.device))
        if out is not None:
            variables = [cast(Tensor, self._inputs[i]) for i in launcher.grad_positions]
            _check_buffers("out", out, [(x.shape, x.dtype, x.device) for x in variables])
        if self._factor is not None and upstream[0] is not None:
            # The kernel then scales each gradient before it rounds it, in no pass of its own.
            upstream = [upstream[0] * self._factor]
        return launcher.backward(self._inputs, self._stats, upstream, launcher.needs_grad, out)


def _reciprocal(denominator: Tensor | float, dtype: torch.dtype) -> Tensor | float:
    denominator = scalar("denominator", denominator, least=0)
    if not isinstance(denominator, Tensor):
        return 1 / denominator if denominator else 0.0
    if denominator.dim() > 0:
        raise ValueError(f"denominator must be a number or a 0-d tensor, got shape {list(denominator.shape)}")
    return torch.where(denominator == 0, 0.0, denominator.to(dtype).reciprocal())


def _summing(op: Op, options: Options) -> Options:
    named = op.named_options(options)
    if REDUCTION not in op.options or named["reduction"] != "mean":
        raise ValueError(
            f"a denominator needs a 'mean' that could also be a 'sum', and this {op.name} has none"
        )
    return tuple((named | {"reduction": "sum"}).values())


def _check_like(name: str, tensor: Tensor, wanted: tuple) -> None:
    check_tensor(name, tensor)
    if (found := (tensor.shape, tensor.dtype, tensor.device)) != wanted:
        raise ValueError(f"{name} must hold a tensor of {wanted}, got {found}")


def _check_buffers(name: str, buffers: Sequence[Tensor], wanted: list[tuple]) -> None:
    if len(buffers) != len(wanted):
        raise ValueError(f"{name} must have {len(wanted)} entries, got {len(buffers)}")
    for buffer, description in zip(buffers, wanted, strict=True):
        _check_like(name, buffer, description)
        is_expanded = any(n > 1 and step == 0 for n, step in zip(buffer.shape, buffer.stride(), strict=True))
        if is_expanded or not are_plain([buffer]):
            raise ValueError(f"{name} must hold plain tensors in which no two elements share memory")
