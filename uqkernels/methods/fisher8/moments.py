"""The means and standard deviations of a table's columns, over batches and ranks."""

import torch
from torch import Tensor

from .. import ranks


class Moments:
    """Sums in float64 over batches `[N, columns]`."""

    def __init__(self, columns: int) -> None:
        self.sums = torch.zeros(3, columns, dtype=torch.float64, device="cpu")  # of 1, x − origin, its square
        self.origin = torch.zeros_like(self.sums[0])

    def add(self, values: Tensor, mask: Tensor | None = None) -> None:
        values = values.detach().cpu().double()
        valid = torch.ones_like(values, dtype=torch.bool) if mask is None else mask.cpu()
        values = torch.where(valid, values, 0.0)
        # Sums about a nearby origin keep the variance of columns such as timestamps.
        self.origin = torch.where(self.sums[0] > 0, self.origin, values.sum(0) / valid.sum(0).clamp(min=1))
        offsets = (values - self.origin) * valid
        self.sums += torch.stack([valid, offsets, offsets.square()]).sum(1)

    def own(self) -> Tensor:
        """`[3, columns]`: this rank's counts, means and variances."""
        shift, second_moment = self.sums[1:] / self.sums[0].clamp(min=1)
        return torch.stack([self.sums[0], self.origin + shift, (second_moment - shift.square()).clamp(min=0)])


def mean_and_std(moments: Moments | None, name: str, like: Tensor, group: ranks.Group) -> Tensor:
    """`[2, columns]` over all ranks, with the dtype and device of `like`. A constant's std is 1."""
    everyone = ranks.gather(None if moments is None else moments.own(), group)
    counts, means, variances = torch.stack([own for own in everyone if own is not None], dim=1)
    if unseen := _where(counts.sum(0) == 0):
        raise ValueError(f"outputs {unseen} have no unmasked {name}")
    shares = counts / counts.sum(0)
    mean = (shares * means).sum(0)
    std = (shares * (variances + (means - mean).square())).sum(0).sqrt()
    if broken := _where(~mean.isfinite()):
        fix = "yield (x, target, mask) to leave such points out" if name == "target" else "fill them in first"
        raise ValueError(f"{name} holds NaN or inf in columns {broken}; {fix}")
    result = torch.stack([mean, torch.where(std > 1e-12 * mean.abs(), std, 1.0)]).to(like.dtype)
    if broken := _where(~result.isfinite().all(0) | (result[1] == 0)):
        raise ValueError(
            f"columns {broken} of {name} are beyond the range of {like.dtype}; use model.double()"
        )
    return result.to(like.device)


def _where(flags: Tensor) -> list[int]:
    return flags.nonzero().flatten().tolist()
