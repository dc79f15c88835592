"""Results that rounding, the clip or an overflow on the way could spoil, and values that no check sees."""

import math

import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from tests.support.calls import logits, outputs_and_gradient, tensors_of
from tests.support.mistakes import extreme_inputs

pytestmark = extreme_inputs


@pytest.fixture
def tensor(backend):
    return lambda values, **options: torch.tensor(values, device=backend.device, **options)


@pytest.mark.parametrize("activation", ["exp", "softplus", "relu"])
def test_the_logits_break_a_tie_that_rounding_or_the_clip_made(tensor, activation):
    rows = [[31, 40, 35], [-25, -18, -22], [-300, -200, -250], [-math.inf, -90, -math.inf], [0, 1e-30, 0]]
    z = tensor([*rows, [0.0, 0.5, 2.0], [40.0, 40.0, 35.0], [math.nan, 1.0, 1.0]])
    wanted = [1] * len(rows) + [2, 0, 0]
    assert uq.dirichlet_uncertainty(z, activation=activation).prediction.tolist() == wanted
    no_evidence = uq.dirichlet_uncertainty(z, activation=activation, scale=0 * z[:, 0].sign().nan_to_num())
    assert no_evidence.prediction.tolist() == wanted


def test_a_tie_is_broken_in_a_wide_row_and_only_among_the_tied(backend):
    z = torch.full((3, 3000), -40.0, device=backend.device)
    z[0, 2345], z[1, 17], z[1, 2999], z[2, 5], z[2, 2000] = -35, 31, 32, -20, -25
    gate = torch.ones_like(z)
    gate[2, 5] = 0.5
    assert uq.dirichlet_uncertainty(z, gate=gate).prediction.tolist() == [2345, 2999, 2000]


def test_a_mixture_breaks_a_tie_as_exact_arithmetic_would(backend):
    z, weights = 3 * logits(40, 3, 6) - 28, logits(40, 3).exp() * (logits(40, 3) > -1) + 1e-30
    wanted = (weights.double().unsqueeze(-1) * z.double().exp()).sum(1).argmax(-1)
    assert (wanted != z.mean(1).argmax(-1)).any()
    z, weights = z.to(backend.device), weights.to(backend.device)
    assert torch.equal(uq.mixture_uncertainty(z, weights, member_dim=1, clip=60.0).prediction.cpu(), wanted)
    shared = uq.mixture_uncertainty(z[:, :1] + 70, member_scale=1 + weights, member_dim=1)
    assert torch.equal(shared.prediction, z[:, 0].argmax(-1))


def test_confident_rows_keep_their_order(backend):
    z = torch.zeros(45, 10, device=backend.device)
    z[:, 3] = torch.linspace(18, 29, 45)
    rest = 18 / (z[:, 3].double().exp() + 19)
    wanted = -(1 - rest) * (-rest).log1p() - rest * (rest / 9).log()
    found = uq.dirichlet_uncertainty(z).entropy
    assert_close(found.double(), wanted, rtol=1e-4, atol=0)
    assert (found.diff() < 0).all()
    assert (uq.entropy(z).diff() < 0).all()


def test_the_gradient_of_the_top_class(tensor):
    q = tensor([[17.0, 0.0, -1.0]], requires_grad=True)
    uq.js_divergence(tensor([[19.0, 0.0, -1.0]]), q).backward()
    assert q.grad[0, 0].item() == pytest.approx(-1.603e-8, rel=1e-3)


def test_no_probability_exceeds_one(backend):
    z = logits(300, 5, 2, device=backend.device) + torch.tensor([25.0, 0.0], device=backend.device)
    weights, gate = z[..., 1].exp(), z[:, 0].cos().abs()
    for result in (
        uq.uncertainty_decomposition(z, weights, return_probs=True, member_dim=1),
        uq.uncertainty_decomposition(z[..., 0], weights, sigmoid=True, return_probs=True, member_dim=1),
        uq.mixture_uncertainty(z, weights, return_probs=True, member_dim=1),
        uq.mixture_uncertainty(z, weights, gate=gate, return_probs=True, member_dim=1),
        uq.dirichlet_uncertainty(z[:, 0], gate=gate, return_probs=True),
    ):
        assert result.probs.max() == 1
    assert uq.mixture_uncertainty(-z - 40, weights, prior=0.3, member_dim=1).vacuity.max() <= 1
    assert uq.fisher_proxy(z, torch.ones_like(z[:, 0, 0]).long(), member_dim=1).max() <= 2


@pytest.mark.parametrize("classes", [3, 10, 37])
def test_no_entropy_exceeds_that_of_the_uniform_distribution(backend, classes):
    z = 1e-4 * logits(60, 3, classes, device=backend.device)
    weights = logits(60, 3, device=backend.device).exp()
    results = [uq.entropy(z), uq.token_scores(z).entropy]
    results += tensors_of(uq.uncertainty_decomposition(z, weights, member_dim=1))
    results += tensors_of(uq.mixture_uncertainty(z + 20, weights, gate=1 + z[:, 0], member_dim=1))[2:5]
    assert all(x.max() <= math.log(classes) for x in results)


def test_no_jsd_exceeds_the_logarithm_of_its_members(backend):
    z = logits(60, 2, 8, device=backend.device)
    z[:, 0, :4] = z[:, 1, 4:] = -math.inf
    assert uq.js_divergence(z[:, 0], z[:, 1], reduction="none").max() <= math.log(2)
    assert uq.uncertainty_decomposition(z, member_dim=1).epistemic.max() <= math.log(2)
    assert not uq.uncertainty_decomposition(z[:, :1], member_dim=1).epistemic.any()


@pytest.mark.parametrize(
    ("residual", "log_var", "beta", "wanted"),
    [
        (1.0, -89.0, 1.0, 0.5),
        (1.0, -400.0, 1.0, 0.5),
        (1.0, -120.0, 0.5, math.exp(60) / 2),
        (0.0, -200.0, 0.0, -100.0),
        (1e-35, -180.0, 0.0, 1e-70 * math.exp(180) / 2 - 90),
        (3e38, 176.0, 0.0, 9e76 * math.exp(-176) / 2 + 88),
    ],
)
def test_a_gaussian_nll_in_range_is_right_though_its_factors_are_not(tensor, residual, log_var, beta, wanted):
    def nll(x):
        return uq.gaussian_nll(*x, torch.zeros_like(x[0]), beta=beta)

    point = tensor([residual, log_var])
    (value,), gradient = outputs_and_gradient(nll, point)
    assert value.item() == pytest.approx(wanted, rel=1e-5)
    with uq.use_backend("reference"):
        assert_close(gradient, outputs_and_gradient(nll, point)[1], rtol=1e-5, atol=1e-30)


def test_a_perfect_mean_has_natural_gradients_however_small_its_variance(tensor):
    arguments = tensor([0.0, 1.0]), tensor([-200.0, 0.0]), tensor([0.0, 0.0])
    assert_close(uq.fisher_precondition(*arguments), (tensor([0.0, 1.0]), tensor([1.0, 0.0])))
    assert uq.fisher8_loss(*arguments).item() == pytest.approx(-49.75)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("name", ["kl_weight", "prior", "scale", "class_weight"])
def test_a_negative_tensor_makes_its_rows_nan(tensor, name, soft):
    z = tensor([[2.0, 1.0], [1.0, 3.0]])
    target = tensor([[1.0, 0.0], [0.0, 1.0]]) if soft else tensor([0, 1])
    for_each = name in ("scale", "class_weight")
    option = {name: tensor([-0.01, 1.0] if for_each else -0.01), "reduction": "none"}
    calls = [lambda z: uq.evidential_loss(z, target, **option)]
    if name != "class_weight":
        calls += [lambda z: uq.mixture_loss(z[None], None, target, member_dim=0, **option)]
    if name in ("prior", "scale") and not soft:
        calls += [lambda z: uq.mixture_target_kl(z[None], target, concentration=9.0, member_dim=0, **option)]
        calls += [lambda z: uq.dirichlet_uncertainty(z, **{name: option[name]}).total]
    for call in calls:
        (value,), gradient = outputs_and_gradient(call, z)
        assert value.isnan().tolist() == gradient.isnan().any(-1).tolist() == [True, not for_each]


@pytest.mark.parametrize("bad", [0.0, -1.0, math.inf, math.nan])
def test_a_bad_temperature_tensor_makes_every_row_nan(tensor, bad):
    z, option = tensor([[2.0, 1.0], [1.0, 3.0]]), {"temperature": tensor(bad)}
    results = [
        uq.js_divergence(*z, **option),
        uq.kl_divergence(*z, **option),
        uq.token_scores(z, **option).entropy,
    ]
    for sigmoid in (False, True):
        stream = uq.StreamingDecomposition(sigmoid=sigmoid, **option)
        stream.update(z)
        results += [uq.entropy(z, sigmoid=sigmoid, **option), *tensors_of(stream.compute())]
        results += tensors_of(uq.uncertainty_decomposition(z, sigmoid=sigmoid, member_dim=0, **option))
    assert all(x.isnan().all() for x in results)
