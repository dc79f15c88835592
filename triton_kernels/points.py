"""What the pointwise ops share: their tiles, the mask and a loss's reduction.

A row's points lie along its member and class axes, and the programs along the grid's second axis take turns
at their tiles:

    for tile in range(tl.program_id(1), point_tiles(call), tl.num_programs(1)):
        at = points_at(rows, tile, call)
"""

from typing import Any

import triton
import triton.language as tl

from .arguments import decode
from .losses import contribute, loss_upstream
from .row import add, flush, load, store, whole_vectors


@triton.jit
def point_tiles(call):
    return (decode(call.members) * decode(call.steps)).to(tl.int32)


@triton.jit
def points_at(rows, tile, call):
    steps = decode(call.steps).to(tl.int32)
    return whole_vectors(rows, tile // steps, tile % steps, rows.classes, call, call.tile_unroll)


@triton.jit
def load_valid(mask, at):
    return at.in_row if mask is None else load(mask, at) != 0.0


def shrink_constant(call: Any) -> dict[str, float]:
    """A mean sums its points already divided by their number, or huge ones would overflow."""
    return {"shrink": 1 / (call.members * call.classes) if call.options["reduction"] == "mean" else 1.0}


@triton.jit
def add_losses(total, count, output, mask, at, call, valid, loss):
    """Stores a tile of losses, or adds it to the two sums."""
    loss = tl.where(valid, loss, 0.0)
    if call.reduction == "none":
        store(output, at, loss)
    else:
        total = add(total, at, loss * call.shrink)
        if mask is not None:
            count = add(count, at, tl.where(valid, 1.0, 0.0))
    return total, count


@triton.jit
def finish_losses(total, count, output, mask, rows, call):
    """Both sums are in units of a whole row's points, if this is a mean."""
    if call.reduction != "none":
        tl.static_assert(call.reduction == "mean" or call.reduction == "sum", "unknown reduction")
        whole_row = tl.where(tl.program_id(1) == 0, 1.0, 0.0)
        contribute(output, rows, flush(total), whole_row if mask is None else flush(count) * call.shrink)


@triton.jit
def reduced_upstream(upstream, saved, rows, call):
    """The gradient with respect to each point's loss, if they were reduced."""
    return loss_upstream(upstream, saved, rows, call) * call.shrink


@triton.jit
def load_upstream(upstream, at, call, reduced):
    return load(upstream, at) if call.reduction == "none" and upstream is not None else reduced


@triton.jit
def load_or_zero(operand, at):
    if operand is None:
        return 0.0
    else:
        return load(operand, at)
