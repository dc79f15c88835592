"""The KL divergence between Dirichlets, as building blocks for the ops. S is the sum of α."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from .evidence import load_evidence, load_gate, never_below_one
from .labels import load_labels
from .math import (
    at_least,
    delta,
    delta_gap,
    exact_fma,
    h,
    h_grad_log,
    log,
    log_near_one,
    phi,
    propagate_nan,
    reciprocal,
    stirling_gap,
    tau,
)
from .row import add, class_index, flush, is_class, member_sums, one_class, restore, save, steps, tile_at

# How much of its KL penalty a loss has to compute. A sweep is compiled for each case, and a program runs one.
NO_KL, ALPHA_AT_LEAST_ONE, ANY_ALPHA, KL_CASES = (tl.constexpr(case) for case in range(4))


class HeadSummary(NamedTuple):
    strength: tl.tensor
    alpha_target: tl.tensor  # gated
    alpha_rest: tl.tensor  # the same for all other classes together
    kl: tl.tensor
    kl_common_term: tl.tensor


class PairKl(NamedTuple):
    """What the gradients of KL[Dir(α) ‖ Dir(β)] need; B is the sum of β.

    δ(S) - δ(α) cancels for a class that holds most of S, so that "top" class is handled apart.
    """

    inv_strength: tl.tensor
    ratio: tl.tensor  # B / S as rounded
    residual: tl.tensor  # Σ (α ratio - β): what that rounding left over
    delta_alpha: tl.tensor  # δ(S)
    delta_beta: tl.tensor  # δ(B)
    common_term: tl.tensor  # (S - B) τ(S)
    top_class: tl.tensor
    top_gap: tl.tensor
    top_grad_log_alpha: tl.tensor


def uniform_kl_constants(call: Any) -> dict[str, Any]:
    """(C - 1) ln C - ln Γ(C) - C + 1, which needs double precision."""
    return {
        "uniform_kl_constant": (call.classes - 1) * (math.log(call.classes) - 1) - math.lgamma(call.classes)
    }


@triton.jit
def unless_one_class(call, factor):
    """With one class a KL is 0 whatever α is, and its huge terms would leave their rounding errors."""
    return factor * tl.where(call.class_count == 1.0, 0.0, 1.0)


@triton.jit
def uniform_kl(call, h_sum, strength):
    """KL[Dir(α) ‖ Dir(1)] = Σ h(α) - h(S) + (C - 1) [ln(S / C) + δ(S)] + a constant.

    Also returns the common term, ∂KL/∂S = [C - (S - C) τ(S)] / S.
    """
    spread = (log(strength / call.class_count) + delta(strength)) * (call.class_count - 1.0)
    value = unless_one_class(call, at_least((h_sum - h(strength)) + spread + call.uniform_kl_constant, 0.0))
    return value, (call.class_count - (strength - call.class_count) * tau(strength)) / strength


@triton.jit
def uniform_kl_grad_log_alpha(alpha, common_term, at_least_one: tl.constexpr = False):
    """α ∂KL/∂α = α h'(α) + α ∂KL/∂S"""
    return h_grad_log(alpha, at_least_one) + alpha * common_term


@triton.jit
def kl_case(heads, call, kl_weight):
    return tl.where(
        kl_weight == 0.0, NO_KL, tl.where(never_below_one(heads, call), ALPHA_AT_LEAST_ONE, ANY_ALPHA)
    )


@triton.jit
def _penalised(y, alpha, call):
    """The concentration that the KL sees under soft labels. It is at least 1 if α is."""
    return y.value + y.complement * alpha if call.kl_mask_target else alpha


@triton.jit
def penalty_grad_log_alpha(at, call, labels, y, alpha, common_term, at_least_one: tl.constexpr):
    if not call.kl_mask_target:
        return uniform_kl_grad_log_alpha(alpha, common_term, at_least_one)
    elif call.soft_labels:
        # The KL sees a = y + (1 - y) α, and ∂ ln a / ∂ ln α = (1 - y) α / a.
        seen = _penalised(y, alpha, call)
        return uniform_kl_grad_log_alpha(seen, common_term, at_least_one) * (
            y.complement * alpha * reciprocal(seen)
        )
    else:
        return tl.where(
            is_class(at, labels.target), 0.0, uniform_kl_grad_log_alpha(alpha, common_term, at_least_one)
        )


@triton.jit
def _sum_heads(x, heads, labels, rows, call, case: tl.constexpr):
    zero = member_sums(rows)
    rest, gated_rest, seen_sum, h_sum = zero, zero, zero, zero
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            alpha = load_evidence(x, heads, at, call, case == ALPHA_AT_LEAST_ONE).alpha
            is_target = is_class(at, labels.target)
            off_target = tl.where(is_target, 0.0, alpha)
            rest = add(rest, at, off_target)
            if x.gate is not None:
                gated_rest = add(gated_rest, at, off_target * load_gate(x.gate, at))
            if case != NO_KL:
                if call.soft_labels:
                    seen = _penalised(load_labels(x, labels, at, call), alpha, call)
                    seen_sum = add(seen_sum, at, seen)
                else:
                    seen = tl.where(is_target, 1.0, alpha) if call.kl_mask_target else alpha
                h_sum = add(h_sum, at, h(seen, case == ALPHA_AT_LEAST_ONE))
    return rest, gated_rest, seen_sum, h_sum


@triton.jit
def summarise_heads(x, heads, labels, rows, call, kl_weight):
    """All that a loss needs from its heads, in one sweep. The target's part is kept apart from the
    others', since a total minus that part would cancel."""
    at_target, case = one_class(rows, labels.target), kl_case(heads, call, kl_weight)
    alpha_target, target_gate = load_evidence(x, heads, at_target, call).alpha, load_gate(x.gate, at_target)
    if case == NO_KL:
        sums = _sum_heads(x, heads, labels, rows, call, NO_KL)
    elif case == ALPHA_AT_LEAST_ONE:
        sums = _sum_heads(x, heads, labels, rows, call, ALPHA_AT_LEAST_ONE)
    else:
        sums = _sum_heads(x, heads, labels, rows, call, ANY_ALPHA)
    rest, gated_rest, seen_sum, h_sum = sums
    alpha_rest = flush(rest)
    nan_or_zero = propagate_nan(alpha_target + alpha_rest)
    strength = alpha_target + alpha_rest + nan_or_zero
    if call.soft_labels:
        seen_strength = flush(seen_sum)
    else:
        seen_strength = alpha_rest + 1.0 if call.kl_mask_target else strength
    kl, common_term = uniform_kl(call, flush(h_sum), seen_strength)
    kl, common_term = tl.where(case == NO_KL, 0.0, kl), tl.where(case == NO_KL, 0.0, common_term)
    if x.gate is not None:
        alpha_target, alpha_rest = alpha_target * target_gate, flush(gated_rest)
    return HeadSummary(strength, alpha_target, alpha_rest + nan_or_zero, kl, common_term)


@triton.jit
def measure_pair_kl(load_pair: tl.constexpr, x, context, rows, call):
    """The KL and its PairKl. `load_pair(x, context, at, call)` gives a tile of α and of β."""
    zero = member_sums(rows)
    alphas, betas = zero, zero
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            alpha, beta = load_pair(x, context, at, call)
            alphas, betas = add(alphas, at, alpha), add(betas, at, beta)
    strength, other = flush(alphas), flush(betas)
    inv_strength, ratio, delta_alpha = 1.0 / strength, other / strength, delta(strength)

    terms, residual, rests, rest_surpluses = zero, zero, zero, zero
    tops, top_surpluses, top_positions = zero, zero, zero
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            alpha, beta = load_pair(x, context, at, call)
            is_top, matched, surplus = alpha > 0.6 * strength, alpha * ratio, alpha - beta
            cross = tl.where(is_top, 0.0, surplus * (delta(alpha) - delta_alpha))
            terms = add(terms, at, matched * phi(beta / matched) + stirling_gap(beta, alpha) + cross)
            residual = add(residual, at, exact_fma(alpha, ratio, -beta))
            rests = add(rests, at, tl.where(is_top, 0.0, alpha))
            rest_surpluses = add(rest_surpluses, at, tl.where(is_top, 0.0, surplus))
            tops = add(tops, at, tl.where(is_top, alpha, 0.0))
            top_surpluses = add(top_surpluses, at, tl.where(is_top, surplus, 0.0))
            top_positions = add(top_positions, at, tl.where(is_top, class_index(at) + 1.0, 0.0))
    top, top_surplus, rest_surplus = flush(tops), flush(top_surpluses), flush(rest_surpluses)

    gap, gap_grad_log = delta_gap(tl.where(top > 0.0, top, 1.0), flush(rests))
    tau_strength = tau(strength)
    kl = at_least(flush(terms) - top_surplus * gap - stirling_gap(other, strength), 0.0)
    return unless_one_class(call, kl), PairKl(
        inv_strength,
        ratio,
        flush(residual),
        delta_alpha,
        delta(other),
        (rest_surplus + top_surplus) * tau_strength,
        flush(top_positions) - 1.0,
        gap,
        top_surplus * gap_grad_log - top * inv_strength * rest_surplus * tau_strength,
    )


@triton.jit
def save_pair_kl(saved, rows, kl):
    save(saved, rows, "inv_strength", kl.inv_strength)
    save(saved, rows, "ratio", kl.ratio)
    save(saved, rows, "residual", kl.residual)
    save(saved, rows, "delta_alpha", kl.delta_alpha)
    save(saved, rows, "delta_beta", kl.delta_beta)
    save(saved, rows, "common_term", kl.common_term)
    save(saved, rows, "top_class", kl.top_class)
    save(saved, rows, "top_gap", kl.top_gap)
    save(saved, rows, "top_grad_log_alpha", kl.top_grad_log_alpha)


@triton.jit
def restore_pair_kl(saved, rows):
    return PairKl(
        restore(saved, rows, "inv_strength"),
        restore(saved, rows, "ratio"),
        restore(saved, rows, "residual"),
        restore(saved, rows, "delta_alpha"),
        restore(saved, rows, "delta_beta"),
        restore(saved, rows, "common_term"),
        restore(saved, rows, "top_class").to(tl.int32),
        restore(saved, rows, "top_gap"),
        restore(saved, rows, "top_grad_log_alpha"),
    )


@triton.jit
def _mismatch(kl, alpha, beta):
    """α B / S - β, the small difference of two large numbers when β is nearly a multiple of α."""
    return exact_fma(alpha, kl.ratio, -beta) - alpha * kl.inv_strength * kl.residual


@triton.jit
def pair_kl_grad_log_alpha(kl, at, alpha, beta):
    # ∂KL/∂α = (α - β) ψ'(α) - (S - B) ψ'(S). With x ψ'(x) = 1 + τ(x), the two ones leave the mismatch.
    usual = (alpha - beta) * tau(alpha) - alpha * kl.inv_strength * kl.common_term
    return _mismatch(kl, alpha, beta) + tl.where(is_class(at, kl.top_class), kl.top_grad_log_alpha, usual)


@triton.jit
def pair_kl_grad_beta(kl, at, alpha, beta):
    # ∂KL/∂β = ψ(β) - ψ(B) - ψ(α) + ψ(S). With ψ = ln + δ, the four logarithms are that of β / (α B / S).
    inv_matched = 1.0 / (alpha * kl.ratio)
    excess = -_mismatch(kl, alpha, beta) * inv_matched
    log_odds = tl.where(tl.abs(excess) < 0.29, log_near_one(excess), log(beta * inv_matched))
    gap = tl.where(is_class(at, kl.top_class), kl.top_gap, kl.delta_alpha - delta(alpha))
    return log_odds + ((delta(beta) - kl.delta_beta) + gap)
