"""One small training loop for every method."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Sized
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from uqkernels._extras import require
from uqkernels.methods.base import Loader, Method, MethodOutput, batches_on, check_positive_int, evaluating
from uqkernels.methods.checkpoint import Run, check_writable


def fit(
    model: nn.Module,
    train_loader: Loader,
    val_loader: Loader | None = None,
    *,
    epochs: int,
    max_steps: int | None = None,
    lr: float | None = None,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | Literal["default"] | None = "default",
    max_grad_norm: float | None = None,
    device: torch.device | str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    on_epoch_end: Callable[[dict[str, float]], object] | None = None,
) -> list[dict[str, float]]:
    """Train a method in place, leave it in evaluation mode, and return one record an epoch.

    A record holds `epoch`, the means of `loss` and of its parts, and `val_loss` if there is a `val_loader`.

    Args:
        model: a `Method`, possibly wrapped by `torch.compile`.
        train_loader, val_loader: yield `(x, target, ...)` batches, and can be iterated more than once.
        epochs: the length of the whole run, the epochs already in `checkpoint` included.
        max_steps: ends the run early, in the middle of an epoch if need be.
        lr: overrides the rate of the method's own optimiser.
        optimizer: replaces the method's own.
        scheduler: stepped after every batch. "default" is the method's decay, None a constant rate.
        max_grad_norm: clips the gradient's norm.
        device: where to move the model; batches follow the model.
        checkpoint: a file, replaced atomically after every epoch. If it exists, the run resumes from it.
        progress: shows a progress bar (needs tqdm).
        on_epoch_end: called with each record, after the checkpoint is written.

    Raises:
        FloatingPointError: on a non-finite loss or gradient, before it reaches the weights.
    """
    method = _find_method(model)
    check_positive_int(epochs=epochs, max_steps=1 if max_steps is None else max_steps)
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise ValueError(f"max_grad_norm must be positive, got {max_grad_norm}")
    if device is not None:
        model.to(device)
    total_steps = _total_steps(train_loader, epochs, max_steps)
    optimizer, decay = _optimization(method, lr, optimizer, scheduler, total_steps)
    run = Run(method, optimizer, decay, getattr(train_loader, "generator", None))
    tqdm = require("tqdm.auto", "tqdm", "fit(progress=True)").tqdm if progress else None

    path = None if checkpoint is None else Path(checkpoint)
    if path is not None:
        check_writable(path)
    if path is not None and path.exists():
        run.restore(path)
    else:
        method.prepare(train_loader, val_loader)

    bar = tqdm(total=total_steps, initial=run.step, desc=type(method).__name__) if tqdm else None
    try:
        while len(run.history) < epochs and (max_steps is None or run.step < max_steps):
            batches = batches_on(method.device, train_loader, "train_loader")
            steps_left = None if max_steps is None else max_steps - run.step
            record = _train_epoch(model, run, islice(batches, steps_left), max_grad_norm, bar)
            method.end_epoch(train_loader, val_loader)
            if val_loader is not None:
                record["val_loss"] = _validation_loss(method, val_loader)
            run.history.append(record)
            if path is not None:
                run.save(path)
            if bar is not None:
                bar.set_postfix(
                    {name: record[name] for name in ("epoch", "loss", "val_loss") if name in record}
                )
            if on_epoch_end is not None:
                on_epoch_end(record)
    finally:
        if bar is not None:
            bar.close()
    model.eval()
    return run.history


def _find_method(model: nn.Module) -> Method:
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, Method):
            return module
    raise TypeError(f"model must be a uqkernels.methods.Method, got {type(model).__name__}")


def _total_steps(train_loader: Loader, epochs: int, max_steps: int | None) -> int | None:
    try:
        steps = epochs * len(train_loader) if isinstance(train_loader, Sized) else None
    except TypeError:  # A DataLoader over an IterableDataset has a __len__ that raises.
        steps = None
    if steps == 0:
        raise ValueError("train_loader is empty")
    return min((limit for limit in (steps, max_steps) if limit is not None), default=None)


def _optimization(
    method: Method,
    lr: float | None,
    optimizer: Optimizer | None,
    scheduler: LRScheduler | Literal["default"] | None,
    total_steps: int | None,
) -> tuple[Optimizer, LRScheduler | None]:
    if optimizer is None:
        optimizer = method.default_optimizer(lr)
    elif lr is not None:
        raise ValueError("lr sets the rate of the method's own optimizer; pass lr or optimizer, not both")

    if scheduler == "default":
        if total_steps is None:
            raise ValueError(
                "train_loader has no len(), so the decay has no end: pass max_steps, or a scheduler (or None)"
            )
        return optimizer, method.default_scheduler(optimizer, total_steps)
    if scheduler is None:
        return optimizer, None
    if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ReduceLROnPlateau):
        raise TypeError(f'scheduler must be "default", None or a per-step LRScheduler, got {scheduler!r}')
    if scheduler.optimizer is not optimizer:
        raise ValueError("scheduler belongs to another optimizer; pass its optimizer too")
    return optimizer, scheduler


class _Means:
    """Means over rows of a loss and its parts, summed on their device."""

    def __init__(self) -> None:
        self.sums: dict[str, Any] = defaultdict(float)
        self.rows: dict[str, int] = defaultdict(int)

    def add(self, output: MethodOutput, target: Tensor) -> None:
        for name, value in {"loss": output.loss, **output.parts}.items():
            self.sums[name] = self.sums[name] + value.detach().float() * len(target)
            self.rows[name] += len(target)

    def result(self) -> dict[str, float]:
        return {name: float(total) / max(self.rows[name], 1) for name, total in self.sums.items()}


def _train_epoch(
    model: nn.Module, run: Run, batches: Iterable[Sequence[Any]], max_grad_norm: float | None, bar: Any
) -> dict[str, float]:
    parameters = [parameter for group in run.optimizer.param_groups for parameter in group["params"]]
    means = _Means()
    model.train()
    for batch in batches:
        output = model(*batch)
        run.optimizer.zero_grad()
        output.loss.backward()
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        if not torch.isfinite(output.loss.detach() + norm):
            raise FloatingPointError(_explain_non_finite(output, run))
        if max_grad_norm is not None:
            nn.utils.clip_grads_with_norm_(parameters, max_grad_norm, norm)
        run.optimizer.step()
        if run.scheduler is not None:
            run.scheduler.step()
        run.step += 1
        means.add(output, batch[1])
        if bar is not None:
            bar.update()
    return {"epoch": len(run.history) + 1, **means.result()}


def _validation_loss(method: Method, val_loader: Loader) -> float:
    means = _Means()
    with evaluating(method):
        for batch in batches_on(method.device, val_loader, "val_loader"):
            means.add(method(*batch), batch[1])
    return means.result()["loss"]


def _explain_non_finite(output: MethodOutput, run: Run) -> str:
    what = "gradient" if output.loss.isfinite() else "loss"
    parts = ", ".join(name for name, value in output.parts.items() if not value.isfinite())
    return (
        f"non-finite {what} in epoch {len(run.history) + 1}, step {run.step + 1}"
        f"{f' (parts: {parts})' if parts else ''}; this step was not applied. "
        "Look for NaN or inf in the batch, lower lr, or set max_grad_norm."
    )
