"""Mixtures of Dirichlet heads: the losses and the Fisher proxy."""

import triton
import triton.language as tl

from .evidence import head_gradients, load_evidence, load_gate, pull_back, put_head_gradients, read_heads
from .kl import (
    PairKl,
    alpha_log_slope,
    beta_slope,
    measure_pair_kl,
    summarise_heads,
    uniform_kl_log_slope,
    unless_masked,
)
from .losses import finish_loss, loss_upstream, or_fault, or_zero, read_label
from .math import log1p_ratio, taint
from .rows import (
    add,
    challenge,
    load,
    member_sums,
    no_leader,
    normalised_weights,
    over_members,
    own_rows,
    put_members,
    restore,
    restore_members,
    save,
    save_members,
    scalar,
    store_shared,
    tile_at,
)
from .softmax import mass_and_exponent, measure_peaks


@triton.jit
def mixture_loss_forward(x, y, saved, call):
    rows = own_rows(call)
    label, heads, kl_weight = read_label(x.target, rows, call), read_heads(x, rows), scalar(x.kl_weight)
    weight = normalised_weights(x.weights, rows)[0]
    head = summarise_heads(x, heads, rows, call, label, kl_weight)
    inverse = 1.0 / head.strength
    head_own, head_others = head.own * inverse, head.others * inverse
    own, others = over_members(rows, weight * head_own), over_members(rows, weight * head_others)
    mean_kl = over_members(rows, weight * head.kl)
    # The loss's slopes by the mixture's gated mass off and on the target.
    by_others = 1.0 / (own + others)
    save(saved, rows, (by_others, -others * by_others / own, mean_kl))
    save_members(saved, rows, 3, (weight, inverse, head_own, head_others, head.kl, head.kl_pull))
    finish_loss(y.loss, rows, call, label, log1p_ratio(others, own) + kl_weight * mean_kl)


@triton.jit
def mixture_loss_backward(x, dy, dx, saved, call):
    rows = own_rows(call)
    label, heads, kl_weight = read_label(x.target, rows, call), read_heads(x, rows), scalar(x.kl_weight)
    by_others, by_own, mean_kl = restore(saved, rows, 3)
    weight, inverse_strength, own, others, kl, kl_pull = restore_members(saved, rows, 3, 6)
    upstream = or_fault(label, loss_upstream(dy.loss, saved, rows, call))
    by_others, by_own, by_kl = upstream * by_others, upstream * by_own, upstream * kl_weight
    baseline = by_own * own + by_others * others
    if dx.weights is not None:
        by_weight = (baseline + by_kl * (kl - mean_kl)) * normalised_weights(x.weights, rows)[1]
        put_members(dx.weights, rows, or_zero(label, by_weight))
    sums = head_gradients(rows)
    for step in range(call.steps):
        at = tile_at(rows, step)
        evidence = load_evidence(x, heads, at, call)
        by_mass = tl.where(at.index == label, by_own, by_others)
        share = evidence.alpha * (weight * inverse_strength)
        pull = share * (by_mass * load_gate(x.gate, at) - baseline)
        if kl_weight != 0.0:
            penalty = unless_masked(at, call, label, uniform_kl_log_slope(at, evidence.alpha, kl_pull))
            pull += (by_kl * weight) * penalty
        sums = pull_back(sums, dx, x, heads, at, label, evidence, pull)
        store_shared(dx.gate, at, or_zero(label, by_mass * over_members(rows, share)))
    put_head_gradients(sums, dx, rows, label)


@triton.jit
def _paired_with_target(alpha, at, call, label):
    # Handing α's faults on also hands on its layout, without which each thread may sum the whole tile.
    wanted = tl.where(alpha == alpha, tl.where(at.index == label, call.concentration, 1.0), alpha)
    if call.reverse:
        return alpha, wanted
    else:
        return wanted, alpha


@triton.jit
def _load_target_pair(x, context, at, call):
    heads, label = context
    return _paired_with_target(load_evidence(x, heads, at, call).alpha, at, call, label)


@triton.jit
def mixture_target_kl_forward(x, y, saved, call):
    rows = own_rows(call)
    label, heads = read_label(x.target, rows, call), read_heads(x, rows)
    kl, parts = measure_pair_kl(_load_target_pair, x, (heads, label), rows, call)
    save_members(saved, rows, 0, parts)
    finish_loss(y.loss, rows, call, label, over_members(rows, kl * normalised_weights(None, rows)[0]))


@triton.jit
def mixture_target_kl_backward(x, dy, dx, saved, call):
    rows = own_rows(call)
    label, heads = read_label(x.target, rows, call), read_heads(x, rows)
    kl = PairKl(*restore_members(saved, rows, 0, 9))
    upstream = or_fault(label, loss_upstream(dy.loss, saved, rows, call)) * normalised_weights(None, rows)[1]
    sums = head_gradients(rows)
    for step in range(call.steps):
        at = tile_at(rows, step)
        evidence = load_evidence(x, heads, at, call)
        alpha, beta = _paired_with_target(evidence.alpha, at, call, label)
        pull = (
            alpha_log_slope(kl, at, alpha, beta) if call.reverse else beta * beta_slope(kl, at, alpha, beta)
        )
        sums = pull_back(sums, dx, x, heads, at, label, evidence, upstream * pull)
    put_head_gradients(sums, dx, rows, label)


@triton.jit
def _pseudo_label(x, rows, call):
    leader = no_leader(rows)
    for step in range(call.steps):
        at = tile_at(rows, step)
        leader = challenge(leader, step, at, over_members(rows, load(x.logits, at)))
    return leader[1]


@triton.jit
def fisher_proxy_forward(x, y, saved, call):
    rows = own_rows(call)
    label = _pseudo_label(x, rows, call) if x.target is None else read_label(x.target, rows, call)
    peak = measure_peaks(x, rows, call)
    own, others, squares = member_sums(rows), member_sums(rows), member_sums(rows)
    for step in range(call.steps):
        at = tile_at(rows, step)
        mass = mass_and_exponent(load(x.logits, at), peak, 1.0, call)[0]
        theirs = tl.where(at.index == label, 0.0, mass)
        own = add(own, at, tl.where(at.index == label, mass, 0.0))
        others, squares = add(others, at, theirs), add(squares, at, theirs * theirs)
    total = own.value + others.value
    proxy = (others.value * others.value + squares.value) / (total * total)
    # A fault in one head is a fault of the row.
    put_members(y.proxy, rows, or_zero(label, or_fault(label, proxy + over_members(rows, taint(proxy)))))
