"""The shape of a program's tile. It follows from the members, the classes and the layout, not the batch."""

import math
from typing import NamedTuple

from triton import cdiv, next_power_of_2

_WARP = 32
_VECTOR = 8  # half-precision elements in a 16-byte load
_SHORTEST_RUN = 16  # rows; lanes across fewer would leave most of a warp idle
_WIDE_STRIDED = 1024  # classes
_POINTS_A_TILE = 2048
_ENOUGH_PROGRAMS = 2048

# Elements a thread holds at once: as many as its kernel's live values leave registers for.
_ELEMENTS = {"dirichlet_pair_kl": 8, "mixture_target_kl": 8, "mixture_uncertainty": 8}
_USUAL_ELEMENTS = 16


class Schedule(NamedTuple):
    name: str
    axis: int  # the row axis that a tile runs along
    members: int  # the tile's extents, all powers of two
    rows: int
    classes: int
    warps: int
    multiple: int  # divides the size of the axis that lanes run along
    across: bool = False  # lanes run across rows, not along the classes
    most_splits: int = 1  # programs that may share a row


def _all_or_nothing(size: int) -> int:
    """The multiple for a size that may be a batch's: two variants to compile, not four."""
    return _VECTOR if size % _VECTOR == 0 else 1


def for_rows(
    kernel: str, rows: tuple[int, ...], members: int, classes: int, dense_axis: int | None
) -> Schedule:
    """`dense_axis` is the row axis with a stride of one element, if the classes' is another."""
    members, width = next_power_of_2(members), next_power_of_2(classes)
    per_warp = _WARP * _ELEMENTS.get(kernel, _USUAL_ELEMENTS)
    if dense_axis is not None and rows[dense_axis] >= _SHORTEST_RUN:
        # Each row and member has its own sums, so a thread takes several classes of few of them.
        wide = classes > _WIDE_STRIDED
        warps = 8 if wide or members > 32 else 4
        tile_rows = max(1, min(warps * per_warp // (4 * members), _WARP if wide else 512))
        width = min(width, warps * per_warp // (members * tile_rows))
        multiple = _all_or_nothing(rows[dense_axis]) if members == 1 else 1
        return Schedule("strided", dense_axis, members, tile_rows, width, warps, multiple, across=True)
    warps = 4 if members * width <= 4 * per_warp else 8
    width = min(width, warps * per_warp // members)
    tile_rows = warps * per_warp // (members * width)
    name = "wide" if classes > width else "narrow" if tile_rows > 1 else "medium"
    longest = max(range(len(rows)), key=lambda axis: (rows[axis], axis))
    return Schedule(name, longest, members, tile_rows, width, warps, math.gcd(classes, _VECTOR))


def for_points(rows: int, classes: int, dense_rows: bool) -> Schedule:
    """A lone row's points are usually the batch, so their number has no say in the tile."""
    if dense_rows:
        name, tile_rows, multiple = "strided points", min(next_power_of_2(rows), 16), _all_or_nothing(rows)
    else:
        width = _POINTS_A_TILE if rows == 1 else min(next_power_of_2(classes), _POINTS_A_TILE)
        name, tile_rows, multiple = "points", _POINTS_A_TILE // width, _all_or_nothing(classes)
    # The second launch of a norm holds the partial sums of a tile's rows all at once.
    most_splits = min(1024, 2 * _POINTS_A_TILE // tile_rows)
    return Schedule(name, 2, 1, tile_rows, _POINTS_A_TILE // tile_rows, 8, multiple, dense_rows, most_splits)


def grid(schedule: Schedule, rows: tuple[int, ...], members: int, classes: int) -> tuple[int, int]:
    """Programs along the rows, and programs that share each row."""
    along = math.prod(rows) // rows[schedule.axis] * cdiv(rows[schedule.axis], schedule.rows)
    tiles = members * cdiv(classes, schedule.classes)
    return along, min(schedule.most_splits, tiles, cdiv(_ENOUGH_PROGRAMS, along))
