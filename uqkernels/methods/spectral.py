"""Spectral normalisation of a whole network."""

from typing import TypeVar

from torch import nn
from torch.nn.utils import parametrizations, parametrize

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def apply_spectral_norm(module: ModuleT) -> ModuleT:
    """Spectrally normalise, in place, every linear and convolutional layer of `module`, and return it.

    It limits how far a network can stretch its input, so that feature distances mean more. Layers whose
    weight already has a parametrization are left alone. Apply it before loading a state_dict saved with it.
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
    for layer in layers.values():
        parametrizations.spectral_norm(layer)
    return module
