"""Gaussian likelihoods and their Fisher-preconditioned gradients.

The last axis runs over the points that share a norm.
"""

import math

import torch
from torch import Tensor

from .rows import blank


def _residuals(
    mean: Tensor, log_var: Tensor, target: Tensor, mask: Tensor | None, beta: float = 0.0
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Which points count, and their log variance, residual and squared standardised residual.

    The last has the β-NLL's weight, as part of one power, since either factor alone may overflow.
    """
    counts = torch.ones_like(mean, dtype=torch.bool) if mask is None else mask
    log_var, residual = blank(counts, log_var), blank(counts, mean - target)
    exponent = -log_var if beta == 0 else beta * log_var.detach() - log_var
    return counts, log_var, residual, (residual * (exponent / 2).exp()).square()


def _unit(x: Tensor, dim: int) -> Tensor:
    if x.shape[dim] == 0:
        return x
    largest = x.abs().amax(dim, keepdim=True)
    x = x / torch.where(largest == 0, 1.0, largest)
    return x / torch.linalg.vector_norm(x, dim=dim, keepdim=True).clamp(min=1)


def fisher_precondition(
    mean: Tensor, log_var: Tensor, target: Tensor, mask: Tensor | None, *, normalize: str
) -> tuple[Tensor, Tensor]:
    counts, _, residual, squared = _residuals(mean, log_var, target, mask)
    natural = torch.where(counts, torch.stack([residual, 1 - squared]), 0.0)
    if normalize != "none":
        natural = torch.where(counts, _unit(natural, -1 if normalize == "batch" else 0), 0.0)
    return natural[0], natural[1]


def gaussian_nll(
    mean: Tensor, log_var: Tensor, target: Tensor, mask: Tensor | None, *, beta: float, full: bool
) -> tuple[Tensor, Tensor]:
    counts, log_var, _, squared = _residuals(mean, log_var, target, mask, beta)
    weight = 1.0 if beta == 0 else (beta * log_var.detach()).exp()
    nll = (squared + (log_var + (math.log(2 * math.pi) if full else 0.0)) * weight) / 2
    return torch.where(counts, nll, 0.0), counts.to(nll.dtype)


def fisher8_loss(
    mean: Tensor, log_var: Tensor, target: Tensor, mask: Tensor | None, *, normalize: str, full: bool
) -> tuple[Tensor, Tensor]:
    nll, counts = gaussian_nll(mean.detach(), log_var.detach(), target, mask, beta=0.0, full=full)
    natural = fisher_precondition(mean.detach(), log_var.detach(), target, mask, normalize=normalize)
    # Each term is zero in value and has u or v as its gradient; the count undoes the mean's division.
    for x, gradient in zip((mean, log_var), natural, strict=True):
        nll = nll + torch.where(counts > 0, x - x.detach(), 0.0) * gradient * counts.sum()
    return nll, counts
