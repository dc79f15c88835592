"""Turning a metric's arguments into checked arrays and tensors."""

from collections.abc import Sequence
from dataclasses import is_dataclass
from numbers import Integral
from types import ModuleType

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from .._extras import require

Values = Tensor | ArrayLike
Integers = Tensor | np.ndarray | Sequence[int]


def uncopied(name: str, values: Values, kind: str = "real numbers") -> Tensor | np.ndarray:
    """A tensor or an array as it lies. Lists go through NumPy, because torch would round them to float32."""
    if isinstance(values, Tensor):
        if values.is_complex():
            raise TypeError(f"{name} must hold {kind}, got {values.dtype}")
        return values.detach()
    if values is None:
        hint = "; the ops return them only with return_probs=True" if name == "probs" else ""
        raise TypeError(f"{name} is None{hint}")
    if is_dataclass(values):
        raise TypeError(
            f"{name} must hold {kind}, got a whole {type(values).__name__}; pass one of its fields"
        )
    if np.ma.is_masked(values):
        raise ValueError(f"{name} is a masked array, whose hidden entries would count; pass a plain one")
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} does not form one array; join batches with torch.cat ({error})") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold {kind}, got {type(values).__name__} of {array.dtype}")
    return array


def as_tensor(name: str, values: Values, kind: str = "real numbers") -> Tensor:
    """On the CPU."""
    values = uncopied(name, values, kind)
    if isinstance(values, Tensor):
        return values.cpu()
    dtype = np.float64 if values.dtype.kind == "f" else values.dtype.newbyteorder("=")
    return torch.from_numpy(np.array(values, dtype))  # a copy: torch takes no reversed or read-only array


def same_points(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Whether they differ only by axes of one entry after the first, as [N] and [N, 1] do."""

    def essential(sizes: Sequence[int]) -> list[int]:
        return [*(sizes[:1] or [1]), *(size for size in sizes[1:] if size != 1)]

    return essential(shape) == essential(other)


def as_mask(mask: Values, like: str, shape: Sequence[int]) -> Tensor:
    """Booleans, or the integers 0 and 1, in the `shape` of the argument called `like`."""
    valid = as_tensor("mask", mask)
    if not same_points(valid.shape, shape):
        raise ValueError(f"mask has shape {list(valid.shape)}, but {like} has shape {list(shape)}")
    if valid.is_floating_point() or not torch.equal(valid.bool().long(), valid.long()):
        raise TypeError(f"mask must be boolean, or integers that are 0 or 1, got {valid.dtype}")
    return valid.bool().reshape(tuple(shape))


def as_array(name: str, values: Values) -> NDArray[np.float64]:
    """A non-empty float64 array without NaN."""
    array = as_tensor(name, values).double().numpy()
    if array.size == 0:
        raise ValueError(f"{name} is empty")
    if np.isnan(array).any():
        raise ValueError(f"{name} holds {np.isnan(array).sum()} NaN")
    return array


def as_labels(name: str, values: Integers, num_classes: int | None = None) -> Tensor:
    """`values` as a non-empty int64 vector on the CPU, non-negative and below `num_classes` if given."""
    labels = as_tensor(name, values, "integers")
    if labels.dim() != 1 or len(labels) == 0:
        raise ValueError(f"{name} must be a non-empty vector, got shape {list(labels.shape)}")
    if labels.is_floating_point():
        raise TypeError(f"{name} must hold integers, got {labels.dtype}")
    labels = labels.long()
    if labels.min() < 0:
        raise ValueError(f"{name} must not be negative, got {int(labels.min())}")
    if num_classes is not None and labels.max() >= num_classes:
        raise ValueError(f"{name} holds class {int(labels.max())}, but classes end at {num_classes - 1}")
    return labels


def as_prior(prior: Tensor | Sequence[float], num_classes: int) -> Tensor:
    """`prior` as float64 class probabilities on the CPU; counts are divided by their sum."""
    shares = torch.as_tensor(prior, dtype=torch.float64, device="cpu")
    if shares.shape != (num_classes,):
        raise ValueError(f"prior must have shape [{num_classes}], got {list(shares.shape)}")
    if not (shares.isfinite().all() and shares.min() >= 0 and shares.sum() > 0):
        raise ValueError("prior must be finite, non-negative and not all zero")
    return shares / shares.sum()


def check_bins(bins: int, least: int) -> None:
    if isinstance(bins, bool) or not isinstance(bins, Integral) or bins < least:
        raise ValueError(f"bins must be an integer of at least {least}, got {bins!r}")


def sklearn_metrics() -> ModuleType:
    return require("sklearn.metrics", "scikit-learn", "uqkernels.metrics")
