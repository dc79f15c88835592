"""The KL divergences of a Dirichlet, and the evidential loss."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import Setup
from .evidence import (
    add_head_gradients,
    checked_concentration,
    head_gradients,
    load_evidence,
    load_gate,
    put_head_gradients,
    read_heads,
    restore_heads,
    start_sweep,
)
from .kl import (
    ALPHA_AT_LEAST_ONE,
    ANY_ALPHA,
    KL_CASES,
    NO_KL,
    kl_case,
    measure_pair_kl,
    pair_kl_grad_beta,
    pair_kl_grad_log_alpha,
    penalty_grad_log_alpha,
    restore_pair_kl,
    save_pair_kl,
    summarise_heads,
    uniform_kl,
    uniform_kl_constants,
    uniform_kl_grad_log_alpha,
    unless_one_class,
)
from .labels import (
    hard_row_weight,
    label_constants,
    load_labels,
    neg_log_p,
    read_labels,
    residual,
    restore_labels,
    soft_row_weight,
    weighted_by_label,
    with_complement,
)
from .losses import finish_loss, loss_upstream, nan_if_out_of_range, zero_ignored
from .math import TINY, at_least, delta, delta_gap, h, log1p_ratio, nan_if_negative, reciprocal, tau
from .row import (
    add,
    flush,
    get,
    is_class,
    load,
    own_rows,
    put,
    restore,
    row_sum,
    save,
    scalar,
    steps,
    store,
    tile_at,
)


def dirichlet_kl_setup(call: Any) -> Setup:
    return Setup(uniform_kl_constants(call))


@triton.jit
def dirichlet_kl_forward(x, y, saved, call):
    rows = own_rows(call)
    strength, h_sum = row_sum(rows), row_sum(rows)
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            alpha = checked_concentration(load(x.alpha, at))
            strength, h_sum = add(strength, at, alpha), add(h_sum, at, h(alpha))
    kl, common_term = uniform_kl(call, flush(h_sum), flush(strength))
    put(y.kl, rows, kl)
    save(saved, rows, "common_term", common_term)


@triton.jit
def dirichlet_kl_backward(x, dy, dx, saved, call):
    rows = own_rows(call)
    upstream, common_term = unless_one_class(call, get(dy.kl, rows)), restore(saved, rows, "common_term")
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            alpha = load(x.alpha, at)
            store(dx.alpha, at, upstream * uniform_kl_grad_log_alpha(alpha, common_term) * reciprocal(alpha))


@triton.jit
def _given_pair(x, context, at, call):
    return checked_concentration(load(x.alpha, at)), checked_concentration(load(x.other, at))


@triton.jit
def dirichlet_pair_kl_forward(x, y, saved, call):
    rows = own_rows(call)
    kl, stats = measure_pair_kl(_given_pair, x, None, rows, call)
    put(y.kl, rows, kl)
    save_pair_kl(saved, rows, stats)


@triton.jit
def dirichlet_pair_kl_backward(x, dy, dx, saved, call):
    rows = own_rows(call)
    upstream, kl = get(dy.kl, rows), restore_pair_kl(saved, rows)
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            alpha, beta = _given_pair(x, None, at, call)
            store(dx.alpha, at, upstream * pair_kl_grad_log_alpha(kl, at, alpha, beta) * reciprocal(alpha))
            store(dx.other, at, upstream * pair_kl_grad_beta(kl, at, alpha, beta))


# The data terms. q is the gated probability, so ∂q_c/∂ln α_j = q_c ([c = j] - q_j). "digamma" and "mse" take
# no gate. A gate's gradient is the data term's grad_log_alpha over the gate.


class HardDataTerm(NamedTuple):
    """Its grad_log_alpha is q (linear + quadratic q), except at the target."""

    linear: tl.tensor
    quadratic: tl.tensor
    target_grad_log_alpha: tl.tensor


class SoftDataTerm(NamedTuple):
    p_rest: tl.tensor
    linear: tl.tensor
    damping: tl.tensor
    gap_grad_log: tl.tensor


@triton.jit
def _hard_data_term(x, saved, heads, labels, rows, call, head, inv_total):
    p_target, p_rest = head.alpha_target * inv_total, head.alpha_rest * inv_total
    if call.data_term == "log":
        # -ln q_y has the gradient q - y.
        loss, term = log1p_ratio(head.alpha_rest, head.alpha_target), HardDataTerm(1.0, 0.0, -p_rest)
    elif call.data_term == "digamma":
        # ψ(S) - ψ(α_y) adds δ(S) - δ(α_y) to that, with the gradient q τ(S) - y τ(α).
        gap, gap_grad_log = delta_gap(head.alpha_target, head.alpha_rest)
        loss = log1p_ratio(head.alpha_rest, head.alpha_target) + gap
        term = HardDataTerm(1.0 + tau(head.strength), 0.0, -p_rest - gap_grad_log)
    else:
        tl.static_assert(call.data_term == "brier" or call.data_term == "mse", "unknown data_term")
        # A second sweep, because squares of concentrations overflow before they are normalised.
        sums = row_sum(rows)
        for part in tl.static_range(call.parts):
            for step in range(steps(call, part)):
                at = tile_at(rows, part, step, call)
                q = load_evidence(x, heads, at, call).alpha * load_gate(x.gate, at) * inv_total
                sums = add(sums, at, tl.where(is_class(at, labels.target), 0.0, q * q))
        # Σ (q - y)² has the gradient 2 q (q - y - centre), where centre = Σ q (q - y). "mse" adds V / (S + 1)
        # for V = 1 - Σ q², with the gradient q [2 (1 - V - q) - V S / (S + 1)] / (S + 1).
        squares = flush(sums)
        brier, centre = p_rest * p_rest + squares, squares - p_target * p_rest
        variance = p_rest * (1.0 + p_target) - squares
        damping = 1.0 / (head.strength + 1.0) if call.data_term == "mse" else 0.0
        shrinking = variance * (head.strength * damping)
        loss = brier + variance * damping
        term = HardDataTerm(
            damping * (2.0 * (1.0 - variance) - shrinking) - 2.0 * centre,
            2.0 * (1.0 - damping),
            p_target * (damping * (2.0 * centre - shrinking) - 2.0 * brier),
        )
    save(saved, rows, "linear", term.linear)
    save(saved, rows, "quadratic", term.quadratic)
    save(saved, rows, "target_grad_log_alpha", term.target_grad_log_alpha)
    return loss


@triton.jit
def _soft_data_term(x, saved, heads, labels, rows, call, head, inv_total):
    p_rest, terms = head.alpha_rest * inv_total, row_sum(rows)
    linear, damping, gap_grad_log = 0.0, 0.0, 0.0
    if call.data_term == "log" or call.data_term == "digamma":
        target_loss = log1p_ratio(head.alpha_rest, head.alpha_target)
        if call.data_term == "digamma":
            gap, gap_grad_log = delta_gap(head.alpha_target, head.alpha_rest)
            target_loss, linear, delta_strength = target_loss + gap, tau(head.strength), delta(head.strength)
        for part in tl.static_range(call.parts):
            for step in range(steps(call, part)):
                at = tile_at(rows, part, step, call)
                gated = load_evidence(x, heads, at, call).alpha * load_gate(x.gate, at)
                each = neg_log_p(gated, inv_total)
                if call.data_term == "digamma":
                    each += delta_strength - delta(gated)
                each = tl.where(is_class(at, labels.target), target_loss, each)
                terms = add(terms, at, weighted_by_label(load_labels(x, labels, at, call), each))
        loss = flush(terms)
    else:
        tl.static_assert(call.data_term == "brier" or call.data_term == "mse", "unknown data_term")
        centre, variance = row_sum(rows), row_sum(rows)
        for part in tl.static_range(call.parts):
            for step in range(steps(call, part)):
                at = tile_at(rows, part, step, call)
                gated = load_evidence(x, heads, at, call).alpha * load_gate(x.gate, at)
                q = with_complement(labels, at, gated * inv_total, p_rest)
                error = residual(q, load_labels(x, labels, at, call))
                terms, centre = add(terms, at, error * error), add(centre, at, q.value * error)
                variance = add(variance, at, q.value * q.complement)
        loss, linear = flush(terms), -2.0 * flush(centre)
        if call.data_term == "mse":
            damping = 1.0 / (head.strength + 1.0)
            spread = flush(variance) * damping
            loss, linear = loss + spread, linear - spread * (2.0 + head.strength * damping)
    save(saved, rows, "p_rest", p_rest)
    save(saved, rows, "linear", linear)
    save(saved, rows, "damping", damping)
    save(saved, rows, "gap_grad", gap_grad_log)
    return loss


@triton.jit
def _restore_data_term(saved, rows, call):
    linear = restore(saved, rows, "linear")
    if call.soft_labels:
        p_rest, damping = restore(saved, rows, "p_rest"), restore(saved, rows, "damping")
        return SoftDataTerm(p_rest, linear, damping, restore(saved, rows, "gap_grad"))
    else:
        return HardDataTerm(
            linear, restore(saved, rows, "quadratic"), restore(saved, rows, "target_grad_log_alpha")
        )


@triton.jit
def _data_term_gradients(term, labels, at, call, y, alpha, gate, inv_total):
    """grad_log_alpha and grad_gate."""
    ungated, is_target = alpha * inv_total, is_class(at, labels.target)
    if call.soft_labels:
        # The gradients above, as q factor - direct. In that, q - y = q (1 - y) - y (1 - q) does not cancel.
        q = with_complement(labels, at, ungated * gate, term.p_rest)
        factor, direct = y.complement, y.value * q.complement
        if call.data_term == "digamma":
            gap_grad_log = tl.where(is_target, term.gap_grad_log, tau(alpha) - q.value * term.linear)
            factor, direct = factor + factor * term.linear, direct + y.value * gap_grad_log
        elif call.data_term != "log":
            factor, direct = term.linear + 2.0 * (residual(q, y) + term.damping * q.complement), 0.0
        return q.value * factor - direct, ungated * factor - direct * reciprocal(at_least(gate, TINY))
    else:
        factor = term.linear + term.quadratic * (ungated * gate)
        grad_gate = tl.where(
            is_target, term.target_grad_log_alpha * reciprocal(at_least(gate, TINY)), ungated * factor
        )
        return tl.where(is_target, term.target_grad_log_alpha, ungated * gate * factor), grad_gate


def evidential_loss_setup(call: Any) -> Setup:
    sums_gradients = any(view and not view.per_class for view in call.gradients)  # of `scale` or `prior`
    return Setup({**uniform_kl_constants(call), **label_constants(call)}, needs_every_register=sums_gradients)


@triton.jit
def evidential_loss_forward(x, y, saved, call):
    rows = own_rows(call)
    labels = read_labels(x, saved, rows, call)
    heads = read_heads(x, saved, rows, call)
    kl_weight = nan_if_negative(scalar(x.kl_weight))
    head = summarise_heads(x, heads, labels, rows, call, kl_weight)
    inv_total = 1.0 / (head.alpha_target + head.alpha_rest)
    if call.soft_labels:
        loss = _soft_data_term(x, saved, heads, labels, rows, call, head, inv_total)
        weight = soft_row_weight(x, labels, rows, call)
        save(saved, rows, "weight", weight)
    else:
        loss = _hard_data_term(x, saved, heads, labels, rows, call, head, inv_total)
        weight = hard_row_weight(x, labels, rows)
    save(saved, rows, "inv_total", inv_total)
    save(saved, rows, "kl_common_term", head.kl_common_term)
    finish_loss(y.loss, rows, call, labels.target, loss + kl_weight * head.kl, weight)


@triton.constexpr_function
def _most_elements(case):
    """With both branches of the KL's gradient, more would spill."""
    return 16 if case == ANY_ALPHA else None


@triton.jit
def _sweep_gradients(sums, x, dx, rows, call, context, case: tl.constexpr, sweep: tl.constexpr):
    labels, heads, term, inv_total, kl_weight, kl_common_term, upstream = context
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part, _most_elements(case))):
            at = tile_at(rows, part, step, call, _most_elements(case))
            evidence = load_evidence(x, heads, at, call, case == ALPHA_AT_LEAST_ONE)
            y, gate = load_labels(x, labels, at, call), load_gate(x.gate, at)
            grad_log_alpha, grad_gate = _data_term_gradients(
                term, labels, at, call, y, evidence.alpha, gate, inv_total
            )
            if case != NO_KL:
                grad_log_alpha += kl_weight * penalty_grad_log_alpha(
                    at, call, labels, y, evidence.alpha, kl_common_term, case == ALPHA_AT_LEAST_ONE
                )
            sums = add_head_gradients(
                sums, dx, heads, at, call, sweep, labels.target, evidence, upstream * grad_log_alpha
            )
            store(dx.gate, at, zero_ignored(labels.target, upstream * grad_gate))
    return sums


@triton.jit
def evidential_loss_backward(x, dy, dx, saved, call):
    rows = own_rows(call)
    labels, heads = restore_labels(x, saved, rows, call), restore_heads(x, saved, rows, call)
    term, inv_total = _restore_data_term(saved, rows, call), restore(saved, rows, "inv_total")
    kl_weight, kl_common_term = nan_if_negative(scalar(x.kl_weight)), restore(saved, rows, "kl_common_term")
    upstream = nan_if_out_of_range(labels.target, loss_upstream(dy.loss, saved, rows, call))
    if call.soft_labels:
        upstream *= restore(saved, rows, "weight")
    else:
        upstream *= hard_row_weight(x, labels, rows)
    chosen, kl_weight = kl_case(heads, call, kl_weight), unless_one_class(call, kl_weight)
    context = (labels, heads, term, inv_total, kl_weight, kl_common_term, upstream)
    sums = head_gradients(rows)
    for sweep in tl.static_range(1 + call.center):
        sums = start_sweep(sums, heads, rows, sweep)
        for case in tl.static_range(KL_CASES):
            if case == chosen:
                sums = _sweep_gradients(sums, x, dx, rows, call, context, case, sweep)
    put_head_gradients(sums, dx, rows, call, labels.target)


# The op for soft labels has the option `label_smoothing`, from which `label_constants` picks that policy.
soft_evidential_loss_setup = evidential_loss_setup
soft_evidential_loss_forward = evidential_loss_forward
soft_evidential_loss_backward = evidential_loss_backward
