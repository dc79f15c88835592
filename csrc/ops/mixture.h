// Mixtures of Dirichlet heads: the losses and the Fisher proxy.
#pragma once

#include "ops/kl.h"
#include "ops/mixture_uncertainty.h"
#include "ops/softmax.h"

namespace uq {

// The data term is -Σ y ln q, with q = m gate / Z and m = Σ w p the heads' mean. Normalising p = α / S takes
// the mean of ∂L/∂m under that p, the head's baseline, off each class: α ∂L/∂α = w p (∂L/∂m - baseline). The
// baseline is also ∂L/∂w.
//
// Under soft labels ∂L/∂m = gate / Z - y / m. Near q = y that cancels, and it is computed as
// gate (1 - y) / Z - y (1 - q) / m. This is that, for a step's classes.
template <class Row>
struct SoftMixture {
  using Pack = typename Row::Pack;
  using Declared = declared::SoftMixtureLoss;
  Pack mean, factor, via_total, direct;

  template <class At>
  UQ_FN SoftMixture(Row& row, const At& at, const Heads<Row, true>& heads, const Gate<Row>& gate,
                    const SoftLabels<Row>& labels, const Probability<Pack>& y,
                    const SoftMixtureStats<typename Row::Scalar>& stats)
      : factor(gate.load(at)) {
    mean = sum_members<Pack>(row.call.members, [&](int k) {
      const auto head = restore<SoftHeadStats>(row, Declared::soft_head_stats_at(k));
      const auto compute = [&] { return heads.load(at, k).alpha; };
      const Pack alpha = row.cache_in_tile(k, [&] { return row.from_row_cache(at, k, compute); });
      return alpha * head.inv_strength * head.weight;
    });
    via_total = y.complement * stats.inv_total;
    direct = y.value * labels.with_complement(at, mean * factor * stats.inv_total, stats.p_rest).complement;
  }
  UQ_FN Pack grad_mean() const { return factor * via_total - direct * reciprocal(max(kTiny, mean)); }
  UQ_FN Pack grad_gate() const { return mean * via_total - direct * reciprocal(max(kTiny, factor)); }
};

// Under a hard label the data term is ln(1 + R / T), where T and R are the gated mean on and off the target.
// A head's parts of them are its saved `alpha_target` and `alpha_rest`, already over its strength. A class's
// ∂L/∂m is its gate times one of
//
//   grad_rest = ∂L/∂R = 1 / (T + R)        grad_target = ∂L/∂T = -R / (T (T + R))
template <class Declared, template <class> class Labels>
struct MixtureLossWith : MixtureOp<Declared> {
  static constexpr int kMemberSums = 1;
  static constexpr int kWeights = Declared::kWeights, kGate = Declared::kGate,
                       kKlWeight = Declared::kKlWeight;

  template <class Row>
  UQ_FN static void forward(Row& row) {
    using Scalar = typename Row::Scalar;
    const auto labels = Labels<Row>::template read<Declared>(row);
    const auto heads = Heads<Row, true>::read(row, row.options().center);
    const Weights<Row> weights(row, kWeights);
    const Gate<Row> gate(row, kGate);
    const Penalty<Row> penalty(row, kKlWeight);

    Compensated<Scalar> target, rest, kl;
    for (int k = 0; k < row.call.members; ++k) {
      const HeadSummary<Row> head(row, heads, k, gate, labels, penalty);
      const Scalar weight = weights[k], inv_strength = reciprocal(head.strength);
      const Scalar p_target = head.alpha_target * inv_strength, p_rest = head.alpha_rest * inv_strength;
      target.add(weight * p_target);
      rest.add(weight * p_rest);
      kl.add(weight * head.kl.value);
      if constexpr (Labels<Row>::kSoft) {
        save<SoftHeadStats>(row, Declared::soft_head_stats_at(k),
                            {weight, inv_strength, head.kl.value, head.kl.common_term});
      } else {
        save<MixtureHeadStats>(row, Declared::mixture_head_stats_at(k),
                               {weight, inv_strength, p_target, p_rest, head.kl.value, head.kl.common_term});
      }
    }
    const Scalar inv_total = reciprocal(target.value() + rest.value()), q_rest = rest.value() * inv_total;
    Scalar loss = log1p_ratio(rest.value(), target.value());
    if constexpr (Labels<Row>::kSoft) {
      loss = soft_data_term(row, labels, heads, gate, loss, {inv_total, q_rest, kl.value()});
    } else {
      save<MixtureStats>(row, 0, {inv_total, divide(-q_rest, target.value()), kl.value()});
    }
    labels.finish(row, loss + penalty.weight * kl.value());
  }

  template <class Row>
  UQ_FN static void backward(Row& row) {
    using Pack = typename Row::Pack;
    constexpr bool kSoft = Labels<Row>::kSoft;
    const auto labels = Labels<Row>::template restored<Declared>(row);
    const auto heads = Heads<Row, true>::restored(row, row.options().center);
    const Gate<Row> gate(row, kGate);
    const Penalty<Row> penalty(row, kKlWeight);
    const auto grad_gate = row.open(gradient(kGate));
    const auto upstream = labels.upstream(row), kl_weight = upstream * penalty.weight;
    const auto stats = row_stats(row, upstream);

    HeadGradients<Row, true> gradients(row, heads, labels);
    gradients.sweep([&](const auto& at) {
      const auto y = labels.load(at);
      Pack grad_mean, grad_gated = 0.0f, mean = 0.0f;
      if constexpr (kSoft) {
        const SoftMixture<Row> mixture(row, at, heads, gate, labels, y, stats);
        if (row.has(gradient(kGate))) labels.store(at, grad_gate, 0, upstream * mixture.grad_gate());
        grad_mean = mixture.grad_mean();
      } else {
        grad_gated = select(at.index() == y.label, stats.grad_target, stats.grad_rest);
        grad_mean = grad_gated * gate.load(at);
      }
      for (int k = 0; k < row.call.members; ++k) {
        const auto head = head_stats(row, k);
        const auto evidence = heads.load(at, k);
        const Pack share = kSoft ? evidence.alpha * head.inv_strength * head.weight  // as in `mixture.mean`
                                 : evidence.alpha * (head.weight * head.inv_strength);
        Pack grad_log_alpha = share * (grad_mean - baseline(row, stats, k));
        if (kSoft) grad_log_alpha = upstream * grad_log_alpha;
        if (penalty.active) {
          grad_log_alpha =
              grad_log_alpha +
              (kl_weight * head.weight) * penalty.grad_log_alpha(at, y, evidence.alpha, head.kl_common_term);
        }
        gradients.add(at, k, evidence, grad_log_alpha);
        mean = mean + share;
      }
      if (!kSoft && row.has(gradient(kGate))) labels.store(at, grad_gate, 0, grad_gated * mean);
    });

    if (!row.has(gradient(kWeights))) return;
    const Weights<Row> weights(row, kWeights);
    for (int k = 0; k < row.call.members; ++k) {
      const auto grad_weight = (kSoft ? upstream : 1.0f) * baseline(row, stats, k) +
                               kl_weight * (head_stats(row, k).kl - stats.mean_kl);
      row.put(gradient(kWeights), labels.zero_ignored(grad_weight * weights.inv_sum), k);
    }
  }

 private:
  // Saves the row's statistics, and each head's baseline.
  template <class Row>
  UQ_FN static auto soft_data_term(Row& row, const SoftLabels<Row>& labels, const Heads<Row, true>& heads,
                                   const Gate<Row>& gate, typename Row::Scalar target_loss,
                                   const SoftMixtureStats<typename Row::Scalar>& stats) {
    row.barrier();
    typename Row::MemberSums baselines(row, 0);
    baselines.clear();
    Sum<Row> loss;
    row.sweep(
        [&](const auto& at) {
          const auto y = labels.load(at);
          const SoftMixture<Row> mixture(row, at, heads, gate, labels, y, stats);
          const auto each = neg_log_p(mixture.mean * mixture.factor, stats.inv_total);
          const auto grad_mean = mixture.grad_mean();
          loss.add(at, weighted_by_label(y, select(labels.is_target(at), target_loss, each)));
          for (int k = 0; k < row.call.members; ++k) {
            const auto alpha = row.from_tile_cache(k, [&] { return heads.load(at, k).alpha; });
            baselines.add(at, k, alpha * head_stats(row, k).inv_strength * grad_mean);
          }
        },
        loss);
    baselines.finish();
    for (int k = 0; k < row.call.members; ++k) {
      row.save_stat(Declared::soft_head_baseline_at(k), baselines[k]);
    }
    save(row, 0, stats);
    return loss.value;
  }

  // A hard label's two gradients take the upstream one, which spares each class a product.
  template <class Row>
  UQ_FN static auto row_stats(const Row& row, typename Row::Scalar upstream) {
    if constexpr (Labels<Row>::kSoft) {
      return restore<SoftMixtureStats>(row, 0);
    } else {
      auto stats = restore<MixtureStats>(row, 0);
      stats.grad_rest = upstream * stats.grad_rest, stats.grad_target = upstream * stats.grad_target;
      return stats;
    }
  }

  template <class Row>
  UQ_FN static auto head_stats(const Row& row, int k) {
    if constexpr (Labels<Row>::kSoft) {
      return restore<SoftHeadStats>(row, Declared::soft_head_stats_at(k));
    } else {
      return restore<MixtureHeadStats>(row, Declared::mixture_head_stats_at(k));
    }
  }

  template <class Row, class Stats>
  UQ_FN static auto baseline(const Row& row, const Stats& stats, int k) {
    if constexpr (Labels<Row>::kSoft) {
      return row.stat(Declared::soft_head_baseline_at(k));
    } else {
      const auto head = head_stats(row, k);
      return stats.grad_target * head.alpha_target + stats.grad_rest * head.alpha_rest;
    }
  }
};

struct MixtureLoss : MixtureLossWith<declared::MixtureLoss, HardLabels> {};
struct SoftMixtureLoss : MixtureLossWith<declared::SoftMixtureLoss, SoftLabels> {};

struct MixtureTargetKl : MixtureOp<declared::MixtureTargetKl> {
  static constexpr int kMemberSums = 1;

  template <class At, class Pack, class Scalar>
  UQ_FN static Pair<Pack> pair(const Options& options, const At& at, Pack alpha, Scalar label) {
    const Pack wanted = select(at.index() == label, Pack(options.concentration), 1.0f);
    return options.reverse ? Pair<Pack>{alpha, wanted} : Pair<Pack>{wanted, alpha};
  }

  template <class Row>
  UQ_FN static void forward(Row& row) {
    const auto valid = ValidMask<Row>::from_label(row, kTarget);
    const auto heads = Heads<Row, true>::read(row, row.options().center);
    Compensated<typename Row::Scalar> total;
    for (int k = 0; k < row.call.members; ++k) {
      PairKl<typename Row::Scalar> kl;
      total.add(kl.measure(row, [&](const auto& at) {
        return pair(row.call.options, at, heads.load(at, k).alpha, valid.label);
      }));
      save(row, pair_kl_stats_at(k), kl);
    }
    valid.finish(row, total.value() * row.call.inv_members);
  }

  template <class Row>
  UQ_FN static void backward(Row& row) {
    const auto valid = ValidMask<Row>::from_label(row, kTarget);
    const auto heads = Heads<Row, true>::restored(row, row.options().center);
    const auto upstream = valid.upstream(row) * row.call.inv_members;
    HeadGradients<Row, true> gradients(row, heads, valid);
    gradients.sweep([&](const auto& at) {
      for (int k = 0; k < row.call.members; ++k) {
        const auto kl = restore<PairKl>(row, pair_kl_stats_at(k));
        const auto evidence = heads.load(at, k);
        const auto x = pair(row.call.options, at, evidence.alpha, valid.label);
        const auto grad_log_alpha =
            row.call.options.reverse ? kl.grad_log_alpha(at, x) : x.beta * kl.grad_beta(at, x);
        gradients.add(at, k, evidence, upstream * grad_log_alpha);
      }
    });
  }
};

struct FisherProxy : Op<declared::FisherProxy> {
  template <class Row>
  UQ_FN static auto pseudo_label(Row& row, const typename Row::Stream& logits) {
    Argmax<Row> top;
    row.sweep([&](const auto& at) {
      top.add(at,
              sum_members<typename Row::Pack>(row.call.members, [&](int k) { return at.load(logits, k); }));
    });
    top.finish(row);
    return top.index;
  }

  template <class Row>
  UQ_FN static void forward(Row& row) {
    const auto logits = row.open(kLogits);
    const ValidMask<Row> valid{row.has(kTarget) ? row.label(kTarget) : pseudo_label(row, logits)};
    auto nan_or_zero = propagate_nan(valid.label);
    for (int k = 0; k < row.call.members; ++k) {
      const auto row_max = row_max_of(row, logits, k);
      Sum<Row> target, rest, squares;
      row.sweep(
          [&](const auto& at) {
            const auto exp_x = exp2((at.load(logits, k) - row_max) * kLog2e);
            const auto is_target = at.index() == valid.label;
            const auto off_target = select(is_target, 0.0f, exp_x);
            target.add(at, select(is_target, exp_x, 0.0f));
            rest.add(at, off_target);
            squares.add(at, off_target * off_target);
          },
          target, rest, squares);
      const auto total = target.value + rest.value;
      const auto proxy = min(2.0f, divide(rest.value * rest.value + squares.value, total * total));
      row.put(kProxy, valid.zero_ignored(proxy), k);
      nan_or_zero = nan_or_zero + propagate_nan(proxy);
    }
    // A NaN in one head propagates to the whole row.
    nan_or_zero = valid.zero_ignored(nan_or_zero);
    if (!any(!(nan_or_zero == 0.0f))) return;
    for (int k = 0; k < row.call.members; ++k) row.put(kProxy, row.get(kProxy, 0, k) + nan_or_zero, k);
  }
};

using MixtureOps = OpList<MixtureLoss, SoftMixtureLoss, MixtureTargetKl, MixtureUncertainty, FisherProxy>;

}  // namespace uq
