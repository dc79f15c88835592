"""GEM-FI (arXiv 2605.03750): a gated mixture of evidential heads, scaled by the density of the features."""

from collections.abc import Iterator, Sequence
from typing import Any, get_args

import torch
from torch import Tensor, nn

from ..._warnings import warn
from ...nn.density import FeatureDensity
from ...nn.gaussians import Covariance
from ...nn.rows import features_last, one_a_row
from ...runtime.checks import check_choice, integer
from .. import ranks
from ..base import (
    IGNORE_INDEX,
    Loader,
    Method,
    MethodOutput,
    Recipe,
    check_positive_int,
    checked_features,
    evaluating,
    resolve_recipe,
)
from .loss import Rows, loss_parts
from .readout import GEMPrediction, Readout
from .settings import RECIPES, Density, FisherLabels, Settings, Variant, checked_class_weight
from .spectral import apply_spectral_norm

# Virtual outliers are drawn once an epoch, with the density; a step picks from this pool.
_OUTLIER_POOL = 2048


class GEM(Method):
    """A classifier whose Dirichlet heads lose their evidence where training features were scarce.

        z = backbone(x)        c = [z, σ(energy(z))]        w = softmax(router(c))
        gate = low + (high − low) σ(G(c))                   ρ = σ((log density of z − shift) / spread)^γ
        α_k = ρ exp(clip(head_k(z))) + ε                    probs ∝ gate · Σ_k w_k α_k / Σ α_k

    docs/gem.md has each term of the loss, and the measurements.

    Args:
        backbone: maps N inputs to features `[N, D]`, or to feature maps whose every position is classified;
            `nn.Identity()` for cached features.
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
        class_weight: C numbers. The terms that use labels are then weighted means, as in cross-entropy.
        ignore_index: the label of a row that has none. In a map it marks a void position, which counts in no
            term; a whole input without a label still counts in the terms that need none.
        dim: the axis of the features, and then of the classes: 1 for `[N, D, H, W]`.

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
    class_weights: Tensor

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
        class_weight: Sequence[float] | Tensor | None = None,
        ignore_index: int = IGNORE_INDEX,
        dim: int = -1,
    ) -> None:
        super().__init__()
        check_positive_int(feature_dim=feature_dim, num_classes=num_classes)
        if num_classes == 1:
            warn("num_classes=1 leaves nothing to classify. A binary task has num_classes=2.")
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
            class_weight=checked_class_weight(class_weight, num_classes),
            ignore_index=integer("ignore_index", ignore_index, least=-(2**63)),
            dim=integer("dim", dim, least=-64),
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
        self._place_class_weights()
        self.support = None
        if virtual or chosen.density != "off":
            self.support = FeatureDensity(
                feature_dim,
                num_classes,
                covariance=chosen.covariance,
                shrinkage=chosen.shrinkage,
                normalize=False,
                quantile=0.05 if chosen.density == "standardized" else None,
                exponent=chosen.density_exponent,
                cap_quantile=None,  # the clip bounds the evidence
                ignore_index=chosen.ignore_index,
                dim=chosen.dim,
            )

    def forward(self, x: Any, target: Tensor, outliers: Tensor | None = None) -> MethodOutput:
        """The loss of a batch.

        Args:
            x: N inputs of the backbone.
            target: `[N]`, class indices; for feature maps, `[N, H, W]` or `[N, 1, H, W]`.
            outliers: `[M, ...]`, inputs like `x` that belong to no class; for "fi" only.

        Returns:
            A `MethodOutput`. Its parts are the loss's terms, weights included, so they add up to it;
            `clipped`, the share of logits beyond the clip; and `head_usage_k`, head k's mean weight.
        """
        features, shape, outlier_weights = self._features_and_outliers(x, outliers)
        rows = self._rows(target, shape, outlier_weights)
        rho = self._density(features)[1] if self.settings.density_in_training else None
        terms, figures = loss_parts(
            self.settings, self.variant, self.training, self._read(features, rho), rows
        )
        parts = terms | figures
        if self.process_group is not None:
            counted = rows.target.shape[0] if rows.counted is None else rows.counted
            parts = ranks.pool_means(parts, counted, self.process_group, rows.weights_by_part())
        loss = torch.stack([parts[name] for name in terms]).sum()
        return MethodOutput(loss, {name: value.detach() for name, value in parts.items()})

    def predict(self, x: Any) -> GEMPrediction:
        """The prediction and its scores. A low `strength` is the best sign of an out-of-distribution input.

        Args:
            x: N inputs of the backbone.

        Returns:
            A `GEMPrediction`.
        """
        if self.support is not None and self.settings.density != "off" and self.support.needs_fit:
            warn(
                "GEM's density has not been fitted, so no input loses evidence for being unfamiliar. Call "
                "end_epoch(train_loader, val_loader) after each epoch, as fit does."
            )
        with evaluating(self):
            maps = self._features(x)
            features = maps.flatten(0, -2)
            log_density, rho = self._density(features)
            readout = self._read(features, rho)
            weights = readout.routing.softmax(1)
            scores = readout.scores(self.settings, weights, return_probs=True)
        fields = vars(scores) | {"energy": readout.energy, "log_density": log_density, "rho": rho}
        fields = {
            name: y.unflatten(0, maps.shape[:-1]) for name, y in (fields | {"weights": weights}).items()
        }
        moved = {name: fields[name].movedim(-1, self.settings.dim) for name in ("probs", "weights")}
        return GEMPrediction(**(fields | moved))

    def end_epoch(self, train_loader: Loader, val_loader: Loader | None = None) -> None:
        """Refits the density to the training features, standardises ρ, and draws new virtual outliers.

        Args:
            train_loader: yields `(x, target, ...)` batches.
            val_loader: on which ρ is standardised. Without it a tenth of the training inputs serves, and is
                kept out of the Gaussians.

        Raises:
            FloatingPointError: if either loader gives NaN or infinite features. The model is then as it was.
        """
        if self.support is None:
            return

        def batches(loader: Loader, name: str) -> Iterator[tuple[Tensor, Tensor | None]]:
            for x, target, *_ in self._batches(loader, name):
                features = self._features(x)
                # A whole validation input needs no label; a map's labels say which positions are void.
                needs_labels = name == "train_loader" or features.ndim > 2
                yield features.movedim(-1, self.settings.dim), target if needs_labels else None

        with evaluating(self):
            held_out = None if val_loader is None else batches(val_loader, "val_loader")
            self.support.fit(
                batches(train_loader, "train_loader"), held_out, process_group=self.process_group
            )
            if self.outlier_pool is not None:
                self.outlier_pool.copy_(self.support.gaussians.sample_outliers(_OUTLIER_POOL))
                ranks.copy_from_first_([self.outlier_pool], self.process_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.support is not None and self.settings.density != "standardized":
            self.support.quantile = None  # which a pickle of 0.1.0 does not say

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._place_class_weights()  # which a model that was built on the meta device lacks

    def _place_class_weights(self) -> None:
        """They are a setting and no key, so that a state_dict loads under other weights or none."""
        if self.settings.class_weight is not None:
            weights = torch.tensor(self.settings.class_weight, device=self.format_version.device)
            self.register_buffer("class_weights", weights, persistent=False)

    def _features(self, x: Any) -> Tensor:
        """`[N, D]`, or `[N, ..., D]` for maps."""
        features = self.backbone(self._inputs(x))
        if not isinstance(features, Tensor) or features.ndim <= 2:
            features = checked_features(features, self.feature_dim)
        dtype = next(self.heads.parameters()).dtype
        if features.dtype != dtype and not (
            features.is_floating_point() and torch.is_autocast_enabled(features.device.type)
        ):
            features = features.to(dtype)  # such as features that were cached in half precision
        return features_last(features, self.feature_dim, self.settings.dim, "the backbone's output")

    def _features_and_outliers(self, x: Any, outliers: Tensor | None) -> tuple[Tensor, torch.Size, Tensor]:
        """Rows of features, the outliers' last; the shape of the batch's; the outliers' weights."""
        if outliers is not None:
            if self.variant != "fi":
                raise ValueError(f'only variant="fi" trains on outliers, and this is "{self.variant}"')
            x, outliers = self._inputs(x), self._inputs(outliers)
            if (
                not (isinstance(x, Tensor) and isinstance(outliers, Tensor))
                or outliers.shape[1:] != x.shape[1:]
            ):
                raise ValueError("outliers and x must be tensors of one input shape")
            # One pass, or batch normalisation would hide the difference between the two.
            x = torch.cat([x, outliers])
        maps = self._features(x)
        inputs = maps.shape[0] - (0 if outliers is None else outliers.shape[0])
        features, weights = (
            maps.flatten(0, -2),
            torch.ones(maps[inputs:].shape[:-1], device=maps.device).flatten(),
        )
        if self.outlier_pool is not None and self.support is not None:
            picks = torch.randint(_OUTLIER_POOL, (self.settings.virtual_outliers,), device=features.device)
            features = torch.cat([features, self.outlier_pool[picks].to(features.dtype)])
            # The pool is empty before the first fit. A weight of 0 says so without waiting for the device.
            # The ranks' picks together count as one process's, or they would outweigh the user's outliers.
            weight = self.support.fitted / ranks.size_of(ranks.step_group(self.process_group))
            weights = torch.cat([weights, weight.expand(len(picks))])
        return features, maps[:inputs].shape[:-1], weights

    def _rows(self, target: Tensor, shape: torch.Size, outlier_weights: Tensor) -> Rows:
        target = one_a_row("target", self._inputs(target), shape, self.settings.dim)
        if target.is_floating_point():
            raise TypeError("target must hold integer class indices, got floats; pass target.long()")
        target = target.long().flatten()
        labelled = target != self.settings.ignore_index
        target = target.where(labelled, IGNORE_INDEX)
        counted, by_class = (target != IGNORE_INDEX).float(), None
        if self.settings.class_weight is not None:  # a label that is out of range is for the op to report
            by_class = counted * self.class_weights[target.clamp(0, self.num_classes - 1)]
        return Rows(target, by_class, counted if len(shape) > 1 else None, outlier_weights)

    def _read(self, features: Tensor, rho: Tensor | None) -> Readout:
        energy = self.energy(features)
        context = torch.cat([features, energy.sigmoid()], dim=1)
        low, high = self.settings.gate_range
        gate = low + (high - low) * self.gate(context).sigmoid()
        routing = torch.zeros_like(energy) if self.router is None else self.router(context)
        logits = torch.stack([head(features) for head in self.heads], dim=1)
        return Readout(energy[:, 0], gate, routing, logits, rho)

    def _density(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The log density (0 with the density off) and ρ of rows `[N, D]`."""
        if self.support is None or self.settings.density == "off":
            return features.new_zeros(features.shape[0]), features.new_ones(features.shape[0])
        log_density = self.support.gaussians.log_density(features)
        return log_density, self.support.scale(log_density)
