"""Checks of a regression's targets and inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._warnings import warn
from ...runtime.checks import check_tensor
from ...runtime.dispatch import can_read
from .moments import Moments

# On scikit-learn's diabetes data, plain SGD trained well within these and mostly failed or stalled beyond.
_LARGEST_COLUMN, _SMALLEST_ROW = 10.0, 0.25


def as_columns(
    shape: tuple[int, int], target: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """`target` and `mask` in the shape [N, outputs]; a single output may come as [N]."""
    check_tensor("target", target)
    shapes = [shape, shape[:1]] if shape[1] == 1 else [shape]
    if target.shape not in shapes:
        raise ValueError(f"target must have shape [N, num_outputs] = {list(shape)}, got {list(target.shape)}")
    if mask is None:
        return target.reshape(shape), None
    check_tensor("mask", mask)
    if mask.shape not in shapes:
        raise ValueError(f"mask has shape {list(mask.shape)}, but target has {list(target.shape)}")
    # A batch's third item may as well be weights or row numbers.
    if mask.dtype != torch.bool and (
        mask.is_floating_point() or (can_read(mask) and ((mask < 0) | (mask > 1)).any())
    ):
        raise TypeError(f"mask must be boolean, or integers that are 0 or 1, got {mask.dtype}")
    return target.reshape(shape), mask.bool().reshape(shape)


def is_table(x: object) -> bool:
    return isinstance(x, Tensor) and x.dim() == 2 and x.layout == torch.strided and not x.is_complex()


def check_table(x: Any, columns: int | None) -> None:
    if not is_table(x) or (columns is not None and x.shape[1] != columns):
        got = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"with standardize_inputs, x must be a table [N, {columns or 'columns'}], got {got}")


def check_scale(inputs: Moments, sample: Tensor, model: nn.Module, run: Callable[[Tensor], object]) -> None:
    """Warns of columns that are too large or too small, unless the backbone scales them itself."""
    _, mean, variance = inputs.own()
    size = (mean.square() + variance).sqrt()
    if size.max() > _LARGEST_COLUMN:
        fault = f"column {int(size.argmax())} is about {size.max():.3g} in size"
    elif 0 < size.norm() < _SMALLEST_ROW:
        fault = f"a whole row is about {size.norm():.3g} long"
    else:
        return
    if _reaches_a_linear_layer(sample, model, run):
        warn(
            f"the inputs look unscaled: {fault}. Fisher8 may then diverge or learn a constant; "
            "pass standardize_inputs=True, or standardise x yourself"
        )


def _reaches_a_linear_layer(x: Tensor, model: nn.Module, run: Callable[[Tensor], object]) -> bool:
    """Whether `run` hands `x` as it is to a layer of `model` that is to be trained."""
    seen: list[Tensor] = []
    hooks = [
        layer.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
        for layer in model.modules()
        if isinstance(layer, nn.Linear) and any(weight.requires_grad for weight in layer.parameters())
    ]
    try:
        run(x)
    finally:
        for hook in hooks:
            hook.remove()
    return any(given.shape == x.shape and torch.equal(given, x.to(given.dtype)) for given in seen)
