"""GEM-FI (arXiv 2605.03750): a gated mixture of evidential heads, scaled by the density of the features."""

import math
from dataclasses import dataclass
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops.dirichlet import evidential_loss
from ...ops.mixture import fisher_proxy, mixture_loss, mixture_uncertainty
from ...ops.results import EvidentialUncertainty, EvidentialUncertaintyWithProbs
from ...runtime.checks import check_choice
from ...runtime.result import register_result
from .. import ranks
from ..base import (
    IGNORE_INDEX,
    Loader,
    Method,
    MethodOutput,
    Recipe,
    check_positive_int,
    check_target_shape,
    checked_features,
    evaluating,
    labelled_rows,
    resolve_recipe,
    row_mean,
)
from .density import ClassGaussians, Covariance, Support
from .settings import RECIPES, Density, FisherLabels, Settings, Variant
from .spectral import apply_spectral_norm

_ENERGY_CLIP = 50.0
# Virtual outliers are drawn once an epoch, with the density; a step picks from this pool.
_OUTLIER_POOL = 2048
# Without validation data, ρ is standardised on every tenth training row, up to this many.
_MAX_HELD_OUT = 5000


@register_result
@dataclass(frozen=True, eq=False, kw_only=True)
class GEMPrediction(EvidentialUncertaintyWithProbs):
    """What `GEM.predict` returns: the fields of `EvidentialUncertainty`, `probs` included, and four more.

    Attributes:
        energy: `[N]`, the output of the energy network.
        log_density: `[N]`, of the features under the class Gaussians; 0 with `density="off"`.
        rho: `[N]`, the factor between 0 and 1 that the density puts on the evidence.
        weights: `[N, K]`, the router's.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from uqkernels.methods import GEM
        >>> result = GEM(nn.Identity(), 8, 5).predict(torch.randn(2, 8))
        >>> result.probs.shape, result.weights.shape, result.rho  # ρ is 1 until the density is fitted
        (torch.Size([2, 5]), torch.Size([2, 3]), tensor([1., 1.]))
    """

    energy: Tensor
    log_density: Tensor
    rho: Tensor
    weights: Tensor


@dataclass(frozen=True)
class _Readout:
    """What the small networks make of N rows of features."""

    energy: Tensor  # [N]
    gate: Tensor  # [N, C]
    routing: Tensor  # [N, K], before the softmax
    logits: Tensor  # [N, K, C]
    rho: Tensor | None  # [N]

    def first(self, rows: int) -> "_Readout":
        rho = None if self.rho is None else self.rho[:rows]
        return _Readout(self.energy[:rows], self.gate[:rows], self.routing[:rows], self.logits[:rows], rho)


class GEM(Method):
    """A classifier whose Dirichlet heads lose their evidence where training features were scarce.

        z = backbone(x)        c = [z, σ(energy(z))]        w = softmax(router(c))
        gate = low + (high − low) σ(G(c))                   ρ = σ((log density of z − shift) / spread)^γ
        α_k = ρ exp(clip(head_k(z))) + ε                    probs ∝ gate · Σ_k w_k α_k / Σ α_k

    docs/gem.md has each term of the loss, and the measurements.

    Args:
        backbone: maps N inputs to features `[N, D]`; `nn.Identity()` for cached features.
        feature_dim: D.
        num_classes: C.
        variant: "core" has one gated head; "mix" has three and a router; "fi" adds the Fisher, energy and
            entropy terms and the outliers.
        recipe: "recommended" or "paper"; it sets `density`, `density_in_training` and `head_weight`.
        num_heads: K. None leaves it to the variant.
        width: the hidden layer of the energy, gate, router and head networks.
        spectral_norm: on the energy and gate networks; `apply_spectral_norm` does the same to a backbone.
        gate_range: (low, high).
        clip: the heads' logits are clamped to ±clip.
        epsilon: ε, the concentration that each class has without evidence.
        density: "standardized" takes the shift and the spread from held-out data, "raw" makes them 0 and 1,
            and "off" makes ρ 1. None means "standardized", or "raw" in the paper's recipe.
        density_in_training: whether ρ enters the loss as well as `predict`. None means False, or True in the
            paper's recipe.
        density_exponent: γ.
        covariance: of the class Gaussians: "full" (C × D² numbers), "tied" (D²) or "diagonal" (C × D).
        shrinkage: how far each covariance is drawn towards the mean within-class variance, in (0, 1].
        kl_weight: on the heads' KL from the uniform Dirichlet.
        head_weight: on the heads' own log losses, so that each learns every input. None means 1, or 0 in the
            paper's recipe.
        balance_weight: on KL[uniform ‖ w], which keeps the router from picking one head.
        fisher_weight: on Σ_k w_k F_k, with F the `fisher_proxy`; in training it also tilts w to a low F.
        fisher_labels: F takes the predicted class ("pseudo") or the label ("true").
        energy_weight: on softplus(energy).
        outlier_energy_weight: with `energy_weight`, on softplus(energy_margin − energy) of the outliers.
        energy_margin: the energy that outliers should exceed.
        entropy_weight: on the entropy of `probs`.
        outlier_entropy_weight: on minus that entropy, for the outliers.
        virtual_outliers: how many unlikely draws from the Gaussians join each step; 0 for none.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from uqkernels.methods import GEM, fit
        >>> target = torch.arange(60) % 3
        >>> x = torch.eye(3)[target] + 0.1 * torch.randn(60, 3)
        >>> model = GEM(nn.Identity(), feature_dim=3, num_classes=3)
        >>> history = fit(model, [(x, target)], epochs=2, progress=False)
        >>> model.predict(x).strength.median() > model.predict(x + 5).strength.median()
        tensor(True)
    """

    outlier_pool: Tensor | None

    def __init__(
        self,
        backbone: nn.Module,
        feature_dim: int,
        num_classes: int,
        variant: Variant = "fi",
        *,
        recipe: Recipe = "recommended",
        num_heads: int | None = None,
        width: int = 64,
        spectral_norm: bool = True,
        gate_range: tuple[float, float] = (0.1, 0.9),
        clip: float = 10.0,
        epsilon: float = 1e-3,
        density: Density | None = None,
        density_in_training: bool | None = None,
        density_exponent: float = 1.2,
        covariance: Covariance = "full",
        shrinkage: float = 0.1,
        kl_weight: float = 1e-4,
        head_weight: float | None = None,
        balance_weight: float = 0.0,
        fisher_weight: float = 0.1,
        fisher_labels: FisherLabels = "pseudo",
        energy_weight: float = 0.01,
        outlier_energy_weight: float = 0.4,
        energy_margin: float = 3.0,
        entropy_weight: float = 0.005,
        outlier_entropy_weight: float = 0.002,
        virtual_outliers: int = 32,
    ) -> None:
        super().__init__()
        check_positive_int(feature_dim=feature_dim, num_classes=num_classes)
        check_choice("variant", variant, get_args(Variant))
        by_recipe = resolve_recipe(
            RECIPES, recipe, density=density, density_in_training=density_in_training, head_weight=head_weight
        )
        self.settings = chosen = Settings(
            num_heads=num_heads,
            width=width,
            spectral_norm=spectral_norm,
            gate_range=gate_range,
            clip=clip,
            epsilon=epsilon,
            density_exponent=density_exponent,
            covariance=covariance,
            shrinkage=shrinkage,
            kl_weight=kl_weight,
            balance_weight=balance_weight,
            fisher_weight=fisher_weight,
            fisher_labels=fisher_labels,
            energy_weight=energy_weight,
            outlier_energy_weight=outlier_energy_weight,
            energy_margin=energy_margin,
            entropy_weight=entropy_weight,
            outlier_entropy_weight=outlier_entropy_weight,
            virtual_outliers=virtual_outliers,
            **by_recipe,
        )
        self.num_heads = chosen.num_heads or (1 if variant == "core" else 3)
        if variant == "core" and self.num_heads != 1:
            raise ValueError(
                f'variant="core" has one head, got num_heads={self.num_heads}; use "mix" or "fi"'
            )
        self.backbone, self.feature_dim, self.num_classes = backbone, feature_dim, num_classes
        self.variant = variant

        def mlp(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(nn.Linear(inputs, chosen.width), nn.ReLU(), nn.Linear(chosen.width, outputs))

        self.energy = mlp(feature_dim, 1)
        self.gate = mlp(feature_dim + 1, num_classes)
        self.router = mlp(feature_dim + 1, self.num_heads) if self.num_heads > 1 else None
        self.heads = nn.ModuleList(mlp(feature_dim, num_classes) for _ in range(self.num_heads))
        if chosen.spectral_norm:
            apply_spectral_norm(self.energy)
            apply_spectral_norm(self.gate)

        virtual = variant == "fi" and chosen.virtual_outliers > 0
        self.register_buffer("outlier_pool", torch.zeros(_OUTLIER_POOL, feature_dim) if virtual else None)
        self.support = None
        if virtual or chosen.density != "off":
            gaussians = ClassGaussians(num_classes, feature_dim, chosen.covariance, chosen.shrinkage)
            self.support = Support(gaussians, chosen.density_exponent)

    def forward(self, x: Any, target: Tensor, outliers: Tensor | None = None) -> MethodOutput:
        """The loss of a batch.

        Args:
            x: N inputs of the backbone.
            target: `[N]`, class indices; -100 leaves a row out of the terms that use labels.
            outliers: `[M, ...]`, inputs like `x` that belong to no class; for "fi" only.

        Returns:
            A `MethodOutput`. Its parts are the loss's terms, weights included, so they add up to it;
            `clipped`, the share of logits beyond the clip; and `head_usage_k`, head k's mean weight.
        """
        features, outlier_weights = self._features_and_outliers(x, outliers)
        settings, rows = self.settings, features.shape[0] - outlier_weights.shape[0]
        check_target_shape(target, rows)
        everything = self._read(
            features, self._density(features)[1] if settings.density_in_training else None
        )
        batch = everything.first(rows)
        weights = usage = batch.routing.softmax(1)

        terms = {}
        if self.variant == "fi":
            fisher = fisher_proxy(
                batch.logits, target if settings.fisher_labels == "true" else None, member_dim=1
            )
            if self.training:
                share = fisher / fisher.sum(1, keepdim=True).clamp_min(1e-30)
                weights = (batch.routing + settings.fisher_weight * (1 - share)).softmax(1)
            terms["fisher"] = settings.fisher_weight * row_mean((weights * fisher).sum(1))
            terms |= self._energy_and_entropy_terms(everything, weights, outlier_weights)
        terms["evidential"] = self._evidential_term(batch, weights, target)
        if settings.head_weight:
            terms["heads"] = settings.head_weight * self._heads_nll(batch, target)
        if settings.balance_weight and self.router is not None:
            # KL[uniform ‖ w]. Left alone, the router picks one head, and the mixture is that head.
            imbalance = -row_mean(batch.routing.float().log_softmax(1).mean(1) + math.log(self.num_heads))
            terms["balance"] = settings.balance_weight * imbalance

        parts = {
            **terms,
            "clipped": row_mean((batch.logits.abs() > settings.clip).float().flatten()),
            **{f"head_usage_{head}": mean for head, mean in enumerate(row_mean(usage))},
        }
        if self.process_group is not None:
            exceptions = {
                **dict.fromkeys(("evidential", "heads"), target.long() != IGNORE_INDEX),
                **dict.fromkeys(("outlier_energy", "outlier_entropy"), outlier_weights),
            }
            parts = ranks.pool_means(parts, rows, self.process_group, exceptions)
        loss = torch.stack([parts[name] for name in terms]).sum()
        return MethodOutput(loss, {name: value.detach() for name, value in parts.items()})

    def predict(self, x: Any) -> GEMPrediction:
        """The prediction and its scores. A low `strength` is the best sign of an out-of-distribution input.

        Args:
            x: N inputs of the backbone.

        Returns:
            A `GEMPrediction`.
        """
        with evaluating(self):
            features = self._features(x)
            log_density, rho = self._density(features)
            readout = self._read(features, rho)
            weights = readout.routing.softmax(1)
            scores = self._scores(readout, weights, return_probs=True)
        extras = {"energy": readout.energy, "log_density": log_density, "rho": rho, "weights": weights}
        return GEMPrediction(**vars(scores), **extras)

    def end_epoch(self, train_loader: Loader, val_loader: Loader | None = None) -> None:
        """Refits the density to the training features, standardises ρ, and draws new virtual outliers.

        Args:
            train_loader: yields `(x, target, ...)` batches.
            val_loader: on which ρ is standardised. Without it a tenth of the training rows serves, and is
                kept out of the Gaussians.
        """
        if self.support is None:
            return
        gaussians, group = self.support.gaussians, self.process_group
        standardize = self.settings.density == "standardized"
        with evaluating(self):
            sums, held_out, seen = gaussians.new_sums(), [gaussians.means[:0]], 0
            for x, target, *_ in self._batches(train_loader, "train_loader"):
                features = self._features(x)
                keep = labelled_rows(target, len(features), self.num_classes)
                if standardize and val_loader is None and seen < 10 * _MAX_HELD_OUT:
                    tenth = torch.arange(seen, seen + len(features), device=features.device) % 10 == 9
                    held_out.append(features[tenth])
                    keep &= ~tenth
                sums.add(features[keep], target[keep])
                seen += len(features)
            if standardize and val_loader is not None:
                held_out += [self._features(x) for x, *_ in self._batches(val_loader, "val_loader")]
            if standardize and sum(ranks.gather(sum(map(len, held_out)), group)) < 2:
                raise ValueError(
                    'density="standardized" needs 2 rows in val_loader, or else 20 in train_loader'
                )

            for total in (sums.counts, sums.totals, sums.products):
                ranks.sum_(total, group)
            gaussians.fit(sums)
            self.support.fitted.fill_(True)
            if standardize:
                log_densities = ranks.gather(gaussians.log_density(torch.cat(held_out)).cpu(), group)
                self.support.standardize(torch.cat(log_densities))
            if self.outlier_pool is not None:
                self.outlier_pool.copy_(gaussians.sample_outliers(_OUTLIER_POOL))
                ranks.copy_from_first_([self.outlier_pool], group)

    def _features(self, x: Any) -> Tensor:
        return checked_features(self.backbone(x), self.feature_dim)

    def _features_and_outliers(self, x: Any, outliers: Tensor | None) -> tuple[Tensor, Tensor]:
        """The batch's features followed by the outliers', and each outlier's weight in their mean."""
        if outliers is not None:
            if self.variant != "fi":
                raise ValueError(f'only variant="fi" trains on outliers, and this is "{self.variant}"')
            if not isinstance(x, Tensor) or outliers.shape[1:] != x.shape[1:]:
                raise ValueError(f"outliers {tuple(outliers.shape)} and x must be tensors of one input shape")
            # One pass, or batch normalisation would hide the difference between the two.
            x = torch.cat([x, outliers])
        features = self._features(x)
        weights = torch.ones(0 if outliers is None else outliers.shape[0], device=features.device)
        if self.outlier_pool is not None and self.support is not None:
            picks = torch.randint(_OUTLIER_POOL, (self.settings.virtual_outliers,), device=features.device)
            features = torch.cat([features, self.outlier_pool[picks].to(features.dtype)])
            # The pool is empty before the first fit. A weight of 0 says so without waiting for the device.
            # The ranks' picks together count as one process's, or they would outweigh the user's outliers.
            weight = self.support.fitted / ranks.size_of(ranks.step_group(self.process_group))
            weights = torch.cat([weights, weight.expand(len(picks))])
        return features, weights

    def _read(self, features: Tensor, rho: Tensor | None) -> _Readout:
        energy = self.energy(features)
        context = torch.cat([features, energy.sigmoid()], dim=1)
        low, high = self.settings.gate_range
        gate = low + (high - low) * self.gate(context).sigmoid()
        routing = torch.zeros_like(energy) if self.router is None else self.router(context)
        logits = torch.stack([head(features) for head in self.heads], dim=1)
        return _Readout(energy[:, 0], gate, routing, logits, rho)

    def _density(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The log density (0 with the density off) and ρ."""
        if self.support is None or self.settings.density == "off":
            return features.new_zeros(features.shape[0]), features.new_ones(features.shape[0])
        log_density = self.support.gaussians.log_density(features)
        return log_density, self.support(log_density)

    def _evidence(self, rho: Tensor | None) -> dict[str, Any]:
        return {"activation": "exp", "prior": self.settings.epsilon, "clip": self.settings.clip, "scale": rho}

    def _scores(
        self, readout: _Readout, weights: Tensor, return_probs: bool = False
    ) -> EvidentialUncertainty:
        options = {"gate": readout.gate, "return_probs": return_probs, **self._evidence(readout.rho)}
        return mixture_uncertainty(readout.logits, weights, member_dim=1, **options)

    def _evidential_term(self, batch: _Readout, weights: Tensor, target: Tensor) -> Tensor:
        options = {"gate": batch.gate, "kl_weight": self.settings.kl_weight, **self._evidence(batch.rho)}
        if self.variant == "core":
            return evidential_loss(
                batch.logits[:, 0], target, data_term="brier", kl_mask_target=False, **options
            )
        return mixture_loss(batch.logits, weights, target, member_dim=1, **options)

    def _heads_nll(self, batch: _Readout, target: Tensor) -> Tensor:
        """mean_k −ln p_k,y: every head learns every input, not only those routed to it."""
        rho = None if batch.rho is None else batch.rho[:, None].expand_as(batch.routing)
        targets = target[:, None].expand_as(batch.routing)
        return evidential_loss(batch.logits, targets, kl_weight=0.0, **self._evidence(rho))

    def _energy_and_entropy_terms(
        self, everything: _Readout, batch_weights: Tensor, outlier_weights: Tensor
    ) -> dict[str, Tensor]:
        settings, rows = self.settings, batch_weights.shape[0]
        outlier_shares = outlier_weights / outlier_weights.sum().clamp_min(1e-30)
        weights = torch.cat([batch_weights, everything.routing[rows:].softmax(1)])
        entropy = self._scores(everything, weights).entropy
        energy = everything.energy.clamp(-_ENERGY_CLIP, _ENERGY_CLIP)
        shortfall = (outlier_shares * F.softplus(settings.energy_margin - energy[rows:])).sum()
        return {
            "energy": settings.energy_weight * row_mean(F.softplus(energy[:rows])),
            "outlier_energy": settings.energy_weight * settings.outlier_energy_weight * shortfall,
            "entropy": settings.entropy_weight * row_mean(entropy[:rows]),
            "outlier_entropy": -settings.outlier_entropy_weight * (outlier_shares * entropy[rows:]).sum(),
        }
