"""Gaussian likelihoods and their Fisher-preconditioned gradients."""

from torch import Tensor

from ..backends import kernels
from .checks import number
from .dispatch import run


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
) -> Tensor:
    """The mean Gaussian NLL, whose backward pass hands on the signals of `fisher_precondition`.

    They are multiplied by the upstream gradient and not divided by the number of points. They keep
    their norm at the optimum, so decay the learning rate. `full` adds the constant ln(2π) / 2.
    """
    return run(kernels.FISHER8_LOSS, (mean, log_var, target, mask), (output_dim, normalize, full, "mean"))[0]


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
