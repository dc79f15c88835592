"""How a call's axes lie on a device mesh. Every collective is one of `DTensor`'s, and starts here."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

#: For each dimension of a tensor or a mesh, the axis of the call that it runs along, if any.
AxisMap = Sequence[int | None]


class Layout:
    """Moves tensors between a mesh and its ranks.

    Attributes:
        split: for each dimension of the mesh, the axis that its ranks share out.
    """

    def __init__(self, mesh: DeviceMesh, split: AxisMap) -> None:
        self.mesh, self.split = mesh, tuple(split)

    def mesh_dims(self, axes: Sequence[int]) -> list[int]:
        """Those on which several ranks share out any of these axes."""
        return [i for i, axis in enumerate(self.split) if axis in axes and self.mesh.size(i) > 1]

    def _placements(self, axes: AxisMap) -> tuple[Placement, ...]:
        return tuple(
            [Shard(axes.index(a)) if a is not None and a in axes else Replicate() for a in self.split]
        )

    def _replicated(self, x: Tensor) -> DTensor:
        return DTensor.from_local(x, self.mesh, [Replicate()] * len(self.split))

    def to_local(self, x: Tensor, axes: AxisMap) -> Tensor:
        """This rank's part; a plain tensor counts as replicated. Ranks that share a part sum its gradient."""
        placements = self._placements(axes)
        pairs = zip(self.split, placements, strict=True)
        gradients = [Partial() if a is not None and a not in axes else p for a, p in pairs]
        is_summed = x.requires_grad and any(p.is_partial() for p in gradients)
        if not isinstance(x, DTensor):
            if not is_summed and all(p.is_replicate() for p in placements):
                return x
            x = self._replicated(x)
        if is_summed or x.placements != placements:
            x = x.redistribute(self.mesh, placements)
        return x.to_local(grad_placements=gradients)

    def from_local(self, x: Tensor, axes: AxisMap, shape: Sequence[int], like: "Layout") -> Tensor:
        """The reverse, with the placements that the layout `like` would give. `shape` is the call's."""
        placements, wanted, uneven = self._placements(axes), like._placements(axes), {}
        if any(a is not None and a in axes and shape[a] % self.mesh.size() for a in self.split):
            sizes = [size if a is None else shape[a] for a, size in zip(axes, x.shape, strict=True)]
            strides = [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
            uneven = {"shape": torch.Size(sizes), "stride": tuple(strides)}
        result = DTensor.from_local(x.contiguous(), self.mesh, placements, **uneven)  # type: ignore[arg-type]
        return result if placements == wanted else result.redistribute(self.mesh, wanted)

    def sizes(self, axis: int, length: int) -> tuple[list[int], int]:
        """Those of the shards of an axis, as `torch.chunk` cuts them, and which is this rank's."""
        sizes, index = [length], 0
        for i in self.mesh_dims([axis]):
            ranks = self.mesh.size(i)
            sizes = [part for size in sizes for part in _chunked(size, ranks)]
            index = index * ranks + self.mesh.get_local_rank(i)
        return sizes, index

    def all_gather(self, x: Tensor, mesh_dims: Sequence[int]) -> Tensor:
        """The ranks' tensors along a new first axis.

        What follows must be the same on all of them. Each then has the whole gradient, and keeps its own.
        """
        placements = [Shard(0) if i in mesh_dims else Replicate() for i in range(len(self.split))]
        return DTensor.from_local(x.unsqueeze(0), self.mesh, placements).full_tensor()

    def sum_gradient(self, x: Tensor, mesh_dims: Sequence[int]) -> Tensor:
        """`x` itself, with a backward pass that sums the ranks' gradients."""
        gradients = [Partial() if i in mesh_dims else Replicate() for i in range(len(self.split))]
        return self._replicated(x).to_local(grad_placements=gradients)


def _chunked(size: int, ranks: int) -> list[int]:
    most = (size + ranks - 1) // ranks
    return [max(0, min(most, size - rank * most)) for rank in range(ranks)]


def split_of(x: Any, axes: AxisMap, mesh: DeviceMesh) -> list[int | None]:
    """How a tensor is split now."""
    if not isinstance(x, DTensor):
        return [None] * mesh.ndim
    return [None if p.is_replicate() or p.is_partial() else axes[p.dim] for p in x.placements]  # type: ignore[attr-defined]


def unshard(parameter: Tensor, hidden: Tensor) -> Tensor:
    """Gathers a parameter on the dimensions of its mesh that the hidden states lack, as FSDP2 does.

    There each rank has a batch of its own, and the gradient is the ranks' mean.
    """
    if not isinstance(parameter, DTensor):
        return parameter
    mesh, names = parameter.device_mesh, parameter.device_mesh.mesh_dim_names or ()
    is_kept = [False] * mesh.ndim
    if isinstance(hidden, DTensor):
        kept = hidden.device_mesh.mesh_dim_names or ()
        if not kept or len(kept) >= len(names) or [name for name in names if name in kept] != list(kept):
            return parameter
        is_kept = [name in kept for name in names]
    # Under a MixedPrecisionPolicy the shards are float32, and travel in the hidden states' dtype.
    is_mixed = hidden.dtype in (torch.bfloat16, torch.float16) and parameter.dtype == torch.float32
    casts = is_mixed and not torch.is_autocast_enabled(hidden.device.type)
    shards = cast(DTensor, parameter.to(hidden.dtype)) if casts else parameter
    pairs = list(zip(parameter.placements, is_kept, strict=True))
    whole = shards.redistribute(mesh, [p if keeps else Replicate() for p, keeps in pairs])
    local = whole.to_local(grad_placements=[p if keeps else Partial("avg") for p, keeps in pairs])
    if not isinstance(hidden, DTensor):
        return local
    placements = [p for p, keeps in pairs if keeps]
    return DTensor.from_local(local, hidden.device_mesh, placements, shape=whole.shape, stride=whole.stride())


def index_rows(hidden: Tensor, index: tuple) -> Tensor:
    """`hidden[index]`, also where the index holds plain tensors, which `DTensor` refuses."""
    if not isinstance(hidden, DTensor) or not any(isinstance(x, (Tensor, list)) for x in index):
        return hidden[index]
    mesh = hidden.device_mesh
    index = tuple([x.full_tensor() if isinstance(x, DTensor) else x for x in index])
    return DTensor.from_local(hidden.full_tensor()[index], mesh, [Replicate()] * mesh.ndim)
