// A few values of a lane type T (a float on the GPU, a register on the CPU) as one lane type. Working on
// them side by side hides the latency of the long polynomials, and spreads the cost of each branch.
#pragma once

#include "math/portability.h"

namespace uq {

#define UQ_EACH(Result, expression)                               \
  Result result;                                                  \
  UQ_UNROLL for (int i = 0; i < N; ++i) result.v[i] = expression; \
  return result

template <class T, int N>
struct Pack {
  using Condition = decltype(T() < T());
  T v[N];

  struct Mask {
    Condition v[N];

    Mask() = default;
    UQ_FN Mask(Condition all) { UQ_UNROLL for (int i = 0; i < N; ++i) v[i] = all; }
    friend UQ_FN Mask operator!(Mask a) { UQ_EACH(Mask, !a.v[i]); }
    friend UQ_FN bool any(Mask a) {
      UQ_UNROLL for (int i = 1; i < N; ++i) a.v[0] = a.v[0] | a.v[i];
      return any(a.v[0]);
    }
  };

  Pack() = default;
  template <class Single, class = decltype(T(*static_cast<Single*>(nullptr)))>
  UQ_FN Pack(Single all) {
    UQ_UNROLL for (int i = 0; i < N; ++i) v[i] = all;
  }

  friend UQ_FN Pack operator+(Pack a, Pack b) { UQ_EACH(Pack, a.v[i] + b.v[i]); }
  friend UQ_FN Pack operator-(Pack a, Pack b) { UQ_EACH(Pack, a.v[i] - b.v[i]); }
  friend UQ_FN Pack operator*(Pack a, Pack b) { UQ_EACH(Pack, a.v[i] * b.v[i]); }
  friend UQ_FN Pack operator-(Pack a) { UQ_EACH(Pack, -a.v[i]); }
  friend UQ_FN Mask operator<(Pack a, Pack b) { UQ_EACH(Mask, a.v[i] < b.v[i]); }
  friend UQ_FN Mask operator<=(Pack a, Pack b) { UQ_EACH(Mask, a.v[i] <= b.v[i]); }
  friend UQ_FN Mask operator==(Pack a, Pack b) { UQ_EACH(Mask, a.v[i] == b.v[i]); }
  friend UQ_FN Mask operator>(Pack a, Pack b) { return b < a; }
  friend UQ_FN Mask operator>=(Pack a, Pack b) { return b <= a; }
  friend UQ_FN Pack select(Mask m, Pack a, Pack b) { UQ_EACH(Pack, select(m.v[i], a.v[i], b.v[i])); }
  friend UQ_FN Pack min(Pack a, Pack b) { UQ_EACH(Pack, min(a.v[i], b.v[i])); }
  friend UQ_FN Pack max(Pack a, Pack b) { UQ_EACH(Pack, max(a.v[i], b.v[i])); }
  friend UQ_FN Pack abs(Pack a) { UQ_EACH(Pack, abs(a.v[i])); }
  friend UQ_FN Pack sqrt(Pack a) { UQ_EACH(Pack, sqrt(a.v[i])); }
  friend UQ_FN Pack round(Pack a) { UQ_EACH(Pack, round(a.v[i])); }
  friend UQ_FN Pack ldexp(Pack a, Pack n) { UQ_EACH(Pack, ldexp(a.v[i], n.v[i])); }
  friend UQ_FN Pack reciprocal(Pack a) { UQ_EACH(Pack, reciprocal(a.v[i])); }
  friend UQ_FN Pack minus_one(Pack a) { UQ_EACH(Pack, minus_one(a.v[i])); }
  friend UQ_FN Pack exact_fma(Pack a, Pack b, Pack c) { UQ_EACH(Pack, exact_fma(a.v[i], b.v[i], c.v[i])); }
  friend UQ_FN Pack split_exponent(Pack a, Pack& e) { UQ_EACH(Pack, split_exponent(a.v[i], e.v[i])); }

  template <class Element>
  UQ_FN static Pack generate(Element element) {
    UQ_EACH(Pack, element(i));
  }

  // Pairwise.
  template <class Combine>
  UQ_FN T collapse(Combine combine) const {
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
  template <class T>
  UQ_FN T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  static constexpr float kIdentity = -kInfinity;
  template <class T>
  UQ_FN T operator()(T a, T b) const {
    return max(a, b);
  }
};

}  // namespace uq
