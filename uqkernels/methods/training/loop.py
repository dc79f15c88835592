"""One small training loop for every method."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ..._extras import require
from ..._warnings import warn
from .. import ranks
from ..base import Method, check_positive_int
from ..batches import STREAM_BATCHES, Loader, length_of
from ..files import PathLike
from .checkpoint import Checkpoint
from .epoch import train_epoch, validate
from .guards import call_guarded
from .run import EarlyStopping, Run

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def fit(
    model: nn.Module,
    train_loader: Loader,
    val_loader: Loader | None = None,
    *,
    epochs: int | None = None,
    max_steps: int | None = None,
    patience: int | None = None,
    monitor: str = "loss",
    lr: float | None = None,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | Literal["default"] | None = "default",
    max_grad_norm: float | None = None,
    device: torch.device | str | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
    on_epoch_end: Callable[[dict[str, float]], object] | None = None,
) -> list[dict[str, float]]:
    """Trains a method in place, and leaves it in evaluation mode.

    Args:
        model: a `Method`, possibly wrapped by `torch.compile` and `DistributedDataParallel`. Under the
            latter every rank makes this call with its own share of the data, and gets the same records.
        train_loader, val_loader: yield `(x, target, ...)` batches of tensors or arrays, or dicts of an input
            and its labels. They can be iterated more than once, or are endless.
        epochs: the length of the whole run, the epochs already in `checkpoint` included.
        max_steps: ends the run, in the middle of an epoch if need be. Give it, `epochs`, or both.
        patience: ends the run after this many epochs without a new lowest `val_loss`. However the run ends,
            the model is then left as it was after its best epoch.
        monitor: what `patience` watches on `val_loader`: "loss", or one of its parts, such as "nll".
        lr: overrides the learning rate of the method's own optimiser.
        optimizer: replaces the method's own.
        scheduler: stepped after every batch. "default" is the method's decay, None a constant learning rate.
        max_grad_norm: clips the gradient's norm.
        device: where to move the model; batches follow the model.
        checkpoint: a file, replaced atomically after every epoch. If it exists, the run resumes from it;
            one from a run with other settings or data is refused.
        progress: shows a progress bar (needs tqdm).
        on_epoch_end: called with each record, after the checkpoint is written.

    Returns:
        One record an epoch, with `epoch`, the means of `loss` and of its parts, and `val_loss` if there is a
        `val_loader`. A part that is monitored adds its own, such as `val_nll`.

    Raises:
        FloatingPointError: on a non-finite loss or gradient, before it reaches the weights or the buffers.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from uqkernels.methods import Fisher8, fit
        >>> x = torch.randn(64, 4)
        >>> history = fit(Fisher8(nn.Identity(), 4), [(x, x.sum(1))], epochs=3, progress=False)
        >>> len(history), list(history[-1])
        (3, ['epoch', 'loss', 'nll'])
    """
    method, ddp = _find(Method, model), _find(DistributedDataParallel, model)
    if method is None:
        raise TypeError(f"model must be a uqkernels.methods.Method, got {type(model).__name__}")
    if epochs is None and max_steps is None:
        raise TypeError("fit needs epochs or max_steps")
    counts = {"epochs": epochs, "max_steps": max_steps, "patience": patience}
    check_positive_int(**{name: count for name, count in counts.items() if count is not None})
    if val_loader is None and (patience is not None or monitor != "loss"):
        raise ValueError("patience and monitor need a val_loader")
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise ValueError(f"max_grad_norm must be positive, got {max_grad_norm}")
    if ddp is None and method.process_group is not None:
        raise ValueError("model has a process_group, so it must be wrapped in DistributedDataParallel")
    if device is not None:
        if ddp is not None:
            raise ValueError(
                "device cannot move a DistributedDataParallel; move the model before wrapping it"
            )
        model.to(device)
    tqdm = require("tqdm.auto", "tqdm", "fit(progress=True)").tqdm if progress else None
    if torch.is_autocast_enabled(kind := method.device.type) and torch.get_autocast_dtype(kind) == torch.half:
        warn(
            "fit does not scale the loss, so under float16 autocast small gradients round to 0. Use "
            'torch.bfloat16, or uqkernels.integrations.lightning with precision="16-mixed".'
        )

    with ExitStack() as cleanup:
        if torch.is_inference_mode_enabled():
            cleanup.enter_context(torch.inference_mode(False))
        cleanup.enter_context(torch.enable_grad())
        if ddp is not None:
            cleanup.callback(setattr, method, "process_group", method.process_group)
            method.process_group = ddp.process_group
        total_steps = _total_steps(train_loader, epochs, max_steps, method.process_group)
        optimizer, decay = _optimization(method, lr, optimizer, scheduler, total_steps)
        stopping = None if patience is None else EarlyStopping(patience, f"val_{monitor}")
        run = Run(method, optimizer, decay, epochs, max_steps, max_grad_norm, stopping)
        file = None if checkpoint is None else Checkpoint(checkpoint, run, train_loader, val_loader)
        train_batches = _bounded(train_loader, max_steps)
        val_batches = None if val_loader is None else _bounded(val_loader, max_steps, "val_loader")

        if file is None or not file.resume():
            call_guarded(method, "prepare", train_batches, val_batches)
        elif run.is_finished:
            warn(
                f"checkpoint holds a finished run, so nothing was trained: the model is now the one that "
                f"{file.path} has after {len(run.history)} epochs. For a new run, pass another path."
            )
        elif scheduler == "default" and isinstance(decay, LambdaLR):
            reschedule(decay)
        if stopping is not None:  # also after Ctrl-C or a divergence, which would lose the best epoch
            cleanup.callback(stopping.restore, method)
        bar = None
        if tqdm and ranks.rank_of(method.process_group) == 0:
            bar = cleanup.enter_context(tqdm(total=total_steps, initial=run.step, desc=type(method).__name__))

        while not run.is_finished:
            record = train_epoch(model, run, train_loader, bar)
            if ddp is not None:
                share_buffers(ddp)
            call_guarded(method, "end_epoch", train_batches, val_batches)
            if val_batches is not None:
                record |= _validation_record(run, val_batches, monitor)
            run.history.append(record)
            if stopping is not None:
                stopping.update(method, run.history)
            if bar is not None:
                bar.set_postfix({key: record[key] for key in ("epoch", "loss", "val_loss") if key in record})
            _report(record, file, on_epoch_end)
    model.eval()
    return run.history


def share_buffers(ddp: DistributedDataParallel) -> None:
    """DDP leaves each rank the batch statistics of its own last step."""
    shared = (x for name, x in ddp.module.named_buffers() if name not in ddp.parameters_to_ignore)
    ranks.copy_from_first_(shared, ddp.process_group)


def reschedule(decay: LambdaLR) -> None:
    """The saved learning rate belongs to the saved run's length, and is 0 if that run was over."""
    for index, group in enumerate(decay.optimizer.param_groups):
        group["lr"] = decay.base_lrs[index] * decay.lr_lambdas[index](decay.last_epoch)


def _validation_record(run: Run, val_loader: Loader, monitor: str) -> dict[str, float]:
    means = validate(run.method, val_loader)
    if monitor not in means:
        raise ValueError(f"monitor must be one of {list(means)}, got {monitor!r}")
    if not math.isfinite(means[monitor]):
        message = (
            f"val_loader gave a non-finite {monitor} in epoch {len(run.history) + 1}. Look for NaN or inf in "
            "its batches; if they are clean the run has diverged, so lower lr."
        )
        if run.stopping is not None and run.stopping.best is None:  # there would be no epoch to keep
            raise FloatingPointError(message)
        warn(message)
    return {f"val_{name}": means[name] for name in ("loss", monitor)}


def _report(
    record: dict[str, float], file: Checkpoint | None, callback: Callable[[dict[str, float]], object] | None
) -> None:
    """Saves before the callback, which may end the process, and again if it left something to save."""
    if file is not None:
        file.save()
    if callback is None:
        return
    entries, rng = len(record), torch.get_rng_state()
    callback(record)
    has_changed = len(record) != entries or not torch.equal(rng, torch.get_rng_state())
    if file is not None and ranks.count(has_changed, file.run.method.device, file.group):
        file.save()


class _Prefix:
    """The next `batches` of a loader, at each pass. If it has a `name`, a cut is reported."""

    def __init__(self, loader: Loader, batches: int, name: str | None) -> None:
        self._loader, self._batches, self._name = loader, batches, name

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._loader)
        yield from islice(batches, self._batches)
        if self._name and next(batches, None) is not None:
            warn(
                f"{self._name} has no len() and may be endless, so only {self._batches} of its batches are "
                "read in each pass. Give it a length, or pass a list of the batches to use."
            )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _bounded(loader: Loader, max_steps: int | None, name: str | None = None) -> Loader:
    if max_steps is None or length_of(loader) < math.inf:
        return loader
    return _Prefix(loader, max(max_steps, STREAM_BATCHES), name)


def _find(kind: type[ModuleT], model: nn.Module) -> ModuleT | None:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return next((module for module in modules if isinstance(module, kind)), None)


def _total_steps(loader: Loader, epochs: int | None, max_steps: int | None, group: ranks.Group) -> int | None:
    length = max(ranks.gather(length_of(loader), group))
    steps = min((epochs or math.inf) * length, max_steps or math.inf) if length else 0
    if steps == 0:
        raise ValueError("train_loader is empty")
    return None if steps == math.inf else int(steps)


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
        raise ValueError(
            "lr sets the learning rate of the method's own optimizer; pass lr or optimizer, not both"
        )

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
