// The scores of a mixture of Dirichlet heads, or of one head.
//
// The aleatoric and the epistemic part are each summed from terms that do not cancel; total is their sum.
#pragma once

#include "math/gamma.h"
#include "ops/evidence.h"

namespace uq {

struct MixtureUncertainty : EvidenceOp {
  static constexpr const char* kName = "mixture_uncertainty";
  enum { kWeights = kMemberScale + 1, kGate };
  enum { kPrediction = kFirstOutput, kConfidence, kEntropy, kTotal, kAleatoric, kEpistemic, kStrength };
  enum { kVacuity = kStrength + 1, kProbs };

  template <class T>
  struct Saved {
    T inverse_gated, entropy, strength;
  };
  // Below a strength of 1, `excess` holds ψ(S + 1): its -ln S would cancel against each class's -ln α.
  template <class T>
  struct Head {
    T weight, inverse_strength, excess, excess_slope;
  };
  template <class T>
  struct Parts {
    T aleatoric, epistemic;
  };
  static constexpr int kRowSlots = kSlotsOf<Saved>, kMemberSlots = kSlotsOf<Head> + kSlotsOf<Parts>;
  static constexpr int kTallies = 2;
  UQ_FN static int head_slot(int k) { return kRowSlots + k * kMemberSlots; }
  UQ_FN static int parts_slot(int k) { return head_slot(k) + kSlotsOf<Head>; }

  // Splits a class's -ln p into ψ(S + 1) - ψ(α + 1) and the rest. Their means under p are a head's parts.
  template <class Pack, class Scalar>
  UQ_FN static Parts<Pack> split_surprise(Pack alpha, const Head<Scalar>& head) {
    const Pack surprise = -log(alpha * head.inverse_strength),
               epistemic = digamma_excess(alpha) - head.excess;
    const auto weak = head.inverse_strength > 1.0f;
    if (!any(weak)) return {surprise - epistemic, epistemic};
    const Pack aleatoric = head.excess - digamma_above_one(alpha);
    return {select(weak, aleatoric, surprise - epistemic), select(weak, surprise - aleatoric, epistemic)};
  }

  template <class Row, class At>
  UQ_FN static auto mean_probability(Row& row, const Heads<Row, true>& heads, const At& at) {
    return sum_members<typename Row::Pack>(row.call.members, [&](int k) {
      const auto head = restore<Head>(row, head_slot(k));
      const auto alpha =
          row.remember(k, [&] { return row.reuse(at, k, [&] { return heads.load(at, k).alpha; }); });
      return alpha * head.inverse_strength * head.weight;
    });
  }

  template <class Row>
  UQ_FN static auto measure_heads(Row& row, const Heads<Row, true>& heads, const Gate<Row>& gate) {
    using Scalar = typename Row::Scalar;
    const Weights<Row> weights(row, kWeights);
    Compensated<Scalar> mean_strength, mean_gated;
    for (int k = 0; k < row.call.members; ++k) {
      Sum<Row> strength, gated;
      row.sweep(
          [&](const auto& at) {
            const auto alpha = heads.load(at, k).alpha;
            row.keep(at, k, alpha);
            strength.add(at, alpha);
            if (gate.present) gated.add(at, alpha * gate.load(at));
          },
          strength, gated);
      const Scalar s = strength.value + taint(strength.value), weight = weights[k], inverse = 1.0f / s;
      Scalar excess = digamma_excess(s);
      if (any(inverse > 1.0f)) excess = select(inverse > 1.0f, digamma_above_one(s), excess);
      save(row, head_slot(k), Head<Scalar>{weight, inverse, excess, digamma_excess_slope(s)});
      mean_strength.add(weight * s);
      mean_gated.add(weight * (gated.value * inverse));
    }
    row.publish();
    const Scalar inverse_gated = gate.present ? 1.0f / mean_gated.value() + taint(mean_gated.value()) : 1.0f;
    const Scalar fault = taint(inverse_gated) + taint(mean_strength.value());
    return Saved<Scalar>{inverse_gated + fault, 0.0f, mean_strength.value() + fault};
  }

  template <class Row>
  UQ_FN static void forward(Row& row) {
    using Scalar = typename Row::Scalar;
    const Heads<Row, true> heads(row);
    const Gate<Row> gate(row, kGate);
    const auto probs = row.open(kProbs);
    auto saved = measure_heads(row, heads, gate);

    typename Row::Tally aleatoric(row, 0), epistemic(row, 1);
    aleatoric.clear();
    epistemic.clear();
    Sum<Row> gated_entropy;
    Argmax<Row> top;
    row.sweep(
        [&](const auto& at) {
          const auto mean = mean_probability(row, heads, at), inverse_mean = reciprocal(max(kTiny, mean));
          for (int k = 0; k < row.call.members; ++k) {
            const auto head = restore<Head>(row, head_slot(k));
            const auto alpha = row.recall(k, [&] { return heads.load(at, k).alpha; });
            const auto p = alpha * head.inverse_strength;
            const auto parts = split_surprise(alpha, head);
            auto information = p * parts.epistemic;
            if (row.call.members > 1) information = information + mean * phi(p * inverse_mean);
            aleatoric.add(at, k, p * parts.aleatoric);
            epistemic.add(at, k, information);
          }
          const auto q = mean * gate.load(at) * saved.inverse_gated;
          top.add(at, q);
          if (gate.present) gated_entropy.add(at, -q * log(q));
          if (row.has(kProbs)) at.store(probs, 0, q);
        },
        gated_entropy);
    top.finish(row);
    aleatoric.finish();
    epistemic.finish();

    Compensated<Scalar> mean_aleatoric, mean_epistemic;
    for (int k = 0; k < row.call.members; ++k) {
      const Scalar weight = restore<Head>(row, head_slot(k)).weight;
      save(row, parts_slot(k), Parts<Scalar>{aleatoric[k], epistemic[k]});
      mean_aleatoric.add(weight * aleatoric[k]);
      mean_epistemic.add(weight * epistemic[k]);
    }
    const Scalar fault = taint(saved.strength);
    const Parts<Scalar> parts{max(0.0f, mean_aleatoric.value() + fault),
                              max(0.0f, mean_epistemic.value() + fault)};
    const Scalar total = parts.aleatoric + parts.epistemic;
    saved.entropy = gate.present ? max(0.0f, gated_entropy.value) : total;
    save(row, 0, saved);
    row.put_index(kPrediction, top.index);
    row.put(kConfidence, min(1.0f, top.value + fault));
    row.put(kEntropy, saved.entropy);
    row.put(kTotal, total);
    row.put(kAleatoric, parts.aleatoric);
    row.put(kEpistemic, parts.epistemic);
    row.put(kStrength, saved.strength);
    row.put(kVacuity, float(row.call.classes) * heads.prior / saved.strength);
  }

  // The slope of `entropy` and `probs` by a class's gated mass, before that is normalised.
  template <class Row>
  struct GatedSlope {
    using Scalar = typename Row::Scalar;
    typename Row::Stream by_probs;
    Scalar by_entropy, inverse_gated, baseline;
    bool has_probs, active;

    UQ_FN GatedSlope(Row& row, const Heads<Row, true>& heads, const Gate<Row>& gate,
                     const Saved<Scalar>& saved)
        : by_probs(row.open(kProbs)),
          by_entropy(gate.present ? row.get(kEntropy, 0) : 0.0f),
          inverse_gated(saved.inverse_gated),
          baseline(by_entropy * saved.entropy),
          has_probs(row.has(kProbs)),
          active(has_probs || (gate.present && row.has(kEntropy))) {
      if (!has_probs) return;
      Sum<Row> mean;
      row.sweep(
          [&](const auto& at) {
            mean.add(at,
                     mean_probability(row, heads, at) * gate.load(at) * inverse_gated * at.load(by_probs, 0));
          },
          mean);
      baseline = baseline + mean.value;
    }

    template <class At, class Pack>
    UQ_FN Pack operator()(const At& at, Pack mass) const {
      if (!active) return 0.0f;
      const Pack direct = has_probs ? at.load(by_probs, 0) : 0.0f;
      const Pack by_q = select(mass == 0.0f, direct, direct - by_entropy * log(mass * inverse_gated));
      return (by_q - baseline) * inverse_gated;
    }
  };

  template <class Row>
  UQ_FN static void backward(Row& row) {
    using Scalar = typename Row::Scalar;
    const Heads<Row, true> heads(row);
    const Gate<Row> gate(row, kGate);
    const auto by_gate = row.open(gradient(kGate));
    const auto saved = restore<Saved>(row, 0);
    const Scalar by_total = row.get(kTotal, 0) + (gate.present ? 0.0f : row.get(kEntropy, 0));
    const Parts<Scalar> by{by_total + row.get(kAleatoric, 0), by_total + row.get(kEpistemic, 0)};
    const Scalar by_prior = row.get(kVacuity, 0) * float(row.call.classes) / saved.strength;
    const Scalar by_strength = row.get(kStrength, 0) - by_prior * (heads.prior / saved.strength);

    const GatedSlope<Row> gated_slope(row, heads, gate, saved);
    typename Row::Tally gated_baseline(row, 1);
    if (gated_slope.active) {
      gated_baseline.clear();
      row.sweep([&](const auto& at) {
        const auto factor = gate.load(at);
        const auto by_mean = factor * gated_slope(at, mean_probability(row, heads, at) * factor);
        for (int k = 0; k < row.call.members; ++k) {
          const auto alpha = row.recall(k, [&] { return heads.load(at, k).alpha; });
          gated_baseline.add(at, k, alpha * restore<Head>(row, head_slot(k)).inverse_strength * by_mean);
        }
      });
      gated_baseline.finish();
    }
    // Normalising p takes each head's mean slope off its classes; it is also the slope by the head's weight.
    const auto baseline = [&](int k) UQ_INLINE {
      const auto parts = restore<Parts>(row, parts_slot(k));
      const Scalar ungated = by.aleatoric * parts.aleatoric + by.epistemic * parts.epistemic;
      return gated_slope.active ? ungated + gated_baseline[k] : ungated;
    };

    HeadGradients<Row, true> gradients(row, heads, Counted<Row>::always());
    const auto step = [&](const auto& at) UQ_INLINE {
      const auto mean = mean_probability(row, heads, at), inverse_mean = reciprocal(max(kTiny, mean));
      const auto factor = gate.load(at), by_mass = gated_slope(at, mean * factor);
      if (row.has(gradient(kGate))) at.store(by_gate, 0, by_mass * mean + taint(by_prior));
      for (int k = 0; k < row.call.members; ++k) {
        const auto head = restore<Head>(row, head_slot(k));
        const auto evidence = heads.load(at, k);
        const auto p = evidence.alpha * head.inverse_strength;
        auto parts = split_surprise(evidence.alpha, head);
        if (row.call.members > 1) parts.epistemic = parts.epistemic + log(p * inverse_mean);
        const auto bend = digamma_excess_slope(evidence.alpha) - head.excess_slope;
        const auto slope = by.aleatoric * (parts.aleatoric - bend) + by.epistemic * (parts.epistemic + bend);
        const auto pull = p * (slope + by_mass * factor - baseline(k)) + by_strength * evidence.alpha;
        gradients.add(at, k, evidence, head.weight * pull);
      }
    };
    gradients.sweep(step, by_prior);

    if (!row.has(gradient(kWeights))) return;
    const Weights<Row> weights(row, kWeights);
    const Scalar mean =
        sum_members<Scalar>(row.call.members, [&](int k) { return weights[k] * baseline(k); });
    for (int k = 0; k < row.call.members; ++k) {
      const Scalar strength = 1.0f / restore<Head>(row, head_slot(k)).inverse_strength;
      const Scalar slope = (baseline(k) - mean) + by_strength * (strength - saved.strength);
      row.put(gradient(kWeights), slope * weights.inverse_sum, k);
    }
  }
};

}  // namespace uq
