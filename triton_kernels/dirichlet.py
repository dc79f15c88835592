"""Dirichlet evidence, gate and KL."""

import triton
import triton.language as tl

from .evidence import (
    checked_concentration,
    head_gradients,
    load_evidence,
    load_gate,
    pull_back,
    put_head_gradients,
    read_heads,
)
from .kl import (
    PairKl,
    alpha_log_slope,
    beta_slope,
    measure_pair_kl,
    summarise_heads,
    uniform_kl,
    uniform_kl_log_slope,
    unless_masked,
)
from .losses import finish_loss, loss_upstream, or_fault, or_zero, read_label
from .math import TINY, at_least, delta_gap, h, log1p_ratio, tau
from .rows import add, get, load, look_up, own_rows, put, restore, row_sum, save, scalar, store, tile_at


@triton.jit
def dirichlet_kl_forward(x, y, saved, call):
    rows = own_rows(call)
    strength, h_sum = row_sum(rows), row_sum(rows)
    for step in range(call.steps):
        at = tile_at(rows, step)
        alpha = checked_concentration(load(x.alpha, at))
        strength, h_sum = add(strength, at, alpha), add(h_sum, at, h(alpha))
    kl, pull = uniform_kl(call, h_sum.value, strength.value)
    put(y.kl, rows, kl)
    save(saved, rows, (pull,))


@triton.jit
def dirichlet_kl_backward(x, dy, dx, saved, call):
    rows = own_rows(call)
    upstream, pull = get(dy.kl, rows), restore(saved, rows, 1)[0]
    for step in range(call.steps):
        at = tile_at(rows, step)
        alpha = load(x.alpha, at)
        store(dx.alpha, at, upstream * uniform_kl_log_slope(at, alpha, pull) * (1.0 / alpha))


@triton.jit
def _given_pair(x, context, at, call):
    return checked_concentration(load(x.alpha, at)), checked_concentration(load(x.other, at))


@triton.jit
def dirichlet_pair_kl_forward(x, y, saved, call):
    rows = own_rows(call)
    kl, parts = measure_pair_kl(_given_pair, x, None, rows, call)
    put(y.kl, rows, kl)
    save(saved, rows, parts)


@triton.jit
def dirichlet_pair_kl_backward(x, dy, dx, saved, call):
    rows = own_rows(call)
    upstream, kl = get(dy.kl, rows), PairKl(*restore(saved, rows, 9))
    for step in range(call.steps):
        at = tile_at(rows, step)
        alpha, beta = _given_pair(x, None, at, call)
        store(dx.alpha, at, upstream * alpha_log_slope(kl, at, alpha, beta) * (1.0 / alpha))
        store(dx.other, at, upstream * beta_slope(kl, at, alpha, beta))


@triton.jit
def evidential_loss_forward(x, y, saved, call):
    """With q the gated probability, every data term has the pull q (linear + quadratic q) off the target."""
    rows = own_rows(call)
    label, heads, kl_weight = read_label(x.target, rows, call), read_heads(x, rows), scalar(x.kl_weight)
    head = summarise_heads(x, heads, rows, call, label, kl_weight)
    inverse_total = 1.0 / (head.own + head.others)
    hit, miss = head.own * inverse_total, head.others * inverse_total
    linear, quadratic, own = 1.0, 0.0, -miss
    if call.data_term == "log":
        loss = log1p_ratio(head.others, head.own)
    elif call.data_term == "digamma":
        gap, gap_slope = delta_gap(head.own, head.others)
        loss = log1p_ratio(head.others, head.own) + gap
        linear, own = 1.0 + tau(head.strength), -miss - gap_slope
    else:
        # A second sweep, because squares of concentrations overflow before they are normalised.
        squares = row_sum(rows)
        for step in range(call.steps):
            at = tile_at(rows, step)
            q = load_evidence(x, heads, at, call).alpha * load_gate(x.gate, at) * inverse_total
            squares = add(squares, at, tl.where(at.index == label, 0.0, q * q))
        brier, centre = miss * miss + squares.value, squares.value - hit * miss
        variance = miss * (1.0 + hit) - squares.value
        damping = 1.0 / (head.strength + 1.0) if call.data_term == "mse" else 0.0
        shrinking = variance * (head.strength * damping)
        loss = brier + variance * damping
        linear = damping * (2.0 * (1.0 - variance) - shrinking) - 2.0 * centre
        quadratic = 2.0 * (1.0 - damping)
        own = hit * (damping * (2.0 * centre - shrinking) - 2.0 * brier)
    save(saved, rows, (inverse_total, linear, quadratic, own, head.kl_pull))
    finish_loss(y.loss, rows, call, label, loss + kl_weight * head.kl, look_up(x.class_weight, rows, label))


@triton.jit
def evidential_loss_backward(x, dy, dx, saved, call):
    rows = own_rows(call)
    label, heads, kl_weight = read_label(x.target, rows, call), read_heads(x, rows), scalar(x.kl_weight)
    inverse_total, linear, quadratic, own, kl_pull = restore(saved, rows, 5)
    upstream = or_fault(label, loss_upstream(dy.loss, saved, rows, call))
    upstream *= look_up(x.class_weight, rows, label)
    linear, quadratic, own = upstream * linear, upstream * quadratic, upstream * own
    sums = head_gradients(rows)
    for step in range(call.steps):
        at = tile_at(rows, step)
        evidence, gate = load_evidence(x, heads, at, call), load_gate(x.gate, at)
        ungated = evidence.alpha * inverse_total
        slope = linear + quadratic * (ungated * gate)
        pull = tl.where(at.index == label, own, ungated * gate * slope)
        if kl_weight != 0.0:
            penalty = unless_masked(at, call, label, uniform_kl_log_slope(at, evidence.alpha, kl_pull))
            pull += (upstream * kl_weight) * penalty
        sums = pull_back(sums, dx, x, heads, at, label, evidence, pull)
        by_gate = tl.where(at.index == label, own / at_least(gate, TINY), ungated * slope)
        store(dx.gate, at, or_zero(label, by_gate))
    put_head_gradients(sums, dx, rows, label)
