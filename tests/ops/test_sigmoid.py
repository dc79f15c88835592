"""`sigmoid=True` equals the softmax ops on the two logits (z, 0), within their bounds."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import uqkernels
from tests.ops.test_fisher import assert_stored, on_reference
from tests.ops.test_regression import fewer_cases
from tests.support import bounds
from tests.support.calls import logits, outputs_and_gradient, tensors_of
from tests.support.cases import assert_within, laid_out
from tests.support.strategies import DTYPES, LAYOUTS

SHAPES = ((70,), (), (1,), (33, 1), (2, 1, 8, 8), (3, 5, 20), (2, 2, 3, 2, 3))
TEMPERATURES = st.sampled_from([1.0, 0.25, 3.0, torch.tensor(2.0)])


def two_classes(z):
    return torch.stack([z, torch.zeros_like(z)], -1)


@st.composite
def members(draw, count):
    """Logits `[count, ...]`, and their generator."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    shape = draw(st.sampled_from(SHAPES))
    shared = draw(st.sampled_from([3, 15, 60, 1e-3])) * (2 * torch.rand(shape, generator=generator) - 1)
    z = shared + draw(st.sampled_from([1, 0, 1e-4, 1e-2, 20])) * torch.randn(
        count, *shape, generator=generator
    )
    return z.to(draw(st.sampled_from(DTYPES))), generator


@fewer_cases
@given(drawn=members(1), temperature=TEMPERATURES, layout=st.sampled_from(LAYOUTS))
def test_entropy(backend, drawn, temperature, layout):
    (z,), generator = drawn
    given, exact = laid_out(z.to(backend.device), layout, generator).requires_grad_(), z.double()
    found = uqkernels.entropy(given, temperature=temperature, sigmoid=True)
    wanted = on_reference(uqkernels.entropy, two_classes(exact.requires_grad_()), temperature=temperature)
    assert_within(found.detach().cpu(), wanted.detach(), bounds.entropy(wanted.detach()), "entropy")
    upstream = torch.rand(z.shape, generator=generator)
    (gradient,) = torch.autograd.grad(found, given, upstream.to(backend.device))
    (value,) = torch.autograd.grad(wanted, exact, upstream.double())
    assert_stored(gradient, value, 1e-4 * value.abs() + 1e-15 * (exact.abs() < 1) + 1e-30, backend)


@fewer_cases
@given(
    data=st.data(),
    count=st.sampled_from([3, 1, 2, 5, 40]),
    weighted=st.sampled_from(["no", "members", "points"]),
    from_logits=st.sampled_from([True, True, False]),
    layout=st.sampled_from(LAYOUTS),
)
def test_decomposition(backend, data, count, weighted, from_logits, layout):
    z, generator = data.draw(members(count))
    z = z if from_logits else z.sigmoid() * (z > -60)
    temperature = data.draw(TEMPERATURES) if from_logits else 1.0
    member_dim = data.draw(st.integers(-z.dim(), z.dim() - 1))
    weights = (2 * torch.randn(z.shape if weighted == "points" else count, generator=generator)).exp()
    z = z.movedim(0, member_dim)
    weights = {"no": None, "members": weights}.get(weighted, weights.movedim(0, member_dim % weights.dim()))
    given, exact = laid_out(z.to(backend.device), layout, generator).requires_grad_(), z.double()
    options = {"temperature": temperature, "from_logits": from_logits, "return_probs": True}
    found = uqkernels.uncertainty_decomposition(
        given,
        weights if weights is None else weights.to(given.device),
        sigmoid=True,
        member_dim=member_dim,
        **options,
    )
    exact.requires_grad_()
    if from_logits:
        both = two_classes(exact)
    else:  # a probability of 0 or 1 gets no gradient
        p = torch.where((exact == 0) | (exact == 1), exact.detach(), exact)
        both = torch.stack([p, 1 - p], -1)
    wanted = on_reference(
        uqkernels.uncertainty_decomposition, both, weights, member_dim=member_dim % z.dim(), **options
    )
    found, wanted = tensors_of(found), [*tensors_of(wanted)[:3], wanted.probs[..., 0]]
    limits = (bounds.entropy, bounds.entropy, bounds.jsd, lambda x: bounds.relative(x) + 1e-12)
    for field, value, limit in zip(found, wanted, limits, strict=True):
        assert field.dtype == torch.float32
        assert_within(field.detach().cpu(), value.detach(), limit(value.detach()), "a field")

    used = data.draw(st.sampled_from([(2,), (0,), (1,), (3,), (0, 1, 2, 3)]))
    upstream = [torch.rand(found[0].shape, generator=generator) for _ in used]
    (gradient,) = torch.autograd.grad([found[i] for i in used], given, [x.to(given.device) for x in upstream])
    (value,) = torch.autograd.grad([wanted[i] for i in used], exact, [x.double() for x in upstream])
    # A gradient with respect to p is a sum of logarithms as large as a logit, times the slope of p.
    p, size = exact.detach(), 1.0
    if from_logits:
        p, size = (
            (p / temperature).sigmoid() * (-p / temperature).sigmoid() / temperature,
            p.abs() / temperature,
        )
    else:
        p, size = 1.0, p.logit(1e-38).abs().clamp(max=88)
    assert_stored(gradient, value, 1e-4 * value.abs() + 2e-6 * (1 + size) * p + 1e-30, backend)


def test_infinite_logits_are_certain_and_a_nan_stays_in_its_place(backend):
    z = torch.tensor([[math.inf, -math.inf, math.inf, math.nan], [math.inf, -math.inf, -math.inf, 0.0]])
    z, log_2 = z.to(backend.device), math.log(2)
    outputs, gradient = outputs_and_gradient(
        lambda z: [
            *tensors_of(
                uqkernels.uncertainty_decomposition(z, sigmoid=True, return_probs=True, member_dim=0)
            ),
            uqkernels.entropy(z[0], sigmoid=True),
        ],
        z,
    )
    wanted = [[0, 0, log_2], [0, 0, 0], [0, 0, log_2], [1, 0, 0.5], [0, 0, 0]]
    assert_close(torch.stack(outputs).cpu(), torch.tensor([[*x, math.nan] for x in wanted]), equal_nan=True)
    assert not gradient[:, :3].any()
    assert gradient[:, 3].isnan().all()


@pytest.mark.parametrize("bad", [-0.1, 1.1])
def test_a_probability_out_of_range_is_nan(backend, bad):
    p = torch.tensor([[bad, 0.0], [0.5, 1.0]], device=backend.device)
    result = uqkernels.uncertainty_decomposition(p, from_logits=False, sigmoid=True, member_dim=0)
    assert all(x.isnan().tolist() == [True, False] for x in tensors_of(result))


def test_lists_and_linear_logits():
    hidden, weights = logits(5, 8), logits(3, 4, 8)
    heads, stored = [uqkernels.LinearLogits(hidden, w) for w in weights], hidden @ weights.mT
    assert_close(uqkernels.entropy(heads[0], sigmoid=True), uqkernels.entropy(stored[0], sigmoid=True))
    found, listed, wanted = (
        uqkernels.uncertainty_decomposition(x, sigmoid=True, member_dim=0)
        for x in (heads, list(stored), stored)
    )
    assert wanted.total.shape == (5, 4)
    assert_close([tensors_of(found), tensors_of(listed)], [tensors_of(wanted)] * 2)
