"""Turning a metric's arguments into checked NumPy arrays."""

from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from uqkernels._extras import require

Values = Tensor | ArrayLike


def as_array(name: str, values: Values) -> NDArray[np.float64]:
    """A non-empty float64 array without NaN."""
    if isinstance(values, Tensor):
        values = values.detach().cpu().double().numpy()
    array = np.asarray(values, dtype=np.float64)
    if array.size == 0:
        raise ValueError(f"{name} is empty")
    if np.isnan(array).any():
        raise ValueError(f"{name} holds {np.isnan(array).sum()} NaN")
    return array


def sklearn_metrics() -> ModuleType:
    return require("sklearn.metrics", "scikit-learn", "uqkernels.metrics")
