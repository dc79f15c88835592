"""The two losses for a distribution y over the classes: soft labels, smoothed labels, or both.

The class with the largest y, the top one, plays the part of a hard label. There 1 - y and 1 - q come from
sums over the other classes, since the subtractions would cancel, and 1 - y multiplies a concentration.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .evidence import head_gradients, load_evidence, load_gate, pull_back, put_head_gradients, read_heads
from .kl import HeadSummary, uniform_kl, uniform_kl_log_slope
from .losses import IGNORED, OUT_OF_RANGE, finish_loss, loss_upstream, or_fault, or_zero, read_label
from .math import INFINITY, LN2, TINY, at_least, delta, delta_gap, h, log, log1p_ratio, nan_unless, taint, tau
from .rows import (
    add,
    challenge,
    get,
    load_shared,
    look_up,
    member_sums,
    no_leader,
    normalised_weights,
    over_members,
    own_rows,
    put_members,
    restore,
    restore_members,
    row_sum,
    save,
    save_members,
    scalar,
    store,
    store_shared,
    tile_at,
)

_LIFT = tl.constexpr(2.0**100)


class Probability(NamedTuple):
    value: tl.tensor
    complement: tl.tensor


class SoftLabels(NamedTuple):
    top: tl.tensor  # a label: IGNORED for a row of zeros, OUT_OF_RANGE for an invalid one
    inverse_sum: tl.tensor
    miss: tl.tensor  # 1 - y at the top class


@triton.jit
def _measure_labels(x, rows, call):
    rest = row_sum(rows)
    if call.soft_target:
        total, leader = row_sum(rows), no_leader(rows)
        for step in range(call.steps):
            at = tile_at(rows, step)
            given = load_shared(x.target, at)
            total, leader = (
                add(total, at, nan_unless(given >= 0.0, given)),
                challenge(leader, step, at, given),
            )
        for step in range(call.steps):
            at = tile_at(rows, step)
            rest = add(rest, at, tl.where(at.index == leader[1], 0.0, load_shared(x.target, at)))
        top = tl.where(total.value == 0.0, IGNORED, tl.where(total.value < INFINITY, leader[1], OUT_OF_RANGE))
        inverse_sum = 1.0 / total.value
    else:
        top, inverse_sum = read_label(x.target, rows, call), get(None, rows, 1.0)
    miss = rest.value * inverse_sum * call.label_kept + call.label_floor * (call.class_count - 1.0)
    return SoftLabels(top, inverse_sum, miss)


@triton.jit
def _row_weight(x, labels, rows, call):
    """The mean of the class weights before smoothing. An invalid row's is 1, so that it spoils no other."""
    if call.soft_target and x.class_weight is not None:
        total = row_sum(rows)
        for step in range(call.steps):
            at = tile_at(rows, step)
            total = add(total, at, load_shared(x.target, at) * load_shared(x.class_weight, at))
        return tl.where(labels.top >= 0, total.value * labels.inverse_sum, 1.0)
    else:
        return look_up(x.class_weight, rows, labels.top)


@triton.jit
def _complete(labels, at, value, top_complement):
    """`top_complement` is the sum of `value` over the other classes."""
    return Probability(value, tl.where(at.index == labels.top, top_complement, 1.0 - value))


@triton.jit
def _load_labels(x, labels, at, call):
    given = load_shared(x.target, at) if call.soft_target else tl.where(at.index == labels.top, 1.0, 0.0)
    y = given * (labels.inverse_sum * call.label_kept) + call.label_floor
    return _complete(labels, at, y, labels.miss)


@triton.jit
def _penalised(y, alpha, call):
    """The concentration that the KL sees."""
    return y.value + y.complement * alpha if call.kl_mask_target else alpha


@triton.jit
def _penalty_log_slope(at, y, alpha, pull, call):
    seen = _penalised(y, alpha, call)
    slope = uniform_kl_log_slope(at, seen, pull)
    return slope * (y.complement * alpha / seen) if call.kl_mask_target else slope


@triton.jit
def _summarise_heads(x, heads, labels, rows, call, kl_weight):
    zero = member_sums(rows)
    alphas, own, others, seen_sum, h_sum = zero, zero, zero, zero, zero
    for step in range(call.steps):
        at = tile_at(rows, step)
        alpha, label = load_evidence(x, heads, at, call).alpha, _load_labels(x, labels, at, call)
        mass, is_top = alpha * load_gate(x.gate, at), at.index == labels.top
        alphas = add(alphas, at, alpha)
        own, others = add(own, at, tl.where(is_top, mass, 0.0)), add(others, at, tl.where(is_top, 0.0, mass))
        if kl_weight != 0.0:
            seen = _penalised(label, alpha, call)
            seen_sum, h_sum = add(seen_sum, at, seen), add(h_sum, at, h(seen))
    fault = taint(alphas.value)
    kl, kl_pull = zero.value, zero.value
    if kl_weight != 0.0:
        kl, kl_pull = uniform_kl(call, h_sum.value, seen_sum.value)
    return HeadSummary(alphas.value + fault, own.value, others.value + fault, kl, kl_pull)


@triton.jit
def _surprise(mass, inverse_total):
    """-ln(mass / total), also where the quotient underflows."""
    faint = mass * inverse_total < TINY
    lifted = tl.where(faint, mass * _LIFT, mass) * inverse_total
    return tl.where(lifted == 0.0, INFINITY, tl.where(faint, 100 * LN2, 0.0) - log(lifted))


@triton.jit
def _weighted(y, loss):
    """y times a class's loss, which may be infinite where y is 0."""
    return tl.where(y.value == 0.0, 0.0, y.value * loss)


@triton.jit
def _residual(q, y):
    """q - y"""
    return q.value * y.complement - y.value * q.complement


@triton.jit
def soft_evidential_loss_forward(x, y, saved, call):
    rows = own_rows(call)
    labels, heads, kl_weight = _measure_labels(x, rows, call), read_heads(x, rows), scalar(x.kl_weight)
    head = _summarise_heads(x, heads, labels, rows, call, kl_weight)
    inverse_total = 1.0 / (head.own + head.others)
    miss, terms = head.others * inverse_total, row_sum(rows)
    linear, damping, gap_slope = 0.0, 0.0, 0.0
    if call.data_term == "log" or call.data_term == "digamma":
        top_loss = log1p_ratio(head.others, head.own)
        if call.data_term == "digamma":
            gap, gap_slope = delta_gap(head.own, head.others)
            top_loss, linear, delta_strength = top_loss + gap, tau(head.strength), delta(head.strength)
        for step in range(call.steps):
            at = tile_at(rows, step)
            mass = load_evidence(x, heads, at, call).alpha * load_gate(x.gate, at)
            each = _surprise(mass, inverse_total)
            if call.data_term == "digamma":
                each += delta_strength - delta(mass)
            each = tl.where(at.index == labels.top, top_loss, each)
            terms = add(terms, at, _weighted(_load_labels(x, labels, at, call), each))
        loss = terms.value
    else:
        centre, variance = row_sum(rows), row_sum(rows)
        for step in range(call.steps):
            at = tile_at(rows, step)
            mass = load_evidence(x, heads, at, call).alpha * load_gate(x.gate, at)
            q = _complete(labels, at, mass * inverse_total, miss)
            error = _residual(q, _load_labels(x, labels, at, call))
            terms, centre = add(terms, at, error * error), add(centre, at, q.value * error)
            variance = add(variance, at, q.value * q.complement)
        loss, linear = terms.value, -2.0 * centre.value
        if call.data_term == "mse":
            damping = 1.0 / (head.strength + 1.0)
            spread = variance.value * damping
            loss, linear = loss + spread, linear - spread * (2.0 + head.strength * damping)
    weight = _row_weight(x, labels, rows, call)
    save(saved, rows, labels)
    save_members(saved, rows, 3, (weight, inverse_total, miss, head.kl_pull, linear, damping, gap_slope))
    finish_loss(y.loss, rows, call, labels.top, loss + kl_weight * head.kl, weight)


@triton.jit
def soft_evidential_loss_backward(x, dy, dx, saved, call):
    """Every data term has the pull q slope - direct."""
    rows = own_rows(call)
    top, inverse_sum, top_miss = restore(saved, rows, 3)
    weight, inverse_total, miss, kl_pull, linear, damping, top_gap_slope = restore_members(saved, rows, 3, 7)
    labels = SoftLabels(top.to(tl.int32), inverse_sum, top_miss)
    heads, kl_weight = read_heads(x, rows), scalar(x.kl_weight)
    upstream = or_fault(labels.top, loss_upstream(dy.loss, saved, rows, call)) * weight
    sums = head_gradients(rows)
    for step in range(call.steps):
        at = tile_at(rows, step)
        evidence, gate = load_evidence(x, heads, at, call), load_gate(x.gate, at)
        ungated = evidence.alpha * inverse_total
        y, q = _load_labels(x, labels, at, call), _complete(labels, at, ungated * gate, miss)
        slope, direct = y.complement, y.value * q.complement
        if call.data_term == "digamma":
            gap_slope = tl.where(
                at.index == labels.top, top_gap_slope, tau(evidence.alpha) - q.value * linear
            )
            slope, direct = slope + slope * linear, direct + y.value * gap_slope
        elif call.data_term != "log":
            slope, direct = linear + 2.0 * (_residual(q, y) + damping * q.complement), 0.0
        pull = q.value * slope - direct
        if kl_weight != 0.0:
            pull += kl_weight * _penalty_log_slope(at, y, evidence.alpha, kl_pull, call)
        sums = pull_back(sums, dx, x, heads, at, labels.top, evidence, upstream * pull)
        store(dx.gate, at, or_zero(labels.top, upstream * (ungated * slope - direct / at_least(gate, TINY))))
    put_head_gradients(sums, dx, rows, labels.top)


@triton.jit
def _mixed_slopes(labels, at, y, mean, gate, inverse_total, miss):
    """The data term's slopes by the mixed probability and by the gate."""
    slope = y.complement * inverse_total
    direct = y.value * _complete(labels, at, mean * gate * inverse_total, miss).complement
    return gate * slope - direct / at_least(mean, TINY), mean * slope - direct / at_least(gate, TINY)


@triton.jit
def soft_mixture_loss_forward(x, y, saved, call):
    rows = own_rows(call)
    labels, heads, kl_weight = _measure_labels(x, rows, call), read_heads(x, rows), scalar(x.kl_weight)
    weight = normalised_weights(x.weights, rows)[0]
    head = _summarise_heads(x, heads, labels, rows, call, kl_weight)
    inverse = 1.0 / head.strength
    own = over_members(rows, weight * (head.own * inverse))
    others = over_members(rows, weight * (head.others * inverse))
    inverse_total, mean_kl = 1.0 / (own + others), over_members(rows, weight * head.kl)
    miss, top_loss = others * inverse_total, log1p_ratio(others, own)
    # A head's baseline is the mean, under its own p, of the slope by the mixed probability.
    loss, baseline = row_sum(rows), member_sums(rows)
    for step in range(call.steps):
        at = tile_at(rows, step)
        p, gate = load_evidence(x, heads, at, call).alpha * inverse, load_gate(x.gate, at)
        label, mean = _load_labels(x, labels, at, call), over_members(rows, p * weight)
        each = tl.where(at.index == labels.top, top_loss, _surprise(mean * gate, inverse_total))
        loss = add(loss, at, _weighted(label, each))
        baseline = add(baseline, at, p * _mixed_slopes(labels, at, label, mean, gate, inverse_total, miss)[0])
    save(saved, rows, (labels.top, labels.inverse_sum, labels.miss, inverse_total, miss, mean_kl))
    save_members(saved, rows, 6, (weight, inverse, head.kl, head.kl_pull, baseline.value))
    finish_loss(y.loss, rows, call, labels.top, loss.value + kl_weight * mean_kl)


@triton.jit
def soft_mixture_loss_backward(x, dy, dx, saved, call):
    rows = own_rows(call)
    heads, kl_weight = read_heads(x, rows), scalar(x.kl_weight)
    top, inverse_sum, top_miss, inverse_total, miss, mean_kl = restore(saved, rows, 6)
    weight, inverse_strength, kl, kl_pull, baseline = restore_members(saved, rows, 6, 5)
    labels = SoftLabels(top.to(tl.int32), inverse_sum, top_miss)
    upstream = or_fault(labels.top, loss_upstream(dy.loss, saved, rows, call))
    if dx.weights is not None:
        by_weight = (baseline + kl_weight * (kl - mean_kl)) * normalised_weights(x.weights, rows)[1]
        put_members(dx.weights, rows, or_zero(labels.top, upstream * by_weight))
    sums = head_gradients(rows)
    for step in range(call.steps):
        at = tile_at(rows, step)
        evidence, y = load_evidence(x, heads, at, call), _load_labels(x, labels, at, call)
        p = evidence.alpha * inverse_strength
        mean = over_members(rows, p * weight)
        by_mean, by_gate = _mixed_slopes(labels, at, y, mean, load_gate(x.gate, at), inverse_total, miss)
        pull = p * (by_mean - baseline)
        if kl_weight != 0.0:
            pull += kl_weight * _penalty_log_slope(at, y, evidence.alpha, kl_pull, call)
        sums = pull_back(sums, dx, x, heads, at, labels.top, evidence, (upstream * weight) * pull)
        store_shared(dx.gate, at, or_zero(labels.top, upstream * by_gate))
    put_head_gradients(sums, dx, rows, labels.top)
