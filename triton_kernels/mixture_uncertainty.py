"""The scores of a mixture of Dirichlet heads, or of one head.

The aleatoric and the epistemic part are each summed from terms that do not cancel; total is their sum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .evidence import head_gradients, load_evidence, load_gate, pull_back, put_head_gradients, read_heads
from .math import TINY, at_least, at_most, digamma_excess, digamma_excess_slope, log, phi, taint
from .polynomials import digamma_above_one
from .rows import (
    add,
    challenge,
    get,
    load_shared,
    member_sums,
    no_leader,
    normalised_weights,
    over_members,
    own_rows,
    put,
    put_members,
    restore,
    restore_members,
    row_sum,
    save,
    save_members,
    store_shared,
    tile_at,
)


class GatedSlope(NamedTuple):
    by_entropy: tl.tensor
    inverse_gated: tl.tensor
    baseline: tl.tensor


@triton.jit
def _split_surprise(alpha, inverse_strength, excess):
    """Splits a class's -ln p into ψ(S + 1) - ψ(α + 1) and the rest. Their means under p are a head's parts.

    Below a strength of 1, `excess` holds ψ(S + 1): its -ln S would cancel against each class's -ln α.
    """
    surprise, weak = -log(alpha * inverse_strength), inverse_strength > 1.0
    aleatoric, epistemic = excess - digamma_above_one(alpha), digamma_excess(alpha) - excess
    return tl.where(weak, aleatoric, surprise - epistemic), tl.where(weak, surprise - aleatoric, epistemic)


@triton.jit
def _measure_heads(x, heads, rows, call, weight):
    """Each head's strength; the inverse of the mixture's gated mass, and its strength."""
    strengths, gated = member_sums(rows), member_sums(rows)
    for step in range(call.steps):
        at = tile_at(rows, step)
        alpha = load_evidence(x, heads, at, call).alpha
        strengths = add(strengths, at, alpha)
        if x.gate is not None:
            gated = add(gated, at, alpha * load_gate(x.gate, at))
    strength = strengths.value + taint(strengths.value)
    mean_strength, inverse_gated = over_members(rows, weight * strength), 1.0
    if x.gate is not None:
        mean_gated = over_members(rows, weight * (gated.value / strength))
        inverse_gated = 1.0 / mean_gated + taint(mean_gated)
    fault = taint(inverse_gated) + taint(mean_strength)
    return strength, inverse_gated + fault, mean_strength + fault


@triton.jit
def mixture_uncertainty_forward(x, y, saved, call):
    rows = own_rows(call)
    heads, weight = read_heads(x, rows), normalised_weights(x.weights, rows)[0]
    strength, inverse_gated, mean_strength = _measure_heads(x, heads, rows, call, weight)
    put(y.strength, rows, mean_strength)  # stored any later, it breaks Triton 3.6's layout pass
    inverse_strength = 1.0 / strength
    excess = tl.where(inverse_strength > 1.0, digamma_above_one(strength), digamma_excess(strength))

    aleatorics, epistemics, gated_entropy = member_sums(rows), member_sums(rows), row_sum(rows)
    leader = no_leader(rows)
    for step in range(call.steps):
        at = tile_at(rows, step)
        alpha = load_evidence(x, heads, at, call).alpha
        p = alpha * inverse_strength
        mean = over_members(rows, p * weight)
        expected, unexpected = _split_surprise(alpha, inverse_strength, excess)
        information = p * unexpected
        if call.tile_members > 1:
            information += mean * phi(p * (1.0 / at_least(mean, TINY)))
        aleatorics, epistemics = add(aleatorics, at, p * expected), add(epistemics, at, information)
        q = mean * load_gate(x.gate, at) * inverse_gated
        leader = challenge(leader, step, at, q)
        if x.gate is not None:
            gated_entropy = add(gated_entropy, at, -q * log(q))
        store_shared(y.probs, at, q)

    fault = taint(mean_strength)
    aleatoric = at_least(over_members(rows, weight * aleatorics.value) + fault, 0.0)
    epistemic = at_least(over_members(rows, weight * epistemics.value) + fault, 0.0)
    total = aleatoric + epistemic
    entropy = total if x.gate is None else at_least(gated_entropy.value, 0.0)
    excess_slope = digamma_excess_slope(strength)
    save(saved, rows, (inverse_gated, entropy, mean_strength))
    of_heads = (weight, inverse_strength, excess, excess_slope, aleatorics.value, epistemics.value)
    save_members(saved, rows, 3, of_heads)
    put(y.prediction, rows, leader[1])
    put(y.confidence, rows, at_most(leader[0] + fault, 1.0))
    put(y.entropy, rows, entropy)
    put(y.total, rows, total)
    put(y.aleatoric, rows, aleatoric)
    put(y.epistemic, rows, epistemic)
    put(y.vacuity, rows, heads.prior * call.class_count / mean_strength)


@triton.jit
def _by_gated_mass(gated, x, dy, at, mass):
    """The slope of `entropy` and `probs` by a class's gated mass, before that is normalised."""
    by_q = -gated.baseline
    if dy.probs is not None:
        by_q += load_shared(dy.probs, at)
    if x.gate is not None and dy.entropy is not None:
        by_q -= tl.where(mass == 0.0, 0.0, gated.by_entropy * log(mass * gated.inverse_gated))
    return by_q * gated.inverse_gated


@triton.jit
def _measure_gated_slope(x, dy, heads, rows, call, weight, inverse_strength, inverse_gated, entropy):
    """The GatedSlope, and its mean under each head."""
    by_entropy = get(None if x.gate is None else dy.entropy, rows)
    by_probs, means = row_sum(rows), member_sums(rows)
    if dy.probs is not None:
        for step in range(call.steps):
            at = tile_at(rows, step)
            mean = over_members(rows, load_evidence(x, heads, at, call).alpha * inverse_strength * weight)
            q = mean * load_gate(x.gate, at) * inverse_gated
            by_probs = add(by_probs, at, q * load_shared(dy.probs, at))
    gated = GatedSlope(by_entropy, inverse_gated, by_entropy * entropy + by_probs.value)
    if dy.probs is not None or (x.gate is not None and dy.entropy is not None):
        for step in range(call.steps):
            at = tile_at(rows, step)
            p, gate = load_evidence(x, heads, at, call).alpha * inverse_strength, load_gate(x.gate, at)
            by_mass = _by_gated_mass(gated, x, dy, at, over_members(rows, p * weight) * gate)
            means = add(means, at, p * (gate * by_mass))
    return gated, means.value


@triton.jit
def mixture_uncertainty_backward(x, dy, dx, saved, call):
    rows = own_rows(call)
    heads = read_heads(x, rows)
    inverse_gated, entropy, mean_strength = restore(saved, rows, 3)
    weight, inverse_strength, excess, excess_slope, aleatoric, epistemic = restore_members(saved, rows, 3, 6)
    by_total = get(dy.total, rows) + get(dy.entropy if x.gate is None else None, rows)
    by_aleatoric, by_epistemic = by_total + get(dy.aleatoric, rows), by_total + get(dy.epistemic, rows)
    by_prior = get(dy.vacuity, rows) * call.class_count / mean_strength
    by_strength = get(dy.strength, rows) - by_prior * (heads.prior / mean_strength)
    gated, baseline = _measure_gated_slope(
        x, dy, heads, rows, call, weight, inverse_strength, inverse_gated, entropy
    )
    # Normalising p takes each head's mean slope off its classes; it is also the slope by the head's weight.
    baseline += by_aleatoric * aleatoric + by_epistemic * epistemic
    if dx.weights is not None:
        by_weight = baseline - over_members(rows, weight * baseline)
        by_weight += by_strength * (1.0 / inverse_strength - mean_strength)
        put_members(dx.weights, rows, by_weight * normalised_weights(x.weights, rows)[1])

    sums, counted = head_gradients(rows), tl.full(rows.live.shape, 0, tl.int32)
    for step in range(call.steps):
        at = tile_at(rows, step)
        evidence, gate = load_evidence(x, heads, at, call), load_gate(x.gate, at)
        p = evidence.alpha * inverse_strength
        mean = over_members(rows, p * weight)
        by_mass = _by_gated_mass(gated, x, dy, at, mean * gate)
        store_shared(dx.gate, at, by_mass * mean + taint(by_prior))
        expected, unexpected = _split_surprise(evidence.alpha, inverse_strength, excess)
        if call.tile_members > 1:
            unexpected += log(p * (1.0 / at_least(mean, TINY)))
        bend = digamma_excess_slope(evidence.alpha) - excess_slope
        slope = by_aleatoric * (expected - bend) + by_epistemic * (unexpected + bend)
        pull = p * (slope + by_mass * gate - baseline) + by_strength * evidence.alpha
        sums = pull_back(sums, dx, x, heads, at, counted, evidence, weight * pull)
    put_head_gradients(sums, dx, rows, counted, by_prior)
