"""The losses on Dirichlet evidence."""

from typing import Any

from torch import Tensor

from ...ops.common import Activation, DataTerm, Reduction
from ...ops.dirichlet import dirichlet_kl, evidential_loss
from ...ops.mixture import mixture_loss, mixture_target_kl
from ..annealing import KLAnnealing
from .base import _Loss


class _EvidenceLoss(_Loss):
    def __setstate__(self, state: dict[str, Any]) -> None:
        if "center" not in state["_names"]:  # it was pickled before there was such a setting
            state = {**state, "center": False, "_names": (*state["_names"], "center")}
        super().__setstate__(state)


class DirichletKL(_Loss):
    """`uqkernels.dirichlet_kl` as a module: KL[Dir(alpha) ‖ Dir(other)] for each row.

    Args:
        dim: the class axis, shown last in the shapes of `forward`.

    Example:
        >>> import torch, uqkernels
        >>> uqkernels.nn.DirichletKL()(torch.tensor([[2.0, 3.0], [1.0, 1.0]]))
        tensor([0.2349, 0.0000])
    """

    def __init__(self, *, dim: int = -1) -> None:
        super().__init__(dim=dim)

    def forward(self, alpha: Tensor, other: Tensor | None = None) -> Tensor:
        """The KL of each row.

        Args:
            alpha: `[..., C]`, positive concentrations.
            other: `[..., C]` or `[C]`, positive concentrations. None means all ones.

        Returns:
            `[...]`, in nats.
        """
        return dirichlet_kl(alpha, other, **self._settings())


class EvidentialLoss(_EvidenceLoss):
    """`uqkernels.evidential_loss` as a module.

        α = scale · activation(logits) + prior        loss = data term + kl_weight · KL[Dir(α) ‖ Dir(1)]

    Args:
        data_term: "log", "brier", "mse" or "digamma"; the function has their formulas.
        kl_weight: a number, a 0-d tensor or a `KLAnnealing`. None means 0.1 / C.
        kl_mask_target: whether the KL sees y + (1 − y) α in place of α, for the labels y.
        activation: "exp", "softplus", "relu" or "identity".
        prior: a number or a 0-d tensor; an `nn.Parameter` is learned.
        clip: "exp" sees the logits clamped to ±clip; at most 60.
        center: first subtracts from the logits the mean of their row's finite ones.
        class_weight: `[C]`; weighs each row by its target's entry. It becomes a buffer.
        ignore_index: rows with this class index are ignored.
        label_smoothing: the share of each row's labels that is spread evenly over the classes.
        reduction: "mean" over the valid rows, "sum" or "none".
        dim: the class axis, shown last in the shapes of `forward`.

    Example:
        >>> import torch, uqkernels
        >>> criterion = uqkernels.nn.EvidentialLoss(kl_weight=0.0)
        >>> criterion(torch.zeros(3, 2), torch.tensor([0, 1, 1]))  # ln 2
        tensor(0.6931)
    """

    def __init__(
        self,
        *,
        data_term: DataTerm = "log",
        kl_weight: KLAnnealing | Tensor | float | None = None,
        kl_mask_target: bool = True,
        activation: Activation = "exp",
        prior: Tensor | float = 1.0,
        clip: float = 30.0,
        center: bool = False,
        class_weight: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
        dim: int = -1,
    ) -> None:
        super().__init__(
            data_term=data_term,
            kl_weight=kl_weight,
            kl_mask_target=kl_mask_target,
            activation=activation,
            prior=prior,
            clip=clip,
            center=center,
            class_weight=class_weight,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            reduction=reduction,
            dim=dim,
        )

    def forward(
        self, logits: Tensor, target: Tensor, *, gate: Tensor | None = None, scale: Tensor | None = None
    ) -> Tensor:
        """The loss of a batch.

        Args:
            logits: `[..., C]`.
            target: `[...]`, class indices; or `[..., C]`, floating soft labels.
            gate: `[..., C]`, positive factors on the probabilities.
            scale: `[...]`, a factor on each row's evidence.

        Returns:
            A 0-d tensor, or `[...]` with `reduction="none"`.
        """
        return evidential_loss(logits, target, gate=gate, scale=scale, **self._settings())


class MixtureLoss(_EvidenceLoss):
    """`uqkernels.mixture_loss` as a module. With w the weights over their sum, and y the labels:

        α_k = scale · activation(logits_k) + prior        p ∝ gate · Σ_k w_k α_k / Σ α_k
        loss = −Σ y ln p + kl_weight · Σ_k w_k KL[Dir(α_k) ‖ Dir(1)]

    Args:
        kl_weight: a number, a 0-d tensor or a `KLAnnealing`. None means 0.1 / C.
        kl_mask_target: whether the KL sees y + (1 − y) α in place of α, for the labels y.
        activation: "exp", "softplus", "relu" or "identity".
        prior: a number or a 0-d tensor; an `nn.Parameter` is learned.
        clip: "exp" sees the logits clamped to ±clip; at most 60.
        center: first subtracts from each head's logits the mean of its finite ones.
        ignore_index: rows with this class index are ignored.
        label_smoothing: the share of each row's labels that is spread evenly over the classes.
        reduction: "mean" over the valid rows, "sum" or "none".
        member_dim: the axis of the heads, shown as K in the shapes of `forward`.
        dim: the class axis, shown last in the shapes of `forward`.

    Example:
        >>> import torch, uqkernels
        >>> criterion = uqkernels.nn.MixtureLoss(kl_weight=0.0, member_dim=1)
        >>> criterion(torch.zeros(2, 3, 4), None, torch.tensor([0, 3]))  # ln 4
        tensor(1.3863)
    """

    def __init__(
        self,
        *,
        kl_weight: KLAnnealing | Tensor | float | None = None,
        kl_mask_target: bool = False,
        activation: Activation = "exp",
        prior: Tensor | float = 1.0,
        clip: float = 30.0,
        center: bool = False,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
        member_dim: int,
        dim: int = -1,
    ) -> None:
        super().__init__(
            kl_weight=kl_weight,
            kl_mask_target=kl_mask_target,
            activation=activation,
            prior=prior,
            clip=clip,
            center=center,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            reduction=reduction,
            member_dim=member_dim,
            dim=dim,
        )

    def forward(
        self,
        logits: Tensor,
        weights: Tensor | None,
        target: Tensor,
        *,
        gate: Tensor | None = None,
        scale: Tensor | None = None,
        member_scale: Tensor | None = None,
    ) -> Tensor:
        """The loss of a batch.

        Args:
            logits: `[..., K, C]`.
            weights: `[..., K]` or `[K]`, non-negative. None is uniform.
            target: `[...]`, class indices; or `[..., C]`, floating soft labels.
            gate: `[..., C]`, positive factors on the mixed probabilities.
            scale: `[...]`, a factor on each row's evidence.
            member_scale: `[..., K]`; makes K heads, `member_scale[k] · logits`, from logits `[..., 1, C]`.

        Returns:
            A 0-d tensor, or `[...]` with `reduction="none"`.
        """
        return mixture_loss(
            logits, weights, target, gate=gate, scale=scale, member_scale=member_scale, **self._settings()
        )


class MixtureTargetKL(_EvidenceLoss):
    """`uqkernels.mixture_target_kl` as a module.

        α_k = scale · activation(logits_k) + prior        t = concentration at the target, 1 elsewhere
        loss = Σ_k KL[Dir(t) ‖ Dir(α_k)] / K

    Args:
        concentration: a positive number.
        reverse: swaps the KL's arguments.
        activation: "exp", "softplus", "relu" or "identity".
        prior: a number or a 0-d tensor; an `nn.Parameter` is learned.
        clip: "exp" sees the logits clamped to ±clip; at most 60.
        center: first subtracts from each head's logits the mean of its finite ones.
        ignore_index: rows with this class index are ignored.
        reduction: "mean" over the valid rows, "sum" or "none".
        member_dim: the axis of the heads, shown as K in the shapes of `forward`.
        dim: the class axis, shown last in the shapes of `forward`.

    Example:
        >>> import torch, uqkernels
        >>> criterion = uqkernels.nn.MixtureTargetKL(concentration=10.0, member_dim=1)
        >>> criterion(torch.zeros(2, 3, 4), torch.tensor([0, 3]))
        tensor(5.7759)
    """

    def __init__(
        self,
        *,
        concentration: float,
        reverse: bool = False,
        activation: Activation = "exp",
        prior: Tensor | float = 1.0,
        clip: float = 30.0,
        center: bool = False,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        member_dim: int,
        dim: int = -1,
    ) -> None:
        super().__init__(
            concentration=concentration,
            reverse=reverse,
            activation=activation,
            prior=prior,
            clip=clip,
            center=center,
            ignore_index=ignore_index,
            reduction=reduction,
            member_dim=member_dim,
            dim=dim,
        )

    def forward(
        self,
        logits: Tensor,
        target: Tensor,
        *,
        scale: Tensor | None = None,
        member_scale: Tensor | None = None,
    ) -> Tensor:
        """The loss of a batch.

        Args:
            logits: `[..., K, C]`.
            target: `[...]`, class indices.
            scale: `[...]`, a factor on each row's evidence.
            member_scale: `[..., K]`; makes K heads, `member_scale[k] · logits`, from logits `[..., 1, C]`.

        Returns:
            A 0-d tensor, or `[...]` with `reduction="none"`.
        """
        return mixture_target_kl(logits, target, scale=scale, member_scale=member_scale, **self._settings())
