"""Reading class probabilities and their labels, a chunk of rows at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime.checks import integer
from ._inputs import Values, as_tensor, same_points, uncopied

_CHUNK = 1 << 18  # probabilities held at once: 2 MB in float64
# Wide enough for rows rounded to bfloat16, narrow enough to catch logits.
_ROW_SUM_TOLERANCE = 0.02


def labelled_rows(
    probs: Values, target: Values, dim: int, ignore_index: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Float64 rows `[n, C]` that sum to 1, and their labels `[n]`, without the ignored ones."""
    ignore_index = integer("ignore_index", ignore_index, least=-(2**63))
    any_labelled = False
    for rows, labels in _chunks(*_classes_last(uncopied("probs", probs), uncopied("target", target), dim)):
        labels = as_tensor("target", labels).double().flatten()
        rows, kept = as_tensor("probs", rows).reshape(len(labels), -1), labels != ignore_index
        if kept.any():
            any_labelled = True
            yield _normalized(rows[kept].double(), dim), _indices(labels[kept], rows.shape[1])
    if not any_labelled:
        raise ValueError(f"there is no row to score: every target is ignore_index ({ignore_index})")


def _classes_last(probs: Any, target: Any, dim: int) -> tuple[Any, Any]:
    """Views of the shapes [..., C] and [...]."""
    shape = tuple(probs.shape)
    if 0 in shape:
        raise ValueError("probs is empty")
    if not -len(shape) <= integer("dim", dim, least=-(2**63)) < len(shape):
        raise ValueError(f"{dim=} is not an axis of probs, whose shape is {list(shape)}")
    moved = probs.movedim(dim, -1) if isinstance(probs, Tensor) else np.moveaxis(probs, dim, -1)
    if shape[dim] < 2 or not same_points(moved.shape[:-1], target.shape):
        raise ValueError(
            f"probs {shape} must have the shape of target {tuple(target.shape)}, and at least 2 classes "
            f"along {dim=}{_likely_cause(shape, tuple(target.shape))}"
        )
    return moved, target.reshape(moved.shape[:-1])


def _likely_cause(probs: tuple[int, ...], target: tuple[int, ...]) -> str:
    if same_points(probs, target):
        return (
            "; for one probability p a row pass torch.stack([1 - p, p], -1), "
            "and for a one-hot target pass its argmax"
        )
    for axis in range(len(probs)):
        if same_points(probs[:axis] + probs[axis + 1 :], target):
            return f"; pass dim={axis}"
    return "; probs comes first, then target" if len(target) > len(probs) else ""


def _chunks(probs: Any, target: Any) -> Iterator[tuple[Any, Any]]:
    """Slices of the leading axes, because flattening a map's rows would copy all of it."""
    size = math.prod(probs.shape)
    if size <= _CHUNK or probs.ndim == 1:
        yield probs, target
    elif len(probs) == 1:
        yield from _chunks(probs[0], target[0])
    else:
        step = max(_CHUNK * len(probs) // size, 1)
        for start in range(0, len(probs), step):
            yield from _chunks(probs[start : start + step], target[start : start + step])


def _normalized(rows: Tensor, dim: int) -> Tensor:
    sums = rows.sum(1, keepdim=True)
    if rows.isnan().any():
        raise ValueError("probs holds NaN")
    if rows.min() < 0 or (sums - 1).abs().max() > _ROW_SUM_TOLERANCE:
        raise ValueError(
            f"probs must be non-negative and sum to 1 over {dim=}; are they logits, or is it the wrong axis?"
        )
    return rows / sums


def _indices(labels: Tensor, classes: int) -> Tensor:
    invalid = (labels < 0) | (labels >= classes) | (labels != labels.floor())
    if invalid.any():
        raise ValueError(
            f"target must hold integers in [0, {classes}), got {labels[invalid][0]:g}; "
            "name a void label as ignore_index"
        )
    return labels.to(torch.int64)
