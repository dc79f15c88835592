// Elementary functions over a pack of lanes.
//
// A lane type (cpu/vector.h, cuda/pack.h) brings arithmetic, comparisons and these primitives:
//   select, any, abs, sqrt
//   min(a, b), max(a, b)    NaN if b is NaN
//   reciprocal(x)           to about an ulp, for finite x other than 0
//   divide(a, b)            to two ulps; there is no operator, so that an emulator can be as inexact as a GPU
//   exact_fma(a, b, c)      rounded once
//   minus_one(x)            never fused with a product that made x
//   split_exponent(x, l)    m in [sqrt(1/2), sqrt(2)) with x = m 2^e, and l = e ln 2; 0 gives m = 1, e = -127
// and, unless it overloads exp, exp2, coarse_log and log_of_ratio with hardware instructions:
//   fraction(x)             x less the nearest integer; 0 for -infinity
//   ldexp(x, n)
//   quick_split(x, l)       the same with any m in [1/2, 2), for x > 0
#pragma once

#include "math/polynomials.h"

namespace uq {

// Low enough that exp and exp2 give exactly 0, and finite so that 0 times it is 0.
constexpr float kUnderflow = -200;

template <class T>
UQ_FN T clamp(T x, float low, float high) {
  return min(high, max(low, x));
}

template <class Mask, class T>
UQ_FN T nan_unless(Mask valid, T x) {
  return select(valid, x, T(kNaN));
}

template <class T>
UQ_FN T nan_if_negative(T x) {
  return nan_unless(x >= 0.0f, x);
}

template <class T>
UQ_FN bool any_below(T x, float limit) {
  return any(x < limit);
}

// 0, or NaN if x is not finite: adding it propagates the NaN.
template <class T>
UQ_FN T propagate_nan(T x) {
  return x * 0.0f;
}

// For x from -infinity to a few hundred.
template <class T>
UQ_FN T exp2(T x) {
  const T f = fraction(x);
  return ldexp(exp2_tail(f) * f + 1.0f, x - f);
}

// For |x| up to a few hundred.
template <class T>
UQ_FN T exp(T x) {
  const T n = (x * kLog2e + kRounder) - kRounder;
  // ln 2 in two parts, the first so short that its product with n is exact.
  const T f = (x - n * 0.693359375f + n * 2.12194440e-4f) * kLog2e;
  return ldexp(exp2_tail(f) * f + 1.0f, n);
}

// e^x as two factors, for a product that is in range where the power alone is not. It stops at e^168, which
// takes any other number than 0 past 1e35.
template <class T>
struct WideExp {
  T near, far = 1.0f;

  UQ_FN explicit WideExp(T x) {
    const T head = clamp(x, -80, 80);
    near = exp(head);
    if (any(abs(x) > 80.0f)) far = exp(clamp(x - head, kUnderflow, 88));
  }
  UQ_FN T times(T factor) const { return factor * near * far; }
};

// ln(1 + f) + log_power, for the parts that split_exponent gives.
template <class T>
UQ_FN T log_of_parts(T f, T log_power) {
  return log_power + (f * f * log_tail(f) + f);
}

// For x from 0 up and finite. A finite ln 0 spares callers a guard.
template <class T>
UQ_FN T finite_log(T x) {
  T log_power;
  const T f = split_exponent(x, log_power) - 1.0f;
  return log_of_parts(f, log_power);
}

template <class T>
UQ_FN T log(T x) {
  return finite_log(x) + propagate_nan(x);
}

// ln r for r > 0, with an error of a few 1e-6 (r - 1)² near 1, as a divergence needs.
template <class T>
UQ_FN T log_of_ratio(T r) {
  T log_power;
  const T f = split_exponent(r, log_power) - 1.0f;
  return log_power + (f * f * ratio_log_tail(f) + f);
}

// The same, for an `excess` = r - 1 that has more digits than r.
template <class T>
UQ_FN T log_of_ratio(T r, T excess) {
  T log_power;
  const T f = split_exponent(r, log_power) - 1.0f;
  return log_of_parts(select(log_power == 0.0f, excess, f), log_power);
}

// For where only the absolute error matters, and x > 0.
template <class T>
UQ_FN T coarse_log(T x) {
  return log(x);
}

template <class T>
UQ_FN T log1p(T x) {
  const T sum = 1.0f + x;
  return log(sum) + (x - (sum - 1.0f)) * reciprocal(sum);
}

// For x from 0 to 1.
template <class T>
UQ_FN T log1p_below_one(T x) {
  return x * log1p_tail(x);
}

// ln(1 + a / b), also where the quotient overflows.
template <class T>
UQ_FN T log1p_ratio(T a, T b) {
  const T ratio = divide(a, b), usual = log1p(ratio);
  const auto huge = ratio > 1e30f;
  return any(huge) ? select(huge, select(b > 0.0f, log(a) - log(b), ratio), usual) : usual;
}

// φ(r) = r ln r - r + 1, to full relative accuracy, as a Dirichlet needs and a softmax (ops/jsd.h) does not.
// Near 1 the last bracket is exactly 0, and what remains is second order.
template <class T>
UQ_FN T phi(T r) {
  T log_power;
  const T f = split_exponent(r, log_power) - 1.0f, excess = minus_one(r);
  return r * (f * f * log_tail(f) + log_power) + (f * excess + (f - excess));
}

// A sum that also keeps its rounding errors.
template <class T>
struct Compensated {
  T sum = 0.0f, error = 0.0f;

  UQ_FN void add(T x) {
    const T next = sum + x;
    error = error + ((sum - next) + x);
    sum = next;
  }
  UQ_FN T value() const { return select(abs(sum) < kInfinity, sum + error, sum); }
};

}  // namespace uq
