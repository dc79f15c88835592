// A member's distribution over the classes, from logits or from unnormalised probabilities.
#pragma once

#include "ops/row.h"

namespace uq {

template <class Row>
UQ_FN auto largest_of(Row& row, const typename Row::Stream& stream, int k) {
  Largest<Row> largest;
  row.sweep([&](const auto& at) { largest.add(at, at.load(stream, k)); });
  return largest.finish(row);
}

// The peak and the sum are kept apart: one log-sum-exp would round away the digits of both.
template <class T>
struct Distribution {
  T peak, inverse_sum, mean_exponent;
};

// Each class has a mass 2^exponent, which is 1 at the peak. Subtracting the peak before scaling keeps a
// common offset out of the rounding.
template <class Row>
struct Softmax {
  using Scalar = typename Row::Scalar;
  using Pack = typename Row::Pack;
  Scalar inverse_temperature, factor;
  bool from_logits;

  UQ_FN Softmax(const Row& row, int temperature, bool from_logits) : from_logits(from_logits) {
    const Scalar value = row.get(temperature, 1);
    inverse_temperature = 1.0f / nan_unless(value > 0.0f, value) + taint(value);
    factor = kLog2e * inverse_temperature;
  }

  struct Term {
    Pack mass, exponent;
  };

  UQ_FN Term term(Pack x, Scalar peak) const {
    if (from_logits) return {exp2((x - peak) * factor), max(kUnderflow, (x - peak) * factor)};
    const Pack mass = nan_unless(x >= 0.0f, x) * reciprocal(peak);
    return {mass, log(mass) * kLog2e};
  }

  // The gradient of the stored number from that of its logit.
  UQ_FN Pack by_input(Pack x, Pack by_logit) const {
    return from_logits ? by_logit : by_logit * select(x < kTiny, 0.0f, reciprocal(x));
  }

  // Fills in `d` and returns its entropy.
  UQ_FN Scalar measure(Row& row, const typename Row::Stream& stream, int k, Distribution<Scalar>& d) const {
    d.peak = largest_of(row, stream, k);
    Sum<Row> total, moment;
    row.sweep(
        [&](const auto& at) {
          const auto [mass, exponent] = term(at.load(stream, k), d.peak);
          row.keep(at, k, mass);
          total.add(at, mass);
          moment.add(at, mass * exponent);
        },
        total, moment);
    d.inverse_sum = 1.0f / total.value;
    d.mean_exponent = moment.value * d.inverse_sum;
    return max(0.0f, log(total.value) - kLn2 * d.mean_exponent);
  }
};

}  // namespace uq
