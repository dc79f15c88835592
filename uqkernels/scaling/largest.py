"""The search for the top k of a row, or of a shard of it."""

import torch
from torch import Tensor

from ..runtime.onnx import is_exporting

_BLOCKS = (64, 8)  # classes whose maximum stands for them all, in each round of the search for the top k


def largest(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`torch.topk` with ties to the lower index, which that does not promise.

    The k largest lie in the k blocks with the largest maxima, or past the last whole block.
    """
    if is_exporting():  # ONNX promises it, and has no stable sort
        values, places = x.topk(k)
        return values, places
    ids = None
    for size in _BLOCKS:
        count = x.shape[-1]
        if count <= 4 * k * size:
            continue
        end = count // size * size
        blocks = _places_of_largest(x[..., :end].unflatten(-1, (end // size, size)).amax(-1), k)
        kept = (blocks.unsqueeze(-1) * size + torch.arange(size, device=x.device)).flatten(-2)
        kept = torch.cat([kept, torch.arange(end, count, device=x.device).expand(*x.shape[:-1], -1)], -1)
        x, ids = x.gather(-1, kept), kept if ids is None else ids.gather(-1, kept)
    places = _places_of_largest(x, k)
    values, order = x.gather(-1, places).sort(dim=-1, descending=True, stable=True)
    places = places.gather(-1, order)
    return values, places if ids is None else ids.gather(-1, places)


def _places_of_largest(x: Tensor, k: int) -> Tensor:
    """In rising order: all above the kth largest value, and the first that equal it. Cheaper than a sort."""
    values = x.topk(k, sorted=False).values
    kth = values.amin(-1, keepdim=True)
    is_tied, ties_wanted = x == kth, (values == kth).sum(-1, keepdim=True)
    is_chosen = (x > kth) | (is_tied & (is_tied.cumsum(-1) <= ties_wanted))
    slot = is_chosen.cumsum(-1) * is_chosen  # slot 0 takes all the others
    places = torch.arange(x.shape[-1], device=x.device).expand_as(slot)
    return slot.new_zeros(*x.shape[:-1], k + 1).scatter(-1, slot, places)[..., 1:]
