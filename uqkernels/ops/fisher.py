"""Gaussian likelihoods and their Fisher-preconditioned gradients."""

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends import kernels
from .checks import number
from .dispatch import run
from .fisher_ranks import HandOn, pooled_signals


def fisher_precondition(
    mean: Tensor,
    log_var: Tensor,
    target: Tensor,
    *,
    normalize: str = "batch",
    output_dim: int | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The normalised natural gradient of the Gaussian NLL by `mean` and by `log_var`; no gradient.

    Before normalising, these are `mean − target` and `1 − (mean − target)² / exp(log_var)`.

    Args:
        mean: the predicted means; `log_var`, `target` and `mask` have the same shape.
        normalize: "batch" scales each signal to unit norm over all points, "point" scales each point's
            pair to unit norm, and "none" leaves them.
        output_dim: with "batch", one norm for each index of this axis.
        mask: true where a point counts.
    """
    signals = run(kernels.FISHER_PRECONDITION, (mean, log_var, target, mask), (output_dim, normalize))
    return signals[0], signals[1]


def fisher8_loss(
    mean: Tensor,
    log_var: Tensor,
    target: Tensor,
    *,
    normalize: str = "batch",
    output_dim: int | None = None,
    mask: Tensor | None = None,
    full: bool = False,
    process_group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """The mean Gaussian NLL, whose backward pass hands on the signals of `fisher_precondition`.

    They are multiplied by the upstream gradient and not divided by the number of points. They keep
    their norm at the optimum, so decay the learning rate. `full` adds the constant ln(2π) / 2.

    With a `process_group` the norms span its ranks and the signals are multiplied by its size, so that
    DDP's average equals one process on the whole batch. Unless gradients are off, every rank must make the
    call, even with no points. The value stays this rank's own.
    """
    inputs, options = (mean, log_var, target, mask), (output_dim, normalize, full, "mean")
    if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(f"process_group must be a ProcessGroup that holds this rank, got {process_group!r}")
    if process_group is None or not torch.is_grad_enabled():
        return run(kernels.FISHER8_LOSS, inputs, options)[0]
    with torch.no_grad():
        loss = run(kernels.FISHER8_LOSS, inputs, options)[0]
        signals = pooled_signals(mean, log_var, target, mask, output_dim, normalize, process_group)
    return HandOn.apply(loss, mean, log_var, *signals)


def gaussian_nll(
    mean: Tensor,
    log_var: Tensor,
    target: Tensor,
    *,
    beta: float = 0.0,
    mask: Tensor | None = None,
    full: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """(log_var + (target − mean)² / exp(log_var)) / 2, times the detached variance to the power `beta`.

    `mask` is true where a point counts, and `full` adds the constant ln(2π) / 2.
    """
    options = (None, number("beta", beta), full, reduction)
    return run(kernels.GAUSSIAN_NLL, (mean, log_var, target, mask), options)[0]
