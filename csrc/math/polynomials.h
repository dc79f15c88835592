// Written by tools/fit_polynomials.py; do not edit.
#pragma once

#include "math/portability.h"

namespace uq {

// (2^x - 1) / x on [-0.5, 0.5], within 5e-07
template <class T>
UQ_FN T exp2_tail(T x) {
  T y = 1.3390867e-03f;
  y = y * x + 9.666374e-03f;
  y = y * x + 5.550357e-02f;
  y = y * x + 2.4022348e-01f;
  y = y * x + 6.931472e-01f;
  return y;
}

// (ln(1 + x) - x) / x^2 on [-0.293, 0.415], within 4e-07
template <class T>
UQ_FN T log_tail(T x) {
  T y = 8.987247e-02f;
  y = y * x - 1.4255014e-01f;
  y = y * x + 1.4809945e-01f;
  y = y * x - 1.6575435e-01f;
  y = y * x + 1.9972901e-01f;
  y = y * x - 2.5001597e-01f;
  y = y * x + 3.3333662e-01f;
  y = y * x - 4.9999994e-01f;
  return y;
}

// (ln(1 + x) - x) / x^2 on [-0.293, 0.415], within 2.5e-06
template <class T>
UQ_FN T ratio_log_tail(T x) {
  T y = -1.041746e-01f;
  y = y * x + 1.6078603e-01f;
  y = y * x - 1.7105171e-01f;
  y = y * x + 1.991839e-01f;
  y = y * x - 2.4983312e-01f;
  y = y * x + 3.333435e-01f;
  y = y * x - 5.000009e-01f;
  return y;
}

// (ln(1 + x) - x) / x^2 on [-0.25, 0.25], within 1.5e-06
template <class T>
UQ_FN T short_log_tail(T x) {
  T y = 1.5586036e-01f;
  y = y * x - 1.791094e-01f;
  y = y * x + 1.9958451e-01f;
  y = y * x - 2.4970256e-01f;
  y = y * x + 3.3333662e-01f;
  y = y * x - 5.00001e-01f;
  return y;
}

// ln(1 + x) / x on [0, 1], within 5e-08
template <class T>
UQ_FN T log1p_tail(T x) {
  T y = 5.253458e-03f;
  y = y * x - 2.9588507e-02f;
  y = y * x + 7.836167e-02f;
  y = y * x - 1.367477e-01f;
  y = y * x + 1.911143e-01f;
  y = y * x - 2.484437e-01f;
  y = y * x + 3.331927e-01f;
  y = y * x - 4.9999502e-01f;
  y = y * x + 1.0e+00f;
  return y;
}

// h(x) - 1 / x - ln(x) on [0, 1], within 1.5e-07
template <class T>
UQ_FN T h_below_one(T x) {
  T y = -4.434587e-02f;
  y = y * x + 2.6383796e-01f;
  y = y * x - 7.245617e-01f;
  y = y * x + 1.2582742e+00f;
  y = y * x - 1.631001e+00f;
  y = y * x + 1.7981204e+00f;
  y = y * x - 1.8766304e+00f;
  y = y * x + 2.0240102e+00f;
  y = y * x - 2.6449194e+00f;
  y = y * x + 5.772156e-01f;
  return y;
}

// psi(1 + x) on [0, 1], within 5e-08
template <class T>
UQ_FN T digamma_above_one(T x) {
  T y = 2.4003005e-02f;
  y = y * x - 1.431167e-01f;
  y = y * x + 3.944149e-01f;
  y = y * x - 6.889736e-01f;
  y = y * x + 9.018467e-01f;
  y = y * x - 1.0098566e+00f;
  y = y * x + 1.0785375e+00f;
  y = y * x - 1.2017814e+00f;
  y = y * x + 1.6449262e+00f;
  y = y * x - 5.772156e-01f;
  return y;
}

// psi'(1 + x) on [0, 1], within 1.5e-07
template <class T>
UQ_FN T trigamma_above_one(T x) {
  T y = 1.2840189e-01f;
  y = y * x - 8.123934e-01f;
  y = y * x + 2.35505e+00f;
  y = y * x - 4.2303214e+00f;
  y = y * x + 5.4455004e+00f;
  y = y * x - 5.590049e+00f;
  y = y * x + 4.999245e+00f;
  y = y * x - 4.1377044e+00f;
  y = y * x + 3.2463703e+00f;
  y = y * x - 2.4040997e+00f;
  y = y * x + 1.644934e+00f;
  return y;
}

// h(1 / x) - ln(x) / 2 on [0, 1], within 8e-08
template <class T>
UQ_FN T h_tail(T x) {
  T y = -1.0099398e-03f;
  y = y * x + 3.3058266e-03f;
  y = y * x - 1.07865e-03f;
  y = y * x - 1.0613211e-02f;
  y = y * x + 1.1745701e-02f;
  y = y * x + 8.325155e-02f;
  y = y * x + 3.3333725e-01f;
  y = y * x - 4.1893858e-01f;
  return y;
}

// -(psi(1 / x) + ln(x) + x / 2) / x^2 on [0, 1], within 3e-08
template <class T>
UQ_FN T digamma_tail(T x) {
  T y = -2.8892772e-04f;
  y = y * x + 1.8866664e-03f;
  y = y * x - 4.9373237e-03f;
  y = y * x + 5.935221e-03f;
  y = y * x - 4.2374755e-04f;
  y = y * x - 8.287648e-03f;
  y = y * x - 1.917667e-06f;
  y = y * x + 8.333334e-02f;
  return y;
}

// (psi'(1 / x) - x - x^2 / 2) / x^3 on [0, 1], within 1e-07
template <class T>
UQ_FN T trigamma_tail(T x) {
  T y = -3.2381776e-03f;
  y = y * x + 1.7166274e-02f;
  y = y * x - 3.7192307e-02f;
  y = y * x + 3.7255727e-02f;
  y = y * x - 2.641956e-03f;
  y = y * x - 3.3072107e-02f;
  y = y * x - 1.01131545e-05f;
  y = y * x + 1.6666673e-01f;
  return y;
}

// ln(Gamma(1 / x) / Gamma(1 / x + 1 / 2)) - ln(x) / 2 on [0, 1], within 1e-07
template <class T>
UQ_FN T log_gamma_gap_tail(T x) {
  T y = -2.945384e-04f;
  y = y * x + 7.4483023e-04f;
  y = y * x + 7.9572113e-04f;
  y = y * x - 5.5124247e-03f;
  y = y * x + 5.1830903e-05f;
  y = y * x + 1.2499676e-01f;
  y = y * x + 3.2874226e-08f;
  return y;
}

// (psi(1 / x + 1 / 2) - psi(1 / x)) / x on [0, 1], within 1e-07
template <class T>
UQ_FN T digamma_gap_tail(T x) {
  T y = 1.4192093e-03f;
  y = y * x - 5.93445e-03f;
  y = y * x + 8.354059e-03f;
  y = y * x + 7.7614124e-04f;
  y = y * x - 1.5957419e-02f;
  y = y * x + 5.076988e-05f;
  y = y * x + 1.24997325e-01f;
  y = y * x + 5.0e-01f;
  return y;
}

}  // namespace uq
