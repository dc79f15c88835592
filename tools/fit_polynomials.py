"""Fits the kernels' polynomials and writes them out for C++ and for Triton.

Run `python -m tools.fit_polynomials` after changing a fit; a test fails while the files are stale.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np
from numpy.polynomial import Polynomial

ROOT = Path(__file__).parents[1]


class Fit(NamedTuple):
    name: str
    formula: str
    function: Callable[[mp.mpf], mp.mpf]
    interval: tuple[float, float]
    tolerance: float


def _log_tail(x: mp.mpf) -> mp.mpf:
    return (mp.log1p(x) - x) / x**2


def _h(x: mp.mpf) -> mp.mpf:
    return (x - 1) * mp.digamma(x) - mp.loggamma(x) - x + 1


# The last five run over t = 1 / x, which maps x ≥ 1 onto the unit interval.
FITS = (
    Fit("exp2_tail", "(2^x - 1) / x", lambda x: (2**x - 1) / x, (-0.5, 0.5), 5e-7),
    Fit("log_tail", "(ln(1 + x) - x) / x^2", _log_tail, (-0.293, 0.415), 4e-7),
    Fit("ratio_log_tail", "(ln(1 + x) - x) / x^2", _log_tail, (-0.293, 0.415), 2.5e-6),
    Fit("short_log_tail", "(ln(1 + x) - x) / x^2", _log_tail, (-0.25, 0.25), 1.5e-6),
    Fit("log1p_tail", "ln(1 + x) / x", lambda x: mp.log1p(x) / x, (0, 1), 5e-8),
    Fit("h_below_one", "h(x) - 1 / x - ln(x)", lambda x: _h(x) - 1 / x - mp.log(x), (0, 1), 1.5e-7),
    Fit("digamma_above_one", "psi(1 + x)", lambda x: mp.digamma(1 + x), (0, 1), 5e-8),
    Fit("trigamma_above_one", "psi'(1 + x)", lambda x: mp.psi(1, 1 + x), (0, 1), 1.5e-7),
    Fit("h_tail", "h(1 / x) - ln(x) / 2", lambda t: _h(1 / t) - mp.log(t) / 2, (0, 1), 8e-8),
    Fit(
        "digamma_tail",
        "-(psi(1 / x) + ln(x) + x / 2) / x^2",
        lambda t: -(mp.digamma(1 / t) + mp.log(t) + t / 2) / t**2,
        (0, 1),
        3e-8,
    ),
    Fit(
        "trigamma_tail",
        "(psi'(1 / x) - x - x^2 / 2) / x^3",
        lambda t: (mp.psi(1, 1 / t) - t - t**2 / 2) / t**3,
        (0, 1),
        1e-7,
    ),
    Fit(
        "log_gamma_gap_tail",
        "ln(Gamma(1 / x) / Gamma(1 / x + 1 / 2)) - ln(x) / 2",
        lambda t: mp.loggamma(1 / t) - mp.loggamma(1 / t + 0.5) - mp.log(t) / 2,
        (0, 1),
        1e-7,
    ),
    Fit(
        "digamma_gap_tail",
        "(psi(1 / x + 1 / 2) - psi(1 / x)) / x",
        lambda t: (mp.digamma(1 / t + 0.5) - mp.digamma(1 / t)) / t,
        (0, 1),
        1e-7,
    ),
)


def coefficients(fit: Fit) -> list[str]:
    """The shortest Chebyshev truncation within the tolerance, highest power first, as float32."""
    with mp.workdps(50):  # in doubles, the last digit would depend on the machine's BLAS
        low, high = map(mp.mpf, fit.interval)
        nodes = np.array([mp.cospi(mp.mpf(2 * i + 1) / 128) for i in range(64)])
        misfit = np.array([fit.function((low + high + (high - low) * t) / 2) for t in nodes])
        t = Polynomial(np.array([low + high, -2]) / (low - high))
        terms, total = [t**0, t], 0 * t
        for degree in range(16):
            at_nodes = np.array([mp.chebyt(degree, node) for node in nodes])
            weight = misfit.dot(at_nodes) / at_nodes.dot(at_nodes)
            misfit, total = misfit - at_nodes * weight, total + terms[degree] * weight
            if np.abs(misfit).max() <= fit.tolerance:
                return [np.format_float_scientific(np.float32(c), trim="0") for c in total.coef[::-1]]
            terms.append(2 * t * terms[-1] - terms[-2])
    raise ValueError(f"no polynomial fits {fit.name}")


def _summary(fit: Fit) -> str:
    return f"{fit.formula} on {list(fit.interval)}, within {fit.tolerance:g}"


def sources() -> dict[Path, str]:
    notice = "Written by tools/fit_polynomials.py; do not edit."
    cpp = [f"// {notice}", "#pragma once", "", '#include "math/portability.h"', "", "namespace uq {"]
    python = [f'"""{notice}"""', "", "import triton"]
    python += ["import triton.language as tl  # noqa: F401 (the interpreter refuses a module without it)"]
    for fit in FITS:
        first, *rest = coefficients(fit)
        cpp += ["", f"// {_summary(fit)}", "template <class T>", f"UQ_FN T {fit.name}(T x) {{"]
        cpp += [f"  T y = {first}f;", *(f"  y = y * x {_signed(c)}f;" for c in rest), "  return y;", "}"]
        python += ["", "", "@triton.jit", f"def {fit.name}(x):", f'    """{_summary(fit)}"""']
        python += [f"    y = {_plain(first)} * x {_signed(_plain(rest[0]))}"]
        python += [*(f"    y = y * x {_signed(_plain(c))}" for c in rest[1:]), "    return y"]
    cpp += ["", "}  // namespace uq"]
    return {
        ROOT / "csrc/math/polynomials.h": "\n".join(cpp) + "\n",
        ROOT / "triton_kernels/polynomials.py": "\n".join(python) + "\n",
    }


def _signed(number: str) -> str:
    return f"- {number[1:]}" if number.startswith("-") else f"+ {number}"


def _plain(number: str) -> str:
    return number.replace("e+", "e")


if __name__ == "__main__":
    for path, text in sources().items():
        path.write_text(text)
