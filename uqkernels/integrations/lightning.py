"""Any method as a `LightningModule`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from .._extras import require
from .._warnings import warn
from ..methods import ranks
from ..methods.base import Method, MethodOutput
from ..methods.batches import STREAM_BATCHES, as_batch, inputs_of, to_device
from ..methods.training.guards import BufferGuard, call_guarded, non_finite_error
from ..methods.training.loop import reschedule, share_buffers

require("lightning", "lightning", __name__)

from lightning.pytorch import Callback, LightningModule  # noqa: E402
from lightning.pytorch.utilities import CombinedLoader  # noqa: E402

__all__ = ["LightningMethod"]


class LightningMethod(LightningModule):
    """Trains a method with Lightning's `Trainer`, in the order in which `fit` would.

    `prepare` runs before the first step, and `end_epoch` between an epoch's last step and its validation.
    Both read the trainer's loaders, in its precision. It logs `loss`, `val_loss` and their parts.
    For another optimiser override `configure_optimizers`, and for `predict`'s options `forward`.

    Args:
        method: such as a `GEM`. It is trained in place, and stays at hand as `.method`.
        lr: overrides the learning rate of the method's own optimiser.

    Example:
        >>> import lightning, torch
        >>> from uqkernels.integrations.lightning import LightningMethod
        >>> from uqkernels.methods import Fisher8
        >>> x = torch.randn(64, 4)
        >>> loader = torch.utils.data.DataLoader(list(zip(x, x.sum(1))), batch_size=16)
        >>> module = LightningMethod(Fisher8(torch.nn.Identity(), 4))
        >>> trainer = lightning.Trainer(max_epochs=2, barebones=True, accelerator="cpu")
        >>> trainer.fit(module, loader)
        >>> trainer.predict(module, loader)[0].std.shape
        torch.Size([16])
    """

    def __init__(self, method: Method, *, lr: float | None = None) -> None:
        super().__init__()
        if not isinstance(method, Method):
            raise TypeError(f"method must be a uqkernels.methods.Method, got {type(method).__name__}")
        self.method, self.lr = method, lr
        self._owes_end_epoch = False

    def forward(self, x: Any) -> Any:
        """The method's `predict`.

        Args:
            x: N inputs.

        Returns:
            The method's prediction.
        """
        return self.method.predict(x)

    def configure_optimizers(self) -> Any:
        optimizer, steps = self.method.default_optimizer(self.lr), self.trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            warn("the Trainer's run has no known length, so the learning rate stays constant; set max_steps")
            return optimizer
        if (scheduler := self.method.default_scheduler(optimizer, int(steps))) is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_callbacks(self) -> list[Callback]:
        return [_EndEpoch()]

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        with self._guard.undone_on_error():
            output = self._step(batch, "train_dataloader", "")
            fault = self._guard.find_fault(output.loss.item())
            if ranks.count(fault is not None, self.device, self.method.process_group):
                values = {name: part.item() for name, part in output.parts.items()}
                raise non_finite_error(fault or "loss", values, self.current_epoch + 1, self.global_step + 1)
        self._owes_end_epoch, self.method.rejection_threshold = True, None
        return output.loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if not self.trainer.sanity_checking:  # which comes before `prepare`
            self._step(batch, "val_dataloader", "val_")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "test_dataloader", "test_")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self(self.method._inputs(to_device(inputs_of(batch), self.device)))

    def on_fit_start(self) -> None:
        if self.trainer.world_size > 1 and self._ddp is None:
            raise ValueError('on several devices a method needs strategy="ddp"')
        if not self.method.training:  # as `fit` and `from_pretrained` leave it; Lightning would keep that
            self.method.train()

    def on_train_start(self) -> None:
        self._guard = BufferGuard(self.method)
        if self._ddp is not None:
            self.method.process_group = self._ddp.process_group
        if self.global_step == 0:
            self._call("prepare")
            return
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, LambdaLR):
                reschedule(config.scheduler)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        # A GradScaler expects some gradients to overflow, and skips their steps.
        if getattr(self.trainer.precision_plugin, "scaler", None) is None:
            gradients = [x.grad for x in self.parameters() if x.grad is not None]
            if not nn.utils.get_total_norm(gradients).isfinite():
                optimizer.zero_grad()
                raise non_finite_error("gradient", {}, self.current_epoch + 1, self.global_step + 1)

    def on_train_epoch_end(self) -> None:
        self._end_epoch()  # if a callback cut the epoch short

    def teardown(self, stage: str) -> None:
        if stage == "fit" and self.trainer.world_size > 1:
            self.method.process_group = None

    @property
    def _ddp(self) -> DistributedDataParallel | None:
        wrapper = self.trainer.strategy.model
        return wrapper if isinstance(wrapper, DistributedDataParallel) else None

    def _step(self, batch: Any, name: str, prefix: str) -> MethodOutput:
        x, target, *rest = to_device(as_batch(batch, name), self.device)
        output = self.method(self.method._inputs(x), target, *rest)
        options = {"on_epoch": True, "batch_size": len(target), "sync_dist": self.trainer.world_size > 1}
        self.log(f"{prefix}loss", output.loss, prog_bar=True, **options)
        self.log_dict({prefix + name: part for name, part in output.parts.items()}, **options)
        return output

    def _end_epoch(self) -> None:
        if self._owes_end_epoch:
            if self._ddp is not None:
                share_buffers(self._ddp)
            self._call("end_epoch")
            self._owes_end_epoch = False

    def _call(self, hook: Literal["prepare", "end_epoch"]) -> None:
        trainer = self.trainer
        loader, val_batches = trainer.train_dataloader, None
        if trainer.enable_validation:
            with _validating(trainer):  # under check_val_every_n_epoch, Lightning has yet to ask for them
                trainer.fit_loop.epoch_loop.val_loop.setup_data()
            # Of several, the first stands for the training distribution.
            first = CombinedLoader(trainer.val_dataloaders).flattened[0]
            val_batches = _Batches(self, first, trainer.num_val_batches[0], is_validation=True)
        with trainer.precision_plugin.forward_context():
            call_guarded(self.method, hook, _Batches(self, loader, trainer.num_training_batches), val_batches)
        if getattr(loader, "persistent_workers", False) and hook == "prepare":
            iter(loader)  # rewinds the one iterator of such a loader, which Lightning is about to read


class _EndEpoch(Callback):
    """A callback, since those run before any checkpoint is written, and a module's own hook after."""

    def on_train_batch_end(self, trainer: Any, module: LightningMethod, *batch: Any) -> None:
        if trainer.is_last_batch or trainer.should_stop or trainer.global_step == trainer.max_steps:
            module._end_epoch()


class _Batches:
    """A loader's batches as the steps get them: as many, and through the same hooks."""

    def __init__(
        self, module: LightningMethod, loader: Any, count: float, is_validation: bool = False
    ) -> None:
        self.module, self.loader, self.is_validation = module, loader, is_validation
        max_steps = module.trainer.max_steps
        endless = max(max_steps, STREAM_BATCHES) if max_steps > 0 else None
        self.count = int(count) if count < math.inf else endless

    def __iter__(self) -> Iterator[Any]:
        trainer = self.module.trainer
        for batch in islice(self.loader, self.count):
            with _validating(trainer, self.is_validation):
                batch = trainer.precision_plugin.convert_input(batch)
                for owner in filter(None, (trainer.datamodule, self.module)):
                    batch = owner.on_before_batch_transfer(batch, 0)
                batch = trainer.strategy.batch_to_device(batch)
            yield batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)


@contextmanager
def _validating(trainer: Any, is_validating: bool = True) -> Iterator[None]:
    stage = trainer.state.stage
    trainer.validating = is_validating
    try:
        yield
    finally:
        trainer.state.stage = stage
