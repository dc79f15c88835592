"""The scores of a mixture of Dirichlet heads, or of one head.

The aleatoric and the epistemic part are each summed from terms that do not cancel; total is their sum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .evidence import (
    add_head_gradients,
    head_gradients,
    load_evidence,
    load_gate,
    put_head_gradients,
    read_heads,
    restore_heads,
    start_sweep,
)
from .jsd import mean_probability
from .math import (
    INFINITY,
    TINY,
    UNDERFLOW,
    at_least,
    at_most,
    clamp,
    delta_gap,
    digamma_excess,
    digamma_excess_grad_log,
    exp,
    log,
    log1p,
    phi,
    propagate_nan,
    reciprocal,
)
from .polynomials import digamma_above_one
from .row import (
    LANES,
    MEMBERS,
    add,
    argmax_flush,
    argmax_init,
    argmax_update,
    class_index,
    flush,
    get,
    lane_max,
    load_shared,
    max_along,
    member_sums,
    normalised_weights,
    over_members,
    own_rows,
    put,
    put_members,
    restore,
    row_sum,
    save,
    steps,
    store_shared,
    tile_at,
)
from .softmax import TOP_PROBABILITY

# Probabilities this close to the largest may owe their order to the clip or to rounding.
_TIED = tl.constexpr(1 - 5e-7)
_FAR = tl.constexpr(1e30)


class GatedGradient(NamedTuple):
    grad_entropy: tl.tensor
    inv_gated: tl.tensor
    baseline: tl.tensor


@triton.jit
def _split_neg_log_p(alpha, inv_strength, excess):
    """Splits a class's -ln p into ψ(S + 1) - ψ(α + 1) and the rest. Their means under p are a head's parts.

    Below a strength of 1, `excess` holds ψ(S + 1): its -ln S would cancel against each class's -ln α.
    """
    neg_log_p, weak = -log(alpha * inv_strength), inv_strength > 1.0
    aleatoric, epistemic = excess - digamma_above_one(alpha), digamma_excess(alpha) - excess
    return tl.where(weak, aleatoric, neg_log_p - epistemic), tl.where(weak, neg_log_p - aleatoric, epistemic)


@triton.jit
def _confident_parts(alpha, rest):
    """The same for a top class, from the sum of the other classes' α."""
    gap = delta_gap(alpha + 1.0, rest)[0]
    return log1p(rest / (alpha + 1.0)) + gap, log1p(rest / alpha / (alpha + rest + 1.0)) - gap


@triton.jit
def _measure_heads(x, heads, rows, call, weight):
    """Each head's strength; the inverse of the sum of the mixture's gated probabilities, and its strength."""
    strengths, gated = member_sums(rows), member_sums(rows)
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            alpha = load_evidence(x, heads, at, call).alpha
            strengths = add(strengths, at, alpha)
            if x.gate is not None:
                gated = add(gated, at, alpha * load_gate(x.gate, at))
    strength = flush(strengths)
    strength += propagate_nan(strength)
    mean_strength, inv_gated = over_members(rows, weight * strength), 1.0
    if x.gate is not None:
        mean_gated = over_members(rows, weight * (flush(gated) / strength))
        inv_gated = 1.0 / mean_gated + propagate_nan(mean_gated)
    nan_or_zero = propagate_nan(inv_gated) + propagate_nan(mean_strength)
    return strength, inv_gated + nan_or_zero, mean_strength + nan_or_zero


@triton.jit
def _update_leaders(best, runner_up, at, q):
    """Each lane's Argmax, and its largest value among the other classes."""
    new = argmax_update(best, at, q)
    others = lane_max(at, tl.where(class_index(at) == new.index, -INFINITY, q))
    return new, tl.maximum(tl.where(new.index == best.index, runner_up, best.value), others)


@triton.jit
def _break_tie(x, heads, rows, call, weight, inv_strength, inv_gated, least_tied):
    """Among the tied classes, the first with the largest Σ w e^u / S: the evidence, unclipped and without the
    prior. It is kept as a logarithm, which for one head is the logit."""
    best = argmax_init(rows)
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            evidence = load_evidence(x, heads, at, call)
            term = clamp(evidence.logit * heads.member_scale, -_FAR, _FAR)
            term = tl.where(evidence.logit == -INFINITY, -_FAR, term)
            if call.tile_members > 1:
                term = tl.where(rows.is_member & (weight > 0.0), term + log(weight * inv_strength), -_FAR)
                largest = max_along(term, MEMBERS)
                term = largest + log(over_members(rows, exp(at_least(term - largest, UNDERFLOW))))
            mean = mean_probability(rows, weight, evidence.alpha * inv_strength)
            is_tied = mean * load_gate(x.gate, at) * inv_gated >= least_tied
            best = argmax_update(best, at, tl.where(is_tied, term, -INFINITY))
    return argmax_flush(best).index


@triton.jit
def mixture_uncertainty_forward(x, y, saved, call):
    rows = own_rows(call)
    heads, weight = read_heads(x, saved, rows, call), normalised_weights(x.weights, rows)[0]
    strength, inv_gated, mean_strength = _measure_heads(x, heads, rows, call, weight)
    put(y.strength, rows, mean_strength)  # stored any later, it breaks Triton 3.6's layout pass
    inv_strength = 1.0 / strength
    excess = tl.where(inv_strength > 1.0, digamma_above_one(strength), digamma_excess(strength))

    # A top class is left out of the sums, and added from the sum of the rest.
    zero = member_sums(rows)
    aleatorics, epistemics, alpha_tops, alpha_rests = zero, zero, zero, zero
    gated_terms, q_rests, best = row_sum(rows), row_sum(rows), argmax_init(rows)
    runner_up = best.value
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            alpha = load_evidence(x, heads, at, call).alpha
            p = tl.where(alpha == strength, 1.0, alpha * inv_strength)
            is_top, mean = p > TOP_PROBABILITY, mean_probability(rows, weight, p)
            expected, unexpected = _split_neg_log_p(alpha, inv_strength, excess)
            information = tl.where(is_top, 0.0, p * unexpected)
            if call.tile_members > 1:
                information += mean * phi(p * reciprocal(at_least(mean, TINY)))
            aleatorics = add(aleatorics, at, tl.where(is_top, 0.0, p * expected))
            epistemics = add(epistemics, at, information)
            alpha_tops = add(alpha_tops, at, tl.where(is_top, alpha, 0.0))
            alpha_rests = add(alpha_rests, at, tl.where(is_top, 0.0, alpha))
            q = mean * load_gate(x.gate, at) * inv_gated
            best, runner_up = _update_leaders(best, runner_up, at, q)
            if x.gate is not None:
                q_rest = tl.where(q > TOP_PROBABILITY, 0.0, q)
                gated_terms, q_rests = add(gated_terms, at, -q_rest * log(q)), add(q_rests, at, q_rest)
            store_shared(y.probs, at, at_most(q, 1.0))

    alpha_top = flush(alpha_tops)
    top_aleatoric, top_epistemic = _confident_parts(alpha_top, flush(alpha_rests))
    head_aleatoric = flush(aleatorics) + tl.where(
        alpha_top > 0.0, alpha_top * inv_strength * top_aleatoric, 0.0
    )
    head_epistemic = flush(epistemics) + tl.where(
        alpha_top > 0.0, alpha_top * inv_strength * top_epistemic, 0.0
    )
    nan_or_zero = propagate_nan(mean_strength)
    aleatoric = clamp(over_members(rows, weight * head_aleatoric) + nan_or_zero, 0.0, call.log_classes)
    epistemic = clamp(over_members(rows, weight * head_epistemic) + nan_or_zero, 0.0, call.log_classes)
    total = at_most(aleatoric + epistemic, call.log_classes)
    confidence, prediction = argmax_flush(best)
    entropy = total
    if x.gate is not None:
        rest = flush(q_rests)
        top_term = tl.where(confidence > TOP_PROBABILITY, -confidence * log1p(-rest), 0.0)
        entropy = clamp(flush(gated_terms) + top_term, 0.0, call.log_classes)
    save(saved, rows, "inv_gated", inv_gated)
    save(saved, rows, "entropy", entropy)
    save(saved, rows, "strength", mean_strength)
    save(saved, rows, "weight", weight)
    save(saved, rows, "inv_strength", inv_strength)
    save(saved, rows, "excess", excess)
    save(saved, rows, "excess_grad_log", digamma_excess_grad_log(strength))
    save(saved, rows, "aleatoric", head_aleatoric)
    save(saved, rows, "epistemic", head_epistemic)
    put(y.confidence, rows, at_most(confidence + nan_or_zero, 1.0))
    put(y.entropy, rows, entropy)
    put(y.total, rows, total)
    put(y.aleatoric, rows, aleatoric)
    put(y.epistemic, rows, epistemic)
    # Only negative evidence makes it more than 1.
    vacuity = heads.prior * call.class_count / mean_strength
    put(y.vacuity, rows, vacuity if call.activation == "identity" else at_most(vacuity, 1.0))

    least_tied = _TIED * confidence
    runner_up = max_along(tl.where(best.index == prediction, runner_up, best.value), LANES)
    if tl.max((rows.live & (runner_up >= least_tied)).to(tl.int32)) > 0:
        prediction = _break_tie(x, heads, rows, call, weight, inv_strength, inv_gated, least_tied)
    put(y.prediction, rows, prediction)


@triton.jit
def _grad_gated_mean(gated, x, dy, at, gated_mean):
    """The gradient of `entropy` and `probs` with respect to a class's mean times its gate."""
    # That with respect to q is grad_probs - grad_entropy (ln q + 1). Normalising takes off its mean under q.
    grad_q = -gated.baseline
    if dy.probs is not None:
        grad_q += load_shared(dy.probs, at)
    if x.gate is not None and dy.entropy is not None:
        grad_q -= tl.where(gated_mean == 0.0, 0.0, gated.grad_entropy * log(gated_mean * gated.inv_gated))
    return grad_q * gated.inv_gated


@triton.jit
def _measure_gated_gradient(x, dy, saved, heads, rows, call, weight, inv_strength):
    """The GatedGradient, and its mean under each head."""
    grad_entropy = get(None if x.gate is None else dy.entropy, rows)
    inv_gated = restore(saved, rows, "inv_gated")
    mean_grad_probs, means = row_sum(rows), member_sums(rows)
    if dy.probs is not None:
        for part in tl.static_range(call.parts):
            for step in range(steps(call, part)):
                at = tile_at(rows, part, step, call)
                mean = over_members(rows, load_evidence(x, heads, at, call).alpha * inv_strength * weight)
                q = mean * load_gate(x.gate, at) * inv_gated
                mean_grad_probs = add(mean_grad_probs, at, q * load_shared(dy.probs, at))
    baseline = grad_entropy * restore(saved, rows, "entropy") + flush(mean_grad_probs)
    gated = GatedGradient(grad_entropy, inv_gated, baseline)
    if dy.probs is not None or (x.gate is not None and dy.entropy is not None):
        for part in tl.static_range(call.parts):
            for step in range(steps(call, part)):
                at = tile_at(rows, part, step, call)
                p, gate = load_evidence(x, heads, at, call).alpha * inv_strength, load_gate(x.gate, at)
                grad_gated = _grad_gated_mean(gated, x, dy, at, over_members(rows, p * weight) * gate)
                means = add(means, at, p * (gate * grad_gated))
    return gated, flush(means)


@triton.jit
def mixture_uncertainty_backward(x, dy, dx, saved, call):
    rows = own_rows(call)
    heads, mean_strength = restore_heads(x, saved, rows, call), restore(saved, rows, "strength")
    weight, inv_strength = restore(saved, rows, "weight"), restore(saved, rows, "inv_strength")
    excess, excess_grad_log = restore(saved, rows, "excess"), restore(saved, rows, "excess_grad_log")
    grad_total = get(dy.total, rows) + get(dy.entropy if x.gate is None else None, rows)
    grad_aleatoric = grad_total + get(dy.aleatoric, rows)
    grad_epistemic = grad_total + get(dy.epistemic, rows)
    # vacuity = C prior / strength
    grad_prior = get(dy.vacuity, rows) * call.class_count / mean_strength
    grad_strength = get(dy.strength, rows) - grad_prior * (heads.prior / mean_strength)
    gated, baseline = _measure_gated_gradient(x, dy, saved, heads, rows, call, weight, inv_strength)
    # Normalising p takes each head's mean gradient off its classes. That is also the gradient of its weight.
    baseline += grad_aleatoric * restore(saved, rows, "aleatoric")
    baseline += grad_epistemic * restore(saved, rows, "epistemic")
    if dx.weights is not None:
        grad_weight = baseline - over_members(rows, weight * baseline)
        grad_weight += grad_strength * (1.0 / inv_strength - mean_strength)
        put_members(dx.weights, rows, grad_weight * normalised_weights(x.weights, rows)[1])

    sums, valid = head_gradients(rows), tl.full(rows.live.shape, 0, tl.int32)
    for sweep in tl.static_range(1 + call.center):
        sums = start_sweep(sums, heads, rows, sweep)
        for part in tl.static_range(call.parts):
            for step in range(steps(call, part)):
                at = tile_at(rows, part, step, call)
                evidence, gate = load_evidence(x, heads, at, call), load_gate(x.gate, at)
                p = evidence.alpha * inv_strength
                mean = over_members(rows, p * weight)
                grad_gated = _grad_gated_mean(gated, x, dy, at, mean * gate)
                store_shared(dx.gate, at, grad_gated * mean + propagate_nan(grad_prior))
                # A head's part is Σ p term. Through p, its gradient with respect to ln α is p (term - part).
                # The terms themselves add ∓p bend, which cancels in their sum, the entropy.
                expected, unexpected = _split_neg_log_p(evidence.alpha, inv_strength, excess)
                if call.tile_members > 1:
                    unexpected += log(p * reciprocal(at_least(mean, TINY)))
                bend = digamma_excess_grad_log(evidence.alpha) - excess_grad_log
                grad_p = grad_aleatoric * (expected - bend) + grad_epistemic * (unexpected + bend)
                grad_log_alpha = p * (grad_p + grad_gated * gate - baseline) + grad_strength * evidence.alpha
                sums = add_head_gradients(
                    sums, dx, heads, at, call, sweep, valid, evidence, weight * grad_log_alpha
                )
    put_head_gradients(sums, dx, rows, call, valid, grad_prior)
