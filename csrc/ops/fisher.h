// Gaussian likelihoods and their natural gradients.
//
// A row is the set of points that share a norm.
#pragma once

#include "ops/points.h"

namespace uq {

// Every op here has these operands.
struct GaussianOperand {
  static constexpr int kMean = 0, kLogVar = 1, kTarget = 2, kMask = 3;
};

template <class Declared, template <class> class Base = Op>
struct GaussianOp : Base<Declared> {
  static_assert(Declared::kMean == GaussianOperand::kMean && Declared::kLogVar == GaussianOperand::kLogVar &&
                Declared::kTarget == GaussianOperand::kTarget && Declared::kMask == GaussianOperand::kMask);
};

template <class Row>
struct Points {
  using Pack = typename Row::Pack;

  struct Point {
    Pack log_var, residual;
    WideExp<Pack> inv_std;
    Pack z;  // the standardised residual: it is in range even where its square or the variance is not

    UQ_FN Pack nll(bool full, Pack weight = 1.0f) const {
      return 0.5f * z * z + (0.5f * log_var + (full ? 0.918938533f : 0.0f)) * weight;
    }
  };

  typename Row::Stream mean, log_var, target;
  PointMask<Row> mask;

  UQ_FN explicit Points(const Row& row)
      : mean(row.open(GaussianOperand::kMean)),
        log_var(row.open(GaussianOperand::kLogVar)),
        target(row.open(GaussianOperand::kTarget)),
        mask(row, GaussianOperand::kMask) {}

  // The residual is divided by σ^power.
  template <class At>
  UQ_FN Point load(const At& at, int64_t k, float power = 1) const {
    const Pack s = at.load(log_var, k), residual = at.load(mean, k) - at.load(target, k);
    const WideExp<Pack> inv_std((-0.5f * power) * s);
    return {s, residual, inv_std, inv_std.times(residual)};
  }
};

template <class T>
struct NaturalGradients {
  T mean, log_var;
};

// The NLL's gradient is (residual / σ², (1 - z²) / 2), and the Fisher matrix is diag(1 / σ², 1 / 2). So the
// natural gradients are u = residual and v = 1 - z². Each is scaled into range, then divided by its norm.
template <class T>
struct Norms : NormStats<T> {
  using NormStats<T>::residual_scale, NormStats<T>::z_scale, NormStats<T>::inv_u, NormStats<T>::inv_v;

  UQ_FN Norms() : NormStats<T>{1.0f, 1.0f, 1.0f, 1.0f} {}

  template <class Point>
  UQ_FN auto scaled(const Point& point) const {
    const auto z = point.z * z_scale;
    return NaturalGradients<decltype(point.z)>{point.residual * residual_scale,
                                               (z_scale - z) * (z_scale + z)};
  }

  template <class Point, class Valid>
  UQ_FN auto natural_gradients(const Point& point, const Valid& valid, Normalize normalize) const {
    auto s = scaled(point);
    if (normalize == Normalize::kPoint) {
      const auto shrink = reciprocal(clamp(abs(point.z), 1.0f, 1 / kTiny)), z = point.z * shrink;
      const auto u = point.residual * shrink * shrink, v = (shrink - z) * (shrink + z);
      const auto scale = reciprocal(clamp(abs(u) + abs(v), kTiny, 1 / kTiny)), a = u * scale, b = v * scale;
      const auto inverse = reciprocal(sqrt(max(kTiny, a * a + b * b)));
      s = {a * inverse, b * inverse};
    }
    return decltype(s){valid.zero_ignored(s.mean * inv_u), valid.zero_ignored(s.log_var * inv_v)};
  }

  // Measures the row's norms and contributes its NLL. A second sweep rescales, if squares left the range.
  template <class Row>
  UQ_FN void measure(Row& row, const Points<Row>& points) {
    const bool batch = row.call.options.normalize == Normalize::kBatch;
    for (int attempt = 0;; ++attempt) {
      Sum<Row> u_squares, v_squares, loss, count;
      RowMax<Row> residuals, zs;
      row.sweep_members(
          [&](const auto& at, int64_t k) UQ_INLINE {
            const auto point = points.load(at, k);
            const auto valid = points.mask.load(at, k);
            const auto s = scaled(point);
            u_squares.add(at, valid.zero_ignored(s.mean * s.mean));
            v_squares.add(at, valid.zero_ignored(s.log_var * s.log_var));
            residuals.add(at, valid.zero_ignored(abs(point.residual)));
            zs.add(at, valid.zero_ignored(abs(point.z)));
            loss.add(at, valid.zero_ignored(point.nll(row.call.options.full) * points.mask.shrink));
            if (valid.masked) count.add(at, valid.flag);
          },
          u_squares, v_squares, loss, count);
      if (batch && attempt == 0 &&
          row.any((u_squares.value < 1e-20f) | !(u_squares.value + v_squares.value < 1e36f))) {
        residual_scale = reciprocal(clamp(residuals.finish(row), kTiny, 1 / kTiny));
        z_scale = reciprocal(clamp(zs.finish(row), 1.0f, 1 / kTiny));
        continue;
      }
      if (batch) {
        inv_u = inv_root(u_squares.value);
        inv_v = inv_root(v_squares.value);
      }
      points.mask.contribute(row, loss, count);
      return;
    }
  }

  UQ_FN static T inv_root(T squares) {
    return select(squares == 0.0f, 0.0f, reciprocal(sqrt(squares)) + propagate_nan(squares));
  }

  template <class Row>
  UQ_FN void write(Row& row, const Points<Row>& points, int mean_operand, int log_var_operand,
                   T factor) const {
    const OptionalStream<Row> means(row, mean_operand), log_vars(row, log_var_operand);
    row.sweep_members([&](const auto& at, int64_t k) UQ_INLINE {
      const auto s =
          natural_gradients(points.load(at, k), points.mask.load(at, k), row.call.options.normalize);
      means.store(at, k, s.mean * factor);
      log_vars.store(at, k, s.log_var * factor);
    });
  }
};

struct FisherPrecondition : GaussianOp<declared::FisherPrecondition> {
  static constexpr bool kNeedsEveryRegister = true;
  static bool combines_lanes(const Call& call) { return call.options.normalize == Normalize::kBatch; }

  template <class Row>
  UQ_FN static void forward(Row& row) {
    const Points<Row> points(row);
    Norms<typename Row::Scalar> norms;
    if (row.call.options.normalize == Normalize::kBatch) norms.measure(row, points);
    norms.write(row, points, kNaturalGradMean, kNaturalGradLogVar, 1.0f);
  }
};

struct Fisher8Loss : GaussianOp<declared::Fisher8Loss> {
  static constexpr bool kNeedsEveryRegister = true;

  template <class Row>
  UQ_FN static void forward(Row& row) {
    Norms<typename Row::Scalar> norms;
    norms.measure(row, Points<Row>(row));
    save(row, 0, norms);
  }

  template <class Row>
  UQ_FN static void backward(Row& row) {
    restore<Norms>(row, 0).write(row, Points<Row>(row), gradient(kMean), gradient(kLogVar),
                                 row.get(kLoss, 0));
  }
};

// The β-NLL weighs a point by σ^2β, which counts as a constant. Its root goes into z as part of one power of
// σ, since either factor alone may overflow.
struct GaussianNll : GaussianOp<declared::GaussianNll, PointLossOp> {
  template <class Pack>
  UQ_FN static Pack root_weight(Pack log_var, float beta) {
    return beta == 0 ? 1.0f : exp(clamp((0.5f * beta) * log_var, kUnderflow, -kUnderflow));
  }

  template <class Row>
  UQ_FN static void forward(Row& row) {
    const Options& options = row.call.options;
    const Points<Row> points(row);
    points.mask.sweep_loss(row, [&](const auto& at, int64_t k) UQ_INLINE {
      const auto point = points.load(at, k, options.beta_complement);
      const auto root = root_weight(point.log_var, options.beta);
      return point.nll(options.full, root * root);
    });
  }

  // Without the weight, ∂nll/∂mean = z / σ and ∂nll/∂log_var = (1 - z²) / 2.
  template <class Row>
  UQ_FN static void backward(Row& row) {
    using Pack = typename Row::Pack;
    const Options& options = row.call.options;
    const Points<Row> points(row);
    const OptionalStream<Row> means(row, gradient(kMean)), log_vars(row, gradient(kLogVar));
    const auto step = [&](const auto& at, int64_t k, const ValidPoints<Pack>& valid,
                          Pack upstream) UQ_INLINE {
      const auto point = points.load(at, k, options.beta_complement);
      const Pack root = root_weight(point.log_var, options.beta);
      means.store(at, k, valid.zero_ignored(point.inv_std.times(upstream * point.z)));
      log_vars.store(at, k, valid.zero_ignored(0.5f * upstream * (root - point.z) * (root + point.z)));
    };
    points.mask.sweep_gradients(row, step);
  }
};

using FisherOps = OpList<FisherPrecondition, Fisher8Loss, GaussianNll>;

}  // namespace uq
