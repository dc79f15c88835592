"""`center=True`, on the inputs that it is meant for. test_error_bounds.py draws the rest."""

import math

import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from tests.support.calls import logits, outputs_and_gradient
from tests.support.mistakes import extreme_inputs
from uqkernels.ops.dirichlet import EVIDENTIAL_LOSS

LOWEST = torch.finfo(torch.float32).min


def labels(z):
    return torch.ones(len(z), dtype=torch.long, device=z.device)


def factors(z):
    return z.new_tensor([0.5, 1.0, -0.25]).expand(len(z), 3)


#: On logits [rows, 3, classes].
CENTERED = {
    "evidential_loss": lambda z: uq.evidential_loss(z[:, 0], labels(z), center=True, reduction="none"),
    "soft labels": lambda z: uq.evidential_loss(z[:, 0], labels(z), center=True, label_smoothing=0.1),
    "dirichlet_uncertainty": lambda z: uq.dirichlet_uncertainty(z[:, 0], center=True).total,
    "mixture_loss": lambda z: uq.mixture_loss(z, None, labels(z), center=True, member_dim=1),
    "member_scale": lambda z: uq.mixture_target_kl(
        z[:, :1], labels(z), concentration=5.0, member_scale=factors(z), center=True, member_dim=1
    ),
    "mixture_uncertainty": lambda z: uq.mixture_uncertainty(z, center=True, member_dim=1).total,
}


def assert_as_the_reference(call, z):
    found, gradient = outputs_and_gradient(call, z)
    with uq.use_backend("reference"):
        wanted, wanted_gradient = outputs_and_gradient(call, z)
    assert_close(found, wanted, rtol=1e-5, atol=2e-6)
    assert (gradient - wanted_gradient).norm() <= 1e-5 * wanted_gradient.norm() + 1e-7
    return gradient


def test_a_pretrained_models_logits_give_evidence(backend):
    z = torch.tensor([[-80.0, -70.0, -75.0]], device=backend.device)
    target = torch.tensor([2], device=backend.device)
    wanted = -math.log(2 / (math.exp(-5) + math.exp(5) + 4))
    assert uq.evidential_loss(z, target, center=True, kl_weight=0).item() == pytest.approx(wanted)


@pytest.mark.parametrize("call", CENTERED.values(), ids=CENTERED)
def test_each_head_may_have_any_offset_and_absent_classes(backend, call):
    """Near 1e4 a mean in one float32 is off by up to 5e-4, which these bounds would show."""
    offsets = torch.tensor([[1e4, -80.0, 0.0], [-80.0, -8192.0, 1e4]]).unsqueeze(-1)
    z = (2 * logits(2, 3, 70) + offsets).to(backend.device)
    z[0, :, 0] = z[1, 0, 2:66] = z[1, 2] = -math.inf
    assert not assert_as_the_reference(call, z)[z.isinf()].any()


def test_a_vocabulary(backend):
    z = 3 * logits(2, 1, 50_257, device=backend.device) - 80
    assert_as_the_reference(CENTERED["evidential_loss"], z)


@extreme_inputs
def test_classes_masked_by_the_lowest_float_overflow_no_sum(backend):
    z = logits(2, 1, 7, device=backend.device)
    z[0, 0, 2:5] = z[1] = LOWEST
    assert_as_the_reference(CENTERED["evidential_loss"], z)


def test_only_a_centered_call_saves_the_mean():
    plain, centered = (EVIDENTIAL_LOSS.stats_per_row(1, {"center": center}) for center in (False, True))
    assert plain == len(EVIDENTIAL_LOSS.row_stat_names) < centered
