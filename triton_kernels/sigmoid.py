"""Entropy and its decomposition where each logit is a Bernoulli distribution of its own."""

from typing import NamedTuple

import triton
import triton.language as tl

from .math import (
    LN2,
    TINY,
    UNDERFLOW,
    at_least,
    at_most,
    clamp,
    exp,
    log,
    log1p_below_one,
    log_of_ratio,
    nan_if_negative,
    propagate_nan,
    reciprocal,
)
from .points import load_or_zero, point_tiles, points_at
from .row import get, get_members, load, normalised_weights, over_members, own_rows, put, put_members, store
from .softmax import read_inv_temperature


class Bernoulli(NamedTuple):
    p: tl.tensor
    q: tl.tensor  # 1 - p
    logit: tl.tensor
    entropy: tl.tensor
    slope: tl.tensor  # of p, with respect to the stored number


@triton.jit
def bernoulli(x, inv_temperature, from_logits: tl.constexpr = True):
    """All follows from the lesser of p and q, which keeps its digits however confident the logit is."""
    if from_logits:
        size = at_most(tl.abs(x * inv_temperature), -UNDERFLOW)
        odds = exp(-size)
        lesser, likely = odds * reciprocal(1.0 + odds), x > 0.0
        slope = lesser * (1.0 - lesser) * inv_temperature
    else:
        lesser, likely = nan_if_negative(at_most(x, 1.0 - x)), x > 0.5
        odds = lesser * reciprocal(1.0 - lesser)
        size, slope = -log(odds), tl.where(lesser < TINY, 0.0, 1.0)
    p, q = tl.where(likely, 1.0 - lesser, lesser), tl.where(likely, lesser, 1.0 - lesser)
    entropy = at_most(log1p_below_one(odds) + size * lesser, LN2)
    return Bernoulli(p, q, tl.where(likely, size, -size), entropy, slope)


@triton.jit
def log_over_mean(p, inv_mean, p_minus_mean):
    return log_of_ratio(p * inv_mean + TINY, p_minus_mean * inv_mean)


@triton.jit
def sigmoid_entropy_forward(x, y, saved, call):
    rows, inv_temperature = own_rows(call), read_inv_temperature(x.temperature)
    for tile in range(tl.program_id(1), point_tiles(call), tl.num_programs(1)):
        at = points_at(rows, tile, call)
        store(y.entropy, at, bernoulli(load(x.logits, at), inv_temperature).entropy)


@triton.jit
def sigmoid_entropy_backward(x, dy, dx, saved, call):
    # ∂H/∂p = -logit
    rows, inv_temperature = own_rows(call), read_inv_temperature(x.temperature)
    for tile in range(tl.program_id(1), point_tiles(call), tl.num_programs(1)):
        at = points_at(rows, tile, call)
        each = bernoulli(load(x.logits, at), inv_temperature)
        store(dx.logits, at, -load_or_zero(dy.entropy, at) * (each.logit * each.slope))


@triton.jit
def _ensemble(x, rows, call):
    """A row is one logit of every member. Returns them, their weights, their mean, and each one's
    ln(p / p̄) and ln(q / q̄), whose difference from the mean is taken on the side that is not near 1."""
    members = bernoulli(get_members(x.logits, rows), read_inv_temperature(x.temperature), call.from_logits)
    weight = normalised_weights(x.weights, rows)[0]
    p_sum, q_sum = over_members(rows, weight * members.p), over_members(rows, weight * members.q)
    likely = p_sum > q_sum
    p, q = tl.where(likely, 1.0 - q_sum, p_sum), tl.where(likely, q_sum, 1.0 - p_sum)
    gap = tl.where(likely, q - members.q, members.p - p)
    p_log = log_over_mean(members.p, reciprocal(at_least(p, TINY)), gap)
    return members, weight, p, p_log, log_over_mean(members.q, reciprocal(at_least(q, TINY)), -gap)


@triton.jit
def sigmoid_decomposition_forward(x, y, saved, call):
    rows = own_rows(call)
    members, weight, p, p_log, q_log = _ensemble(x, rows, call)
    aleatoric = at_most(over_members(rows, weight * members.entropy), LN2)
    divergence = over_members(rows, weight * (members.p * p_log + members.q * q_log))
    epistemic = clamp(divergence, 0.0, LN2 if call.tile_members > 1 else 0.0)
    put(y.total, rows, at_most(aleatoric + epistemic, LN2))
    put(y.aleatoric, rows, aleatoric)
    put(y.epistemic, rows, epistemic)
    put(y.probs, rows, p)


@triton.jit
def sigmoid_decomposition_backward(x, dy, dx, saved, call):
    # With respect to a member's p, over its weight, the JSD's derivative is ln(p / p̄) - ln(q / q̄).
    rows = own_rows(call)
    members, weight, p, p_log, q_log = _ensemble(x, rows, call)
    grad_total = get(dy.total, rows)
    grad_p = (grad_total + get(dy.epistemic, rows)) * (p_log - q_log) + (
        get(dy.probs, rows) + propagate_nan(p)
    )
    grad_p -= (grad_total + get(dy.aleatoric, rows)) * members.logit
    put_members(dx.logits, rows, weight * members.slope * grad_p)
