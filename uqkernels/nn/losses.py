"""Each loss as a module: the constructor takes the function's settings, and `forward` a batch's tensors."""

import copy
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ..ops.dirichlet import dirichlet_kl, evidential_loss
from ..ops.fisher import fisher8_loss, gaussian_nll
from ..ops.jsd import js_divergence
from ..ops.mixture import mixture_loss, mixture_target_kl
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
                setattr(self, name, value)

    def _settings(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in self._names}
        if isinstance(settings.get("kl_weight"), nn.Module):
            settings["kl_weight"] = settings["kl_weight"]()
        return settings

    def extra_repr(self) -> str:
        plain = vars(self)  # without buffers, parameters and schedules
        return ", ".join(f"{name}={plain[name]!r}" for name in self._names if plain.get(name) is not None)


class DirichletKL(_Loss):
    """`uqkernels.dirichlet_kl` as a module; it returns one value for each row."""

    def __init__(self, *, dim: int = -1) -> None:
        super().__init__(dim=dim)

    def forward(self, alpha: Tensor, other: Tensor | None = None) -> Tensor:
        return dirichlet_kl(alpha, other, **self._settings())


class EvidentialLoss(_Loss):
    """`uqkernels.evidential_loss` as a module. `kl_weight` may also be a `KLAnnealing`."""

    def __init__(
        self,
        *,
        data_term: str = "log",
        kl_weight: KLAnnealing | Tensor | float | None = None,
        kl_mask_target: bool = True,
        activation: str = "exp",
        prior: Tensor | float = 1.0,
        clip: float = 30.0,
        class_weight: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        dim: int = -1,
    ) -> None:
        super().__init__(
            data_term=data_term,
            kl_weight=kl_weight,
            kl_mask_target=kl_mask_target,
            activation=activation,
            prior=prior,
            clip=clip,
            class_weight=class_weight,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            reduction=reduction,
            dim=dim,
        )

    def forward(
        self, logits: Tensor, target: Tensor, *, gate: Tensor | None = None, scale: Tensor | None = None
    ) -> Tensor:
        return evidential_loss(logits, target, gate=gate, scale=scale, **self._settings())


class MixtureLoss(_Loss):
    """`uqkernels.mixture_loss` as a module. `kl_weight` may also be a `KLAnnealing`."""

    def __init__(
        self,
        *,
        kl_weight: KLAnnealing | Tensor | float | None = None,
        kl_mask_target: bool = False,
        activation: str = "exp",
        prior: Tensor | float = 1.0,
        clip: float = 30.0,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        member_dim: int,
        dim: int = -1,
    ) -> None:
        super().__init__(
            kl_weight=kl_weight,
            kl_mask_target=kl_mask_target,
            activation=activation,
            prior=prior,
            clip=clip,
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
        return mixture_loss(
            logits, weights, target, gate=gate, scale=scale, member_scale=member_scale, **self._settings()
        )


class MixtureTargetKL(_Loss):
    """`uqkernels.mixture_target_kl` as a module."""

    def __init__(
        self,
        *,
        concentration: float,
        reverse: bool = False,
        activation: str = "exp",
        prior: Tensor | float = 1.0,
        clip: float = 30.0,
        ignore_index: int = -100,
        reduction: str = "mean",
        member_dim: int,
        dim: int = -1,
    ) -> None:
        super().__init__(
            concentration=concentration,
            reverse=reverse,
            activation=activation,
            prior=prior,
            clip=clip,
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
        return mixture_target_kl(logits, target, scale=scale, member_scale=member_scale, **self._settings())


class GaussianNLL(_Loss):
    """`uqkernels.gaussian_nll` as a module. For torch's order of arguments, see `uqkernels.compat.torch`."""

    def __init__(self, *, beta: float = 0.0, full: bool = False, reduction: str = "mean") -> None:
        super().__init__(beta=beta, full=full, reduction=reduction)

    def forward(self, mean: Tensor, log_var: Tensor, target: Tensor, *, mask: Tensor | None = None) -> Tensor:
        return gaussian_nll(mean, log_var, target, mask=mask, **self._settings())


class Fisher8Loss(_Loss):
    """`uqkernels.fisher8_loss` as a module. Copies share its `process_group`, which cannot be pickled."""

    process_group: "dist.ProcessGroup | None"

    def __init__(
        self,
        *,
        normalize: str = "batch",
        output_dim: int | None = None,
        full: bool = False,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(normalize=normalize, output_dim=output_dim, full=full, process_group=process_group)

    def forward(self, mean: Tensor, log_var: Tensor, target: Tensor, *, mask: Tensor | None = None) -> Tensor:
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
    """`uqkernels.js_divergence` as a module."""

    def __init__(
        self, *, beta: float = 0.5, temperature: Tensor | float = 1.0, reduction: str = "mean", dim: int = -1
    ) -> None:
        super().__init__(beta=beta, temperature=temperature, reduction=reduction, dim=dim)

    def forward(self, p_logits: Tensor, q_logits: Tensor, *, mask: Tensor | None = None) -> Tensor:
        return js_divergence(p_logits, q_logits, mask=mask, **self._settings())
