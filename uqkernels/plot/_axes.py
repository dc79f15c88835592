"""What the plots share: their axes and their checked inputs."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .._extras import require
from ..metrics._inputs import Values, as_array

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes_or_new(ax: "Axes | None") -> "Axes":
    if ax is None:
        return require("matplotlib.pyplot", "matplotlib", "uqkernels.plot").subplots(layout="constrained")[1]
    if not isinstance(ax, require("matplotlib.axes", "matplotlib", "uqkernels.plot").Axes):
        raise TypeError(f"ax must be one matplotlib Axes, got {type(ax).__name__}")
    return ax


def finite_array(name: str, values: Values, *, log: bool = False) -> NDArray[np.float64]:
    """Values that have a place on a linear axis, or on a `log` one; matplotlib would drop the rest."""
    array = as_array(name, values)
    if np.isinf(array).any():
        raise ValueError(f"{name} holds infinite values")
    if log and array.min() <= 0:
        raise ValueError(f"{name} must be positive with log=True, got {array.min():g}")
    return array


def named(label: str | None, figure: str) -> str:
    """A legend's entry."""
    return figure if label is None else f"{label}, {figure}"
