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
  const int magnitude = __float_as_int(x) & 0x7fffffff;
  const int power = (magnitude - 0x3f3504f3) >> 23;  // the bits of sqrt(1/2)
  // Through the bits of 1.5 · 2^23: a conversion would queue for the special-function unit.
  exponent = __int_as_float(0x4b400000 + power) - 12582912.0f;
  return __int_as_float(magnitude - power * (1 << 23));
}

#define UQ_EACH(Result, expression)                               \
  Result result;                                                  \
  UQ_UNROLL for (int i = 0; i < N; ++i) result.v[i] = expression; \
  return result

template <int N>
struct Pack {
  float v[N];

  struct Mask {
    bool v[N];

    Mask() = default;
    UQ_FN Mask(bool all) { UQ_UNROLL for (int i = 0; i < N; ++i) v[i] = all; }
    friend UQ_FN Mask operator!(Mask a) { UQ_EACH(Mask, !a.v[i]); }
    friend UQ_FN bool any(Mask a) {
      bool found = false;
      UQ_UNROLL for (int i = 0; i < N; ++i) found |= a.v[i];
      return found;
    }
  };

  Pack() = default;
  UQ_FN Pack(float all) { UQ_UNROLL for (int i = 0; i < N; ++i) v[i] = all; }

  friend UQ_FN Pack operator+(Pack a, Pack b) { UQ_EACH(Pack, a.v[i] + b.v[i]); }
  friend UQ_FN Pack operator-(Pack a, Pack b) { UQ_EACH(Pack, a.v[i] - b.v[i]); }
  friend UQ_FN Pack operator*(Pack a, Pack b) { UQ_EACH(Pack, a.v[i] * b.v[i]); }
  friend UQ_FN Pack operator-(Pack a) { UQ_EACH(Pack, -a.v[i]); }
  friend UQ_FN Mask operator<(Pack a, Pack b) { UQ_EACH(Mask, a.v[i] < b.v[i]); }
  friend UQ_FN Mask operator<=(Pack a, Pack b) { UQ_EACH(Mask, a.v[i] <= b.v[i]); }
  friend UQ_FN Mask operator==(Pack a, Pack b) { UQ_EACH(Mask, a.v[i] == b.v[i]); }
  friend UQ_FN Mask operator>(Pack a, Pack b) { return b < a; }
  friend UQ_FN Mask operator>=(Pack a, Pack b) { return b <= a; }
  friend UQ_FN Pack select(Mask m, Pack a, Pack b) { UQ_EACH(Pack, m.v[i] ? a.v[i] : b.v[i]); }
  friend UQ_FN Pack min(Pack a, Pack b) { UQ_EACH(Pack, min(a.v[i], b.v[i])); }
  friend UQ_FN Pack max(Pack a, Pack b) { UQ_EACH(Pack, max(a.v[i], b.v[i])); }
  friend UQ_FN Pack abs(Pack a) { UQ_EACH(Pack, abs(a.v[i])); }
  friend UQ_FN Pack sqrt(Pack a) { UQ_EACH(Pack, sqrt(a.v[i])); }
  friend UQ_FN Pack exp(Pack a) { UQ_EACH(Pack, exp(a.v[i])); }
  friend UQ_FN Pack exp2(Pack a) { UQ_EACH(Pack, exp2(a.v[i])); }
  friend UQ_FN Pack coarse_log(Pack a) { UQ_EACH(Pack, coarse_log(a.v[i])); }
  friend UQ_FN Pack reciprocal(Pack a) { UQ_EACH(Pack, reciprocal(a.v[i])); }
  friend UQ_FN Pack minus_one(Pack a) { UQ_EACH(Pack, minus_one(a.v[i])); }
  friend UQ_FN Pack exact_fma(Pack a, Pack b, Pack c) { UQ_EACH(Pack, exact_fma(a.v[i], b.v[i], c.v[i])); }
  friend UQ_FN Pack split_exponent(Pack a, Pack& e) { UQ_EACH(Pack, split_exponent(a.v[i], e.v[i])); }

  // Pairwise.
  template <class Combine>
  UQ_FN float collapse(Combine combine) const {
    Pack x = *this;
    UQ_UNROLL
    for (int half = N / 2; half > 0; half /= 2) {
      UQ_UNROLL for (int i = 0; i < half; ++i) x.v[i] = combine(x.v[i], x.v[i + half]);
    }
    return x.v[0];
  }
};

#undef UQ_EACH

struct Add {
  static constexpr float kIdentity = 0;
  UQ_FN float operator()(float a, float b) const { return a + b; }
};

struct Max {
  static constexpr float kIdentity = -kInfinity;
  UQ_FN float operator()(float a, float b) const { return max(a, b); }
};

}  // namespace uq
