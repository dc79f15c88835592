"""Which backend serves a call."""

import os
import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Literal, cast, get_args

import torch

from .. import torch_private
from ..checks import check_choice
from .base import Backend, NotBuilt, Unavailable
from .native import CpuBackend, CudaBackend
from .triton import TritonBackend

BackendName = Literal["auto", "reference", "cpu", "cuda", "triton"]
AUTO = "auto"
REFERENCE = "reference"

FUSED: dict[BackendName, Callable[[], Backend]] = {
    "cpu": CpuBackend,
    "cuda": CudaBackend,
    "triton": TritonBackend,
}
_FASTEST_FIRST = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}


class _Override(threading.local):
    """Not a ContextVar, which torch.compile cannot trace."""

    def __init__(self) -> None:
        self.name: str | None = None  # of this thread's innermost `use_backend`
        self.default = os.environ.get("UQKERNELS_BACKEND") or AUTO


_override = _Override()
_ever_shared: set[str] = set()  # most programs never pin a backend, and need not ask torch


def requested(is_compiling: bool = False) -> str:
    """The backend that the user asks for, which may be "auto"."""
    if is_compiling or not _ever_shared:  # Dynamo cannot guard on torch's own thread-local state
        return _override.name or _override.default
    return _override.name or torch_private.shared_with_autograd() or _override.default


class use_backend:
    """Runs the ops in a `with` block on one backend; a call that it cannot serve raises `RuntimeError`.

    It overrides the `UQKERNELS_BACKEND` variable, for the current thread and for the backward passes that
    start in the block. An op's own backward pass always runs where its forward pass did.

    Args:
        name: "reference", "cpu", "cuda", "triton", or "auto" for the fastest that works.

    Example:
        >>> import torch, uqkernels
        >>> with uqkernels.use_backend("reference"):
        ...     uqkernels.entropy(torch.zeros(2))
        tensor(0.6931)
    """

    def __init__(self, name: BackendName) -> None:
        check_choice("name", name, get_args(BackendName))
        self._name = name
        self._outer: list[tuple[str | None, Callable[[], object] | None]] = []

    def __enter__(self) -> None:
        # A reentrant checkpoint calls the ops again on one of autograd's threads.
        unshare = None
        if not torch.compiler.is_compiling():
            _ever_shared.add(self._name)
            unshare = torch_private.share_with_autograd(self._name)
        self._outer.append((_override.name, unshare))
        _override.name = self._name

    def __exit__(self, *exception: object) -> None:
        _override.name, unshare = self._outer.pop()
        if unshare is not None:
            unshare()


def active_backend(device: torch.device | str = "cpu") -> BackendName:
    """The backend that a float32 call would use now.

    Args:
        device: where the call's tensors would be.

    Returns:
        "reference", "cpu", "cuda" or "triton".

    Example:
        >>> import uqkernels
        >>> with uqkernels.use_backend("reference"):
        ...     uqkernels.active_backend()
        'reference'
    """
    backend = resolve(requested(torch.compiler.is_compiling()), torch.device(device))
    return cast(BackendName, REFERENCE if backend is None else backend.name)


@cache
def load(name: str, device: torch.device) -> Backend:
    """Raises Unavailable if the backend cannot serve the device."""
    backend = FUSED[cast(BackendName, name)]()
    backend.check_device(device)
    return backend


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


@cache
def _fastest(device: torch.device) -> Backend | None:
    """Warns if it passes over a backend that was built, or finds none."""
    skipped: dict[str, Unavailable] = {}
    for name in _FASTEST_FIRST.get(device.type, ()):
        try:
            backend = load(name, device)
        except Unavailable as reason:
            skipped[name] = reason
            continue
        for other, why in skipped.items():
            if not isinstance(why, NotBuilt):
                _warn_once(f"uqkernels uses {name}, because its {other} backend is built but unusable: {why}")
        return backend
    if skipped:
        reasons = "; ".join(map(str, skipped.values()))
        _warn_once(f"uqkernels uses its slow reference on {device.type}: {reasons}")
    return None


def resolve(name: str, device: torch.device, float64: bool = False) -> Backend | None:
    """The fused backend that a request comes to, or None for the reference."""
    check_choice("UQKERNELS_BACKEND", name, get_args(BackendName))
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
