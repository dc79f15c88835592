"""The shapes of one call's operands. Works on symbolic sizes too, since it also serves tracing."""

from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .kernels import Axes, Kernel, Kind, Operand, Options, Value


class Geometry(NamedTuple):
    """The full shape, and which of its axes run over rows, members and classes.

    A pointwise kernel has a row for each index of `output_dim`; all its other axes are class axes.
    """

    shape: tuple[int, ...]
    row_axes: tuple[int, ...]
    member_axis: int | None
    class_axes: tuple[int, ...]

    @staticmethod
    def of(kernel: Kernel, inputs: tuple[Value, ...], options: Options) -> "Geometry":
        shape = list(cast(Tensor, inputs[0]).shape)
        rank = len(shape)
        if kernel.pointwise:
            rows = () if options[0] is None else (options[0] % rank,)
            return Geometry(tuple(shape), rows, None, tuple([a for a in range(rank) if a not in rows]))
        class_axis = options[0] % rank
        member_dim = kernel.named_options(options).get("member_dim")
        member_axis = None if member_dim is None else member_dim % rank
        member_scale = kernel.named_inputs(inputs).get("member_scale")
        if member_axis is not None and isinstance(member_scale, Tensor) and member_scale.dim() == rank - 1:
            shape[member_axis] = member_scale.shape[member_axis - (member_axis > class_axis)]
        row_axes = tuple([a for a in range(rank) if a != class_axis and a != member_axis])
        return Geometry(tuple(shape), row_axes, member_axis, (class_axis,))

    @property
    def rows(self) -> int:
        count = 1
        for axis in self.row_axes:
            count *= self.shape[axis]
        return count

    @property
    def members(self) -> int:
        return 1 if self.member_axis is None else self.shape[self.member_axis]

    def axes(self, which: Axes) -> list[int]:
        rows, members, classes = which.value
        return [
            axis
            for axis in range(len(self.shape))
            if (rows if axis in self.row_axes else members if axis == self.member_axis else classes)
        ]

    def shape_of(self, which: Axes) -> tuple[int, ...]:
        return tuple([self.shape[axis] for axis in self.axes(which)])

    def axes_given(self, operand: Operand, tensor: Tensor) -> Axes:
        """Which of an input's two permitted shapes `tensor` claims to have, going by its rank."""
        if operand.shared_axes is None or tensor.dim() == len(self.axes(operand.axes)):
            return operand.axes
        return operand.shared_axes


def returned_outputs(kernel: Kernel, options: Options) -> tuple[Operand, ...]:
    with_probs = kernel.named_options(options).get("return_probs", False)
    return tuple([operand for operand in kernel.outputs if with_probs or not operand.optional])


def empty_outputs(kernel: Kernel, geometry: Geometry, first: Tensor, options: Options) -> list[Tensor]:
    """The outputs, then the saved numbers. An output with classes is laid out as the first input is."""
    reduced = kernel.named_options(options).get("reduction", "none") != "none"
    # Not new_empty, which on a meta tensor runs slow Python and imports SymPy.
    empty = partial(torch.empty, device=first.device)
    outputs = []
    for operand in returned_outputs(kernel, options):
        dtype = torch.int64 if operand.kind is Kind.LABEL else torch.float32
        if reduced or operand.axes in (Axes.ROW, Axes.ROW_MEMBER):
            outputs.append(empty(() if reduced else geometry.shape_of(operand.axes), dtype=dtype))
        else:
            model = first if geometry.member_axis is None else first.select(geometry.member_axis, 0)
            outputs.append(torch.empty_like(model, dtype=dtype))
    # Each backend arranges its slots as it likes; a reduction appends the factor of the mean.
    slots = kernel.row_slots + kernel.member_slots * geometry.members
    return [*outputs, empty((slots * geometry.rows + int(reduced),), dtype=torch.float32)]
