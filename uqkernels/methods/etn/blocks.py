"""ETN's members for a batch, in blocks of rows that the mixture ops can take."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .posterior import Transforms
from .settings import Settings

# A vector or a matrix stores its members' logits. Above this many logits, the rows then go in blocks.
_BLOCKING_THRESHOLD = 1 << 21
_BLOCKS = 16
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class Block:
    """Rows with equally many classes, and their members in the form that the mixture ops take."""

    rows: slice | Tensor
    classes: Tensor | None  # [rows, classes that they have], or None for all
    logits: Tensor
    options: dict[str, Any]


def blocks_of(logits: Tensor, transforms: Transforms, settings: Settings, scalar: bool) -> Iterator[Block]:
    def block(rows: slice | Tensor, classes: Tensor | None) -> Block:
        z = logits[rows] if classes is None else logits[rows].gather(1, classes)
        if scalar:
            fused = {"member_scale": transforms.diagonal[rows, :, 0], "center": settings.center}
            return Block(rows, classes, z.unsqueeze(1), fused)
        if settings.center:  # before the transform, so not the ops' own
            z = z - z.mean(1, keepdim=True, dtype=torch.promote_types(z.dtype, torch.float32))
        if classes is None:
            return Block(rows, None, transforms.apply(z, rows), {})
        members = transforms.apply(z.new_zeros(len(z), logits.shape[1]).scatter(1, classes, z), rows)
        return Block(rows, classes, members.take_along_dim(classes.unsqueeze(1), dim=2), {})

    if torch.compiler.is_exporting():
        # One program serves every batch, so it can neither count blocks nor sort rows by their width.
        if not settings.assume_finite:
            logits = logits.masked_fill(logits == -torch.inf, torch.nan)
        yield block(ALL_ROWS, None)
    elif not (settings.assume_finite or logits.numel() == 0 or logits.amin() > -torch.inf):
        present = ~logits.isneginf()
        counts = present.sum(1)
        for count in counts.unique().tolist():
            if count == 0:
                raise ValueError("logits has a row that is -inf throughout")
            rows = (counts == count).nonzero()[:, 0]
            yield block(rows, present[rows].nonzero()[:, 1].view(-1, count))
    elif scalar or logits.numel() <= _BLOCKING_THRESHOLD:
        yield block(ALL_ROWS, None)
    else:
        size = -(-len(logits) // _BLOCKS)
        for start in range(0, len(logits), size):
            yield block(slice(start, start + size), None)


def paste(merged: dict[str, Tensor], scores: dict[str, Tensor], block: Block, shape: torch.Size) -> None:
    """Write a block's scores into those of the whole batch; an absent class keeps a probability of 0."""
    for name, values in scores.items():
        if name not in merged:
            merged[name] = values.new_zeros(shape[: values.ndim])
        if name == "probs" and block.classes is not None:
            values = values.new_zeros(len(values), shape[1]).scatter(1, block.classes, values)
        merged[name][block.rows] = values
