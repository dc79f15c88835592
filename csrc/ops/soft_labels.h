// The two losses for a distribution y over the classes: soft labels, smoothed labels, or both.
//
// The class with the largest y, the top one, plays the part of a hard label. There 1 - y and 1 - q come from
// sums over the other classes, since the subtractions would cancel, and 1 - y multiplies a concentration.
#pragma once

#include "ops/kl.h"

namespace uq {

template <class Pack>
struct Probability {
  Pack value, complement;
};

template <class T>
struct LabelSummary {
  T top;  // travels as a label does: kIgnored for a row of zeros, NaN for an invalid one
  T inverse_sum, miss;
};

// y, from a target that holds either a class index or a number for each class.
template <class Row>
struct SoftLabels : LabelSummary<typename Row::Scalar> {
  using Scalar = typename Row::Scalar;
  using Pack = typename Row::Pack;
  const Options& options;
  typename Row::Stream stream;
  bool per_class;

  UQ_FN SoftLabels(const Row& row, int target, const LabelSummary<Scalar>& summary = {})
      : LabelSummary<Scalar>(summary),
        options(row.call.options),
        stream(row.open(target)),
        per_class(row.call.operands[target].per_class) {}

  UQ_FN static SoftLabels measure(Row& row, int target) {
    SoftLabels labels(row, target);
    Sum<Row> total, rest;
    if (labels.per_class) {
      Argmax<Row> largest;
      row.sweep(
          [&](const auto& at) {
            const Pack given = at.load(labels.stream, 0);
            total.add(at, nan_unless(given >= 0.0f, given));
            largest.add(at, given);
          },
          total);
      largest.finish(row);
      row.sweep(
          [&](const auto& at) {
            rest.add(at, select(at.index() == largest.index, 0.0f, at.load(labels.stream, 0)));
          },
          rest);
      labels.top = select(total.value == 0.0f, Scalar(kIgnored), largest.index + taint(total.value));
      labels.inverse_sum = 1.0f / total.value;
    } else {
      labels.top = row.label(target);
      labels.inverse_sum = 1.0f;
    }
    labels.miss = rest.value * labels.inverse_sum * labels.options.label_kept +
                  labels.options.label_floor * float(row.call.classes - 1);
    return labels;
  }

  // The mean of the class weights before smoothing. An invalid row's is 1, so that it spoils no other row.
  UQ_FN Scalar weight(Row& row, int class_weight) const {
    if (!row.has(class_weight)) return 1.0f;
    if (!per_class) return row.lookup(class_weight, this->top);
    const auto weights = row.open(class_weight);
    Sum<Row> sum;
    row.sweep([&](const auto& at) { sum.add(at, at.load(stream, 0) * at.load(weights, 0)); }, sum);
    return select(this->top >= 0.0f, sum.value * this->inverse_sum, 1.0f);
  }

  template <class At>
  UQ_FN auto is_top(const At& at) const {
    return at.index() == this->top;
  }

  // `top_complement` is the sum of `value` over the other classes.
  template <class At>
  UQ_FN Probability<Pack> complete(const At& at, Pack value, Scalar top_complement) const {
    return {value, select(is_top(at), top_complement, 1.0f - value)};
  }

  template <class At>
  UQ_FN Probability<Pack> load(const At& at) const {
    const Pack given = per_class ? at.load(stream, 0) : select(is_top(at), Pack(1.0f), 0.0f);
    return complete(at, given * (this->inverse_sum * options.label_kept) + options.label_floor, this->miss);
  }
};

// The KL term of a loss, on y + (1 - y) α if the options say so.
template <class Row>
struct SoftPenalty {
  using Scalar = typename Row::Scalar;
  using Pack = typename Row::Pack;
  const Call& call;
  Scalar weight;
  bool active;

  UQ_FN SoftPenalty(const Row& row, int kl_weight)
      : call(row.call), weight(row.get(kl_weight, 0)), active(any(!(weight == 0.0f))) {}

  UQ_FN Pack concentration(const Probability<Pack>& y, Pack alpha) const {
    return call.options.kl_mask_target ? y.value + y.complement * alpha : alpha;
  }
  UQ_FN Pack log_slope(const Probability<Pack>& y, Pack alpha, Scalar pull) const {
    const Pack seen = concentration(y, alpha), slope = uniform_kl_log_slope(call, seen, pull);
    return call.options.kl_mask_target ? slope * (y.complement * alpha * reciprocal(seen)) : slope;
  }
};

// The sums over one head.
template <class Row>
struct SoftHeadSummary {
  using Scalar = typename Row::Scalar;
  Scalar strength, own, others;  // the last two are gated: the top class, and the rest
  UniformKl<Scalar> kl;

  template <bool kMixture>
  UQ_FN SoftHeadSummary(Row& row, const Heads<Row, kMixture>& heads, int k, const Gate<Row>& gate,
                        const SoftLabels<Row>& labels, const SoftPenalty<Row>& penalty) {
    Sum<Row> alphas, own_sum, others_sum, seen_sum;
    SumOfH<Row> h_sum;
    row.sweep(
        [&](const auto& at) {
          const auto alpha = heads.load(at, k).alpha, mass = alpha * gate.load(at);
          row.keep(at, k, alpha);
          alphas.add(at, alpha);
          own_sum.add(at, select(labels.is_top(at), mass, 0.0f));
          others_sum.add(at, select(labels.is_top(at), 0.0f, mass));
          if (!penalty.active) return;
          const auto seen = penalty.concentration(labels.load(at), alpha);
          seen_sum.add(at, seen);
          h_sum.add(at, seen);
        },
        alphas, own_sum, others_sum, seen_sum, h_sum);
    strength = alphas.value + taint(alphas.value);
    own = own_sum.value;
    others = others_sum.value + taint(strength);
    if (penalty.active) kl = {row.call, h_sum.value, seen_sum.value};
  }
};

// -ln(mass / total), also where the quotient underflows.
template <class Pack, class Scalar>
UQ_FN Pack surprise(Pack mass, Scalar inverse_total) {
  const auto faint = mass * inverse_total < kTiny;
  const Pack lifted = select(faint, mass * 0x1p100f, mass) * inverse_total;
  return select(lifted == 0.0f, kInfinity, select(faint, Pack(100 * kLn2), 0.0f) - log(lifted));
}

// y times a class's loss, which may be infinite where y is 0.
template <class Pack>
UQ_FN Pack weighted(const Probability<Pack>& y, Pack loss) {
  return select(y.value == 0.0f, 0.0f, y.value * loss);
}

// q - y
template <class Pack>
UQ_FN Pack residual(const Probability<Pack>& q, const Probability<Pack>& y) {
  return q.value * y.complement - y.value * q.complement;
}

struct SoftEvidentialLoss : EvidenceOp {
  static constexpr const char* kName = "soft_evidential_loss";
  enum { kGate = kPrior + 1, kTarget, kKlWeight, kClassWeight };

  template <class T>
  struct Saved {
    T weight, inverse_total, miss, kl_pull;
    T linear;     // the part of the slope by q that all classes share; τ(S) for "digamma"
    T damping;    // 1 / (S + 1) for "mse"
    T gap_slope;  // the top class's, for "digamma"
  };
  static constexpr int kRowSlots = kSlotsOf<Saved> + kSlotsOf<LabelSummary>;

  UQ_FN static bool is_squared(DataTerm term) { return term == DataTerm::kBrier || term == DataTerm::kMse; }

  template <class Row>
  UQ_FN static void forward(Row& row) {
    using Scalar = typename Row::Scalar;
    const auto labels = SoftLabels<Row>::measure(row, kTarget);
    const Heads<Row, false> heads(row);
    const Gate<Row> gate(row, kGate);
    const SoftPenalty<Row> penalty(row, kKlWeight);
    const SoftHeadSummary<Row> head(row, heads, 0, gate, labels, penalty);

    const DataTerm term = row.call.options.data_term;
    const Scalar inverse_total = 1.0f / (head.own + head.others), miss = head.others * inverse_total;
    Saved<Scalar> saved{
        labels.weight(row, kClassWeight), inverse_total, miss, head.kl.pull, 0.0f, 0.0f, 0.0f};
    Scalar top_loss = log1p_ratio(head.others, head.own), delta_strength = 0.0f;
    if (term == DataTerm::kDigamma) {
      const DeltaGap<Scalar> gap(head.own, head.others);
      top_loss = top_loss + gap.value;
      delta_strength = delta(head.strength);
      saved.linear = tau(head.strength);
      saved.gap_slope = gap.slope;
    }

    Sum<Row> loss, centre, variance;
    row.sweep(
        [&](const auto& at) {
          const auto mass = row.reuse(at, 0, [&] { return heads.load(at).alpha; }) * gate.load(at);
          const auto y = labels.load(at);
          if (is_squared(term)) {
            const auto q = labels.complete(at, mass * inverse_total, miss);
            const auto error = residual(q, y);
            loss.add(at, error * error);
            centre.add(at, q.value * error);
            variance.add(at, q.value * q.complement);
          } else {
            auto each = surprise(mass, inverse_total);
            if (term == DataTerm::kDigamma) each = each + (delta_strength - delta(mass));
            loss.add(at, weighted(y, select(labels.is_top(at), top_loss, each)));
          }
        },
        loss, centre, variance);
    if (is_squared(term)) {
      if (term == DataTerm::kMse) saved.damping = 1.0f / (head.strength + 1.0f);
      const Scalar spread = variance.value * saved.damping;
      loss.value = loss.value + spread;
      saved.linear = -2.0f * centre.value - spread * (2.0f + head.strength * saved.damping);
    }
    save(row, 0, saved);
    save<LabelSummary>(row, kSlotsOf<Saved>, labels);
    Counted<Row>{labels.top}.finish(row, loss.value + penalty.weight * head.kl.value, saved.weight);
  }

  // Every data term has α ∂L/∂α = q slope - direct.
  template <class Row>
  UQ_FN static void backward(Row& row) {
    const SoftLabels<Row> labels(row, kTarget, restore<LabelSummary>(row, kSlotsOf<Saved>));
    const Counted<Row> counted{labels.top};
    const Heads<Row, false> heads(row);
    const Gate<Row> gate(row, kGate);
    const SoftPenalty<Row> penalty(row, kKlWeight);
    const auto by_gate = row.open(gradient(kGate));
    const auto saved = restore<Saved>(row, 0);
    const auto upstream = counted.upstream(row) * saved.weight;
    const DataTerm term = row.call.options.data_term;

    HeadGradients<Row, false> gradients(row, heads, counted);
    gradients.sweep([&](const auto& at) {
      const auto evidence = heads.load(at);
      const auto factor = gate.load(at), ungated = evidence.alpha * saved.inverse_total;
      const auto y = labels.load(at), q = labels.complete(at, ungated * factor, saved.miss);
      auto slope = y.complement, direct = y.value * q.complement;
      if (is_squared(term)) {
        slope = saved.linear + 2.0f * (residual(q, y) + saved.damping * q.complement);
        direct = 0.0f;
      } else if (term == DataTerm::kDigamma) {
        const auto gap_slope = tau(evidence.alpha) - q.value * saved.linear;
        slope = slope + slope * saved.linear;
        direct = direct + y.value * select(labels.is_top(at), saved.gap_slope, gap_slope);
      }
      auto pull = q.value * slope - direct;
      if (penalty.active) pull = pull + penalty.weight * penalty.log_slope(y, evidence.alpha, saved.kl_pull);
      gradients.add(at, 0, evidence, upstream * pull);
      if (row.has(gradient(kGate))) {
        const auto by_factor = ungated * slope - direct * reciprocal(max(kTiny, factor));
        at.store(by_gate, 0, counted.or_zero(upstream * by_factor));
      }
    });
  }
};

struct SoftMixtureLoss : EvidenceOp {
  static constexpr const char* kName = "soft_mixture_loss";
  enum { kWeights = kMemberScale + 1, kGate, kTarget, kKlWeight };

  template <class T>
  struct Saved {
    T inverse_total, miss, mean_kl;
  };
  template <class T>
  struct Member {
    T weight, inverse_strength, kl, kl_pull;
  };
  // After each Member comes its baseline: the mean, under its own p, of the slope by the mixed probability.
  static constexpr int kRowSlots = kSlotsOf<Saved> + kSlotsOf<LabelSummary>;
  static constexpr int kMemberSlots = kSlotsOf<Member> + 1, kTallies = 1;
  UQ_FN static int member_slot(int k) { return kRowSlots + k * kMemberSlots; }
  UQ_FN static int baseline_slot(int k) { return member_slot(k) + kSlotsOf<Member>; }

  // The gated mass of some classes is `mean` times `factor`.
  template <class Row>
  struct Mixed {
    using Pack = typename Row::Pack;
    Probability<Pack> y;
    Pack mean, factor, slope, direct;

    template <class At>
    UQ_FN Mixed(Row& row, const At& at, const Heads<Row, true>& heads, const Gate<Row>& gate,
                const SoftLabels<Row>& labels, const Saved<typename Row::Scalar>& saved)
        : y(labels.load(at)), factor(gate.load(at)) {
      mean = sum_members<Pack>(row.call.members, [&](int k) {
        const auto member = restore<Member>(row, member_slot(k));
        const auto compute = [&] { return heads.load(at, k).alpha; };
        const Pack alpha = row.remember(k, [&] { return row.reuse(at, k, compute); });
        return alpha * member.inverse_strength * member.weight;
      });
      slope = y.complement * saved.inverse_total;
      direct = y.value * labels.complete(at, mean * factor * saved.inverse_total, saved.miss).complement;
    }
    UQ_FN Pack by_mean() const { return factor * slope - direct * reciprocal(max(kTiny, mean)); }
    UQ_FN Pack by_factor() const { return mean * slope - direct * reciprocal(max(kTiny, factor)); }
  };

  template <class Row>
  UQ_FN static void forward(Row& row) {
    using Scalar = typename Row::Scalar;
    const auto labels = SoftLabels<Row>::measure(row, kTarget);
    const Heads<Row, true> heads(row);
    const Weights<Row> weights(row, kWeights);
    const Gate<Row> gate(row, kGate);
    const SoftPenalty<Row> penalty(row, kKlWeight);

    Compensated<Scalar> own, others, kl;
    for (int k = 0; k < row.call.members; ++k) {
      const SoftHeadSummary<Row> head(row, heads, k, gate, labels, penalty);
      const Member<Scalar> member{weights[k], 1.0f / head.strength, head.kl.value, head.kl.pull};
      own.add(member.weight * (head.own * member.inverse_strength));
      others.add(member.weight * (head.others * member.inverse_strength));
      kl.add(member.weight * member.kl);
      save(row, member_slot(k), member);
    }
    row.publish();
    const Scalar inverse_total = 1.0f / (own.value() + others.value());
    const Scalar top_loss = log1p_ratio(others.value(), own.value());
    const Saved<Scalar> saved{inverse_total, others.value() * inverse_total, kl.value()};

    typename Row::Tally baseline(row, 0);
    baseline.clear();
    Sum<Row> loss;
    row.sweep(
        [&](const auto& at) {
          const Mixed<Row> mixed(row, at, heads, gate, labels, saved);
          const auto each = surprise(mixed.mean * mixed.factor, inverse_total), by_mean = mixed.by_mean();
          loss.add(at, weighted(mixed.y, select(labels.is_top(at), top_loss, each)));
          for (int k = 0; k < row.call.members; ++k) {
            const auto alpha = row.recall(k, [&] { return heads.load(at, k).alpha; });
            baseline.add(at, k, alpha * restore<Member>(row, member_slot(k)).inverse_strength * by_mean);
          }
        },
        loss);
    baseline.finish();
    for (int k = 0; k < row.call.members; ++k) row.set_slot(baseline_slot(k), baseline[k]);
    save(row, 0, saved);
    save<LabelSummary>(row, kSlotsOf<Saved>, labels);
    Counted<Row>{labels.top}.finish(row, loss.value + penalty.weight * saved.mean_kl);
  }

  template <class Row>
  UQ_FN static void backward(Row& row) {
    const SoftLabels<Row> labels(row, kTarget, restore<LabelSummary>(row, kSlotsOf<Saved>));
    const Counted<Row> counted{labels.top};
    const Heads<Row, true> heads(row);
    const Gate<Row> gate(row, kGate);
    const SoftPenalty<Row> penalty(row, kKlWeight);
    const auto by_gate = row.open(gradient(kGate));
    const auto saved = restore<Saved>(row, 0);
    const auto upstream = counted.upstream(row);

    HeadGradients<Row, true> gradients(row, heads, counted);
    gradients.sweep([&](const auto& at) {
      const Mixed<Row> mixed(row, at, heads, gate, labels, saved);
      if (row.has(gradient(kGate))) at.store(by_gate, 0, counted.or_zero(upstream * mixed.by_factor()));
      const auto by_mean = mixed.by_mean();
      for (int k = 0; k < row.call.members; ++k) {
        const auto member = restore<Member>(row, member_slot(k));
        const auto evidence = heads.load(at, k);
        auto pull = evidence.alpha * member.inverse_strength * (by_mean - row.slot(baseline_slot(k)));
        if (penalty.active) {
          pull = pull + penalty.weight * penalty.log_slope(mixed.y, evidence.alpha, member.kl_pull);
        }
        gradients.add(at, k, evidence, (upstream * member.weight) * pull);
      }
    });

    if (!row.has(gradient(kWeights))) return;
    const auto by_weight = upstream * Weights<Row>(row, kWeights).inverse_sum;
    for (int k = 0; k < row.call.members; ++k) {
      const auto surplus = restore<Member>(row, member_slot(k)).kl - saved.mean_kl;
      const auto slope = row.slot(baseline_slot(k)) + penalty.weight * surplus;
      row.put(gradient(kWeights), counted.or_zero(by_weight * slope), k);
    }
  }
};

using SoftLabelOps = OpList<SoftEvidentialLoss, SoftMixtureLoss>;

}  // namespace uq
