"""What a training run carries from one epoch to the next."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..base import Method
from ..batches import map_nested


@dataclass
class EarlyStopping:
    """Keeps the weights of the epoch whose record has the lowest `key`; of equal ones, the first."""

    patience: int
    key: str
    best: dict[str, Any] | None = None

    def best_epoch(self, history: list[dict[str, float]]) -> int:
        """Counted from 1; 0 if no epoch has a finite value."""
        finite = [(x[self.key], epoch) for epoch, x in enumerate(history, 1) if math.isfinite(x[self.key])]
        return min(finite, default=(0, 0))[1]

    def update(self, method: Method, history: list[dict[str, float]]) -> None:
        if self.best_epoch(history) == len(history):
            self.best = method.state_dict()  # filled in place, since torch attaches the layers' versions
            self.best.update(map_nested(lambda x: x.to("cpu", copy=True), self.best, torch.is_tensor))
            # Without its settings, since those that `on_epoch_end` anneals are no cause for a warning.
            del self.best["settings_json"]

    def restore(self, method: Method) -> None:
        if self.best is not None:
            method.load_state_dict(self.best)


@dataclass
class Run:
    method: Method
    optimizer: Optimizer
    scheduler: LRScheduler | None
    epochs: int | None
    max_steps: int | None
    max_grad_norm: float | None
    stopping: EarlyStopping | None
    step: int = 0
    history: list[dict[str, float]] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        done, stopping = len(self.history), self.stopping
        if stopping is not None and done - stopping.best_epoch(self.history) >= stopping.patience:
            return True
        return done >= (self.epochs or math.inf) or self.step >= (self.max_steps or math.inf)
