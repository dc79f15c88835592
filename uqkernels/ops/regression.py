"""Uncertainty in regression: a normal-inverse-gamma distribution, or an ensemble of Gaussians."""

import math
from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor

from ..reference import regression as reference
from ..runtime.checks import check_axis, check_tensor, scalar
from ..runtime.declaration import OUTPUT_DIM, REDUCTION, Axes, Kind, Op, Operand
from ..runtime.dispatch import run
from ..runtime.registration import register
from ..runtime.storage import check_storage
from .common import ACTIVATION, POINT_MASK, Reduction, RegressionActivation, per_point
from .results import GaussianDecomposition

_ACTIVATION = replace(ACTIVATION, choices=get_args(RegressionActivation))

EVIDENTIAL_REGRESSION_LOSS = register(
    Op(
        reference.evidential_regression_loss,
        inputs=(
            *per_point("gamma", "nu", "alpha", "beta"),
            Operand(
                "target", Axes.ALL, Kind.CONSTANT, how_to_learn="pass gamma - target, and zeros as target"
            ),
            POINT_MASK,
            Operand("reg_weight", Axes.SCALAR, Kind.CONSTANT),
        ),
        outputs=per_point("loss"),
        options=(OUTPUT_DIM, _ACTIVATION, REDUCTION),
    )
)


def evidential_regression_loss(
    gamma: Tensor,
    nu: Tensor,
    alpha: Tensor,
    beta: Tensor,
    target: Tensor,
    *,
    reg_weight: Tensor | float = 0.01,
    activation: RegressionActivation = "softplus",
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The loss of deep evidential regression: the NLL of a normal-inverse-gamma, and a penalty on evidence.

    With r = target − γ and Ω = 2β (1 + ν), in a form that does not cancel at large α:

        nll = ln(π Ω / ν) / 2 + (α + 1/2) ln(1 + ν r² / Ω) + ln Γ(α) − ln Γ(α + 1/2)
        loss = nll + reg_weight · |r| (2ν + α)

    A `DTensor` may be sharded along any axis.

    Args:
        gamma: `[...]`, the predicted means.
        nu: `[...]`, the evidence for the mean, before the activation.
        alpha: `[...]`, the shape of the variance's inverse gamma, likewise.
        beta: `[...]`, its scale, likewise.
        target: `[...]`; it gets no gradient.
        reg_weight: a number of at least 0, or a 0-d tensor, which gets no gradient.
        activation: "softplus" takes a network's raw outputs, and adds 1 to α. "identity" takes ν > 0, α ≥ 1
            and β > 0 as they are; any other point is NaN.
        mask: `[...]`, bool; true where a point is valid.
        reduction: "mean" over the valid points, "sum" or "none".

    Returns:
        A 0-d tensor, or `[...]` with `reduction="none"`.

    Example:
        >>> import torch, uqkernels
        >>> gamma, nu, alpha, beta, target = torch.tensor([0.0, 1.0, 1e6, 1e6, 1.0])
        >>> uqkernels.evidential_regression_loss(
        ...     gamma, nu, alpha, beta, target, reg_weight=0, activation="identity"
        ... )
        tensor(1.5155)
    """
    inputs = (gamma, nu, alpha, beta, target, mask, scalar("reg_weight", reg_weight, least=0))
    return run(EVIDENTIAL_REGRESSION_LOSS, inputs, (None, activation, reduction))[0]


EVIDENTIAL_REGRESSION_UNCERTAINTY = register(
    Op(
        reference.evidential_regression_uncertainty,
        inputs=per_point("nu", "alpha", "beta"),
        outputs=per_point("total", "aleatoric", "epistemic"),
        options=(OUTPUT_DIM, _ACTIVATION),
    )
)


def evidential_regression_uncertainty(
    gamma: Tensor, nu: Tensor, alpha: Tensor, beta: Tensor, *, activation: RegressionActivation = "softplus"
) -> GaussianDecomposition:
    """The prediction and variances of a normal-inverse-gamma. Pass the activation it was trained with.

        mean = γ        aleatoric = β / (α − 1)        epistemic = β / (ν (α − 1))

    A variance stops at 1e38, where its gradient is 0.

    A `DTensor` may be sharded along any axis.

    Args:
        gamma: `[...]`, the predicted means.
        nu: `[...]`, the evidence for the mean, before the activation.
        alpha: `[...]`, the shape of the variance's inverse gamma, likewise.
        beta: `[...]`, its scale, likewise.
        activation: "softplus" takes a network's raw outputs, and adds 1 to α. "identity" takes ν > 0, α ≥ 1
            and β > 0 as they are; any other point's variances are NaN.

    Returns:
        A `GaussianDecomposition`. Each field is `[...]`, and `mean` is `gamma` itself if that is float32.

    Example:
        >>> import torch, uqkernels
        >>> parameters = torch.tensor([5.0, 4.0, 3.0, 2.0])
        >>> result = uqkernels.evidential_regression_uncertainty(*parameters, activation="identity")
        >>> result.mean, result.aleatoric, result.epistemic
        (tensor(5.), tensor(1.), tensor(0.2500))
    """
    _check_floating("gamma", gamma)
    _check_like("nu", nu, "gamma", gamma)
    variances = run(EVIDENTIAL_REGRESSION_UNCERTAINTY, (nu, alpha, beta), (None, activation))
    dtype = torch.promote_types(gamma.dtype, variances[0].dtype)
    return GaussianDecomposition(*[x.to(dtype) for x in (gamma, *variances)])


def gaussian_decomposition(
    mean: Tensor, log_var: Tensor, weights: Tensor | None = None, *, member_dim: int
) -> GaussianDecomposition:
    """Splits the variance of an ensemble of Gaussians into an aleatoric and an epistemic part.

    With w the weights over their sum, and m = Σ_k w_k mean_k:

        aleatoric = Σ_k w_k exp(log_var_k)        epistemic = Σ_k w_k (mean_k − m)²

    It is plain PyTorch, so beside a `DTensor` any `weights` must be one too.

    Args:
        mean: `[..., K]`, every member's predicted means.
        log_var: `[..., K]`, the logarithms of their predicted variances.
        weights: `[..., K]` or `[K]`, non-negative. None is uniform.
        member_dim: the axis of the members, shown last in these shapes.

    Returns:
        A `GaussianDecomposition`. Each field is `[...]`.

    Example:
        >>> import torch, uqkernels
        >>> result = uqkernels.gaussian_decomposition(torch.tensor([1.0, 5.0]), torch.zeros(2), member_dim=0)
        >>> result.mean, result.aleatoric, result.epistemic
        (tensor(3.), tensor(1.), tensor(4.))
    """
    _check_floating("mean", mean)
    _check_like("log_var", log_var, "mean", mean)
    check_axis("member_dim", member_dim, "mean", mean)
    if mean.shape[member_dim] == 0:
        raise ValueError(f"mean must have at least one member along member_dim={member_dim}")
    dtype = torch.promote_types(torch.promote_types(mean.dtype, log_var.dtype), torch.float32)
    shares = _shares(weights, mean, member_dim, dtype)

    def average(x: Tensor, factor: Tensor | float = 1.0) -> Tensor:
        """The share comes first, in case the product alone would overflow."""
        return (shares * x * factor).sum(member_dim, keepdim=True)

    # Means near 1e6 have a rounded average that may be further off than they are apart. Their distances
    # from it are exact, though, and their own average corrects it.
    rough = average(mean.to(dtype)).detach()
    distance = mean.to(dtype) - rough
    correction = average(distance)
    std, distance = (log_var.to(dtype) / 2).exp(), distance - correction
    aleatoric, epistemic = average(std, std), average(distance, distance)
    fields = rough + correction, aleatoric + epistemic, aleatoric, epistemic
    return GaussianDecomposition(*[x.squeeze(member_dim) for x in fields])


def _shares(weights: Tensor | None, mean: Tensor, member_dim: int, dtype: torch.dtype) -> Tensor | float:
    """The weights over their sum, shaped to broadcast against `mean`; NaN where one is negative."""
    if weights is None:
        return 1 / mean.shape[member_dim]
    _check_floating("weights", weights)
    members = mean.shape[member_dim]
    if weights.shape != mean.shape and weights.shape != (members,):
        raise ValueError(
            f"weights must have shape {list(mean.shape)} or [{members}] to go with mean of shape "
            f"{list(mean.shape)}, got {list(weights.shape)}"
        )
    _check_device("weights", weights, "mean", mean)
    if weights.dim() < mean.dim():
        weights = weights.reshape([-1 if a == member_dim % mean.dim() else 1 for a in range(mean.dim())])
    weights = torch.where(weights >= 0, weights.to(dtype), math.nan)
    return weights / weights.sum(member_dim, keepdim=True)


def _check_floating(name: str, value: Tensor) -> None:
    check_tensor(name, value)
    check_storage(name, value)
    if not value.is_floating_point():
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {value.dtype}")


def _check_device(name: str, value: Tensor, first_name: str, first: Tensor) -> None:
    if value.device != first.device:
        raise ValueError(f"{name} is on {value.device}, but {first_name} is on {first.device}")


def _check_like(name: str, value: Tensor, first_name: str, first: Tensor) -> None:
    _check_floating(name, value)
    if value.shape != first.shape:
        raise ValueError(
            f"{name} must have the shape of {first_name}, {list(first.shape)}, got {list(value.shape)}"
        )
    _check_device(name, value, first_name, first)
