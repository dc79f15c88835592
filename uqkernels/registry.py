"""One call of every op, on logits [..., K, C] with K of at least 3.

The doctor and every test that applies to all ops alike run these, and a test fails if an op has no entry.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .ops.dirichlet import dirichlet_kl, dirichlet_uncertainty, evidential_loss
from .ops.fisher import fisher8_loss, fisher_precondition, gaussian_nll
from .ops.jsd import entropy, js_divergence, kl_divergence, uncertainty_decomposition
from .ops.mixture import fisher_proxy, mixture_loss, mixture_target_kl, mixture_uncertainty
from .ops.regression import evidential_regression_loss, evidential_regression_uncertainty
from .ops.scores import token_scores
from .ops.streaming import SIGMOID_STREAMING_UPDATE, STREAMING_UPDATE
from .runtime.dispatch import run


def _labels(z: Tensor) -> Tensor:
    rows = z.shape[:-2]
    return (torch.arange(z[..., 0, 0].numel(), device=z.device) % z.shape[-1]).reshape(rows)


def _soft_labels(z: Tensor) -> Tensor:
    """They depend only on the shape of z, since they get no gradient."""
    return 1 / (1 + (torch.arange(z.shape[-1], device=z.device) - _labels(z).unsqueeze(-1)).square())


def _weights(z: Tensor) -> Tensor:
    return z[..., 0].sigmoid()


def _gaussian(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return z[..., 0, :], z[..., 1, :], z[..., 2, :].detach()


def _normal_inverse_gamma(z: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Parameters that either activation takes."""
    return z[..., 0, :], z[..., 1, :].sigmoid(), 2 + z[..., 2, :].sigmoid(), (-z[..., 0, :]).sigmoid()


def _streaming_update(z: Tensor) -> Any:
    """Into new tensors; `StreamingDecomposition` has the kernel overwrite the old ones."""
    state = z[..., 1, :].softmax(-1), z[..., 1, 0].abs(), z[..., 2, 0].abs()
    return run(STREAMING_UPDATE, (z[..., 0, :], 2.0, 3.0, 0.25, *state), (-1, True))


def _sigmoid_streaming_update(z: Tensor) -> Any:
    state = z[..., 1, :].sigmoid(), (-z[..., 1, :]).sigmoid(), z[..., 1, :].abs(), z[..., 2, :].abs()
    return run(SIGMOID_STREAMING_UPDATE, (z[..., 0, :], 2.0, 0.5, 0.25, *state), (None, True))


#: By the name of the op, or of a public function that shares another's op. A "plain_" call leaves out the
#: optional operands, for which a backend may have a faster kernel, as it may for a "centered_" one.
CALLS: dict[str, Callable[[Tensor], Any]] = {
    "dirichlet_kl": lambda z: dirichlet_kl(z.exp()),
    "dirichlet_pair_kl": lambda z: dirichlet_kl(z[..., 0, :].exp(), z[..., 1, :].exp()),
    "evidential_loss": lambda z: evidential_loss(z[..., 0, :], _labels(z), gate=z[..., 1, :].sigmoid()),
    "plain_evidential_loss": lambda z: evidential_loss(z[..., 0, :], _labels(z)),
    "centered_evidential_loss": lambda z: evidential_loss(z[..., 0, :], _labels(z), center=True),
    "dirichlet_uncertainty": lambda z: dirichlet_uncertainty(z, return_probs=True),
    "mixture_loss": lambda z: mixture_loss(z, _weights(z), _labels(z), member_dim=-2),
    "soft_evidential_loss": lambda z: evidential_loss(
        z[..., 0, :],
        _soft_labels(z),
        gate=z[..., 1, :].sigmoid(),
        class_weight=torch.arange(z.shape[-1], device=z.device).cos() + 2,
    ),
    "soft_mixture_loss": lambda z: mixture_loss(
        z, _weights(z), _labels(z), label_smoothing=0.1, center=True, member_dim=-2
    ),
    "mixture_target_kl": lambda z: mixture_target_kl(
        z[..., :1, :], _labels(z), concentration=50.0, center=True, member_scale=_weights(z), member_dim=-2
    ),
    "mixture_uncertainty": lambda z: mixture_uncertainty(z, _weights(z), member_dim=-2),
    "fisher_proxy": lambda z: fisher_proxy(z, member_dim=-2),
    "fisher_precondition": lambda z: fisher_precondition(*_gaussian(z)),
    "fisher8_loss": lambda z: fisher8_loss(*_gaussian(z)),
    "gaussian_nll": lambda z: gaussian_nll(*_gaussian(z), beta=0.5),
    "entropy": lambda z: entropy(z, temperature=2.0),
    "uncertainty_decomposition": lambda z: uncertainty_decomposition(z, member_dim=-2, return_probs=True),
    "plain_uncertainty_decomposition": lambda z: uncertainty_decomposition(z, member_dim=-2),
    "js_divergence": lambda z: js_divergence(z[..., 0, :], z[..., 1, :]),
    "kl_divergence": lambda z: kl_divergence(z[..., 0, :], z[..., 1, :], temperature=2.0),
    "token_scores": lambda z: token_scores(z[..., 0, :], _labels(z), temperature=2.0),
    "sigmoid_entropy": lambda z: entropy(z[..., 0, :], temperature=2.0, sigmoid=True),
    "sigmoid_decomposition": lambda z: uncertainty_decomposition(
        z, sigmoid=True, return_probs=True, member_dim=-2
    ),
    "streaming_update": _streaming_update,
    "sigmoid_streaming_update": _sigmoid_streaming_update,
    "evidential_regression_loss": lambda z: evidential_regression_loss(
        *_normal_inverse_gamma(z), _soft_labels(z)
    ),
    "evidential_regression_uncertainty": lambda z: evidential_regression_uncertainty(
        *_normal_inverse_gamma(z)
    ),
}


def tensors_of(result: Any) -> list[Tensor]:
    """Those that a call returned, alone, in a sequence or as fields."""
    if dataclasses.is_dataclass(result):
        result = [getattr(result, field.name) for field in dataclasses.fields(result)]
    return [x for x in (result if isinstance(result, list | tuple) else [result]) if x is not None]
