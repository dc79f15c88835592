"""The KL divergence between Dirichlets, as building blocks for the ops."""

from typing import NamedTuple

import triton
import triton.language as tl

from .evidence import load_evidence, load_gate
from .math import (
    at_least,
    delta,
    delta_gap,
    exact_fma,
    h,
    h_log_slope,
    log,
    log_near_one,
    phi,
    stirling_gap,
    taint,
    tau,
)
from .rows import add, member_sums, tile_at


class HeadSummary(NamedTuple):
    strength: tl.tensor
    own: tl.tensor  # the gated concentration of the target
    others: tl.tensor  # and of the other classes
    kl: tl.tensor
    kl_pull: tl.tensor


class PairKl(NamedTuple):
    """What the gradients of KL[Dir(α) ‖ Dir(β)] need; S and B are the sums of α and β.

    δ(S) - δ(α) cancels for a class that holds most of S, so that "top" class is handled apart.
    """

    inverse_strength: tl.tensor
    ratio: tl.tensor  # B / S as rounded
    residual: tl.tensor  # Σ (α ratio - β): what that rounding left over
    delta_alpha: tl.tensor  # δ(S)
    delta_beta: tl.tensor  # δ(B)
    pull: tl.tensor  # (S - B) τ(S)
    top_class: tl.tensor
    top_gap: tl.tensor
    top_pull: tl.tensor


@triton.jit
def _finished_kl(call, kl):
    """Never negative, and 0 with one class, where huge terms would leave their rounding errors."""
    return at_least(kl, 0.0) * tl.where(call.class_count == 1.0, 0.0, 1.0)


@triton.jit
def uniform_kl(call, h_sum, strength):
    """KL[Dir(α) ‖ Dir(1)] from Σ h(α) and Σ α, and the part of its slope that all classes share."""
    spread = (log(strength / call.class_count) + delta(strength)) * (call.class_count - 1.0)
    value = _finished_kl(call, (h_sum - h(strength)) + spread + call.uniform_kl_constant)
    return value, (call.class_count - (strength - call.class_count) * tau(strength)) / strength


@triton.jit
def uniform_kl_log_slope(at, alpha, pull):
    """α ∂KL/∂α. With one class the KL is constant, and its two terms would leave their rounding errors."""
    return (h_log_slope(alpha) + alpha * pull) * tl.where(at.rows.classes == 1, 0.0, 1.0)


@triton.jit
def unless_masked(at, call, label, term):
    """A class's term of a loss's KL; the target has none if its concentration is set to 1."""
    if call.kl_mask_target:
        term = tl.where(at.index == label, 0.0, term)
    return term


@triton.jit
def summarise_heads(x, heads, rows, call, label, kl_weight):
    """All that a loss needs from its heads, in one sweep. The target's part is summed apart from the
    others', since a total minus that part would cancel."""
    zero = member_sums(rows)
    own, others, gated_own, gated_others, h_sum = zero, zero, zero, zero, zero
    for step in range(call.steps):
        at = tile_at(rows, step)
        alpha = load_evidence(x, heads, at, call).alpha
        mine, theirs = tl.where(at.index == label, alpha, 0.0), tl.where(at.index == label, 0.0, alpha)
        own, others = add(own, at, mine), add(others, at, theirs)
        if x.gate is not None:
            gate = load_gate(x.gate, at)
            gated_own, gated_others = add(gated_own, at, mine * gate), add(gated_others, at, theirs * gate)
        if kl_weight != 0.0:
            h_sum = add(h_sum, at, unless_masked(at, call, label, h(alpha)))
    if x.gate is None:
        gated_own, gated_others = own, others
    fault = taint(own.value + others.value)
    strength = own.value + others.value + fault
    kl, kl_pull = zero.value, zero.value
    if kl_weight != 0.0:
        kl, kl_pull = uniform_kl(call, h_sum.value, others.value + 1.0 if call.kl_mask_target else strength)
    return HeadSummary(strength, gated_own.value, gated_others.value + fault, kl, kl_pull)


@triton.jit
def measure_pair_kl(load_pair: tl.constexpr, x, context, rows, call):
    """The KL and its PairKl. `load_pair(x, context, at, call)` gives a tile of α and of β."""
    zero = member_sums(rows)
    alphas, betas = zero, zero
    for step in range(call.steps):
        at = tile_at(rows, step)
        alpha, beta = load_pair(x, context, at, call)
        alphas, betas = add(alphas, at, alpha), add(betas, at, beta)
    strength, other = alphas.value, betas.value
    inverse_strength, ratio, delta_alpha = 1.0 / strength, other / strength, delta(strength)

    terms, residual, rest, rest_surplus = zero, zero, zero, zero
    top, top_surplus, top_position = zero, zero, zero
    for step in range(call.steps):
        at = tile_at(rows, step)
        alpha, beta = load_pair(x, context, at, call)
        is_top, matched, surplus = alpha > 0.6 * strength, alpha * ratio, alpha - beta
        cross = tl.where(is_top, 0.0, surplus * (delta(alpha) - delta_alpha))
        terms = add(terms, at, matched * phi(beta / matched) + stirling_gap(beta, alpha) + cross)
        residual = add(residual, at, exact_fma(alpha, ratio, -beta))
        rest = add(rest, at, tl.where(is_top, 0.0, alpha))
        rest_surplus = add(rest_surplus, at, tl.where(is_top, 0.0, surplus))
        top = add(top, at, tl.where(is_top, alpha, 0.0))
        top_surplus = add(top_surplus, at, tl.where(is_top, surplus, 0.0))
        top_position = add(top_position, at, tl.where(is_top, at.index + 1.0, 0.0))

    gap, gap_slope = delta_gap(tl.where(top.value > 0.0, top.value, 1.0), rest.value)
    tau_strength = tau(strength)
    kl = _finished_kl(call, terms.value - top_surplus.value * gap - stirling_gap(other, strength))
    return kl, PairKl(
        inverse_strength,
        ratio,
        residual.value,
        delta_alpha,
        delta(other),
        (rest_surplus.value + top_surplus.value) * tau_strength,
        top_position.value - 1.0,
        gap,
        top_surplus.value * gap_slope - top.value * inverse_strength * rest_surplus.value * tau_strength,
    )


@triton.jit
def _mismatch(kl, alpha, beta):
    """α B / S - β, the small difference of two large numbers when β is nearly a multiple of α."""
    return exact_fma(alpha, kl.ratio, -beta) - alpha * kl.inverse_strength * kl.residual


@triton.jit
def alpha_log_slope(kl, at, alpha, beta):
    usual = (alpha - beta) * tau(alpha) - alpha * kl.inverse_strength * kl.pull
    return _mismatch(kl, alpha, beta) + tl.where(at.index == kl.top_class.to(tl.int32), kl.top_pull, usual)


@triton.jit
def beta_slope(kl, at, alpha, beta):
    inverse = 1.0 / (alpha * kl.ratio)
    excess = -_mismatch(kl, alpha, beta) * inverse
    log_odds = tl.where(tl.abs(excess) < 0.29, log_near_one(excess), log(beta * inverse))
    gap = tl.where(at.index == kl.top_class.to(tl.int32), kl.top_gap, kl.delta_alpha - delta(alpha))
    return log_odds + ((delta(beta) - kl.delta_beta) + gap)
