"""One more member for the running decomposition of an ensemble.

Each output may be the very memory of the input that it replaces.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .math import TINY, at_least, at_most, reciprocal
from .points import point_tiles, points_at
from .row import add, flush, get, load, own_rows, put, row_sum, scalar, steps, store, tile_at
from .sigmoid import bernoulli, log_over_mean
from .softmax import read_inv_temperature, softmax_entropy, softmax_term, sum_softmax

_ULP = tl.constexpr(1.125 * 2.0**-24)  # times any float32, over half its ulp and under one and a half


class Update(NamedTuple):
    """The state so far and a new member, as two members with unequal weights. All is measured from the
    heavier of the two, so that the lighter one's small share rounds nothing away."""

    old_to_new: tl.tensor
    heavy_share: tl.tensor
    light_share: tl.tensor
    dither: tl.tensor


@triton.jit
def _read_update(x):
    old_to_new = scalar(x.weight_ratio)
    new_share = 1.0 / (1.0 + old_to_new)
    old_share = old_to_new * new_share
    return Update(old_to_new, at_least(new_share, old_share), at_most(new_share, old_share), scalar(x.dither))


@triton.jit
def _ordered(update, old, member):
    first = update.old_to_new < 1.0
    return tl.where(first, member, old), tl.where(first, old, member)


@triton.jit
def _mean(update, old, member):
    """After thousands of members a step is often under half an ulp, and would always be rounded away. The
    dither, from -1/2 to 1/2 of an ulp, makes the rounding right on average."""
    heavy, light = _ordered(update, old, member)
    # In the step's direction, since the ulp below a power of two, such as 1, is half the one above.
    ulp = (heavy + heavy * tl.where(light < heavy, -_ULP, _ULP)) - heavy
    return at_least(
        heavy + (update.light_share * (light - heavy) + update.dither * ulp), at_most(heavy, light)
    )


@triton.jit
def _divergence(update, old, member):
    """A class's term of the JSD between the two. Its two logarithms come from one difference, so their first
    orders cancel."""
    heavy, light = _ordered(update, old, member)
    gap = light - heavy
    inv_mean = reciprocal(at_least(heavy + update.light_share * gap, TINY))
    from_heavy = update.heavy_share * heavy * log_over_mean(heavy, inv_mean, -update.light_share * gap)
    return from_heavy + update.light_share * light * log_over_mean(light, inv_mean, update.heavy_share * gap)


@triton.jit
def _epistemic(update, old, divergence):
    """The chain rule, epistemic · old_share + JSD, written as a mean."""
    return _mean(update, old, at_least(divergence, 0.0) * (1.0 + update.old_to_new))


@triton.jit
def streaming_update_forward(x, y, saved, call):
    rows, inv_temperature, update = own_rows(call), read_inv_temperature(x.temperature), _read_update(x)
    aleatoric, epistemic = get(x.aleatoric, rows), get(x.epistemic, rows)
    stats, rest = sum_softmax(x.logits, rows, call, inv_temperature, call.from_logits)
    divergence = row_sum(rows)
    for part in tl.static_range(call.parts):
        for step in range(steps(call, part)):
            at = tile_at(rows, part, step, call)
            exp_x = softmax_term(load(x.logits, at), stats.row_max, inv_temperature, call.from_logits)[0]
            old, p = load(x.probs, at), exp_x * stats.inv_sum
            divergence = add(divergence, at, _divergence(update, old, p))
            store(y.new_probs, at, _mean(update, old, p))
    put(y.new_aleatoric, rows, _mean(update, aleatoric, softmax_entropy(stats, rest)))
    put(y.new_epistemic, rows, _epistemic(update, epistemic, flush(divergence)))


@triton.jit
def sigmoid_streaming_update_forward(x, y, saved, call):
    """It keeps the mean of 1 - p too, whose digits a mean near 1 lacks."""
    rows, inv_temperature, update = own_rows(call), read_inv_temperature(x.temperature), _read_update(x)
    for tile in range(tl.program_id(1), point_tiles(call), tl.num_programs(1)):
        at = points_at(rows, tile, call)
        member = bernoulli(load(x.logits, at), inv_temperature, call.from_logits)
        p, q = load(x.probs, at), load(x.complement, at)
        aleatoric, epistemic = load(x.aleatoric, at), load(x.epistemic, at)
        divergence = _divergence(update, p, member.p) + _divergence(update, q, member.q)
        store(y.new_probs, at, _mean(update, p, member.p))
        store(y.new_complement, at, _mean(update, q, member.q))
        store(y.new_aleatoric, at, _mean(update, aleatoric, member.entropy))
        store(y.new_epistemic, at, _epistemic(update, epistemic, divergence))
