"""Special functions with their leading terms cancelled on paper. docs/accuracy.md derives them."""

import math

import torch
from torch import Tensor

# Below this the library calls lose under three digits; above it five series terms are exact in float64.
_SERIES_FROM = 32.0
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66)


def _series(x: Tensor, coefficients: list[float]) -> Tensor:
    """Σ coefficients[n] / x^(2n + 1), for large x."""
    t = x.reciprocal()
    total = torch.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * t * t + coefficient
    return total * t


def _split(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each branch gets an argument that is safe for it, or the unused one would spoil the gradient."""
    is_large = x >= _SERIES_FROM
    return is_large, torch.where(is_large, 1.0, x), torch.where(is_large, x, _SERIES_FROM)


def g(x: Tensor) -> Tensor:
    """x (ψ(x + 1) − ln x), which rises from 0 to 1/2."""
    is_large, small, large = _split(x)
    return torch.where(is_large, g_series(large), small * (torch.digamma(small + 1) - small.log()))


def g_series(large: Tensor) -> Tensor:
    return 0.5 - _series(large, [b / (2 * n + 2) for n, b in enumerate(_BERNOULLI)])


def digamma_remainder(x: Tensor) -> Tensor:
    """ψ(x) − ln x."""
    return (g(x) - 1) / x


def stirling_remainder(x: Tensor) -> Tensor:
    """ln Γ(x) − x ln x + x."""
    is_large, small, large = _split(x)
    return torch.where(is_large, stirling_series(large), torch.lgamma(small) - small * small.log() + small)


def stirling_series(large: Tensor) -> Tensor:
    series = _series(large, [b / ((2 * n + 2) * (2 * n + 1)) for n, b in enumerate(_BERNOULLI)])
    return series + (math.log(2 * math.pi) - large.log()) / 2


def safe_log(x: Tensor) -> Tensor:
    """ln x, with value and gradient 0 at x = 0; for products in which x is also a factor."""
    return torch.where(x == 0, 1.0, x).log()


def shannon_entropy(p: Tensor) -> Tensor:
    """The logarithm of a probability near 1 comes from the sum of the others."""
    is_top = p > 0.75
    rest = torch.where(is_top, 0.0, p).sum(-1, keepdim=True)
    log_p = torch.where(is_top, torch.log1p(-torch.where(is_top, rest, 0.0)), safe_log(p))
    return never_negative(-(p * log_p).sum(-1))


def categorical_kl(p: Tensor, q: Tensor) -> Tensor:
    """KL(p ‖ q) as Σ q φ(p / q), in which no term is negative. Classes with q = 0 are left out."""
    ratio = p / torch.where(q == 0, 1.0, q)
    return (q * (ratio * safe_log(ratio) - (ratio - 1))).sum(-1)


def never_negative(x: Tensor) -> Tensor:
    """Lifts a rounding error below zero without touching any derivative."""
    return x - x.detach().clamp(max=0)


def at_most(x: Tensor, limit: float) -> Tensor:
    """The same for one above `limit`."""
    return x - (x.detach() - limit).clamp(min=0)
