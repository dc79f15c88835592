"""`center=True` over shards. The kernels would take a shard's own mean, so they get centered copies."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from .shard import ClassShard, Columns, requires_grad, scalars
from .sweeps import step


@step
def _measure_mean(logits: Tensor) -> Columns:
    total = logits.sum(-1, dtype=torch.float64)
    if logits.is_cpu and total.isfinite().all():
        return {"sum": total, "count": torch.full_like(total, logits.shape[-1])}
    is_finite = logits.abs() < math.inf
    return {
        "sum": torch.where(is_finite, logits, 0.0).sum(-1, dtype=torch.float64),
        "count": is_finite.sum(-1),
    }


def _centered(logits: Tensor, mean: Tensor) -> Tensor:
    """The mean comes off as two floats, as in the kernels."""
    rounded = mean.float()
    return (logits - rounded.unsqueeze(-1)).sub_((mean - rounded).float().unsqueeze(-1))


def measures_centered(function: Callable[..., Columns]) -> Callable[..., Columns]:
    """Makes a step of it that also takes a `mean`, and subtracts that from the logits."""

    @wraps(function)
    def centered(logits: Tensor, mean: Tensor | None, **arguments: Any) -> Columns:
        return function(logits if mean is None else _centered(logits, mean), **arguments)

    return step(centered)


def differentiates_centered(function: Callable[..., None]) -> Callable[..., None]:
    """Likewise. It finds the gradient of the `mean`; or that of the logits, given that of their `sum`."""

    @wraps(function)
    def centered(
        logits: Tensor, mean: Tensor | None, upstream: Columns, grads: Columns, **arguments: Any
    ) -> None:
        if mean is None:
            return function(logits, upstream=upstream, grads=grads, **arguments)
        logits = _centered(logits, mean)
        gradient = torch.empty_like(logits)
        function(logits, upstream=upstream, grads=grads | {"logits": gradient}, **arguments)
        if "mean" in grads:
            grads["mean"].copy_(-gradient.sum(-1))
        if "logits" in grads:
            is_finite = logits.abs_().lt_(math.inf)  # in place, and as floats, which is quicker
            grads["logits"].copy_(gradient.addcmul_(is_finite, upstream["sum"].float().unsqueeze(-1)))

    return step(centered)


def summarize(
    shard: ClassShard,
    steps: tuple[Callable, Callable],
    rows: dict[str, Any],
    shared: dict[str, Any],
    *,
    linked: str,
    saved: str,
    constant: str = "",
    center: bool,
    copies: bool = False,
) -> Columns:
    """The columns that the first step measures. The second takes the `saved` and differentiates the `linked`.

    Centering costs one more exchange in each pass. The backward pass then sweeps twice, as the kernels do:
    for the gradient of the mean, and for that of the logits, so that each is rounded once.
    """
    mean = None
    if center:
        sums = shard.measure(_measure_mean, scalars("sum count"), {"logits": rows["logits"]}, {}, copies=True)
        table = shard.gather(sums, torch.float64)
        count = table["count"].sum(-1).clamp(min=1)
        mean = table["sum"].sum(-1) / count
    rows, copies = rows | {"mean": mean}, copies or center
    own = shard.measure(steps[0], scalars(f"{linked} {saved} {constant}"), rows, shared, copies=copies)
    rows |= {f"saved_{name}": own[name] for name in saved.split()}
    values = {name: own[name] for name in linked.split()}
    if mean is None or not (torch.is_grad_enabled() and requires_grad(rows["logits"])):
        return own | shard.link(steps[1], values, rows, shared, copies=copies)

    values = shard.link(steps[1], values | {"sum": torch.zeros_like(mean)}, rows, shared, copies=True)
    mean = mean + shard.sum_gradient(values.pop("sum")) / count
    rows, shared = ({name: _detached(x) for name, x in given.items()} for given in (rows, shared))
    return own | shard.link(steps[1], values, rows | {"mean": mean}, shared, copies=True)


def _detached(x: Any) -> Any:
    return x.detach() if hasattr(x, "detach") else x
