"""Elementary functions and relatives of the gamma function, in float32.

A GPU may fuse any product with the sum that follows it, and its division and `exp2` are good to two
ulps. Nothing here depends on which way either goes. Both branches of a `tl.where` are computed.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from .polynomials import (
    digamma_above_one,
    digamma_tail,
    h_below_one,
    h_tail,
    log1p_tail,
    log_tail,
    short_log_tail,
    trigamma_above_one,
    trigamma_tail,
)

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INFINITY = tl.constexpr(float("inf"))
HUGE = tl.constexpr(3.4028234663852886e38)  # the largest float32
SMALLEST = tl.constexpr(2.0**-126)  # the smallest normal one
LN2 = tl.constexpr(0.6931471805599453)
LOG2E = tl.constexpr(1.4426950408889634)
TINY = tl.constexpr(1e-36)  # its reciprocal, and a logarithm times that, are still finite
UNDERFLOW = tl.constexpr(-200.0)  # exp and exp2 give exactly 0 here, and 0 times it is 0


@triton.jit
def at_least(x, low):
    return tl.maximum(x, low, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def at_most(x, high):
    return tl.minimum(x, high, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def clamp(x, low, high):
    return at_most(at_least(x, low), high)


@triton.jit
def nan_unless(valid, x):
    # Not a global: a launch checks that each global still equals itself.
    return tl.where(valid, x, float("nan"))


@triton.jit
def nan_if_negative(x):
    return nan_unless(x >= 0.0, x)


@triton.jit
def propagate_nan(x):
    """0, or NaN if x is not finite: add it to a result that depends on x."""
    return x * 0.0


@triton.jit
def exact_fma(a, b, c):
    """Rounded once, which the interpreter's own is not."""
    if INTERPRETED:
        return (a.to(tl.float64) * tl.cast(b, tl.float64) + c.to(tl.float64)).to(tl.float32)
    else:
        return tl.fma(a, b, c)


@triton.jit
def _one_instruction(instruction: tl.constexpr, x):
    return tl.inline_asm_elementwise(instruction + " $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def reciprocal(x):
    """To an ulp. Unlike NVIDIA's division, it spends nothing on subnormal numbers, which count as 0."""
    if not INTERPRETED and is_cuda():
        return _one_instruction("rcp.approx.ftz.f32", x)
    else:
        return 1.0 / x


@triton.jit
def coarse_log2(x):
    """For where only the absolute error matters: near 1 that is 2^-22."""
    if not INTERPRETED and is_cuda():
        return _one_instruction("lg2.approx.ftz.f32", x)
    else:
        return tl.log2(x)


@triton.jit
def exp(x):
    """For finite x. `tl.exp` loses the digits that rounding x log2(e) drops; this puts them back."""
    bits = x * LOG2E
    dropped = exact_fma(bits, 1.9046543e-09, exact_fma(bits, -0.6931471824645996, x))
    return tl.exp2(bits) * (1.0 + dropped)


@triton.jit
def times_exp(factor, x):
    """factor · e^x, also where the power alone is out of range. That stops at e^168, which takes any other
    factor than 0 past 1e35."""
    head = clamp(x, -80.0, 80.0)
    return factor * exp(head) * exp(clamp(x - head, UNDERFLOW, 88.0))


@triton.jit
def _split_exponent(x):
    """(f, e) with |x| = (1 + f) 2^e and 1 + f in [sqrt(1/2), sqrt(2)); 0 gives (0, -127)."""
    bits = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    exponent = (bits - 0x3F3504F3) >> 23
    return (bits - (exponent << 23)).to(tl.float32, bitcast=True) - 1.0, exponent.to(tl.float32)


@triton.jit
def log_near_one(f):
    """ln(1 + f) for f in [-0.29, 0.41]."""
    return f + f * f * log_tail(f)


@triton.jit
def log(x):
    """A finite ln 0 spares callers a guard."""
    f, exponent = _split_exponent(x)
    return log_near_one(f) + exponent * LN2 + propagate_nan(x)


@triton.jit
def log1p(x):
    total = 1.0 + x
    return log(total) + (x - (total - 1.0)) * reciprocal(total)


@triton.jit
def log1p_below_one(x):
    """For x from 0 to 1."""
    return x * log1p_tail(x)


@triton.jit
def log_of_ratio(ratio, excess):
    """To six digits, from a positive ratio and the same less 1."""
    near_one = excess + excess * excess * short_log_tail(excess)
    return tl.where(tl.abs(excess) < 0.25, near_one, LN2 * coarse_log2(ratio))


@triton.jit
def quick_log_of_ratio(ratio, excess):
    """The same to five digits, which is enough for a gradient."""
    series = excess * (1.0 + excess * (excess * (1 / 3) - 0.5))
    bits = coarse_log2(ratio)
    return tl.where(tl.abs(bits) < 0.04, series, LN2 * bits)


@triton.jit
def log1p_ratio(a, b):
    """ln(1 + a / b), also where the quotient overflows."""
    ratio = a / b
    return tl.where(ratio > 1e30, tl.where(b > 0.0, log(a) - log(b), ratio), log1p(ratio))


@triton.jit
def phi(r):
    """φ(r) = r ln r - r + 1. Near 1 it avoids r - 1, which could be fused with the product that made r."""
    f, exponent = _split_exponent(r)
    linear = tl.where(exponent == 0.0, f * f, r * f - (r - 1.0))
    return r * (f * f * log_tail(f) + exponent * LN2) + linear


@triton.jit
def h(x, at_least_one: tl.constexpr = False):
    """h(x) = (x - 1) ψ(x) - ln Γ(x) - x + 1"""
    inv_x, log2_x = reciprocal(x), coarse_log2(x)
    value = h_tail(inv_x) - (0.5 * LN2) * log2_x
    if not at_least_one:
        value = tl.where(x < 1.0, inv_x + (LN2 * log2_x + h_below_one(x)), value)
    return value


@triton.jit
def h_grad_log(x, at_least_one: tl.constexpr = False):
    """x h'(x) = (x - 1) τ(x) - 1"""
    inv_x = reciprocal(x)
    if at_least_one:
        x_tau = 0.5 + inv_x * trigamma_tail(inv_x)
    else:
        # Below 1, the same polynomial serves through ψ'(x) = ψ'(x + 1) + 1 / x².
        t = reciprocal(tl.where(x < 1.0, x + 1.0, x))
        x_tau = 0.5 + t * trigamma_tail(t)
        x_tau = tl.where(x < 1.0, x * (x * t * (1.0 + t * x_tau) - 1.0) + 1.0, x_tau)
    return (1.0 - inv_x) * x_tau - 1.0


@triton.jit
def digamma_excess(x):
    """ψ(x + 1) - ln x, about 1 / 2x"""
    inv_x = reciprocal(x)
    return tl.where(x < 1.0, digamma_above_one(x) - log(x), inv_x * (0.5 - inv_x * digamma_tail(inv_x)))


@triton.jit
def digamma_excess_grad_log(x):
    """Its derivative with respect to ln x: x ψ'(x + 1) - 1"""
    inv_x = reciprocal(x)
    return tl.where(x < 1.0, x * trigamma_above_one(x) - 1.0, inv_x * (inv_x * trigamma_tail(inv_x) - 0.5))


@triton.jit
def delta(x):
    """δ(x) = ψ(x) - ln x"""
    return digamma_excess(x) - reciprocal(x)


@triton.jit
def tau(x):
    """τ(x) = x δ'(x) = x ψ'(x) - 1"""
    return digamma_excess_grad_log(x) + reciprocal(x)


@triton.jit
def _stirling_bounded_part(x):
    small = (x - 1.0) * digamma_above_one(x) - h_below_one(x) - x * log(x)
    return tl.where(x < 1.0, small, (x - 1.0) * delta(x) - h_tail(reciprocal(x)) + 1.0)


@triton.jit
def stirling_gap(b, a):
    """R(b) - R(a) for R(x) = ln Γ(x) - x ln x + x. The logarithms in R are taken of the quotient."""
    logarithms = log(b / a) + log(at_most(b, 1.0) / at_most(a, 1.0))
    return _stirling_bounded_part(b) - _stirling_bounded_part(a) - 0.5 * logarithms


@triton.jit
def _secant(polynomial: tl.constexpr, u, v):
    """(P(u) - P(v)) / (u - v) of a nearly flat P, for u ≥ v. Close points are moved apart first."""
    middle, reach = 0.5 * (u + v), at_least(0.5 * (u - v), 1 / 128)
    return (polynomial(middle + reach) - polynomial(middle - reach)) / (2.0 * reach)


@triton.jit
def delta_gap(x, rest):
    """δ(x + rest) - δ(x) and x (δ'(x) - δ'(x + rest)), to full relative accuracy however small rest is."""
    small = x < 1.0
    shifted = tl.where(small, x + 1.0, x)
    u, v = 1.0 / shifted, 1.0 / (shifted + rest)
    # Both are polynomials in 1 / x: their divided differences, times u - v = rest u v.
    value = 0.5 + (u + v) * digamma_tail(u) + v * v * _secant(digamma_tail, u, v)
    grad_log = 0.5 * (u + v) + (u * u + u * v + v * v) * trigamma_tail(u)
    grad_log += v * v * v * _secant(trigamma_tail, u, v)
    value, grad_log = value * (rest * v) * u, grad_log * (rest * v) * (u * x)
    # The recurrence δ(x) = δ(x + 1) + ln(1 + 1/x) - 1/x, differenced on paper.
    share, rest_share = x / (x + rest), rest / (x + rest)
    value += tl.where(small, rest_share / x - log1p(rest * v / x), 0.0)
    grad_log += tl.where(small, (rest_share * (1.0 + share) + share * share * rest * v) * u / x, 0.0)
    return value, grad_log
