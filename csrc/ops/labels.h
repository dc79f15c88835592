// A loss's labels, under one of two policies that the op chooses at compile time.
//
// A hard label is one class, the target. Soft labels are a distribution y: given, smoothed, or both. The
// class with the largest y then plays the target's part. There 1 - y and 1 - q come from sums over the other
// classes, since the subtractions would cancel, and 1 - y multiplies a concentration.
#pragma once

#include "ops/row.h"

namespace uq {

// The y of a step's classes, under each policy.
template <class Scalar>
struct OneHot {
  Scalar label;
};

template <class Pack>
struct Probability {
  Pack value, complement;
};

template <class Row>
struct HardLabels : ValidMask<Row> {
  using Scalar = typename Row::Scalar;
  static constexpr bool kSoft = false;

  template <class Declared>
  UQ_FN static HardLabels read(Row& row) {
    return {{row.label(Declared::kTarget)}};
  }
  template <class Declared>
  UQ_FN static HardLabels restored(Row& row) {
    return read<Declared>(row);
  }

  UQ_FN Scalar weight(Row& row, int class_weight) const {
    return nan_if_negative(row.lookup(class_weight, this->label));
  }

  template <class At>
  UQ_FN OneHot<Scalar> load(const At&) const {
    return {this->label};
  }
};

// The target operand holds either a class index or a number for each class. `label` is kIgnored for a row of
// zeros, and NaN for an invalid one.
template <class Row>
struct SoftLabels : ValidMask<Row> {
  using Scalar = typename Row::Scalar;
  using Pack = typename Row::Pack;
  static constexpr bool kSoft = true;

  Scalar inv_sum, label_rest;  // of the given y; 1 - y at the target
  const Options& options;
  typename Row::Stream stream;
  bool per_class;

  UQ_FN SoftLabels(const Row& row, int target, const LabelStats<Scalar>& stats)
      : ValidMask<Row>{stats.top_label},
        inv_sum(stats.inv_label_sum),
        label_rest(stats.label_rest),
        options(row.call.options),
        stream(row.open(target)),
        per_class(row.call.operands[target].per_class) {}

  template <class Declared>
  UQ_FN static SoftLabels read(Row& row) {
    constexpr int kTarget = Declared::kTarget;
    const Options& options = row.call.options;
    auto stats = row.call.operands[kTarget].per_class ? measure(row, row.open(kTarget))
                                                      : LabelStats<Scalar>{row.label(kTarget), 1.0f, 0.0f};
    stats.label_rest =
        stats.label_rest * options.label_kept + options.label_floor * float(row.call.classes - 1);
    save(row, Declared::label_stats_at(), stats);
    return {row, kTarget, stats};
  }
  template <class Declared>
  UQ_FN static SoftLabels restored(Row& row) {
    return {row, Declared::kTarget, restore<LabelStats>(row, Declared::label_stats_at())};
  }

  // The mean of the class weights before smoothing. An invalid row's is 1, to keep NaN from other rows.
  UQ_FN Scalar weight(Row& row, int class_weight) const {
    if (!row.has(class_weight)) return 1.0f;
    if (!per_class) return nan_if_negative(row.lookup(class_weight, this->label));
    const auto weights = row.open(class_weight);
    Sum<Row> sum;
    const auto step = [&](const auto& at) {
      const Pack y = at.load(stream, 0);
      sum.add(at, select(y == 0.0f, 0.0f, y * nan_if_negative(at.load(weights, 0))));
    };
    row.sweep(step, sum);
    return select(this->label >= 0.0f, sum.value * inv_sum, 1.0f);
  }

  template <class At>
  UQ_FN auto is_target(const At& at) const {
    return at.index() == this->label;
  }

  // `rest` is the sum of `value` over the classes other than the target.
  template <class At>
  UQ_FN Probability<Pack> with_complement(const At& at, Pack value, Scalar rest) const {
    return {value, select(is_target(at), rest, 1.0f - value)};
  }

  template <class At>
  UQ_FN Probability<Pack> load(const At& at) const {
    const Pack given = per_class ? at.load(stream, 0) : select(is_target(at), Pack(1.0f), 0.0f);
    return with_complement(at, given * (inv_sum * options.label_kept) + options.label_floor, label_rest);
  }

 private:
  UQ_FN static LabelStats<Scalar> measure(Row& row, const typename Row::Stream& given) {
    Sum<Row> total, rest;
    Argmax<Row> top;
    row.sweep(
        [&](const auto& at) {
          const Pack y = at.load(given, 0);
          total.add(at, nan_if_negative(y));
          top.add(at, y);
        },
        total);
    top.finish(row);
    row.sweep([&](const auto& at) { rest.add(at, select(at.index() == top.index, 0.0f, at.load(given, 0))); },
              rest);
    const Scalar inv_sum = reciprocal(total.value);
    return {select(total.value == 0.0f, Scalar(kIgnored), top.index + propagate_nan(total.value)), inv_sum,
            rest.value * inv_sum};
  }
};

// -ln(gated / total), also where the quotient underflows.
template <class Pack, class Scalar>
UQ_FN Pack neg_log_p(Pack gated, Scalar inv_total) {
  const auto faint = gated * inv_total < kTiny;
  const Pack lifted = select(faint, gated * 0x1p100f, gated) * inv_total;
  return select(lifted == 0.0f, kInfinity, select(faint, Pack(100 * kLn2), 0.0f) - log(lifted));
}

// y times a class's loss, which may be infinite where y is 0.
template <class Pack>
UQ_FN Pack weighted_by_label(const Probability<Pack>& y, Pack loss) {
  return select(y.value == 0.0f, 0.0f, y.value * loss);
}

// q - y
template <class Pack>
UQ_FN Pack residual(const Probability<Pack>& q, const Probability<Pack>& y) {
  return q.value * y.complement - y.value * q.complement;
}

}  // namespace uq
