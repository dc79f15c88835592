"""A score for each token of a text."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from .._extras import require
from ..metrics._inputs import Values
from ..runtime.checks import integer
from ._axes import axes_or_new, finite_array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# In units of the font's size.
_CHARACTER_WIDTH = 0.602
_LINE_HEIGHT = 1.7
_FONT_SIZE = 11  # points, on a new figure
_BAR_LINES = 3  # kept free for the colour bar and its labels


def tokens(
    tokens: Sequence[str],
    scores: Values,
    *,
    width: int = 72,
    score_name: str = "uncertainty",
    ax: "Axes | None" = None,
) -> "Axes":
    """A text with each token shaded by its score, and a colour bar. No character is read as markup.

    Args:
        tokens: `[T]`, decoded one by one, with their spaces. A line break shows as ↵.
        scores: `[T]`; higher is darker.
        width: the characters in a line. On a given `ax`, the font is sized to fit them.
        score_name: the label of the colour bar.
        ax: where to draw; None makes a new pyplot figure of the text's size.

    Returns:
        The axes.

    Example:
        >>> from uqkernels import plot
        >>> ax = plot.tokens(["It", " costs", " $5"], [0.1, 1.2, 3.0], score_name="entropy")
        >>> [text.get_text() for text in ax.texts]
        ['It', ' costs', ' $5']
    """
    values, width = finite_array("scores", scores), integer("width", width, least=1)
    if isinstance(tokens, str) or not all(isinstance(token, str) for token in tokens):
        raise TypeError("tokens must be a list of strings, such as [tokenizer.decode(i) for i in ids]")
    if values.size == len(tokens) and len(tokens) in values.shape:  # [1, T] from a batch of one, or [T, 1]
        values = values.ravel()
    if values.shape != (len(tokens),):
        raise ValueError(
            f"scores must have shape [{len(tokens)}], one for each token; got {list(values.shape)}"
        )
    pieces = list(_lay_out(tokens, width))
    lines = pieces[-1][2] + 1

    if ax is None:
        inches = [
            _FONT_SIZE / 72 * x for x in (width * _CHARACTER_WIDTH, (lines + _BAR_LINES) * _LINE_HEIGHT)
        ]
        pyplot = require("matplotlib.pyplot", "matplotlib", "uqkernels.plot")
        ax = pyplot.figure(figsize=[x / 0.94 for x in inches]).add_axes((0.03, 0.03, 0.94, 0.94))
    ax = axes_or_new(ax)
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.patches import Rectangle

    across, down = (pixels * 72 / ax.figure.dpi for pixels in (ax.bbox.width, ax.bbox.height))
    size = min(across / width / _CHARACTER_WIDTH, down / (lines + _BAR_LINES) / _LINE_HEIGHT)
    ax.set(xlim=(0, across / size / _CHARACTER_WIDTH), ylim=(down / size / _LINE_HEIGHT, 0))
    ax.set_axis_off()
    colours = ScalarMappable(Normalize(values.min(), values.max()), "Oranges")
    bar = ax.inset_axes((width / 4, lines + 0.4, width / 2, 0.4), transform=ax.transData)
    ax.figure.colorbar(colours, cax=bar, orientation="horizontal", label=score_name)
    shades = colours.to_rgba(values)
    for index, text, line, column in pieces:
        shade = shades[index]
        ax.add_patch(Rectangle((column, line + 0.06), _columns(text), 0.88, facecolor=shade, linewidth=0))
        style = {
            "family": "monospace",
            "size": size,
            "color": "black" if shade[:3].mean() > 0.42 else "white",
        }
        ax.text(column, line + 0.7, text, style, parse_math=False, usetex=False)
    return ax


def _columns(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(x) in "WF") for x in text if not unicodedata.combining(x))


def _lay_out(tokens: Sequence[str], width: int) -> Iterator[tuple[int, str, int, int]]:
    """Each piece's token, text, line and column. A token is one piece unless it spans lines."""
    line = column = 0
    for index, token in enumerate(tokens):
        for piece in re.findall(rf".{{0,{width - 1}}}\n|.{{1,{width}}}", token) or [""]:
            text = re.sub(r"[\x00-\x1f\x7f]", "·", piece.replace("\n", "↵").replace("\t", "→"))
            if column and column + _columns(text) > width:
                line, column = line + 1, 0
            yield index, text, line, column
            line, column = (line + 1, 0) if piece.endswith("\n") else (line, column + _columns(text))
