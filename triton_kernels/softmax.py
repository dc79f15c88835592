"""Each member's distribution over the classes, from logits or from unnormalised probabilities.

The peak and the sum are kept apart: one log-sum-exp would round away the digits of both.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .math import INFINITY, LN2, LOG2E, TINY, UNDERFLOW, at_least, log, nan_unless, taint
from .rows import add, largest, load, load_shared, member_sums, scalar, tile_at


class Distribution(NamedTuple):
    peak: tl.tensor
    inverse_sum: tl.tensor
    mean_exponent: tl.tensor


@triton.jit
def load_members(x, at):
    """The stacked logits, or the two of a `js_divergence` as if they were stacked."""
    if x.logits is None:
        return tl.where(at.member == 0, load_shared(x.p_logits, at), load_shared(x.q_logits, at))
    else:
        return load(x.logits, at)


@triton.jit
def inverse_temperature(x):
    temperature = scalar(x.temperature)
    return 1.0 / nan_unless(temperature > 0.0, temperature) + taint(temperature)


@triton.jit
def measure_peaks(x, rows, call):
    peak = member_sums(rows).value - INFINITY
    for step in range(call.steps):
        at = tile_at(rows, step)
        peak = tl.maximum(peak, largest(at, load_members(x, at)))
    return peak


@triton.jit
def mass_and_exponent(value, peak, sharpness, call):
    """A class's mass is 2^exponent, and 1 at the peak. `sharpness` is the inverse temperature."""
    if call.from_logits:
        # Subtracting before scaling keeps a common offset out of the rounding.
        exponent = at_least((value - peak) * (sharpness * LOG2E), UNDERFLOW)
        mass = tl.exp2(exponent)
    else:
        mass = nan_unless(value >= 0.0, value) * (1.0 / peak)
        exponent = log(mass) * LOG2E
    return mass, exponent


@triton.jit
def measure_distributions(x, rows, call, sharpness):
    """Each member's Distribution and entropy."""
    peak = measure_peaks(x, rows, call)
    total, moment = member_sums(rows), member_sums(rows)
    for step in range(call.steps):
        at = tile_at(rows, step)
        mass, exponent = mass_and_exponent(load_members(x, at), peak, sharpness, call)
        total, moment = add(total, at, mass), add(moment, at, mass * exponent)
    inverse_sum = 1.0 / total.value
    mean_exponent = moment.value * inverse_sum
    entropy = at_least(log(total.value) - mean_exponent * LN2, 0.0)
    return Distribution(peak, inverse_sum, mean_exponent), entropy


@triton.jit
def probability_and_surprise(value, distribution, sharpness, call):
    """p, and -ln p - H: the entropy's slope by p, less its mean."""
    mass, exponent = mass_and_exponent(value, distribution.peak, sharpness, call)
    return mass * distribution.inverse_sum, (distribution.mean_exponent - exponent) * LN2


@triton.jit
def by_input(value, pull, sharpness, call):
    """From p ∂L/∂p, centred, to the gradient of the stored number."""
    if call.from_logits:
        return pull * sharpness
    else:
        return pull * tl.where(value < TINY, 0.0, 1.0 / value)
