"""How far Gaussian predictions move: across one optimiser step, and across neighbouring inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...runtime.result import Result, register_result

# Pairs (times outputs) held at once by `local_kl_variance`: 32 MB a float64 temporary.
_PAIRS_AT_ONCE = 1 << 22


@register_result
@dataclass(frozen=True, eq=False)
class StepReadout(Result):
    """The size in nats of one step with the learning rate η, from `Fisher8.measured_step`.

    Attributes:
        radius: `[K]`, (exp(−min s) / 2 + 1/4) η² for the log-variances s: what the batch's KL could reach if
            its outputs were free parameters.
        kl: `[K]`, Σ KL(before ‖ after) over the batch, as measured. Shared weights take it past the radius.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from uqkernels.methods import Fisher8
        >>> model, x = Fisher8(nn.Identity(), 4, standardize=False), torch.randn(32, 4)
        >>> model(x, torch.randn(32)).loss.backward()
        >>> readout = model.measured_step(model.default_optimizer(), x)
        >>> readout.kl.shape, readout.radius.shape
        (torch.Size([1]), torch.Size([1]))
    """

    radius: Tensor
    kl: Tensor


def read_step(before: tuple[Tensor, Tensor], after: tuple[Tensor, Tensor], lr: float) -> StepReadout:
    """From the [N, outputs] (mean, log-variance) before and after a step with the learning rate `lr`."""
    radius = ((-before[1].amin(0)).exp() / 2 + 1 / 4) * lr**2
    return StepReadout(radius, _gaussian_kl(*before, *after).sum(0))


@torch.no_grad()
def local_kl_variance(inputs: Tensor, mean: Tensor, std: Tensor, radius: float) -> Tensor:
    """For each row x, the variance of KL(p_x ‖ p_x′) over the other rows x′ within `radius`.

    Time grows with N², memory does not.

    Args:
        inputs: `[N, ...]`.
        mean: `[N]` or `[N, K]`, the means of the Gaussians p. The KLs of K outputs add.
        std: of the same shape, their standard deviations.
        radius: a Euclidean distance between inputs.

    Returns:
        `[N]` in float64; NaN where a row has fewer than two neighbours.

    Example:
        >>> import torch
        >>> from uqkernels.methods import local_kl_variance
        >>> x = torch.tensor([0.0, 1.0, 2.0])
        >>> local_kl_variance(x, mean=x**2, std=torch.ones(3), radius=1.0)
        tensor([nan, 4., nan], dtype=torch.float64)
    """
    if not radius > 0:
        raise ValueError(f"radius must be positive, got {radius}")
    if mean.shape != std.shape or mean.dim() == 0 or mean.shape[:1] != inputs.shape[:1] or not len(mean):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (inputs, mean, std))
        raise ValueError(f"inputs, mean and std need the same rows, and mean and std one shape; got {shapes}")
    if not (inputs.isfinite().all() and mean.isfinite().all() and (std.isfinite() & (std > 0)).all()):
        raise ValueError("inputs and mean must be finite, and std finite and positive")
    points, mean, std = (tensor.reshape(len(tensor), -1).double() for tensor in (inputs, mean, std))
    log_var, index = 2 * std.log(), torch.arange(len(points), device=points.device)
    variances = []
    for rows in index.split(max(_PAIRS_AT_ONCE // mean.numel(), 1)):
        distance = torch.cdist(points[rows], points, compute_mode="donot_use_mm_for_euclid_dist")
        near = (distance <= radius) & (rows.unsqueeze(1) != index)
        kl = _gaussian_kl(mean[rows, None], log_var[rows, None], mean, log_var).sum(-1)
        kl = torch.where(near, kl, torch.nan)
        variance = (kl - kl.nanmean(1, keepdim=True)).square().nanmean(1)
        variances.append(torch.where(near.sum(1) >= 2, variance, torch.nan))
    return torch.cat(variances)


def _gaussian_kl(mean: Tensor, log_var: Tensor, other_mean: Tensor, other_log_var: Tensor) -> Tensor:
    # expm1 keeps the KL of a tiny step, which torch.distributions' ratio − 1 − ln ratio rounds away.
    log_ratio = log_var - other_log_var
    return (log_ratio.expm1() - log_ratio + (mean - other_mean).square() * (-other_log_var).exp()) / 2
