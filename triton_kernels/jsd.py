"""Entropy, the Jensen-Shannon divergence and the decomposition of an ensemble's uncertainty.

With m = Σ w p the members' mean, JSD = Σ w KL(p ‖ m). Its derivative with respect to p is w ln(p / m),
and the softmax centres that: ∂JSD/∂z = w p (ln(p / m) - KL).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import Setup
from .losses import IGNORED, finish_loss, label_from_mask, loss_upstream, zero_ignored
from .math import (
    LN2,
    TINY,
    at_least,
    at_most,
    clamp,
    coarse_log2,
    log_of_ratio,
    quick_log_of_ratio,
    reciprocal,
)
from .row import (
    LANES,
    Sum,
    add,
    flush,
    get,
    lane_sum,
    load,
    load_shared,
    member_sums,
    normalised_weights,
    only_where,
    over_members,
    own_rows,
    put,
    restore,
    save,
    steps,
    store,
    store_shared,
    sum_along,
    tile_at,
)
from .softmax import (
    TOP_PROBABILITY,
    SoftmaxStats,
    grad_input,
    read_inv_temperature,
    save_softmax,
    softmax_entropy,
    softmax_flush,
    softmax_init,
    softmax_term,
    softmax_update,
    sum_softmax,
)


class MemberStats(NamedTuple):
    row_max: tl.tensor
    inv_sum: tl.tensor
    mean_exponent: tl.tensor
    weight: tl.tensor
    baseline: tl.tensor  # the KL
    top_centered: tl.tensor  # ln(p / m) - KL at the top class


@triton.jit
def entropy_forward(x, y, saved, call):
    rows = own_rows(call)
    stats, rest = sum_softmax(x.logits, rows, call, read_inv_temperature(x.temperature))
    put(y.entropy, rows, at_most(softmax_entropy(stats, rest), call.log_classes))
    save_softmax(saved, rows, stats)


@triton.jit
def entropy_backward(x, dy, dx, saved, call):
    rows, inv_temperature = own_rows(call), read_inv_temperature(x.temperature)
    row_max, mean_exponent = restore(saved, rows, "row_max"), restore(saved, rows, "mean_exponent")
    # ∂H/∂z = -p (ln p + H) = p ln 2 (mean_exponent - exponent). The top class's exponent is exactly 0, so
    # nothing cancels there.
    factor = get(dy.entropy, rows) * LN2 * restore(saved, rows, "inv_sum") * inv_temperature
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            exp_x, exponent = softmax_term(load(x.logits, at), row_max, inv_temperature)
            store(dx.logits, at, exp_x * factor * (mean_exponent - exponent))


@triton.jit
def _off_top(p):
    return tl.where(p > TOP_PROBABILITY, 0.0, p)


@triton.jit
def _save_divergence(saved, rows, weight, inv_sum, p_rest, kl, sum_off_top, member=0):
    # A row's gradient sums to 0, so p_top top_centered = -Σ p (ln(p / m) - KL) over the other classes.
    # The top class's p is `inv_sum`.
    save(saved, rows, "top_centered", (p_rest * kl - sum_off_top) * reciprocal(inv_sum), member)
    save(saved, rows, "baseline", kl, member)
    save(saved, rows, "weight", weight, member)


@triton.jit
def _restore_member(saved, rows, member=0):
    return MemberStats(
        restore(saved, rows, "row_max", member),
        restore(saved, rows, "inv_sum", member),
        restore(saved, rows, "mean_exponent", member),
        restore(saved, rows, "weight", member),
        restore(saved, rows, "baseline", member),
        restore(saved, rows, "top_centered", member),
    )


@triton.jit
def mean_probability(rows, weight, p):
    """The weights sum to 1 only within rounding. Left so, members that are certain would seem to disagree."""
    mean = over_members(rows, weight * p)
    return mean + over_members(rows, weight * (p - mean))


def uncertainty_decomposition_setup(call: Any) -> Setup:
    return Setup(needs_every_register=call.options["return_probs"] or not call.options["from_logits"])


@triton.jit
def uncertainty_decomposition_forward(x, y, saved, call):
    rows, inv_temperature = own_rows(call), read_inv_temperature(x.temperature)
    stats, rest = sum_softmax(x.logits, rows, call, inv_temperature, call.from_logits)
    weight = normalised_weights(x.weights, rows)[0]
    aleatoric = at_most(over_members(rows, weight * softmax_entropy(stats, rest)), call.log_classes)
    put(y.aleatoric, rows, aleatoric)
    save_softmax(saved, rows, stats)
    # To spare registers, p_rest waits in the place of the statistic that it goes into.
    save(saved, rows, "top_centered", rest * stats.inv_sum)
    kls, off_top = member_sums(rows), member_sums(rows).value  # the second needs only four digits
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            exp_x = softmax_term(load(x.logits, at), stats.row_max, inv_temperature, call.from_logits)[0]
            p = exp_x * stats.inv_sum
            mean = mean_probability(rows, weight, p)
            # KL = Σ m φ(p / m) = Σ [p ln(p / m) - (p - m)], in which no term is negative.
            inv_mean = reciprocal(at_least(mean, TINY))
            log_ratio = log_of_ratio(p * inv_mean + TINY, (p - mean) * inv_mean)
            kls = add(kls, at, p * log_ratio - (p - mean))
            off_top += lane_sum(at, _off_top(p) * log_ratio)
            store_shared(y.probs, at, at_most(mean, 1.0))
    tl.debug_barrier()
    kl, p_rest = flush(kls), restore(saved, rows, "top_centered")
    tl.debug_barrier()
    _save_divergence(saved, rows, weight, stats.inv_sum, p_rest, kl, sum_along(off_top, LANES))
    epistemic = clamp(over_members(rows, weight * kl), 0.0, tl.minimum(call.log_classes, call.log_members))
    put(y.total, rows, at_most(aleatoric + epistemic, call.log_classes))
    put(y.epistemic, rows, epistemic)


@triton.jit
def uncertainty_decomposition_backward(x, dy, dx, saved, call):
    # Each output's gradient with respect to a logit is w p times a factor whose mean under p is 0: the JSD's
    # and the entropy's above, and for `probs` its upstream gradient less the mean of that.
    rows, inv_temperature = own_rows(call), read_inv_temperature(x.temperature)
    stats, grad_total = _restore_member(saved, rows), get(dy.total, rows)
    grad_epistemic = grad_total + get(dy.epistemic, rows)
    grad_bits = (grad_total + get(dy.aleatoric, rows)) * LN2
    if dy.probs is not None:
        sums = member_sums(rows)
        for part in tl.static_range(call.parts):
            for step in range(steps(call, part)):
                at = tile_at(rows, part, step, call)
                exp_x = softmax_term(load(x.logits, at), stats.row_max, inv_temperature, call.from_logits)[0]
                sums = add(sums, at, load_shared(dy.probs, at) * (exp_x * stats.inv_sum))
        mean_grad_probs = flush(sums)
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            value = load(x.logits, at)
            exp_x, exponent = softmax_term(value, stats.row_max, inv_temperature, call.from_logits)
            p = exp_x * stats.inv_sum
            inv_mean = reciprocal(at_least(over_members(rows, stats.weight * p), TINY))
            centered = LN2 * coarse_log2(p * inv_mean + TINY) - stats.baseline
            factor = grad_epistemic * tl.where(p > TOP_PROBABILITY, stats.top_centered, centered)
            factor += grad_bits * (stats.mean_exponent - exponent)
            if dy.probs is not None:
                factor += load_shared(dy.probs, at) - mean_grad_probs
            store(
                dx.logits,
                at,
                grad_input(value, p * stats.weight * (factor * inv_temperature), call.from_logits),
            )


def js_divergence_setup(call: Any) -> Setup:
    return Setup({"beta_complement": 1.0 - call.options["beta"]})


class Ratio(NamedTuple):
    value: tl.tensor  # p / m
    excess: tl.tensor  # p / m - 1


class KlSums(NamedTuple):
    kl: Sum  # of p ln(p / m)
    off_top: Sum  # the same without the top class
    p_rest: Sum  # of p without the top class


@triton.jit
def _load_pair(x, at, p_stats, q_stats, inv_temperature):
    p_logits, q_logits = load(x.p_logits, at), load(x.q_logits, at)
    p = softmax_term(p_logits, p_stats.row_max, inv_temperature)[0] * p_stats.inv_sum
    return p, softmax_term(q_logits, q_stats.row_max, inv_temperature)[0] * q_stats.inv_sum


@triton.jit
def _ratios(p, q, call):
    """p - m = (1 - β)(p - q) and q - m = β (q - p), which keeps the digits of a member with nearly all the
    weight. The two also cancel exactly in the JSD, so its KLs need no term to make up for rounding."""
    inv_mean = reciprocal(call.beta * p + (call.beta_complement * q + TINY))
    gap = (p - q) * inv_mean
    return Ratio(p * inv_mean + TINY, call.beta_complement * gap), Ratio(
        q * inv_mean + TINY, -call.beta * gap
    )


@triton.jit
def _add_kl(sums, at, p, ratio):
    log_ratio, p_rest = log_of_ratio(ratio.value, ratio.excess), _off_top(p)
    kl, off_top = add(sums.kl, at, p * log_ratio), add(sums.off_top, at, p_rest * log_ratio)
    return KlSums(kl, off_top, add(sums.p_rest, at, p_rest))


@triton.jit
def _finish_member(saved, rows, member, stats, sums, weight):
    """Returns its part of the JSD."""
    kl = flush(sums.kl)
    # Without the mean exponent, which only an entropy needs, the compiler drops its sum.
    save_softmax(saved, rows, SoftmaxStats(stats.row_max, stats.inv_sum, 0.0), member)
    _save_divergence(saved, rows, weight, stats.inv_sum, flush(sums.p_rest), kl, flush(sums.off_top), member)
    return weight * kl


@triton.jit
def js_divergence_forward(x, y, saved, call):
    rows, inv_temperature = own_rows(call), read_inv_temperature(x.temperature)
    p_sums, q_sums = softmax_init(rows), softmax_init(rows)
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            p_logits, q_logits = load(x.p_logits, at), load(x.q_logits, at)
            p_sums = softmax_update(p_sums, at, p_logits, inv_temperature)
            q_sums = softmax_update(q_sums, at, q_logits, inv_temperature)
    p_stats, q_stats = softmax_flush(p_sums, inv_temperature)[0], softmax_flush(q_sums, inv_temperature)[0]

    zero = member_sums(rows)
    p_kl, q_kl = KlSums(zero, zero, zero), KlSums(zero, zero, zero)
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            p, q = _load_pair(x, at, p_stats, q_stats, inv_temperature)
            p_ratio, q_ratio = _ratios(p, q, call)
            p_kl, q_kl = _add_kl(p_kl, at, p, p_ratio), _add_kl(q_kl, at, q, q_ratio)
    divergence = _finish_member(saved, rows, 0, p_stats, p_kl, call.beta)
    divergence += _finish_member(saved, rows, 1, q_stats, q_kl, call.beta_complement)
    finish_loss(y.loss, rows, call, label_from_mask(x.mask, rows), clamp(divergence, 0.0, LN2))


@triton.jit
def _grad_logits(member, p, ratio, upstream):
    factor = upstream * member.weight
    centered = factor * quick_log_of_ratio(ratio.value, ratio.excess) - factor * member.baseline
    return p * tl.where(p > TOP_PROBABILITY, factor * member.top_centered, centered)


@triton.jit
def js_divergence_backward(x, dy, dx, saved, call):
    # An ignored row may hold NaN. It reads zeros in place of its logits and statistics, and so has p = 0.
    rows = own_rows(call)
    label = label_from_mask(x.mask, rows)
    valid = only_where(rows, label != IGNORED)
    inv_temperature = zero_ignored(label, read_inv_temperature(x.temperature))
    p_stats, q_stats = _restore_member(saved, valid, 0), _restore_member(saved, valid, 1)
    upstream = loss_upstream(dy.loss, saved, valid, call) * inv_temperature
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            p, q = _load_pair(x, tile_at(valid, part, step, call), p_stats, q_stats, inv_temperature)
            p_ratio, q_ratio = _ratios(p, q, call)
            store(dx.p_logits, at, _grad_logits(p_stats, p, p_ratio, upstream))
            store(dx.q_logits, at, _grad_logits(q_stats, q, q_ratio, upstream))
