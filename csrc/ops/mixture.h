// Mixtures of Dirichlet heads: the losses and the Fisher proxy.
#pragma once

#include "ops/kl.h"
#include "ops/mixture_uncertainty.h"
#include "ops/softmax.h"

namespace uq {

struct MixtureLoss : EvidenceOp {
  static constexpr const char* kName = "mixture_loss";
  enum { kWeights = kMemberScale + 1, kGate, kTarget, kKlWeight };

  template <class T>
  struct Saved {
    T by_others, by_own, mean_kl;  // the loss's slopes by the mixture's gated mass off and on the target
  };
  template <class T>
  struct Member {
    T weight, inverse_strength, own, others, kl, kl_pull;
  };
  static constexpr int kRowSlots = kSlotsOf<Saved>, kMemberSlots = kSlotsOf<Member>, kTallies = 1;

  template <class Row>
  UQ_FN static void forward(Row& row) {
    using Scalar = typename Row::Scalar;
    const auto counted = Counted<Row>::by_label(row, kTarget);
    const Heads<Row, true> heads(row);
    const Weights<Row> weights(row, kWeights);
    const Gate<Row> gate(row, kGate);
    const Penalty<Row> penalty(row, kKlWeight, counted.label);

    Compensated<Scalar> own, others, kl;
    for (int k = 0; k < row.call.members; ++k) {
      const HeadSummary<Row> head(row, heads, k, gate, counted.label, penalty);
      const Scalar inverse = 1.0f / head.strength;
      const Member<Scalar> member{weights[k],    inverse,     head.own * inverse, head.others * inverse,
                                  head.kl.value, head.kl.pull};
      own.add(member.weight * member.own);
      others.add(member.weight * member.others);
      kl.add(member.weight * member.kl);
      save(row, kRowSlots + k * kMemberSlots, member);
    }
    const Scalar by_others = 1.0f / (own.value() + others.value());
    save(row, 0, Saved<Scalar>{by_others, -others.value() * by_others / own.value(), kl.value()});
    counted.finish(row, log1p_ratio(others.value(), own.value()) + penalty.weight * kl.value());
  }

  template <class Row>
  UQ_FN static void backward(Row& row) {
    const auto counted = Counted<Row>::by_label(row, kTarget);
    const Heads<Row, true> heads(row);
    const Gate<Row> gate(row, kGate);
    const Penalty<Row> penalty(row, kKlWeight, counted.label);
    const auto by_gate = row.open(gradient(kGate));
    const auto saved = restore<Saved>(row, 0);
    const auto upstream = counted.upstream(row), kl_weight = upstream * penalty.weight;
    const auto by_own = upstream * saved.by_own, by_others = upstream * saved.by_others;
    const auto baseline = [&](const auto& member) { return by_own * member.own + by_others * member.others; };

    HeadGradients<Row, true> gradients(row, heads, counted);
    gradients.sweep([&](const auto& at) {
      const auto by_mass = select(at.index() == counted.label, by_own, by_others);
      const auto by_probability = by_mass * gate.load(at);
      typename Row::Pack mean = 0.0f;
      for (int k = 0; k < row.call.members; ++k) {
        const auto member = restore<Member>(row, kRowSlots + k * kMemberSlots);
        const auto evidence = heads.load(at, k);
        const auto share = evidence.alpha * (member.weight * member.inverse_strength);
        auto pull = share * (by_probability - baseline(member));
        if (penalty.active) {
          pull = pull + (kl_weight * member.weight) * penalty.log_slope(at, evidence.alpha, member.kl_pull);
        }
        gradients.add(at, k, evidence, pull);
        mean = mean + share;
      }
      if (row.has(gradient(kGate))) at.store(by_gate, 0, counted.or_zero(by_mass * mean));
    });

    if (!row.has(gradient(kWeights))) return;
    const Weights<Row> weights(row, kWeights);
    for (int k = 0; k < row.call.members; ++k) {
      const auto member = restore<Member>(row, kRowSlots + k * kMemberSlots);
      const auto slope = baseline(member) + kl_weight * (member.kl - saved.mean_kl);
      row.put(gradient(kWeights), counted.or_zero(slope * weights.inverse_sum), k);
    }
  }
};

struct MixtureTargetKl : EvidenceOp {
  static constexpr const char* kName = "mixture_target_kl";
  enum { kTarget = kMemberScale + 1 };
  static constexpr int kMemberSlots = kSlotsOf<PairKl>, kTallies = 1;

  template <class At, class Pack, class Scalar>
  UQ_FN static Pair<Pack> pair(const Options& options, const At& at, Pack alpha, Scalar label) {
    const Pack wanted = select(at.index() == label, Pack(options.concentration), 1.0f);
    return options.reverse ? Pair<Pack>{alpha, wanted} : Pair<Pack>{wanted, alpha};
  }

  template <class Row>
  UQ_FN static void forward(Row& row) {
    const auto counted = Counted<Row>::by_label(row, kTarget);
    const Heads<Row, true> heads(row);
    Compensated<typename Row::Scalar> total;
    for (int k = 0; k < row.call.members; ++k) {
      PairKl<typename Row::Scalar> kl;
      total.add(kl.measure(row, [&](const auto& at) {
        return pair(row.call.options, at, heads.load(at, k).alpha, counted.label);
      }));
      save(row, k * kMemberSlots, kl);
    }
    counted.finish(row, total.value() / float(row.call.members));
  }

  template <class Row>
  UQ_FN static void backward(Row& row) {
    const auto counted = Counted<Row>::by_label(row, kTarget);
    const Heads<Row, true> heads(row);
    const auto upstream = counted.upstream(row) / float(row.call.members);
    HeadGradients<Row, true> gradients(row, heads, counted);
    gradients.sweep([&](const auto& at) {
      for (int k = 0; k < row.call.members; ++k) {
        const auto kl = restore<PairKl>(row, k * kMemberSlots);
        const auto evidence = heads.load(at, k);
        const auto x = pair(row.call.options, at, evidence.alpha, counted.label);
        const auto pull =
            row.call.options.reverse ? kl.alpha_log_slope(at, x) : x.beta * kl.beta_slope(at, x);
        gradients.add(at, k, evidence, upstream * pull);
      }
    });
  }
};

struct FisherProxy : Op {
  static constexpr const char* kName = "fisher_proxy";
  enum { kLogits, kTarget, kProxy = kFirstOutput };
  static constexpr bool kDifferentiable = false;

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
    const Counted<Row> counted{row.has(kTarget) ? row.label(kTarget) : pseudo_label(row, logits)};
    auto fault = taint(counted.label);
    for (int k = 0; k < row.call.members; ++k) {
      const auto peak = largest_of(row, logits, k);
      Sum<Row> own, others, squares;
      row.sweep(
          [&](const auto& at) {
            const auto mass = exp2((at.load(logits, k) - peak) * kLog2e);
            const auto is_target = at.index() == counted.label;
            const auto theirs = select(is_target, 0.0f, mass);
            own.add(at, select(is_target, mass, 0.0f));
            others.add(at, theirs);
            squares.add(at, theirs * theirs);
          },
          own, others, squares);
      const auto total = own.value + others.value;
      const auto proxy = (others.value * others.value + squares.value) / (total * total);
      row.put(kProxy, counted.or_zero(proxy), k);
      fault = fault + taint(proxy);
    }
    // A fault in one head is a fault of the row.
    fault = counted.or_zero(fault);
    if (!any(!(fault == 0.0f))) return;
    for (int k = 0; k < row.call.members; ++k) row.put(kProxy, row.get(kProxy, 0, k) + fault, k);
  }
};

using MixtureOps = OpList<MixtureLoss, MixtureTargetKl, MixtureUncertainty, FisherProxy>;

}  // namespace uq
