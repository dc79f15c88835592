// What the pointwise losses share: the mask, the reduction and the upstream gradient.
//
// A row's points lie along its member and class axes.
#pragma once

#include "ops/row.h"

namespace uq {

template <class Declared>
struct PointLossOp : Op<Declared> {
  static bool combines_lanes(const Call& call) {
    return !call.backward && call.options.reduction != Reduction::kNone;
  }
};

// Which of a step's points count.
template <class Pack>
struct ValidPoints {
  Pack flag;
  bool masked;

  // A selection, since a masked point may hold NaN.
  UQ_FN Pack zero_ignored(Pack x) const { return masked ? select(flag > 0.0f, x, 0.0f) : x; }
};

template <class Row>
struct PointMask {
  using Pack = typename Row::Pack;
  typename Row::Stream stream;
  bool masked;
  // A mean sums its terms already divided by their number, or huge ones would overflow.
  float size, shrink;

  UQ_FN PointMask(const Row& row, int operand)
      : stream(row.open(operand)),
        masked(row.has(operand)),
        size(float(row.call.members * row.call.classes)),
        shrink(row.call.options.reduction == Reduction::kMean ? row.call.inv_members * row.call.inv_classes
                                                              : 1) {}

  template <class At>
  UQ_FN ValidPoints<Pack> load(const At& at, int64_t k) const {
    return {masked ? at.load(stream, k) : 1.0f, masked};
  }

  UQ_FN void contribute(Row& row, const Sum<Row>& loss, const Sum<Row>& count) const {
    row.contribute(loss.value, (masked ? count.value : size) * shrink);
  }

  // A whole forward pass, given loss_at(at, k).
  template <class Loss>
  UQ_FN void sweep_loss(Row& row, Loss loss_at) const {
    const auto losses = row.open(kFirstOutput);
    Sum<Row> total, count;
    const auto step = [&](const auto& at, int64_t k) UQ_INLINE {
      const auto valid = load(at, k);
      const Pack loss = valid.zero_ignored(loss_at(at, k));
      if (row.has(kFirstOutput)) at.store(losses, k, loss);
      total.add(at, loss * shrink);
      if (masked) count.add(at, valid.flag);
    };
    row.sweep_members_if(row.call.options.reduction != Reduction::kNone, step, total, count);
    contribute(row, total, count);
  }

  // A whole backward pass, given body(at, k, valid, upstream).
  template <class Body>
  UQ_FN void sweep_gradients(Row& row, Body body) const {
    const auto grad_loss = row.open(kFirstOutput);
    const bool reduced = row.call.options.reduction != Reduction::kNone;
    const auto grad_total = reduced ? row.get(kFirstOutput, 0) * (row.mean_factor() * shrink) : 0.0f;
    row.sweep_members([&](const auto& at, int64_t k) UQ_INLINE {
      body(at, k, load(at, k), reduced ? Pack(grad_total) : at.load(grad_loss, k));
    });
  }
};

// An output of a sweep, or a gradient, that the call may leave out.
template <class Row>
struct OptionalStream {
  using Pack = typename Row::Pack;
  typename Row::Stream stream;
  bool present;

  UQ_FN OptionalStream(const Row& row, int operand) : stream(row.open(operand)), present(row.has(operand)) {}

  template <class At>
  UQ_FN Pack load_or_zero(const At& at, int64_t k) const {
    return present ? at.load(stream, k) : 0.0f;
  }
  template <class At>
  UQ_FN void store(const At& at, int64_t k, Pack x) const {
    if (present) at.store(stream, k, x);
  }
};

}  // namespace uq
