// The GPU's lane types: a float, and the few classes that one thread takes in a step.
#pragma once

#include "cuda/instructions.h"

namespace uq {

UQ_FN bool any(bool condition) { return condition; }
UQ_FN float select(bool condition, float a, float b) { return condition ? a : b; }
UQ_FN float abs(float x) { return fabsf(x); }
UQ_FN float exact_fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
UQ_FN float minus_one(float x) { return __fadd_rn(x, -1.0f); }
UQ_FN float coarse_log(float x) { return coarse_log2(x) * kLn2; }

// The hardware's power of two, corrected for the rounding of its argument.
UQ_FN float exp(float x) {
  const float bits = x * kLog2e;
  return exp2(bits) * (1.0f + exact_fma(bits, 1.90465430e-9f, exact_fma(bits, -kLn2, x)));
}

UQ_FN float split_exponent(float x, float& exponent) {
  const uint32_t bits = __float_as_int(x);
  const int power = int(bits - 0x3f3504f3) >> 23;  // the bits of sqrt(1/2)
  // Through the bits of 1.5 · 2^23: a conversion would queue for the special-function unit.
  exponent = __int_as_float(0x4b400000 + power) - 12582912.0f;
  return __uint_as_float(bits - (uint32_t(power) << 23));
}

}  // namespace uq

// Only now: a float has no namespace in which the templates could find these functions later.
#include "math/pack.h"

namespace uq {

template <int N>
using Floats = Pack<float, N>;

template <int N>
UQ_FN Floats<N> exp(Floats<N> x) {
  return Floats<N>::generate([&](int i) { return exp(x.v[i]); });
}

template <int N>
UQ_FN Floats<N> exp2(Floats<N> x) {
  return Floats<N>::generate([&](int i) { return exp2(x.v[i]); });
}

template <int N>
UQ_FN Floats<N> coarse_log(Floats<N> x) {
  return Floats<N>::generate([&](int i) { return coarse_log(x.v[i]); });
}

}  // namespace uq
