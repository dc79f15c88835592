"""A factor on a head's evidence that fades away from the training features."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Optional

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._state import KeepsSettings, undone_on_error
from .._warnings import warn
from ..runtime.checks import integer, number
from .gaussians import ClassGaussians, ClassSums, Covariance
from .rows import RowSample, features_last, one_a_row

Batches = Iterable[Sequence[Any]]
Group = Optional["dist.ProcessGroup"]  # quoted, since a torch built without distributed lacks the class

# Without held-out data, every tenth of the first inputs serves.
_STRIDE, _MAX_HELD_OUT_INPUTS = 10, 5000
# The quantiles come from a sample of this many rows, so a data set of maps need not fit in memory.
_MAX_HELD_OUT_ROWS = 1 << 16


class _Rows(NamedTuple):
    """The rows of a batch that are not ignored."""

    features: Tensor
    labels: Tensor | None
    strength: Tensor  # NaN if the batch has none
    inputs: Tensor  # the place of each row's input in the whole data set


class FeatureDensity(KeepsSettings):
    """The density of a network's features, as a `scale` on the evidence of any head.

    A network's evidence can grow without bound on inputs unlike its training data. This module fits one
    Gaussian a class to the training features. With ℓ the log density of their mixture:

        ρ = σ((ℓ − shift) / spread)^exponent        scale = ρ · min(1, cap / strength)

    The shift, the spread and the cap come from held-out data. The scale has no gradient, and is 1 until
    `fit`. All that is fitted is in the `state_dict`.

    Args:
        in_features: F, the number of features.
        num_classes: C. With 1 there is a single Gaussian, and no labels are needed.
        covariance: "tied" (F² numbers), "full" (C × F²) or "diagonal" (C × F).
        shrinkage: how far each covariance is drawn towards the mean within-class variance, in (0, 1].
        normalize: first scales each feature vector to unit length. That suits the wide last layer of a
            large classifier, and throws away too much of a narrow one.
        quantile: the shift is this quantile of the held-out ℓ, and the spread is their interquartile range
            over 1.349. None leaves them at 0 and 1.
        exponent: a larger one makes the evidence fade faster.
        cap_quantile: the cap is this quantile of the held-out `strength`. None means no cap.
        ignore_index: rows with this label, such as void pixels, count for nothing in `fit`.
        dim: the axis of the features: 1 for `[N, F, H, W]`. It is shown last.

    Example:
        >>> import torch, uqkernels
        >>> labels = torch.arange(300) % 3
        >>> features = torch.eye(4)[labels] + 0.1 * torch.randn(300, 4)
        >>> head, density = uqkernels.nn.EvidentialHead(4, 3), uqkernels.nn.FeatureDensity(4, 3)
        >>> density.fit([(features, labels, head.uncertainty(head(features)).strength)])
        >>> far = torch.tensor([[0.0, 0.0, 0.0, 30.0]])
        >>> logits = head(far)
        >>> head.uncertainty(logits, scale=density(far, head.uncertainty(logits).strength)).vacuity.item()
        1.0
    """

    fitted: Tensor
    shift: Tensor
    spread: Tensor
    cap: Tensor

    # For a module that was pickled, inside a GEM, before there were such settings.
    normalize, ignore_index, dim = False, -100, -1
    quantile: float | None = 0.05
    cap_quantile: float | None = None
    # What the buffers are known to hold, so that a call need not wait for the device to find out.
    _has_density = _has_cap = False

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        covariance: Covariance = "tied",
        shrinkage: float = 0.1,
        normalize: bool = False,
        quantile: float | None = 0.05,
        exponent: float = 3.0,
        cap_quantile: float | None = 0.5,
        ignore_index: int = -100,
        dim: int = -1,
    ) -> None:
        super().__init__()
        sizes = integer("num_classes", num_classes, least=1), integer("in_features", in_features, least=1)
        self.gaussians = ClassGaussians(*sizes, covariance, number("shrinkage", shrinkage))
        self.normalize, self.exponent = normalize, number("exponent", exponent, above=0)
        self.quantile, self.cap_quantile = _level("quantile", quantile), _level("cap_quantile", cap_quantile)
        self.ignore_index = integer("ignore_index", ignore_index, least=-(2**63))
        self.dim = integer("dim", dim, least=-64)
        self.register_buffer("fitted", torch.tensor(False))
        self.register_buffer("shift", torch.zeros(()))
        self.register_buffer("spread", torch.ones(()))
        if cap_quantile is not None:
            self.register_buffer("cap", torch.tensor(math.inf))

    def forward(self, features: Tensor, strength: Tensor | None = None) -> Tensor:
        """The factor on each row's evidence, to pass as `scale`.

        Args:
            features: `[N, ..., F]`.
            strength: `[N, ...]`, the head's own, without a scale. None leaves the cap out.

        Returns:
            `[N, ...]`, between 0 and 1.
        """
        if self.needs_fit:
            warn("FeatureDensity has not been fitted, so its scale is 1 everywhere. Call its fit first.")
        elif strength is not None and self._needs_cap:
            warn(
                "FeatureDensity has no cap, since fit got no strength. Give it (features, target, strength)."
            )
        return self.scale(self.log_density(features), strength)

    def log_density(self, features: Tensor) -> Tensor:
        """ℓ, which is a score of its own: it is low far from the training features.

        Args:
            features: `[N, ..., F]`.

        Returns:
            `[N, ...]`, in at least float32.
        """
        features = features_last(features, self.gaussians.means.shape[1], self.dim)
        return self.gaussians.log_density(self._prepared(features.flatten(0, -2))).view(features.shape[:-1])

    def scale(self, log_density: Tensor, strength: Tensor | None = None) -> Tensor:
        """What a call returns, for a caller that wants ℓ too and has computed it.

        Args:
            log_density: `[N, ...]`, ℓ.
            strength: `[N, ...]`, the head's own, without a scale. None leaves the cap out.

        Returns:
            `[N, ...]`, between 0 and 1.
        """
        scale = torch.sigmoid((log_density - self.shift) / self.spread) ** self.exponent
        if strength is not None and self.cap_quantile is not None:
            strength = one_a_row("strength", strength, log_density.shape, self.dim).detach()
            scale = scale * (self.cap / strength.to(scale.dtype)).clamp(max=1)
        return torch.where(self.fitted, scale, 1)

    @torch.no_grad()
    def fit(self, train: Batches, held_out: Batches | None = None, *, process_group: Group = None) -> None:
        """Fits everything anew, in one pass over each argument. If it raises, the module is as it was.

        Args:
            train: yields `(features, target)` or, for the cap, `(features, target, strength)`. A generator
                will do. `features` is `[N, ..., F]`, from the network in evaluation mode; the others are
                `[N, ...]`.
            held_out: likewise, of inputs that the network was not trained on; `target` may be None. Without
                it every tenth input of `train`, up to 5,000, serves and is kept out of the Gaussians.
            process_group: ranks that each bring a share of the data, and all end with the same fit.

        Raises:
            FloatingPointError: if a row that counts has NaN or infinite features.
        """
        with undone_on_error(self):
            sums, sample = self._collect(train, held_out)
            _pool(sums, process_group)
            if not sums.counts.any():
                raise ValueError("the density needs a labelled row, and the training data has none")
            self.gaussians.fit(sums)
            log_density = _gather(self.gaussians.log_density(sample[:, :-1]), process_group)
            if self.quantile is not None:
                self._standardize(log_density, self.quantile)
            if self.cap_quantile is not None:
                strength = _gather(sample[:, -1], process_group)
                self.cap.fill_(math.inf)
                if not strength.isnan().all():
                    self.fit_cap(strength)
            self.fitted.fill_(True)
        self._read_buffers()

    def fit_cap(self, strength: Tensor) -> None:
        """Fits the cap alone, for a head that has changed while the features have not.

        Args:
            strength: `[...]`, the head's own on inputs like the training data, without a scale.
        """
        if self.cap_quantile is None:
            raise ValueError("there is no cap to fit, since cap_quantile is None")
        strength = strength.detach().flatten()
        if not len(strength) or not (strength.isfinite() & (strength > 0)).all():
            raise FloatingPointError("the cap needs a strength that is positive and finite in every row")
        self.cap.copy_(strength.kthvalue(math.ceil(self.cap_quantile * len(strength))).values)
        self._read_buffers()

    @property
    def needs_fit(self) -> bool:
        """Whether it is known that `fit` has not run. While a graph is traced, nothing is known."""
        if torch.compiler.is_compiling() or self._has_density or self.fitted.is_meta:
            return False
        self._read_buffers()  # they may have been copied into, as a weight average does
        return not self._has_density

    @property
    def _needs_cap(self) -> bool:
        if torch.compiler.is_compiling() or self._has_cap or self.cap_quantile is None:
            return False
        self._read_buffers()
        return self._has_density and not self._has_cap

    @property
    def covariance(self) -> Covariance:
        """As it was given."""
        return self.gaussians.covariance

    @property
    def shrinkage(self) -> float:
        """As it was given."""
        return self.gaussians.shrinkage

    def extra_repr(self) -> str:
        classes, features = self.gaussians.means.shape
        names = (
            "covariance",
            "shrinkage",
            "normalize",
            "quantile",
            "exponent",
            "cap_quantile",
            "ignore_index",
            "dim",
        )
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{features}, {classes}, {settings}"

    def _read_buffers(self) -> None:
        if not self.fitted.is_meta:
            self._has_density = bool(self.fitted)
            self._has_cap = self.cap_quantile is not None and bool(self.cap.isfinite())

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._read_buffers()

    def _prepared(self, features: Tensor) -> Tensor:
        features = features.detach().to(torch.promote_types(self.shift.dtype, torch.float32))
        return F.normalize(features, dim=1) if self.normalize else features

    def _collect(self, train: Batches, held_out: Batches | None) -> tuple[ClassSums, Tensor]:
        """The sums of the training rows, and a sample of held-out rows: their features, then strength."""
        sums, needs_held_out = self.gaussians.new_sums(), (self.quantile, self.cap_quantile) != (None, None)
        sample = RowSample(F.pad(self._prepared(self.gaussians.means[:0]), (0, 1)), _MAX_HELD_OUT_ROWS)
        for features, labels, strength, inputs in self._rows(train, "train"):
            if labels is None:
                if len(sums.counts) > 1:
                    raise ValueError("target may be None only in held_out, or with num_classes=1")
                labels = torch.zeros_like(inputs)
            if needs_held_out and held_out is None:
                tenth = (inputs % _STRIDE == _STRIDE - 1) & (inputs < _STRIDE * _MAX_HELD_OUT_INPUTS)
                sample.add(torch.column_stack([features[tenth], strength[tenth]]))
                features, labels = features[~tenth], labels[~tenth]
            sums.add(features, labels)
        if needs_held_out and held_out is not None:
            for features, _, strength, _ in self._rows(held_out, "held_out"):
                sample.add(torch.column_stack([features, strength]))
        return sums, sample.rows()

    def _rows(self, batches: Batches, name: str) -> Iterator[_Rows]:
        (classes, size), device, seen = self.gaussians.means.shape, self.shift.device, 0
        for batch in batches:
            if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
                raise TypeError(
                    f"{name} must yield (features, target) or (features, target, strength), got a "
                    f"{type(batch).__name__}; for a single batch, call fit([(features, target)])"
                )
            features = features_last(torch.as_tensor(batch[0], device=device), size, self.dim)
            rows = features.shape[:-1]
            inputs = torch.arange(seen, seen + rows[0], device=device).repeat_interleave(rows[1:].numel())
            seen += rows[0]
            labels, kept = None, torch.ones_like(inputs, dtype=torch.bool)
            if batch[1] is not None:
                target = one_a_row("target", batch[1], rows, self.dim).to(device).flatten()
                kept = target.long() != self.ignore_index
                labels = target.long()[kept]
                if ((labels < 0) | (labels >= classes) | (labels != target[kept])).any():
                    raise ValueError(f"target must hold classes in [0, {classes}), or {self.ignore_index}")
            features = self._prepared(features[kept.view(rows)])
            strength = features.new_full(features.shape[:1], math.nan)
            if len(batch) == 3:
                strength = one_a_row("strength", batch[2], rows, self.dim).to(features).flatten()[kept]
            yield _Rows(features, labels, strength, inputs[kept])

    def _standardize(self, log_density: Tensor, quantile: float) -> None:
        if len(log_density) < 2:
            raise ValueError(
                "the density needs 2 held-out rows: give it validation data, or at least 20 training inputs"
            )
        if not log_density.isfinite().all():
            raise FloatingPointError(
                f"the density needs finite features, and {int((~log_density.isfinite()).sum())} of the "
                "held-out (validation) rows hold NaN, inf or huge values; the last fit is kept"
            )
        low, first, third = log_density.quantile(log_density.new_tensor([quantile, 0.25, 0.75]))
        self.shift.copy_(low)
        self.spread.copy_(((third - first) / 1.349).clamp_min(1e-3))


def _level(name: str, value: float | None) -> float | None:
    if value is not None and not 0 < number(name, value) <= 1:
        raise ValueError(f"{name} must be in (0, 1] or None, got {value}")
    return None if value is None else float(value)


def _pool(sums: ClassSums, group: Group) -> None:
    if group is not None:
        for total in (sums.counts, sums.totals, sums.products):
            dist.all_reduce(total, group=group)


def _gather(values: Tensor, group: Group) -> Tensor:
    """All ranks' values, on the CPU."""
    everyone = [values.to("cpu", copy=True)] * (1 if group is None else dist.get_world_size(group))
    if group is not None:
        dist.all_gather_object(everyone, everyone[0], group)
    return torch.cat(everyone)
