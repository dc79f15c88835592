"""What soft labels and smoothing mean, and the inputs at which their formulas cancel."""

import math

import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from tests.support.calls import logits, outputs_and_gradient

one_hot = torch.nn.functional.one_hot
CLASS_WEIGHT = torch.tensor([0.5, 1.0, 2.0, 4.0])


def _evidential(data_term):
    return lambda z, y, **options: uq.evidential_loss(
        z[:, 0], y, data_term=data_term, class_weight=CLASS_WEIGHT.to(z.device), **options
    )


LOSSES = {name: _evidential(name) for name in ("log", "brier", "mse", "digamma")}
LOSSES["mixture"] = lambda z, y, **options: uq.mixture_loss(
    z, None, y, kl_mask_target=True, member_dim=1, **options
)
every_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
both_ops = pytest.mark.parametrize("loss", [LOSSES["log"], LOSSES["mixture"]], ids=["evidential", "mixture"])


def _results(loss, z, target, **options):
    return outputs_and_gradient(lambda z: loss(z, target.to(z.device), **options), z)


@every_loss
def test_a_one_hot_row_is_a_hard_label_and_a_row_of_zeros_an_ignored_one(backend, loss):
    z, labels = 8 * logits(6, 2, 4, device=backend.device), torch.tensor([0, 3, -100, 1, 2, 2])
    z[0, :, 0], z[1, :, 0], z[2] = 29.0, 29.0, math.nan
    soft = one_hot(labels.clamp(min=0), 4) * (labels >= 0).unsqueeze(-1).float()
    assert_close(_results(loss, z, soft), _results(loss, z, labels), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("loss", [LOSSES["log"], LOSSES["digamma"]], ids=["log", "digamma"])
def test_a_confident_row_keeps_its_tiny_loss_and_gradient(backend, loss):
    z = torch.tensor([[[0.0, 25.0, 1.0, 2.0]]], device=backend.device)
    soft, hard = (_results(loss, z, y, kl_weight=0.0) for y in (torch.eye(4)[1:2], torch.tensor([1])))
    assert_close(soft, hard, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("target", "smoothing"), [([1.0, 1e-9, 1e-9], 0.0), ([1.0, 0.0, 0.0], 3e-9), (0, 3e-9)], ids=str
)
def test_the_kl_sees_what_a_nearly_hard_label_leaves_of_a_huge_concentration(backend, target, smoothing):
    """1 - y is 2e-9, which float32 cannot subtract, and it leaves 20,000 of α = 1e13."""
    alpha, target = (torch.tensor(x, device=backend.device) for x in ([1e13, 1.0, 1.0], target))
    options = {"activation": "identity", "prior": 0.0, "kl_weight": 1.0, "label_smoothing": smoothing}
    wanted = uq.dirichlet_kl(torch.tensor([20_001.0, 1.0, 1.0], device=backend.device))
    assert_close(uq.evidential_loss(alpha, target, **options), wanted)
    assert_close(
        uq.mixture_loss(alpha[None], None, target, kl_mask_target=True, member_dim=0, **options), wanted
    )


@both_ops
def test_a_bad_entry_makes_its_row_nan_and_no_other(backend, loss):
    z = logits(4, 2, 4, device=backend.device)
    target = torch.tensor([[0.5, entry, 0, 0] for entry in (-0.5, math.nan, math.inf, 0.5)])
    assert loss(z, target.to(z.device), reduction="none").isnan().tolist() == [True, True, True, False]
    gradient = _results(loss, z, target)[1]
    assert gradient[:3, 0].isnan().all()
    assert gradient[3].isfinite().all()


def test_a_class_that_the_gate_closes_costs_nothing_unless_it_is_labelled(backend):
    z, gate = logits(2, 3, device=backend.device), torch.tensor([[1.0, 1, 0]] * 2, device=backend.device)
    target = torch.tensor([[0.6, 0.4, 0], [0.6, 0.3, 0.1]], device=backend.device)
    options = {"kl_weight": 0.0, "reduction": "none"}
    wanted = torch.stack([uq.evidential_loss(z[0, :2], target[0, :2], **options), z.new_tensor(math.inf)])
    assert_close(uq.evidential_loss(z, target, gate=gate, **options), wanted)
    assert_close(uq.mixture_loss(z[None], None, target, gate=gate, member_dim=0, **options), wanted)


def test_a_probability_below_float32s_range(backend):
    z, target = (torch.tensor(x, device=backend.device) for x in ([59.0, -59.0], [0.75, 0.25]))
    (loss,), gradient = _results(uq.evidential_loss, z, target, clip=60.0, prior=0.0, kl_weight=0.0)
    assert [loss.item(), *gradient.tolist()] == pytest.approx([118 / 4, 0.25, -0.25], rel=1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_without_a_prior_or_a_kl_it_is_cross_entropy(reduction):
    z, options = logits(5, 4), {"label_smoothing": 0.2, "reduction": reduction}
    for target in (torch.tensor([0, 2, -100, 1, 2]), logits(5, 4).cos().softmax(-1)):
        assert_close(
            _results(uq.evidential_loss, z, target, prior=0.0, kl_weight=0.0, **options),
            _results(torch.nn.functional.cross_entropy, z, target, **options),
        )


def test_class_weights_weigh_whole_rows_by_their_unsmoothed_labels():
    z, target = logits(2, 4), torch.tensor([[1.0, 0, 0, 3], [0, 0, 1, 0]])
    each = uq.evidential_loss(z, target, label_smoothing=0.5, reduction="none")
    weight = torch.tensor([0.5 / 4 + 3.0, 2.0])
    actual = uq.evidential_loss(z, target, label_smoothing=0.5, class_weight=CLASS_WEIGHT)
    assert_close(actual, each @ weight / weight.sum())


def test_smoothing_allocates_nothing_of_the_logits_size_but_their_gradient():
    z, target = logits(64, 4000).requires_grad_(), torch.zeros(64, dtype=torch.int64)
    for call in (
        lambda: uq.evidential_loss(z, target, label_smoothing=0.1, class_weight=torch.ones(4000)),
        lambda: uq.mixture_loss(z[None], None, target, label_smoothing=0.1, member_dim=0),
    ):
        with uq.use_backend("cpu"), torch.profiler.profile(profile_memory=True) as profile:
            torch.autograd.grad(call(), z)
        allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
        assert z.nbytes <= allocated <= z.nbytes + 4000 * 4 + 64 * 20 * 4


@both_ops
def test_a_gradient_by_the_target_is_refused_however_it_is_asked_for(loss):
    z, target = logits(3, 2, 4), torch.full((3, 4), 0.25)
    for ask in (
        lambda: loss(z, target.clone().requires_grad_()),
        lambda: torch.func.grad(lambda y: loss(z, y))(target),
        lambda: torch.func.jvp(lambda y: loss(z, y), (target,), (target,)),
    ):
        with pytest.raises(ValueError, match=r"target gets no gradient.*pass target.detach\(\)"):
            ask()
    with torch.no_grad():
        assert_close(loss(z, target.clone().requires_grad_()), loss(z, target))
