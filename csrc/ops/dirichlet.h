// Dirichlet evidence, gate and KL.
#pragma once

#include "ops/kl.h"

namespace uq {

struct DirichletKl : Op {
  static constexpr const char* kName = "dirichlet_kl";
  enum { kAlpha, kKl = kFirstOutput };
  static constexpr int kRowSlots = 1;

  template <class Row>
  UQ_FN static void forward(Row& row) {
    const auto alphas = row.open(kAlpha);
    Sum<Row> strength;
    SumOfH<Row> h_sum;
    row.sweep(
        [&](const auto& at) {
          const auto alpha = checked_concentration(at.load(alphas, 0));
          strength.add(at, alpha);
          h_sum.add(at, alpha);
        },
        strength, h_sum);
    const UniformKl<typename Row::Scalar> kl(row.call, h_sum.value, strength.value);
    row.put(kKl, kl.value);
    row.set_slot(0, kl.pull);
  }

  template <class Row>
  UQ_FN static void backward(Row& row) {
    const auto alphas = row.open(kAlpha), gradients = row.open(gradient(kAlpha));
    const auto upstream = row.get(kKl, 0), pull = row.slot(0);
    row.sweep([&](const auto& at) {
      const auto alpha = at.load(alphas, 0), factor = upstream * reciprocal(alpha);
      at.store(gradients, 0, factor * uniform_kl_log_slope(row.call, alpha, pull));
    });
  }
};

struct DirichletPairKl : Op {
  static constexpr const char* kName = "dirichlet_pair_kl";
  enum { kAlpha, kOther, kKl = kFirstOutput };
  static constexpr int kRowSlots = kSlotsOf<PairKl>;

  template <class Row>
  UQ_FN static auto loader(const Row& row) {
    return [alphas = row.open(kAlpha), others = row.open(kOther)](const auto& at) {
      return Pair<typename Row::Pack>{checked_concentration(at.load(alphas, 0)),
                                      checked_concentration(at.load(others, 0))};
    };
  }

  template <class Row>
  UQ_FN static void forward(Row& row) {
    PairKl<typename Row::Scalar> kl;
    row.put(kKl, kl.measure(row, loader(row)));
    save(row, 0, kl);
  }

  template <class Row>
  UQ_FN static void backward(Row& row) {
    const auto load = loader(row);
    const auto by_alpha = row.open(gradient(kAlpha)), by_other = row.open(gradient(kOther));
    const auto kl = restore<PairKl>(row, 0);
    const auto upstream = row.get(kKl, 0);
    row.sweep([&](const auto& at) {
      const auto x = load(at);
      if (row.has(gradient(kAlpha))) {
        at.store(by_alpha, 0, upstream * kl.alpha_log_slope(at, x) * reciprocal(x.alpha));
      }
      if (row.has(gradient(kOther))) at.store(by_other, 0, upstream * kl.beta_slope(at, x));
    });
  }
};

struct EvidentialLoss : EvidenceOp {
  static constexpr const char* kName = "evidential_loss";
  enum { kGate = kPrior + 1, kTarget, kKlWeight, kClassWeight };

  // With q the gated probability, every data term has α ∂L/∂α = q (linear + quadratic q) off the target.
  template <class T>
  struct Saved {
    T inverse_total, linear, quadratic, own, kl_pull;
  };
  static constexpr int kRowSlots = kSlotsOf<Saved>;

  template <class Row>
  UQ_FN static void forward(Row& row) {
    using Scalar = typename Row::Scalar;
    const auto counted = Counted<Row>::by_label(row, kTarget);
    const Heads<Row, false> heads(row);
    const Gate<Row> gate(row, kGate);
    const Penalty<Row> penalty(row, kKlWeight, counted.label);
    const HeadSummary<Row> head(row, heads, 0, gate, counted.label, penalty);

    const Scalar inverse_total = 1.0f / (head.own + head.others);
    const Scalar hit = head.own * inverse_total, miss = head.others * inverse_total;
    Saved<Scalar> saved{inverse_total, 1.0f, 0.0f, -miss, head.kl.pull};
    Scalar loss;
    const DataTerm term = row.call.options.data_term;
    if (term == DataTerm::kLog || term == DataTerm::kDigamma) {
      loss = log1p_ratio(head.others, head.own);
      if (term == DataTerm::kDigamma) {
        const DeltaGap<Scalar> gap(head.own, head.others);
        loss = loss + gap.value;
        saved.linear = 1.0f + tau(head.strength);
        saved.own = -miss - gap.slope;
      }
    } else {
      // A second sweep, because squares of concentrations overflow before they are normalised.
      Sum<Row> squares;
      row.sweep(
          [&](const auto& at) {
            const auto q = heads.load(at).alpha * gate.load(at) * inverse_total;
            squares.add(at, select(at.index() == counted.label, 0.0f, q * q));
          },
          squares);
      const Scalar brier = miss * miss + squares.value, centre = squares.value - hit * miss;
      const Scalar variance = miss * (1.0f + hit) - squares.value;
      const Scalar damping = term == DataTerm::kMse ? 1.0f / (head.strength + 1.0f) : 0.0f;
      const Scalar shrinking = variance * (head.strength * damping);
      loss = brier + variance * damping;
      saved.linear = damping * (2.0f * (1.0f - variance) - shrinking) - 2.0f * centre;
      saved.quadratic = 2.0f * (1.0f - damping);
      saved.own = hit * (damping * (2.0f * centre - shrinking) - 2.0f * brier);
    }
    save(row, 0, saved);
    counted.finish(row, loss + penalty.weight * head.kl.value, row.lookup(kClassWeight, counted.label));
  }

  template <class Row>
  UQ_FN static void backward(Row& row) {
    const auto counted = Counted<Row>::by_label(row, kTarget);
    const Heads<Row, false> heads(row);
    const Gate<Row> gate(row, kGate);
    const Penalty<Row> penalty(row, kKlWeight, counted.label);
    const auto by_gate = row.open(gradient(kGate));
    const auto saved = restore<Saved>(row, 0);
    const auto upstream = counted.upstream(row) * row.lookup(kClassWeight, counted.label);
    const auto linear = upstream * saved.linear, quadratic = upstream * saved.quadratic;
    const auto own = upstream * saved.own, kl_weight = upstream * penalty.weight;

    HeadGradients<Row, false> gradients(row, heads, counted);
    gradients.sweep([&](const auto& at) {
      const auto evidence = heads.load(at);
      const auto factor = gate.load(at);
      const auto is_target = at.index() == counted.label;
      const auto ungated = evidence.alpha * saved.inverse_total, q = ungated * factor;
      const auto slope = linear + quadratic * q;
      auto pull = select(is_target, own, q * slope);
      if (penalty.active) pull = pull + kl_weight * penalty.log_slope(at, evidence.alpha, saved.kl_pull);
      gradients.add(at, 0, evidence, pull);
      if (row.has(gradient(kGate))) {
        const auto at_target = own * reciprocal(max(kTiny, factor));
        at.store(by_gate, 0, counted.or_zero(select(is_target, at_target, ungated * slope)));
      }
    });
  }
};

using DirichletOps = OpList<DirichletKl, DirichletPairKl, EvidentialLoss>;

}  // namespace uq
