"""Every family of ops. An op is `<name>_forward`, and `<name>_backward` and `<name>_setup` if it has them."""

from typing import Any

from . import dirichlet, fisher, jsd, mixture, mixture_uncertainty, regression, scores, sigmoid, streaming

_FAMILIES = (dirichlet, fisher, jsd, mixture, mixture_uncertainty, regression, scores, sigmoid, streaming)


def find(name: str) -> Any:
    """The function of that name, or None."""
    return next((getattr(family, name) for family in _FAMILIES if hasattr(family, name)), None)
