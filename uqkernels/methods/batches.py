"""From what a loader yields to what a method takes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain, islice
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from . import ranks

# Batches of (x, target, ...), each passed to a method as `model(*batch)`; or dicts of the first two.
Loader = Iterable[Any]

# A loader without a length may be endless: other passes read max_steps batches, or at least this many.
STREAM_BATCHES = 100

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def map_nested(function: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """`value` with `function` applied to the leaves inside its tuples, lists and mappings."""
    if is_leaf(value):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_nested(function, item, is_leaf) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_nested(function, item, is_leaf) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value


def leaves(value: Any, is_leaf: Callable[[Any], bool] = torch.is_tensor) -> list[Any]:
    found: list[Any] = []
    map_nested(found.append, value, is_leaf)
    return found


def is_array(value: Any) -> bool:
    """Whether it is an array of numbers that is not a tensor: NumPy's, or a table of pandas."""
    if isinstance(value, Tensor) or not hasattr(value, "__array__") or isinstance(value, np.generic):
        return False
    return np.asarray(value).dtype.kind in "biuf"


def to_device(value: Any, device: torch.device) -> Any:
    """Arrays become tensors on the way."""

    def move(leaf: Any) -> Any:
        if is_array(leaf):  # The copy also serves read-only arrays and negative strides.
            leaf = torch.from_numpy(np.array(leaf, order="C"))
        elif isinstance(leaf, Tensor) and torch.is_grad_enabled() and leaf.is_inference():
            leaf = leaf.clone()  # autograd cannot save features that were cached under inference_mode
        return leaf.to(device)

    return map_nested(move, value, lambda item: hasattr(item, "to") or is_array(item))


def length_of(loader: Loader) -> float:
    """The number of batches; infinite if it is not known."""
    try:
        return len(loader) if isinstance(loader, Sized) else math.inf
    except TypeError:  # A DataLoader over an IterableDataset has a __len__ that raises.
        return math.inf


def as_batch(batch: Any, name: str) -> Sequence[Any]:
    """`(x, target, ...)` from a batch of the loader called `name`."""
    if isinstance(batch, Mapping):
        batch = _from_mapping(batch, name)
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        size = f" of length {len(batch)}" if isinstance(batch, tuple | list) else ""
        raise TypeError(
            f"{name} must yield (x, target) batches, got a {type(batch).__name__}{size}; for whole tensors "
            "pass [(x, target)], or DataLoader(TensorDataset(x, target), batch_size=64)"
        )
    x, target, *rest = batch
    if isinstance(target, list) and target and isinstance(target[0], Number):
        return x, np.array(target), *rest
    return batch


def inputs_of(batch: Any) -> Any:
    """The x of a batch that may lack a target."""
    if not isinstance(batch, Mapping):
        return batch[0] if isinstance(batch, tuple | list) else batch
    inputs = {key: value for key, value in batch.items() if key not in _TARGET_KEYS}
    return next(iter(inputs.values())) if len(inputs) == 1 and "input_ids" not in inputs else inputs


def _from_mapping(batch: Mapping[str, Any], name: str) -> tuple[Any, Any]:
    targets = [key for key in _TARGET_KEYS if key in batch]
    if len(targets) == 1 and (len(batch) == 2 or "input_ids" in batch):  # a tokenizer's output stays whole
        return inputs_of(batch), batch[targets[0]]
    raise TypeError(
        f"{name} yields dicts with the keys {list(batch)}, and a dict must hold one input and one of "
        f"{list(_TARGET_KEYS)}. Pick (x, target) in the DataLoader: "
        'collate_fn=lambda rows: default_collate([(row["image"], row["label"]) for row in rows])'
    )


def batches_on(
    device: torch.device, loader: Loader, name: str, group: ranks.Group = None
) -> Iterator[Sequence[Any]]:
    """The batches of the loader called `name`, checked and moved to `device`. Some rank must have one."""
    batches = iter(loader)
    first = list(islice(batches, 1))
    if not ranks.count(bool(first), device, group):
        raise ValueError(f"{name} yielded no batches; it must be non-empty and iterable more than once")
    if first and _is_one_row(as_batch(first[0], name), loader):
        raise TypeError(
            f"{name} yields single rows, not batches; wrap it in DataLoader({name}, batch_size=64)"
        )
    for batch in chain(first, batches):
        yield to_device(as_batch(batch, name), device)


def _is_one_row(batch: Sequence[Any], loader: Loader) -> bool:
    """A `Dataset` may hold whole batches, so the shapes have to tell."""
    x, target = batch[:2]
    if isinstance(target, Number) or getattr(target, "shape", None) == ():
        return True
    shapes = [getattr(part, "shape", None) for part in (x, target)]
    is_indexed = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
    return is_indexed and shapes[0] is not None and shapes[1] is not None and shapes[0][:1] != shapes[1][:1]
