"""Uncertainty in regression: an ensemble of Gaussians."""

import math

import torch
from torch import Tensor

from ..runtime.checks import check_axis, check_tensor
from ..runtime.storage import check_storage
from .results import GaussianDecomposition


def gaussian_decomposition(
    mean: Tensor, log_var: Tensor, weights: Tensor | None = None, *, member_dim: int
) -> GaussianDecomposition:
    """Splits the variance of an ensemble of Gaussians into an aleatoric and an epistemic part.

    With w the weights over their sum, and m = Σ_k w_k mean_k:

        aleatoric = Σ_k w_k exp(log_var_k)        epistemic = Σ_k w_k (mean_k − m)²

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

    def average(x: Tensor) -> Tensor:
        return x.mean(member_dim, keepdim=True) if shares is None else (shares * x).sum(member_dim, True)

    # Means near 1e6 have a rounded average that may be further off than they are apart. Their distances
    # from it are exact, though, and their own average corrects it.
    rough = average(mean.to(dtype)).detach()
    distance = mean.to(dtype) - rough
    correction = average(distance)
    aleatoric, epistemic = average(log_var.to(dtype).exp()), average((distance - correction).square())
    fields = rough + correction, aleatoric + epistemic, aleatoric, epistemic
    return GaussianDecomposition(*[x.squeeze(member_dim) for x in fields])


def _shares(weights: Tensor | None, mean: Tensor, member_dim: int, dtype: torch.dtype) -> Tensor | None:
    """The weights over their sum, shaped to broadcast against `mean`; NaN where one is negative."""
    if weights is None:
        return None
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
