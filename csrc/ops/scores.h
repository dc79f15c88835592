// A softmax's scores from one sweep, and the KL divergence between two softmaxes.
#pragma once

#include "ops/jsd.h"

namespace uq {

struct TokenScores : Op<declared::TokenScores> {
  static constexpr uint32_t kStreamed = operand_set(kLogits, gradient(kLogits));
  static constexpr float kNoClass = -2;
  static constexpr float kShrink = 0x1p-25f;  // so that a row of the lowest float has a finite sum

  template <class Row>
  UQ_FN static ValidMask<Row> read_target(Row& row) {
    return row.has(kTarget) ? ValidMask<Row>::from_label(row, kTarget) : ValidMask<Row>{kNoClass};
  }

  template <class Row>
  UQ_FN static void forward(Row& row) {
    using Scalar = typename Row::Scalar;
    using Pack = typename Row::Pack;
    const Softmax<Row> softmax(row, kTemperature, true);
    const auto logits = row.open(kLogits);
    const auto valid = read_target(row);

    SoftmaxSums<Row, 2> sums(row, softmax, logits, 0);
    Sum<Row> finite_sum, finite_count, target_logit;
    const auto step = [&](const auto& at) UQ_INLINE {
      const Pack x = at.load(logits, 0);
      sums.add(row, at, 0, x);
      const Pack is_finite = select(x > -kInfinity, Pack(kShrink), 0.0f);
      finite_sum.add(at, max(-kLargest, x) * is_finite);
      finite_count.add(at, is_finite);
      if (at.may_hold(valid.label)) {
        unusual_path();
        target_logit.add(at, select(at.index() == valid.label, x, 0.0f));
      }
    };
    row.sweep_if(false, reading(OneMember<Row>{logits, 0}, step), sums.total, sums.below, sums.moment,
                 sums.second_moment, finite_sum, finite_count, target_logit);
    sums.share_max(row);
    row.complete(sums.total, sums.below, sums.moment, sums.second_moment, finite_sum, finite_count,
                 target_logit);

    const SoftmaxStats<Scalar> stats = sums.stats();
    const Scalar nan_if_invalid = propagate_nan(stats.inv_sum) + propagate_nan(valid.label);
    const auto put = [&](int output, Scalar x)
                         UQ_INLINE { row.put(output, valid.zero_ignored(x + nan_if_invalid)); };
    const Scalar inv_temperature = softmax.inv_temperature, log_sum = log1p(sums.rest());
    const Scalar variance =
        sums.second_moment.value * stats.inv_sum - stats.mean_exponent * stats.mean_exponent;
    if (row.has(kTarget)) {
      put(kLogProb, (target_logit.value - stats.row_max) * inv_temperature - log_sum);
    } else {
      put(kLogProb, 0.0f);
    }
    put(kEntropy, min(row.call.options.log_classes, sums.entropy(stats)));
    put(kLogsumexp, stats.row_max * inv_temperature + log_sum);
    put(kVarentropy, max(0.0f, variance) * (kLn2 * kLn2));
    put(kMeanLogit,
        clamp(divide(finite_sum.value, finite_count.value), -kLargest, kLargest) * inv_temperature);
    put(kRowMax, stats.row_max);
    put(kLogSum, log_sum);

    const Scalar p_target = softmax.term(target_logit.value, stats.row_max).exp_x * stats.inv_sum;
    const Scalar p_rest = select(p_target > kTopProbability, sums.rest() * stats.inv_sum, 1.0f - p_target);
    save(row, softmax_stats_at(), stats);
    save(row, target_stats_at(), TargetStats<Scalar>{target_logit.value, p_rest});
  }

  // The gradients of logsumexp, ln p_y and H are p, e_y - p and p ln 2 (mean_exponent - exponent). The
  // target's own entry is worked out apart, with the 1 - p that did not cancel.
  template <class Row>
  UQ_FN static void backward(Row& row) {
    using Scalar = typename Row::Scalar;
    using Pack = typename Row::Pack;
    const Softmax<Row> softmax(row, kTemperature, true);
    const auto logits = row.open(kLogits), grad_logits = row.open(gradient(kLogits));
    const auto valid = read_target(row);
    const auto stats = restore<SoftmaxStats>(row, softmax_stats_at());
    const auto target = restore<TargetStats>(row, target_stats_at());

    const Scalar factor = stats.inv_sum * softmax.inv_temperature + propagate_nan(valid.label);
    const Scalar grad_log_prob = select(target.target_logit == -kInfinity, 0.0f,
                                        row.has(kTarget) ? row.get(kLogProb, 0) : Scalar(0.0f));
    const Scalar grad_bits = row.get(kEntropy, 0) * kLn2 * factor;
    const Scalar grad_log_sum = (row.get(kLogsumexp, 0) + row.get(kLogSum, 0)) * factor;
    const Scalar common_term = grad_log_sum - grad_log_prob * factor;

    const auto own = softmax.term(target.target_logit, stats.row_max);
    const Scalar grad_target = own.exp_x * (grad_bits * (stats.mean_exponent - own.exponent) + grad_log_sum) +
                               grad_log_prob * target.p_rest * softmax.inv_temperature;
    row.sweep(reading(OneMember<Row>{logits, 0}, [&](const auto& at) UQ_INLINE {
      const auto [exp_x, exponent] = softmax.term(at.load(logits, 0), stats.row_max);
      Pack grad = exp_x * (grad_bits * (stats.mean_exponent - exponent) + common_term);
      if (at.may_hold(valid.label)) {
        unusual_path();
        grad = select(at.index() == valid.label, grad_target, grad);
      }
      valid.store(at, grad_logits, 0, grad);
    }));
  }
};

// KL = Σ [p t + q - p] with t = ln(p / q), in which no term is negative. t is a difference of logits, so it
// takes no logarithm, and is right however far p or q has underflowed.
struct KlDivergence : Op<declared::KlDivergence> {
  static constexpr uint32_t kStreamed =
      operand_set(kPLogits, kQLogits, gradient(kPLogits), gradient(kQLogits));

  template <class Row>
  struct Pair {
    using Pack = typename Row::Pack;
    Pack p_logit, q_logit;
    Pack gap, log_ratio;  // both are NaN where both logits are -infinity

    template <class At>
    UQ_FN Pair(const At& at, const TwoMembers<Row>& logits, const Softmax<Row>& softmax,
               const SoftmaxPairStats<typename Row::Scalar>& stats)
        : p_logit(at.load(logits.p, 0)),
          q_logit(at.load(logits.q, 1)),
          gap((p_logit - stats.p_max) - (q_logit - stats.q_max)),
          log_ratio(gap * softmax.inv_temperature - stats.log_sum_ratio) {}
  };

  // (e^-t - 1 + t) / t², to six digits for |t| up to 1/2.
  template <class T>
  UQ_FN static T exp_remainder(T t) {
    const T high = ((t * (-1.0f / 5040) + 1.0f / 720) * t - 1.0f / 120) * t + 1.0f / 24;
    return (high * t - 1.0f / 6) * t + 0.5f;
  }

  template <class Row>
  UQ_FN static void forward(Row& row) {
    using Scalar = typename Row::Scalar;
    using Pack = typename Row::Pack;
    const Softmax<Row> softmax(row, kTemperature, true);
    const TwoMembers<Row> logits{row.open(kPLogits), row.open(kQLogits)};

    SoftmaxSums<Row, 0> p_sums(row, softmax, logits.p, 0), q_sums(row, softmax, logits.q, 1);
    const auto sum_both = [&](const auto& at) UQ_INLINE {
      p_sums.add(row, at, 0, at.load(logits.p, 0));
      q_sums.add(row, at, 1, at.load(logits.q, 1));
    };
    row.sweep_if(false, reading(logits, sum_both), p_sums.total, p_sums.below, q_sums.total, q_sums.below);
    p_sums.share_max(row);
    q_sums.share_max(row);
    row.complete(p_sums.total, p_sums.below, q_sums.total, q_sums.below);
    const Scalar p_inv_sum = p_sums.stats().inv_sum, q_inv_sum = q_sums.stats().inv_sum;
    const Scalar log_sum_ratio =
        log_of_ratio(p_sums.total.value * q_inv_sum, (p_sums.rest() - q_sums.rest()) * q_inv_sum);
    const SoftmaxPairStats<Scalar> stats{p_sums.row_max, p_inv_sum, q_sums.row_max, q_inv_sum, log_sum_ratio};

    const bool has_top = may_have_top<Row>(p_inv_sum);
    Sum<Row> kl, off_top;
    const auto diverge = [&](const auto& at) UQ_INLINE {
      const Pair<Row> x(at, logits, softmax, stats);
      const auto exp_x = [&](int k, Pack logit, Scalar row_max) UQ_INLINE {
        return row.from_row_cache(at, k, [&] { return softmax.term(logit, row_max).exp_x; });
      };
      const Pack p = exp_x(0, x.p_logit, stats.p_max) * p_inv_sum, t = x.log_ratio;
      const Pack q = exp_x(1, x.q_logit, stats.q_max) * q_inv_sum;
      const Pack product = select(p > 0.0f, p * t, 0.0f);
      const Pack term = select(abs(t) < 0.5f, product * t * exp_remainder(t), product + (q - p));
      kl.add(at, select(x.gap == kInfinity, x.gap, term));
      if (has_top) off_top.add(at, select(p > kTopProbability, 0.0f, product));
    };
    row.sweep(reading(logits, diverge), kl, off_top);

    const Scalar divergence = kl.value + propagate_nan(p_inv_sum + q_inv_sum);
    save(row, softmax_pair_stats_at(), stats);
    save(row, divergence_stats_at(),
         DivergenceStats<Scalar>{divergence,
                                 top_centered(p_sums.rest(), p_inv_sum, divergence, off_top.value)});
    ValidMask<Row>::from_mask(row, kMask).finish(row, divergence);
  }

  // The gradients with respect to the two sides' logits are p (t - KL) and q - p.
  template <class Row>
  UQ_FN static void backward(Row& row) {
    using Pack = typename Row::Pack;
    const Softmax<Row> softmax(row, kTemperature, true);
    const TwoMembers<Row> logits{row.open(kPLogits), row.open(kQLogits)};
    const auto grad_p = row.open(gradient(kPLogits)), grad_q = row.open(gradient(kQLogits));
    const auto stats = restore<SoftmaxPairStats>(row, softmax_pair_stats_at());
    const auto saved = restore<DivergenceStats>(row, divergence_stats_at());
    // No step in the finite logits changes an infinite KL.
    const ValidMask<Row> valid{
        select(saved.kl == kInfinity, kIgnored, ValidMask<Row>::from_mask(row, kMask).label)};
    const auto upstream = valid.upstream(row) * softmax.inv_temperature + propagate_nan(saved.kl);
    const bool has_top = may_have_top<Row>(stats.p_inv_sum);

    row.sweep(reading(logits, [&](const auto& at) UQ_INLINE {
      const Pair<Row> x(at, logits, softmax, stats);
      const Pack p = softmax.term(x.p_logit, stats.p_max).exp_x * stats.p_inv_sum, t = x.log_ratio;
      if (row.has(gradient(kPLogits))) {
        Pack centered = select(p > 0.0f, t - saved.kl, 0.0f);
        if (has_top) centered = select(p > kTopProbability, saved.top_centered, centered);
        valid.store(at, grad_p, 0, p * centered * upstream);
      }
      if (row.has(gradient(kQLogits))) {
        const Pack q = softmax.term(x.q_logit, stats.q_max).exp_x * stats.q_inv_sum;
        // q - p = p (e^-t - 1). Where that would cancel, three terms of its series give five digits.
        const Pack series = p * t * ((t * (-1.0f / 6) + 0.5f) * t - 1.0f);
        valid.store(at, grad_q, 0, select(abs(t) < 0.0625f, series, q - p) * upstream);
      }
    }));
  }
};

using ScoreOps = OpList<TokenScores, KlDivergence>;

}  // namespace uq
