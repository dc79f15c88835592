"""Written by tools/fit_polynomials.py; do not edit."""

import triton
import triton.language as tl  # noqa: F401 (the interpreter refuses a module without it)


@triton.jit
def exp2_tail(x):
    """(2^x - 1) / x on [-0.5, 0.5], within 5e-07"""
    y = 1.3390867e-03 * x + 9.666374e-03
    y = y * x + 5.550357e-02
    y = y * x + 2.4022348e-01
    y = y * x + 6.931472e-01
    return y


@triton.jit
def log_tail(x):
    """(ln(1 + x) - x) / x^2 on [-0.293, 0.415], within 4e-07"""
    y = 8.987247e-02 * x - 1.4255014e-01
    y = y * x + 1.4809945e-01
    y = y * x - 1.6575435e-01
    y = y * x + 1.9972901e-01
    y = y * x - 2.5001597e-01
    y = y * x + 3.3333662e-01
    y = y * x - 4.9999994e-01
    return y


@triton.jit
def ratio_log_tail(x):
    """(ln(1 + x) - x) / x^2 on [-0.293, 0.415], within 2.5e-06"""
    y = -1.041746e-01 * x + 1.6078603e-01
    y = y * x - 1.7105171e-01
    y = y * x + 1.991839e-01
    y = y * x - 2.4983312e-01
    y = y * x + 3.333435e-01
    y = y * x - 5.000009e-01
    return y


@triton.jit
def short_log_tail(x):
    """(ln(1 + x) - x) / x^2 on [-0.25, 0.25], within 1.5e-06"""
    y = 1.5586036e-01 * x - 1.791094e-01
    y = y * x + 1.9958451e-01
    y = y * x - 2.4970256e-01
    y = y * x + 3.3333662e-01
    y = y * x - 5.00001e-01
    return y


@triton.jit
def log1p_tail(x):
    """ln(1 + x) / x on [0, 1], within 5e-08"""
    y = 5.253458e-03 * x - 2.9588507e-02
    y = y * x + 7.836167e-02
    y = y * x - 1.367477e-01
    y = y * x + 1.911143e-01
    y = y * x - 2.484437e-01
    y = y * x + 3.331927e-01
    y = y * x - 4.9999502e-01
    y = y * x + 1.0e00
    return y


@triton.jit
def h_below_one(x):
    """h(x) - 1 / x - ln(x) on [0, 1], within 1.5e-07"""
    y = -4.434587e-02 * x + 2.6383796e-01
    y = y * x - 7.245617e-01
    y = y * x + 1.2582742e00
    y = y * x - 1.631001e00
    y = y * x + 1.7981204e00
    y = y * x - 1.8766304e00
    y = y * x + 2.0240102e00
    y = y * x - 2.6449194e00
    y = y * x + 5.772156e-01
    return y


@triton.jit
def digamma_above_one(x):
    """psi(1 + x) on [0, 1], within 5e-08"""
    y = 2.4003005e-02 * x - 1.431167e-01
    y = y * x + 3.944149e-01
    y = y * x - 6.889736e-01
    y = y * x + 9.018467e-01
    y = y * x - 1.0098566e00
    y = y * x + 1.0785375e00
    y = y * x - 1.2017814e00
    y = y * x + 1.6449262e00
    y = y * x - 5.772156e-01
    return y


@triton.jit
def trigamma_above_one(x):
    """psi'(1 + x) on [0, 1], within 1.5e-07"""
    y = 1.2840189e-01 * x - 8.123934e-01
    y = y * x + 2.35505e00
    y = y * x - 4.2303214e00
    y = y * x + 5.4455004e00
    y = y * x - 5.590049e00
    y = y * x + 4.999245e00
    y = y * x - 4.1377044e00
    y = y * x + 3.2463703e00
    y = y * x - 2.4040997e00
    y = y * x + 1.644934e00
    return y


@triton.jit
def h_tail(x):
    """h(1 / x) - ln(x) / 2 on [0, 1], within 8e-08"""
    y = -1.0099398e-03 * x + 3.3058266e-03
    y = y * x - 1.07865e-03
    y = y * x - 1.0613211e-02
    y = y * x + 1.1745701e-02
    y = y * x + 8.325155e-02
    y = y * x + 3.3333725e-01
    y = y * x - 4.1893858e-01
    return y


@triton.jit
def digamma_tail(x):
    """-(psi(1 / x) + ln(x) + x / 2) / x^2 on [0, 1], within 3e-08"""
    y = -2.8892772e-04 * x + 1.8866664e-03
    y = y * x - 4.9373237e-03
    y = y * x + 5.935221e-03
    y = y * x - 4.2374755e-04
    y = y * x - 8.287648e-03
    y = y * x - 1.917667e-06
    y = y * x + 8.333334e-02
    return y


@triton.jit
def trigamma_tail(x):
    """(psi'(1 / x) - x - x^2 / 2) / x^3 on [0, 1], within 1e-07"""
    y = -3.2381776e-03 * x + 1.7166274e-02
    y = y * x - 3.7192307e-02
    y = y * x + 3.7255727e-02
    y = y * x - 2.641956e-03
    y = y * x - 3.3072107e-02
    y = y * x - 1.01131545e-05
    y = y * x + 1.6666673e-01
    return y


@triton.jit
def log_gamma_gap_tail(x):
    """ln(Gamma(1 / x) / Gamma(1 / x + 1 / 2)) - ln(x) / 2 on [0, 1], within 1e-07"""
    y = -2.945384e-04 * x + 7.4483023e-04
    y = y * x + 7.9572113e-04
    y = y * x - 5.5124247e-03
    y = y * x + 5.1830903e-05
    y = y * x + 1.2499676e-01
    y = y * x + 3.2874226e-08
    return y


@triton.jit
def digamma_gap_tail(x):
    """(psi(1 / x + 1 / 2) - psi(1 / x)) / x on [0, 1], within 1e-07"""
    y = 1.4192093e-03 * x - 5.93445e-03
    y = y * x + 8.354059e-03
    y = y * x + 7.7614124e-04
    y = y * x - 1.5957419e-02
    y = y * x + 5.076988e-05
    y = y * x + 1.24997325e-01
    y = y * x + 5.0e-01
    return y
