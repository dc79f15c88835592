"""Each loss as a module: the constructor takes the function's settings, and `forward` a batch's tensors."""

import copy
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ..ops.common import Activation, DataTerm, Normalize, Reduction
from ..ops.dirichlet import dirichlet_kl, evidential_loss
from ..ops.fisher import fisher8_loss, gaussian_nll
from ..ops.jsd import js_divergence, kl_divergence
from ..ops.mixture import mixture_loss, mixture_target_kl
from ..ops.top_k import TopK
from ..runtime.coercion import python_scalar
from .annealing import KLAnnealing


class _Loss(nn.Module):
    """Keeps each setting as an attribute. Tensors are buffers, so they follow `to` and `state_dict`."""

    def __init__(self, **settings: object) -> None:
        super().__init__()
        self._names = tuple(settings)
        for name, value in settings.items():
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                if value.grad_fn is not None:
                    raise ValueError(
                        f"{name} was computed from tensors that need gradients, so it would go stale after "
                        "one step; pass an nn.Parameter or a detached tensor"
                    )
                self.register_buffer(name, value)
            else:
                setattr(self, name, python_scalar(value))  # a compiled graph takes NumPy's for tensors

    def _settings(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in self._names}
        if isinstance(settings.get("kl_weight"), nn.Module):
            settings["kl_weight"] = settings["kl_weight"]()
        return settings

    def extra_repr(self) -> str:
        plain = vars(self)  # without buffers, parameters and schedules
        return ", ".join(f"{name}={plain[name]!r}" for name in self._names if plain.get(name) is not None)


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


class GaussianNLL(_Loss):
    """`uqkernels.gaussian_nll` as a module. For torch's order of arguments, see `uqkernels.compat.torch`.

        loss = (log_var + (target − mean)² / exp(log_var)) / 2 · exp(beta · log_var.detach())

    Args:
        beta: the power of the detached variance that weighs each point; 0 is the plain NLL.
        full: adds the constant ln(2π) / 2 before weighing.
        reduction: "mean" over the valid points, "sum" or "none".

    Example:
        >>> import torch, uqkernels
        >>> uqkernels.nn.GaussianNLL()(torch.zeros(2), torch.zeros(2), torch.tensor([1.0, 3.0]))
        tensor(2.5000)
    """

    def __init__(self, *, beta: float = 0.0, full: bool = False, reduction: Reduction = "mean") -> None:
        super().__init__(beta=beta, full=full, reduction=reduction)

    def forward(self, mean: Tensor, log_var: Tensor, target: Tensor, *, mask: Tensor | None = None) -> Tensor:
        """The loss of a batch.

        Args:
            mean: `[...]`, the predicted means.
            log_var: `[...]`, the logarithms of the predicted variances.
            target: `[...]`; it gets no gradient.
            mask: `[...]`, bool; true where a point is valid.

        Returns:
            A 0-d tensor, or `[...]` with `reduction="none"`.
        """
        return gaussian_nll(mean, log_var, target, mask=mask, **self._settings())


class Fisher8Loss(_Loss):
    """`uqkernels.fisher8_loss` as a module: the Gaussian NLL, with normalised natural gradients.

        loss = mean of (log_var + r² / exp(log_var)) / 2        r = target − mean
        grad_mean ∝ −r        grad_log_var ∝ 1 − r² / exp(log_var)

    Args:
        normalize: "batch" scales each natural gradient to unit norm over all points, "point" scales each
            point's pair to unit norm, and "none" leaves them.
        output_dim: with "batch", one norm for each index of this axis.
        full: adds the constant ln(2π) / 2.
        process_group: the norms then span its ranks. Copies of the module share it, and it cannot be pickled.

    Example:
        >>> import torch, uqkernels
        >>> mean = torch.zeros(2, requires_grad=True)
        >>> uqkernels.nn.Fisher8Loss()(mean, torch.zeros(2), torch.tensor([3.0, 4.0])).backward()
        >>> mean.grad
        tensor([-0.6000, -0.8000])
    """

    process_group: "dist.ProcessGroup | None"

    def __init__(
        self,
        *,
        normalize: Normalize = "batch",
        output_dim: int | None = None,
        full: bool = False,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(normalize=normalize, output_dim=output_dim, full=full, process_group=process_group)

    def forward(self, mean: Tensor, log_var: Tensor, target: Tensor, *, mask: Tensor | None = None) -> Tensor:
        """The loss of a batch.

        Args:
            mean: `[...]`, the predicted means.
            log_var: `[...]`, the logarithms of the predicted variances.
            target: `[...]`; it gets no gradient.
            mask: `[...]`, bool; true where a point is valid.

        Returns:
            A 0-d tensor.
        """
        return fisher8_loss(mean, log_var, target, mask=mask, **self._settings())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fisher8Loss":
        memo[id(self.process_group)] = self.process_group
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(super().__getstate__(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        if self.process_group is not None:
            raise TypeError("a process_group cannot be pickled; save the state_dict, or set it to None first")
        return super().__getstate__()


class JSDivergence(_Loss):
    """`uqkernels.js_divergence` as a module.

        p = softmax(p_logits / temperature)        q = softmax(q_logits / temperature)
        m = beta · p + (1 − beta) · q              loss = beta · KL(p ‖ m) + (1 − beta) · KL(q ‖ m)

    Args:
        beta: the weight of p, strictly between 0 and 1.
        temperature: a positive number or a 0-d tensor, which gets no gradient.
        reduction: "mean" over the valid rows, "sum" or "none".
        dim: the class axis, shown last in the shapes of `forward`.

    Example:
        >>> import torch, uqkernels
        >>> uqkernels.nn.JSDivergence()(torch.tensor([[30.0, 0.0]]), torch.tensor([[0.0, 30.0]]))  # ln 2
        tensor(0.6931)
    """

    def __init__(
        self,
        *,
        beta: float = 0.5,
        temperature: Tensor | float = 1.0,
        reduction: Reduction = "mean",
        dim: int = -1,
    ) -> None:
        super().__init__(beta=beta, temperature=temperature, reduction=reduction, dim=dim)

    def forward(
        self, p_logits: Tensor | TopK, q_logits: Tensor | TopK, *, mask: Tensor | None = None
    ) -> Tensor:
        """The divergence of a batch, in nats.

        Args:
            p_logits, q_logits: `[..., C]`, or one of them a `TopK`; both get gradients.
            mask: `[...]`, bool; true where a row is valid.

        Returns:
            A 0-d tensor, or `[...]` with `reduction="none"`.
        """
        return js_divergence(p_logits, q_logits, mask=mask, **self._settings())


class KLDivergence(_Loss):
    """`uqkernels.kl_divergence` as a module.

        p = softmax(p_logits / temperature)        q = softmax(q_logits / temperature)
        loss = Σ p ln(p / q)

    Args:
        temperature: a positive number or a 0-d tensor, which gets no gradient.
        reduction: "mean" over the valid rows, "sum" or "none".
        dim: the class axis, shown last in the shapes of `forward`.

    Example:
        >>> import torch, uqkernels
        >>> uqkernels.nn.KLDivergence()(torch.tensor([[30.0, 0.0]]), torch.tensor([[0.0, 0.0]]))  # ln 2
        tensor(0.6931)
    """

    def __init__(
        self, *, temperature: Tensor | float = 1.0, reduction: Reduction = "mean", dim: int = -1
    ) -> None:
        super().__init__(temperature=temperature, reduction=reduction, dim=dim)

    def forward(
        self, p_logits: Tensor | TopK, q_logits: Tensor | TopK, *, mask: Tensor | None = None
    ) -> Tensor:
        """The divergence of a batch, in nats.

        Args:
            p_logits, q_logits: `[..., C]`, or one of them a `TopK`; both get gradients.
            mask: `[...]`, bool; true where a row is valid.

        Returns:
            A 0-d tensor, or `[...]` with `reduction="none"`.
        """
        return kl_divergence(p_logits, q_logits, mask=mask, **self._settings())
