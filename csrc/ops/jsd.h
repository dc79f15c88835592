// Entropy, the Jensen-Shannon divergence and the decomposition of an ensemble's uncertainty.
#pragma once

#include "ops/softmax.h"

namespace uq {

struct Entropy : Op<declared::Entropy> {
  static constexpr uint32_t kStreamed = operand_set(kLogits, gradient(kLogits));

  template <class Row>
  UQ_FN static void forward(Row& row) {
    const Softmax<Row> softmax(row, kTemperature, true);
    const auto sums = sum_softmax(row, softmax, row.open(kLogits), 0);
    const auto stats = sums.stats();
    row.put(kEntropy, min(row.call.options.log_classes, sums.entropy(stats)));
    save(row, 0, stats);
  }

  // ∂H/∂z = -p (ln p + H) = p ln 2 (mean_exponent - exponent). The top class's exponent is exactly 0, so
  // nothing cancels there.
  template <class Row>
  UQ_FN static void backward(Row& row) {
    const Softmax<Row> softmax(row, kTemperature, true);
    const auto logits = row.open(kLogits), grad_logits = row.open(gradient(kLogits));
    const auto stats = restore<SoftmaxStats>(row, 0);
    const auto factor = row.get(kEntropy, 0) * kLn2 * stats.inv_sum * softmax.inv_temperature;
    row.sweep(reading(OneMember<Row>{logits, 0}, [&](const auto& at) {
      const auto [exp_x, exponent] = softmax.term(at.load(logits, 0), stats.row_max);
      at.store(grad_logits, 0, exp_x * factor * (stats.mean_exponent - exponent));
    }));
  }
};

// With m = Σ w p the members' mean, JSD = Σ w KL(p ‖ m). Its derivative with respect to p is w ln(p / m), and
// the softmax centres that: ∂JSD/∂z = w p (ln(p / m) - KL).
//
// In MemberStats, `baseline` is the KL plus what SplitLog leaves out, and `top_centered` is ln(p / m) - KL at
// the top class.

// p / m and its logarithm.
template <class Pack>
struct Ratio {
  Pack value, excess, log;  // excess = value - 1

  UQ_FN explicit Ratio(Pack value) : value(value), excess(minus_one(value)), log(log_of_ratio(value)) {}
  UQ_FN Ratio(Pack p, Pack inv_mean) : Ratio(p * inv_mean + kTiny) {}
  // For a member with nearly all the weight, whose p - m would be lost in the rounding of m.
  UQ_FN Ratio(Pack p, Pack inv_mean, Pack p_minus_mean)
      : value(p * inv_mean + kTiny), excess(p_minus_mean * inv_mean), log(log_of_ratio(value, excess)) {}

  // KL = Σ m φ(p / m), in which no term is negative. Rounding costs a term about an ulp of p - m.
  UQ_FN Pack phi() const { return value * log - excess; }
  UQ_FN Pack term_off_top(Pack p) const { return select(p > kTopProbability, 0.0f, p * log); }
};

// Where a logarithm is dear, ln(p / m) = ln exp_x - ln(m Z_0) - ln(Z / Z_0) leaves one for each class, not
// one for each member. Z is a member's Σ exp_x; the first member's keeps both parts small where p is not.
template <class Pack>
struct SplitLog {
  Pack log_mean;

  template <class Scalar>
  UQ_FN SplitLog(Pack mean, Scalar first_sum) : log_mean(finite_log(mean * first_sum + kTiny)) {}
  UQ_FN Pack operator()(Pack exponent) const { return exponent * kLn2 - log_mean; }

  template <class Scalar>
  UQ_FN static Scalar left_out(Scalar first_inv_sum, Scalar inv_sum) {
    return finite_log(divide(first_inv_sum, inv_sum));
  }
};

// Whether a sweep must look out for a top class. A GPU always does, since a branch would cost it as much.
template <class Row>
UQ_FN bool may_have_top(typename Row::Scalar inv_sum) {
  return Row::kHasFastLog || any(!(inv_sum <= kTopProbability));
}

// A row's gradient sums to 0, so p_top top_centered = -Σ p (ln(p / m) - KL) over the other classes.
template <class T>
UQ_FN T top_centered(T rest, T inv_sum, T kl, T sum_off_top) {
  return rest * kl - sum_off_top * reciprocal(inv_sum);
}

template <class Pack, class Scalar>
UQ_FN Pack centered(const MemberStats<Scalar>& member, bool has_top, Pack p, Pack log_ratio) {
  const Pack usual = log_ratio - member.baseline;
  return has_top ? select(p > kTopProbability, member.top_centered, usual) : usual;
}

template <class Pack>
UQ_FN Pack coarse_log_ratio(Pack p, Pack inv_mean) {
  return coarse_log(p * inv_mean + kTiny);
}

struct UncertaintyDecomposition : Op<declared::UncertaintyDecomposition> {
  static constexpr int kMemberSums = 2;
  static constexpr uint32_t kStreamed = operand_set(kLogits, kProbs, gradient(kLogits));

  static constexpr uint32_t unusual_operands(bool backward) { return backward ? operand_set(kProbs) : 0; }
  UQ_HOST_FN static void assume_usual(Options& options) { options.from_logits = true; }
  static bool combines_lanes(const Call& call) { return !call.backward || call.has(kProbs); }

  template <class Row>
  struct Ensemble {
    using Pack = typename Row::Pack;
    Row& row;
    AllMembers<Row> members;
    Softmax<Row> softmax;

    UQ_FN explicit Ensemble(Row& row)
        : row(row),
          members{row.open(kLogits), int(row.call.members)},
          softmax(row, kTemperature, row.options().from_logits) {}

    UQ_FN auto stats(int k) const { return restore<MemberStats>(row, member_stats_at(k)); }

    UQ_FN bool has_top() const {
      bool found = false;
      for (int k = 0; k < members.count && !found; ++k) found = may_have_top<Row>(stats(k).inv_sum);
      return found;
    }

    template <class At>
    UQ_FN Pack exp_x(const At& at, int k) const {
      return softmax.term(at.load(members.stream, k), stats(k).row_max).exp_x;
    }
    template <class At>
    UQ_FN Pack probability(const At& at, int k) const {
      return row.from_row_cache(at, k, [&] { return exp_x(at, k); }) * stats(k).inv_sum;
    }
    template <class At>
    UQ_FN Pack cached_probability(const At& at, int k) const {
      return row.from_tile_cache(k, [&] { return probability(at, k); });
    }
  };

  template <class Row>
  UQ_FN static void forward(Row& row) {
    using Scalar = typename Row::Scalar;
    using Pack = typename Row::Pack;
    const Ensemble<Row> ensemble(row);
    const int members = ensemble.members.count;
    const Weights<Row> weights(row, kWeights);
    const auto probs = row.open(kProbs);

    Compensated<Scalar> aleatoric;
    for (int k = 0; k < members; ++k) {
      const auto sums = sum_softmax(row, ensemble.softmax, ensemble.members.stream, k);
      const auto stats = sums.stats();
      aleatoric.add(weights[k] * sums.entropy(stats));
      // Until the divergences are known, `top_centered` holds the sum that it will need.
      save(row, member_stats_at(k),
           MemberStats<Scalar>{stats.row_max, stats.inv_sum, stats.mean_exponent, weights[k], 0.0f,
                               sums.rest()});
    }
    row.barrier();

    // The weights sum to 1 only within rounding. Left so, members that are certain would seem to disagree.
    const Scalar shortfall =
        1.0f - sum_members<Scalar>(members, [&](int k) { return ensemble.stats(k).weight; });
    const bool has_top = ensemble.has_top();
    typename Row::MemberSums kl(row, 0), off_top(row, 1);
    kl.clear();
    off_top.clear();
    row.sweep(reading(ensemble.members, [&](const auto& at) UQ_INLINE {
      const Pack sum = sum_members<Pack>(members, [&](int k) UQ_INLINE {
        return row.cache_in_tile(k, [&] { return ensemble.probability(at, k); }) * ensemble.stats(k).weight;
      });
      const Pack mean = sum + sum * shortfall;
      const Pack inv_mean = reciprocal(max(kTiny, mean));
      UQ_ROLLED
      for (int k = 0; k < members; ++k) {
        const Pack p = ensemble.cached_probability(at, k);
        const Ratio<Pack> ratio(p, inv_mean);
        kl.add(at, k, mean * ratio.phi());
        if (has_top) off_top.add(at, k, ratio.term_off_top(p));
      }
      if (row.has(kProbs)) {
        unusual_path();
        at.store(probs, 0, min(1.0f, mean));
      }
    }));
    kl.finish();
    off_top.finish();

    Compensated<Scalar> divergence;
    for (int k = 0; k < members; ++k) {
      const auto member = ensemble.stats(k);
      Scalar baseline = kl[k];
      if (!Row::kHasFastLog && k > 0) {
        baseline = baseline + SplitLog<Pack>::left_out(ensemble.stats(0).inv_sum, member.inv_sum);
      }
      divergence.add(member.weight * kl[k]);
      row.update_stat(member_stats_at(k) + UQ_STAT(MemberStats, baseline), baseline);
      if (!has_top) continue;
      row.update_stat(member_stats_at(k) + UQ_STAT(MemberStats, top_centered),
                      top_centered(member.top_centered, member.inv_sum, kl[k], off_top[k]));
    }
    const float most = row.call.options.log_classes;
    const Scalar epistemic = min(row.call.options.log_members, clamp(divergence.value(), 0, most));
    row.put(kTotal, min(most, aleatoric.value() + epistemic));
    row.put(kAleatoric, min(most, aleatoric.value()));
    row.put(kEpistemic, epistemic);
  }

  // Each output's gradient with respect to a logit is w p times a factor whose mean under p is 0: the JSD's
  // and the entropy's above, and for `probs` its upstream gradient less the mean of that.
  template <class Row>
  UQ_FN static void backward(Row& row) {
    using Pack = typename Row::Pack;
    const Ensemble<Row> ensemble(row);
    const int members = ensemble.members.count;
    const auto grad_probs = row.open(kProbs), grad_logits = row.open(gradient(kLogits));
    const auto inv_temperature = ensemble.softmax.inv_temperature, grad_total = row.get(kTotal, 0);
    const auto grad_epistemic = (grad_total + row.get(kEpistemic, 0)) * inv_temperature;
    const auto grad_bits = (grad_total + row.get(kAleatoric, 0)) * (kLn2 * inv_temperature);
    const auto first_sum = reciprocal(ensemble.stats(0).inv_sum);
    const bool has_top = ensemble.has_top();

    typename Row::MemberSums mean_grad_probs(row, 0);
    if (row.has(kProbs)) {
      mean_grad_probs.clear();
      row.sweep(reading(ensemble.members, [&](const auto& at) UQ_INLINE {
        const Pack upstream = at.load(grad_probs, 0);
        for (int k = 0; k < members; ++k) mean_grad_probs.add(at, k, upstream * ensemble.probability(at, k));
      }));
      mean_grad_probs.finish();
    }

    row.sweep(reading(ensemble.members, [&](const auto& at) UQ_INLINE {
      const auto term = [&](int k) UQ_INLINE {
        return ensemble.softmax.term(at.load(ensemble.members.stream, k), ensemble.stats(k).row_max);
      };
      const Pack mean = sum_members<Pack>(members, [&](int k) UQ_INLINE {
        const auto x = term(k);
        const auto member = ensemble.stats(k);
        row.cache_in_tile(members + k, [&] { return x.exponent; });
        return row.cache_in_tile(k, [&] { return x.exp_x * member.inv_sum; }) * member.weight;
      });
      const Pack inv_mean = reciprocal(max(kTiny, mean));
      const SplitLog<Pack> split_log(mean, first_sum);
      UQ_ROLLED
      for (int k = 0; k < members; ++k) {
        const auto member = ensemble.stats(k);
        const Pack p = ensemble.cached_probability(at, k);
        const Pack exponent = row.from_tile_cache(members + k, [&] { return term(k).exponent; });
        const Pack log_ratio = Row::kHasFastLog ? coarse_log_ratio(p, inv_mean) : split_log(exponent);
        Pack factor = (grad_epistemic * member.weight) * centered(member, has_top, p, log_ratio);
        if (row.has(kTotal) || row.has(kAleatoric)) {
          factor = factor + (grad_bits * member.weight) * (member.mean_exponent - exponent);
        }
        if (row.has(kProbs)) {
          factor = factor + (inv_temperature * member.weight) * (at.load(grad_probs, 0) - mean_grad_probs[k]);
        }
        const auto input = [&] { return at.load(ensemble.members.stream, k); };
        at.store(grad_logits, k, ensemble.softmax.grad_input(input, p * factor));
      }
    }));
  }
};

// Two members, each an operand of its own, with all that belongs to them in registers.
struct JsDivergence : Op<declared::JsDivergence> {
  static constexpr uint32_t kStreamed =
      operand_set(kPLogits, kQLogits, gradient(kPLogits), gradient(kQLogits));

  // With unequal weights a member's gradient may be as small as the lesser weight, and must keep its digits.
  UQ_FN static bool is_skewed(const Options& options) { return options.beta != options.beta_complement; }

  template <class Pack>
  struct Pair {
    Pack p, q, mean, inv_mean;

    UQ_FN Pair(const Options& options, Pack p, Pack q)
        : p(p),
          q(q),
          mean(options.beta * p + options.beta_complement * q),
          inv_mean(reciprocal(max(kTiny, mean))) {}

    // p - m = (1 - β)(p - q), and q - m = β (q - p).
    UQ_FN Ratio<Pack> skewed_p(const Options& options) const {
      return {p, inv_mean, options.beta_complement * (p - q)};
    }
    UQ_FN Ratio<Pack> skewed_q(const Options& options) const { return {q, inv_mean, options.beta * (q - p)}; }
  };

  template <class Row>
  UQ_FN static void forward(Row& row) {
    using Scalar = typename Row::Scalar;
    using Pack = typename Row::Pack;
    const Options options = row.options();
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
    const SoftmaxStats<Scalar> p_stats = p_sums.stats(), q_stats = q_sums.stats();

    const bool has_top = may_have_top<Row>(max(p_stats.inv_sum, q_stats.inv_sum));
    Sum<Row> p_kl, q_kl, p_off_top, q_off_top;
    const auto diverge = [&](const auto& at) UQ_INLINE {
      const auto probability = [&](const auto& stream, int k, const SoftmaxStats<Scalar>& stats) UQ_INLINE {
        const auto exp_x = [&] { return softmax.term(at.load(stream, k), stats.row_max).exp_x; };
        return row.from_row_cache(at, k, exp_x) * stats.inv_sum;
      };
      const Pair<Pack> x(options, probability(logits.p, 0, p_stats), probability(logits.q, 1, q_stats));
      const auto add = [&](Sum<Row>& kl, Sum<Row>& off_top, Pack p, const Ratio<Pack>& ratio) UQ_INLINE {
        kl.add_product(at, x.mean, ratio.phi());
        if (has_top) off_top.add(at, ratio.term_off_top(p));
      };
      if (is_skewed(options)) {
        unusual_path();
        add(p_kl, p_off_top, x.p, x.skewed_p(options));
        add(q_kl, q_off_top, x.q, x.skewed_q(options));
      } else {
        add(p_kl, p_off_top, x.p, {x.p, x.inv_mean});
        add(q_kl, q_off_top, x.q, {x.q, x.inv_mean});
      }
    };
    row.sweep(reading(logits, diverge), p_kl, q_kl, p_off_top, q_off_top);

    Scalar q_baseline = q_kl.value;
    if (!Row::kHasFastLog && !is_skewed(options)) {
      q_baseline = q_baseline + SplitLog<Pack>::left_out(p_stats.inv_sum, q_stats.inv_sum);
    }
    save(row, member_stats_at(0),
         MemberStats<Scalar>{p_stats.row_max, p_stats.inv_sum, 0.0f, options.beta, p_kl.value,
                             top_centered(p_sums.rest(), p_stats.inv_sum, p_kl.value, p_off_top.value)});
    save(row, member_stats_at(1),
         MemberStats<Scalar>{q_stats.row_max, q_stats.inv_sum, 0.0f, options.beta_complement, q_baseline,
                             top_centered(q_sums.rest(), q_stats.inv_sum, q_kl.value, q_off_top.value)});
    const Scalar divergence = options.beta * p_kl.value + options.beta_complement * q_kl.value;
    ValidMask<Row>::from_mask(row, kMask).finish(row, clamp(divergence, 0, kLn2));
  }

  template <class Row>
  UQ_FN static void backward(Row& row) {
    using Pack = typename Row::Pack;
    const Options options = row.options();
    const Softmax<Row> softmax(row, kTemperature, true);
    const TwoMembers<Row> logits{row.open(kPLogits), row.open(kQLogits)};
    const auto grad_p = row.open(gradient(kPLogits)), grad_q = row.open(gradient(kQLogits));
    const auto valid = ValidMask<Row>::from_mask(row, kMask);
    const auto p_stats = restore<MemberStats>(row, member_stats_at(0)),
               q_stats = restore<MemberStats>(row, member_stats_at(1));
    const auto upstream = valid.upstream(row) * softmax.inv_temperature,
               first_sum = reciprocal(p_stats.inv_sum);
    const bool has_top = may_have_top<Row>(max(p_stats.inv_sum, q_stats.inv_sum));
    const auto p_factor = upstream * options.beta, q_factor = upstream * options.beta_complement;

    row.sweep(reading(logits, [&](const auto& at) UQ_INLINE {
      const auto p_term = softmax.term(at.load(logits.p, 0), p_stats.row_max);
      const auto q_term = softmax.term(at.load(logits.q, 1), q_stats.row_max);
      const Pair<Pack> x(options, p_term.exp_x * p_stats.inv_sum, q_term.exp_x * q_stats.inv_sum);
      Pack p_log, q_log;
      if (is_skewed(options)) {
        unusual_path();
        p_log = x.skewed_p(options).log, q_log = x.skewed_q(options).log;
      } else if (Row::kHasFastLog) {
        p_log = coarse_log_ratio(x.p, x.inv_mean), q_log = coarse_log_ratio(x.q, x.inv_mean);
      } else {
        const SplitLog<Pack> split_log(x.mean, first_sum);
        p_log = split_log(p_term.exponent), q_log = split_log(q_term.exponent);
      }
      if (row.has(gradient(kPLogits)))
        valid.store(at, grad_p, 0, x.p * p_factor * centered(p_stats, has_top, x.p, p_log));
      if (row.has(gradient(kQLogits)))
        valid.store(at, grad_q, 0, x.q * q_factor * centered(q_stats, has_top, x.q, q_log));
    }));
  }
};

using JsdOps = OpList<Entropy, UncertaintyDecomposition, JsDivergence>;

}  // namespace uq
