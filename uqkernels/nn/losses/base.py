"""What the loss modules share: they keep their function's keywords as attributes."""

from typing import Any

from torch import Tensor, nn

from ...runtime.coercion import python_scalar


class _Loss(nn.Module):
    """Keeps each setting as an attribute. Tensors are buffers, so they follow `to` and `state_dict`."""

    def __init__(self, **settings: object) -> None:
        super().__init__()
        self._names = tuple(settings)
        for name, value in settings.items():
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                if value.grad_fn is not None:
                    raise ValueError(
                        f"{name} was computed from tensors that need gradients, so it would go stale after "
                        "one step; pass an nn.Parameter or a detached tensor"
                    )
                self.register_buffer(name, value)
            else:
                setattr(self, name, python_scalar(value))  # a compiled graph takes NumPy's for tensors

    def _settings(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in self._names}
        if isinstance(settings.get("kl_weight"), nn.Module):
            settings["kl_weight"] = settings["kl_weight"]()
        return settings

    def extra_repr(self) -> str:
        plain = vars(self)  # without buffers, parameters and schedules
        return ", ".join(f"{name}={plain[name]!r}" for name in self._names if plain.get(name) is not None)
