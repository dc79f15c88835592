"""This rank's classes of each row, and the three things that a chain rule does with them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...reference.rows import nan_unless
from ...runtime.backends.selection import requested
from ..chunked import ChunkedLogits
from ..chunks import Job, members_of, rows_per_chunk
from . import sweeps
from .layout import Layout

Columns = dict[str, Tensor]  # each has a number, or a few, for each row


class ClassShard:
    """A chain rule measures it, gathers all shards' numbers, and links its results to a backward kernel.

    Attributes:
        start, size: of its range of the classes.
        sizes: of all the shards that are not empty.
        index: its place among those. An empty shard takes another's, and nothing comes of its work.
        is_admitted: the rows that are to be NaN on every rank are false here, if there can be any.
    """

    def __init__(self, layout: Layout, axis: int, sizes: list[int], index: int, row_axes: int) -> None:
        self._layout, self._mesh_dims, self._row_axes = layout, layout.mesh_dims([axis]), row_axes
        self._ranks = [rank for rank, size in enumerate(sizes) if size > 0]
        self.start, self.size, self.classes = sum(sizes[:index]), sizes[index], sum(sizes)
        self.sizes = [sizes[rank] for rank in self._ranks]
        self.index = self._ranks.index(index) if index in self._ranks else 0
        self.is_admitted: Tensor | None = None

    @staticmethod
    def of(layout: Layout, axis: int, stored: int, classes: int, row_axes: int) -> "ClassShard | None":
        """The first `classes` of the `stored` ones count. None if one rank has them all."""
        sizes, index = layout.sizes(axis, stored)
        sizes = [max(0, min(size, classes - sum(sizes[:rank]))) for rank, size in enumerate(sizes)]
        return ClassShard(layout, axis, sizes, index, row_axes) if sizes[0] < classes else None

    def holds(self, ids: Tensor) -> Tensor:
        return (ids >= self.start) & (ids < self.start + self.size)

    def stored_if_small(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Makes logits that fit into one chunk now, so that no sweep has to make them again."""
        chunked = {name: x for name, x in arguments.items() if isinstance(x, ChunkedLogits)}
        if not chunked or self.size == 0:
            return arguments
        job = self._job("", chunked, {}, ())
        rows = 1
        for length in job.projections[0].shape[:-1]:
            rows *= length
        if rows > rows_per_chunk(job, with_gradients=True):
            return arguments
        return arguments | {name: x.materialize() for name, x in chunked.items()}

    def _job(self, name: str, rows: Mapping[str, Any], shared: Mapping[str, Any], options: tuple) -> Job:
        inputs = [
            x._parts() if isinstance(x, ChunkedLogits) else x for x in [*rows.values(), *shared.values()]
        ]
        per_row = (True,) * len(rows) + (False,) * len(shared)
        options = ((*rows, *shared), self._row_axes, *options)
        return Job(
            name, tuple(inputs), per_row, options, False, None, requested(torch.compiler.is_compiling())
        )

    def measure(
        self,
        step: Callable,
        widths: Mapping[str, int],
        rows: Mapping[str, Any],
        shared: Mapping[str, Any],
        *,
        copies: bool = False,
    ) -> Columns:
        """What `step(**rows, **shared)` returns under the names of `widths`, in float64, without gradients.

        Args:
            widths: how many numbers each column has for a row; 0 for one number and no axis.
            rows: the arguments whose leading axes run over the rows, the logits first.
            copies: whether the step makes temporaries of the logits' size. It then gets blocks of rows.
        """
        job = self._job(step.__name__, rows, shared, (copies, tuple(widths), tuple(widths.values())))
        return dict(zip(widths, sweeps.measure(job), strict=True))

    def link(
        self,
        step: Callable,
        values: Columns,
        rows: Mapping[str, Any],
        shared: Mapping[str, Any],
        *,
        copies: bool = False,
    ) -> Columns:
        """The same `values`, with a backward pass that calls `step(**rows, **shared, upstream=, grads=)`.

        `upstream` has the gradients of the values. `grads` has a buffer for each argument that needs one.
        """
        job = self._job(step.__name__, rows, shared, (copies, tuple(values), ()))
        return dict(zip(values, sweeps.link(job, list(values.values())), strict=True))

    def gather(self, columns: Columns, dtype: torch.dtype = torch.float32) -> Columns:
        """Every shard's, in float64 along a new last axis. They travel in `dtype`, in one collective."""
        wide = [x if x.dim() > self._row_axes else x.unsqueeze(-1) for x in columns.values()]
        packed = torch.cat([x.to(dtype) for x in wide], -1)
        if self.is_admitted is not None:
            packed = nan_unless(self.is_admitted.unsqueeze(-1), packed)
        table = self._layout.all_gather(packed, self._mesh_dims)
        if len(self._ranks) < table.shape[0]:
            table = torch.stack([table[rank] for rank in self._ranks])
        parts = table.movedim(0, -1).double().split([x.shape[-1] for x in wide], -2)
        return {
            name: part if x.dim() > self._row_axes else part.squeeze(-2)
            for (name, x), part in zip(columns.items(), parts, strict=True)
        }

    def sum_gradient(self, x: Tensor) -> Tensor:
        return self._layout.sum_gradient(x, self._mesh_dims)

    def is_own(self, like: Tensor) -> Tensor:
        """True at this shard's place in a gathered column."""
        return torch.arange(len(self.sizes), device=like.device) == self.index


def requires_grad(x: Any) -> bool:
    parts = members_of(x._parts()) if isinstance(x, ChunkedLogits) else (x,)
    return any(part.requires_grad for part in parts)


def pick(columns: Mapping[str, Any], names: str) -> dict[str, Any]:
    return {name: columns[name] for name in names.split()}


def scalars(names: str) -> dict[str, int]:
    """The `widths` of columns that have one number for each row."""
    return {name: 0 for name in names.split()}  # noqa: C420 (torch.compile does not trace dict.fromkeys)
