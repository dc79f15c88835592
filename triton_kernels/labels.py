"""A loss's labels, under one of two policies that `call.soft_labels` chooses at compile time.

A hard label is one class, the target. Soft labels are a distribution y: given, smoothed, or both. The class
with the largest y then plays the target's part. There 1 - y and 1 - q come from sums over the other
classes, since the subtractions would cancel, and 1 - y multiplies a concentration.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .losses import IGNORED, OUT_OF_RANGE, read_label
from .math import INFINITY, LN2, TINY, log, nan_if_negative
from .row import (
    add,
    argmax_flush,
    argmax_init,
    argmax_update,
    flush,
    get,
    is_class,
    load_shared,
    look_up,
    restore,
    row_sum,
    save,
    steps,
    tile_at,
)

_LIFT = tl.constexpr(2.0**100)


class Labels(NamedTuple):
    target: tl.tensor  # a class, IGNORED (as for a row of zeros) or OUT_OF_RANGE (as for a negative y)
    inv_sum: tl.tensor  # of the given y
    label_rest: tl.tensor  # 1 - y at the target


class Probability(NamedTuple):
    value: tl.tensor
    complement: tl.tensor


def label_constants(call: Any) -> dict[str, Any]:
    """Smoothing makes kept · y + floor of y."""
    if "label_smoothing" not in call.options:
        return {"soft_labels": tl.constexpr(False)}
    smoothing = call.options["label_smoothing"]
    target = next(view for x, view in zip(call.op.inputs, call.inputs, strict=True) if x.name == "target")
    return {
        "soft_labels": tl.constexpr(True),
        "target_per_class": tl.constexpr(target.per_class),
        "label_kept": 1.0 - smoothing,
        "label_floor": smoothing / call.classes,
    }


@triton.jit
def _measure_distribution(given, rows, call):
    totals, best, rest = row_sum(rows), argmax_init(rows), row_sum(rows)
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            y = load_shared(given, at)
            totals, best = add(totals, at, nan_if_negative(y)), argmax_update(best, at, y)
    total, target = flush(totals), argmax_flush(best).index
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            rest = add(rest, at, tl.where(is_class(at, target), 0.0, load_shared(given, at)))
    target = tl.where(total == 0.0, IGNORED, tl.where(total < INFINITY, target, OUT_OF_RANGE))
    inv_sum = 1.0 / total
    return Labels(target, inv_sum, flush(rest) * inv_sum)


@triton.jit
def _one_hot(given, rows, call):
    return Labels(read_label(given, rows, call), get(None, rows, 1.0), get(None, rows, 0.0))


@triton.jit
def read_labels(x, saved, rows, call):
    """In a forward pass. Saves what `restore_labels` needs."""
    if call.soft_labels:
        if call.target_per_class:
            target, inv_sum, label_rest = _measure_distribution(x.target, rows, call)
        else:
            target, inv_sum, label_rest = _one_hot(x.target, rows, call)
        label_rest = label_rest * call.label_kept + call.label_floor * (call.class_count - 1.0)
        save(saved, rows, "top_label", target)
        save(saved, rows, "inv_label_sum", inv_sum)
        save(saved, rows, "label_rest", label_rest)
        return Labels(target, inv_sum, label_rest)
    else:
        return _one_hot(x.target, rows, call)


@triton.jit
def restore_labels(x, saved, rows, call):
    if call.soft_labels:
        target = restore(saved, rows, "top_label").to(tl.int32)
        return Labels(target, restore(saved, rows, "inv_label_sum"), restore(saved, rows, "label_rest"))
    else:
        return _one_hot(x.target, rows, call)


@triton.jit
def hard_row_weight(x, labels, rows):
    return nan_if_negative(look_up(x.class_weight, rows, labels.target))


@triton.jit
def soft_row_weight(x, labels, rows, call):
    """The mean of the class weights before smoothing. An invalid row's is 1, so that it affects no other."""
    if call.target_per_class and x.class_weight is not None:
        total = row_sum(rows)
        for part in tl.static_range(call.parts):
            for step in range(steps(call, part)):
                at = tile_at(rows, part, step, call)
                y, weight = load_shared(x.target, at), nan_if_negative(load_shared(x.class_weight, at))
                total = add(total, at, tl.where(y == 0.0, 0.0, y * weight))
        return tl.where(labels.target >= 0, flush(total) * labels.inv_sum, 1.0)
    else:
        return hard_row_weight(x, labels, rows)


@triton.jit
def with_complement(labels, at, value, rest):
    """`rest` is the sum of `value` over the classes other than the target."""
    return Probability(value, tl.where(is_class(at, labels.target), rest, 1.0 - value))


@triton.jit
def load_labels(x, labels, at, call):
    """A tile of y."""
    y = tl.where(is_class(at, labels.target), 1.0, 0.0)
    if call.soft_labels:
        if call.target_per_class:
            y = load_shared(x.target, at)
        y = y * (labels.inv_sum * call.label_kept) + call.label_floor
    return with_complement(labels, at, y, labels.label_rest)


@triton.jit
def neg_log_p(weight, inv_total):
    """-ln(weight / total), also where the quotient underflows."""
    faint = weight * inv_total < TINY
    lifted = tl.where(faint, weight * _LIFT, weight) * inv_total
    return tl.where(lifted == 0.0, INFINITY, tl.where(faint, 100 * LN2, 0.0) - log(lifted))


@triton.jit
def weighted_by_label(y, loss):
    """y times a class's loss, which may be infinite where y is 0."""
    return tl.where(y.value == 0.0, 0.0, y.value * loss)


@triton.jit
def residual(q, y):
    """q - y"""
    return q.value * y.complement - y.value * q.complement
