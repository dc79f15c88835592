"""One pass over the training data, and one over the validation data."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
from torch import nn

from .. import ranks
from ..base import Method, MethodOutput, evaluating
from ..batches import Loader, map_nested, to_device
from .guards import BufferGuard, non_finite_error
from .run import Run


def train_epoch(model: nn.Module, run: Run, loader: Loader, bar: Any) -> dict[str, float]:
    """`model` is the run's method, or a wrapper around it."""
    method, means, guard = run.method, _Means(), BufferGuard(run.method)
    parameters = [parameter for group in run.optimizer.param_groups for parameter in group["params"]]
    device, group = method.device, method.process_group
    is_mixed = torch.is_autocast_enabled(device.type)
    _set_epoch(loader, len(run.history))
    batches = _in_step(method._batches(loader, "train_loader"), device, group)
    model.train()
    method.rejection_threshold = None  # it would belong to other weights
    # Autocast keeps its copies of the weights until its block ends, which may be after the whole run.
    torch.clear_autocast_cache()
    for batch in islice(batches, None if run.max_steps is None else run.max_steps - run.step):
        with guard.undone_on_error():
            output, rows = model(*batch), len(batch[1])
            with torch.autocast(device.type, enabled=False) if is_mixed else nullcontext():
                run.optimizer.zero_grad()
                output.loss.backward()
                norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
                # The check has to wait for the device anyway, so the bookkeeping is done on Python's floats.
                values = _numbers(output)
                fault = guard.find_fault(values["loss"] if rows else 0.0, norm.item())
                if ranks.count(fault is not None, device, group):
                    run.optimizer.zero_grad()
                    raise non_finite_error(fault or "loss", values, len(run.history) + 1, run.step + 1)
                if run.max_grad_norm is not None:
                    nn.utils.clip_grads_with_norm_(parameters, run.max_grad_norm, norm)
                run.optimizer.step()
        torch.clear_autocast_cache()
        if run.scheduler is not None:
            run.scheduler.step()
        run.step += 1
        means.add(values, rows)
        if bar is not None:
            bar.update()
    return {"epoch": len(run.history) + 1, **means.result(group)}


def validate(method: Method, loader: Loader) -> dict[str, float]:
    """The means of the loss and of its parts."""
    means = _Means()
    with evaluating(method):
        for batch in method._batches(loader, "val_loader"):
            means.add(_numbers(method(*batch)), len(batch[1]))
    return means.result(method.process_group)


def _numbers(output: MethodOutput) -> dict[str, float]:
    return {name: value.item() for name, value in {"loss": output.loss, **output.parts}.items()}


def _set_epoch(loader: Loader, epoch: int) -> None:
    """Without this a DistributedSampler would repeat its first shuffle."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    for sampler in (getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)):
        if sampler is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
            return


def _in_step(
    batches: Iterator[Sequence[Any]], device: torch.device, group: ranks.Group
) -> Iterator[Sequence[Any]]:
    """`batches`, then batches without rows for as long as another rank has any."""
    empty: Sequence[Any] = ()
    while True:
        batch = next(batches, None)
        active = ranks.count(batch is not None, device, group)
        if not active:
            return
        if active < ranks.size_of(group) and not empty:
            own = map_nested(lambda x: (x[:0] if x.dim() else x).to("cpu", copy=True), batch, torch.is_tensor)
            empty = to_device(next(filter(None, ranks.gather(own, group))), device)
        yield batch or empty


class _Means:
    """Means over all ranks' rows of the numbers that each batch reports."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.rows: dict[str, int] = defaultdict(int)

    def add(self, values: dict[str, float], rows: int) -> None:
        for name, value in values.items():
            self.sums[name] += value * rows if rows else 0  # a mean over no rows may be NaN
            self.rows[name] += rows

    def result(self, group: ranks.Group) -> dict[str, float]:
        everyone = ranks.gather(self, group)
        names = dict.fromkeys(name for means in everyone for name in means.sums)
        return {
            name: sum(means.sums[name] for means in everyone)
            / max(sum(means.rows[name] for means in everyone), 1)
            for name in names
        }
