"""Evidential regression: the loss of a normal-inverse-gamma distribution, and its variances.

The marginal of the target is a Student's t. With r = target - γ, s = 2β (1 + ν) / ν and u = r² / s,

    nll = ln(π s / α) / 2 + (α + 1/2) ln(1 + u) + [ln Γ(α) - ln Γ(α + 1/2) + ln(α) / 2]

The bracket is a polynomial in 1 / α, so no term grows with α unless the NLL does.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import Setup
from .math import (
    SMALLEST,
    TINY,
    UNDERFLOW,
    at_least,
    at_most,
    exp,
    log,
    log1p_below_one,
    nan_if_negative,
    nan_unless,
    propagate_nan,
    reciprocal,
    times_exp,
)
from .points import (
    add_losses,
    finish_losses,
    load_or_zero,
    load_upstream,
    load_valid,
    point_tiles,
    points_at,
    reduced_upstream,
    shrink_constant,
)
from .polynomials import digamma_gap_tail, log_gamma_gap_tail
from .row import load, own_rows, row_sum, scalar, store

_LOWEST_RAW = tl.constexpr(-30.0)
_HALF_LN_PI = tl.constexpr(0.5723649429247001)
_LARGEST_VARIANCE = tl.constexpr(1e38)  # each stops here, so that their sum is finite too


class Parameter(NamedTuple):
    """ν, α - 1 or β, as value · e^shift. Below _LOWEST_RAW a softplus is e^x, which would soon underflow."""

    value: tl.tensor
    shift: tl.tensor
    slope: tl.tensor


class StudentT(NamedTuple):
    alpha: tl.tensor
    nll: tl.tensor
    grad_residual: tl.tensor
    grad_log_s: tl.tensor
    grad_alpha: tl.tensor


@triton.jit
def _load_parameter(operand, at, call, origin: tl.constexpr):
    """`origin` is where "identity" has its zero. Only α may lie on it."""
    x = load(operand, at)
    if call.activation == "softplus":
        raw = at_least(x, _LOWEST_RAW) + propagate_nan(x)
        decay = exp(at_least(-tl.abs(raw), UNDERFLOW))
        slope = tl.where(raw > 0.0, 1.0, decay) * reciprocal(1.0 + decay)
        return Parameter(at_least(raw, 0.0) + log1p_below_one(decay), x - raw, slope)
    else:
        tl.static_assert(call.activation == "identity", "unknown activation")
        value = nan_unless(x >= (SMALLEST if origin == 0 else origin), x - origin) + propagate_nan(x)
        return Parameter(value, tl.full(x.shape, 0.0, tl.float32), tl.full(x.shape, 1.0, tl.float32))


@triton.jit
def _log_slope(parameter):
    """The derivative of its logarithm."""
    return parameter.slope * reciprocal(at_least(parameter.value, SMALLEST))


@triton.jit
def _student_t(nu, alpha_excess, beta, residual):
    alpha = 1.0 + alpha_excess.value
    # 1 / s is this times e^shift.
    inv_s = 0.5 * nu.value * reciprocal((1.0 + nu.value) * beta.value)
    inv_s = nan_unless(inv_s > TINY, inv_s) + (propagate_nan(alpha * inv_s) + propagate_nan(residual))
    shift, root = nu.shift - beta.shift, tl.sqrt(inv_s)
    z = times_exp(residual * root, 0.5 * shift)
    u = z * z
    total, huge = 1.0 + u, u > 1e30
    inv_total, logarithm = reciprocal(total), log(tl.where(huge, tl.abs(residual * root), total))
    log1p_u = tl.where(huge, 2.0 * logarithm + shift, logarithm + (u - (total - 1.0)) * inv_total)
    power, inv_alpha = alpha + 0.5, reciprocal(alpha)
    nll = power * log1p_u - 0.5 * (log(alpha * inv_s) + shift) + (log_gamma_gap_tail(inv_alpha) + _HALF_LN_PI)

    pull = tl.where(huge, reciprocal(residual), times_exp(z * inv_total * root, 0.5 * shift))
    grad_log_s = 0.5 - power * tl.where(huge, 1.0, u * inv_total)
    grad_alpha = log1p_u - inv_alpha * digamma_gap_tail(inv_alpha)
    return StudentT(alpha, nll, 2.0 * power * pull, grad_log_s, grad_alpha)


def evidential_regression_loss_setup(call: Any) -> Setup:
    return Setup(shrink_constant(call))


@triton.jit
def evidential_regression_loss_forward(x, y, saved, call):
    rows, reg_weight = own_rows(call), nan_if_negative(scalar(x.reg_weight))
    total, count = row_sum(rows), row_sum(rows)
    for tile in range(tl.program_id(1), point_tiles(call), tl.num_programs(1)):
        at = points_at(rows, tile, call)
        nu, beta = _load_parameter(x.nu, at, call, 0), _load_parameter(x.beta, at, call, 0)
        residual = load(x.target, at) - load(x.gamma, at)
        t = _student_t(nu, _load_parameter(x.alpha, at, call, 1), beta, residual)
        loss = t.nll + reg_weight * tl.abs(residual) * (2.0 * nu.value + t.alpha)
        total, count = add_losses(total, count, y.loss, x.mask, at, call, load_valid(x.mask, at), loss)
    finish_losses(total, count, y.loss, x.mask, rows, call)


@triton.jit
def evidential_regression_loss_backward(x, dy, dx, saved, call):
    rows, reg_weight = own_rows(call), nan_if_negative(scalar(x.reg_weight))
    reduced = reduced_upstream(dy.loss, saved, rows, call)
    for tile in range(tl.program_id(1), point_tiles(call), tl.num_programs(1)):
        at = points_at(rows, tile, call)
        nu, beta = _load_parameter(x.nu, at, call, 0), _load_parameter(x.beta, at, call, 0)
        alpha_excess, residual = _load_parameter(x.alpha, at, call, 1), load(x.target, at) - load(x.gamma, at)
        t, valid = _student_t(nu, alpha_excess, beta, residual), load_valid(x.mask, at)
        upstream = load_upstream(dy.loss, at, call, reduced) + propagate_nan(reg_weight)
        sign = tl.where(residual > 0.0, 1.0, tl.where(residual < 0.0, -1.0, 0.0))
        penalty = reg_weight * tl.abs(residual)
        grad_gamma = -t.grad_residual - reg_weight * sign * (2.0 * nu.value + t.alpha)
        grad_nu = 2.0 * penalty * nu.slope - t.grad_log_s * reciprocal(1.0 + nu.value) * _log_slope(nu)
        store(dx.gamma, at, tl.where(valid, upstream * grad_gamma, 0.0))
        store(dx.nu, at, tl.where(valid, upstream * grad_nu, 0.0))
        store(dx.alpha, at, tl.where(valid, upstream * ((t.grad_alpha + penalty) * alpha_excess.slope), 0.0))
        store(dx.beta, at, tl.where(valid, upstream * (t.grad_log_s * _log_slope(beta)), 0.0))


@triton.jit
def _variances(nu, alpha_excess, beta):
    noise = beta.value * reciprocal(alpha_excess.value) + propagate_nan(nu.value)
    shift = beta.shift - alpha_excess.shift
    return times_exp(noise, shift), times_exp(noise * reciprocal(nu.value), shift - nu.shift)


@triton.jit
def evidential_regression_uncertainty_forward(x, y, saved, call):
    rows = own_rows(call)
    for tile in range(tl.program_id(1), point_tiles(call), tl.num_programs(1)):
        at = points_at(rows, tile, call)
        nu, beta = _load_parameter(x.nu, at, call, 0), _load_parameter(x.beta, at, call, 0)
        aleatoric, epistemic = _variances(nu, _load_parameter(x.alpha, at, call, 1), beta)
        aleatoric, epistemic = at_most(aleatoric, _LARGEST_VARIANCE), at_most(epistemic, _LARGEST_VARIANCE)
        store(y.total, at, aleatoric + epistemic)
        store(y.aleatoric, at, aleatoric)
        store(y.epistemic, at, epistemic)


@triton.jit
def _grad_log(upstream, variance):
    """A variance is a product of powers, and so is its own derivative with respect to ±ln of a parameter."""
    return upstream * tl.where(variance > _LARGEST_VARIANCE, 0.0, variance)


@triton.jit
def evidential_regression_uncertainty_backward(x, dy, dx, saved, call):
    rows = own_rows(call)
    for tile in range(tl.program_id(1), point_tiles(call), tl.num_programs(1)):
        at = points_at(rows, tile, call)
        nu, beta = _load_parameter(x.nu, at, call, 0), _load_parameter(x.beta, at, call, 0)
        alpha_excess, shared = _load_parameter(x.alpha, at, call, 1), load_or_zero(dy.total, at)
        aleatoric, epistemic = _variances(nu, alpha_excess, beta)
        from_epistemic = _grad_log(shared + load_or_zero(dy.epistemic, at), epistemic)
        from_both = _grad_log(shared + load_or_zero(dy.aleatoric, at), aleatoric) + from_epistemic
        store(dx.nu, at, -from_epistemic * _log_slope(nu))
        store(dx.alpha, at, -from_both * _log_slope(alpha_excess))
        store(dx.beta, at, from_both * _log_slope(beta))
