"""From logits to concentrations, α = scale · f(u) + prior, and the way back.

Gradients travel as a "pull", α ∂L/∂α: it stays in range wherever the loss does, and ∂L/∂α does not.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .losses import or_zero
from .math import INFINITY, UNDERFLOW, at_least, clamp, exp, log1p, nan_unless
from .rows import (
    Sum,
    add,
    get,
    get_members,
    load,
    load_for_each_member,
    load_shared,
    member_sums,
    over_members,
    put,
    put_members,
    scalar,
    store,
    store_shared,
)


class Heads(NamedTuple):
    scale: tl.tensor
    prior: tl.tensor
    member_scale: tl.tensor  # if given, each head's logits are this times one shared set


class Evidence(NamedTuple):
    logit: tl.tensor  # as stored
    value: tl.tensor  # f(u)
    slope: tl.tensor  # f'(u)
    alpha: tl.tensor


class HeadGradients(NamedTuple):
    scale: Sum
    prior: Sum
    member_scale: Sum


@triton.jit
def checked_concentration(alpha):
    return nan_unless(alpha > 0.0, alpha)


@triton.jit
def read_heads(x, rows):
    return Heads(get(x.scale, rows, 1.0), scalar(x.prior), get_members(x.member_scale, rows))


@triton.jit
def load_evidence(x, heads, at, call):
    if x.member_scale is None:
        logit = load(x.logits, at)
        u = logit
    else:
        logit = load_for_each_member(x.logits, at)
        u = logit * heads.member_scale
    absent = logit == -INFINITY
    if call.activation == "exp":
        value = exp(clamp(u, -call.clip, call.clip))
        slope = tl.where(tl.abs(u) <= call.clip, value, 0.0)
    elif call.activation == "softplus":
        decay = tl.where(absent, 0.0, exp(at_least(-tl.abs(u), UNDERFLOW)))
        value = at_least(u, 0.0) + log1p(decay)
        slope = tl.where(u > 0.0, 1.0, decay) / (1.0 + decay)
    elif call.activation == "relu":
        value, slope = at_least(u, 0.0), tl.where(u > 0.0, 1.0, 0.0)
    else:
        value, slope = u, tl.where(u > -INFINITY, 1.0, 0.0)
    value = tl.where(absent, 0.0, value)
    # Fused by hand, so that every sweep of both passes sees the same α.
    return Evidence(logit, value, slope, checked_concentration(tl.fma(heads.scale, value, heads.prior)))


@triton.jit
def load_gate(gate, at):
    if gate is None:
        return tl.full((1, 1, 1), 1.0, tl.float32)
    else:
        factor = load_shared(gate, at)
        return nan_unless(factor >= 0.0, factor)


@triton.jit
def head_gradients(rows):
    return HeadGradients(member_sums(rows), member_sums(rows), member_sums(rows))


@triton.jit
def pull_back(sums, dx, x, heads, at, label, evidence, pull):
    """Stores a tile of the logits' gradient, and adds to those of all else that made α."""
    scale, prior, member_scale = sums
    inverse = 1.0 / evidence.alpha
    if dx.scale is not None:
        scale = add(scale, at, pull * (evidence.value * inverse))
    if dx.prior is not None:
        prior = add(prior, at, pull * inverse)
    by_logit = pull * (heads.scale * evidence.slope * inverse)
    if dx.member_scale is not None:
        logit = tl.where(evidence.slope == 0.0, 0.0, evidence.logit)  # not 0 times infinity
        member_scale = add(member_scale, at, by_logit * logit)
    if x.member_scale is None:
        store(dx.logits, at, or_zero(label, by_logit))
    else:
        store_shared(dx.logits, at, or_zero(label, over_members(at.rows, by_logit * heads.member_scale)))
    return HeadGradients(scale, prior, member_scale)


@triton.jit
def put_head_gradients(sums, dx, rows, label, direct_prior=0.0):
    put(dx.scale, rows, or_zero(label, over_members(rows, sums.scale.value)))
    put(dx.prior, rows, or_zero(label, over_members(rows, sums.prior.value) + direct_prior))
    put_members(dx.member_scale, rows, or_zero(label, sums.member_scale.value))
