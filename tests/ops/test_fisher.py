"""The Gaussian ops: drawn cases against the float64 reference, and the extremes that broke others."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import uqkernels
from tests.support import bounds
from tests.support.cases import assert_within, laid_out, rounding_of
from tests.support.mistakes import dropped_gradients
from tests.support.strategies import DTYPES, LAYOUTS

SHAPES = (
    (32,),
    (),
    (1,),
    (1000,),
    (33, 1),
    (40, 2),
    (5, 37),
    (4, 3, 70),
    (300, 2, 3),
    (2, 3, 2, 5, 4),
    (40_000,),
)
NORMALIZE = st.sampled_from(["batch", "batch", "point", "none"])


@st.composite
def points(draw, backend):
    """The arguments as a backend gets them, the same in float64, and an output axis."""
    shape = draw(st.sampled_from([s for s in SHAPES if math.prod(s) <= backend.max_elements]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    spreads = draw(st.sampled_from([(1, 1), (1e-3, 8), (100, 3), (0, 1)]))
    target = torch.randn(shape, generator=generator)
    values = {
        "mean": target + spreads[0] * torch.randn(shape, generator=generator),
        "log_var": spreads[1] * torch.randn(shape, generator=generator),
        "target": target,
    }
    uniform_dtype = draw(st.none() | st.sampled_from(DTYPES))
    values = {name: x.to(uniform_dtype or draw(st.sampled_from(DTYPES))) for name, x in values.items()}
    if draw(st.booleans()):
        mask = values["mask"] = torch.rand(shape, generator=generator) < draw(st.sampled_from([0.7, 0.7, 0]))
        values.update({name: values[name].masked_fill(~mask, math.nan) for name in ("log_var", "target")})
    given = {
        name: laid_out(
            x.to(backend.device), "contiguous" if uniform_dtype else draw(st.sampled_from(LAYOUTS)), generator
        )
        for name, x in values.items()
    }
    exact = {name: x.double() if x.is_floating_point() else x for name, x in values.items()}
    for arguments in (given, exact):
        arguments["mean"].requires_grad_()
        arguments["log_var"].requires_grad_()
    return given, exact, draw(st.none() | st.integers(-len(shape), len(shape) - 1) if shape else st.none())


def on_reference(op, *args, **kwargs):
    with uqkernels.use_backend("reference"):
        return op(*args, **kwargs)


def gradients(loss, arguments, upstream):
    return torch.autograd.grad(loss, [arguments["mean"], arguments["log_var"]], upstream.to(loss))


def assert_stored(actual, exact, bound, backend):
    largest = torch.finfo(actual.dtype).max
    bound = bound + rounding_of(exact, actual.dtype, backend)
    assert_within(actual.cpu().clamp(-largest, largest), exact.clamp(-largest, largest), bound, "gradient")


def natural_gradient_bounds(exact, normalize, output_dim):
    """v = 1 − z² has an absolute error of a few ulps of 1 + z², which its norm then divides."""
    u, v = on_reference(uqkernels.fisher_precondition, **exact, normalize="none")
    error = 2e-6 * (2 + v.abs())
    if normalize == "none":
        return bounds.relative(u), error
    if normalize == "point":
        return (1e-5 + error / u.hypot(v),) * 2
    axes = [a for a in range(u.dim()) if output_dim is None or a != output_dim % u.dim()]

    def norm(x):
        return torch.linalg.vector_norm(x, dim=axes, keepdim=True) if axes else x.abs()

    relative_v = (error + v.abs() * norm(error) / norm(v)) / norm(v)
    return bounds.relative(u / norm(u)).nan_to_num(0), relative_v.nan_to_num(0)


@given(data=st.data(), normalize=NORMALIZE)
def test_precondition(backend, data, normalize):
    given, exact, output_dim = data.draw(points(backend))
    options = {"normalize": normalize, "output_dim": output_dim}
    natural_grads = uqkernels.fisher_precondition(**given, **options)
    wanted = on_reference(uqkernels.fisher_precondition, **exact, **options)
    for natural_grad, value, bound in zip(
        natural_grads, wanted, natural_gradient_bounds(exact, **options), strict=True
    ):
        assert natural_grad.dtype == torch.float32
        assert not natural_grad.requires_grad
        assert_within(natural_grad.cpu(), value, bound, "natural gradient")


@given(data=st.data(), normalize=NORMALIZE, full=st.booleans())
def test_fisher8_returns_the_nll_and_hands_back_the_natural_gradients(backend, data, normalize, full):
    given, exact, output_dim = data.draw(points(backend))
    options = {"normalize": normalize, "output_dim": output_dim}
    loss = uqkernels.fisher8_loss(**given, **options, full=full)
    terms = on_reference(uqkernels.gaussian_nll, **exact, full=full, reduction="none").detach()
    count = max(int(exact["mask"].sum()) if "mask" in exact else terms.numel(), 1)
    bound = bounds.gaussian_nll(terms, exact["log_var"].detach().nan_to_num(0)).sum() / count
    assert_within(loss.detach().cpu(), terms.sum() / count, bound, "loss")
    natural_grads = on_reference(uqkernels.fisher_precondition, **exact, **options)
    found = gradients(loss, given, torch.tensor(-0.5))
    for gradient, natural_grad, bound in zip(
        found, natural_grads, natural_gradient_bounds(exact, **options), strict=True
    ):
        assert_stored(gradient, -0.5 * natural_grad, bound, backend)


@given(
    data=st.data(),
    beta=st.sampled_from([0.0, 0.5, 1.0]),
    full=st.booleans(),
    reduction=st.sampled_from(["mean", "sum", "none"]),
)
def test_gaussian_nll(backend, data, beta, full, reduction):
    given, exact, _ = data.draw(points(backend))
    options = {"beta": beta, "full": full}
    loss = uqkernels.gaussian_nll(**given, **options, reduction=reduction)
    wanted = on_reference(uqkernels.gaussian_nll, **exact, **options, reduction=reduction)
    log_var = exact["log_var"].detach().nan_to_num(0)
    weight = (beta * log_var).exp()
    terms = on_reference(uqkernels.gaussian_nll, **exact, **options, reduction="none").detach()
    bound = weight * bounds.gaussian_nll(terms / weight, log_var)
    count = (
        max(int(exact["mask"].sum()) if "mask" in exact else terms.numel(), 1) if reduction == "mean" else 1
    )
    assert_within(
        loss.detach().cpu(), wanted.detach(), bound if reduction == "none" else bound.sum() / count, "loss"
    )
    upstream = torch.rand(loss.shape, generator=torch.Generator().manual_seed(0))
    for found, value in zip(
        gradients(loss, given, upstream), gradients(wanted, exact, upstream), strict=True
    ):
        assert_stored(found, value, bounds.relative(value) + 1e-6 * weight / count, backend)


@pytest.mark.parametrize(
    ("log_var", "residual"), [(-80, 1), (80, 1), (0, 1e18), (-80, 1e18), (0, 1e-30), (80, 1e30), (0, 3e37)]
)
@pytest.mark.parametrize("size", [5, 20_000])
def test_extreme_points_give_finite_natural_gradients_of_unit_norm(backend, log_var, residual, size):
    mean = torch.full((size,), min(residual, 0.5), device=backend.device)
    mean[3] = residual
    arguments = (mean, torch.full_like(mean, log_var), torch.zeros_like(mean))
    for natural_grad in uqkernels.fisher_precondition(*arguments):
        assert natural_grad.double().norm().item() == pytest.approx(1, rel=1e-5)
    u, v = uqkernels.fisher_precondition(*arguments, normalize="point")
    torch.testing.assert_close(u.hypot(v), torch.ones_like(u))


def test_a_mean_of_huge_terms_stays_finite(backend):
    ones = torch.ones(20_000, device=backend.device)
    for op in (uqkernels.gaussian_nll, uqkernels.fisher8_loss):
        assert op(ones, -80 * ones, 0 * ones).item() == pytest.approx(math.exp(80) / 2, rel=1e-5)


def test_a_zero_norm_gives_zeros(backend):
    zeros = torch.zeros(9, device=backend.device)
    assert not uqkernels.fisher_precondition(zeros, zeros, zeros)[0].any()
    assert not uqkernels.fisher_precondition(zeros + 1, zeros, zeros)[1].any()


def test_a_nan_propagates_to_the_points_that_share_its_norm_and_no_others(backend):
    mean, log_var, target = torch.randn(3, 50, 2, device=backend.device)
    mean[7, 1] = math.nan
    for natural_grad in uqkernels.fisher_precondition(mean, log_var, target, output_dim=1):
        assert natural_grad[:, 0].isfinite().all()
        assert natural_grad[:, 1].isnan().all()


def test_a_float16_mean_over_two_million_pixels(backend):
    size = 2_000_000 if not backend.emulated else 100_000  # either sum is beyond float16
    ones = torch.ones(size, dtype=torch.float16, device=backend.device)
    assert uqkernels.gaussian_nll(3 * ones, 0 * ones, ones).item() == pytest.approx(2, rel=1e-6)
    logits = torch.zeros(2, 2, size // 2, dtype=torch.float16, device=backend.device)
    target = torch.ones(2, size // 2, dtype=torch.uint8, device=backend.device)
    loss = uqkernels.evidential_loss(logits, target, kl_weight=0.0, dim=1)
    assert loss.item() == pytest.approx(math.log(2), rel=1e-6)


def test_accumulated_micro_batches_of_equal_norm_need_the_root_of_their_number():
    mean, log_var, target = torch.randn(3, 8, generator=torch.Generator().manual_seed(0)).repeat(1, 4)
    leaves = mean.requires_grad_(), log_var.requires_grad_()
    pieces = zip(mean.chunk(4), log_var.chunk(4), target.chunk(4), strict=True)
    accumulated = sum(uqkernels.fisher8_loss(*piece) / math.sqrt(4) for piece in pieces)
    whole = uqkernels.fisher8_loss(mean, log_var, target)
    torch.testing.assert_close(torch.autograd.grad(accumulated, leaves), torch.autograd.grad(whole, leaves))


@dropped_gradients
def test_the_target_gets_no_gradient(backend):
    mean, log_var, target = (torch.randn(6, device=backend.device, requires_grad=True) for _ in range(3))
    (uqkernels.fisher8_loss(mean, log_var, target) + uqkernels.gaussian_nll(mean, log_var, target)).backward()
    assert target.grad is None
    assert mean.grad.any()
