"""Spectral normalisation of a whole network."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize

from ..._warnings import warn

ModuleT = TypeVar("ModuleT", bound=nn.Module)

# The largest singular value of random m × n weights is about (√m + √n) times their root mean square.
# Training makes a few directions stand out: this many times that value is no longer chance.
_TRAINED = 1.3
# Power iterations before a norm is kept. Training goes on with them, and must find little left to correct.
_ITERATIONS = 50


def apply_spectral_norm(module: ModuleT, *, keep_norm: bool | None = None) -> ModuleT:
    """Divides the weight of every linear and convolutional layer by its largest singular value, in place.

    It limits how far a network can stretch its input, so that feature distances mean more. Layers whose
    weight already has a parametrization are left alone. Apply it before loading a state_dict saved with it.

    Args:
        module: a network, or a single layer.
        keep_norm: True holds each largest singular value where it is now, and not at 1, so that a pretrained
            network starts out computing what it did. None is False, with a warning if the weights look
            trained.

    Returns:
        `module` itself.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from uqkernels.methods import apply_spectral_norm
        >>> layer = apply_spectral_norm(nn.Linear(8, 1))
        >>> round(torch.linalg.matrix_norm(layer.weight, 2).item(), 3)
        1.0
        >>> layer, x = nn.Linear(8, 4).eval(), torch.randn(2, 8)
        >>> torch.allclose(layer(x), apply_spectral_norm(layer, keep_norm=True)(x), atol=1e-6)
        True
    """
    kinds = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
    kinds |= nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
    layers = {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, kinds) and not parametrize.is_parametrized(layer, "weight")
    }
    for name, layer in layers.items():
        if not layer.weight.is_meta and not layer.weight.any():
            raise ValueError(
                f"module has a layer ({name!r}) whose weights are all zero, which would give NaN"
            )
    if keep_norm is None and any(_looks_trained(layer.weight) for layer in layers.values()):
        warn(
            "apply_spectral_norm rescales every layer, and these weights look trained: the network will lose "
            "what it has learned. Pass keep_norm=True to keep its function, or False if you mean it."
        )
    for layer in layers.values():
        parametrizations.spectral_norm(layer)
        if keep_norm:
            parametrize.register_parametrization(layer, "weight", _Times(_divisor(layer)))
        # torch has just given the layer a class of its own, which pickle could not find by name.
        type(layer).__reduce_ex__ = _reduce  # type: ignore[method-assign, assignment]
    return module


class _Times(nn.Module):
    norm: Tensor

    def __init__(self, norm: Tensor) -> None:
        super().__init__()
        self.register_buffer("norm", norm)

    def forward(self, weight: Tensor) -> Tensor:
        return self.norm * weight


@torch.no_grad()
def _divisor(layer: Any) -> Tensor:
    """What torch's spectral norm divides the layer's weight by, once its estimate has settled."""
    original, normalization = layer.parametrizations.weight.original, layer.parametrizations.weight[0]
    training, normalization.n_power_iterations = normalization.training, _ITERATIONS
    normalized = normalization.train()(original)
    normalization.train(training).n_power_iterations = 1
    return original.abs().amax() / normalized.abs().amax()


@torch.no_grad()
def _looks_trained(weight: Tensor) -> bool:
    """Whether it has a singular value that no random initialisation gives, and that is not yet 1."""
    if weight.is_meta:
        return False
    matrix = weight.flatten(1).float()
    direction = matrix[matrix.norm(dim=1).argmax()]  # not a random start, which would change later draws
    for _ in range(10):
        direction = nn.functional.normalize(matrix @ direction @ matrix, dim=0)
    largest = (matrix @ direction).norm().item()
    by_chance = matrix.square().mean().sqrt().item() * sum(map(math.sqrt, matrix.shape))
    return largest > _TRAINED * by_chance and abs(largest - 1) > 0.05


def _reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
    kind = parametrize.type_before_parametrizations(layer)
    return _blank_layer, (kind, list(layer.parametrizations)), nn.Module.__getstate__(layer)


def _blank_layer(kind: type[nn.Module], parametrized: list[str]) -> nn.Module:
    """A layer of that `kind` with the properties that torch adds, for pickle to fill in."""
    layer = kind.__new__(kind)
    nn.Module.__init__(layer)
    for name in parametrized:
        layer.register_buffer(name, torch.empty(0))
        parametrize.register_parametrization(layer, name, nn.Identity())
    type(layer).__reduce_ex__ = _reduce  # type: ignore[method-assign, assignment]
    return layer
