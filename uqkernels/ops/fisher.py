"""Gaussian likelihoods and their natural gradients."""

from dataclasses import replace
from typing import get_args

import torch
import torch.distributed as dist
from torch import Tensor

from ..reference import fisher as reference
from ..runtime.checks import number
from ..runtime.coercion import coerced
from ..runtime.declaration import OUTPUT_DIM, REDUCTION, Axes, Kind, Op, Operand, Option, Stats
from ..runtime.dispatch import check_and_warn, run
from ..runtime.registration import register
from ..scaling.fisher import GradientOverride, rescale_across_ranks_
from .common import BETA, POINT_MASK, Normalize, Reduction

_TARGET = Operand("target", Axes.ALL, Kind.CONSTANT, how_to_learn="pass mean - target, and zeros as target")
_NORMALIZE = Option("normalize", "str", get_args(Normalize))
_FULL = Option("full", "bool")


def _constants(*names: str) -> tuple[Operand, ...]:
    return tuple(Operand(name, Axes.ALL, Kind.CONSTANT) for name in names)


FISHER_PRECONDITION = register(
    Op(
        reference.fisher_precondition,
        inputs=(*_constants("mean", "log_var", "target"), POINT_MASK),
        outputs=_constants("natural_grad_mean", "natural_grad_log_var"),
        options=(OUTPUT_DIM, _NORMALIZE),
    )
)


def fisher_precondition(
    mean: Tensor,
    log_var: Tensor,
    target: Tensor,
    *,
    normalize: Normalize = "batch",
    output_dim: int | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The natural gradients of the Gaussian NLL with respect to `mean` and `log_var`, normalised.

        u = mean − target        v = 1 − (mean − target)² / exp(log_var)

    A `DTensor` is redistributed so that every rank has all of it, since a norm may span all its points.

    Args:
        mean: `[...]`, the predicted means.
        log_var: `[...]`, the logarithms of the predicted variances.
        target: `[...]`.
        normalize: "batch" scales u and v each to unit norm over all points, "point" scales each point's
            pair to unit norm, and "none" leaves them.
        output_dim: with "batch", one norm for each index of this axis.
        mask: `[...]`, bool; true where a point is valid. The others give 0.

    Returns:
        u and v, each `[...]`, without gradient.

    Example:
        >>> import torch, uqkernels
        >>> mean, log_var, target = torch.tensor([3.0, -4.0]), torch.zeros(2), torch.zeros(2)
        >>> uqkernels.fisher_precondition(mean, log_var, target)
        (tensor([ 0.6000, -0.8000]), tensor([-0.4706, -0.8824]))
    """
    u, v = run(FISHER_PRECONDITION, (mean, log_var, target, mask), (output_dim, normalize))
    return u, v


FISHER8_LOSS = register(
    Op(
        reference.fisher8_loss,
        inputs=(Operand("mean", Axes.ALL), Operand("log_var", Axes.ALL), _TARGET, POINT_MASK),
        outputs=(Operand("loss", Axes.ALL),),
        options=(OUTPUT_DIM, _NORMALIZE, _FULL, replace(REDUCTION, choices=("mean",))),
        row_stats=(Stats("NormStats", "residual_scale z_scale inv_u inv_v"),),
    )
)


def fisher8_loss(
    mean: Tensor,
    log_var: Tensor,
    target: Tensor,
    *,
    normalize: Normalize = "batch",
    output_dim: int | None = None,
    mask: Tensor | None = None,
    full: bool = False,
    process_group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """The mean Gaussian NLL, whose backward pass gives the natural gradients of `fisher_precondition`.

        loss = mean of (log_var + (target − mean)² / exp(log_var)) / 2

    They are multiplied by the upstream gradient and not divided by the number of points. They keep
    their norm at the optimum, so decay the learning rate.

    A `DTensor` is redistributed so that every rank has all of it, since a norm may span all its points.

    Args:
        mean: `[...]`, the predicted means.
        log_var: `[...]`, the logarithms of the predicted variances.
        target: `[...]`; it gets no gradient.
        normalize: "batch" scales each natural gradient to unit norm over all points, "point" scales each
            point's pair to unit norm, and "none" leaves them.
        output_dim: with "batch", one norm for each index of this axis.
        mask: `[...]`, bool; true where a point is valid.
        full: adds the constant ln(2π) / 2.
        process_group: the norms then span its ranks, and the gradients are multiplied by its size, so that
            DDP's average equals one process on the whole batch. Unless gradients are off, every rank must
            make the call, even with no points. The value stays this rank's own.

    Returns:
        A 0-d tensor.

    Example:
        >>> import torch, uqkernels
        >>> mean = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> uqkernels.fisher8_loss(mean, torch.zeros(2), torch.zeros(2)).backward()
        >>> mean.grad
        tensor([ 0.6000, -0.8000])
    """
    inputs, options = (mean, log_var, target, mask), (output_dim, normalize, full, "mean")
    if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(f"process_group must be a ProcessGroup that holds this rank, got {process_group!r}")
    if process_group is None or not torch.is_grad_enabled():
        return run(FISHER8_LOSS, inputs, options)[0]
    inputs, options = coerced(FISHER8_LOSS, inputs, options)
    check_and_warn(FISHER8_LOSS, inputs, options)
    with torch.no_grad():
        loss = run(FISHER8_LOSS, inputs, options)[0]
        gradients = run(FISHER_PRECONDITION, inputs, (output_dim, normalize))
        rescale_across_ranks_(gradients, inputs[:3], inputs[3], output_dim, normalize, process_group)
    return GradientOverride.apply(loss, mean, log_var, *gradients)


GAUSSIAN_NLL = register(
    Op(
        reference.gaussian_nll,
        inputs=FISHER8_LOSS.inputs,
        outputs=FISHER8_LOSS.outputs,
        options=(OUTPUT_DIM, BETA, _FULL, REDUCTION),
    )
)


def gaussian_nll(
    mean: Tensor,
    log_var: Tensor,
    target: Tensor,
    *,
    beta: float = 0.0,
    mask: Tensor | None = None,
    full: bool = False,
    reduction: Reduction = "mean",
) -> Tensor:
    """The negative log-likelihood of a Gaussian, or its β-NLL.

        loss = (log_var + (target − mean)² / exp(log_var)) / 2 · exp(beta · log_var.detach())

    A `DTensor` may be sharded along any axis.

    Args:
        mean: `[...]`, the predicted means.
        log_var: `[...]`, the logarithms of the predicted variances.
        target: `[...]`; it gets no gradient.
        beta: the power of the detached variance that weighs each point; 0 is the plain NLL.
        mask: `[...]`, bool; true where a point is valid.
        full: adds the constant ln(2π) / 2 before weighing.
        reduction: "mean" over the valid points, "sum" or "none".

    Returns:
        A 0-d tensor, or `[...]` with `reduction="none"`.

    Example:
        >>> import torch, uqkernels
        >>> mean, log_var, target = torch.tensor([3.0, -4.0]), torch.zeros(2), torch.zeros(2)
        >>> uqkernels.gaussian_nll(mean, log_var, target, reduction="none")
        tensor([4.5000, 8.0000])
    """
    options = (None, number("beta", beta), full, reduction)
    return run(GAUSSIAN_NLL, (mean, log_var, target, mask), options)[0]
