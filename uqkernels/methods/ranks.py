"""What the processes of a distributed run tell each other. With `group=None` each function is a no-op."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Optional, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Group = Optional["dist.ProcessGroup"]  # quoted, since a torch built without distributed lacks the class
T = TypeVar("T")


def rank_of(group: Group) -> int:
    return 0 if group is None else dist.get_rank(group)


def size_of(group: Group) -> int:
    return 1 if group is None else dist.get_world_size(group)


def sum_(tensor: Tensor, group: Group) -> Tensor:
    """Add up the ranks' tensors, in place."""
    if group is not None:
        dist.all_reduce(tensor, group=group)
    return tensor


def count(condition: bool, device: torch.device, group: Group) -> int:
    """On how many ranks `condition` holds."""
    return int(condition if group is None else sum_(torch.tensor(int(condition), device=device), group))


def gather(value: T, group: Group) -> list[T]:
    """Every rank's `value`, by rank. It is pickled, so keep its tensors on the CPU."""
    values = [value] * size_of(group)
    if group is not None:
        dist.all_gather_object(values, value, group)
    return values


def copy_from_first_(tensors: Iterable[Tensor], group: Group) -> None:
    if group is not None:
        for tensor in tensors:
            compact = tensor.contiguous()
            dist.broadcast(compact, group=group, group_src=0)
            tensor.copy_(compact)


def on_first(action: Callable[[], T], group: Group) -> T:
    """Run `action` on the first rank alone. Every rank gets its result, or its error."""
    if group is None:
        return action()
    outcome: list[Any] = [None, None]
    if rank_of(group) == 0:
        try:
            outcome[0] = action()
        except Exception as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, group=group, group_src=0)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def step_group(group: Group) -> Group:
    """The group that shares a forward pass. As in DDP, a pass without gradients is a rank's own affair."""
    return group if torch.is_grad_enabled() else None


def pool_means(
    means: dict[str, Tensor], rows: Tensor | int, group: Group, exceptions: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """This rank's `means` as means over all ranks' rows. `rows` is their number, or weights that sum to it.

    Every rank gets the same values. Their gradients are this rank's share times the number of ranks, which
    DDP's average turns into the whole batch's gradient, however unequal the shares are. `exceptions` gives
    the rows of the means that run over other ones.
    """
    if step_group(group) is None:
        return means
    local = torch.stack(list(means.values()))
    one = torch.ones((), dtype=torch.promote_types(local.dtype, torch.float32), device=local.device)
    counts = torch.stack([(one * (exceptions or {}).get(name, rows)).sum() for name in means])
    local = torch.where(counts > 0, local, 0)
    sums, totals = sum_(torch.stack([local.detach() * counts, counts]), group)
    totals = torch.where(totals > 0, totals, 1)
    pooled = sums / totals + (local - local.detach()) * (size_of(group) * counts / totals)
    return dict(zip(means, pooled.unbind(), strict=True))
