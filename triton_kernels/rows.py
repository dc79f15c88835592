"""Addressing and sums. A program holds a few rows with all their members, and steps along their classes.

Every value has the axes members × rows × classes, with size 1 along those it does not vary over. Lanes
past the end of an axis hold anything at all; each sum and store leaves them out.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import reveal
from .math import INFINITY, nan_unless


class Rows(NamedTuple):
    outer: tl.tensor  # positions along the three row axes, in 64 bits
    middle: tl.tensor
    inner: tl.tensor
    live: tl.tensor
    member: tl.tensor
    is_member: tl.tensor
    members: tl.tensor
    lanes: tl.tensor
    classes: tl.tensor


class Tile(NamedTuple):
    rows: Rows
    member: tl.tensor
    index: tl.tensor  # the classes
    in_row: tl.tensor


class Sum(NamedTuple):
    """Compensated, so that no error grows with the number of tiles."""

    value: tl.tensor
    error: tl.tensor


@triton.jit
def own_rows(call):
    inner_size, middle_size = reveal(call.inner) * call.inner_multiple, reveal(call.middle).to(tl.int32)
    blocks = ((inner_size + (call.tile_rows - 1)) // call.tile_rows).to(tl.int32)
    block, plane = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    outer, middle = (plane // middle_size).to(tl.int64), (plane % middle_size).to(tl.int64)
    inner = block.to(tl.int64) * call.tile_rows + tl.arange(0, call.tile_rows)[None, :, None]
    member, members = tl.arange(0, call.tile_members)[:, None, None], reveal(call.members)
    is_member = (member == 0) | (member < members)
    lanes = tl.arange(0, call.tile_classes)[None, None, :]
    classes = reveal(call.classes) * call.class_multiple
    return Rows(outer, middle, inner, inner < inner_size, member, is_member, members, lanes, classes)


@triton.jit
def tile_at(rows, step):
    index = rows.lanes + step * rows.lanes.shape[2]
    return Tile(rows, rows.member, index, index < rows.classes.to(tl.int32))


@triton.jit
def _row_start(operand, rows):
    plane = (rows.outer * reveal(operand.outer) + rows.middle * reveal(operand.middle)) * operand.multiple
    if operand.dense_rows:
        return operand.data + plane + rows.inner
    else:
        return operand.data + plane + rows.inner * reveal(operand.inner) * operand.multiple


@triton.jit
def _member_start(operand, rows, member):
    return _row_start(operand, rows) + member * reveal(operand.member) * operand.multiple


@triton.jit
def _class_offset(operand, index):
    if operand.dense_classes:
        return index
    else:
        return index * reveal(operand.klass) * operand.multiple


@triton.jit
def _read(pointers, mask):
    return tl.load(pointers, mask, other=0).to(tl.float32)


@triton.jit
def _write(pointers, value, mask):
    tl.store(pointers, tl.cast(value, pointers.dtype.element_ty), mask)


@triton.jit
def scalar(operand):
    if operand.data is None:
        return tl.cast(operand.value, tl.float32)
    else:
        return tl.load(operand.data).to(tl.float32)


@triton.jit
def get(operand, rows, default=0.0):
    """One number a row."""
    if operand is None:
        return tl.full(rows.live.shape, default, tl.float32)
    else:
        return _read(_row_start(operand, rows), rows.live)


@triton.jit
def put(operand, rows, value):
    if operand is not None:
        _write(_row_start(operand, rows), value, rows.live)


@triton.jit
def get_members(operand, rows):
    """One number a member; ones if the operand is absent."""
    if operand is None:
        return tl.full((rows.member.shape[0], rows.live.shape[1], 1), 1.0, tl.float32)
    else:
        return _read(_member_start(operand, rows, rows.member), rows.live & rows.is_member)


@triton.jit
def put_members(operand, rows, value):
    if operand is not None:
        _write(_member_start(operand, rows, rows.member), value, rows.live & rows.is_member)


@triton.jit
def load(operand, at):
    pointers = _member_start(operand, at.rows, at.member) + _class_offset(operand, at.index)
    return _read(pointers, at.rows.live & at.rows.is_member & at.in_row)


@triton.jit
def store(operand, at, value):
    if operand is not None:
        pointers = _member_start(operand, at.rows, at.member) + _class_offset(operand, at.index)
        _write(pointers, value, at.rows.live & at.rows.is_member & at.in_row)


@triton.jit
def load_shared(operand, at):
    """Of an operand that is the same for all members."""
    return _read(_row_start(operand, at.rows) + _class_offset(operand, at.index), at.rows.live & at.in_row)


@triton.jit
def load_for_each_member(operand, at):
    """A shared operand as a whole tile, for a sweep that loads no other.

    Triton lays values out like the loads they derive from, but heeds only loads that occupy every thread.
    Without one, it may give each thread all the classes.
    """
    pointers = _row_start(operand, at.rows) + _class_offset(operand, at.index)
    pointers, mask = tl.broadcast(pointers, at.rows.live & at.rows.is_member & at.in_row)
    return _read(pointers, mask)


@triton.jit
def store_shared(operand, at, value):
    if operand is not None:
        pointers = _row_start(operand, at.rows) + _class_offset(operand, at.index)
        _write(pointers, value, at.rows.live & at.in_row)


@triton.jit
def get_integer(operand, rows):
    return tl.load(_row_start(operand, rows), rows.live, other=0).to(tl.int64)


@triton.jit
def look_up(operand, rows, label):
    """The entry of a per-class operand at each row's label; ones if the operand is absent."""
    if operand is None:
        return get(None, rows, 1.0)
    else:
        return _read(operand.data + _class_offset(operand, label), rows.live & (label >= 0))


@triton.jit
def save(saved, rows, values):
    """Fills the first slots. The saved numbers' member stride steps from slot to slot."""
    for i in tl.static_range(len(values)):
        _write(_member_start(saved, rows, i), values[i], rows.live)


@triton.jit
def restore(saved, rows, count: tl.constexpr):
    values = ()
    for i in tl.static_range(count):
        values += (_read(_member_start(saved, rows, i), rows.live),)
    return values


@triton.jit
def save_members(saved, rows, first, values):
    for i in tl.static_range(len(values)):
        slots = rows.member * len(values) + (first + i)
        _write(_member_start(saved, rows, slots), values[i], rows.live & rows.is_member)


@triton.jit
def restore_members(saved, rows, first, count: tl.constexpr):
    slots, mask = rows.member * count + first, rows.live & rows.is_member
    values = ()
    for i in tl.static_range(count):
        values += (_read(_member_start(saved, rows, slots + i), mask),)
    return values


@triton.jit
def row_sum(rows):
    zero = tl.full(rows.live.shape, 0.0, tl.float32)
    return Sum(zero, zero)


@triton.jit
def member_sums(rows):
    zero = tl.full((rows.member.shape[0], rows.live.shape[1], 1), 0.0, tl.float32)
    return Sum(zero, zero)


@triton.jit
def accumulate(total, term):
    corrected = term - total.error
    value = total.value + corrected
    return Sum(value, tl.where(tl.abs(value) < INFINITY, (value - total.value) - corrected, 0.0))


@triton.jit
def add(total, at, terms):
    return accumulate(total, tl.sum(tl.where(at.in_row, terms, 0.0), 2, keep_dims=True))


@triton.jit
def over_members(rows, terms):
    return tl.sum(tl.where(rows.is_member, terms, 0.0), 0, keep_dims=True)


@triton.jit
def largest(at, x):
    """May or may not drop a NaN: the caller has to meet that again."""
    return tl.max(tl.where(at.in_row, x, -INFINITY), 2, keep_dims=True)


@triton.jit
def no_leader(rows):
    return get(None, rows, -INFINITY), tl.full(rows.live.shape, 0, tl.int32)


@triton.jit
def challenge(leader, step, at, x):
    """The largest value so far, and the first class that has it."""
    best, best_index = leader
    peak, lane = tl.max(tl.where(at.in_row & (x == x), x, -INFINITY), 2, return_indices=True, keep_dims=True)
    index = lane + step * x.shape[2]
    return tl.where(peak > best, peak, best), tl.where(peak > best, index, best_index)


@triton.jit
def normalised_weights(operand, rows):
    """The members' weights over their sum, and the inverse of that sum."""
    weights = get_members(operand, rows)
    if operand is None:
        total = get(None, rows, 1.0) * rows.members.to(tl.int32)
    else:
        total = over_members(rows, nan_unless(weights >= 0.0, weights))
    inverse = 1.0 / nan_unless(total < INFINITY, total)
    return weights * inverse, inverse
