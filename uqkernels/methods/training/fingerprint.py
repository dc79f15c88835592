"""Telling one data set from another, such as two folds, whatever the order of the batches."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from ..batches import Loader, as_batch, is_array, leaves, to_device

_SAMPLED_ROWS = 64
_COLUMNS = 1024
# Features that are computed anew for each run may differ in their last digits, which a hash would refuse.
_TOLERANCE = 1e-4
_OVER_ALL_ROWS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)

# For "inputs" and "targets", evenly spaced order statistics of a fixed projection of the rows.
Fingerprint = dict[str, list[float]]


def fingerprint(loader: Loader | None, name: str) -> Fingerprint:
    """Of all the batches in a list, or of a few rows of a `DataLoader`. Other loaders are not read."""
    if isinstance(loader, list | tuple):
        return _summary(loader, name)
    if not isinstance(loader, data.DataLoader) or not (indices := row_indices(loader)):
        return {}
    rows, size = _evenly_spaced(indices), loader.batch_size or 1
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]

    def read() -> Fingerprint:
        # In a worker if the loader uses any: a data set may open files that must not be inherited.
        sample = data.DataLoader(
            loader.dataset,
            batch_sampler=batches,
            collate_fn=loader.collate_fn,
            num_workers=min(loader.num_workers, 1),
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
        with _seeded():
            return _summary(sample, name)

    # An augmentation with a generator of its own gives other rows each time.
    first, second = read(), read()
    return {part: values for part, values in first.items() if values == second.get(part)}


def changed_parts(saved: Fingerprint, current: Fingerprint) -> list[str]:
    return [part for part in current if part in saved and not _is_near(saved[part], current[part])]


def row_indices(loader: data.DataLoader[Any]) -> Sequence[int] | None:
    """The rows that the loader draws from, in order, if its sampler is one of torch's or a list."""
    if type(loader.batch_sampler) is not data.BatchSampler:
        return None
    sampler: Any = loader.batch_sampler.sampler
    if type(sampler) in _OVER_ALL_ROWS:
        return range(len(loader.dataset))  # type: ignore[arg-type]
    if isinstance(sampler, data.SubsetRandomSampler):
        sampler = sampler.indices
    if isinstance(sampler, Tensor | np.ndarray):
        sampler = sampler.tolist()
    return sorted(sampler) if isinstance(sampler, Sequence) else None


def _summary(batches: Iterable[Any], name: str) -> Fingerprint:
    projections: dict[str, list[Tensor]] = {"inputs": [], "targets": []}
    for batch in batches:
        for found, part in zip(projections.values(), as_batch(batch, name), strict=False):
            arrays = leaves(part, lambda item: torch.is_tensor(item) or is_array(item))
            tensors = [x if isinstance(x, Tensor) else to_device(x, torch.device("cpu")) for x in arrays]
            found += [_project(x) for x in tensors if x.layout == torch.strided and x.dim() and x.numel()]
    ordered = {part: torch.cat(found).sort().values for part, found in projections.items() if found}
    return {part: values[_evenly_spaced(range(len(values)))].tolist() for part, values in ordered.items()}


def _project(tensor: Tensor) -> Tensor:
    rows = tensor.detach().reshape(len(tensor), -1)
    rows = rows[:, :: math.ceil(rows.shape[1] / _COLUMNS)].cpu()
    weights = torch.arange(rows.shape[1], dtype=torch.float64, device="cpu").cos()
    return torch.cat([block.double().nan_to_num(0, 0, 0) @ weights for block in rows.split(4096)])


def _evenly_spaced(items: Sequence[int]) -> list[int]:
    count = min(len(items), _SAMPLED_ROWS)
    return [items[i * (len(items) - 1) // max(count - 1, 1)] for i in range(count)]


def _is_near(a: list[float], b: list[float]) -> bool:
    spread = _TOLERANCE * (a[-1] - a[0])
    pairs = zip(a, b, strict=False)
    return len(a) == len(b) and all(math.isclose(x, y, rel_tol=1e-6, abs_tol=spread) for x, y in pairs)


@contextmanager
def _seeded() -> Iterator[None]:
    """The same global generators each time, after which the run's own draws go on undisturbed."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            random.seed(0)
            np.random.seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
