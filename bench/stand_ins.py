"""The textbook formulas behind the ops' own signatures, so that a method can run without the kernels.

They take only the options that the methods' default recipes pass.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F

import uqkernels
from bench import textbook
from uqkernels.methods import etn, fisher8, gem, guide


def _alpha(logits, activation, prior, clip, scale=None, member_scale=None, member_dim=1, center=False):
    logits = logits - logits.mean(-1, keepdim=True) if center else logits
    u = logits if member_scale is None else logits * member_scale.unsqueeze(-1)
    evidence = u.clamp(-clip, clip).exp() if activation == "exp" else F.softplus(u)
    if scale is not None:
        evidence = evidence * scale.view(*scale.shape, *[1] * (u.dim() - scale.dim()))
    return evidence + prior


def _mixed(alpha, weights, gate):
    p = alpha / alpha.sum(-1, keepdim=True)
    mean = p.mean(1) if weights is None else (weights.unsqueeze(-1) * p).sum(1)
    return mean if gate is None else F.normalize(mean * gate, p=1, dim=-1)


def evidential_loss(logits, target, *, kl_weight, reduction, **evidence):
    assert kl_weight == 0
    return F.cross_entropy(_alpha(logits, **evidence).log().movedim(-1, 1), target, reduction=reduction)


def mixture_loss(logits, weights, target, *, kl_weight, gate=None, reduction="mean", **evidence):
    alpha = _alpha(logits, **evidence)
    loss = F.nll_loss(_mixed(alpha, weights, gate).log(), target, reduction=reduction)
    kl_weight = 0.1 / logits.shape[-1] if kl_weight is None else kl_weight
    return loss + kl_weight * (weights * textbook.dirichlet_kl(alpha)).sum(1).mean() if kl_weight else loss


def mixture_target_kl(logits, target, *, concentration, reverse, reduction, **evidence):
    alpha = _alpha(logits, **evidence)
    wanted = (
        1 + (concentration - 1) * F.one_hot(target, alpha.shape[-1]).unsqueeze(1).expand_as(alpha).float()
    )
    pair = [torch.distributions.Dirichlet(x, validate_args=False) for x in (wanted, alpha)]
    return getattr(torch.distributions.kl_divergence(*pair[:: -1 if reverse else 1]).mean(1), reduction)()


def mixture_uncertainty(logits, weights, *, gate, return_probs, **evidence):
    return SimpleNamespace(entropy=textbook.entropy_of(_mixed(_alpha(logits, **evidence), weights, gate)))


def fisher_proxy(logits, target, *, member_dim):
    target = logits.mean(1).argmax(-1) if target is None else target
    return (F.one_hot(target, logits.shape[-1]).unsqueeze(1) - logits.detach().softmax(-1)).square().sum(-1)


def uncertainty_decomposition(logits, *, temperature, member_dim):
    epistemic, total, aleatoric = textbook.uncertainty_decomposition(logits / temperature)
    return uqkernels.Decomposition(total, aleatoric, epistemic)


def fisher8_loss(mean, log_var, target, **defaults):
    assert mean.shape[1] == 1
    return textbook.fisher8_loss(mean, log_var, target)


@contextmanager
def installed() -> Iterator[None]:
    with ExitStack() as stack:
        for module in (gem.model, gem.loss, gem.readout, etn.model, guide.model, fisher8.model):
            for name in vars(module).keys() & globals().keys() & set(uqkernels.__all__):
                stack.enter_context(mock.patch.object(module, name, globals()[name]))
        yield
