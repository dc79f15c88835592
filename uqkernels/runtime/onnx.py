"""Export to ONNX: an op becomes its reference, and what ONNX lacks is written with what it has.

onnxruntime has no gamma functions and no softplus in float64. The exporter writes `log1p` and `expm1`
naively, and its maxima skip NaN.
"""

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..reference.special import g_series, stirling_series

_SHIFT = 8  # from here on the reference's series are good to 1e-12
_TINY = 1e-5  # below this two terms of Taylor's series beat the naive formula
_NODES = 32


def is_exporting() -> bool:
    """Whether `torch.onnx.export` is running. It does not import the exporter to find out."""
    if torch.compiler.is_dynamo_compiling() or "torch.onnx" not in sys.modules:
        return False
    return torch.onnx.is_in_onnx_export()


def exportable() -> AbstractContextManager:
    """A block whose PyTorch code onnxruntime can run. Outside an export it does nothing."""
    return _Substitutes() if is_exporting() else nullcontext()


class _Substitutes(TorchFunctionMode):
    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _SUBSTITUTES.get(function, function)(*args, **(kwargs or {}))


def _in_float64(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(function)
    def widened(*tensors: Tensor) -> Tensor:
        return function(*[x.double() for x in tensors]).to(tensors[0].dtype)

    return widened


@_in_float64
def _log1p(x: Tensor) -> Tensor:
    return torch.where(x.abs() < _TINY, x - x * x / 2, (1 + x).log())


@_in_float64
def _expm1(x: Tensor) -> Tensor:
    return torch.where(x.abs() < _TINY, x + x * x / 2, x.exp() - 1)


def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    scaled = x * beta
    return torch.where(scaled > threshold, x, _log1p(scaled.exp()) / beta)


def _log_sigmoid(x: Tensor) -> Tensor:
    return -_softplus(-x, threshold=40.0)


@_in_float64
def _lgamma(x: Tensor) -> Tensor:
    """For positive x, by Γ(x + 1) = x Γ(x)."""
    large = x + _SHIFT
    rising = math.prod([x + k for k in range(1, _SHIFT)], start=x)
    return stirling_series(large) + large * (large.log() - 1) - rising.log()


@_in_float64
def _digamma(x: Tensor) -> Tensor:
    large = x + _SHIFT
    return large.log() + (g_series(large) - 1) / large - sum((x + k).reciprocal() for k in range(_SHIFT))


@_in_float64
def _gammainc(shape: Tensor, x: Tensor) -> Tensor:
    """The recurrence raises the shape until the density is smooth at 0, and quadrature does the rest."""
    term = total = (shape * x.log() - x - _lgamma(shape + 1)).exp()
    for k in range(1, 4):
        term = term * x / (shape + k)
        total = total + term
    shape = shape + 4
    end = torch.minimum(x, shape + 9 * shape.sqrt())
    start = (torch.minimum(x, shape) - 7 * shape.sqrt()).relu()
    nodes, weights = (torch.tensor(v, device=x.device) for v in np.polynomial.legendre.leggauss(_NODES))
    t = start[..., None] + (end - start)[..., None] * ((nodes + 1) / 2)
    density = ((shape - 1)[..., None] * t.log() - t - _lgamma(shape)[..., None]).exp()
    return total + (end - start) / 2 * (density * weights).sum(-1)


def _ndtri(level: Tensor) -> Tensor:
    """Newton's steps from Tukey's approximation; in float32, the only type of onnxruntime's erf."""
    p = level.float()
    z = 4.91 * (p**0.14 - (1 - p) ** 0.14)
    for _ in range(3):
        z = z - ((1 + (z / math.sqrt(2)).erf()) / 2 - p) * math.sqrt(2 * math.pi) * (z * z / 2).exp()
    return z.to(level.dtype)


def _amax(x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return x.amax(dim, keepdim).masked_fill(x.isnan().any(dim, keepdim), math.nan)


def _where(condition: Tensor, x: Any, y: Any) -> Tensor:
    if isinstance(x, Tensor) and isinstance(y, Tensor) and x.dtype == y.dtype == torch.bool:
        return (condition & x) | (~condition & y)
    return torch.where(condition, x, y)


_SUBSTITUTES: dict[Callable, Callable] = {
    **dict.fromkeys((torch.log1p, Tensor.log1p), _log1p),
    **dict.fromkeys((torch.expm1, Tensor.expm1), _expm1),
    **dict.fromkeys((torch.lgamma, Tensor.lgamma), _lgamma),
    **dict.fromkeys((torch.digamma, Tensor.digamma), _digamma),
    F.softplus: _softplus,
    F.logsigmoid: _log_sigmoid,
    torch.special.gammainc: _gammainc,
    torch.special.ndtri: _ndtri,
    Tensor.amax: _amax,
    torch.where: _where,
}
