"""Keeping NaN out of the state that no optimiser updates."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor, nn

from ..._state import undone_on_error
from ..base import Method
from ..batches import Loader

# Larger buffers, such as a density's covariances, are too dear to copy at every step.
_MAX_GUARDED_ELEMENTS = 1 << 16


def call_guarded(
    method: Method, hook: Literal["prepare", "end_epoch"], train_loader: Loader, val_loader: Loader | None
) -> None:
    """If the hook raises or puts a NaN into a buffer, the buffers and attributes stay as they were."""
    before = _buffers_with_nan(method)
    with undone_on_error(method, parameters=False):
        getattr(method, hook)(train_loader, val_loader)
        if spoilt := sorted(_buffers_with_nan(method) - before):
            raise FloatingPointError(
                f"{hook} made {', '.join(spoilt)} non-finite, and was undone. Look for NaN or inf in the "
                "batches of train_loader and val_loader."
            )


def _buffers_with_nan(module: nn.Module) -> set[str]:
    buffers = ((name, x) for name, x in module.named_buffers() if x.is_floating_point() and _has_values(x))
    return {name for name, x in buffers if x.isnan().any()}


class BufferGuard:
    """Undoes what a refused step's forward pass did to the buffers, such as a BatchNorm's statistics."""

    def __init__(self, module: nn.Module) -> None:
        self.places = [
            (owner, name)
            for owner in module.modules()
            for name, buffer in owner.named_buffers(recurse=False)
            if nn.parameter.is_lazy(buffer) or buffer.numel() <= _MAX_GUARDED_ELEMENTS
        ]
        self.statistics = [(owner, name) for owner, name in self.places if name == "running_var"]

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        buffers = [(owner, name, getattr(owner, name)) for owner, name in self.places]
        copies = [(owner, name, x, x.clone()) for owner, name, x in buffers if _has_values(x)]
        try:
            yield
        except BaseException:
            for owner, name, buffer, copy in copies:
                if buffer.shape == copy.shape and not torch.equal(buffer, copy):
                    buffer.detach().copy_(copy)
                setattr(owner, name, buffer)
            raise

    def find_fault(self, loss: float, gradient_norm: float = 0.0) -> str | None:
        """What is not finite in this step, if anything."""
        if not math.isfinite(loss):
            return "loss"
        if not math.isfinite(gradient_norm):
            return "gradient"
        # A huge input overflows a BatchNorm's variance, and still gives a finite loss.
        variances = [getattr(owner, name).flatten() for owner, name in self.statistics]
        return "batch statistics" if variances and not torch.cat(variances).isfinite().all() else None


def non_finite_error(what: str, values: dict[str, float], epoch: int, step: int) -> FloatingPointError:
    parts = ", ".join(name for name, value in values.items() if name != "loss" and not math.isfinite(value))
    return FloatingPointError(
        f"non-finite {what} in epoch {epoch}, step {step}{f' (parts: {parts})' if parts else ''}; this step "
        "was not applied. Look for NaN or inf in the batch, standardise the inputs, lower lr, or clip the "
        "gradient's norm (fit's max_grad_norm)."
    )


def _has_values(buffer: Tensor | None) -> bool:
    return buffer is not None and not nn.parameter.is_lazy(buffer)
