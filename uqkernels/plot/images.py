"""Uncertainty for each pixel or patch."""

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..metrics._inputs import Values, as_mask, as_tensor
from ..runtime.checks import number
from ._axes import axes_or_new, finite_array

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def uncertainty_map(
    image: Values,
    uncertainty: Values,
    *,
    mask: Values | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
    alpha: float = 0.6,
    log: bool = False,
    score_name: str = "uncertainty",
    ax: "Axes | None" = None,
) -> "Axes":
    """A score in colour over a grey copy of the image, with a colour bar.

    Args:
        image: `[H, W]`, or 1 or 3 channels before or after those axes; of any range.
        uncertainty: `[h, w]` or `[1, h, w]`; a coarser map is stretched over the image.
        mask: of that shape, bool; true where the score is shown. Elsewhere the image stays grey, and the
            score may be anything, NaN included.
        vmin, vmax: the scores at the ends of the colour bar; None takes those shown. Give several maps the
            same ones to compare them. An arrow on the bar says that some scores lie beyond.
        alpha: the map's opacity.
        log: whether the colours follow the score's logarithm.
        score_name: the label of the colour bar.
        ax: where to draw; None makes a new pyplot figure.

    Returns:
        The axes.

    Example:
        >>> from uqkernels import plot
        >>> import torch
        >>> ax = plot.uncertainty_map(torch.rand(3, 32, 32), torch.rand(8, 8), score_name="vacuity")
        >>> [image.get_size() for image in ax.images]
        [(32, 32), (8, 8)]
    """
    grey, scores = (
        _grey(finite_array("image", image)),
        _one_map(as_tensor("uncertainty", uncertainty).double()),
    )
    shown = np.ones(scores.shape, bool)
    if mask is not None:
        shown = as_mask(_one_map(as_tensor("mask", mask), "mask"), "uncertainty", scores.shape).numpy()
    # With a lower end of its own, a logarithmic bar has a colour for 0 too.
    values = finite_array("uncertainty", scores[shown], log=log and vmin is None) if shown.any() else None
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must lie between 0 and 1, got {alpha}")
    low, high, extend = _colour_range(values, vmin, vmax, log)
    if log:
        scores = scores.clamp(min=low)

    ax = axes_or_new(ax)
    extent = ax.imshow(grey, cmap="gray").get_extent()
    overlay = ax.imshow(
        np.ma.masked_array(scores.numpy(), ~shown),
        cmap="viridis",
        norm="log" if log else "linear",
        vmin=low,
        vmax=high,
        alpha=alpha,
        extent=extent,
    )
    if shown.any() or None not in (vmin, vmax):
        ax.figure.colorbar(overlay, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label=score_name, extend=extend)
    ax.set(xticks=[], yticks=[])
    return ax


def _one_map(values: Tensor, name: str = "uncertainty") -> Tensor:
    if values.dim() < 2 or values.shape[:-2].numel() != 1 or not values.numel():
        raise ValueError(f"{name} must be [h, w], one image's map; got shape {list(values.shape)}")
    return values.reshape(values.shape[-2:])


def _colour_range(
    values: NDArray[np.float64] | None, vmin: float | None, vmax: float | None, log: bool
) -> tuple[float, float, str]:
    """The ends of the colour bar, and at which of them `values` go on."""
    least, most = (1.0, 1.0) if values is None else (float(values.min()), float(values.max()))
    above = 0 if log else -math.inf
    low = None if vmin is None else number("vmin", float(vmin), above=above)
    high = None if vmax is None else number("vmax", float(vmax), above=above if low is None else low)
    if low is None:
        low = least if high is None else min(least, high)
    if high is None:
        high = max(most, low)
    beyond = 0 if values is None else (least < low) + 2 * (most > high)
    return low, high, ("neither", "min", "max", "both")[beyond]


def _grey(image: NDArray[np.float64]) -> NDArray[np.float64]:
    if image.ndim == 2:
        return image
    if image.ndim == 4 and len(image) == 1:
        image = image[0]
    for axis in (0, -1):
        if image.ndim == 3 and image.shape[axis] in (1, 3):
            return image.mean(axis)
    raise ValueError(
        f"image must be [H, W], [C, H, W] or [H, W, C] with 1 or 3 channels, got shape {list(image.shape)}"
    )
