"""Liger-Kernel's Jensen-Shannon loss; Liger need not be installed."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.jsd import js_divergence, kl_divergence
from ..ops.scores import token_scores, widened
from ..runtime.checks import check_tensor, number
from ..runtime.storage import check_storages, savable

__all__ = ["LigerJSD"]


class LigerJSD(nn.Module):
    """β KL(P ‖ M) + (1 − β) KL(Q ‖ M) with M = β P + (1 − β) Q, averaged over the valid rows.

    Args:
        beta: from 0 to 1. By Liger's convention 0 means KL(P ‖ Q) and 1 means KL(Q ‖ P).
        ignore_index: rows with this label are ignored.

    Example:
        >>> import torch
        >>> from uqkernels.compat.liger import LigerJSD
        >>> student, teacher = torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.9, 0.1]]).log()
        >>> LigerJSD()(student, teacher)
        tensor(0.1017)
    """

    def __init__(self, beta: float = 0.5, ignore_index: int = -100) -> None:
        super().__init__()
        if number("beta", beta, least=0) > 1:
            raise ValueError(f"beta must lie between 0 and 1, got {beta}")
        self.beta, self.ignore_index = beta, ignore_index

    def forward(self, log_q: Tensor, log_p: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        """The divergence of a batch.

        Args:
            log_q: `[BT, V]`, the student's log-probabilities.
            log_p: `[BT, V]`, the teacher's; they get no gradient.
            shift_labels: `[BT]`; only compared with `ignore_index`.

        Returns:
            A 0-d tensor, in nats.
        """
        valid = self._valid_rows(log_q, log_p, shift_labels)
        log_p = log_p.detach()
        if self.beta == 0:
            rows = _categorical_kl(log_p, log_q, valid)
        elif self.beta == 1:
            rows = _categorical_kl(log_q, log_p, valid)
        else:
            log_q, zeros = _UndoProjection.apply(log_q, log_p, valid, self.beta)
            rows = js_divergence(log_p, log_q, beta=self.beta, mask=valid, reduction="none") + zeros
        return rows.sum() / valid.sum().clamp(min=1)

    def _valid_rows(self, log_q: Tensor, log_p: Tensor, shift_labels: Tensor | None) -> Tensor:
        check_tensor("log_q", log_q)
        check_tensor("log_p", log_p)
        check_storages(("log_q", "log_p", "shift_labels"), (log_q, log_p, shift_labels))
        if log_q.dim() != 2 or log_q.shape != log_p.shape:
            raise ValueError(
                f"log_q and log_p must both be [BT, V], got {list(log_q.shape)} and {list(log_p.shape)}"
            )
        if shift_labels is None:
            return log_q.new_ones(log_q.shape[0], dtype=torch.bool)
        check_tensor("shift_labels", shift_labels)
        if shift_labels.shape != log_q.shape[:1]:
            raise ValueError(f"shift_labels must have shape [{len(log_q)}], got {list(shift_labels.shape)}")
        return shift_labels.long() != self.ignore_index


def _categorical_kl(log_a: Tensor, log_b: Tensor, valid: Tensor) -> Tensor:
    """Σ a ln(a / b) for rows as they are. The op normalises them, so their sums are put back."""
    # In float32, since the parts' gradients cancel.
    log_a, log_b = (widened(x) if x.requires_grad else x for x in (log_a, log_b))
    target = valid.long() - 1
    log_sum_a, log_sum_b = (token_scores(x, target, ignore_index=-1).logsumexp for x in (log_a, log_b))
    kl = kl_divergence(log_a, log_b, mask=valid, reduction="none")
    return log_sum_a.exp() * (kl + (log_sum_a - log_sum_b))


class _UndoProjection(torch.autograd.Function):
    """Turns the op's gradient with respect to logits into Liger's with respect to log-probabilities.

    Liger's is (1 − β) Q ln(Q/M). The op's softmax subtracts from it Q times a number for each row, so working
    out one entry of Liger's reveals that number. The largest Q reveals it best. The second output is zeros,
    which are added to the rows' losses to learn their upstream gradients.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(log_q: Tensor, log_p: Tensor, valid: Tensor, beta: float) -> tuple[Tensor, Tensor]:
        return log_q.view_as(log_q), widened(log_q.new_zeros(log_q.shape[0]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        *tensors, ctx.beta = inputs
        ctx.save_for_backward(*[savable(x) for x in tensors])

    @staticmethod
    def backward(ctx: Any, projected: Tensor, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        log_q, log_p, valid = ctx.saved_tensors
        top, beta = log_q.argmax(1, keepdim=True), ctx.beta
        x, y, found = (widened(tensor.gather(1, top)) for tensor in (log_q, log_p, projected))
        log_ratio = x - torch.logaddexp(x + math.log1p(-beta), y + math.log(beta))
        removed = upstream.unsqueeze(1) * (1 - beta) * log_ratio - found * (-x).exp()
        gradient = (log_q.exp() * removed.to(log_q.dtype)).add_(projected)
        return gradient.masked_fill_(~valid.unsqueeze(1), 0), None, None, None
