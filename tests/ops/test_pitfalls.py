"""Inputs that have broken other libraries, each with its right result."""

import math

import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from tests.support.calls import (
    every_call,
    every_differentiable_call,
    logits,
    outputs_and_gradient,
    tensors_of,
    total_of,
)
from tests.support.mistakes import extreme_inputs

INF = math.inf


@pytest.fixture
def tensor(backend):
    return lambda values, **options: torch.tensor(values, device=backend.device, **options)


def test_the_kl_does_not_cancel(tensor):
    assert uq.dirichlet_kl(tensor([1e8, 1e8])).item() == pytest.approx(8.8311, abs=1e-4)
    assert uq.dirichlet_kl(tensor([1e8, 1.0, 1.0])).item() == pytest.approx(34.1482, abs=1e-4)
    assert uq.dirichlet_kl(tensor([20.0] + [0.0] * 9).exp() + 1).item() == pytest.approx(153.0032, abs=1e-3)


@extreme_inputs
def test_every_kl_of_one_class_is_zero(tensor):
    alpha = tensor(torch.logspace(-6, 13, 70).unsqueeze(1).tolist())
    assert not uq.dirichlet_kl(alpha).any()
    assert not uq.dirichlet_kl(alpha, alpha.flip(0)).any()
    assert not uq.dirichlet_kl(torch.full_like(alpha, 30), alpha).any()


def test_a_gradient_summed_over_many_heads_and_classes_keeps_its_digits(tensor):
    prior, scale = tensor(0.3).requires_grad_(), tensor([0.7]).requires_grad_()
    logits = tensor([0.0]).expand(1, 1000, 250)
    uq.mixture_uncertainty(logits, prior=prior, scale=scale, member_dim=1).strength.backward()
    assert (prior.grad.item(), scale.grad.item()) == pytest.approx((250, 250), rel=2e-6)


def test_the_jsd_does_not_cancel(tensor):
    def jsd(probs):
        return uq.uncertainty_decomposition(tensor(probs), from_logits=False, member_dim=0).epistemic.item()

    assert jsd([[0.5001, 0.4999], [0.4999, 0.5001]]) == pytest.approx(2.0e-8, rel=0.01)
    assert 0 <= jsd([[0.2, 0.8]] * 7) <= 1e-12


def test_zero_times_log_zero(tensor):
    z = tensor([0.0, 0.0, -INF], requires_grad=True)
    entropy = uq.entropy(z)
    assert entropy.item() == pytest.approx(math.log(2), abs=2e-6)
    assert_close(torch.autograd.grad(entropy, z)[0], torch.zeros_like(z))

    p, q = (tensor([0.0, -120.0], requires_grad=True) for _ in range(2))
    divergence = uq.js_divergence(p, q)
    assert 0 <= divergence.item() <= 1e-12
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(divergence, [p, q]))

    probs = tensor([[0.0, 0.3, 0.7], [0.0, 0.0, 1.0]], requires_grad=True)
    result = uq.uncertainty_decomposition(probs, from_logits=False, return_probs=True, member_dim=0)
    (gradient,) = torch.autograd.grad(total_of(result), probs)
    assert gradient.isfinite().all()
    assert not gradient[probs == 0].any()


def test_a_whole_tile_masked(backend):
    live = logits(2, 3, 904, device=backend.device)
    padded = torch.cat([live.new_full((2, 3, 4096), -INF), live], -1)
    for call in (
        uq.entropy,
        lambda z: uq.uncertainty_decomposition(z, member_dim=1),
        lambda z: uq.js_divergence(z[:, 0], z[:, 1]),
        lambda z: (uq.fisher_proxy(z, member_dim=1), uq.entropy(z)),
    ):
        (outputs, gradient), (wanted, wanted_gradient) = (
            outputs_and_gradient(call, z) for z in (padded, live)
        )
        assert_close(outputs, wanted)
        assert_close(gradient, torch.nn.functional.pad(wanted_gradient, (4096, 0)))


@pytest.mark.parametrize("activation", ["exp", "softplus", "relu", "identity"])
def test_a_logit_of_minus_infinity_is_no_evidence(tensor, activation):
    z = tensor([[-INF, -INF, -INF]], requires_grad=True)
    result = uq.dirichlet_uncertainty(z, activation=activation, clip=2.0)
    assert (result.strength.item(), result.vacuity.item()) == pytest.approx((3, 1))
    assert not torch.autograd.grad(total_of(result), z)[0].any()


@pytest.mark.parametrize("row", [[math.nan, 0.0], [INF, 0.0], [-INF, -INF]])
def test_a_bad_softmax_row_is_nan_and_no_other(tensor, row):
    z = tensor([[[0.0, 1.0], row], [[0.0, 1.0], [1.0, 0.0]]])
    results = [uq.entropy(z[:, 1]), uq.js_divergence(z[:, 0], z[:, 1], reduction="none")]
    results += tensors_of(uq.uncertainty_decomposition(z, member_dim=1, return_probs=True))
    for result in [*results, uq.fisher_proxy(z, member_dim=1)]:
        assert result[0].isnan().all()
        assert result[1].isfinite().all()


@pytest.mark.parametrize("bad", [0.0, -1.0, INF, math.nan])
def test_a_bad_concentration_makes_its_row_nan(tensor, bad):
    alpha, target = tensor([[1.0, bad], [1.0, 2.0]]), tensor([0, 0])
    as_given = {"activation": "identity", "prior": 0.0}
    results = [
        uq.dirichlet_kl(alpha),
        uq.dirichlet_kl(alpha, alpha[1]),
        uq.dirichlet_kl(alpha[[1, 1]], alpha),
    ]
    results += [uq.evidential_loss(alpha, target, kl_weight=0.0, reduction="none", **as_given)]
    results += [uq.mixture_loss(alpha[None], None, target, reduction="none", member_dim=0, **as_given)]
    results += tensors_of(uq.dirichlet_uncertainty(alpha, **as_given))[1:]
    assert all(result.isnan().tolist() == [True, False] for result in results)


@pytest.mark.parametrize("bad", [[0.0, 0.0], [-1.0, 2.0], [INF, 1.0]])
def test_bad_weights_make_their_row_nan(tensor, bad):
    z, weights = tensor([[[0.0, 1.0], [2.0, 0.0]]] * 2), tensor([bad, [1.0, 3.0]])
    results = tensors_of(uq.uncertainty_decomposition(z, weights, member_dim=1))
    results += tensors_of(uq.mixture_uncertainty(z, weights, member_dim=1))[1:]
    results += [uq.mixture_loss(z, weights, tensor([0, 1]), reduction="none", member_dim=1)]
    assert all(result.isnan().tolist() == [True, False] for result in results)


def test_the_largest_float16_logits(tensor):
    z = tensor([[[65504.0, -65504.0], [-65504.0, 65504.0]]], dtype=torch.float16, requires_grad=True)
    result = uq.uncertainty_decomposition(z, member_dim=1)
    assert (result.aleatoric.item(), result.epistemic.item()) == pytest.approx((0, math.log(2)), abs=2e-6)
    loss = uq.evidential_loss(z[0], tensor([1, 1]), kl_weight=0.0, reduction="none")
    assert loss.tolist() == pytest.approx([30, 0], abs=1e-4)
    assert torch.autograd.grad(total_of(result) + loss.sum(), z)[0].isfinite().all()


@pytest.mark.parametrize("data_term", ["log", "brier", "mse", "digamma"])
def test_the_widest_clip_without_a_prior_stays_finite(tensor, data_term):
    z = tensor([[59.0, -59.0, 0.0], [59.0, 59.0, 59.0], [-59.0, -59.0, -59.0]], requires_grad=True)
    options = {"clip": 60.0, "prior": 0.0, "data_term": data_term, "reduction": "none"}
    call = lambda z: uq.evidential_loss(z, tensor([1, 1, 1]), **options)  # noqa: E731
    with uq.use_backend("reference"):
        wanted = outputs_and_gradient(call, z)
    assert_close(outputs_and_gradient(call, z), wanted, rtol=1e-4, atol=1e-5)


@every_differentiable_call
def test_backward_twice_changes_nothing(backend, call):
    z = logits(5, 3, 10, device=backend.device).requires_grad_()
    total = total_of(call(z))
    first, second = (torch.autograd.grad(total, z, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(z.detach().cpu(), logits(5, 3, 10))


@every_call
def test_results_repeat_bit_for_bit(backend, call):
    z = logits(*((12, 3, 40) if backend.emulated else (50, 3, 1000)), device=backend.device)
    assert_close(outputs_and_gradient(call, z), outputs_and_gradient(call, z), rtol=0, atol=0)


@every_call
def test_an_upstream_gradient_of_stride_zero(backend, call):
    z = logits(20, 3, 16, device=backend.device)
    with uq.use_backend("reference"):
        wanted = outputs_and_gradient(call, z)
    assert_close(outputs_and_gradient(call, z), wanted, rtol=1e-4, atol=1e-4)


@every_call
def test_zero_rows(backend, call):
    call(logits(1, 3, 4, device=backend.device))  # an empty call launches nothing
    outputs, _ = outputs_and_gradient(call, logits(0, 3, 4, device=backend.device))
    assert all(x.numel() == 0 if x.dim() else x.item() == 0 for x in outputs)


LABELLED = {
    "evidential_loss": lambda z, y, **options: uq.evidential_loss(z[:, 0], y, **options),
    "mixture_loss": lambda z, y, **options: uq.mixture_loss(z, z[..., 0].exp(), y, member_dim=1, **options),
    "mixture_target_kl": lambda z, y, **options: uq.mixture_target_kl(
        z, y, concentration=9.0, member_dim=1, **options
    ),
}


@pytest.mark.parametrize("loss", LABELLED.values(), ids=LABELLED)
def test_void_labels_are_skipped_whatever_their_rows_hold(backend, tensor, loss):
    z, target = logits(3, 2, 4, device=backend.device), tensor([1, 255, 3], dtype=torch.uint8)
    z[1, :, 1:] = math.nan
    value, gradient = outputs_and_gradient(lambda z: loss(z, target, ignore_index=255), z)
    wanted, wanted_gradient = outputs_and_gradient(lambda z: loss(z, target[[0, 2]]), z[[0, 2]])
    assert_close((value, gradient[[0, 2]]), (wanted, wanted_gradient))
    assert not gradient[1].any()

    value, gradient = outputs_and_gradient(lambda z: loss(z, tensor([-100] * 3)), z)
    assert value[0].item() == 0
    assert not gradient.any()


@pytest.mark.parametrize("bad", [255, 4, -1, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("loss", LABELLED.values(), ids=LABELLED)
def test_a_label_out_of_range(backend, tensor, loss, rows, bad):
    z, target = logits(rows, 2, 4, device=backend.device), tensor([bad] + [0] * (rows - 1))
    if backend.raises_on_bad_labels:
        with pytest.raises(ValueError, match=rf"target holds {bad}, .* \[0, 4\) nor ignore_index \(-100\)"):
            loss(z, target)
        with pytest.raises(ValueError, match=f"target holds {bad}"):
            uq.fisher_proxy(z, target, member_dim=1)
        return
    (value,), gradient = outputs_and_gradient(lambda z: loss(z, target, reduction="none"), z)
    for x in (value, gradient, uq.fisher_proxy(z, target, member_dim=1)):
        assert x[0].isnan().any()
        assert x[1:].isfinite().all()
    assert uq.evidential_loss(z[:, 0], target, class_weight=z.new_ones(4)).isnan()


def test_ties_go_to_the_first_class(backend):
    z = torch.zeros(3, 5000, device=backend.device)
    z[1, [77, 4000]] = z[2, [4098, 4999]] = 1
    assert uq.dirichlet_uncertainty(z).prediction.tolist() == [0, 77, 4098]


def test_a_hundred_classes_train_as_well_as_with_cross_entropy():
    generator = torch.Generator().manual_seed(0)
    centres, labels = torch.randn(100, 32, generator=generator), torch.arange(6000) % 100
    features = centres[labels] + 1.3 * torch.randn(6000, 32, generator=generator)

    def accuracy(loss):
        weight = torch.zeros(32, 100, requires_grad=True)
        optimizer = torch.optim.Adam([weight], 0.01)
        for _ in range(100):
            optimizer.zero_grad()
            loss(features[:4000] @ weight, labels[:4000]).backward()
            optimizer.step()
        return ((features[4000:] @ weight).argmax(1) == labels[4000:]).float().mean().item()

    assert accuracy(uq.evidential_loss) > accuracy(torch.nn.functional.cross_entropy) - 0.02 > 0.5


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float64])
def test_a_scalar_tensor_of_any_type_is_read_as_its_number(tensor, dtype):
    z, target = tensor([[0.5, -1.0, 2.0]]), tensor([1])

    def results(two):
        return uq.evidential_loss(z, target, prior=two, kl_weight=two), uq.entropy(z, temperature=two)

    assert_close(results(tensor(2, dtype=dtype)), results(2.0))
