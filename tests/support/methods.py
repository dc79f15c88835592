"""A tiny instance of every method, with data, for the tests that apply to all of them alike."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn

from uqkernels import fit
from uqkernels.methods import ETN, GEM, GUIDE, Fisher8, ResidualMLP, apply_spectral_norm
from uqkernels.methods.etn import posterior

FEATURES, CLASSES = 4, 3


def _backbone():
    return nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.Tanh())


def refine(dim):
    return ResidualMLP(dim, 8)


_MAKERS = {
    "gem": lambda **options: GEM(apply_spectral_norm(_backbone()), FEATURES, CLASSES, width=8, **options),
    "etn": lambda **options: ETN(FEATURES, CLASSES, width=8, samples=5, assume_finite=True, **options),
    "guide": lambda **options: GUIDE(_backbone(), FEATURES, [9, 5, 2], refine=refine, scale=4.0, **options),
    "fisher8": lambda **options: Fisher8(_backbone(), FEATURES, 2, **options),
}
NAMES = tuple(_MAKERS)
every_method = pytest.mark.parametrize("name", NAMES)


def make(name, seed=0, **options):
    torch.manual_seed(seed)
    return _MAKERS[name](**options)


def batch_for(name, rows=16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (rows,), generator=generator)
    x, noise = torch.randn(2, rows, FEATURES, generator=generator)
    x = x + torch.eye(FEATURES)[labels]
    if name == "fisher8":
        return x, 100 + 10 * (x + noise)[:, :2]
    return ((x[:, :CLASSES], noise) if name == "etn" else x), labels


def trained(name, **options):
    """After an epoch, so that every fitted buffer has left its first value; `options` go to `fit`."""
    model, batches = make(name), [batch_for(name, seed=seed) for seed in range(3)]
    fit(model, batches[:2], batches[2:], **{"epochs": 1, "progress": False, **options})
    return model


class _SpreadGamma(torch.distributions.Gamma):
    def rsample(self, shape):
        return torch.linspace(0.8, 1.2, shape[0], device=self.rate.device)[:, None, None] * self.mean


@contextmanager
def fixed_draws():
    """Fixed values in place of ETN's Gamma draws and of GEM's picks from its outliers."""
    randint = torch.randint

    def picks(high, size, **options):
        return randint(high, size, **options) if "generator" in options else torch.arange(size[0])

    with mock.patch.object(posterior, "Gamma", _SpreadGamma), mock.patch.object(torch, "randint", picks):
        yield
