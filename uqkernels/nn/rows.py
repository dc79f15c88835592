"""Feature vectors, sequences and maps, and their labels, as plain rows."""

from typing import Any

import torch
from torch import Tensor

from .._warnings import warn
from ..runtime.checks import check_axis, check_tensor


def features_last(features: Tensor, size: int, dim: int, name: str = "features") -> Tensor:
    """A view `[N, ..., size]` of features that have that `size` along `dim`."""
    check_tensor(name, features)
    check_axis("dim", dim, name, features)
    shape = features.shape
    if features.ndim < 2 or dim % features.ndim == 0 or shape[dim] != size:
        hint = "; a feature map needs dim=1" if features.ndim > 2 and shape[1] == size else ""
        raise ValueError(f"{name} must be a batch with size {size} along dim={dim}, got {list(shape)}{hint}")
    # A tracer would turn the comparison into a limit on the map's height.
    if features.ndim > 3 and dim == -1 and not torch.compiler.is_compiling() and shape[1] == size:
        warn(
            f"the features may lie along axis 1 of {list(shape)}, and dim=-1 reads the last. Pass dim=1, or "
            f"dim={features.ndim - 1} if they are last."
        )
    return features.movedim(dim, -1)


def one_a_row(name: str, values: Any, rows: torch.Size, dim: int) -> Tensor:
    """`values` in the shape `rows`. A map of them may have an axis of size 1 where the features were."""
    values = values if isinstance(values, Tensor) else torch.as_tensor(values)
    if len(rows) > 1 and values.ndim == len(rows) + 1 and values.shape[dim] == 1:
        values = values.squeeze(dim)
    if values.shape != rows:
        raise ValueError(f"{name} must have shape {list(rows)}, one for each row, got {list(values.shape)}")
    return values


class RowSample:
    """A uniform sample of at most `limit` of the rows that are added, drawn with a generator of its own."""

    def __init__(self, empty: Tensor, limit: int) -> None:
        self.limit, self.generator = limit, torch.Generator().manual_seed(0)
        self.blocks, self.keys, self.size = [empty], [torch.empty(0, device="cpu")], 0

    def add(self, rows: Tensor) -> None:
        self.blocks.append(rows)
        self.keys.append(torch.rand(len(rows), generator=self.generator, dtype=torch.float64, device="cpu"))
        self.size += len(rows)
        if self.size > 2 * self.limit:
            self.rows()

    def rows(self) -> Tensor:
        rows, keys = torch.cat(self.blocks), torch.cat(self.keys)
        if len(keys) > self.limit:
            keys, chosen = keys.topk(self.limit, sorted=False)
            rows = rows[chosen]
        self.blocks, self.keys, self.size = [rows], [keys], len(keys)
        return rows
