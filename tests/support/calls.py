"""One plain call of every op on logits [..., K, C], for the tests that apply to all of them alike."""

import dataclasses

import pytest
import torch

import uqkernels as uq


def _labels(z):
    rows = z.shape[:-2]
    return (torch.arange(z[..., 0, 0].numel(), device=z.device) % z.shape[-1]).reshape(rows)


def _soft_labels(z):
    """They depend only on the shape of z, since they get no gradient."""
    return 1 / (1 + (torch.arange(z.shape[-1], device=z.device) - _labels(z).unsqueeze(-1)).square())


def _weights(z):
    return z[..., 0].sigmoid()


def _gaussian(z):
    return z[..., 0, :], z[..., 1, :], z[..., 2, :].detach()


CALLS = {
    "dirichlet_kl": lambda z: uq.dirichlet_kl(z.exp()),
    "dirichlet_pair_kl": lambda z: uq.dirichlet_kl(z[..., 0, :].exp(), z[..., 1, :].exp()),
    "evidential_loss": lambda z: uq.evidential_loss(z[..., 0, :], _labels(z), gate=z[..., 1, :].sigmoid()),
    "dirichlet_uncertainty": lambda z: uq.dirichlet_uncertainty(z, return_probs=True),
    "mixture_loss": lambda z: uq.mixture_loss(z, _weights(z), _labels(z), member_dim=-2),
    "soft_evidential_loss": lambda z: uq.evidential_loss(
        z[..., 0, :],
        _soft_labels(z),
        gate=z[..., 1, :].sigmoid(),
        class_weight=torch.arange(z.shape[-1], device=z.device).cos() + 2,
    ),
    "soft_mixture_loss": lambda z: uq.mixture_loss(
        z, _weights(z), _labels(z), label_smoothing=0.1, member_dim=-2
    ),
    "mixture_target_kl": lambda z: uq.mixture_target_kl(
        z[..., :1, :], _labels(z), concentration=50.0, member_scale=_weights(z), member_dim=-2
    ),
    "mixture_uncertainty": lambda z: uq.mixture_uncertainty(z, _weights(z), member_dim=-2),
    "fisher_proxy": lambda z: uq.fisher_proxy(z, member_dim=-2),
    "fisher_precondition": lambda z: uq.fisher_precondition(*_gaussian(z)),
    "fisher8_loss": lambda z: uq.fisher8_loss(*_gaussian(z)),
    "gaussian_nll": lambda z: uq.gaussian_nll(*_gaussian(z), beta=0.5),
    "entropy": lambda z: uq.entropy(z, temperature=2.0),
    "uncertainty_decomposition": lambda z: uq.uncertainty_decomposition(z, member_dim=-2, return_probs=True),
    "js_divergence": lambda z: uq.js_divergence(z[..., 0, :], z[..., 1, :]),
}
WITHOUT_GRADIENT = ("fisher_proxy", "fisher_precondition")

every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
_differentiable = {name: call for name, call in CALLS.items() if name not in WITHOUT_GRADIENT}
every_differentiable_call = pytest.mark.parametrize("call", _differentiable.values(), ids=_differentiable)


def tensors_of(result):
    if dataclasses.is_dataclass(result):
        result = [getattr(result, field.name) for field in dataclasses.fields(result)]
    return [x for x in (result if isinstance(result, list | tuple) else [result]) if x is not None]


def total_of(result):
    return sum(x.sum() for x in tensors_of(result) if x.is_floating_point())


def outputs_and_gradient(call, z):
    z = z.detach().requires_grad_()
    result = call(z)
    total = total_of(result)
    return [x.detach() for x in tensors_of(result)], torch.autograd.grad(total, z)[
        0
    ] if total.requires_grad else 0


def logits(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
