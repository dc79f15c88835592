"""From logits to concentrations, α = scale · f(u) + prior, and the way back.

Gradients travel as grad_log_alpha = α ∂L/∂α: it stays in range wherever the loss does, and ∂L/∂α does not.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import is_among
from .losses import zero_ignored
from .math import (
    HUGE,
    INFINITY,
    UNDERFLOW,
    at_least,
    clamp,
    exp,
    log1p,
    nan_if_negative,
    nan_unless,
    reciprocal,
)
from .row import (
    LANES,
    Sum,
    add,
    flush,
    get,
    get_members,
    lane_max,
    load,
    load_for_each_member,
    load_shared,
    member_sums,
    over_members,
    put,
    put_members,
    restore,
    save,
    scalar,
    steps,
    store,
    store_shared,
    sum_along,
    tile_at,
)

# After this factor no sum of logits overflows, even of classes masked by the lowest float.
_SHRINK = tl.constexpr(2.0**-25)


class Center(NamedTuple):
    """The mean of a head's finite logits, in two floats: near 1e4 one would be off by 5e-4."""

    mean_logit: tl.tensor
    mean_logit_error: tl.tensor
    inv_count: tl.tensor


class Heads(NamedTuple):
    scale: tl.tensor
    prior: tl.tensor
    member_scale: tl.tensor  # if given, each head's logits are this times one shared set
    center: Center


class Evidence(NamedTuple):
    logit: tl.tensor  # before member_scale
    value: tl.tensor  # f(u)
    derivative: tl.tensor  # f'(u)
    alpha: tl.tensor


class HeadGradients(NamedTuple):
    scale: Sum
    prior: Sum
    member_scale: Sum
    logits: Sum
    mean_gradient: tl.tensor  # of a head's finite logits, once a first sweep has summed `logits`


@triton.jit
def checked_concentration(alpha):
    return nan_unless(alpha > 0.0, alpha)


@triton.jit
def _load_logits(x, at, call):
    if is_among(call.inputs, "member_scale"):
        return load_for_each_member(x.logits, at)
    else:
        return load(x.logits, at)


@triton.jit
def measure_center(x, rows, call):
    """Each lane sums its logits less a pivot, the largest in its first step, so no sum holds the offset."""
    count, excess = member_sums(rows), member_sums(rows)
    pivot = tl.full(count.value.shape, -INFINITY, tl.float32)
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            shrunk = _load_logits(x, at, call) * _SHRINK
            finite = tl.abs(shrunk) < INFINITY
            pivot = tl.where(pivot == -INFINITY, lane_max(at, tl.where(finite, shrunk, -INFINITY)), pivot)
            count = add(count, at, tl.where(finite, 1.0, 0.0))
            excess = add(excess, at, tl.where(finite, shrunk - pivot, 0.0))
    pivot, total_count = tl.where(count.value > 0.0, pivot, 0.0), flush(count)
    inv_count = 1.0 / at_least(total_count, 1.0)
    # The maximum changes nothing, but keeps the product from being fused into the sums that follow.
    rough = at_least(sum_along(count.value * pivot + excess.value, LANES) * inv_count, -HUGE)
    residual = sum_along(count.value * (pivot - rough) + excess.value, LANES)
    mean = rough + residual * inv_count  # of a constant row, exactly
    error = (residual - total_count * (mean - rough)) * inv_count
    return Center(mean * (1.0 / _SHRINK), error * (1.0 / _SHRINK), inv_count)


@triton.jit
def _heads(x, rows, call, center):
    member_scale = get_members(x.member_scale if is_among(call.inputs, "member_scale") else None, rows)
    return Heads(
        nan_if_negative(get(x.scale, rows, 1.0)), nan_if_negative(scalar(x.prior)), member_scale, center
    )


@triton.jit
def read_heads(x, saved, rows, call):
    """In a forward pass. Saves what `restore_heads` needs."""
    if call.center:
        center = measure_center(x, rows, call)
        save(saved, rows, "mean_logit", center.mean_logit)
        save(saved, rows, "mean_logit_error", center.mean_logit_error)
        save(saved, rows, "inv_count", center.inv_count)
    else:
        center = Center(0.0, 0.0, 0.0)
    return _heads(x, rows, call, center)


@triton.jit
def restore_heads(x, saved, rows, call):
    if call.center:
        mean, error = restore(saved, rows, "mean_logit"), restore(saved, rows, "mean_logit_error")
        center = Center(mean, error, restore(saved, rows, "inv_count"))
    else:
        center = Center(0.0, 0.0, 0.0)
    return _heads(x, rows, call, center)


@triton.jit
def never_below_one(heads, call):
    """Whether α ≥ 1, whatever the logits are."""
    return (heads.prior >= 1.0) & (call.activation != "identity")


@triton.jit
def load_evidence(x, heads, at, call, at_least_one: tl.constexpr = False):
    logit = _load_logits(x, at, call)
    if call.center:
        logit = (logit - heads.center.mean_logit) - heads.center.mean_logit_error
    u = logit * heads.member_scale if is_among(call.inputs, "member_scale") else logit
    absent = logit == -INFINITY
    if call.activation == "exp":
        value = exp(clamp(u, -call.clip, call.clip))
        derivative = tl.where(tl.abs(u) <= call.clip, value, 0.0)
    elif call.activation == "softplus":
        decay = tl.where(absent, 0.0, exp(at_least(-tl.abs(u), UNDERFLOW)))
        value = at_least(u, 0.0) + log1p(decay)
        derivative = tl.where(u > 0.0, 1.0, decay) * reciprocal(1.0 + decay)
    elif call.activation == "relu":
        value, derivative = at_least(u, 0.0), tl.where(u > 0.0, 1.0, 0.0)
    else:
        tl.static_assert(call.activation == "identity", "unknown activation")
        value, derivative = u, tl.where(u > -INFINITY, 1.0, 0.0)
    value = tl.where(absent, 0.0, value)
    # Fused by hand, so that every sweep of both passes sees the same α.
    alpha = tl.fma(heads.scale, value, heads.prior)
    return Evidence(logit, value, derivative, alpha if at_least_one else checked_concentration(alpha))


@triton.jit
def load_gate(gate, at):
    if gate is None:
        return tl.full((1, 1, 1, 1, 1), 1.0, tl.float32)
    else:
        return nan_if_negative(load_shared(gate, at))


@triton.jit
def head_gradients(rows):
    zero = member_sums(rows)
    return HeadGradients(zero, zero, zero, zero, get_members(None, rows, 0.0))


@triton.jit
def start_sweep(sums, heads, rows, sweep: tl.constexpr):
    """Centering takes the mean of a head's gradients off each finite logit's. So a backward pass then sweeps
    twice, first to measure that mean: correcting the stored gradients would round half types twice."""
    if sweep == 1:
        zero = member_sums(rows)
        sums = HeadGradients(zero, zero, zero, zero, flush(sums.logits) * heads.center.inv_count)
    return sums


@triton.jit
def add_head_gradients(sums, dx, heads, at, call, sweep: tl.constexpr, label, evidence, grad_log_alpha):
    """Stores a tile of the logits' gradient, and adds to those of all else that made α."""
    # ∂α/∂scale = f(u), ∂α/∂prior = 1 and ∂α/∂u = scale f'(u). Each is divided by α first, to stay in range.
    scale, prior, member_scale, logits, mean_gradient = sums
    inv_alpha = reciprocal(evidence.alpha)
    grad_u = grad_log_alpha * (heads.scale * evidence.derivative * inv_alpha)
    if call.center and sweep == 0:
        logits = add(logits, at, grad_u)
    else:
        if dx.scale is not None:
            scale = add(scale, at, grad_log_alpha * (evidence.value * inv_alpha))
        if dx.prior is not None:
            prior = add(prior, at, grad_log_alpha * inv_alpha)
        grad_logit = grad_u
        if call.center:
            grad_logit = tl.where(tl.abs(evidence.logit) < INFINITY, grad_u - mean_gradient, grad_u)
        if is_among(call.inputs, "member_scale"):
            if dx.member_scale is not None:
                logit = tl.where(evidence.derivative == 0.0, 0.0, evidence.logit)  # not 0 times infinity
                member_scale = add(member_scale, at, grad_u * logit)
            grad_logit = over_members(at.rows, grad_logit * heads.member_scale)
            store_shared(dx.logits, at, zero_ignored(label, grad_logit))
        else:
            store(dx.logits, at, zero_ignored(label, grad_logit))
    return HeadGradients(scale, prior, member_scale, logits, mean_gradient)


@triton.jit
def put_head_gradients(sums, dx, rows, call, label, direct_grad_prior=0.0):
    put(dx.scale, rows, zero_ignored(label, over_members(rows, flush(sums.scale))))
    put(dx.prior, rows, zero_ignored(label, over_members(rows, flush(sums.prior)) + direct_grad_prior))
    if is_among(call.inputs, "member_scale"):
        put_members(dx.member_scale, rows, zero_ignored(label, flush(sums.member_scale)))
