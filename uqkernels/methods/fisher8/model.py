"""Fisher8: heteroscedastic regression trained by normalised natural gradients of its two outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..._warnings import warn
from ...metrics.intervals import conformal_rank, gaussian_half_width
from ...ops.common import Normalize
from ...ops.fisher import fisher8_loss, gaussian_nll
from ...runtime.checks import check_choice
from ...runtime.result import Result, register_result
from .. import ranks
from ..base import (
    Loader,
    Method,
    MethodOutput,
    Recipe,
    check_positive_int,
    checked_features,
    evaluating,
    to_device,
)
from .checks import as_columns, check_scale, check_table, is_table
from .diagnostics import StepReadout, read_step
from .moments import Moments, mean_and_std

Loss = Literal["fisher8", "nll", "beta_nll", "faithful"]
LOSSES = get_args(Loss)
_LEARNING_RATES = {"recommended": 0.02, "paper": 0.005}
_MEASURED = ("target_mean", "target_std", "input_mean", "input_std", "calibration_scores")


@register_result
@dataclass(frozen=True, eq=False)
class Fisher8Prediction(Result):
    """What `Fisher8.predict` returns, in the target's units: each field `[N]` for one output, else `[N, K]`.

    Attributes:
        mean, std: of the predicted Gaussian.
        lower, upper: the ends of its central interval, or of the conformal one after `calibrate`.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from uqkernels.methods import Fisher8
        >>> result = Fisher8(nn.Identity(), 4).predict(torch.zeros(1, 4), level=0.95)
        >>> (result.upper - result.mean) / result.std
        tensor([1.9600])
    """

    mean: Tensor
    std: Tensor
    lower: Tensor
    upper: Tensor


class Fisher8(Method):
    """A linear (mean, log-variance) head on a backbone, trained by normalised natural gradients.

    With s = ln σ² and r = target − mean, on standardised targets:

        loss = mean of (s + r² exp(−s)) / 2
        grad_mean = u / ‖u‖ with u = −r        grad_s = v / ‖v‖ with v = 1 − r² exp(−s)

    docs/fisher8.md has the limits and the measurements.

    Args:
        backbone: maps N inputs to features `[N, D]`.
        feature_dim: D.
        num_outputs: K.
        loss: "fisher8", or one of the baselines "nll", "beta_nll" and "faithful".
        recipe: "recommended" decays SGD's learning rate from 0.02 to zero; "paper" holds it at 0.005.
        normalize: "batch" takes each output's norms over the batch; "point" scales each point's pair, which
            underestimates σ; "none" leaves the natural gradients as they are.
        beta: the exponent of "beta_nll".
        standardize: trains on standardised targets, whose moments `prepare` or `fit_targets` measures.
        standardize_inputs: likewise standardises the columns of `x`, which must be a table `[N, columns]`.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from uqkernels.methods import Fisher8, fit
        >>> x = torch.linspace(-1, 1, 64)[:, None]
        >>> model = Fisher8(nn.Identity(), feature_dim=1)
        >>> history = fit(model, [(x, 10 + 3 * x + 0.1 * torch.randn(64, 1))], epochs=60, progress=False)
        >>> model.predict(torch.tensor([[0.0], [1.0]])).mean.round()
        tensor([10., 13.])
    """

    target_mean: Tensor
    target_std: Tensor
    input_mean: Tensor
    input_std: Tensor
    #: `[n, K]`, ascending, with NaN for masked points; it has no rows until `calibrate`.
    calibration_scores: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        feature_dim: int,
        num_outputs: int = 1,
        loss: Loss = "fisher8",
        *,
        recipe: Recipe = "recommended",
        normalize: Normalize = "batch",
        beta: float = 0.5,
        standardize: bool = True,
        standardize_inputs: bool = False,
    ) -> None:
        super().__init__()
        check_positive_int(feature_dim=feature_dim, num_outputs=num_outputs)
        check_choice("loss", loss, LOSSES)
        check_choice("recipe", recipe, _LEARNING_RATES)
        check_choice("normalize", normalize, get_args(Normalize))
        if not 0 <= beta <= 1:
            raise ValueError(f"beta must be between 0 and 1, got {beta}")
        self.num_outputs, self.loss, self.recipe = num_outputs, loss, recipe
        self.normalize, self.beta, self.standardize = normalize, beta, standardize
        self.backbone = backbone
        self.mean_head = nn.Linear(feature_dim, num_outputs)
        self.log_var_head = nn.Linear(feature_dim, num_outputs)
        self.register_buffer("target_mean", torch.zeros(num_outputs))
        self.register_buffer("target_std", torch.ones(num_outputs))
        self.standardize_inputs = standardize_inputs
        for name in ("input_mean", "input_std"):
            self.register_buffer(name, torch.empty(0) if standardize_inputs else None)
        self.register_buffer("calibration_scores", torch.empty(0, num_outputs))
        # Python's values: checking them costs no device sync and no graph break.
        self.targets_fitted = self._calibration_is_stale = False
        self._calibration_rows: list[int] = []  # of each output

    @property
    def feature_dim(self) -> int:
        """D."""
        return self.mean_head.in_features

    def forward(self, x: Any, target: Tensor, mask: Tensor | None = None) -> MethodOutput:
        """The loss of a batch, on the standardised target.

        Args:
            x: N inputs of the backbone.
            target: `[N, K]`, or `[N]` for one output; in its own units.
            mask: bool, of the target's shape; true where a point is valid.

        Returns:
            A `MethodOutput` whose part `nll` is the plain Gaussian NLL, less its constant, under every loss.
        """
        self._check_targets_fitted()
        if self._calibration_rows and self.training and torch.is_grad_enabled():
            self._calibration_is_stale = True
        mean, log_var = self._gaussian(x)
        if not isinstance(target, Tensor):
            target, mask = to_device((target, mask), self.device)
        target, mask = as_columns((mean.shape[0], self.num_outputs), target, mask)
        target = (target - self.target_mean).to(self.target_mean.dtype) / self.target_std
        group = self.process_group
        if self.loss == "fisher8":
            loss = nll = fisher8_loss(
                mean, log_var, target, normalize=self.normalize, output_dim=1, mask=mask, process_group=group
            )
        elif self.loss == "nll":
            loss = nll = gaussian_nll(mean, log_var, target, mask=mask)
        elif self.loss == "beta_nll":
            loss = gaussian_nll(mean, log_var, target, beta=self.beta, mask=mask)
            nll = gaussian_nll(mean.detach(), log_var.detach(), target, mask=mask)
        else:
            nll = gaussian_nll(mean.detach(), log_var, target, mask=mask)
            loss = nll + gaussian_nll(mean, torch.zeros_like(mean), target, mask=mask)  # r²/2
        pooled = ranks.pool_means({"loss": loss, "nll": nll}, target.numel() if mask is None else mask, group)
        if self.loss == "fisher8" and group is not None:  # the op has already shared out the gradient
            pooled["loss"] = pooled["loss"].detach() + (loss - loss.detach())
        return MethodOutput(pooled["loss"], {"nll": pooled["nll"].detach()})

    def predict(self, x: Any, *, level: float = 0.95) -> Fisher8Prediction:
        """The predicted Gaussian and a central interval: its own, or after `calibrate` a conformal one.

        Args:
            x: N inputs of the backbone.
            level: the share of targets that the interval is meant to hold, between 0 and 1. After
                `calibrate` on n rows, at most n / (n + 1).

        Returns:
            A `Fisher8Prediction`.
        """
        half_width = self._half_width(level)
        mean, std = self._in_target_units(x)
        if self.num_outputs == 1:
            mean, std = mean.squeeze(1), std.squeeze(1)
        return Fisher8Prediction(mean, std, mean - half_width * std, mean + half_width * std)

    @torch.inference_mode(False)  # the buffer must stay writable
    def calibrate(self, loader: Loader) -> None:
        """Makes `predict`'s intervals split conformal: they then cover their `level`, on average over inputs.

        It keeps each output's |target − mean| / std in `calibration_scores`, which is part of the
        `state_dict`. `mean` and `std` do not change. Call it again after any further training.

        Args:
            loader: yields `(x, target)` or `(x, target, mask)` batches that the model was not trained on, and
                that are like those it will predict. A level of 0.9 needs 9 rows, and 0.99 needs 99.
        """
        self._check_targets_fitted()
        parts, targets = [], Moments(self.num_outputs)
        for x, *labels in self._batches(loader, "loader"):
            mean, std = (values.cpu().double() for values in self._in_target_units(x))
            target, mask = as_columns((len(mean), self.num_outputs), *labels[:2])
            targets.add(target, mask)
            # From here on NaN is a masked point, and inf a broken one.
            part = ((target.detach().cpu() - mean).abs() / std).nan_to_num(torch.inf, torch.inf)
            parts.append(part if mask is None else part.where(mask.cpu(), torch.nan))
        scores = torch.cat([part for own in ranks.gather(parts, self.process_group) for part in own])
        moments = mean_and_std(targets, "target", self.target_mean, self.process_group)
        if broken := int(scores.isinf().any(1).sum()):
            raise ValueError(f"the prediction is not finite in {broken} of loader's rows; look for NaN in x")
        shift = (moments - torch.stack([self.target_mean, self.target_std])) / self.target_std
        if self.standardize and shift.abs().max() < 1e-6:
            warn(
                "calibrate seems to have been given the training rows: their targets have the same mean and "
                "std. The intervals will be too narrow; hold some rows out of training for it"
            )
        self.calibration_scores = scores.sort(0).values.to(self.target_mean)
        self._calibration_rows, self._calibration_is_stale = _counts(scores), False

    def prepare(self, train_loader: Loader, val_loader: Loader | None = None) -> None:
        """Measures the moments that are not known yet: new ones would shift a trained model.

        Args:
            train_loader: as for `fit_targets`.
            val_loader: not used.
        """
        targets = self.standardize and not self.targets_fitted
        inputs = self.standardize_inputs and not len(self.input_mean)
        if targets or inputs:
            self._measure(train_loader, targets, inputs)

    def fit_targets(self, train_loader: Loader) -> None:
        """Sets `target_mean` and `target_std`, each `[K]`. A constant output keeps a std of 1.

        With `standardize_inputs` it also sets `input_mean` and `input_std`. Without, it warns of a table
        whose columns are too large or too small to train on.

        Args:
            train_loader: yields `(x, target)` or `(x, target, mask)` batches.
        """
        self._measure(train_loader, True, self.standardize_inputs)

    def measured_step(self, optimizer: Optimizer, x: Any) -> StepReadout:
        """`optimizer.step()`, and how far it moved the predictions.

        Args:
            optimizer: after the backward pass.
            x: the inputs of the batch.

        Returns:
            A `StepReadout`.
        """
        lr = max(float(group["lr"]) for group in optimizer.param_groups)
        with evaluating(self):
            before = self._gaussian(x)
        optimizer.step()
        with evaluating(self):
            return read_step(before, self._gaussian(x), lr)

    def default_optimizer(self, lr: float | None = None) -> Optimizer:
        """Plain SGD with the recipe's learning rate: an adaptive one would undo the normalisation.

        Args:
            lr: replaces that learning rate.

        Returns:
            An optimiser over all parameters.
        """
        return torch.optim.SGD(self.parameters(), lr=_LEARNING_RATES[self.recipe] if lr is None else lr)

    def default_scheduler(self, optimizer: Optimizer, total_steps: int) -> LRScheduler | None:
        """A cosine decay, because the natural gradients keep their norm at the optimum.

        Args:
            optimizer: whose learning rate to schedule.
            total_steps: the number of batches in the whole run.

        Returns:
            A scheduler to step after every batch, or None in the paper's recipe.
        """
        return None if self.recipe == "paper" else super().default_scheduler(optimizer, total_steps)

    def get_extra_state(self) -> Tensor:
        # A tensor, for safetensors. It keeps the shape of format 1, which had only the low bit.
        return torch.tensor(self.targets_fitted + 2 * self._calibration_is_stale, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self._calibration_is_stale, self.targets_fitted = map(bool, divmod(round(float(state)), 2))

    def __setstate__(self, state: dict[str, Any]) -> None:
        added = {"standardize_inputs": False, "_calibration_is_stale": False, "_calibration_rows": []}
        super().__setstate__(added | state)
        if "standardize_inputs" not in state:  # a pickle of 0.1.0
            self.register_buffer("input_mean", None)
            self.register_buffer("input_std", None)
            self.register_buffer("calibration_scores", self.target_mean.new_empty(0, self.num_outputs))

    def _upgrade(self, state: dict[str, Any], version: int) -> None:
        state.setdefault("calibration_scores", self.target_mean.new_empty(0, self.num_outputs))

    def _read_settings(self, state_dict: dict[str, Any], prefix: str, metadata: Any) -> Any:
        """Also makes room for the buffers whose length depends on the data."""
        settings = super()._read_settings(state_dict, prefix, metadata)
        for name, rest in (
            ("input_mean", ()),
            ("input_std", ()),
            ("calibration_scores", (self.num_outputs,)),
        ):
            saved, own = state_dict.get(prefix + name), getattr(self, name)
            if saved is not None and (own is None or own.shape != saved.shape):
                setattr(self, name, self.target_mean.new_empty(*saved.shape[:1], *rest))
        scores = state_dict.get(f"{prefix}calibration_scores")
        if scores is None:
            self._calibration_is_stale |= f"{prefix}mean_head.weight" in state_dict
        elif not scores.is_meta:
            self._calibration_rows = _counts(scores)
        return settings

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Fisher8":
        """Measurements stay in float32 or better: float16 ends at 65504, and bfloat16 has two digits."""
        before = {name: value for name in _MEASURED if (value := getattr(self, name)) is not None}
        super()._apply(fn, recurse)
        for name, value in before.items():
            if (after := getattr(self, name)).dtype in (torch.float16, torch.bfloat16):
                setattr(self, name, (after if value.is_meta else value).to(after.device, torch.float32))
        return self

    def _check_targets_fitted(self) -> None:
        if self.standardize and not self.targets_fitted:
            raise RuntimeError(
                "the targets' moments are unknown: call fit_targets(train_loader), or pass standardize=False"
            )

    @torch.inference_mode(False)
    def _measure(self, loader: Loader, fit_targets: bool, fit_inputs: bool) -> None:
        """One pass. It changes nothing unless all goes well."""
        targets, inputs, sample = Moments(self.num_outputs), None, None
        for x, *labels in self._batches(loader, "train_loader"):
            targets.add(*as_columns((len(labels[0]), self.num_outputs), *labels[:2]))
            if fit_inputs:
                check_table(x, None if sample is None else sample.shape[1])
            if is_table(x) and len(x) and (fit_inputs or x.is_floating_point()):
                inputs, sample = inputs or Moments(x.shape[1]), x if sample is None else sample
                if x.shape[1] == sample.shape[1]:
                    inputs.add(x)
        measured: dict[str, Tensor] = {}
        for name, moments, wanted in (("target", targets, fit_targets), ("input", inputs, fit_inputs)):
            if wanted:
                mean, std = mean_and_std(moments, name, self.target_mean, self.process_group)
                measured |= {f"{name}_mean": mean.clone(), f"{name}_std": std.clone()}
        if inputs and sample is not None and not self.standardize_inputs:
            check_scale(inputs, sample, self, self._in_target_units)
        for name, value in measured.items():
            if getattr(self, name).shape == value.shape:
                getattr(self, name).copy_(value)
            else:
                setattr(self, name, value)
        self.targets_fitted |= fit_targets
        self._calibration_is_stale = bool(self._calibration_rows)

    def _half_width(self, level: float) -> Tensor | float:
        """In stds, for each output."""
        if not self._calibration_rows:
            return gaussian_half_width(level)
        if self._calibration_is_stale:
            warn(
                "Fisher8 was trained after calibrate, so its intervals may miss their level; calibrate again"
            )
        rows = [conformal_rank(level, count) - 1 for count in self._calibration_rows]
        if min(rows) == max(rows):
            return self.calibration_scores[rows[0]]
        return torch.stack([self.calibration_scores[row, output] for output, row in enumerate(rows)])

    def _in_target_units(self, x: Any) -> tuple[Tensor, Tensor]:
        """The mean and std in evaluation mode, each [N, outputs]."""
        with evaluating(self):
            mean, log_var = (values.to(self.target_mean.dtype) for values in self._gaussian(x))
        return self.target_mean + self.target_std * mean, self.target_std * (log_var / 2).exp()

    def _standardized(self, x: Any) -> Any:
        if not self.standardize_inputs:
            return x
        if not len(self.input_mean):
            raise RuntimeError("the inputs' moments are unknown: call prepare(train_loader), as fit does")
        check_table(x, len(self.input_mean))
        dtype = next(self.backbone.parameters(), self.mean_head.weight).dtype
        return ((x.to(self.input_mean.dtype) - self.input_mean) / self.input_std).to(dtype)

    def _gaussian(self, x: Any) -> tuple[Tensor, Tensor]:
        """The standardised mean and log-variance, each [N, outputs]."""
        features = checked_features(self.backbone(self._standardized(self._inputs(x))), self.feature_dim)
        features = features.to(self.mean_head.weight.dtype)
        # In bfloat16 the mean would be rounded by more than a well-fitted model's std.
        with torch.autocast(features.device.type, enabled=False):
            log_var = self.log_var_head(features.detach() if self.loss == "faithful" else features)
            return self.mean_head(features), log_var


def _counts(scores: Tensor) -> list[int]:
    return (~scores.isnan()).sum(0).tolist() if len(scores) else []
