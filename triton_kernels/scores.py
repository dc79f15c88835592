"""A softmax's scores from one sweep, and the KL divergence between two softmaxes.

KL = Σ [p t + q - p] with t = ln(p / q), in which no term is negative. t is a difference of logits, so it
takes no logarithm, and is right however far p or q has underflowed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .losses import (
    IGNORED,
    finish_loss,
    label_from_mask,
    loss_upstream,
    nan_if_out_of_range,
    read_label,
    zero_ignored,
)
from .math import (
    HUGE,
    INFINITY,
    LN2,
    at_least,
    at_most,
    clamp,
    log1p,
    log_of_ratio,
    propagate_nan,
    reciprocal,
)
from .row import (
    add,
    flush,
    get,
    is_class,
    load,
    member_sums,
    one_class,
    only_where,
    own_rows,
    put,
    restore,
    save,
    steps,
    store,
    tile_at,
)
from .softmax import (
    TOP_PROBABILITY,
    read_inv_temperature,
    save_softmax,
    softmax_entropy,
    softmax_flush,
    softmax_init,
    softmax_term,
    softmax_update,
    softmax_varentropy,
)

_NO_CLASS = tl.constexpr(-3)
_SHRINK = tl.constexpr(2.0**-25)  # so that a row of the lowest float has a finite sum


@triton.jit
def _read_target(target, rows, call):
    if target is None:
        return tl.full(rows.live.shape, _NO_CLASS, tl.int32)
    else:
        return read_label(target, rows, call)


@triton.jit
def token_scores_forward(x, y, saved, call):
    rows, inv_temperature = own_rows(call), read_inv_temperature(x.temperature)
    sums, finite_sum, finite_count = softmax_init(rows), member_sums(rows), member_sums(rows)
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            logits = load(x.logits, at)
            sums = softmax_update(sums, at, logits, inv_temperature)
            is_finite = tl.where(logits > -INFINITY, _SHRINK, 0.0)
            finite_sum = add(finite_sum, at, tl.maximum(logits, -HUGE) * is_finite)
            finite_count = add(finite_count, at, is_finite)
    stats, rest = softmax_flush(sums, inv_temperature)
    varentropy, log_sum = softmax_varentropy(sums, stats, inv_temperature), log1p(rest)
    mean_logit = clamp(flush(finite_sum) / flush(finite_count), -HUGE, HUGE)

    label = _read_target(x.target, rows, call)
    if x.target is None:
        target_logit, log_prob = stats.row_max, 0.0
    else:
        target_logit = load(x.logits, one_class(rows, label))
        log_prob = (target_logit - stats.row_max) * inv_temperature - log_sum
    nan_if_invalid = nan_if_out_of_range(label, propagate_nan(stats.inv_sum))
    put(y.log_prob, rows, zero_ignored(label, log_prob + nan_if_invalid))
    entropy = at_most(softmax_entropy(stats, rest), call.log_classes)
    put(y.entropy, rows, zero_ignored(label, entropy + nan_if_invalid))
    put(y.logsumexp, rows, zero_ignored(label, stats.row_max * inv_temperature + log_sum + nan_if_invalid))
    put(y.varentropy, rows, zero_ignored(label, varentropy + nan_if_invalid))
    put(y.mean_logit, rows, zero_ignored(label, mean_logit * inv_temperature + nan_if_invalid))
    put(y.row_max, rows, zero_ignored(label, stats.row_max + nan_if_invalid))
    put(y.log_sum, rows, zero_ignored(label, log_sum + nan_if_invalid))

    p_target = softmax_term(target_logit, stats.row_max, inv_temperature)[0] * stats.inv_sum
    save_softmax(saved, rows, stats)
    save(saved, rows, "target_logit", target_logit)
    save(saved, rows, "p_rest", tl.where(p_target > TOP_PROBABILITY, rest * stats.inv_sum, 1.0 - p_target))


@triton.jit
def token_scores_backward(x, dy, dx, saved, call):
    # The gradients of logsumexp, ln p_y and H are p, e_y - p and p ln 2 (mean_exponent - exponent). The
    # target's own entry is worked out apart, with the 1 - p that did not cancel.
    rows = own_rows(call)
    label = _read_target(x.target, rows, call)
    # An ignored row may hold NaN. It reads zeros in place of its logits and statistics, and so has p = 0.
    valid = only_where(rows, label != IGNORED)
    inv_temperature = zero_ignored(label, read_inv_temperature(x.temperature))
    row_max, mean_exponent = restore(saved, valid, "row_max"), restore(saved, valid, "mean_exponent")
    factor = nan_if_out_of_range(label, restore(saved, valid, "inv_sum") * inv_temperature)
    grad_bits = get(dy.entropy, valid) * LN2 * factor
    grad_log_sum = (get(dy.logsumexp, valid) + get(dy.log_sum, valid)) * factor
    common_term = grad_log_sum
    if x.target is not None:
        target_logit = restore(saved, valid, "target_logit")
        grad_log_prob = tl.where(target_logit == -INFINITY, 0.0, get(dy.log_prob, valid))
        own_exp, own_exponent = softmax_term(target_logit, row_max, inv_temperature)
        grad_target = own_exp * (grad_bits * (mean_exponent - own_exponent) + grad_log_sum)
        grad_target += grad_log_prob * restore(saved, valid, "p_rest") * inv_temperature
        common_term -= grad_log_prob * factor
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            logits = load(x.logits, tile_at(valid, part, step, call))
            exp_x, exponent = softmax_term(logits, row_max, inv_temperature)
            grad = exp_x * (grad_bits * (mean_exponent - exponent) + common_term)
            if x.target is not None:
                grad = tl.where(is_class(at, label), grad_target, grad)
            store(dx.logits, at, grad)


class SoftmaxPairStats(NamedTuple):
    p_max: tl.tensor
    p_inv_sum: tl.tensor
    q_max: tl.tensor
    q_inv_sum: tl.tensor
    log_sum_ratio: tl.tensor


@triton.jit
def _load_pair(x, at, stats, inv_temperature):
    """p, q, the gap between their logits, and t. The last two are NaN where both logits are -infinity."""
    p_logits, q_logits = load(x.p_logits, at), load(x.q_logits, at)
    p = softmax_term(p_logits, stats.p_max, inv_temperature)[0] * stats.p_inv_sum
    q = softmax_term(q_logits, stats.q_max, inv_temperature)[0] * stats.q_inv_sum
    gap = (p_logits - stats.p_max) - (q_logits - stats.q_max)
    return p, q, gap, gap * inv_temperature - stats.log_sum_ratio


@triton.jit
def _exp_remainder(t):
    """(e^-t - 1 + t) / t², to six digits for |t| up to 1/2."""
    high = ((t * (-1 / 5040) + 1 / 720) * t - 1 / 120) * t + 1 / 24
    return (high * t - 1 / 6) * t + 0.5


@triton.jit
def kl_divergence_forward(x, y, saved, call):
    rows, inv_temperature = own_rows(call), read_inv_temperature(x.temperature)
    p_sums, q_sums = softmax_init(rows), softmax_init(rows)
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            p_logits, q_logits = load(x.p_logits, at), load(x.q_logits, at)
            p_sums = softmax_update(p_sums, at, p_logits, inv_temperature)
            q_sums = softmax_update(q_sums, at, q_logits, inv_temperature)
    p_stats, p_rest = softmax_flush(p_sums, inv_temperature)
    q_stats, q_rest = softmax_flush(q_sums, inv_temperature)
    log_sum_ratio = log_of_ratio((1.0 + p_rest) * q_stats.inv_sum, (p_rest - q_rest) * q_stats.inv_sum)
    stats = SoftmaxPairStats(
        p_stats.row_max, p_stats.inv_sum, q_stats.row_max, q_stats.inv_sum, log_sum_ratio
    )

    kl, off_top = member_sums(rows), member_sums(rows)
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            p, q, gap, t = _load_pair(x, at, stats, inv_temperature)
            product = tl.where(p > 0.0, p * t, 0.0)
            term = tl.where(tl.abs(t) < 0.5, product * t * _exp_remainder(t), product + (q - p))
            kl = add(kl, at, tl.where(gap == INFINITY, gap, term))
            off_top = add(off_top, at, tl.where(p > TOP_PROBABILITY, 0.0, product))
    divergence = at_least(flush(kl), 0.0) + propagate_nan(stats.p_inv_sum + stats.q_inv_sum)
    finish_loss(y.loss, rows, call, label_from_mask(x.mask, rows), divergence)

    save(saved, rows, "p_max", stats.p_max)
    save(saved, rows, "p_inv_sum", stats.p_inv_sum)
    save(saved, rows, "q_max", stats.q_max)
    save(saved, rows, "q_inv_sum", stats.q_inv_sum)
    save(saved, rows, "log_sum_ratio", log_sum_ratio)
    save(saved, rows, "kl", divergence)
    # A row's gradient sums to 0, so the top class's t - KL follows from the other classes'.
    save(saved, rows, "top_centered", p_rest * divergence - flush(off_top) * reciprocal(stats.p_inv_sum))


@triton.jit
def kl_divergence_backward(x, dy, dx, saved, call):
    # The gradients with respect to the two sides' logits are p (t - KL) and q - p. No step in the finite
    # logits changes an infinite KL, so its row reads zeros, as an ignored one does.
    rows = own_rows(call)
    label = tl.where(restore(saved, rows, "kl") == INFINITY, IGNORED, label_from_mask(x.mask, rows))
    valid = only_where(rows, label != IGNORED)
    inv_temperature = zero_ignored(label, read_inv_temperature(x.temperature))
    stats = SoftmaxPairStats(
        restore(saved, valid, "p_max"),
        restore(saved, valid, "p_inv_sum"),
        restore(saved, valid, "q_max"),
        restore(saved, valid, "q_inv_sum"),
        restore(saved, valid, "log_sum_ratio"),
    )
    kl, top_centered = restore(saved, valid, "kl"), restore(saved, valid, "top_centered")
    upstream = loss_upstream(dy.loss, saved, valid, call) * inv_temperature + propagate_nan(kl)
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            p, q, _gap, t = _load_pair(x, tile_at(valid, part, step, call), stats, inv_temperature)
            centered = tl.where(p > TOP_PROBABILITY, top_centered, tl.where(p > 0.0, t - kl, 0.0))
            store(dx.p_logits, at, p * centered * upstream)
            # q - p = p (e^-t - 1). Where that would cancel, three terms of its series give five digits.
            series = p * t * ((t * (-1 / 6) + 0.5) * t - 1.0)
            store(dx.q_logits, at, tl.where(tl.abs(t) < 0.0625, series, q - p) * upstream)
