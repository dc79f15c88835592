"""Telling a call's tensors from its numbers without a Python loop."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

from torch import Tensor

from ..backends.plan import PLAIN_TYPES


def picker(positions: list[int]) -> Callable[[Sequence], Any]:
    """Like itemgetter, but it returns a sequence however few the positions are."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class Split:
    """For inputs of some types: `join(tensors(inputs) + others(inputs))` is `inputs`."""

    def __init__(self, *types: type) -> None:
        tensors = [i for i, kind in enumerate(types) if issubclass(kind, Tensor)]
        others = [i for i in range(len(types)) if i not in tensors]
        self.tensors, self.others = picker(tensors), picker(others)
        self.join = picker([[*tensors, *others].index(i) for i in range(len(types))])
        self.has_subclass = any(types[i] not in PLAIN_TYPES for i in tensors)


split_for = lru_cache(maxsize=1024)(Split)
