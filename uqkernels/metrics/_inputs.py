"""Turning a metric's arguments into checked arrays and tensors."""

from collections.abc import Sequence
from numbers import Integral
from types import ModuleType

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from .._extras import require

Values = Tensor | ArrayLike
Integers = Tensor | np.ndarray | Sequence[int]


def _numbers(name: str, values: Values, kind: str) -> np.ndarray:
    """Lists go through NumPy, because torch would round Python floats to float32."""
    if values is None:
        hint = "; the ops return them only with return_probs=True" if name == "probs" else ""
        raise TypeError(f"{name} is None{hint}")
    try:
        array = np.array(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} does not form one array; join batches with torch.cat ({error})") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold {kind}, got {type(values).__name__} of {array.dtype}")
    return array.astype(np.float64 if array.dtype.kind == "f" else array.dtype.newbyteorder("="), copy=False)


def as_tensor(name: str, values: Values, kind: str = "real numbers") -> Tensor:
    """On the CPU."""
    return (
        values.detach().cpu()
        if isinstance(values, Tensor)
        else torch.from_numpy(_numbers(name, values, kind))
    )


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
