"""ETN (arXiv 2604.08627): post-hoc evidence for a frozen classifier or language model."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args, overload

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._state import undone_on_error
from ..._warnings import warn
from ...nn.density import FeatureDensity
from ...ops.mixture import mixture_loss, mixture_target_kl, mixture_uncertainty
from ...ops.results import EvidentialUncertainty, EvidentialUncertaintyWithProbs
from ...runtime.checks import check_choice
from ...scaling.chunked import Members
from ...scaling.linear_logits import LinearLogits
from .. import ranks
from ..base import (
    IGNORE_INDEX,
    Loader,
    Method,
    MethodOutput,
    Recipe,
    check_positive_int,
    check_target_shape,
    labelled_rows,
    resolve_recipe,
)
from .blocks import ALL_ROWS, Block, blocks_of, paste
from .posterior import Posterior, Transforms, inverse_softplus
from .settings import RECIPES, SUPPORT, Activation, Direction, Settings, Transform
from .temperature import fit_temperature

# The matrix transform's last layer has width × C² weights: 8 million here.
MAX_MATRIX_CLASSES = 256
# With more classes, as in a vocabulary, most would have no row to fit them: the support is one Gaussian.
MAX_GAUSSIANS = 4096


class ETN(Method):
    """Turns a frozen model's logits z into a mixture of Dirichlets, by way of its hidden state h.

        (k, r) = softplus(MLP(h))        A_m ~ Gamma(k, r) for m = 1..M        α_m = f(A_m z) + b
        loss = data term + prior_weight · KL[Gamma(k, r) ‖ prior]

    Fit it on held-out data. A logit of -inf marks a class that its row lacks, and the row is treated as if it
    were that much narrower. docs/etn.md has the measurements.

    Args:
        hidden_dim: D, the size of h.
        num_classes: C.
        transform: A is a "scalar", a "vector" (a diagonal) or a "matrix" (up to 256 classes).
        recipe: "recommended" or "paper". It sets `kl` and the arguments that default to None, to the first or
            the second value in brackets.
        activation: f, "exp" or "softplus" ["exp", "softplus"].
        center: subtracts each row's mean logit, which cross-entropy leaves free [True, False].
        kl: the data term. None is −ln of the label's mean probability, "forward" is KL[target ‖ Dir(α)] and
            "reverse" swaps the two [None, "forward"].
        concentration: of that target Dirichlet at the label; it is 1 elsewhere.
        prior_weight: on the KL from the prior [1, 0.01].
        prior_mode, prior_variance: of the prior Gamma.
        prior_from_temperature: `prepare` moves the prior's mode to 1/T, for a fitted T [True, False].
        initial_b: where the learned b starts [0.01, 1].
        samples: M.
        width: the MLP's hidden layer.
        assume_finite: skips the search for -inf, which waits for the device and breaks a compiled graph.
        support: `prepare` also fits a `FeatureDensity` to the hidden states, and `predict` scales the
            evidence by it. Recommended: without it, `strength` knows only what the logits know.

    Example:
        >>> import torch
        >>> from uqkernels.methods import ETN, fit
        >>> logits, hidden = torch.randn(32, 10), torch.randn(32, 16)
        >>> model = ETN(hidden_dim=16, num_classes=10, support=True)
        >>> history = fit(model, [((logits, hidden), torch.arange(32) % 10)], epochs=1, progress=False)
        >>> torch.equal(model.predict((logits, hidden)).prediction, logits.argmax(1))
        True
    """

    _UNCOMPARED = ("assume_finite", "initial_b")
    support: FeatureDensity | None
    _has_temperature = False  # so that `predict` need not wait for the device to find out

    def __init__(
        self,
        hidden_dim: int,
        num_classes: int,
        transform: Transform = "scalar",
        *,
        recipe: Recipe = "recommended",
        activation: Activation | None = None,
        center: bool | None = None,
        kl: Direction | Literal["default"] | None = "default",
        concentration: float = 1e4,
        prior_weight: float | None = None,
        prior_mode: float = 10.0,
        prior_variance: float = 5.0,
        prior_from_temperature: bool | None = None,
        initial_b: float | None = None,
        samples: int = 20,
        width: int = 128,
        assume_finite: bool = False,
        support: bool = False,
    ) -> None:
        super().__init__()
        check_positive_int(hidden_dim=hidden_dim, num_classes=num_classes)
        if num_classes == 1:
            warn(
                "num_classes=1 leaves nothing to classify. For a binary model's one logit z [N, 1], pass "
                "num_classes=2 and the logits torch.cat([-z, z], 1) / 2."
            )
        check_choice("transform", transform, get_args(Transform))
        if transform == "matrix" and num_classes > MAX_MATRIX_CLASSES:
            raise ValueError(
                f'transform="matrix" takes at most {MAX_MATRIX_CLASSES} classes, got num_classes='
                f'{num_classes}; use "vector" or "scalar"'
            )
        self.hidden_dim, self.num_classes, self.transform = hidden_dim, num_classes, transform
        by_recipe = resolve_recipe(
            RECIPES,
            recipe,
            activation=activation,
            center=center,
            prior_weight=prior_weight,
            prior_from_temperature=prior_from_temperature,
            initial_b=initial_b,
        )
        if kl != "default":  # None is a choice of its own
            by_recipe["kl"] = kl
        self.settings = Settings(
            concentration=concentration,
            prior_mode=prior_mode,
            prior_variance=prior_variance,
            samples=samples,
            width=width,
            assume_finite=assume_finite,
            support=support,
            **by_recipe,
        )
        self.posterior = Posterior(
            hidden_dim,
            gammas=1 if transform == "scalar" else num_classes,
            matrix=transform == "matrix",
            width=self.settings.width,
            samples=self.settings.samples,
            mode=self.settings.prior_mode,
            variance=self.settings.prior_variance,
        )
        self.raw_b = nn.Parameter(torch.tensor(inverse_softplus(self.settings.initial_b)))
        gaussians = num_classes if num_classes <= MAX_GAUSSIANS else 1
        self.support = FeatureDensity(hidden_dim, gaussians, **SUPPORT) if support else None

    def forward(self, x: Sequence[Tensor], target: Tensor) -> MethodOutput:
        """The loss of a batch.

        Args:
            x: the pair of logits `[N, C]` and hidden states `[N, D]`, as an adapter returns it.
            target: `[N]`, class indices; rows with -100 are ignored.

        Returns:
            A `MethodOutput` with the parts `data`, `prior_kl` (before its weight), `scale` (the mean of A's
            diagonal) and `b`.
        """
        logits, hidden = self._unpack(x)
        target = self._inputs(target)
        check_target_shape(target, logits.shape[0])
        if target.is_floating_point():
            raise TypeError("target must hold integer class indices, got floats; pass target.long()")
        target = target.long()
        transforms, row_kl = self.posterior.sample(hidden)
        valid = target != IGNORE_INDEX
        rows = valid.sum().clamp_min(1)
        blocks = self._blocks(logits, transforms)
        data = sum((self._data_term(block, target) for block in blocks), row_kl.new_zeros(())) / rows
        prior_kl = torch.where(valid, row_kl, 0).sum() / rows
        scale = transforms.diagonal.sum() / max(transforms.diagonal.numel(), 1)
        parts = {"data": data, "prior_kl": prior_kl, "scale": scale}
        parts = ranks.pool_means(
            parts, target.shape[0], self.process_group, {"data": valid, "prior_kl": valid}
        )
        parts["b"] = self.b
        loss = parts["data"] + self.settings.prior_weight * parts["prior_kl"]
        return MethodOutput(loss, {name: value.detach() for name, value in parts.items()})

    @overload
    def predict(self, x: Sequence[Tensor]) -> EvidentialUncertaintyWithProbs: ...
    @overload
    def predict(self, x: tuple[LinearLogits, Tensor]) -> EvidentialUncertainty: ...
    @torch.no_grad()
    def predict(self, x: Sequence[Any]) -> EvidentialUncertainty:
        """Deterministic scores, from M fixed quantiles in place of draws.

        Args:
            x: the pair of logits `[..., C]` and hidden states `[..., D]`, such as an adapter returns. With a
                scalar transform the logits may be `LinearLogits`.

        Returns:
            An `EvidentialUncertainty` of `[...]`, with `probs` if the logits are stored. `prediction` is the
            frozen model's, and `confidence` is its probability.
        """
        logits, hidden = self._unpack(x, any_rows=True)
        if isinstance(logits, LinearLogits) and self.transform != "scalar":
            raise TypeError(
                f'logits can be LinearLogits only with transform="scalar", got {self.transform!r}'
            )
        rows, hidden = hidden.shape[:-1], hidden.reshape(-1, self.hidden_dim)
        transforms, scale = self.posterior.nodes(hidden), None
        if self.support is not None:
            strength = self._scores(logits, transforms)["strength"].reshape(-1)
            scale = self.support.scale(self.support.log_density(hidden), strength).reshape(rows)
        scores = self._scores(logits, transforms, scale, return_probs=True)
        if isinstance(logits, Tensor):
            scores["prediction"] = logits.argmax(-1)
            scores["confidence"] = scores["probs"].gather(-1, scores["prediction"][..., None])[..., 0]
        if self._needs_prepare:
            warn(
                "ETN has not been prepared, so it lacks its temperature or its support. Call "
                "prepare(train_loader) before the first step, as fit does."
            )
        return EvidentialUncertainty(**scores)

    def prepare(self, train_loader: Loader, val_loader: Loader | None = None) -> None:
        """Fits what the settings ask for: a temperature, whose inverse is the prior's mode, and the support.

        If it raises, as it does for NaN, the model is as it was.

        Args:
            train_loader: yields `((logits, hidden), target)` batches.
            val_loader: likewise. The support's shift and spread come from it, or else from a tenth of the
                training rows, which is kept out of the Gaussians.
        """
        with undone_on_error(self, parameters=False):
            if self.settings.prior_from_temperature:
                batches = [(logits, target) for logits, _, target in self._labelled(train_loader)]
                temperature = fit_temperature(batches, self.process_group)
                self.posterior.unit.fill_(1 / (temperature * self.settings.prior_mode))
                self._has_temperature = True
            if self.support is not None:
                single = self.num_classes > MAX_GAUSSIANS
                train = ((hidden, None if single else y) for _, hidden, y in self._labelled(train_loader))
                held_out = None
                if val_loader is not None:
                    held_out = ((hidden, None) for _, hidden, _ in self._labelled(val_loader, "val_loader"))
                self.support.fit(train, held_out, process_group=self.process_group)
                self.end_epoch(train_loader)

    @torch.no_grad()
    def end_epoch(self, train_loader: Loader, val_loader: Loader | None = None) -> None:
        """With `support`, refits the cap on the evidence, which training moves.

        Args:
            train_loader: yields `((logits, hidden), target)` batches.
            val_loader: not used.
        """
        if self.support is None:
            return
        strengths = [
            self._scores(logits, self.posterior.nodes(hidden))["strength"].cpu()
            for logits, hidden, _ in self._labelled(train_loader)
        ]
        everyone = ranks.gather(strengths, self.process_group)
        self.support.fit_cap(torch.cat([batch for own in everyone for batch in own]))

    def default_optimizer(self, lr: float | None = None) -> torch.optim.Optimizer:
        """Adam with a learning rate of 1e-3.

        Args:
            lr: replaces that learning rate.

        Returns:
            An optimiser over all parameters.
        """
        return torch.optim.Adam(self.parameters(), lr=1e-3 if lr is None else lr)

    @property
    def b(self) -> Tensor:
        """The concentration that every class has without evidence."""
        return F.softplus(self.raw_b)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not self.settings.support:
            self.support = None  # which a pickle of 0.1.0 lacks

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._has_temperature = False

    @property
    def _needs_prepare(self) -> bool:
        """Whether it is known that `prepare` has not run. While a graph is traced, nothing is known."""
        if torch.compiler.is_compiling() or self.posterior.unit.is_meta:
            return False
        if self.settings.prior_from_temperature and not self._has_temperature:
            self._has_temperature = bool(self.posterior.unit != 1)
            if not self._has_temperature:
                return True
        return self.support is not None and self.support.needs_fit

    def _labelled(self, loader: Loader, name: str = "train_loader") -> Iterator[tuple[Tensor, ...]]:
        """The logits, hidden states and labels of each batch's rows that have a label."""
        for x, target, *_ in self._batches(loader, name):
            logits, hidden = self._unpack(x)
            rows = labelled_rows(target, len(logits), self.num_classes)
            yield logits[rows], hidden[rows], target[rows]

    def _unpack(self, x: Sequence[Any], any_rows: bool = False) -> tuple[Any, Tensor]:
        """With `any_rows`, the rows may have any number of axes, and the logits need not be stored."""
        kinds = (Tensor, LinearLogits) if any_rows else Tensor
        is_pair = isinstance(x, tuple | list) and len(x) == 2
        if is_pair and not all(isinstance(part, (Tensor, LinearLogits)) for part in x):
            x = self._inputs(x)
        if not (is_pair and isinstance(x[0], kinds) and isinstance(x[1], Tensor)):
            raise TypeError("x must be the pair (logits, hidden) of tensors, as an adapter returns it")
        logits, hidden = x
        rows, shown = (logits.shape[:-1], "...") if any_rows else (logits.shape[:1], "N")
        if logits.shape != (*rows, self.num_classes) or hidden.shape != (*rows, self.hidden_dim):
            raise ValueError(
                f"x must be logits [{shown}, {self.num_classes}] and hidden [{shown}, {self.hidden_dim}], "
                f"got {tuple(logits.shape)} and {tuple(hidden.shape)}"
            )
        return logits.detach(), hidden.detach()

    def _blocks(self, logits: Tensor, transforms: Transforms) -> Iterator[Block]:
        return blocks_of(logits, transforms, self.settings, self.transform == "scalar")

    def _scores(
        self,
        logits: Tensor | LinearLogits,
        transforms: Transforms,
        scale: Tensor | None = None,
        return_probs: bool = False,
    ) -> dict[str, Any]:
        """The fields of `mixture_uncertainty` for logits `[..., C]` and a scale `[...]`."""
        rows, options = logits.shape[:-1], self._evidence_options()
        if isinstance(logits, LinearLogits):
            scales = transforms.diagonal[..., 0].T.reshape(self.settings.samples, *rows)
            shared: Any = Members([logits])
            options |= {"center": self.settings.center, "member_dim": 0}
            return vars(mixture_uncertainty(shared, member_scale=scales, scale=scale, **options))
        logits = logits.reshape(-1, self.num_classes)
        merged: dict[str, Tensor] = {}
        for block in self._blocks(logits, transforms):
            options["scale"] = None if scale is None else scale.reshape(-1)[block.rows]
            result = mixture_uncertainty(block.logits, return_probs=return_probs, **options, **block.options)
            scores = {name: values for name, values in vars(result).items() if values is not None}
            if block.rows is ALL_ROWS:
                merged = scores
            else:
                paste(merged, scores, block, logits.shape)
            del block, result, scores  # So that the next block reuses their memory.
        return {name: values.reshape(rows + values.shape[1:]) for name, values in merged.items()}

    def _evidence_options(self) -> dict[str, Any]:
        return {"activation": self.settings.activation, "prior": self.b, "clip": 60.0, "member_dim": 1}

    def _data_term(self, block: Block, target: Tensor) -> Tensor:
        target, options = target[block.rows], self._evidence_options() | block.options
        if block.classes is not None:
            found, ignored = block.classes == target[:, None], target == IGNORE_INDEX
            if not (found.any(1) | ignored).all():
                raise ValueError("target names a class that is out of range or whose logit is -inf")
            target = found.byte().argmax(1).masked_fill(ignored, IGNORE_INDEX)
        if self.settings.kl is None:
            return mixture_loss(block.logits, None, target, kl_weight=0.0, reduction="sum", **options)
        return mixture_target_kl(
            block.logits,
            target,
            concentration=self.settings.concentration,
            reverse=self.settings.kl == "reverse",
            reduction="sum",
            **options,
        )
