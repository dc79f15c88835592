// From logits to concentrations, α = scale · f(u) + prior, and the way back.
//
// Gradients travel as grad_log_alpha = α ∂L/∂α: it stays in range wherever the loss does, and ∂L/∂α does not.
#pragma once

#include "ops/row.h"

namespace uq {

// Every op that reads evidence starts with these operands; only a mixture has the last.
struct EvidenceOperand {
  static constexpr int kLogits = 0, kScale = 1, kPrior = 2, kMemberScale = 3;
};

template <class Declared>
struct EvidenceOp : Op<Declared> {
  static_assert(Declared::kLogits == EvidenceOperand::kLogits &&
                Declared::kScale == EvidenceOperand::kScale && Declared::kPrior == EvidenceOperand::kPrior);

  static bool combines_lanes(const Call& call) {
    return !call.backward || call.options.center || call.has(gradient(Declared::kScale)) ||
           call.has(gradient(Declared::kPrior));
  }
};

template <class Declared>
struct MixtureOp : EvidenceOp<Declared> {
  static constexpr bool kNeedsEveryRegister = true;
  static_assert(Declared::kMemberScale == EvidenceOperand::kMemberScale);

  static bool combines_lanes(const Call& call) {
    return EvidenceOp<Declared>::combines_lanes(call) || call.has(gradient(Declared::kMemberScale));
  }
};

template <class T>
UQ_FN T checked_concentration(T alpha) {
  return nan_unless(alpha > 0.0f, alpha);
}

// The mean of a head's finite logits, in two floats: near 1e4 one would be off by 5e-4, and so would every
// ln α. Each lane sums its logits less a pivot, the largest in its first step, so no sum holds the offset.
template <class Row>
UQ_FN CenterStats<typename Row::Scalar> measure_center(Row& row, const OneMember<Row>& head) {
  using Scalar = typename Row::Scalar;
  constexpr float kShrink = 0x1p-25f;  // then no sum overflows, even of classes masked by the lowest float
  Scalar pivot = -kInfinity;
  Sum<Row> count, excess;
  const auto step = [&](const auto& at) UQ_INLINE {
    const auto logit = at.load(head.stream, head.k);
    const auto finite = abs(logit) < kInfinity;
    if (any(pivot == -kInfinity)) {
      pivot = select(pivot == -kInfinity, kShrink * at.partial_max(select(finite, logit, -kInfinity)), pivot);
    }
    count.add(at, select(finite, typename Row::Pack(1.0f), 0.0f));
    excess.add(at, select(finite, kShrink * logit - pivot, 0.0f));
  };
  row.sweep_if(false, reading(head, step), count, excess);

  const Scalar lane_count = count.so_far(), lane_excess = excess.so_far();
  pivot = select(lane_count > 0.0f, pivot, 0.0f);
  Sum<Row> total, residual;
  total.value = lane_count * pivot + lane_excess;
  row.complete(count, total);
  const Scalar inv_count = reciprocal(max(1.0f, count.value));
  // The maximum changes nothing, but keeps the product from being fused into the sums that follow.
  const Scalar rough = max(-kLargest, total.value * inv_count);
  residual.value = lane_count * (pivot - rough) + lane_excess;
  row.complete(residual);
  const Scalar mean = rough + residual.value * inv_count;  // of a constant row, exactly
  const Scalar error = (residual.value - count.value * (mean - rough)) * inv_count;
  return {mean * (1 / kShrink), error * (1 / kShrink), inv_count};
}

template <class Row, bool kMixture>
struct Heads {
  using Scalar = typename Row::Scalar;
  using Pack = typename Row::Pack;

  struct Evidence {
    Pack logit, value, derivative, alpha, inv_alpha;  // before member_scale; f(u), f'(u), α and 1 / α
  };

  const Row& row;
  typename Row::Stream logits;
  Scalar scale, prior;
  bool shared;    // head k's logits are member_scale[k] times one set
  bool positive;  // whatever the logits are
  bool center;
  CenterStats<Scalar> lone_center;  // a mixture reads its heads' from the saved statistics

  // In a forward pass. Neither of these two names its result: nvcc would copy it, and keep the row in memory.
  UQ_FN static Heads read(Row& row, bool center) {
    CenterStats<Scalar> stats{0.0f, 0.0f, 0.0f};
    if (center) {
      const auto logits = row.open(EvidenceOperand::kLogits);
      UQ_ROLLED
      for (int k = 0; k < (kMixture ? row.call.members : 1); ++k) {
        if (k == 0 || !row.has(EvidenceOperand::kMemberScale)) stats = measure_center(row, {logits, k});
        save(row, center_stats_at(row, k), stats);
      }
      if (kMixture) row.barrier();
    }
    return {row, center, stats};
  }
  UQ_FN static Heads restored(const Row& row, bool center) {
    CenterStats<Scalar> stats{0.0f, 0.0f, 0.0f};
    if (center && !kMixture) stats = restore<CenterStats>(row, center_stats_at(row, 0));
    return {row, center, stats};
  }

  UQ_FN CenterStats<Scalar> center_of(int k) const {
    return kMixture ? restore<CenterStats>(row, center_stats_at(row, k)) : lone_center;
  }

  UQ_FN OneMember<Row> head(int k = 0) const { return {logits, k}; }

  UQ_FN Pack scaled(Pack logit, int k) const {
    return shared ? logit * row.get(EvidenceOperand::kMemberScale, 1, k) : logit;
  }

  template <class At>
  UQ_FN Evidence load(const At& at, int k = 0) const {
    Pack logit = at.load(logits, k);
    if (center) logit = (logit - center_of(k).mean_logit) - center_of(k).mean_logit_error;
    const auto absent = logit == -kInfinity;
    const Pack u = scaled(logit, k);
    const Options& options = row.options();
    Pack value, derivative;
    if (options.activation == Activation::kExp) {
      const Pack clamped = clamp(u, -options.clip, options.clip), power = exp(clamped);
      value = power;
      derivative = select(clamped == u, power, 0.0f);
    } else if (options.activation == Activation::kSoftplus) {
      const Pack decay = select(absent, 0.0f, exp(max(kUnderflow, -abs(u))));
      value = max(0.0f, u) + log1p(decay);
      derivative = select(u > 0.0f, 1.0f, decay) * reciprocal(1.0f + decay);
    } else {
      const float floor = options.activation == Activation::kRelu ? 0.0f : -kInfinity;
      value = max(floor, u);
      derivative = select(u > floor, Pack(1.0f), 0.0f);
    }
    value = select(absent, 0.0f, value);
    Pack alpha = scale * value + prior;
    if (!positive) {
      unusual_path();
      alpha = checked_concentration(alpha);
    }
    return {logit, value, derivative, alpha, reciprocal(alpha)};
  }

 private:
  UQ_FN Heads(const Row& row, bool center, const CenterStats<Scalar>& lone_center)
      : row(row),
        logits(row.open(EvidenceOperand::kLogits)),
        scale(nan_if_negative(row.get(EvidenceOperand::kScale, 1))),
        prior(nan_if_negative(row.get(EvidenceOperand::kPrior, 0))),
        shared(kMixture && row.has(EvidenceOperand::kMemberScale)),
        positive(row.options().activation != Activation::kIdentity && !any(prior == 0.0f)),
        center(center),
        lone_center(lone_center) {}

  // Only a centered call saves them, after all its other statistics.
  UQ_FN static int center_stats_at(const Row& row, int k) {
    return row.call.stats - (k + 1) * kStatsOf<CenterStats>;
  }
};

// Takes α ∂L/∂α for each class and head, heads innermost, to the gradients of all that made α. With G for it,
//
//   ∂L/∂u = G scale f'(u) / α        ∂L/∂scale = Σ G f(u) / α        ∂L/∂prior = Σ G / α
//
// and where u = member_scale · logit, a logit gets Σ_k ∂L/∂u member_scale, and a member Σ ∂L/∂u logit.
//
// Centering takes the mean of these gradients off each finite logit's. A first run of the sweep measures it:
// correcting the stored gradients afterwards would round half types twice.
template <class Row, bool kMixture>
struct HeadGradients {
  using Pack = typename Row::Pack;

  Row& row;
  const Heads<Row, kMixture>& heads;
  ValidMask<Row> valid;
  typename Row::Stream logits;
  typename Row::MemberSums member_sums;  // member_scale's gradient, or else each head's logits'
  Sum<Row> scale, prior;
  Pack shared_total = 0.0f;
  bool measuring;
  typename Row::Scalar mean_gradient = 0.0f;  // of one set of logits; while it is measured, `prior` sums it

  UQ_FN HeadGradients(Row& row, const Heads<Row, kMixture>& heads, ValidMask<Row> valid)
      : row(row),
        heads(heads),
        valid(valid),
        logits(row.open(kLogits)),
        member_sums(row, 0),
        measuring(heads.center && row.has(kLogits)) {
    if (wants_member_scale() || (measuring && has_own_logits())) member_sums.clear();
  }

  template <class Body>
  UQ_FN void sweep(Body body, typename Row::Scalar direct_prior = 0.0f) {
    const auto run = [&]() UQ_INLINE { row.sweep_if(wants_sums() || measuring, body, scale, prior); };
    if constexpr (!kMixture) {
      if (measuring) run(), finish_measuring();
      run();
    } else {
      // One copy of the body serves both runs, which halves the time to compile it but takes more registers.
      UQ_ROLLED
      for (;; finish_measuring()) {
        run();
        if (!measuring) break;
      }
    }
    row.put(kScale, valid.zero_ignored(scale.value));
    row.put(kPrior, valid.zero_ignored(prior.value + direct_prior));
    if (!wants_member_scale()) return;
    member_sums.finish();
    for (int k = 0; k < row.call.members; ++k) row.put(kMemberScale, valid.zero_ignored(member_sums[k]), k);
  }

  template <class At>
  UQ_FN void add(const At& at, int k, const typename Heads<Row, kMixture>::Evidence& evidence,
                 Pack grad_log_alpha) {
    const Pack inv_alpha = evidence.inv_alpha;
    if (wants_sums() && !measuring) {
      scale.add(at, grad_log_alpha * (evidence.value * inv_alpha));
      prior.add(at, grad_log_alpha * inv_alpha);
      if (kMixture && k % 4 == 3) scale.flush(), prior.flush();  // a step adds a term for every head
    }
    Pack grad_logit = grad_log_alpha * (heads.scale * evidence.derivative * inv_alpha);
    if (heads.shared) {
      const Pack logit = select(evidence.derivative == 0.0f, 0.0f, evidence.logit);  // not 0 times infinity
      if (wants_member_scale() && !measuring) member_sums.add(at, k, grad_logit * logit);
      shared_total =
          grad_logit * row.get(EvidenceOperand::kMemberScale, 1, k) + (k == 0 ? 0.0f : shared_total);
      if (k + 1 < row.call.members) return;
      grad_logit = shared_total;
    }
    if (!row.has(kLogits)) return;
    if (heads.center) {
      if (measuring) return has_own_logits() ? member_sums.add(at, k, grad_logit) : prior.add(at, grad_logit);
      const auto mean = has_own_logits() ? member_sums[k] * heads.center_of(k).inv_count : mean_gradient;
      grad_logit = select(abs(evidence.logit) < kInfinity, grad_logit - mean, grad_logit);
    }
    valid.store(at, logits, k, grad_logit);
  }

 private:
  static constexpr int kLogits = gradient(EvidenceOperand::kLogits),
                       kScale = gradient(EvidenceOperand::kScale), kPrior = gradient(EvidenceOperand::kPrior),
                       kMemberScale = gradient(EvidenceOperand::kMemberScale);

  UQ_FN void finish_measuring() {
    if (has_own_logits()) member_sums.finish();
    mean_gradient = prior.value * heads.center_of(0).inv_count;
    scale = prior = {};
    measuring = false;
  }

  UQ_FN bool has_own_logits() const { return kMixture && !heads.shared; }  // for each of several heads
  UQ_FN bool wants_sums() const { return row.has(kScale) || row.has(kPrior); }
  UQ_FN bool wants_member_scale() const { return kMixture && row.has(kMemberScale); }
};

// Factors on the classes' probabilities; ones if the operand is absent.
template <class Row>
struct Gate {
  typename Row::Stream stream;
  bool present;

  UQ_FN Gate(const Row& row, int operand) : stream(row.open(operand)), present(row.has(operand)) {}

  template <class At>
  UQ_FN typename Row::Pack load(const At& at) const {
    if (!present) return 1.0f;
    return nan_if_negative(at.load(stream, 0));
  }
};

}  // namespace uq
