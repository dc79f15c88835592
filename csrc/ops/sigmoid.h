// Entropy and its decomposition where each logit is a Bernoulli distribution of its own.
#pragma once

#include "ops/jsd.h"

namespace uq {

// All follows from the lesser of p and q = 1 - p, which keeps its digits however confident the logit is.
template <class T>
struct Bernoulli {
  T p, q, logit, entropy;
  T slope;  // of p, with respect to the stored number

  template <class Row>
  UQ_FN Bernoulli(const Softmax<Row>& softmax, T x) {
    T lesser, odds, size;  // odds = lesser / (1 - lesser) = e^-size
    if (softmax.from_logits) {
      size = min(-kUnderflow, abs(x * softmax.inv_temperature));
      odds = exp(-size);
      lesser = odds * reciprocal(1.0f + odds);
      slope = lesser * (1.0f - lesser) * softmax.inv_temperature;
    } else {
      lesser = nan_if_negative(min(x, 1.0f - x));
      odds = lesser * reciprocal(1.0f - lesser);
      size = -log(odds);
      slope = select(lesser < kTiny, T(0.0f), 1.0f);
    }
    const auto likely = x > (softmax.from_logits ? 0.0f : 0.5f);
    p = select(likely, 1.0f - lesser, lesser);
    q = select(likely, lesser, 1.0f - lesser);
    logit = select(likely, size, -size);
    entropy = min(kLn2, log1p_below_one(odds) + size * lesser);
  }
};

struct SigmoidEntropy : Op<declared::SigmoidEntropy> {
  static bool combines_lanes(const Call&) { return false; }

  template <class Row>
  UQ_FN static void forward(Row& row) {
    const Softmax<Row> softmax(row, kTemperature, true);
    const auto logits = row.open(kLogits), entropies = row.open(kEntropy);
    row.sweep_members([&](const auto& at, int64_t k) UQ_INLINE {
      at.store(entropies, k, Bernoulli<typename Row::Pack>(softmax, at.load(logits, k)).entropy);
    });
  }

  // ∂H/∂p = -logit
  template <class Row>
  UQ_FN static void backward(Row& row) {
    const Softmax<Row> softmax(row, kTemperature, true);
    const auto logits = row.open(kLogits), upstream = row.open(kEntropy),
               grad_logits = row.open(gradient(kLogits));
    row.sweep_members([&](const auto& at, int64_t k) UQ_INLINE {
      const Bernoulli<typename Row::Pack> x(softmax, at.load(logits, k));
      at.store(grad_logits, k, -at.load(upstream, k) * (x.logit * x.slope));
    });
  }
};

// A row is one logit of every member: the class axis has size 1, and nothing is swept. Saved statistics would
// be as large as the results, so the backward pass finds the mean again.
struct SigmoidDecomposition : Op<declared::SigmoidDecomposition> {
  static bool combines_lanes(const Call&) { return false; }

  template <class Row>
  struct Ensemble {
    using Scalar = typename Row::Scalar;
    const Row& row;
    Softmax<Row> softmax;
    Weights<Row> weights;
    Scalar p, q, inv_p, inv_q, aleatoric;  // the members' means

    UQ_FN explicit Ensemble(const Row& row)
        : row(row), softmax(row, kTemperature, row.options().from_logits), weights(row, kWeights) {
      Compensated<Scalar> p_sum, q_sum, entropy_sum;
      UQ_ROLLED
      for (int k = 0; k < row.call.members; ++k) {
        const auto x = member(k);
        const Scalar weight = weights[k];
        p_sum.add(weight * x.p), q_sum.add(weight * x.q), entropy_sum.add(weight * x.entropy);
      }
      const auto likely = p_sum.value() > q_sum.value();
      p = select(likely, 1.0f - q_sum.value(), p_sum.value());
      q = select(likely, q_sum.value(), 1.0f - p_sum.value());
      inv_p = reciprocal(max(kTiny, p)), inv_q = reciprocal(max(kTiny, q));
      aleatoric = min(kLn2, entropy_sum.value());
    }

    UQ_FN Bernoulli<Scalar> member(int k) const { return {softmax, row.get(kLogits, 0, k)}; }

    struct LogRatios {
      Scalar p, q;
    };

    // Of a member to the mean. Their difference is taken on the side that is not near 1.
    UQ_FN LogRatios log_ratios(const Bernoulli<Scalar>& x) const {
      const Scalar gap = select(p > q, q - x.q, x.p - p);
      return {Ratio<Scalar>(x.p, inv_p, gap).log, Ratio<Scalar>(x.q, inv_q, -gap).log};
    }
  };

  template <class Row>
  UQ_FN static void forward(Row& row) {
    using Scalar = typename Row::Scalar;
    const Ensemble<Row> ensemble(row);
    const Scalar divergence = sum_members<Scalar>(row.call.members, [&](int k) UQ_INLINE {
      const auto x = ensemble.member(k);
      const auto log_ratio = ensemble.log_ratios(x);
      return ensemble.weights[k] * (x.p * log_ratio.p + x.q * log_ratio.q);
    });
    const Scalar epistemic = clamp(divergence, 0, row.call.members > 1 ? kLn2 : 0);
    row.put(kTotal, min(kLn2, ensemble.aleatoric + epistemic));
    row.put(kAleatoric, ensemble.aleatoric);
    row.put(kEpistemic, epistemic);
    row.put(kProbs, ensemble.p);
  }

  // With respect to a member's p, over its weight, the JSD's derivative is ln(p / p̄) - ln(q / q̄).
  template <class Row>
  UQ_FN static void backward(Row& row) {
    const Ensemble<Row> ensemble(row);
    const auto grad_total = row.get(kTotal, 0), grad_probs = row.get(kProbs, 0) + propagate_nan(ensemble.p);
    const auto grad_aleatoric = grad_total + row.get(kAleatoric, 0),
               grad_epistemic = grad_total + row.get(kEpistemic, 0);
    UQ_ROLLED
    for (int k = 0; k < row.call.members; ++k) {
      const auto x = ensemble.member(k);
      const auto log_ratio = ensemble.log_ratios(x);
      const auto grad_p =
          grad_epistemic * (log_ratio.p - log_ratio.q) - grad_aleatoric * x.logit + grad_probs;
      row.put(gradient(kLogits), ensemble.weights[k] * x.slope * grad_p, k);
    }
  }
};

using SigmoidOps = OpList<SigmoidEntropy, SigmoidDecomposition>;

}  // namespace uq
