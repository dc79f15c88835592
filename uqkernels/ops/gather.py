"""A few classes of each row, taken from logits that also go to a kernel."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.dispatch import is_eager
from ..runtime.launcher import are_plain


def gather_beside(logits: Tensor, dim: int, ids: Tensor, fill: float | None = None) -> tuple[Tensor, Tensor]:
    """`logits.gather(dim, ids)`, and the logits for one op to read, with any `fill` at those ids."""
    if logits.requires_grad and is_eager(logits):
        return _GatherBeside.apply(logits, dim, ids, fill)
    return _gather_and_fill(logits, dim, ids, fill)


def _gather_and_fill(logits: Tensor, dim: int, ids: Tensor, fill: float | None) -> tuple[Tensor, Tensor]:
    return logits.gather(dim, ids), logits if fill is None else logits.scatter(dim, ids, fill)


class _GatherBeside(torch.autograd.Function):
    """Puts the few gradients into the op's own. Autograd would spread them over zeros, and add the two."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, dim: int, ids: Tensor, fill: float | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        ctx.dim, ctx.is_filled = dim, fill is not None
        return _gather_and_fill(logits, dim, ids, fill)

    @staticmethod
    def backward(ctx: Any, grad_picked: Tensor, grad_logits: Tensor) -> tuple[Tensor | None, ...]:
        arguments = ctx.dim, ctx.saved_tensors[0], grad_picked
        if torch.is_grad_enabled() or not are_plain([grad_picked, grad_logits]):
            scatter = Tensor.scatter if ctx.is_filled else Tensor.scatter_add
        else:
            scatter = Tensor.scatter_ if ctx.is_filled else Tensor.scatter_add_
        return scatter(grad_logits, *arguments), None, None, None
