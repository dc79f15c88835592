"""ETN's distribution over the transform A, given a hidden state."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Gamma, Normal, kl_divergence

from ...runtime.onnx import exportable
from ...runtime.torch_private import standard_gamma_grad

# Keeps softplus from rounding a Gamma's parameters or a std to zero.
_FLOOR = 1e-4


def inverse_softplus(value: float) -> float:
    return value + math.log(-math.expm1(-value))


@dataclass(frozen=True)
class Transforms:
    """M transforms for each of N rows."""

    diagonal: Tensor  # [N, M, 1] for a scalar A, else [N, M, C]
    off_diagonal_variance: Tensor | None  # [N, C, C]
    noise: Tensor | None  # [N, M, C], standard normal

    def apply(self, logits: Tensor, rows: slice | Tensor) -> Tensor:
        """A_m z as [rows, M, C], for the `logits` of those rows."""
        members = self.diagonal[rows] * logits.unsqueeze(1)
        if self.off_diagonal_variance is None or self.noise is None:
            return members
        # Σ_j A_ij z_j over independent Gaussians is itself a Gaussian, so no [N, M, C, C] tensor is drawn.
        variance = (self.off_diagonal_variance[rows] * logits.square().unsqueeze(1)).sum(2)
        return members + variance.clamp_min(1e-30).sqrt().unsqueeze(1) * self.noise[rows]


class Posterior(nn.Module):
    """An MLP from the hidden state to Gammas for A's diagonal and, for a matrix, Gaussians for the rest.

    It starts at the prior. The prior's off-diagonal entries add as much variance to a row as its diagonal.
    """

    unit: Tensor
    levels: Tensor
    normal_nodes: Tensor

    def __init__(
        self,
        hidden_dim: int,
        gammas: int,
        matrix: bool,
        *,
        width: int,
        samples: int,
        mode: float,
        variance: float,
    ) -> None:
        super().__init__()
        self.gammas, self.matrix, self.samples = gammas, matrix, samples
        self.prior_rate = (mode + math.sqrt(mode**2 + 4 * variance)) / (2 * variance)
        self.prior_shape = 1 + mode * self.prior_rate
        self.prior_std = math.sqrt(variance / max(gammas - 1, 1))

        start = [(self.prior_shape, gammas), (self.prior_rate, gammas), (self.prior_std, matrix * gammas**2)]
        self.sizes = [size for _, size in start]
        output = nn.Linear(width, sum(self.sizes))
        nn.init.zeros_(output.weight)
        output.bias = nn.Parameter(torch.cat([torch.full((n,), inverse_softplus(x)) for x, n in start]))
        self.mlp = nn.Sequential(nn.Linear(hidden_dim, width), nn.ReLU(), output)

        # A is measured in this unit. It rescales prior and posterior alike, and so leaves their KL alone.
        self.register_buffer("unit", torch.ones(()))
        # A Latin hypercube: every entry of A takes each of M evenly spaced quantiles once.
        generator = torch.Generator().manual_seed(0)
        ranks = torch.rand(2, samples, gammas, generator=generator, device="cpu").argsort(1)
        levels = (ranks.to(self.unit.device) + 0.5) / samples
        self.register_buffer("levels", levels[0].clone())
        self.register_buffer("normal_nodes", torch.special.ndtri(levels[1]) if matrix else None)

    def sample(self, hidden: Tensor) -> tuple[Transforms, Tensor]:
        """Reparameterised draws, and each row's KL from the prior."""
        shape, rate, std = self._parameters_of(hidden)
        gamma = Gamma(shape, rate, validate_args=False)
        prior = Gamma(shape.new_full((), self.prior_shape), self.prior_rate, validate_args=False)
        kl = kl_divergence(gamma, prior).sum(1)
        diagonal = _draw(gamma, self.samples).transpose(0, 1)
        if std is None:
            return self._transforms(diagonal, None, None), kl
        normal_prior = Normal(std.new_zeros(()), self.prior_std, validate_args=False)
        normal_kl = kl_divergence(Normal(0.0, std, validate_args=False), normal_prior)
        kl = kl + _off_diagonal(normal_kl).sum((1, 2))
        return self._transforms(diagonal, std, torch.randn_like(diagonal)), kl

    def nodes(self, hidden: Tensor) -> Transforms:
        """Fixed quantiles in place of draws: a row's result depends on nothing but that row."""
        shape, rate, std = self._parameters_of(hidden)
        with exportable():
            diagonal = gamma_quantile(shape.unsqueeze(1), self.levels.to(shape.dtype)) / rate.unsqueeze(1)
        return self._transforms(diagonal, std, None if std is None else self.normal_nodes.expand_as(diagonal))

    def _parameters_of(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        # In half precision the KL between two nearly equal Gammas would be all rounding error.
        with torch.autocast(hidden.device.type, enabled=False):
            outputs = self.mlp(hidden.to(self.unit.dtype))
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        shape, rate, std = F.softplus(outputs).clamp_min(_FLOOR).split(self.sizes, dim=1)
        return shape, rate, std.unflatten(1, (self.gammas, self.gammas)) if self.matrix else None

    def _transforms(self, diagonal: Tensor, std: Tensor | None, noise: Tensor | None) -> Transforms:
        variance = None if std is None else _off_diagonal((self.unit * std).square())
        return Transforms(self.unit * diagonal, variance, noise)


def _draw(gamma: Gamma, samples: int) -> Tensor:
    """`gamma.rsample`, whose own backward pass torch.compile cannot trace."""
    if not torch.compiler.is_compiling() or torch.compiler.is_exporting():
        return gamma.rsample((samples,))
    shape = gamma.concentration
    fixed = shape.detach().expand(samples, -1, -1)
    draws = Gamma(fixed, 1.0, validate_args=False).sample()
    return (draws + (shape - shape.detach()) * _gamma_grad(fixed, draws)) / gamma.rate


@torch.library.custom_op("uqkernels::gamma_slope", mutates_args=())
def _gamma_grad(shape: Tensor, draws: Tensor) -> Tensor:
    """The derivative of draws from Gamma(shape, 1) with respect to the shape."""
    return standard_gamma_grad(shape, draws).contiguous()


_gamma_grad.register_fake(lambda shape, draws: draws.new_empty(draws.shape))


def _off_diagonal(matrices: Tensor) -> Tensor:
    return matrices.masked_fill(torch.eye(matrices.shape[-1], dtype=torch.bool, device=matrices.device), 0)


def gamma_quantile(shape: Tensor, level: Tensor) -> Tensor:
    """The inverse distribution function of Gamma(shape, 1), which torch lacks; without gradient.

    The start is the larger of Wilson and Hilferty's cube (good for large shapes) and the leading term of the
    series at zero (good for small ones). Newton steps on ln x refine it.
    """
    cube_root = 1 - 1 / (9 * shape) + torch.special.ndtri(level) / (3 * shape.sqrt())
    log_gamma = torch.lgamma(shape)
    near_zero = (level.log() + log_gamma + shape.log()) / shape
    log_x = torch.maximum((shape * cube_root.clamp_min(0) ** 3).log(), near_zero)
    for _ in range(2):
        x = log_x.exp()
        derivative = torch.exp(shape * log_x - x - log_gamma)
        # Where x underflows the series is already exact; for huge shapes the cube is.
        step = torch.where(
            (log_x > -80) & (shape < 1e3), (torch.special.gammainc(shape, x) - level) / derivative, 0
        )
        log_x = log_x - step
    return log_x.exp()
