"""Gaussian likelihoods and their Fisher-preconditioned gradients."""

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends.kernels import Axes, Kind, Operand
from ..reference import fisher as reference
from .checks import number
from .dispatch import run
from .fisher_ranks import HandOn, pool_signals_
from .library import define

_MASK = Operand("mask", Axes.ALL, Kind.MASK, optional=True)


def _constants(*names: str) -> tuple[Operand, ...]:
    return tuple(Operand(name, Axes.ALL, Kind.CONSTANT) for name in names)


FISHER_PRECONDITION = define(
    reference.fisher_precondition,
    inputs=(*_constants("mean", "log_var", "target"), _MASK),
    outputs=_constants("mean_signal", "log_var_signal"),
    options=("output_dim", "normalize"),
)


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
    signals = run(FISHER_PRECONDITION, (mean, log_var, target, mask), (output_dim, normalize))
    return signals[0], signals[1]


FISHER8_LOSS = define(
    reference.fisher8_loss,
    inputs=(Operand("mean", Axes.ALL), Operand("log_var", Axes.ALL), *_constants("target"), _MASK),
    outputs=(Operand("loss", Axes.ALL),),
    options=("output_dim", "normalize", "full", "reduction"),
    row_slots=4,
)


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
        return run(FISHER8_LOSS, inputs, options)[0]
    with torch.no_grad():
        loss = run(FISHER8_LOSS, inputs, options)[0]
        signals = run(FISHER_PRECONDITION, inputs, (output_dim, normalize))
        pool_signals_(signals, (mean, log_var, target), mask, output_dim, normalize, process_group)
    return HandOn.apply(loss, mean, log_var, *signals)


GAUSSIAN_NLL = define(
    reference.gaussian_nll,
    inputs=FISHER8_LOSS.inputs,
    outputs=FISHER8_LOSS.outputs,
    options=("output_dim", "beta", "full", "reduction"),
)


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
    return run(GAUSSIAN_NLL, (mean, log_var, target, mask), options)[0]
