"""One call of an op on `DTensor`s: from its inputs to this rank's parts, and from its results back."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._warnings import warn
from ...reference.rows import nan_unless
from ...runtime.backends.reference import wants_float64
from ...runtime.backends.selection import requested
from ...runtime.declaration import Axes, Kind, Op, Operand, Options, is_dtensor
from ...runtime.dispatch import as_tensor_on, can_read, check_and_warn, is_reference
from ...runtime.geometry import Geometry
from ..chunked import ChunkedLogits, Members, check_axes, stack_members, valid_count
from ..linear_logits import LinearLogits
from .layout import AxisMap, Layout, split_of
from .shard import ClassShard, requires_grad


class ShardedCall:
    """Checks the call, and takes this rank's part of it.

    Attributes:
        arguments: the local inputs and the options, by name. Members come first and classes last.
        shard: None if this rank has whole rows. If not, `arguments` hold its classes of each row.
    """

    def __init__(
        self, op: Op, inputs: tuple, options: Options, *, has_chain_rule: bool, skips: str = ""
    ) -> None:
        """`skips` names an input that is there only for the checks."""
        stand_ins = tuple(
            [
                x._stand_in() if isinstance(x, ChunkedLogits) and operand.axes is Axes.ALL else x
                for operand, x in zip(op.inputs, inputs, strict=True)
            ]
        )
        check_and_warn(op, stand_ins, options)
        self.stand_in = stand_ins[0]
        self._op, self._geometry = op, Geometry.of(op, stand_ins, options)
        geometry, named, device = self._geometry, op.named_options(options), stand_ins[0].device
        check_axes(op, inputs, named, len(geometry.shape))
        members = [] if geometry.member_axis is None else [geometry.member_axis]
        self._order = [*members, *geometry.row_axes, *geometry.class_axes]
        if op.pointwise:
            self._order.sort()
        else:
            named |= {"dim": -1} | ({"member_dim": 0} if members else {})

        self._given, stored = self._layout_of(inputs)
        backend = requested(torch.compiler.is_compiling())
        fused = not is_reference(backend, device, wants_float64(op, stand_ins))
        self._layout, self.shard = self._given, None
        if has_chain_rule and fused:
            (axis,) = geometry.class_axes
            self.shard = ClassShard.of(
                self._given, axis, stored, geometry.shape[axis], len(geometry.row_axes)
            )
        self._layout = self._workable_layout()
        self._stored = stored

        self._is_admitted: Tensor | None = None
        self._complaint = ""
        self.arguments: dict[str, Any] = named
        for operand, x, stand_in in zip(op.inputs, inputs, stand_ins, strict=True):
            if operand.name == skips:
                x = None
            elif isinstance(stand_in, Tensor):
                x = self._local_input(operand, x, geometry.axes_given(operand, stand_in))
            elif operand.axes is Axes.SCALAR and torch.compiler.is_compiling():
                x = as_tensor_on(device, x)
            self.arguments[operand.name] = x

    def _layout_of(self, inputs: tuple) -> tuple[Layout, int]:
        """That of the logits, and how many classes they store. Of two sides, one that is split decides."""
        pairs = list(zip(self._op.inputs, inputs, strict=True))
        mesh, rank = _mesh_of(pairs), len(self._geometry.shape)
        best: Any = None
        for operand, value in pairs:
            is_shared = isinstance(value, Tensor) and value.dim() < rank
            for x in _members(value) if operand.axes is Axes.ALL and not is_shared else ():
                axes = list(range(rank - x.ndim, rank))  # a member lacks the first
                split, stored = _split_of_logits(x, axes, mesh)
                preference = 2 * any(axis is not None for axis in split) + requires_grad(x)
                if best is None or preference > best[0]:
                    best = preference, split, stored
        _, split, stored = best
        return Layout(mesh, split), stored or math.prod(self._geometry.shape_of(Axes.CLASS))

    def _workable_layout(self) -> Layout:
        """Ranks that share out an axis which the kernel needs whole take rows in its place."""
        geometry, given = self._geometry, self._given
        if self._op.pointwise:  # a norm may span all the points
            has_norms = any(option.name == "normalize" for option in self._op.options)
            return Layout(given.mesh, [None] * len(given.split)) if has_norms else given
        longest = None
        for axis in geometry.row_axes:
            if longest is None or geometry.shape[axis] > geometry.shape[longest]:
                longest = axis
        kept = [None, *geometry.row_axes, *(geometry.class_axes if self.shard else ())]
        return Layout(
            given.mesh,
            [a if a in kept or given.mesh.size(i) == 1 else longest for i, a in enumerate(given.split)],
        )

    def _local_input(self, operand: Operand, x: Any, axes: Axes) -> Any:
        own = self._geometry.axes(axes)
        if isinstance(x, Members):
            members = [self._local_logits(member, own[1:]) for member in x.members]
            return stack_members([self._reordered(m, own[1:]) for m in members], 0)
        if isinstance(x, LinearLogits):
            return self._local_logits(x, own)
        if operand.kind is not Kind.DIFFERENTIABLE:
            x = x.detach()
        elif not (axes.has_rows and axes.has_classes):  # the ranks' gradients are summed before any rounding
            x = x.to(torch.promote_types(x.dtype, torch.float32))
        if axes.has_classes and (axes.has_rows or operand.kind is Kind.DIFFERENTIABLE):
            return self._reordered(self._local_logits(x, own), own)
        if operand.kind is Kind.LABEL:
            return self.labels(operand.name, self.local(x, axes))
        return self.local(x, axes)

    def _local_logits(self, x: Any, axes: list[int]) -> Any:
        if isinstance(x, LinearLogits):
            return x._map(
                lambda hidden: self._layout.to_local(hidden, [*axes[:-1], None]),
                lambda weight: self._local_classes(weight, [axes[-1], None][: weight.ndim]),
            )
        return self._layout.to_local(x, axes) if self._op.pointwise else self._local_classes(x, axes)

    def _local_classes(self, x: Tensor, axes: AxisMap) -> Tensor:
        (axis,) = self._geometry.class_axes
        dim, shard = axes.index(axis), self.shard
        start, size = (0, self._geometry.shape[axis]) if shard is None else (shard.start, shard.size)
        if shard is None or (x.shape[dim] == self._stored and (is_dtensor(x) or x.requires_grad)):
            x, start = self._layout.to_local(x, axes), 0
        else:  # it is whole already, or is cut in other places
            x = self._layout.to_local(x, [None if a == axis else a for a in axes])
        return x if x.shape[dim] == size else x.narrow(dim, start, size)

    def _reordered(self, x: Tensor, axes: list[int]) -> Tensor:
        order = [axes.index(a) for a in self._order if a in axes]
        return x if order == sorted(order) else x.permute(order)

    def _whole_rows(self, axes: Axes) -> AxisMap:
        classes = () if self._op.pointwise else self._geometry.class_axes
        return [None if a in classes else a for a in self._geometry.axes(axes)]

    def local(self, x: Tensor, axes: Axes, *, is_shared: bool = False) -> Tensor:
        """This rank's rows of a tensor, with all that they hold along the class axis.

        With `is_shared`, the ranks of a row all do the same with it, and so each finds its whole gradient.
        """
        layout = self._layout
        if is_shared:
            layout = Layout(
                layout.mesh, [None if a in self._geometry.class_axes else a for a in layout.split]
            )
        return self._reordered(layout.to_local(x, self._whole_rows(axes)), self._geometry.axes(axes))

    def labels(self, name: str, target: Tensor) -> Tensor:
        """Local ids, all in range. A row with one that was not will be NaN.

        To raise, as a plain call on the CPU does, would leave the other ranks waiting in a collective.
        """
        target, (classes,) = target.long(), self._geometry.shape_of(Axes.CLASS)
        ignore_index = self.arguments["ignore_index"]
        is_bad = ((target < 0) | (target >= classes)) & (target != ignore_index)
        self._is_admitted = ~(is_bad if target.dim() == len(self._geometry.row_axes) else is_bad.any(-1))
        if can_read(target) and is_bad.any():
            self._complaint = (
                f"a label is out of range, so its row is NaN: {name} holds {target[is_bad][0].item()}, "
                f"which is neither a class in [0, {classes}) nor ignore_index ({ignore_index})"
            )
        if self.shard is not None:
            self.shard.is_admitted = self._is_admitted
        return target.masked_fill(is_bad, 0)

    def inputs(self) -> tuple:
        return tuple([self.arguments[operand.name] for operand in self._op.inputs])

    def options(self, **changed: Any) -> Options:
        return tuple([(self.arguments | changed)[option.name] for option in self._op.options])

    def result(self, x: Tensor, axes: Axes, *, has_ids: bool = False) -> Tensor:
        """A local result as a `DTensor`. With `has_ids`, its class axis runs over some ids of each row."""
        if self.shard is not None and x.is_floating_point():
            x = x.float()
        if self._is_admitted is not None and x.is_floating_point():
            x = nan_unless(self._is_admitted.unsqueeze(-1) if axes.has_classes else self._is_admitted, x)
        own = self._geometry.axes(axes)
        order = [a for a in self._order if a in own]
        x = x if order == own else x.permute([order.index(a) for a in own])
        layout_axes = self._whole_rows(axes) if has_ids else own
        return self._layout.from_local(x, layout_axes, self._geometry.shape, like=self._given)

    def reduced(self, loss: Tensor) -> Tensor:
        """The sum or mean over all ranks' rows, as a replicated `DTensor`, from this rank's sum."""
        if self._is_admitted is not None:
            loss = nan_unless(self._is_admitted.all(), loss)
        dtype = torch.float32 if self.shard is not None else loss.dtype
        mean = self.arguments["reduction"] == "mean"
        sums = torch.stack([loss.double(), self._count().double()] if mean else [loss.double()])
        axes = self._order if self._op.pointwise else self._geometry.row_axes
        if mesh_dims := self._layout.mesh_dims(axes):
            sums = self._layout.all_gather(sums, mesh_dims).sum(0)
        total = sums[0] / torch.where(sums[1] == 0, torch.inf, sums[1]).detach() if mean else sums[0]
        return self.replicated(total.to(dtype))

    def replicated(self, loss: Tensor) -> Tensor:
        return self._layout.from_local(loss, [], (), like=self._layout)

    def _count(self) -> Tensor:
        first, *others = self.inputs()
        first = self.arguments["q_logits"] if first is None else first
        rows = first.shape if self._op.pointwise else first.shape[:-1]
        classes = (1,) if self._op.pointwise else self._geometry.shape_of(Axes.CLASS)
        stand_in = torch.empty((), device=first.device).expand(*rows, *classes)
        return valid_count(self._op, (stand_in, *others), self.arguments)

    def finish(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """The op's results from the local ones. A loss may come for each row, or summed."""
        if self.arguments.get("reduction", "none") == "none":
            declared = zip(self._op.outputs, outputs, strict=False)
            results = [self.result(x, operand.axes) for operand, x in declared]
        else:
            results = [self.reduced(outputs[0].sum())]
        self.warn_of_bad_labels()
        return results

    def warn_of_bad_labels(self) -> None:
        """After the last collective, since a filter may make it an error."""
        if self._complaint:
            warn(self._complaint)


def _mesh_of(inputs: Sequence[tuple[Operand, Any]]) -> Any:
    meshes = [
        (operand.name, x.device_mesh) for operand, value in inputs for x in _tensors(value) if is_dtensor(x)
    ]
    first_name, mesh = meshes[0]
    for name, other in meshes[1:]:
        if other != mesh:
            raise ValueError(f"{name} is on {other}, but {first_name} is on {mesh}")
    return mesh


def _split_of_logits(x: Any, axes: list[int], mesh: Any) -> tuple[list[int | None], int | None]:
    """A weight's split comes before that of the hidden states. Only a weight may store more classes."""
    if not isinstance(x, LinearLogits):
        return split_of(x, axes, mesh), None
    of_weight, of_hidden = (
        split_of(x.weight, [axes[-1], None], mesh),
        split_of(x.hidden, [*axes[:-1], None], mesh),
    )
    pairs = zip(of_weight, of_hidden, strict=True)
    return [rows if classes is None else classes for classes, rows in pairs], x.weight.shape[0]


def _members(x: Any) -> Sequence[Any]:
    return x.members if isinstance(x, Members) else () if x is None else (x,)


def _tensors(value: Any) -> list[Any]:
    return [t for x in _members(value) for t in (x._tensors() if isinstance(x, LinearLogits) else (x,))]
