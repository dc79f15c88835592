"""Which backend serves a call."""

import os
import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Protocol

import torch

from .native import CpuBackend, CudaBackend, Unavailable
from .plan import Backend
from .triton import TritonBackend

AUTO = "auto"
REFERENCE = "reference"


class FusedBackend(Backend, Protocol):
    def describe(self) -> str: ...

    def check_device(self, device: torch.device) -> None: ...


FUSED: dict[str, Callable[[], FusedBackend]] = {
    "cpu": CpuBackend,
    "cuda": CudaBackend,
    "triton": TritonBackend,
}
_FASTEST_FIRST = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}


def _check_name(name: object, source: str) -> None:
    names = (AUTO, REFERENCE, *FUSED)
    if name not in names:
        raise ValueError(f"{source} must be one of {', '.join(map(repr, names))}, got {name!r}")


class _Pick(threading.local):
    """Not a ContextVar, which torch.compile cannot trace."""

    def __init__(self) -> None:
        self.name = os.environ.get("UQKERNELS_BACKEND") or AUTO


pick = _Pick()


class use_backend:
    """Runs the ops in a `with` block on one backend; a call that it cannot serve raises.

    The choice belongs to the current thread and overrides the `UQKERNELS_BACKEND` variable.

    Args:
        name: "reference", "cpu", "cuda", "triton", or "auto" for the fastest that works.
    """

    def __init__(self, name: str) -> None:
        _check_name(name, "name")
        self._name = name
        self._outer: list[str] = []

    def __enter__(self) -> None:
        self._outer.append(pick.name)
        pick.name = self._name

    def __exit__(self, *exception: object) -> None:
        pick.name = self._outer.pop()


@cache
def load(name: str, device: torch.device) -> FusedBackend:
    """Raises Unavailable if the backend cannot serve the device."""
    backend = FUSED[name]()
    backend.check_device(device)
    return backend


@cache
def _fastest(device: torch.device) -> FusedBackend | None:
    reasons = []
    for name in _FASTEST_FIRST.get(device.type, ()):
        try:
            return load(name, device)
        except Unavailable as reason:
            reasons.append(str(reason))
    if reasons:
        warnings.warn(f"uqkernels uses its slow reference on {device}: {'; '.join(reasons)}", stacklevel=2)
    return None


def resolve(name: str, device: torch.device, float64: bool = False) -> FusedBackend | None:
    """The fused backend for a pick, or None for the reference."""
    _check_name(name, "UQKERNELS_BACKEND")
    if name == REFERENCE or (name == AUTO and float64):
        return None
    if name == AUTO:
        return _fastest(device)
    if float64:
        raise Unavailable(f"backend {name!r} cannot serve this call: only the reference takes float64")
    try:
        return load(name, device)
    except Unavailable as reason:
        raise Unavailable(f"backend {name!r} cannot serve this call: {reason}") from None


def active_backend(device: torch.device | str = "cpu") -> str:
    """The name of the backend that a float32 call on `device` would use now."""
    backend = resolve(pick.name, torch.device(device))
    return REFERENCE if backend is None else backend.name
