// The scores of a mixture of Dirichlet heads, or of one head.
//
// The aleatoric and the epistemic part are each summed from terms that do not cancel; total is their sum.
#pragma once

#include "math/gamma.h"
#include "ops/evidence.h"

namespace uq {

// Below a strength of 1, HeadStats::excess holds ψ(S + 1): its -ln S would cancel against each class's -ln α.
struct MixtureUncertainty : MixtureOp<declared::MixtureUncertainty> {
  static constexpr int kMemberSums = 3;

  template <class T>
  using Parts = HeadUncertainty<T>;

  static bool combines_lanes(const Call& call) {
    return MixtureOp::combines_lanes(call) || call.has(kProbs) || (call.has(kGate) && call.has(kEntropy));
  }

  // The -ln p of a class above kConfident would be lost in the rounding of p. The sweep leaves it out, and it
  // is added from `rest`, the sum of the other probabilities, which is 1 if there is no such class.
  static constexpr float kConfident = 0.99f;
  // Where a head and the mean are both above this, their divergence is smaller than its rounding error.
  static constexpr float kCertain = 1 - 1e-6f;

  // -p ln p = -(1 - rest) ln(1 - rest)
  template <class T>
  UQ_FN static T confident_entropy(T rest) {
    return select(rest < 0.5f, rest * (1.0f - rest * (0.5f + rest * (1 / 6.0f))), 0.0f);
  }

  // Its epistemic share is the derivative of -digamma_excess with respect to ln x, halfway from α to S.
  template <class T>
  UQ_FN static Parts<T> confident_parts(T rest, const HeadStats<T>& head) {
    const T entropy = confident_entropy(rest);
    const T epistemic = -entropy * digamma_excess_grad_log(divide(1.0f - 0.5f * rest, head.inv_strength));
    return {entropy - epistemic, epistemic};
  }

  // Splits a class's -ln p into ψ(S + 1) - ψ(α + 1) and the rest. Their means under p are a head's parts.
  template <class Pack, class Scalar>
  UQ_FN static Parts<Pack> split_neg_log_p(Pack alpha, const HeadStats<Scalar>& head) {
    const Pack neg_log_p = -finite_log(alpha * head.inv_strength),
               epistemic = digamma_excess(alpha) - head.excess;
    const auto weak = head.inv_strength > 1.0f;
    if (!any(weak)) return {neg_log_p - epistemic, epistemic};
    const Pack aleatoric = head.excess - digamma_above_one(alpha);
    return {select(weak, aleatoric, neg_log_p - epistemic), select(weak, neg_log_p - aleatoric, epistemic)};
  }

  template <class Row, class At>
  UQ_FN static auto mean_probability(Row& row, const Heads<Row, true>& heads, const At& at) {
    return sum_members<typename Row::Pack>(row.call.members, [&](int k) {
      const auto head = restore<HeadStats>(row, head_stats_at(k));
      const auto alpha = row.cache_in_tile(
          k, [&] { return row.from_row_cache(at, k, [&] { return heads.load(at, k).alpha; }); });
      return alpha * head.inv_strength * head.weight;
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
            row.cache_in_row(at, k, alpha);
            strength.add(at, alpha);
            if (gate.present) gated.add(at, alpha * gate.load(at));
          },
          strength, gated);
      const Scalar s = strength.value + propagate_nan(strength.value), weight = weights[k],
                   inverse = reciprocal(s);
      Scalar excess = digamma_excess(s);
      if (any(inverse > 1.0f)) excess = select(inverse > 1.0f, digamma_above_one(s), excess);
      save(row, head_stats_at(k), HeadStats<Scalar>{weight, inverse, excess, digamma_excess_grad_log(s)});
      mean_strength.add(weight * s);
      mean_gated.add(weight * (gated.value * inverse));
    }
    row.barrier();
    const Scalar inv_gated =
        gate.present ? reciprocal(mean_gated.value()) + propagate_nan(mean_gated.value()) : 1.0f;
    const Scalar nan_or_zero = propagate_nan(inv_gated) + propagate_nan(mean_strength.value());
    return UncertaintyStats<Scalar>{inv_gated + nan_or_zero, 0.0f, mean_strength.value() + nan_or_zero};
  }

  // Probabilities this close to the largest may owe their order to the clip or to rounding.
  static constexpr float kTied = 1 - 5e-7f;

  // Among those classes, the first with the largest Σ w e^u / S: the evidence, unclipped and without the
  // prior. It is kept as a logarithm, which for one head is the logit.
  template <class Row, class Scalar>
  UQ_FN static Scalar break_tie(Row& row, const Heads<Row, true>& heads, const Gate<Row>& gate,
                                Scalar inv_gated, Scalar least_tied) {
    using Pack = typename Row::Pack;
    constexpr float kFar = 1e30f;
    Argmax<Row> top;
    row.sweep([&](const auto& at) UQ_INLINE {
      Pack largest = -2 * kFar, sum = 0.0f;
      UQ_ROLLED
      for (int k = 0; k < row.call.members; ++k) {
        const auto head = restore<HeadStats>(row, head_stats_at(k));
        const Pack logit = heads.load(at, k).logit;
        Pack term = select(logit == -kInfinity, -kFar, clamp(heads.scaled(logit, k), -kFar, kFar));
        if (row.call.members > 1) {
          term = select(head.weight > 0.0f, term + finite_log(head.weight * head.inv_strength), -kFar);
        }
        const Pack decay = exp(max(kUnderflow, -abs(term - largest)));
        sum = select(term > largest, sum * decay + 1.0f, sum + decay);
        largest = max(largest, term);
      }
      const Pack q = mean_probability(row, heads, at) * gate.load(at) * inv_gated;
      top.add(at, select(q >= least_tied, largest + finite_log(sum), -kInfinity));
    });
    top.finish(row);
    return top.index;
  }

  template <class Row>
  UQ_FN static void forward(Row& row) {
    using Scalar = typename Row::Scalar;
    const auto heads = Heads<Row, true>::read(row, row.options().center);
    const Gate<Row> gate(row, kGate);
    const auto probs = row.open(kProbs);
    auto stats = measure_heads(row, heads, gate);

    typename Row::MemberSums aleatoric(row, 0), epistemic(row, 1), rest(row, 2);
    aleatoric.clear();
    epistemic.clear();
    rest.clear();
    Sum<Row> gated_entropy, gated_rest;
    Argmax<Row> top;
    typename Row::Pack runner_up = -kInfinity;  // in each lane
    row.sweep(
        [&](const auto& at) {
          const auto mean = mean_probability(row, heads, at), inv_mean = reciprocal(max(kTiny, mean));
          for (int k = 0; k < row.call.members; ++k) {
            const auto head = restore<HeadStats>(row, head_stats_at(k));
            const auto alpha = row.from_tile_cache(k, [&] { return heads.load(at, k).alpha; });
            const auto p = alpha * head.inv_strength;
            const auto parts = split_neg_log_p(alpha, head);
            const auto p_rest = select(p > kConfident, 0.0f, p);
            auto information = p_rest * parts.epistemic;
            if (row.call.members > 1) {
              information = information + select(min(p, mean) > kCertain, 0.0f, mean) * phi(p * inv_mean);
            }
            rest.add(at, k, p_rest);
            aleatoric.add(at, k, p_rest * parts.aleatoric);
            epistemic.add(at, k, information);
          }
          const auto q = mean * gate.load(at) * stats.inv_gated;
          runner_up = max(runner_up, min(top.best, at.only(q, -kInfinity)));
          top.add(at, q);
          if (gate.present) {
            const auto q_rest = select(q > kConfident, 0.0f, q);
            gated_entropy.add(at, -q_rest * finite_log(q));
            gated_rest.add(at, q_rest);
          }
          if (row.has(kProbs)) at.store(probs, 0, min(1.0f, q));
        },
        gated_entropy, gated_rest);
    top.finish(row);
    aleatoric.finish();
    epistemic.finish();
    rest.finish();

    Compensated<Scalar> mean_aleatoric, mean_epistemic;
    for (int k = 0; k < row.call.members; ++k) {
      const auto head = restore<HeadStats>(row, head_stats_at(k));
      Parts<Scalar> parts{aleatoric[k], epistemic[k]};
      if (any(rest[k] < 0.5f)) {
        const auto confident = confident_parts(rest[k], head);
        parts = {parts.aleatoric + confident.aleatoric, parts.epistemic + confident.epistemic};
      }
      save(row, head_uncertainty_at(k), parts);
      mean_aleatoric.add(head.weight * parts.aleatoric);
      mean_epistemic.add(head.weight * parts.epistemic);
    }
    const Scalar nan_or_zero = propagate_nan(stats.strength);
    const float most = row.call.options.log_classes;
    const Parts<Scalar> parts{clamp(mean_aleatoric.value() + nan_or_zero, 0, most),
                              clamp(mean_epistemic.value() + nan_or_zero, 0, most)};
    const Scalar total = min(most, parts.aleatoric + parts.epistemic);
    stats.entropy =
        gate.present ? clamp(gated_entropy.value + confident_entropy(gated_rest.value), 0, most) : total;
    save(row, 0, stats);
    row.put(kConfidence, min(1.0f, top.value + nan_or_zero));
    row.put(kEntropy, stats.entropy);
    row.put(kTotal, total);
    row.put(kAleatoric, parts.aleatoric);
    row.put(kEpistemic, parts.epistemic);
    row.put(kStrength, stats.strength);
    // Only negative evidence makes it more than 1.
    const Scalar vacuity = divide(float(row.call.classes) * heads.prior, stats.strength);
    row.put(kVacuity, row.options().activation == Activation::kIdentity ? vacuity : min(1.0f, vacuity));

    const Scalar least_tied = kTied * top.value;
    const bool tied =
        row.any(row.max(select(top.best_index == top.index, runner_up, top.best)) >= least_tied);
    row.put_index(kPrediction, tied ? break_tie(row, heads, gate, stats.inv_gated, least_tied) : top.index);
  }

  // The gradient of `entropy` and `probs` with respect to a class's gated probability g, before that is
  // normalised to q = g / Σ g. With ∂L/∂q = grad_probs - grad_entropy ln q, it is (∂L/∂q - Σ q ∂L/∂q) / Σ g.
  template <class Row>
  struct GatedGradient {
    using Scalar = typename Row::Scalar;
    typename Row::Stream grad_probs;
    Scalar grad_entropy, inv_gated, baseline;
    bool has_probs, active;

    UQ_FN GatedGradient(Row& row, const Heads<Row, true>& heads, const Gate<Row>& gate,
                        const UncertaintyStats<Scalar>& stats)
        : grad_probs(row.open(kProbs)),
          grad_entropy(gate.present ? row.get(kEntropy, 0) : 0.0f),
          inv_gated(stats.inv_gated),
          baseline(grad_entropy * stats.entropy),
          has_probs(row.has(kProbs)),
          active(has_probs || (gate.present && row.has(kEntropy))) {
      if (!has_probs) return;
      Sum<Row> mean;
      row.sweep(
          [&](const auto& at) {
            mean.add(at,
                     mean_probability(row, heads, at) * gate.load(at) * inv_gated * at.load(grad_probs, 0));
          },
          mean);
      baseline = baseline + mean.value;
    }

    template <class At, class Pack>
    UQ_FN Pack operator()(const At& at, Pack gated) const {
      if (!active) return 0.0f;
      const Pack direct = has_probs ? at.load(grad_probs, 0) : 0.0f;
      const Pack grad_q = select(gated == 0.0f, direct, direct - grad_entropy * log(gated * inv_gated));
      return (grad_q - baseline) * inv_gated;
    }
  };

  template <class Row>
  UQ_FN static void backward(Row& row) {
    using Scalar = typename Row::Scalar;
    const auto heads = Heads<Row, true>::restored(row, row.options().center);
    const Gate<Row> gate(row, kGate);
    const auto grad_gate = row.open(gradient(kGate));
    const auto stats = restore<UncertaintyStats>(row, 0);
    const Scalar grad_total = row.get(kTotal, 0) + (gate.present ? 0.0f : row.get(kEntropy, 0));
    const Parts<Scalar> grad{grad_total + row.get(kAleatoric, 0), grad_total + row.get(kEpistemic, 0)};
    const Scalar grad_prior = divide(row.get(kVacuity, 0) * float(row.call.classes), stats.strength);
    const Scalar grad_strength = row.get(kStrength, 0) - grad_prior * divide(heads.prior, stats.strength);

    const GatedGradient<Row> gated_gradient(row, heads, gate, stats);
    typename Row::MemberSums gated_baseline(row, 1);
    if (gated_gradient.active) {
      gated_baseline.clear();
      row.sweep([&](const auto& at) {
        const auto factor = gate.load(at);
        const auto grad_mean = factor * gated_gradient(at, mean_probability(row, heads, at) * factor);
        for (int k = 0; k < row.call.members; ++k) {
          const auto alpha = row.from_tile_cache(k, [&] { return heads.load(at, k).alpha; });
          gated_baseline.add(at, k,
                             alpha * restore<HeadStats>(row, head_stats_at(k)).inv_strength * grad_mean);
        }
      });
      gated_baseline.finish();
    }
    // Normalising p takes a head's mean gradient off its classes. That mean is also the gradient with respect
    // to the head's weight.
    const auto baseline = [&](int k) UQ_INLINE {
      const auto parts = restore<HeadUncertainty>(row, head_uncertainty_at(k));
      const Scalar ungated = grad.aleatoric * parts.aleatoric + grad.epistemic * parts.epistemic;
      return gated_gradient.active ? ungated + gated_baseline[k] : ungated;
    };

    // Each part is a mean under p of the classes' terms from split_neg_log_p. Through p it has the gradient
    // α ∂/∂α = p (term - baseline). The terms themselves add ∓ p bend, which cancels in their sum.
    HeadGradients<Row, true> gradients(row, heads, ValidMask<Row>::always());
    const auto step = [&](const auto& at) UQ_INLINE {
      const auto mean = mean_probability(row, heads, at), inv_mean = reciprocal(max(kTiny, mean));
      const auto factor = gate.load(at), grad_gated = gated_gradient(at, mean * factor);
      if (row.has(gradient(kGate))) at.store(grad_gate, 0, grad_gated * mean + propagate_nan(grad_prior));
      for (int k = 0; k < row.call.members; ++k) {
        const auto head = restore<HeadStats>(row, head_stats_at(k));
        const auto evidence = heads.load(at, k);
        const auto p = evidence.alpha * head.inv_strength;
        auto parts = split_neg_log_p(evidence.alpha, head);
        if (row.call.members > 1) parts.epistemic = parts.epistemic + finite_log(p * inv_mean);
        const auto bend = digamma_excess_grad_log(evidence.alpha) - head.excess_grad_log;
        const auto grad_p =
            grad.aleatoric * (parts.aleatoric - bend) + grad.epistemic * (parts.epistemic + bend);
        const auto grad_log_alpha =
            p * (grad_p + grad_gated * factor - baseline(k)) + grad_strength * evidence.alpha;
        gradients.add(at, k, evidence, head.weight * grad_log_alpha);
      }
    };
    gradients.sweep(step, grad_prior);

    if (!row.has(gradient(kWeights))) return;
    const Weights<Row> weights(row, kWeights);
    const Scalar mean =
        sum_members<Scalar>(row.call.members, [&](int k) { return weights[k] * baseline(k); });
    for (int k = 0; k < row.call.members; ++k) {
      const Scalar strength = reciprocal(restore<HeadStats>(row, head_stats_at(k)).inv_strength);
      const Scalar grad_weight = (baseline(k) - mean) + grad_strength * (strength - stats.strength);
      row.put(gradient(kWeights), grad_weight * weights.inv_sum, k);
    }
  }
};

}  // namespace uq
