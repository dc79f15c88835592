"""Output layers that know how their logits become evidence, so that training and prediction agree."""

import math
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from .._state import KeepsSettings
from ..ops.common import Activation
from ..ops.dirichlet import dirichlet_uncertainty, evidential_loss
from ..ops.mixture import mixture_loss, mixture_uncertainty
from ..ops.results import EvidentialUncertainty, EvidentialUncertaintyWithProbs
from ..runtime.checks import check_axis, check_tensor, integer, number


def _along_dim(layer: nn.Module, features: Tensor, in_features: int, dim: int) -> Tensor:
    check_tensor("features", features)
    check_axis("dim", dim, "features", features)
    if features.shape[dim] != in_features:
        raise ValueError(
            f"features must have size {in_features} along dim={dim}, got shape {list(features.shape)}"
        )
    return layer(features.movedim(dim, -1)).movedim(-1, dim)


class _Head(KeepsSettings):
    _UNCOMPARED = ("dim",)
    center = False  # of a head that was pickled before there was such a setting

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        activation: Activation,
        prior: float,
        learn_prior: bool,
        clip: float,
        center: bool,
        dim: int,
    ) -> None:
        super().__init__()
        self.in_features = integer("in_features", in_features, least=1)
        self.num_classes = integer("num_classes", num_classes, least=1)
        self.activation, self.clip, self.center, self.dim = activation, clip, center, dim
        self._initial_prior = number("prior", prior, least=0)
        # Learning the logarithm keeps the prior positive.
        self.log_prior = (
            nn.Parameter(torch.tensor(math.log(number("a learned prior", prior, above=0))))
            if learn_prior
            else None
        )

    @property
    def prior(self) -> Tensor | float:
        """The concentration that each class has without evidence."""
        return self._initial_prior if self.log_prior is None else self.log_prior.exp()

    def _evidence(self) -> dict[str, Any]:
        return {"activation": self.activation, "prior": self.prior, "clip": self.clip, "center": self.center}

    def extra_repr(self) -> str:
        prior = self._initial_prior if self.log_prior is None else "learned"
        evidence = f"activation={self.activation!r}, prior={prior}, clip={self.clip}, center={self.center}"
        return f"{evidence}, dim={self.dim}"


class EvidentialHead(_Head):
    """A linear layer to the logits of one Dirichlet.

        logits = linear(features)        α = activation(logits) + prior

    Args:
        in_features: F, the number of features.
        num_classes: C.
        activation: "exp", "softplus", "relu" or "identity".
        prior: the concentration that each class has without evidence.
        learn_prior: whether the prior is a parameter, which starts at `prior`.
        clip: "exp" sees the logits clamped to ±clip; at most 60.
        center: first subtracts from the logits the mean of their row's finite ones.
        dim: the axis of the features, and then of the classes: 1 for `[N, F, H, W]`. It is shown last.

    Example:
        >>> import torch, uqkernels
        >>> head = uqkernels.nn.EvidentialHead(16, 10)
        >>> logits = head(torch.randn(4, 16))
        >>> head.loss(logits, torch.tensor([3, 1, 4, 1])).backward()
        >>> head.uncertainty(logits).vacuity.shape
        torch.Size([4])
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        activation: Activation = "exp",
        prior: float = 1.0,
        learn_prior: bool = False,
        clip: float = 30.0,
        center: bool = False,
        dim: int = -1,
    ) -> None:
        super().__init__(in_features, num_classes, activation, prior, learn_prior, clip, center, dim)
        self.linear = nn.Linear(self.in_features, self.num_classes)

    def forward(self, features: Tensor) -> Tensor:
        """The logits.

        Args:
            features: `[..., F]`.

        Returns:
            `[..., C]`.
        """
        return _along_dim(self.linear, features, self.in_features, self.dim)

    def loss(self, logits: Tensor, target: Tensor, **options: Any) -> Tensor:
        """`uqkernels.evidential_loss` with this head's settings.

        Args:
            logits: `[..., C]`, from this head.
            target: `[...]`, class indices; or `[..., C]`, floating soft labels.
            options: the function's other keywords, such as `kl_weight` and `reduction`.

        Returns:
            A 0-d tensor, or `[...]` with `reduction="none"`.
        """
        return evidential_loss(logits, target, **self._evidence(), dim=self.dim, **options)

    @overload
    def uncertainty(
        self, logits: Tensor, *, return_probs: Literal[True], **options: Any
    ) -> EvidentialUncertaintyWithProbs: ...
    @overload
    def uncertainty(self, logits: Tensor, **options: Any) -> EvidentialUncertainty: ...
    def uncertainty(self, logits: Tensor, **options: Any) -> EvidentialUncertainty:
        """`uqkernels.dirichlet_uncertainty` with this head's settings.

        Args:
            logits: `[..., C]`, from this head.
            options: the function's other keywords, such as `return_probs`.

        Returns:
            An `EvidentialUncertainty`. Each field is `[...]`, but `probs` is `[..., C]` or None.
        """
        return dirichlet_uncertainty(logits, **self._evidence(), dim=self.dim, **options)


class MixtureHead(_Head):
    """K evidential heads, and a softmax router that weighs them for each row.

        logits_k = linear_k(features)        weights = softmax(router(features))
        α_k = activation(logits_k) + prior

    Args:
        in_features: F, the number of features.
        num_classes: C.
        num_heads: K.
        activation: "exp", "softplus", "relu" or "identity".
        prior: the concentration that each class has without evidence.
        learn_prior: whether the prior is a parameter, which starts at `prior`.
        clip: "exp" sees the logits clamped to ±clip; at most 60.
        center: first subtracts from each head's logits the mean of its finite ones.
        dim: the axis of the features, shown last. It becomes K × C in the logits, and K in the weights.

    Example:
        >>> import torch, uqkernels
        >>> head = uqkernels.nn.MixtureHead(16, 10, num_heads=3)
        >>> logits, weights = head(torch.randn(4, 16))
        >>> head.loss(logits, weights, torch.tensor([3, 1, 4, 1])).backward()
        >>> logits.shape, head.uncertainty(logits, weights).epistemic.shape
        (torch.Size([4, 3, 10]), torch.Size([4]))
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        num_heads: int,
        *,
        activation: Activation = "exp",
        prior: float = 1.0,
        learn_prior: bool = False,
        clip: float = 30.0,
        center: bool = False,
        dim: int = -1,
    ) -> None:
        super().__init__(in_features, num_classes, activation, prior, learn_prior, clip, center, dim)
        self.num_heads = integer("num_heads", num_heads, least=1)
        self.linear = nn.Linear(self.in_features, self.num_heads * self.num_classes)
        self.router = nn.Linear(self.in_features, self.num_heads)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The heads' logits and the router's weights.

        Args:
            features: `[..., F]`.

        Returns:
            The logits `[..., K, C]`, and the weights `[..., K]` in at least float32.
        """
        logits = _along_dim(self.linear, features, self.in_features, self.dim)
        logits = logits.unflatten(self.dim, (self.num_heads, -1))
        scores = _along_dim(self.router, features, self.in_features, self.dim)
        # In float16 a small weight would round to 0, and its head would never learn again.
        return logits, scores.softmax(self.dim, dtype=torch.promote_types(scores.dtype, torch.float32))

    def loss(self, logits: Tensor, weights: Tensor, target: Tensor, **options: Any) -> Tensor:
        """`uqkernels.mixture_loss` with this head's settings.

        Args:
            logits: `[..., K, C]`, from this head.
            weights: `[..., K]`, from this head.
            target: `[...]`, class indices; or `[..., C]`, floating soft labels.
            options: the function's other keywords, such as `kl_weight` and `reduction`.

        Returns:
            A 0-d tensor, or `[...]` with `reduction="none"`.
        """
        return mixture_loss(logits, weights, target, **self._evidence(), **self._axes(), **options)

    @overload
    def uncertainty(
        self, logits: Tensor, weights: Tensor, *, return_probs: Literal[True], **options: Any
    ) -> EvidentialUncertaintyWithProbs: ...
    @overload
    def uncertainty(self, logits: Tensor, weights: Tensor, **options: Any) -> EvidentialUncertainty: ...
    def uncertainty(self, logits: Tensor, weights: Tensor, **options: Any) -> EvidentialUncertainty:
        """`uqkernels.mixture_uncertainty` with this head's settings.

        Args:
            logits: `[..., K, C]`, from this head.
            weights: `[..., K]`, from this head.
            options: the function's other keywords, such as `return_probs`.

        Returns:
            An `EvidentialUncertainty`. Each field is `[...]`, but `probs` is `[..., C]` or None.
        """
        return mixture_uncertainty(logits, weights, **self._evidence(), **self._axes(), **options)

    def _axes(self) -> dict[str, Any]:
        member_dim = self.dim - 1 if self.dim < 0 else self.dim
        return {"member_dim": member_dim, "dim": member_dim + 1}
