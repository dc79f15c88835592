// Evidential regression: the loss of a normal-inverse-gamma distribution, and its variances.
#pragma once

#include "ops/points.h"

namespace uq {

// ν, α - 1 or β, as value · e^shift. Below kLowestRaw a softplus is e^x, which would soon underflow, so the
// rest of x goes into the shift.
template <class Pack>
struct Parameter {
  static constexpr float kLowestRaw = -30;
  Pack value, shift;
  Pack rise, run;  // the slope is their quotient

  // `origin` is where "identity" has its zero. Only α may lie on it.
  UQ_FN Parameter(Pack x, Activation activation, float origin) {
    if (activation == Activation::kSoftplus) {
      const Pack raw = max(kLowestRaw, x) + propagate_nan(x), decay = exp(max(kUnderflow, -abs(raw)));
      value = max(0.0f, raw) + log1p_below_one(decay);
      shift = x - raw;
      rise = select(raw > 0.0f, 1.0f, decay), run = 1.0f + decay;
    } else {
      value = nan_unless(x >= (origin == 0 ? kSmallest : origin), x - origin) + propagate_nan(x);
      shift = 0.0f;
      rise = run = 1.0f;
    }
  }

  // Its derivative, and that of its logarithm.
  UQ_FN Pack slope() const { return divide(rise, run); }
  UQ_FN Pack log_slope() const { return divide(rise, max(kSmallest, run * value)); }
};

template <class Pack>
struct Parameters {
  Parameter<Pack> nu, alpha_excess, beta;
};

template <class Declared, class Row>
UQ_FN auto parameter_loader(const Row& row) {
  return [nu = row.open(Declared::kNu), alpha = row.open(Declared::kAlpha), beta = row.open(Declared::kBeta),
          activation = row.options().activation](const auto& at, int64_t k) UQ_INLINE {
    return Parameters<typename Row::Pack>{{at.load(nu, k), activation, 0},
                                          {at.load(alpha, k), activation, 1},
                                          {at.load(beta, k), activation, 0}};
  };
}

// The marginal of the target is a Student's t. With r = target - γ, s = 2β (1 + ν) / ν and u = r² / s,
//
//   nll = ln(π s / α) / 2 + (α + 1/2) ln(1 + u) + [ln Γ(α) - ln Γ(α + 1/2) + ln(α) / 2]
//
// The bracket is a polynomial in 1 / α, so no term grows with α unless the NLL does.
template <class Pack>
struct StudentT {
  Pack alpha, nll;
  Pack grad_residual, grad_log_s, grad_alpha;

  UQ_FN StudentT(const Parameters<Pack>& x, Pack residual) : alpha(1.0f + x.alpha_excess.value) {
    // 1 / s is this times e^shift.
    Pack inv_s = divide(0.5f * x.nu.value, (1.0f + x.nu.value) * x.beta.value);
    inv_s = nan_unless(inv_s > kTiny, inv_s) + (propagate_nan(alpha * inv_s) + propagate_nan(residual));
    const Pack shift = x.nu.shift - x.beta.shift, root = sqrt(inv_s);
    const WideExp<Pack> root_shift(0.5f * shift);
    const Pack z = root_shift.times(residual * root), u = z * z, sum = 1.0f + u, inv_sum = reciprocal(sum);

    const auto huge = u > 1e30f;
    const Pack logarithm = log(select(huge, abs(residual * root), sum));
    const Pack log1p_u = select(huge, 2.0f * logarithm + shift, logarithm + (u - (sum - 1.0f)) * inv_sum);
    const Pack power = alpha + 0.5f, inv_alpha = reciprocal(alpha);
    nll = power * log1p_u - 0.5f * (finite_log(alpha * inv_s) + shift) +
          (log_gamma_gap_tail(inv_alpha) + kHalfLnPi);

    grad_residual = 2.0f * power * select(huge, reciprocal(residual), root_shift.times(z * inv_sum * root));
    grad_log_s = 0.5f - power * select(huge, 1.0f, u * inv_sum);
    grad_alpha = log1p_u - inv_alpha * digamma_gap_tail(inv_alpha);
  }

 private:
  static constexpr float kHalfLnPi = 0.572364943f;
};

struct EvidentialRegressionLoss : PointLossOp<declared::EvidentialRegressionLoss> {
  static constexpr bool kNeedsEveryRegister = true;

  template <class Row>
  UQ_FN static void forward(Row& row) {
    const auto load = parameter_loader<EvidentialRegressionLoss>(row);
    const auto gamma = row.open(kGamma), target = row.open(kTarget);
    const auto reg_weight = nan_if_negative(row.get(kRegWeight, 0));
    PointMask<Row>(row, kMask).sweep_loss(row, [&](const auto& at, int64_t k) UQ_INLINE {
      const auto x = load(at, k);
      const auto residual = at.load(target, k) - at.load(gamma, k);
      const StudentT<typename Row::Pack> t(x, residual);
      return t.nll + reg_weight * abs(residual) * (2.0f * x.nu.value + t.alpha);
    });
  }

  template <class Row>
  UQ_FN static void backward(Row& row) {
    using Pack = typename Row::Pack;
    const auto load = parameter_loader<EvidentialRegressionLoss>(row);
    const auto gamma = row.open(kGamma), target = row.open(kTarget);
    const OptionalStream<Row> grad_gamma(row, gradient(kGamma)), grad_nu(row, gradient(kNu)),
        grad_alpha(row, gradient(kAlpha)), grad_beta(row, gradient(kBeta));
    const auto reg_weight = nan_if_negative(row.get(kRegWeight, 0));
    const auto step = [&](const auto& at, int64_t k, const ValidPoints<Pack>& valid,
                          Pack upstream) UQ_INLINE {
      const auto x = load(at, k);
      const Pack residual = at.load(target, k) - at.load(gamma, k);
      const StudentT<Pack> t(x, residual);
      const auto store = [&](const OptionalStream<Row>& to, Pack grad_input) UQ_INLINE {
        to.store(at, k, valid.zero_ignored((upstream + propagate_nan(reg_weight)) * grad_input));
      };
      const Pack sign = select(residual > 0.0f, 1.0f, select(residual < 0.0f, Pack(-1.0f), 0.0f));
      const Pack penalty = reg_weight * abs(residual);
      store(grad_gamma, -t.grad_residual - reg_weight * sign * (2.0f * x.nu.value + t.alpha));
      store(grad_nu,
            2.0f * penalty * x.nu.slope() - t.grad_log_s * reciprocal(1.0f + x.nu.value) * x.nu.log_slope());
      store(grad_alpha, (t.grad_alpha + penalty) * x.alpha_excess.slope());
      store(grad_beta, t.grad_log_s * x.beta.log_slope());
    };
    PointMask<Row>(row, kMask).sweep_gradients(row, step);
  }
};

struct EvidentialRegressionUncertainty : Op<declared::EvidentialRegressionUncertainty> {
  static constexpr bool kNeedsEveryRegister = true;
  static constexpr uint32_t kPacked = operand_set(kNu, kAlpha, kBeta, kTotal, kAleatoric, kEpistemic,
                                                  gradient(kNu), gradient(kAlpha), gradient(kBeta));
  UQ_HOST_FN static void assume_usual(Options& options) { options.activation = Activation::kSoftplus; }
  static bool combines_lanes(const Call&) { return false; }

  // Each variance stops here, so that their sum is finite too.
  static constexpr float kLargestVariance = 1e38f;

  template <class Pack>
  struct Variances {
    Pack aleatoric, epistemic;

    UQ_FN explicit Variances(const Parameters<Pack>& x) {
      const Pack noise = divide(x.beta.value, x.alpha_excess.value) + propagate_nan(x.nu.value);
      aleatoric = noise, epistemic = divide(noise, x.nu.value);
      if (any(x.nu.shift + x.alpha_excess.shift + x.beta.shift < 0.0f)) {
        unusual_path();
        const Pack shift = x.beta.shift - x.alpha_excess.shift;
        aleatoric = WideExp<Pack>(shift).times(aleatoric);
        epistemic = WideExp<Pack>(shift - x.nu.shift).times(epistemic);
      }
    }
  };

  template <class Row>
  UQ_FN static void forward(Row& row) {
    using Pack = typename Row::Pack;
    const auto load = parameter_loader<EvidentialRegressionUncertainty>(row);
    const auto totals = row.open(kTotal), aleatorics = row.open(kAleatoric),
               epistemics = row.open(kEpistemic);
    row.sweep_members([&](const auto& at, int64_t k) UQ_INLINE {
      const Variances<Pack> variances(load(at, k));
      const Pack aleatoric = min(kLargestVariance, variances.aleatoric),
                 epistemic = min(kLargestVariance, variances.epistemic);
      at.store(totals, k, aleatoric + epistemic);
      at.store(aleatorics, k, aleatoric);
      at.store(epistemics, k, epistemic);
    });
  }

  // Each variance is a product of powers, and so is its own derivative with respect to ±ln of a parameter.
  template <class Row>
  UQ_FN static void backward(Row& row) {
    using Pack = typename Row::Pack;
    const auto load = parameter_loader<EvidentialRegressionUncertainty>(row);
    const OptionalStream<Row> grad_total(row, kTotal), grad_aleatoric(row, kAleatoric),
        grad_epistemic(row, kEpistemic), grad_nu(row, gradient(kNu)), grad_alpha(row, gradient(kAlpha)),
        grad_beta(row, gradient(kBeta));
    row.sweep_members([&](const auto& at, int64_t k) UQ_INLINE {
      const auto x = load(at, k);
      const Variances<Pack> variances(x);
      const Pack shared = grad_total.load_or_zero(at, k);
      const auto grad_log = [&](const OptionalStream<Row>& own, Pack variance) UQ_INLINE {
        return (shared + own.load_or_zero(at, k)) * select(variance > kLargestVariance, 0.0f, variance);
      };
      const Pack epistemic = grad_log(grad_epistemic, variances.epistemic);
      const Pack both = grad_log(grad_aleatoric, variances.aleatoric) + epistemic;
      grad_nu.store(at, k, -epistemic * x.nu.log_slope());
      grad_alpha.store(at, k, -both * x.alpha_excess.log_slope());
      grad_beta.store(at, k, both * x.beta.log_slope());
    });
  }
};

using RegressionOps = OpList<EvidentialRegressionLoss, EvidentialRegressionUncertainty>;

}  // namespace uq
