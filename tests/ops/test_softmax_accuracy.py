"""Entropies and JSD gradients keep their relative accuracy in confident rows, and in rows that only rise."""

import math

import mpmath as mp
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import uqkernels as uq
from tests.support import bounds
from tests.support.cases import assert_within
from tests.support.mistakes import extreme_inputs

pytestmark = extreme_inputs


def gradient_of(call, z):
    z = z.detach().requires_grad_()
    return torch.autograd.grad(call(z).sum(), z)[0].cpu()


def exactly(function, *arguments):
    with uq.use_backend("reference"):
        return function(*[x.double().cpu() if torch.is_tensor(x) else x for x in arguments])


@pytest.mark.parametrize("op", ["entropy", "dirichlet", "gated", "mixture", "ensemble"])
def test_confident_rows_keep_their_order(backend, op):
    """Three members, since three equal weights do not sum to 1 in float32."""
    z = torch.zeros(12, 10, device=backend.device)
    z[:, 3] = torch.arange(18, 30)
    members = z.expand(3, -1, -1)
    found = {
        "entropy": lambda: uq.entropy(2 * z),
        "dirichlet": lambda: uq.dirichlet_uncertainty(z).entropy,
        "gated": lambda: uq.dirichlet_uncertainty(z, gate=torch.full_like(z, 0.3)).entropy,
        "mixture": lambda: uq.mixture_uncertainty(members, member_dim=0).total,
        "ensemble": lambda: uq.uncertainty_decomposition(2 * members, member_dim=0).total,
    }[op]()
    for value, top in zip(found.tolist(), range(18, 30), strict=True):
        odds = math.exp(-2 * top) if op in ("entropy", "ensemble") else 2 / (math.exp(top) + 1)
        wanted = math.log1p(9 * odds) - 9 * odds * math.log(odds) / (1 + 9 * odds)
        assert value == pytest.approx(wanted, rel=1e-4, abs=0)


@pytest.mark.parametrize("top", [19, 60])
@pytest.mark.parametrize("beta", [0.5, 1e-6, 1 - 1e-6])
def test_the_top_gradient_of_a_jsd_against_mpmath(backend, top, beta):
    def entropy(p):
        return -sum(x * mp.log(x) for x in p)

    def jsd(second_top):
        p, q = ([mp.exp(x) / (mp.exp(t) + 1 + 1 / mp.e) for x in (t, 0, -1)] for t in (top, second_top))
        mean = [beta * a + (1 - mp.mpf(beta)) * b for a, b in zip(p, q, strict=True)]
        return entropy(mean) - beta * entropy(p) - (1 - mp.mpf(beta)) * entropy(q)

    p, q = torch.tensor([[top, 0.0, -1], [top - 2, 0, -1]], device=backend.device)
    with mp.workdps(80):
        wanted = float(mp.diff(jsd, top - 2))
    found = gradient_of(lambda q: uq.js_divergence(p, q, beta=beta), q)[0].item()
    assert found == pytest.approx(wanted, rel=1e-4, abs=1e-36)


@settings(max_examples=max(3, settings().max_examples // 2))
@given(
    op=st.sampled_from(["entropy", "total", "epistemic", "kl", 0.5, 0.9, 1e-6, 1 - 1e-6]),
    shape=st.sampled_from([(70, 3), (5, 40), (2, 1001), (1, 9000)]),
    margin=st.sampled_from([6, 12, 25, 55]),
    noise=st.sampled_from([1.0, 1e-2, 1e-5, 4.0]),
    agree=st.booleans(),
    seed=st.integers(0, 999),
)
def test_the_top_class_gradient(backend, op, shape, margin, noise, agree, seed):
    generator = torch.Generator().manual_seed(seed)
    z = torch.randn(shape, generator=generator) + noise * torch.randn(2, *shape, generator=generator)
    top = torch.randint(shape[1], (1 if agree else 2, shape[0], 1), generator=generator).expand(2, -1, -1)
    z = z.scatter(-1, top, z.logsumexp(-1, keepdim=True) + margin)

    def call(z):
        if op == "entropy":
            return uq.entropy(z)
        if op == "kl":
            return uq.kl_divergence(*z, reduction="none")
        if isinstance(op, str):
            return getattr(uq.uncertainty_decomposition(z, member_dim=0), op)
        return uq.js_divergence(*z, beta=op, reduction="none")

    found, exact = gradient_of(call, z.to(backend.device)), exactly(gradient_of, call, z)
    others = exact.scatter(-1, top, 0).abs().sum(-1, keepdim=True)
    p_rest = z.double().softmax(-1).scatter(-1, top, 0).sum(-1, keepdim=True)
    # `total` contains the JSD. Its gradient vanishes where two classes' mean probabilities tie.
    weights = {"entropy": 0, "total": 0.5, "epistemic": 0.5, "kl": 1}
    weight = weights[op] if isinstance(op, str) else min(op, 1 - op)
    bound = bounds.top_gradient(others, weight * p_rest)
    assert_within(found.gather(-1, top), exact.gather(-1, top), bound, "the top class's gradient")


@pytest.mark.parametrize("span", [1e-2, 8.0, 3000.0])
@pytest.mark.parametrize("planes", [False, True])
def test_a_row_that_only_rises(backend, span, planes):
    """Each class is a new maximum. With the classes on the outer axis, one lane may meet them all."""
    rows, classes = (32, 600) if planes else (1, min(300_000, backend.max_elements))
    z = torch.linspace(0, span, classes, device=backend.device).repeat(rows, 1)
    z = z.T.contiguous().T if planes else z
    exact = exactly(uq.entropy, z)
    assert_within(uq.entropy(z).cpu(), exact, bounds.entropy(exact), "entropy")
    exact = exactly(uq.js_divergence, z, 0.99 * z)
    assert_within(uq.js_divergence(z, 0.99 * z).cpu(), exact, bounds.jsd(exact), "js_divergence")


def test_the_lowest_float_is_a_logit_like_any_other(backend):
    """Attention masks are filled with it, and an online sweep starts from it."""
    z = torch.full((2, 9000), torch.finfo(torch.float32).min, device=backend.device)
    z[1, 8000:8002] = 0
    assert uq.entropy(z).tolist() == pytest.approx([math.log(9000), math.log(2)], rel=1e-5)


def test_a_kl_beyond_the_range_of_the_probabilities(backend):
    """q has underflowed; is 0; is 0 where p has underflowed; is 0 where p is too."""
    p = torch.tensor([[0, 0], [0, 0], [0, -1e4], [0, -math.inf]], device=backend.device)
    q = torch.tensor([[0, -1e4], *[[0, -math.inf]] * 3], device=backend.device)

    def call(z):
        return uq.kl_divergence(*z, reduction="none")

    assert call((p, q)).tolist() == pytest.approx([5e3 - math.log(2), math.inf, math.inf, 0], rel=1e-6, abs=0)
    gradient = gradient_of(call, torch.stack([p, q]))
    torch.testing.assert_close(gradient[:, 0], torch.tensor([[-2500, 2500], [0.5, -0.5]]))
    assert not gradient[:, 1:].any()


def test_mean_probabilities_do_not_exceed_one(backend):
    generator = torch.Generator().manual_seed(0)
    z = torch.tensor([25.0, 0]) + torch.randn(200, 5, 2, generator=generator)
    z, weights = z.to(backend.device), torch.rand(200, 5, generator=generator).to(backend.device)
    assert uq.uncertainty_decomposition(z, weights, return_probs=True, member_dim=1).probs.max() == 1
