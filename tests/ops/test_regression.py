"""The normal-inverse-gamma ops: drawn cases against the float64 reference, and their extremes."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import softplus

import uqkernels
from tests.ops.test_fisher import SHAPES, assert_stored, on_reference
from tests.support import bounds
from tests.support.calls import tensors_of
from tests.support.cases import assert_within, laid_out
from tests.support.strategies import LAYOUTS

PARAMETERS = ("gamma", "nu", "alpha", "beta")
fewer_cases = settings(max_examples=max(3, settings().max_examples // 2))


@st.composite
def points(draw, backend):
    """The arguments as a backend gets them, the same in float64, and the activation."""
    shape = draw(st.sampled_from([s for s in SHAPES if math.prod(s) <= min(backend.max_elements, 5000)]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    activation, decades = draw(st.sampled_from(["softplus", "identity"])), draw(st.sampled_from([12, 1, 4]))

    def spread(decades):
        return 10 ** (decades * (2 * torch.rand(shape, generator=generator, dtype=torch.float64) - 1))

    nu, excess, beta = spread(decades), spread(decades), spread(decades)
    # Residuals around the distribution's own scale, where the terms are of one size, or of any size.
    scale = (beta * (1 + nu) / nu / (1 + excess)).sqrt() if draw(st.booleans()) else spread(decades)
    residual = draw(st.sampled_from([1, 1, 30, 0])) * scale * torch.randn(shape, generator=generator)
    gamma = scale * torch.randn(shape, generator=generator)
    if activation == "softplus":
        nu, alpha, beta = (x + (-(-x).expm1()).log() for x in (nu, excess, beta))
    else:
        alpha = 1 + excess
    values = dict(zip((*PARAMETERS, "target"), (gamma, nu, alpha, beta, gamma + residual), strict=True))
    dtypes = st.sampled_from(
        [torch.float32, torch.float32, torch.bfloat16, *[torch.float16] * (decades == 1)]
    )
    uniform_dtype = draw(st.none() | dtypes)
    values = {name: x.to(uniform_dtype or draw(dtypes)) for name, x in values.items()}
    given = {
        name: laid_out(
            x.to(backend.device), "contiguous" if uniform_dtype else draw(st.sampled_from(LAYOUTS)), generator
        )
        for name, x in values.items()
    }
    exact = {name: x.double() for name, x in values.items()}
    for name in PARAMETERS:
        given[name].requires_grad_()
        exact[name].requires_grad_()
    return given, exact, activation


def activated(exact, activation):
    """ν, α − 1 and β, and the slope of each."""
    raw = [exact[name].detach() for name in PARAMETERS[1:]]
    if activation == "softplus":
        return [softplus(x, threshold=40) for x in raw], [x.sigmoid() for x in raw]
    return [raw[0], raw[1] - 1, raw[2]], [1.0] * 3


def gradients(outputs, arguments, upstream):
    upstream = [u.to(x) for u, x in zip(upstream, outputs, strict=True)]
    return torch.autograd.grad(outputs, [arguments[name] for name in PARAMETERS], upstream)


@fewer_cases
@given(
    data=st.data(),
    reg_weight=st.sampled_from([0.0, 0.01, torch.tensor(0.5)]),
    reduction=st.sampled_from(["none", "mean", "sum"]),
    masked=st.booleans(),
)
def test_loss(backend, data, reg_weight, reduction, masked):
    given, exact, activation = data.draw(points(backend))
    generator = torch.Generator().manual_seed(0)
    valid = torch.rand(exact["gamma"].shape, generator=generator) < (0.7 if masked else 2)
    (nu, excess, beta), slopes = activated(exact, activation)
    residual, alpha = (exact["target"] - exact["gamma"]).detach().abs(), 1 + excess
    if masked:
        for arguments in (given, exact):
            mask = arguments["mask"] = valid.to(arguments["target"].device)
            arguments["target"] = arguments["target"].masked_fill(~mask, math.nan)
    options = {"reg_weight": reg_weight, "activation": activation, "reduction": reduction}
    loss = uqkernels.evidential_regression_loss(**given, **options)
    wanted = on_reference(uqkernels.evidential_regression_loss, **exact, **options)
    options.update(reg_weight=0, reduction="none")
    nll = on_reference(uqkernels.evidential_regression_loss, **exact, **options).detach()

    scale, penalty = 2 * beta * (1 + nu) / nu, reg_weight * residual
    bound = valid * (bounds.regression_nll(nll, scale / alpha) + bounds.relative(penalty * (2 * nu + alpha)))
    count = max(int(valid.sum()), 1) if reduction == "mean" else 1
    assert loss.dtype == torch.float32
    assert_within(
        loss.detach().cpu(), wanted.detach(), bound if reduction == "none" else bound.sum() / count, "loss"
    )

    # Each gradient is a sum of terms, and is held to the sum of their magnitudes.
    u = residual.square() / scale
    log_scale_terms = 0.5 + (alpha + 0.5) * u / (1 + u)
    sizes = (
        (2 * alpha + 1) * residual / scale / (1 + u) + reg_weight * (2 * nu + alpha),
        (log_scale_terms / (nu * (1 + nu)) + 2 * penalty) * slopes[0],
        (u.log1p() + 1 / alpha + penalty) * slopes[1],
        log_scale_terms / beta * slopes[2],
    )
    upstream = [torch.rand(loss.shape, generator=generator)]
    found, exact_gradients = gradients([loss], given, upstream), gradients([wanted], exact, upstream)
    for gradient, value, size in zip(found, exact_gradients, sizes, strict=True):
        assert_stored(gradient, value, bounds.relative(size / count), backend)


@fewer_cases
@given(data=st.data(), used=st.sampled_from([(0, 1, 2, 3), (0, 1), (0, 2), (0, 3)]))
def test_uncertainty(backend, data, used):
    given, exact, activation = data.draw(points(backend))
    results = [
        tensors_of(call(**{name: arguments[name] for name in PARAMETERS}, activation=activation))
        for call, arguments in [
            (uqkernels.evidential_regression_uncertainty, given),
            (lambda **x: on_reference(uqkernels.evidential_regression_uncertainty, **x), exact),
        ]
    ]
    for field, value in zip(*results, strict=True):
        assert field.dtype == torch.float32
        assert_within(field.detach().cpu(), value.detach(), bounds.relative(value.detach()), "a field")
    # The gradient of a logarithm, since a variance over a parameter may be beyond float32.
    upstream = [1 / results[1][i].detach().abs().clamp(1, 1e30).float() for i in used]
    found = gradients([results[0][i] for i in used], given, upstream)
    wanted = gradients([results[1][i] for i in used], exact, upstream)
    for gradient, value in zip(found, wanted, strict=True):
        assert_stored(gradient, value, bounds.relative(value) + 1e-30, backend)


def test_a_large_alpha_does_not_cancel(backend):
    point = torch.tensor([0.0, 1.0, 1e6, 1e6, 1.0], device=backend.device)
    nll = uqkernels.evidential_regression_loss(*point, reg_weight=0, activation="identity")
    assert nll.item() == pytest.approx(1.515512, abs=2e-6)


def test_raw_outputs_far_below_zero_give_the_right_finite_values_and_gradients(backend):
    raw = (-110.0, -40.0, 0.0, 110.0)
    grid = torch.tensor(list(itertools.product((0.0, 1.0, -1e-20, 1e4), raw, raw, raw))).T

    def results(grid):
        grid = grid.clone().requires_grad_()
        loss = uqkernels.evidential_regression_loss(*grid, torch.zeros_like(grid[0]), reduction="none")
        variances = tensors_of(uqkernels.evidential_regression_uncertainty(*grid))[1:]
        return loss, *variances, *(torch.autograd.grad(x.sum(), grid)[0] for x in (loss, variances[0]))

    found = results(grid.to(backend.device))
    assert all(x.isfinite().all() for x in found)
    with uqkernels.use_backend("reference"):
        wanted = results(grid.double())
    torch.testing.assert_close(found, wanted, rtol=3e-5, atol=1e-6, check_dtype=False, check_device=False)


@pytest.mark.parametrize(
    ("activation", "position", "bad"),
    [
        *(("identity", position, bad) for position in (1, 2, 3) for bad in (0.0, -1.0, math.inf)),
        ("identity", 2, 0.5),
        ("softplus", 0, math.inf),
        ("softplus", 1, -math.inf),
        ("softplus", 2, math.nan),
        ("softplus", 3, math.inf),
    ],
)
def test_an_invalid_point_is_nan_and_no_other(backend, activation, position, bad):
    values = torch.full((5, 2), 2.0, device=backend.device)
    values[position, 0] = bad
    results = [uqkernels.evidential_regression_loss(*values, activation=activation, reduction="none")]
    if position > 0:
        results += tensors_of(
            uqkernels.evidential_regression_uncertainty(*values[:4], activation=activation)
        )[1:]
    assert all(x.isnan().tolist() == [True, False] for x in results)


def test_an_alpha_that_rounded_to_one_has_a_loss_and_the_largest_variances(backend):
    values = torch.ones(4, device=backend.device, requires_grad=True)
    loss = uqkernels.evidential_regression_loss(*values, values[0].detach(), activation="identity")
    result = uqkernels.evidential_regression_uncertainty(*values, activation="identity")
    assert (loss.item(), result.total.item()) == pytest.approx((math.log(4), 2e38), rel=1e-6)
    assert not torch.autograd.grad(result.total, values)[0].any()


def test_a_negative_reg_weight_is_refused_or_nan(backend):
    values = torch.ones(5, 3, device=backend.device)
    assert uqkernels.evidential_regression_loss(*values, reg_weight=-values[0, 0]).isnan()
    with pytest.raises(ValueError, match="reg_weight must be a finite number of at least 0"):
        uqkernels.evidential_regression_loss(*values, reg_weight=-1)


def test_a_mistake_is_named():
    values = torch.ones(4, 6, 1)
    with pytest.raises(ValueError, match=r"target must have shape \[6, 1\] to go with gamma"):
        uqkernels.evidential_regression_loss(*values, torch.ones(6))
    with pytest.raises(ValueError, match=r"nu must have the shape of gamma, \[6\]"):
        uqkernels.evidential_regression_uncertainty(torch.ones(6), *values[1:])
    with pytest.raises(ValueError, match="activation must be one of 'softplus', 'identity', got 'exp'"):
        uqkernels.evidential_regression_uncertainty(*values, activation="exp")
