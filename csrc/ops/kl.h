// The KL divergence between Dirichlets, as building blocks for the ops. docs/accuracy.md has the algebra.
#pragma once

#include "math/gamma.h"
#include "ops/evidence.h"
#include "ops/labels.h"

namespace uq {

// A KL is never negative, and with one class it is 0, where huge terms would leave their rounding errors.
template <class T>
UQ_FN T finished_kl(const Call& call, T kl) {
  return call.classes == 1 ? propagate_nan(abs(kl)) : max(0.0f, kl);
}

// Σ h(α). Where a logarithm is dear, a few steps' classes share one, of the product of their mantissas.
template <class Row>
struct SumOfH : Sum<Row> {
  using Pack = typename Row::Pack;
  typename Row::Scalar mantissas = 1.0f;

  template <class At>
  UQ_FN void add(const At& at, Pack alpha) {
    if constexpr (Row::kHasFastLog) {
      Sum<Row>::add(at, h(alpha));
    } else {
      Pack log_power;
      mantissas = mantissas * at.partial_product(quick_split(alpha, log_power));
      Sum<Row>::add(at, h_rest(alpha) - 0.5f * log_power);
    }
  }
  UQ_FN void before_flush() {
    this->value = this->value - 0.5f * log(mantissas);
    mantissas = 1.0f;
  }
};

// KL[Dir(α) ‖ Dir(1)], from Σ h(α) and Σ α.
template <class T>
struct UniformKl {
  T value = 0.0f, common_term = 0.0f;

  UQ_FN UniformKl() {}
  UQ_FN UniformKl(const Call& call, T h_sum, T strength) {
    const float classes = float(call.classes);
    const T spread = (classes - 1) * (log(strength * call.inv_classes) + delta(strength));
    value = finished_kl(call, (h_sum - h(strength)) + spread + call.options.uniform_kl_constant);
    common_term = divide(classes - (strength - classes) * tau(strength), strength);
  }
};

// The KL is Σ h(α) plus a function of S alone, whose derivative is `common_term`. So
// α ∂KL/∂α = α h'(α) + α common_term. With one class the KL is constant, and those two terms
// would leave their rounding errors.
template <class Pack, class Scalar>
UQ_FN Pack uniform_kl_grad_log_alpha(const Call& call, Pack alpha, Scalar common_term) {
  if (call.classes > 1) return h_grad_log(alpha) + alpha * common_term;
  unusual_path();
  return propagate_nan(alpha * common_term);
}

// The KL term of a loss. If it masks the target it sees y + (1 - y) α, which is 1 at a hard label.
template <class Row>
struct Penalty {
  using Scalar = typename Row::Scalar;
  using Pack = typename Row::Pack;
  const Call& call;
  Scalar weight;
  bool masks, active;

  UQ_FN Penalty(const Row& row, int kl_weight)
      : call(row.call),
        weight(nan_if_negative(row.get(kl_weight, 0))),
        masks(row.call.options.kl_mask_target),
        active(any(!(weight == 0.0f))) {}

  UQ_FN Pack seen(const Probability<Pack>& y, Pack alpha) const {
    return masks ? y.value + y.complement * alpha : alpha;
  }

  template <class At>
  UQ_FN Pack grad_log_alpha(const At& at, const OneHot<Scalar>& y, Pack alpha, Scalar common_term) const {
    const Pack gradient = uniform_kl_grad_log_alpha(call, alpha, common_term);
    if (!masks || !at.may_hold(y.label)) return gradient;
    unusual_path();
    return select(at.index() == y.label, 0.0f, gradient);
  }

  // ∂ln(seen)/∂ln α = (1 - y) α / seen.
  template <class At>
  UQ_FN Pack grad_log_alpha(const At&, const Probability<Pack>& y, Pack alpha, Scalar common_term) const {
    const Pack masked = seen(y, alpha), gradient = uniform_kl_grad_log_alpha(call, masked, common_term);
    return masks ? gradient * (y.complement * alpha * reciprocal(masked)) : gradient;
  }
};

// All that a loss needs from one head, in one sweep. The target's part is summed apart from the others',
// since a total minus that part would cancel.
template <class Row>
struct HeadSummary {
  using Scalar = typename Row::Scalar;
  Scalar strength, alpha_target, alpha_rest;  // the last two are gated
  UniformKl<Scalar> kl;

  template <class Source, class Labels>
  UQ_FN HeadSummary(Row& row, const Source& heads, int k, const Gate<Row>& gate, const Labels& labels,
                    const Penalty<Row>& penalty) {
    using Pack = typename Row::Pack;
    Sum<Row> target_sum, rest_sum, gated_target, gated_rest, seen_sum;
    SumOfH<Row> h_sum;
    const auto step = [&](const auto& at) UQ_INLINE {
      Pack alpha = heads.load(at, k).alpha;
      if (Labels::kSoft) row.cache_in_row(at, k, alpha);  // for the data term's own sweep
      const Pack factor = gate.load(at);
      const auto add = [&](Sum<Row>& plain, Sum<Row>& gated, Pack terms) UQ_INLINE {
        plain.add(at, terms);
        if (gate.present) gated.add(at, terms * factor);
      };
      if (at.may_hold(labels.label)) {
        unusual_path();
        const auto is_target = at.index() == labels.label;
        add(target_sum, gated_target, select(is_target, alpha, 0.0f));
        add(rest_sum, gated_rest, select(is_target, 0.0f, alpha));
        if (!Labels::kSoft && penalty.masks) alpha = select(is_target, 1.0f, alpha);
      } else {
        add(rest_sum, gated_rest, alpha);
      }
      if (!penalty.active) return;
      if constexpr (Labels::kSoft) {
        alpha = penalty.seen(labels.load(at), alpha);
        seen_sum.add(at, alpha);
      }
      h_sum.add(at, alpha);
    };
    if constexpr (Labels::kSoft) {
      row.sweep(step, target_sum, rest_sum, gated_target, gated_rest, h_sum, seen_sum);
    } else {
      row.sweep(reading(heads.head(k), step), target_sum, rest_sum, gated_target, gated_rest, h_sum);
      seen_sum.value = rest_sum.value + 1.0f;
    }
    strength = target_sum.value + rest_sum.value;
    strength = strength + propagate_nan(strength);
    alpha_target = gate.present ? gated_target.value : target_sum.value;
    alpha_rest = (gate.present ? gated_rest.value : rest_sum.value) + propagate_nan(strength);
    if (penalty.active) kl = {row.call, h_sum.value, penalty.masks ? seen_sum.value : strength};
  }
};

template <class T>
struct Pair {
  T alpha, beta;
};

// KL[Dir(α) ‖ Dir(β)] and what its gradients need; S and B are the sums of α and β.
//
// δ(S) - δ(α) cancels for a class that holds most of S, so that class is handled apart, through DeltaGap.
template <class T>
struct PairKl : PairKlStats<T> {
  using Stats = PairKlStats<T>;
  using Stats::common_term;                     // (S - B) τ(S)
  using Stats::delta_alpha, Stats::delta_beta;  // δ(S), δ(B)
  using Stats::inv_strength, Stats::ratio;      // 1 / S and B / S as rounded
  using Stats::residual;                        // Σ (α ratio - β): what that rounding left over
  using Stats::top_class, Stats::top_gap, Stats::top_grad_log_alpha;

  // `load(at)` gives a Pair. Returns the KL.
  template <class Row, class Load>
  UQ_FN T measure(Row& row, Load load) {
    Sum<Row> strength, other;
    row.sweep(
        [&](const auto& at) {
          const auto x = load(at);
          strength.add(at, x.alpha);
          other.add(at, x.beta);
        },
        strength, other);
    inv_strength = reciprocal(strength.value);
    ratio = divide(other.value, strength.value);
    delta_alpha = delta(strength.value);
    delta_beta = delta(other.value);

    Sum<Row> terms, leftover, rest, rest_surplus, top, top_surplus, top_position;
    row.sweep(
        [&](const auto& at) {
          const auto x = load(at);
          const auto is_top = x.alpha > 0.6f * strength.value;
          const auto matched = x.alpha * ratio, surplus = x.alpha - x.beta;
          const auto cross = select(is_top, 0.0f, surplus * (delta(x.alpha) - delta_alpha));
          terms.add(at, matched * phi(x.beta * reciprocal(matched)) + stirling_gap(x.beta, x.alpha) + cross);
          leftover.add(at, exact_fma(x.alpha, ratio, -x.beta));
          rest.add(at, select(is_top, 0.0f, x.alpha));
          rest_surplus.add(at, select(is_top, 0.0f, surplus));
          top.add(at, select(is_top, x.alpha, 0.0f));
          top_surplus.add(at, select(is_top, surplus, 0.0f));
          top_position.add(at, select(is_top, at.index() + 1.0f, 0.0f));
        },
        terms, leftover, rest, rest_surplus, top, top_surplus, top_position);

    const DeltaGap<T> gap(select(top.value > 0.0f, top.value, 1.0f), rest.value);
    const T tau_strength = tau(strength.value);
    residual = leftover.value;
    common_term = (rest_surplus.value + top_surplus.value) * tau_strength;
    top_class = top_position.value - 1.0f;
    top_gap = gap.value;
    top_grad_log_alpha =
        top_surplus.value * gap.grad_log - top.value * inv_strength * rest_surplus.value * tau_strength;
    return finished_kl(
        row.call, terms.value - top_surplus.value * gap.value - stirling_gap(other.value, strength.value));
  }

  // α B / S - β, which is the small difference of two large numbers when β is nearly a multiple of α.
  template <class Pack>
  UQ_FN Pack mismatch(const Pair<Pack>& x) const {
    return exact_fma(x.alpha, ratio, -x.beta) - x.alpha * inv_strength * residual;
  }

  // ∂KL/∂α = (α - β) ψ'(α) - (S - B) ψ'(S), and x ψ'(x) = 1 + τ(x). So
  // α ∂KL/∂α = (α B / S - β) + (α - β) τ(α) - (α / S) (S - B) τ(S).
  template <class At, class Pack>
  UQ_FN Pack grad_log_alpha(const At& at, const Pair<Pack>& x) const {
    const Pack usual = (x.alpha - x.beta) * tau(x.alpha) - x.alpha * inv_strength * common_term;
    return mismatch(x) + select(at.index() == top_class, top_grad_log_alpha, usual);
  }

  // ∂KL/∂β = ψ(β) - ψ(B) - ψ(α) + ψ(S), and ψ(x) = ln x + δ(x). The four logarithms make ln(odds), which
  // `correction` rids of the rounding in `odds` where that is near 1.
  template <class At, class Pack>
  UQ_FN Pack grad_beta(const At& at, const Pair<Pack>& x) const {
    const Pack inverse = reciprocal(x.alpha * ratio), odds = x.beta * inverse,
               excess = -mismatch(x) * inverse;
    const Pack correction = select(abs(excess) < 0.5f, (excess - minus_one(odds)) * reciprocal(odds), 0.0f);
    const Pack gap = select(at.index() == top_class, top_gap, delta_alpha - delta(x.alpha));
    return (log(odds) + correction) + ((delta(x.beta) - delta_beta) + gap);
  }
};

}  // namespace uq
