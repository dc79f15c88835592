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

# A thread holds this many elements at once, or twice as many in a kernel with few live values.
_ELEMENTS = 8
_LIGHT_KERNELS = ("dirichlet_kl", "entropy", "fisher_proxy", "js_divergence", "uncertainty_decomposition")
_HEAVY_KERNELS = (
    "dirichlet_pair_kl",
    "mixture_target_kl",
    "mixture_uncertainty",
    "soft_evidential_loss",
    "soft_mixture_loss",
    "uncertainty_decomposition",
)
_SUMMED_APART = 4  # rows or members a thread, where it keeps running sums for each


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


def _all_or_nothing(size: int, multiple: int = _VECTOR) -> int:
    """The multiple for a size that may be a batch's: two variants to compile, not four."""
    return multiple if size % multiple == 0 else 1


def _strided(axis: int, size: int, members: int, classes: int, elements: int) -> Schedule:
    """Where it can, a thread has rows to itself, so that no sum leaves it."""
    warps = 8 if classes > _WIDE_STRIDED or members > 32 else 4
    threads = warps * _WARP
    multiple = _all_or_nothing(size, _SUMMED_APART) if members == 1 else 1
    rows = threads * multiple * min(members, _SUMMED_APART) // members
    if classes > _WIDE_STRIDED:
        rows = min(rows, _WARP)  # there may be too few rows to fill the chip otherwise
    held = elements if members <= _SUMMED_APART else _SUMMED_APART
    width = min(next_power_of_2(classes), threads * held // (members * rows))
    return Schedule("strided", axis, members, rows, width, warps, multiple, across=True)


def for_rows(
    kernel: str, rows: tuple[int, ...], members: int, classes: int, dense_axis: int | None
) -> Schedule:
    """`dense_axis` is the row axis with a stride of one element, if the classes' is another."""
    members, elements = next_power_of_2(members), _ELEMENTS * (2 if kernel in _LIGHT_KERNELS else 1)
    if dense_axis is not None and rows[dense_axis] >= _SHORTEST_RUN:
        return _strided(dense_axis, rows[dense_axis], members, classes, elements)
    if kernel not in _LIGHT_KERNELS and classes % 4:
        elements = _SUMMED_APART  # without wide loads, each element may be of another row or member
    width, per_warp = next_power_of_2(classes), _WARP * elements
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


def compiler_options(kernel: str, schedule: Schedule, amd: bool) -> dict[str, int]:
    """No loop gains from staging its loads through shared memory, hence one stage."""
    if amd:  # its warps are twice as wide
        return {"num_warps": schedule.warps // 2, "num_stages": 1}
    # Given no limit, NVIDIA's assembler spills a few registers to get down to 128; given one, it uses more.
    measures_norms = kernel in ("fisher8_loss", "fisher_precondition")  # these spill at 64 on Triton 3.6
    crowded = kernel in _HEAVY_KERNELS or measures_norms or schedule.members > _SUMMED_APART
    return {"num_warps": schedule.warps, "num_stages": 1, **({"maxnreg": 255} if crowded else {})}
