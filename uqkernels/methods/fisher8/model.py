"""Fisher8: heteroscedastic regression trained by normalised natural gradients of its two outputs."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ...metrics.intervals import interval_half_width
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
)
from .diagnostics import StepReadout, read_step

Loss = Literal["fisher8", "nll", "beta_nll", "faithful"]
LOSSES = get_args(Loss)
_LEARNING_RATES = {"recommended": 0.02, "paper": 0.005}


@register_result
@dataclass(frozen=True, eq=False)
class Fisher8Prediction(Result):
    """What `Fisher8.predict` returns, in the target's units: each field `[N]` for one output, else `[N, K]`.

    Attributes:
        mean, std: of the predicted Gaussian.
        lower, upper: the ends of its central interval.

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
        self.targets_fitted = False  # a Python flag: checking it costs no device sync and no graph break

    def forward(self, x: Any, target: Tensor, mask: Tensor | None = None) -> MethodOutput:
        """The loss of a batch, on the standardised target.

        Args:
            x: N inputs of the backbone.
            target: `[N, K]`, or `[N]` for one output; in its own units.
            mask: bool, of the target's shape; true where a point is valid.

        Returns:
            A `MethodOutput` whose part `nll` is the plain Gaussian NLL, less its constant, under every loss.
        """
        if self.standardize and not self.targets_fitted:
            raise RuntimeError(
                "the targets' moments are unknown: call fit_targets(train_loader), or pass standardize=False"
            )
        mean, log_var = self._gaussian(x)
        target, mask = self._columns(target, mask, mean.shape[0])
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
        """The predicted Gaussian and its central interval.

        Args:
            x: N inputs of the backbone.
            level: the predicted mass that the interval holds, between 0 and 1.

        Returns:
            A `Fisher8Prediction`.
        """
        half_width = interval_half_width(level)
        with evaluating(self):
            mean, log_var = self._gaussian(x)
        mean = (self.target_mean + self.target_std * mean).squeeze(1)
        std = (self.target_std * (log_var / 2).exp()).squeeze(1)
        return Fisher8Prediction(mean, std, mean - half_width * std, mean + half_width * std)

    def prepare(self, train_loader: Loader, val_loader: Loader | None = None) -> None:
        """Measures the targets' moments, unless they are known: new ones would shift a trained model.

        Args:
            train_loader: as for `fit_targets`.
            val_loader: not used.
        """
        if self.standardize and not self.targets_fitted:
            self.fit_targets(train_loader)

    def fit_targets(self, train_loader: Loader) -> None:
        """Sets `target_mean` and `target_std`, each `[K]`. A constant output keeps a std of 1.

        Args:
            train_loader: yields `(x, target)` or `(x, target, mask)` batches.
        """
        sums = torch.zeros(3, self.num_outputs, dtype=torch.float64)  # of 1, y − origin and its square
        origin = torch.zeros_like(sums[0])
        for _, target, *masks in self._batches(train_loader, "train_loader"):
            target, mask = self._columns(target, masks[0] if masks else None, len(target))
            valid = torch.ones(target.shape, dtype=torch.bool) if mask is None else mask.cpu()
            values = torch.where(valid, target.cpu().double(), 0.0)
            if not values.isfinite().all():
                raise ValueError("target holds NaN or inf; yield (x, target, mask) to leave such points out")
            # Sums about a nearby origin keep the variance of targets such as timestamps.
            origin = torch.where(sums[0] > 0, origin, values.sum(0) / valid.sum(0).clamp(min=1))
            offsets = (values - origin) * valid
            sums += torch.stack([valid, offsets, offsets.square()]).sum(1)
        shift, second_moment = sums[1:] / sums[0].clamp(min=1)
        own = torch.stack([sums[0], origin + shift, (second_moment - shift.square()).clamp(min=0)])

        counts, means, variances = torch.stack(ranks.gather(own, self.process_group), dim=1)
        if unseen := (counts.sum(0) == 0).nonzero().flatten().tolist():
            raise ValueError(f"outputs {unseen} have no unmasked target")
        shares = counts / counts.sum(0)
        mean = (shares * means).sum(0)
        std = (shares * (variances + (means - mean).square())).sum(0).sqrt()
        self.target_mean.copy_(mean)
        self.target_std.copy_(torch.where(std > 1e-12 * mean.abs(), std, 1.0))
        self.targets_fitted = True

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
        return torch.tensor(self.targets_fitted)  # a tensor, so that safetensors can store it

    def set_extra_state(self, state: Tensor) -> None:
        self.targets_fitted = bool(state)

    def _gaussian(self, x: Any) -> tuple[Tensor, Tensor]:
        """The standardised mean and log-variance, each [N, outputs]."""
        features = checked_features(self.backbone(x), self.mean_head.in_features)
        features = features.to(self.mean_head.weight.dtype)
        # In bfloat16 the mean would be rounded by more than a well-fitted model's std.
        with torch.autocast(features.device.type, enabled=False):
            log_var = self.log_var_head(features.detach() if self.loss == "faithful" else features)
            return self.mean_head(features), log_var

    def _columns(self, target: Tensor, mask: Tensor | None, rows: int) -> tuple[Tensor, Tensor | None]:
        """`target` and `mask` as [N, outputs]; a single output may come as [N]."""
        shape = (rows, self.num_outputs)
        if target.shape != shape and not (self.num_outputs == 1 and target.shape == (rows,)):
            raise ValueError(
                f"target must have shape [N, num_outputs] = {list(shape)}, got {list(target.shape)}"
            )
        if mask is None:
            return target.reshape(shape), None
        if mask.shape != target.shape:
            raise ValueError(f"mask has shape {list(mask.shape)}, but target has {list(target.shape)}")
        if mask.dtype != torch.bool:
            raise TypeError(f"mask must be boolean, got {mask.dtype}")
        return target.reshape(shape), mask.reshape(shape)
