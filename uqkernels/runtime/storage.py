"""Whether a tensor's elements still lie inside its storage.

FSDP and offloading libraries free memory with `untyped_storage().resize_(0)`. Views keep their sizes and
offsets, so nothing else about them shows it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .torch_private import has_storage

#: A tensor's place among the values, its element's size, the bytes from its offset to its end, and its name.
Reach = tuple[int, int, int, str]


def reaches_of(names: Sequence[str], values: Sequence[Any]) -> list[Reach]:
    """What `check_reaches` needs, for any values of the same layouts."""
    reaches = []
    for i, (name, x) in enumerate(zip(names, values, strict=False)):
        if isinstance(x, Tensor) and x.numel():
            last = sum([(size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)])
            reaches.append((i, x.element_size(), (last + 1) * x.element_size(), name))
    return reaches


def check_reaches(reaches: Sequence[Reach], values: Sequence[Any]) -> None:
    for i, element_size, reach, name in reaches:
        x = values[i]
        if x.storage_offset() * element_size + reach > x.untyped_storage().nbytes():
            raise ValueError(f"{name} cannot be read: its storage has been freed or has shrunk")


def check_storage(name: str, x: Tensor) -> None:
    """For a single use. It passes a tensor that is being traced, or that wraps another."""
    if is_compiling() or type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return
    if x.layout == torch.strided and not x.is_nested and has_storage(x):
        check_reaches(reaches_of([name], [x]), [x])


def check_storages(names: Sequence[str], values: Sequence[Any]) -> None:
    for name, x in zip(names, values, strict=False):
        if isinstance(x, Tensor):
            check_storage(name, x)


def savable(x: Tensor) -> Tensor:
    """Autograd cannot save what was made in inference mode, such as a teacher's output. Dynamo cannot ask."""
    return x.clone() if not is_compiling() and x.is_inference() else x
