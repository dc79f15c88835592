// Entropy, the Jensen-Shannon divergence and the decomposition of an ensemble's uncertainty.
#pragma once

#include "ops/softmax.h"

namespace uq {

struct SoftmaxOp : Op {
  enum { kLogits, kTemperature };
};

struct Entropy : SoftmaxOp {
  static constexpr const char* kName = "entropy";
  enum { kEntropy = kFirstOutput };
  static constexpr int kRowSlots = kSlotsOf<Distribution>;

  template <class Row>
  UQ_FN static void forward(Row& row) {
    Distribution<typename Row::Scalar> d;
    row.put(kEntropy, Softmax<Row>(row, kTemperature, true).measure(row, row.open(kLogits), 0, d));
    save(row, 0, d);
  }

  template <class Row>
  UQ_FN static void backward(Row& row) {
    const Softmax<Row> softmax(row, kTemperature, true);
    const auto logits = row.open(kLogits), gradients = row.open(gradient(kLogits));
    const auto d = restore<Distribution>(row, 0);
    const auto factor = row.get(kEntropy, 0) * kLn2 * d.inverse_sum * softmax.inverse_temperature;
    row.sweep([&](const auto& at) {
      const auto [mass, exponent] = softmax.term(at.load(logits, 0), d.peak);
      at.store(gradients, 0, mass * factor * (d.mean_exponent - exponent));
    });
  }
};

// Weighted softmax members and their mean. `Members` says where they are stored: it has count(), each(f),
// sum(f), stream(k) and store_gradient(at, k, value).
template <class Row, class Members>
struct Ensemble {
  using Scalar = typename Row::Scalar;
  using Pack = typename Row::Pack;

  Row& row;
  Members members;
  Softmax<Row> softmax;

  // Each member saves its Distribution, the share of its masses in the mean, and the baseline of its slopes.
  static constexpr int kSlots = kSlotsOf<Distribution> + 2;
  UQ_FN auto distribution(int k) const { return restore<Distribution>(row, k * kSlots); }
  UQ_FN static int share_slot(int k) { return k * kSlots + kSlots - 2; }
  UQ_FN static int baseline_slot(int k) { return k * kSlots + kSlots - 1; }

  template <class At>
  UQ_FN auto mass(const At& at, int k) const {
    return [this, &at, k] { return softmax.term(at.load(members.stream(k), k), distribution(k).peak).mass; };
  }

  // Returns the members' mean entropy.
  template <class Weight>
  UQ_FN Scalar measure_members(Weight weight) {
    Compensated<Scalar> entropy;
    for (int k = 0; k < members.count(); ++k) {
      Distribution<Scalar> d;
      entropy.add(weight(k) * softmax.measure(row, members.stream(k), k, d));
      save(row, k * kSlots, d);
      row.set_slot(share_slot(k), weight(k) * d.inverse_sum);
    }
    row.publish();
    return entropy.value();
  }

  // Returns the JSD, summed from terms none of which is negative, and shows `visit` the mean.
  template <class Weight, class Visit>
  UQ_FN Scalar measure_divergence(Weight weight, Visit visit) {
    typename Row::Tally divergence(row, 0, members.count());
    divergence.clear();
    row.sweep([&](const auto& at) {
      const Pack mean = members.sum([&](int k) {
        return row.remember(k, [&] { return row.reuse(at, k, mass(at, k)); }) * row.slot(share_slot(k));
      });
      const Pack inverse_mean = reciprocal(max(kTiny, mean));
      members.each([&](int k) {
        const Pack p = row.recall(k, mass(at, k)) * distribution(k).inverse_sum;
        divergence.add(at, k, mean * phi(p * inverse_mean));
      });
      visit(at, mean);
    });
    divergence.finish();
    Compensated<Scalar> total;
    for (int k = 0; k < members.count(); ++k) {
      const Scalar shift =
          k == 0 ? 0.0f : coarse_log(distribution(0).inverse_sum / distribution(k).inverse_sum);
      row.set_slot(baseline_slot(k), divergence[k] + shift);
      total.add(weight(k) * divergence[k]);
    }
    return max(0.0f, total.value());
  }

  // The JSD's slope by p is ln(p / mean) less the member's KL. Splitting that logarithm leaves one for each
  // class; taking the mean in units of the first member's peak keeps both parts small where p is not.
  // `add_slopes(at, k, exponent, slope)` adds any further centred slopes. All are over the temperature.
  template <class AddSlopes>
  UQ_FN void backward(Scalar by_divergence, AddSlopes add_slopes) {
    const Scalar unit = 1.0f / distribution(0).inverse_sum;
    by_divergence = by_divergence * softmax.inverse_temperature;
    row.sweep([&](const auto& at) {
      const auto part = [&](int k) { return [&, k] { return mass(at, k)() * row.slot(share_slot(k)); }; };
      const Pack mean = members.sum([&](int k) { return row.remember(k, part(k)); });
      const Pack log_mean = coarse_log(mean * unit + kTiny);
      members.each([&](int k) {
        const Pack x = at.load(members.stream(k), k),
                   exponent = softmax.term(x, distribution(k).peak).exponent;
        const Pack centred = (exponent * kLn2 - log_mean) - row.slot(baseline_slot(k));
        const Pack slope = add_slopes(at, k, exponent, by_divergence * centred);
        members.store_gradient(at, k, softmax.by_input(x, row.recall(k, part(k)) * slope));
      });
    });
  }
};

struct UncertaintyDecomposition : SoftmaxOp {
  static constexpr const char* kName = "uncertainty_decomposition";
  enum { kWeights = kTemperature + 1, kTotal = kFirstOutput, kAleatoric, kEpistemic, kProbs };
  static constexpr int kMemberSlots = kSlotsOf<Distribution> + 2, kTallies = 1;

  template <class Row>
  struct Stacked {
    typename Row::Stream logits, gradients;
    int members;

    UQ_FN int count() const { return members; }
    template <class Visit>
    UQ_FN void each(Visit visit) const {
      for (int k = 0; k < members; ++k) visit(k);
    }
    template <class Term>
    UQ_FN auto sum(Term term) const {
      return sum_members<typename Row::Pack>(members, term);
    }
    UQ_FN const auto& stream(int) const { return logits; }
    template <class At>
    UQ_FN void store_gradient(const At& at, int k, typename Row::Pack value) const {
      at.store(gradients, k, value);
    }
  };

  template <class Row>
  UQ_FN static Ensemble<Row, Stacked<Row>> ensemble_of(Row& row) {
    return {row,
            {row.open(kLogits), row.open(gradient(kLogits)), int(row.call.members)},
            {row, kTemperature, row.call.options.from_logits}};
  }

  template <class Row>
  UQ_FN static void forward(Row& row) {
    auto ensemble = ensemble_of(row);
    const Weights<Row> weights(row, kWeights);
    const auto probs = row.open(kProbs);
    const auto weight = [&](int k) { return weights[k]; };
    const auto aleatoric = ensemble.measure_members(weight);
    const auto epistemic = ensemble.measure_divergence(weight, [&](const auto& at, auto mean) {
      if (row.has(kProbs)) at.store(probs, 0, mean);
    });
    row.put(kTotal, aleatoric + epistemic);
    row.put(kAleatoric, aleatoric);
    row.put(kEpistemic, epistemic);
  }

  template <class Row>
  UQ_FN static void backward(Row& row) {
    auto ensemble = ensemble_of(row);
    const auto by_probs = row.open(kProbs);
    const auto by_total = row.get(kTotal, 0), by_aleatoric = by_total + row.get(kAleatoric, 0);
    typename Row::Tally baseline(row, 0);
    if (row.has(kProbs)) {
      baseline.clear();
      row.sweep([&](const auto& at) {
        const auto upstream = at.load(by_probs, 0);
        for (int k = 0; k < row.call.members; ++k) {
          baseline.add(at, k, upstream * ensemble.mass(at, k)() * ensemble.distribution(k).inverse_sum);
        }
      });
      baseline.finish();
    }
    const auto cooling = ensemble.softmax.inverse_temperature, by_bits = by_aleatoric * kLn2 * cooling;
    ensemble.backward(
        by_total + row.get(kEpistemic, 0), [&](const auto& at, int k, auto exponent, auto slope) {
          if (row.has(kTotal) || row.has(kAleatoric)) {
            slope = slope + by_bits * (ensemble.distribution(k).mean_exponent - exponent);
          }
          return row.has(kProbs) ? slope + cooling * (at.load(by_probs, 0) - baseline[k]) : slope;
        });
  }
};

struct JsDivergence : SoftmaxOp {
  static constexpr const char* kName = "js_divergence";
  enum { kOther = kTemperature + 1, kMask };
  static constexpr int kRowSlots = 2 * UncertaintyDecomposition::kMemberSlots, kTallies = 1,
                       kFixedMembers = 2;

  template <class Row>
  struct Two {
    const Row& row;
    Counted<Row> counted;
    typename Row::Stream p, q, by_p, by_q;

    UQ_FN static constexpr int count() { return kFixedMembers; }
    template <class Visit>
    UQ_FN static void each(Visit visit) {
      visit(0), visit(1);
    }
    template <class Term>
    UQ_FN static auto sum(Term term) {
      return term(0) + term(1);
    }
    UQ_FN auto stream(int k) const { return k == 0 ? p : q; }
    template <class At>
    UQ_FN void store_gradient(const At& at, int k, typename Row::Pack value) const {
      if (k == 0 && row.has(gradient(kLogits))) at.store(by_p, 0, counted.or_zero(value));
      if (k == 1 && row.has(gradient(kOther))) at.store(by_q, 0, counted.or_zero(value));
    }
  };

  template <class Row>
  UQ_FN static Ensemble<Row, Two<Row>> ensemble_of(Row& row) {
    return {row,
            {row, Counted<Row>::by_mask(row, kMask), row.open(kLogits), row.open(kOther),
             row.open(gradient(kLogits)), row.open(gradient(kOther))},
            {row, kTemperature, true}};
  }

  template <class Row>
  UQ_FN static void forward(Row& row) {
    auto ensemble = ensemble_of(row);
    const Options& options = row.call.options;
    const auto weight = [&](int k) { return k == 0 ? options.beta : options.beta_complement; };
    ensemble.measure_members(weight);
    ensemble.members.counted.finish(row, ensemble.measure_divergence(weight, [](const auto&, auto) {}));
  }

  template <class Row>
  UQ_FN static void backward(Row& row) {
    auto ensemble = ensemble_of(row);
    ensemble.backward(ensemble.members.counted.upstream(row),
                      [](const auto&, int, auto, auto slope) { return slope; });
  }
};

using JsdOps = OpList<Entropy, UncertaintyDecomposition, JsDivergence>;

}  // namespace uq
