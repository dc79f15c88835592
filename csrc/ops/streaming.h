// One more member for the running decomposition of an ensemble.
//
// Each output may be the very memory of the input that it replaces: whichever thread writes an element has
// read it before, and no other thread's result depends on it.
#pragma once

#include "ops/sigmoid.h"

namespace uq {

// The state so far and a new member, as two members with unequal weights. All is measured from the heavier of
// the two, so that the lighter one's small share rounds nothing away.
template <class Row>
struct Update {
  using Scalar = typename Row::Scalar;
  Scalar old_to_new, heavy_share, light_share, dither;

  UQ_FN Update(const Row& row, int weight_ratio, int dither)
      : old_to_new(row.get(weight_ratio, 0)), dither(row.get(dither, 0)) {
    const Scalar new_share = reciprocal(1.0f + old_to_new), old_share = old_to_new * new_share;
    heavy_share = max(new_share, old_share), light_share = min(new_share, old_share);
  }

  template <class T>
  struct Ordered {
    T heavy, light;
  };

  template <class T>
  UQ_FN Ordered<T> ordered(T old, T member) const {
    const auto swaps = old_to_new < 1.0f;
    return {select(swaps, member, old), select(swaps, old, member)};
  }

  // After thousands of members a step is often under half an ulp, and would always be rounded away. The
  // dither, from -1/2 to 1/2 of an ulp, makes the rounding right on average.
  template <class T>
  UQ_FN T mean(T old, T member) const {
    const auto [heavy, light] = ordered(old, member);
    // In the step's direction, since the ulp below a power of two, such as 1, is half the one above.
    const T reach = heavy * 0x1.2p-24f, ulp = (heavy + max(-reach, min(reach, light - heavy))) - heavy;
    return max(min(heavy, light), heavy + (light_share * (light - heavy) + dither * ulp));
  }

  // A class's term of the JSD between the two. The heavier one's ratio to the mean comes from the step, so
  // that its rounding shrinks with the lighter one's share, and does not pile up over many members.
  template <class T>
  UQ_FN T divergence(T old, T member) const {
    const auto [heavy, light] = ordered(old, member);
    const T step = light_share * (light - heavy), mean = heavy + step, inv_mean = reciprocal(mean + kTiny);
    return mean * (heavy_share * Ratio<T>(max(kTiny, 1.0f - step * inv_mean)).phi() +
                   light_share * Ratio<T>(light, inv_mean).phi());
  }

  // The chain rule, epistemic · old_share + JSD, written as a mean.
  template <class T>
  UQ_FN T epistemic(T old, T divergence) const {
    return mean(old, max(0.0f, divergence) * (1.0f + old_to_new));
  }
};

struct StreamingUpdate : Op<declared::StreamingUpdate> {
  static constexpr uint32_t kPacked = operand_set(kLogits, kProbs, kNewProbs);
  UQ_HOST_FN static void assume_usual(Options& options) { options.from_logits = true; }

  template <class Row>
  UQ_FN static void forward(Row& row) {
    using Pack = typename Row::Pack;
    const Softmax<Row> softmax(row, kTemperature, row.options().from_logits);
    const Update<Row> update(row, kWeightRatio, kDither);
    const auto logits = row.open(kLogits), probs = row.open(kProbs), new_probs = row.open(kNewProbs);
    const auto aleatoric = row.get(kAleatoric, 0), epistemic = row.get(kEpistemic, 0);
    const auto sums = sum_softmax(row, softmax, logits, 0);
    const auto stats = sums.stats();

    Sum<Row> divergence;
    const auto step = [&](const auto& at) UQ_INLINE {
      const auto exp_x = [&] { return softmax.term(at.load(logits, 0), stats.row_max).exp_x; };
      const Pack p = row.from_row_cache(at, 0, exp_x) * stats.inv_sum, old = at.load(probs, 0);
      at.store(new_probs, 0, update.mean(old, p));
      divergence.add(at, update.divergence(old, p));
    };
    row.sweep(step, divergence);
    row.put(kNewAleatoric, update.mean(aleatoric, sums.entropy(stats)));
    row.put(kNewEpistemic, update.epistemic(epistemic, divergence.value));
  }
};

// It keeps the mean of 1 - p too, whose digits a mean near 1 lacks.
struct SigmoidStreamingUpdate : Op<declared::SigmoidStreamingUpdate> {
  static constexpr bool kNeedsEveryRegister = true;
  static constexpr uint32_t kPacked = operand_set(kLogits, kProbs, kComplement, kAleatoric, kEpistemic,
                                                  kNewProbs, kNewComplement, kNewAleatoric, kNewEpistemic);
  UQ_HOST_FN static void assume_usual(Options& options) { options.from_logits = true; }
  static bool combines_lanes(const Call&) { return false; }

  template <class Row>
  UQ_FN static void forward(Row& row) {
    using Pack = typename Row::Pack;
    const Softmax<Row> softmax(row, kTemperature, row.options().from_logits);
    const Update<Row> update(row, kWeightRatio, kDither);
    const auto logits = row.open(kLogits), probs = row.open(kProbs), complements = row.open(kComplement),
               aleatorics = row.open(kAleatoric), epistemics = row.open(kEpistemic);
    const auto new_probs = row.open(kNewProbs), new_complements = row.open(kNewComplement),
               new_aleatorics = row.open(kNewAleatoric), new_epistemics = row.open(kNewEpistemic);
    row.sweep_members([&](const auto& at, int64_t k) UQ_INLINE {
      const Bernoulli<Pack> x(softmax, at.load(logits, k));
      const Pack p = at.load(probs, k), q = at.load(complements, k);
      const Pack aleatoric = at.load(aleatorics, k), epistemic = at.load(epistemics, k);
      at.store(new_probs, k, update.mean(p, x.p));
      at.store(new_complements, k, update.mean(q, x.q));
      at.store(new_aleatorics, k, update.mean(aleatoric, x.entropy));
      const Pack divergence = update.divergence(p, x.p) + update.divergence(q, x.q);
      at.store(new_epistemics, k, update.epistemic(epistemic, divergence));
    });
  }
};

using StreamingOps = OpList<StreamingUpdate, SigmoidStreamingUpdate>;

}  // namespace uq
