"""Evidential regression: the loss of a normal-inverse-gamma distribution, and its variances."""

import math

import torch
from torch import Tensor

from .rows import blank, nan_unless
from .special import stirling_remainder

LARGEST_VARIANCE = 1e38  # each stops here, so that their sum is a float32 too


def _softplus(x: Tensor) -> Tensor:
    return torch.nn.functional.softplus(x, threshold=40)


def _log_parameter(x: Tensor, activation: str, origin: float = 0.0) -> Tensor:
    """ln of ν, α − 1 or β. `origin` is where "identity" has its zero."""
    x = nan_unless(x.abs() < math.inf, x)
    if activation == "identity":
        return (x - origin).log()
    is_low = x < -40  # where a softplus is e^x, which would underflow
    return torch.where(is_low, x, _softplus(torch.where(is_low, 0.0, x)).log())


def _log_positive(x: Tensor, activation: str) -> Tensor:
    return _log_parameter(nan_unless(x > 0, x) if activation == "identity" else x, activation)


def evidential_regression_loss(
    gamma: Tensor,
    nu: Tensor,
    alpha: Tensor,
    beta: Tensor,
    target: Tensor,
    mask: Tensor | None,
    reg_weight: Tensor,
    *,
    activation: str,
) -> tuple[Tensor, Tensor]:
    counts = torch.ones_like(gamma, dtype=torch.bool) if mask is None else mask
    log_nu, log_beta = (_log_positive(blank(counts, x), activation) for x in (nu, beta))
    alpha, residual = blank(counts, alpha), blank(counts, target - gamma)
    alpha = alpha if activation == "identity" else 1 + _log_parameter(alpha, activation).exp()
    nu = log_nu.exp()
    log_s = math.log(2) + log_beta + _softplus(-log_nu)  # s = Ω / ν = 2β (1 + 1 / ν)
    # ln Γ(α) − ln Γ(α + 1/2) + ln(α) / 2
    gamma_gap = stirling_remainder(alpha) - stirling_remainder(alpha + 0.5)
    gamma_gap = gamma_gap + (0.5 - (alpha + 0.5) * (0.5 / alpha).log1p())
    nll = (math.log(math.pi) + log_s - alpha.log()) / 2 + gamma_gap
    nll = nll + (alpha + 0.5) * (residual * (-log_s / 2).exp()).square().log1p()
    loss = nll + reg_weight * residual.abs() * (2 * nu + alpha)
    valid = (alpha >= 1) & (alpha < math.inf) & (residual.abs() < math.inf) & (reg_weight >= 0)
    return torch.where(counts, nan_unless(valid, loss), 0.0), counts.to(loss.dtype)


def _capped(log_variance: Tensor) -> Tensor:
    is_large = log_variance > math.log(LARGEST_VARIANCE)
    return torch.where(is_large, LARGEST_VARIANCE, torch.where(is_large, 0.0, log_variance).exp())


def evidential_regression_uncertainty(
    nu: Tensor, alpha: Tensor, beta: Tensor, *, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    log_nu, log_beta = _log_positive(nu, activation), _log_positive(beta, activation)
    # An α of exactly 1 makes both variances as large as they go, and so gets no gradient.
    is_one = alpha == (1.0 if activation == "identity" else math.nan)
    log_excess = torch.where(
        is_one, -math.inf, _log_parameter(torch.where(is_one, 2.0, alpha), activation, 1.0)
    )
    valid = ~(log_nu + log_beta + log_excess).isnan()
    aleatoric, epistemic = _capped(log_beta - log_excess), _capped(log_beta - log_excess - log_nu)
    aleatoric, epistemic = nan_unless(valid, aleatoric), nan_unless(valid, epistemic)
    return aleatoric + epistemic, aleatoric, epistemic
