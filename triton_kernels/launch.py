"""From the description of a pass to its kernels, their grids and their arguments."""

from __future__ import annotations

import math
from collections import namedtuple
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import triton.language as tl
from torch import Tensor
from triton import cdiv
from triton.backends.compiler import GPUTarget

from . import losses, schedule
from .all import find
from .arguments import Number, Operand, Reduction, Saved, Setup, Sizes, encode

if TYPE_CHECKING:
    from ..runtime import layout
    from ..runtime.declaration import Value

INTERPRETER_TARGET = GPUTarget("cuda", 90, 32)  # it runs the tiles of this card
_AXES = ("dim", "member_dim", "output_dim")
# AMD counts a grid's threads in 32 bits, and a program has up to 256.
_MOST_PROGRAMS = {"cuda": 2**31 - 1, "hip": 2**24 - 1}


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, int]


@cache
def _tuple_type(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields)


def _layout_of(call: layout.Call) -> schedule.Layout:
    first = cast("layout.View", call.inputs[0])
    views = [view for x, view in zip(call.op.inputs, call.inputs, strict=True) if view and x.axes.has_rows]
    sizes = [view.dtype.itemsize for view in views if view.dtype and view.per_class]
    strides = (first.rows, first.member, first.klass)
    return schedule.Layout(call.rows, call.members, call.classes, *strides, sizes[0], sum(sizes))


def _choose_schedule(call: layout.Call, shape: schedule.Layout) -> schedule.Schedule:
    if call.op.pointwise:
        return schedule.for_points(shape)
    return schedule.for_rows(shape, call.op.light)


def _inner_last(values: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*values[:axis], *values[axis + 1 :], values[axis])


def _addressing(view: layout.View, tile: schedule.Schedule, shape: schedule.Layout) -> tuple[Any, ...]:
    """An Operand's fields after `data`."""
    outer, middle, inner = _inner_last(view.rows, tile.axis)
    dense_rows = bool(tile.row_multiple) and inner == 1
    dense_classes = not tile.row_multiple and view.per_class and (view.klass == 1 or shape.classes == 1)
    strides = (outer, middle, 0 if dense_rows else inner, view.member, 0 if dense_classes else view.klass)
    multiple = 1
    if (dense_rows or dense_classes) and not tile.peeled:
        multiple = math.gcd(tile.row_multiple or tile.vector, *strides)
    skews = [mine - first for mine, first in zip(view.rows, shape.row_strides, strict=True)]
    peeled = tile.peeled and dense_classes and math.gcd(view.member, *skews) % tile.vector == 0
    encoded = [encode(stride // multiple) for stride in (*strides, strides[-1] * tile.lanes * tile.vector)]
    return (*encoded, *map(tl.constexpr, (multiple, dense_rows, dense_classes, peeled)))


def _options(call: layout.Call) -> dict[str, Any]:
    """Floats are arguments. All else is compiled in, except the axes, which only the strides depend on."""
    return {
        option.name: float(value) if option.type == "float" else tl.constexpr(value)
        for option, value in zip(call.op.options, call.options.values(), strict=True)
        if option.name not in _AXES
    }


def _operand(value: Value, addressing: tuple[Any, ...] | None) -> Operand | Number | None:
    if addressing is None:
        return None
    if not isinstance(value, Tensor):
        return Number(float(cast(float, value)))
    if not value.data_ptr():
        raise ValueError("an input's storage has been freed")
    return Operand(value, *addressing)


class Pass:
    """All that depends only on shapes, strides, dtypes and options is worked out once."""

    def __init__(self, call: layout.Call, target: GPUTarget) -> None:
        op, shape = call.op, _layout_of(call)
        self.schedule = tile = _choose_schedule(call, shape)
        self.grid = schedule.grid(tile, shape)
        if self.grid[0] > (most := _MOST_PROGRAMS[target.backend]):
            raise ValueError(f"{math.prod(call.rows)} rows need more than {most} Triton programs")
        self._backward = bool(call.gradients)
        self._kernel = find(f"{op.name}_{'backward' if self._backward else 'forward'}")
        setup = find(f"{op.name}_setup")
        self._setup: Setup = setup(call) if setup else Setup()
        self._options = schedule.compiler_options(tile, target, self._setup.needs_every_register)
        self._reduction = call.options.get("reduction", "none")

        views = (*call.inputs, *call.outputs, *call.gradients)
        self._addressing = [view and _addressing(view, tile, shape) for view in views]
        self._inputs = _tuple_type("Inputs", tuple(x.name for x in op.inputs))
        self._outputs = _tuple_type("Outputs", (*(y.name for y in op.outputs), "workspace"))
        self._bounds = len(op.inputs), len(op.inputs) + len(op.outputs)

        self._planes = _addressing(call.saved, tile, shape)
        self._factor_index = encode(call.stats_per_row * math.prod(call.rows))
        self._stats = [
            tl.constexpr(",".join(names))
            for names in (op.row_stat_names, op.enabled_member_stats(call.options))
        ]

        fields = {**self._sizes(call, shape)._asdict(), **_options(call), **self._setup.constants}
        self._call = _tuple_type("Call", tuple(fields))(**fields)

    def launches(self, values: Sequence[Value]) -> list[Launch]:
        """`values` are the inputs, the outputs, the gradients and the saved statistics."""
        operands: list[Any] = list(map(_operand, values, self._addressing))
        first_output, first_gradient = self._bounds
        x, outputs = self._inputs._make(operands[:first_output]), operands[first_output:first_gradient]
        stats, setup = cast(Tensor, values[-1]), self._setup
        saved = None
        if stats.numel():
            saved = Saved(Operand(stats, *self._planes), self._factor_index, *self._stats)
        if self._backward:
            dy, dx = self._outputs(*outputs, None), self._inputs._make(operands[first_gradient:])
            return [Launch(self._kernel, self.grid, (x, dy, dx, saved, self._call), self._options)]

        programs, workspace = self.grid[0] * self.grid[1], None
        if self._reduction != "none":
            sizes = encode(programs), self._factor_index, tl.constexpr(self._reduction == "mean")
            outputs[0] = Reduction(stats.new_empty(2 * programs), outputs[0].data, stats, *sizes)
        if setup.workspace:
            workspace = stats.new_empty(setup.workspace * programs * self.schedule.rows)
        arguments = (x, self._outputs(*outputs, workspace), saved, self._call)
        launches = [Launch(setup.measure, self.grid, arguments, self._options)] if setup.measure else []
        grid = self.grid[:1] if setup.finishes else self.grid
        launches.append(Launch(self._kernel, grid, arguments, self._options))
        if self._reduction != "none" and not setup.finishes:
            launches.append(Launch(losses.write_total, (1,), (outputs[0],), {"num_warps": 8}))
        return launches

    def _sizes(self, call: layout.Call, shape: schedule.Layout) -> Sizes:
        tile = self.schedule
        _, middle, inner = _inner_last(call.rows, tile.axis)
        inner_multiple, class_multiple = tile.row_multiple or 1, 1 if tile.peeled else tile.vector
        steps = cdiv(call.classes // tile.vector * tile.vector, tile.classes)
        row_strides = tuple(map(encode, _inner_last(shape.row_strides, tile.axis)))
        given = [x.name for x, view in zip(call.op.inputs, call.inputs, strict=True) if view]
        return Sizes(
            middle=encode(middle),
            inner=encode(inner // inner_multiple),
            members=encode(call.members),
            classes=encode(call.classes // class_multiple),
            splits=encode(self.grid[1]),
            steps=encode(steps) if call.op.pointwise else steps,
            class_count=float(call.classes),
            log_classes=math.log(call.classes),
            log_members=math.log(call.members),
            peel_strides=row_strides if tile.peeled else None,
            parts=tl.constexpr(2 if tile.peeled else 1),
            inner_multiple=tl.constexpr(inner_multiple),
            class_multiple=tl.constexpr(class_multiple),
            tile_unroll=tl.constexpr(tile.unroll),
            tile_members=tl.constexpr(tile.members),
            tile_rows=tl.constexpr(tile.rows),
            tile_lanes=tl.constexpr(tile.lanes),
            tile_vector=tl.constexpr(tile.vector),
            most_splits=tl.constexpr(tile.most_splits),
            inputs=tl.constexpr(",".join(given)),
        )
