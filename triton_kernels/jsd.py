"""Entropy, the Jensen-Shannon divergence and the decomposition of an ensemble's uncertainty."""

import triton
import triton.language as tl

from .losses import finish_loss, label_from_mask, loss_upstream, or_zero
from .math import TINY, at_least, log, phi
from .rows import (
    add,
    get,
    load_shared,
    member_sums,
    normalised_weights,
    over_members,
    own_rows,
    put,
    restore,
    restore_members,
    save,
    save_members,
    store,
    store_shared,
    tile_at,
)
from .softmax import (
    Distribution,
    by_input,
    inverse_temperature,
    load_members,
    measure_distributions,
    probability_and_surprise,
)


@triton.jit
def entropy_forward(x, y, saved, call):
    rows = own_rows(call)
    distribution, entropy = measure_distributions(x, rows, call, inverse_temperature(x))
    put(y.entropy, rows, entropy)
    save(saved, rows, distribution)


@triton.jit
def entropy_backward(x, dy, dx, saved, call):
    rows, sharpness = own_rows(call), inverse_temperature(x)
    upstream, distribution = get(dy.entropy, rows), Distribution(*restore(saved, rows, 3))
    for step in range(call.steps):
        at = tile_at(rows, step)
        value = load_members(x, at)
        p, surprise = probability_and_surprise(value, distribution, sharpness, call)
        store(dx.logits, at, by_input(value, upstream * p * surprise, sharpness, call))


@triton.jit
def _measure_ensemble(x, probs, saved, rows, call, weight):
    """The members' mean entropy, and their JSD summed from terms none of which is negative."""
    sharpness = inverse_temperature(x)
    distribution, entropy = measure_distributions(x, rows, call, sharpness)
    divergence = member_sums(rows)
    for step in range(call.steps):
        at = tile_at(rows, step)
        p = probability_and_surprise(load_members(x, at), distribution, sharpness, call)[0]
        mean = over_members(rows, weight * p)
        divergence = add(divergence, at, mean * phi(p * (1.0 / at_least(mean, TINY))))
        store_shared(probs, at, mean)
    peak, inverse_sum, mean_exponent = distribution
    save_members(saved, rows, 0, (peak, inverse_sum, mean_exponent, weight, divergence.value))
    return over_members(rows, weight * entropy), at_least(over_members(rows, weight * divergence.value), 0.0)


@triton.jit
def _restore_ensemble(saved, rows):
    """Each member's Distribution, its weight, and its KL to the mean."""
    peak, inverse_sum, mean_exponent, weight, divergence = restore_members(saved, rows, 0, 5)
    return Distribution(peak, inverse_sum, mean_exponent), weight, divergence


@triton.jit
def _divergence_slope(rows, p, weight, divergence):
    """By a member's probability, centred, and without the member's weight."""
    return log(p * (1.0 / at_least(over_members(rows, weight * p), TINY))) - divergence


@triton.jit
def uncertainty_decomposition_forward(x, y, saved, call):
    rows = own_rows(call)
    weight = normalised_weights(x.weights, rows)[0]
    aleatoric, epistemic = _measure_ensemble(x, y.probs, saved, rows, call, weight)
    put(y.total, rows, aleatoric + epistemic)
    put(y.aleatoric, rows, aleatoric)
    put(y.epistemic, rows, epistemic)


@triton.jit
def uncertainty_decomposition_backward(x, dy, dx, saved, call):
    rows, sharpness = own_rows(call), inverse_temperature(x)
    distribution, weight, divergence = _restore_ensemble(saved, rows)
    by_total = get(dy.total, rows)
    by_aleatoric, by_epistemic = by_total + get(dy.aleatoric, rows), by_total + get(dy.epistemic, rows)
    baseline = member_sums(rows)
    if dy.probs is not None:
        for step in range(call.steps):
            at = tile_at(rows, step)
            p = probability_and_surprise(load_members(x, at), distribution, sharpness, call)[0]
            baseline = add(baseline, at, load_shared(dy.probs, at) * p)
    for step in range(call.steps):
        at = tile_at(rows, step)
        value = load_members(x, at)
        p, surprise = probability_and_surprise(value, distribution, sharpness, call)
        slope = by_epistemic * _divergence_slope(rows, p, weight, divergence) + by_aleatoric * surprise
        if dy.probs is not None:
            slope += load_shared(dy.probs, at) - baseline.value
        store(dx.logits, at, by_input(value, weight * p * slope, sharpness, call))


@triton.jit
def js_divergence_forward(x, y, saved, call):
    rows = own_rows(call)
    weight = tl.where(rows.member == 0, call.beta, call.beta_complement)
    divergence = _measure_ensemble(x, None, saved, rows, call, weight)[1]
    finish_loss(y.loss, rows, call, label_from_mask(x.mask, rows), divergence)


@triton.jit
def js_divergence_backward(x, dy, dx, saved, call):
    rows, sharpness = own_rows(call), inverse_temperature(x)
    distribution, weight, divergence = _restore_ensemble(saved, rows)
    label, upstream = label_from_mask(x.mask, rows), loss_upstream(dy.loss, saved, rows, call)
    for step in range(call.steps):
        at = tile_at(rows, step)
        value = load_members(x, at)
        p = probability_and_surprise(value, distribution, sharpness, call)[0]
        pull = (upstream * weight) * p * _divergence_slope(rows, p, weight, divergence)
        both = or_zero(label, by_input(value, pull, sharpness, call))
        store_shared(dx.p_logits, at, over_members(rows, tl.where(rows.member == 0, both, 0.0)))
        store_shared(dx.q_logits, at, over_members(rows, tl.where(rows.member == 1, both, 0.0)))
