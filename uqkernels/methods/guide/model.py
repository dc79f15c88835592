"""GUIDE: long-tailed recognition with experts whose refinement is gated by each class's uncertainty."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from ...metrics._inputs import Integers, as_labels, as_prior
from ...ops.jsd import uncertainty_decomposition
from ...ops.results import Decomposition
from ...runtime.checks import check_choice
from ...runtime.result import Result, register_result
from ...runtime.torch_private import functorch_is_active
from .. import ranks
from ..base import (
    Loader,
    Method,
    MethodOutput,
    Recipe,
    check_positive_int,
    check_range,
    check_target_shape,
    checked_features,
    cosine_decay,
    evaluating,
    resolve_recipe,
    row_mean,
    to_device,
)
from .blocks import CosineHead, ResidualMLP
from .gates import ClassGates, GatePolicy

MainLoss = Literal["per_expert", "joint"]

_RECIPES = {
    "recommended": {"main_loss": "per_expert", "slow_lr": 0.1, "align": True},
    "paper": {"main_loss": "joint", "slow_lr": 1e-4, "align": False},
}
_WARM_UP = 0.05  # share of the run


@register_result
@dataclass(frozen=True, eq=False)
class GUIDEPrediction(Result):
    """What `GUIDE.predict` returns. The uncertainties are in nats.

    Attributes:
        prediction: `[N]`, the most probable class.
        probs: `[N, C]`, the softmax of the experts' mean logits.
        confidence: `[N]`, the prediction's probability.
        aleatoric: `[N]`, the experts' mean entropy.
        epistemic: `[N]`, their Jensen-Shannon divergence.
        expert_logits: `[N, E, C]`.
        gates: `[N, E]`, the gates that were applied.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from uqkernels.methods import GUIDE
        >>> result = GUIDE(nn.Identity(), 8, class_counts=[90, 10]).predict(torch.randn(1, 8))
        >>> result.expert_logits.shape, result.gates  # at mid-range before training
        (torch.Size([1, 3, 2]), tensor([[0.5000, 0.5000, 0.5000]]))
    """

    prediction: Tensor
    probs: Tensor
    confidence: Tensor
    aleatoric: Tensor
    epistemic: Tensor
    expert_logits: Tensor  # [N, E, C]
    gates: Tensor  # [N, E], the gates that were applied


class GUIDE(Method):
    """Logit-adjusted experts on a shared backbone, for long-tailed classes.

    With π the training prior, and c a class that the model guesses for itself:

        h = backbone(x)        f_e = h + g[e, c] (refine_e(h) − h)
        z_e = scale · cos(f_e, the class weights of expert e)
        g[e, c] = low + (high − low) σ(a_e epistemic_c / ln E − b_e aleatoric_c / ln C + γ_e)
        loss = cross-entropy of z_e + τ_e ln π + decorrelation_weight · cos(f_e, f_e′)
               − diversity_weight · JSD of the experts

    docs/guide.md has the details and the measurements.

    Args:
        backbone: maps N inputs to vectors `[N, D]` or maps `[N, D, ...]`.
        feature_dim: D.
        class_counts: `[C]`, the number of training samples of each class, at least one each.
        num_experts: E.
        recipe: "recommended" or "paper". It sets `main_loss`, `align` and `slow_lr`, to the first or the
            second value in brackets.
        refine: makes one expert's shape-preserving block from D; `ResidualBlock` suits maps.
        levels: which of 1 (the specialisation terms), 2 (class gates) and 3 (the slow step) are on.
            Level 3 tunes the gates, so it does nothing without level 2.
        gate_policy: what opens a class's gates: "decomposed" as above, its "total" uncertainty, its
            "inverse_frequency", or nothing ("constant").
        main_loss: "per_expert" averages the experts' cross-entropies; "joint" takes one of their mean logits
            ["per_expert", "joint"].
        tau: `[E]`, the logit adjustments; by default spread evenly over 0 to 2, or 1 for a single expert.
        decorrelation_weight, diversity_weight: level 1's weights on the features' cosine and on the JSD.
        temperature: softens the experts before their uncertainty is decomposed.
        align: removes the differences between the experts' `tau` before their uncertainty is decomposed.
            Without it they disagree by construction [True, False].
        gate_range: (low, high).
        momentum: the share of a class's average uncertainty that survives an epoch.
        slow_lr: the learning rate of level 3's step in (a, b, γ) [0.1, 1e-4].
        scale: of the cosine heads.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from uqkernels.methods import GUIDE, count_classes, fit
        >>> target = torch.tensor([0] * 25 + [1] * 10 + [2] * 5)
        >>> train, val = [(torch.eye(3)[target], target)], [(torch.eye(3), torch.arange(3))]
        >>> model = GUIDE(nn.Linear(3, 16), feature_dim=16, class_counts=count_classes(target))
        >>> history = fit(model, train, val, epochs=30, lr=0.01, progress=False)
        >>> model.predict(torch.eye(3)).prediction
        tensor([0, 1, 2])
    """

    class_counts: Tensor
    tau: Tensor
    _UNCOMPARED = ("class_counts",)  # it is loaded with the weights

    def __init__(
        self,
        backbone: nn.Module,
        feature_dim: int,
        class_counts: Integers,
        num_experts: int = 3,
        *,
        recipe: Recipe = "recommended",
        refine: Callable[[int], nn.Module] = ResidualMLP,
        levels: Collection[int] = (1, 2, 3),
        gate_policy: GatePolicy = "decomposed",
        main_loss: MainLoss | None = None,
        tau: Sequence[float] | None = None,
        decorrelation_weight: float = 0.1,
        diversity_weight: float = 0.2,
        temperature: float = 1.0,
        align: bool | None = None,
        gate_range: tuple[float, float] = (0.1, 0.9),
        momentum: float = 0.9,
        slow_lr: float | None = None,
        scale: float = 30.0,
    ) -> None:
        super().__init__()
        check_positive_int(feature_dim=feature_dim, num_experts=num_experts)
        check_choice("gate_policy", gate_policy, get_args(GatePolicy))
        if not isinstance(levels, Collection) or not set(levels) <= {1, 2, 3}:
            raise ValueError(f"levels must be a collection of 1, 2 and 3, such as (1, 2), got {levels!r}")
        if isinstance(refine, nn.Module):
            raise TypeError("refine must make a new block for each expert: pass a class or a function")
        chosen = resolve_recipe(_RECIPES, recipe, main_loss=main_loss, slow_lr=slow_lr, align=align)
        self.main_loss, self.slow_lr, self.align = chosen["main_loss"], chosen["slow_lr"], chosen["align"]
        check_choice("main_loss", self.main_loss, get_args(MainLoss))
        check_range("positive", temperature=temperature, scale=scale, slow_lr=self.slow_lr)
        check_range(
            "non-negative", decorrelation_weight=decorrelation_weight, diversity_weight=diversity_weight
        )
        self.feature_dim, self.levels, self.temperature = feature_dim, frozenset(levels), temperature
        self.decorrelation_weight, self.diversity_weight = decorrelation_weight, diversity_weight

        counts = _checked_counts(class_counts)
        self.register_buffer("class_counts", counts)
        self.register_buffer("tau", _checked_tau(tau, num_experts), persistent=False)
        self.backbone = backbone
        self.refiners = nn.ModuleList(refine(feature_dim) for _ in range(num_experts))
        self.heads = nn.ModuleList(CosineHead(feature_dim, len(counts), scale) for _ in range(num_experts))
        policy = gate_policy if 2 in self.levels else None
        self.gates = ClassGates(counts, num_experts, policy, gate_range, momentum)

    def forward(self, x: Any, target: Tensor) -> MethodOutput:
        """The loss of a batch. In training mode it also feeds the class averages behind the gates.

        Args:
            x: N inputs of the backbone.
            target: `[N]`, class indices.

        Returns:
            A `MethodOutput` with the parts `main`, `cosine` and `jsd`, before their weights.
        """
        shared, deltas = self._encode(x)
        target = self._checked_target(target, shared.shape[0])
        features, logits = self._experts(shared, deltas, self._route(shared, deltas, self.gates()))
        main = self._main_loss(logits, target, self.class_counts)
        specialize = 1 in self.levels
        with torch.set_grad_enabled(specialize and torch.is_grad_enabled()):
            cosine = _mean_pairwise_cosine(features)
            uncertainty = self._decompose(logits)
            jsd = row_mean(uncertainty.epistemic)
        if self.training and not (_under_torch_func() or torch.compiler.is_exporting()):
            self.gates.observe(uncertainty.epistemic, uncertainty.aleatoric, target)
        parts = ranks.pool_means(
            {"main": main, "cosine": cosine, "jsd": jsd}, target.shape[0], self.process_group
        )
        loss = parts["main"]
        if specialize:
            loss = loss + self.decorrelation_weight * parts["cosine"] - self.diversity_weight * parts["jsd"]
        return MethodOutput(loss, {name: value.detach() for name, value in parts.items()})

    def predict(
        self, x: Any, *, two_step: bool = True, prior: Tensor | Sequence[float] | None = None
    ) -> GUIDEPrediction:
        """The prediction and its scores.

        Args:
            x: N inputs of the backbone.
            two_step: False stops after the first pass, which uses each expert's mean gate.
            prior: `[C]`, the class frequencies to predict for. None means equally frequent classes.

        Returns:
            A `GUIDEPrediction`.
        """
        with evaluating(self):
            shared, deltas = self._encode(x)
            gates = self._route(shared, deltas, self.gates(), two_step)
            _, logits = self._experts(shared, deltas, gates)
            if prior is not None:
                logits = logits + as_prior(prior, len(self.class_counts)).log().to(logits)
            uncertainty = self._decompose(logits)
            probs = logits.mean(1).softmax(-1)
            confidence, prediction = probs.max(-1)
        return GUIDEPrediction(
            prediction, probs, confidence, uncertainty.aleatoric, uncertainty.epistemic, logits, gates
        )

    def prepare(self, train_loader: Loader, val_loader: Loader | None = None) -> None:
        """Refuses a missing `val_loader` now rather than after the first epoch.

        Args:
            train_loader: not used.
            val_loader: needed if levels 2 and 3 are on.
        """
        self._slow_step_data(val_loader)

    def end_epoch(self, train_loader: Loader | None = None, val_loader: Loader | None = None) -> None:
        """Updates the class averages from the epoch's forward passes, then takes the slow step if it is on.

        Args:
            train_loader: not used.
            val_loader: yields held-out `(x, target)` batches for the slow step.
        """
        val_loader = self._slow_step_data(val_loader)
        self.gates.update_averages(self.process_group)
        if val_loader is not None:
            self.slow_step(val_loader)

    @torch.inference_mode(False)
    def slow_step(self, val_loader: Loader) -> Tensor:
        """One gradient step of the gates' (a, b, γ) on the whole set's main loss.

        Args:
            val_loader: yields held-out `(x, target)` batches. The logits are adjusted by their prior, so by
                nothing if they are balanced.

        Returns:
            `[3, E]`, the step that was added to `gates.controls`.
        """
        # The prior is known only after the last batch, so the pooled features wait in host memory.
        batches = []
        with evaluating(self):
            for x, target, *_ in self._batches(val_loader, "val_loader"):
                shared, deltas = self._encode(x)
                # The copy frees a target that was made in inference mode.
                target = self._checked_target(target, len(shared)).to("cpu", copy=True)
                batches.append((shared.cpu(), deltas.cpu(), target))
        counts = torch.zeros_like(self.class_counts)
        for *_, target in batches:
            counts += target.bincount(minlength=len(counts)).to(counts.device)
        ranks.sum_(counts, self.process_group)

        controls = self.gates.controls.clone().requires_grad_()
        gradient = torch.zeros_like(controls)
        with torch.enable_grad():
            for batch in batches:
                shared, deltas, target = to_device(batch, self.device)
                _, logits = self._experts(shared, deltas, self._route(shared, deltas, self.gates(controls)))
                # An absent class counts as one sample: its logit must stay finite.
                loss = self._main_loss(logits, target, counts.clamp(min=1))
                gradient += torch.autograd.grad(loss * len(target), controls)[0]
        step = -self.slow_lr * ranks.sum_(gradient, self.process_group) / counts.sum()
        if not step.isfinite().all():
            raise FloatingPointError("val_loader gave a non-finite gradient; the slow step was not applied")
        self.gates.controls += step
        return step

    def default_optimizer(self, lr: float | None = None) -> torch.optim.Optimizer:
        """SGD with a learning rate of 0.1, momentum 0.9 and weight decay 5e-4.

        Args:
            lr: replaces that learning rate.

        Returns:
            An optimiser over all parameters.
        """
        return torch.optim.SGD(self.parameters(), 0.1 if lr is None else lr, momentum=0.9, weight_decay=5e-4)

    def default_scheduler(self, optimizer: torch.optim.Optimizer, total_steps: int) -> LRScheduler:
        """A linear warm-up over the first twentieth of the run, under a cosine down to zero.

        Args:
            optimizer: whose learning rate to schedule.
            total_steps: the number of batches in the whole run.

        Returns:
            A scheduler to step after every batch.
        """

        def factor(step: int) -> float:
            return min((step + 1) / (_WARM_UP * total_steps), cosine_decay(step / total_steps))

        return LambdaLR(optimizer, factor)

    def _arguments(self) -> dict[str, Any]:
        gates = self.gates
        return super()._arguments() | {
            "num_experts": len(self.heads),
            "gate_policy": gates.policy or "decomposed",  # without level 2 it has no effect
            "gate_range": [float(end) for end in gates.gate_range],
            "momentum": float(gates.momentum),
            "scale": float(cast(CosineHead, self.heads[0]).scale),
        }

    def _slow_step_data(self, val_loader: Loader | None) -> Loader | None:
        if not self.levels >= {2, 3}:
            return None
        if val_loader is None:
            raise ValueError(
                "level 3 needs a val_loader: hold one out with stratified_split, or pass levels=(1, 2)"
            )
        return val_loader

    def _encode(self, x: Any) -> tuple[Tensor, Tensor]:
        """The pooled h, [N, 1, D], and each expert's pooled refine(h) − h, [N, E, D].

        Gating is linear, so it can follow the pooling: a second pass then costs only the heads.
        """
        h = checked_features(self.backbone(self._inputs(x)), self.feature_dim, maps=True)
        refined = [refiner(h) for refiner in self.refiners]
        if refined[0].shape != h.shape:
            raise ValueError(f"refine must keep the shape {list(h.shape)}, got {list(refined[0].shape)}")
        maps = [features.to(self.tau.dtype) for features in (h, *refined)]
        pooled = torch.stack([m.flatten(2).mean(2) if m.dim() > 2 else m for m in maps], dim=1)
        return pooled[:, :1], pooled[:, 1:] - pooled[:, :1]

    def _experts(self, shared: Tensor, deltas: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        """Features [N, E, D] and logits [N, E, C] under the gates [N, E]."""
        features = torch.addcmul(shared, gates.unsqueeze(-1), deltas)
        # Half precision would round a logit near 30 by more than most gate changes move it.
        with torch.autocast(features.device.type, enabled=False):
            logits = [head(f) for head, f in zip(self.heads, features.unbind(1), strict=True)]
        return features, torch.stack(logits, dim=1)

    def _route(self, shared: Tensor, deltas: Tensor, table: Tensor, two_step: bool = True) -> Tensor:
        """Each input's [N, E] gates from the [E, C] table, by a proxy class: a label would leak."""
        mean_gates = table.mean(1).expand(shared.shape[0], -1)
        if not two_step or self.gates.policy in (None, "constant"):
            return mean_gates
        with torch.no_grad():
            proxy = self._experts(shared, deltas, mean_gates)[1].mean(1).argmax(-1)
        return table.T[proxy]

    def _decompose(self, logits: Tensor) -> Decomposition:
        if self.align:
            logits = _adjust(logits, self.tau - self.tau.mean(), self.class_counts)
        return uncertainty_decomposition(logits, temperature=self.temperature, member_dim=1)

    def _main_loss(self, logits: Tensor, target: Tensor, counts: Tensor) -> Tensor:
        adjusted = _adjust(logits, self.tau, counts)
        if self.main_loss == "joint":
            adjusted = adjusted.mean(1)
        else:
            adjusted, target = adjusted.flatten(0, 1), target.repeat_interleave(len(self.heads))
        return F.cross_entropy(adjusted, target, reduction="sum") / max(target.shape[0], 1)

    def _checked_target(self, target: Tensor, rows: int) -> Tensor:
        check_target_shape(target, rows)
        if target.is_floating_point():
            raise TypeError(f"target must hold class indices, got {target.dtype}")
        # Elsewhere the values are out of reach, or reading them would wait for the device.
        if target.is_cpu and not (torch.compiler.is_compiling() or _under_torch_func()) and rows:
            as_labels("target", target, len(self.class_counts))
        return target.long()


def _under_torch_func() -> bool:
    """Its tensors can be neither read nor kept."""
    return functorch_is_active()


def _adjust(logits: Tensor, tau: Tensor, counts: Tensor) -> Tensor:
    """z_e + τ_e ln π, for the prior π of `counts`."""
    prior = counts.to(torch.promote_types(tau.dtype, torch.float32)) / counts.sum()
    return logits + tau.unsqueeze(-1) * prior.log()


def _mean_pairwise_cosine(features: Tensor) -> Tensor:
    """Over the rows and the pairs of experts of [N, E, D]; 0 for a single expert."""
    unit, experts = F.normalize(features, dim=-1), features.shape[1]
    pair_sums = unit.sum(1).square().sum(-1) - unit.square().sum(-1).sum(-1)
    return row_mean(pair_sums) / max(experts * (experts - 1), 1)


def _checked_counts(class_counts: Integers) -> Tensor:
    counts = as_labels("class_counts", class_counts).clone()
    if len(counts) < 2:
        raise ValueError(f"class_counts must cover at least two classes, got {len(counts)}")
    if empty := (counts == 0).nonzero().flatten().tolist():
        raise ValueError(
            f"class_counts is 0 for classes {empty[:10]}, whose log prior would be infinite: "
            "renumber the labels without them, or count them as 1"
        )
    return counts


def _checked_tau(tau: Sequence[float] | None, num_experts: int) -> Tensor:
    if tau is None:
        return torch.linspace(0, 2, num_experts) if num_experts > 1 else torch.ones(1)
    values = torch.as_tensor(tau, dtype=torch.get_default_dtype()).clone()
    if values.shape != (num_experts,) or not values.isfinite().all():
        raise ValueError(f"tau must hold one finite number for each of the {num_experts} experts, got {tau}")
    return values
