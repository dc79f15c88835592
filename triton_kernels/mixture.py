"""Mixtures of Dirichlet heads: the losses and the Fisher proxy."""

from typing import Any

import triton
import triton.language as tl

from .arguments import Setup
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
from .kl import (
    measure_pair_kl,
    pair_kl_grad_beta,
    pair_kl_grad_log_alpha,
    penalty_grad_log_alpha,
    restore_pair_kl,
    save_pair_kl,
    summarise_heads,
    uniform_kl_constants,
    unless_one_class,
)
from .labels import (
    label_constants,
    load_labels,
    neg_log_p,
    read_labels,
    restore_labels,
    weighted_by_label,
    with_complement,
)
from .losses import finish_loss, loss_upstream, nan_if_out_of_range, read_label, zero_ignored
from .math import TINY, at_least, at_most, log1p_ratio, nan_if_negative, propagate_nan, reciprocal
from .row import (
    add,
    argmax_flush,
    argmax_init,
    argmax_update,
    flush,
    is_class,
    load,
    member_sums,
    normalised_weights,
    over_members,
    own_rows,
    put_members,
    restore,
    row_sum,
    save,
    scalar,
    steps,
    store_shared,
    tile_at,
)
from .softmax import row_max_of, softmax_term

# The mixture's data term is -Σ y ln q, with q = m g / Z, m = Σ w p the heads' mean and g the gate. Its
# gradient with respect to m g is (1 - y / q) / Z, and that with respect to a head's ln α is
# w p (grad_mean - baseline), where the baseline is the mean of grad_mean under the head's p.


@triton.jit
def _soft_gradients(labels, at, y, mean, gate, inv_total, p_rest):
    """grad_mean and grad_gate, with q - y = q (1 - y) - y (1 - q)."""
    factor = y.complement * inv_total
    direct = y.value * with_complement(labels, at, mean * gate * inv_total, p_rest).complement
    grad_mean = gate * factor - direct * reciprocal(at_least(mean, TINY))
    return grad_mean, mean * factor - direct * reciprocal(at_least(gate, TINY))


def mixture_loss_setup(call: Any) -> Setup:
    return Setup({**uniform_kl_constants(call), **label_constants(call)})


@triton.jit
def mixture_loss_forward(x, y, saved, call):
    rows = own_rows(call)
    labels = read_labels(x, saved, rows, call)
    heads = read_heads(x, saved, rows, call)
    kl_weight = nan_if_negative(scalar(x.kl_weight))
    weight = normalised_weights(x.weights, rows)[0]
    head = summarise_heads(x, heads, labels, rows, call, kl_weight)
    inv_strength = 1.0 / head.strength
    p_target, p_rest = head.alpha_target * inv_strength, head.alpha_rest * inv_strength
    mean_target, mean_rest = over_members(rows, weight * p_target), over_members(rows, weight * p_rest)
    inv_total, mean_kl = 1.0 / (mean_target + mean_rest), over_members(rows, weight * head.kl)
    loss, q_rest = log1p_ratio(mean_rest, mean_target), mean_rest * inv_total
    if call.soft_labels:
        terms, baseline = row_sum(rows), member_sums(rows)
        for part in tl.static_range(call.parts):
            for step in range(steps(call, part)):
                at = tile_at(rows, part, step, call)
                p, gate = load_evidence(x, heads, at, call).alpha * inv_strength, load_gate(x.gate, at)
                label, mean = load_labels(x, labels, at, call), over_members(rows, p * weight)
                each = tl.where(is_class(at, labels.target), loss, neg_log_p(mean * gate, inv_total))
                terms = add(terms, at, weighted_by_label(label, each))
                grad_mean = _soft_gradients(labels, at, label, mean, gate, inv_total, q_rest)[0]
                baseline = add(baseline, at, p * grad_mean)
        loss = flush(terms)
        save(saved, rows, "inv_total", inv_total)
        save(saved, rows, "p_rest", q_rest)
        save(saved, rows, "baseline", flush(baseline))
    else:
        save(saved, rows, "grad_rest", inv_total)
        save(saved, rows, "grad_target", -q_rest / mean_target)
        save(saved, rows, "alpha_target", p_target)
        save(saved, rows, "alpha_rest", p_rest)
    save(saved, rows, "mean_kl", mean_kl)
    save(saved, rows, "weight", weight)
    save(saved, rows, "inv_strength", inv_strength)
    save(saved, rows, "kl", head.kl)
    save(saved, rows, "kl_common_term", head.kl_common_term)
    finish_loss(y.loss, rows, call, labels.target, loss + kl_weight * mean_kl)


@triton.jit
def mixture_loss_backward(x, dy, dx, saved, call):
    rows = own_rows(call)
    labels, heads = restore_labels(x, saved, rows, call), restore_heads(x, saved, rows, call)
    weight, inv_strength = restore(saved, rows, "weight"), restore(saved, rows, "inv_strength")
    kl_common_term = restore(saved, rows, "kl_common_term")
    if call.soft_labels:
        inv_total = restore(saved, rows, "inv_total")
        q_rest, baseline = restore(saved, rows, "p_rest"), restore(saved, rows, "baseline")
    else:
        grad_target, grad_rest = restore(saved, rows, "grad_target"), restore(saved, rows, "grad_rest")
        baseline = grad_target * restore(saved, rows, "alpha_target")
        baseline += grad_rest * restore(saved, rows, "alpha_rest")
    upstream = nan_if_out_of_range(labels.target, loss_upstream(dy.loss, saved, rows, call))
    kl_weight = nan_if_negative(scalar(x.kl_weight))
    if dx.weights is not None:
        # With respect to a normalised weight it is the head's baseline and its KL. Normalising takes off
        # their means, and the baselines' is 0.
        grad_weight = baseline + kl_weight * (restore(saved, rows, "kl") - restore(saved, rows, "mean_kl"))
        grad_weight *= upstream * normalised_weights(x.weights, rows)[1]
        put_members(dx.weights, rows, zero_ignored(labels.target, grad_weight))
    sums = head_gradients(rows)
    for sweep in tl.static_range(1 + call.center):
        sums = start_sweep(sums, heads, rows, sweep)
        for part in tl.static_range(call.parts):
            for step in range(steps(call, part)):
                at = tile_at(rows, part, step, call)
                evidence, gate = load_evidence(x, heads, at, call), load_gate(x.gate, at)
                y, p = load_labels(x, labels, at, call), evidence.alpha * inv_strength
                mean = over_members(rows, p * weight)
                if call.soft_labels:
                    grad_mean, grad_gate = _soft_gradients(labels, at, y, mean, gate, inv_total, q_rest)
                else:
                    grad_gated = tl.where(is_class(at, labels.target), grad_target, grad_rest)
                    grad_mean, grad_gate = grad_gated * gate, grad_gated * mean
                grad_log_alpha = (p * weight) * (grad_mean - baseline)
                if kl_weight != 0.0:
                    penalty = penalty_grad_log_alpha(
                        at, call, labels, y, evidence.alpha, kl_common_term, False
                    )
                    grad_log_alpha += unless_one_class(call, kl_weight * weight) * penalty
                sums = add_head_gradients(
                    sums, dx, heads, at, call, sweep, labels.target, evidence, upstream * grad_log_alpha
                )
                store_shared(dx.gate, at, zero_ignored(labels.target, upstream * grad_gate))
    put_head_gradients(sums, dx, rows, call, labels.target)


soft_mixture_loss_setup = mixture_loss_setup
soft_mixture_loss_forward = mixture_loss_forward
soft_mixture_loss_backward = mixture_loss_backward


@triton.jit
def _paired_with_target(alpha, at, call, label):
    # Propagating α's NaNs also propagates its layout, without which each thread may sum the whole tile.
    wanted = tl.where(alpha == alpha, tl.where(is_class(at, label), call.concentration, 1.0), alpha)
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
    label, heads = read_label(x.target, rows, call), read_heads(x, saved, rows, call)
    kl, stats = measure_pair_kl(_load_target_pair, x, (heads, label), rows, call)
    save_pair_kl(saved, rows, stats)
    finish_loss(y.loss, rows, call, label, over_members(rows, kl * normalised_weights(None, rows)[0]))


@triton.jit
def mixture_target_kl_backward(x, dy, dx, saved, call):
    rows = own_rows(call)
    label = read_label(x.target, rows, call)
    heads = restore_heads(x, saved, rows, call)
    kl = restore_pair_kl(saved, rows)
    upstream = nan_if_out_of_range(label, loss_upstream(dy.loss, saved, rows, call))
    upstream *= normalised_weights(None, rows)[1]
    sums = head_gradients(rows)
    for sweep in tl.static_range(1 + call.center):
        sums = start_sweep(sums, heads, rows, sweep)
        for part in tl.static_range(call.parts):
            for step in range(steps(call, part)):
                at = tile_at(rows, part, step, call)
                evidence = load_evidence(x, heads, at, call)
                alpha, beta = _paired_with_target(evidence.alpha, at, call, label)
                if call.reverse:
                    grad_log_alpha = pair_kl_grad_log_alpha(kl, at, alpha, beta)
                else:
                    grad_log_alpha = beta * pair_kl_grad_beta(kl, at, alpha, beta)
                sums = add_head_gradients(
                    sums, dx, heads, at, call, sweep, label, evidence, upstream * grad_log_alpha
                )
    put_head_gradients(sums, dx, rows, call, label)


@triton.jit
def _pseudo_label(logits, rows, call):
    best = argmax_init(rows)
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            best = argmax_update(best, at, over_members(rows, load(logits, at)))
    return argmax_flush(best).index


@triton.jit
def fisher_proxy_forward(x, y, saved, call):
    """‖p - y‖² = (1 - p_target)² + the other classes' Σ p²."""
    rows = own_rows(call)
    label = _pseudo_label(x.logits, rows, call) if x.target is None else read_label(x.target, rows, call)
    row_max = row_max_of(x.logits, rows, call)
    totals, rests, squares = member_sums(rows), member_sums(rows), member_sums(rows)
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            exp_x = softmax_term(load(x.logits, at), row_max, 1.0)[0]
            off_target = tl.where(is_class(at, label), 0.0, exp_x)
            totals, rests = add(totals, at, exp_x), add(rests, at, off_target)
            squares = add(squares, at, off_target * off_target)
    total, rest = flush(totals), flush(rests)
    proxy = at_most((rest * rest + flush(squares)) / (total * total), 2.0)
    # A NaN in one head makes the whole row NaN.
    proxy += over_members(rows, propagate_nan(proxy))
    put_members(y.proxy, rows, zero_ignored(label, nan_if_out_of_range(label, proxy)))
