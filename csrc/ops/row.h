// What an op may ask of a row. An op is straight-line code over one row; a schedule (cpu/, cuda/) decides
// which lanes and threads hold it. Every thread of a row must make the same collective calls (*).
//
//   Row::Scalar, Row::Pack     one number of the row; the numbers of several classes
//   row.call                   sizes and options
//   row.has(operand)
//   row.get(operand, default, k), row.put(operand, value, k)     operands without a class axis
//   row.label(operand), row.lookup(operand, label), row.put_index(operand, index)
//   row.open(operand)          a stream, for at.load(stream, k) and at.store(stream, k, value)
//   row.sweep(body, sums...)*  calls body(at) over the classes, then completes the sums
//   row.sweep_if(wanted, body, sums...)*  completes them only if wanted; the body may fold them too
//   row.sweep_members(body, sums...)*     the same with body(at, k), over every member too
//   at.index(), at.only(pack, fill)       the lanes' classes; `fill` in lanes past the row's end
//   Row::kHasFastLog           if not, at.partial_product(pack) serves to take fewer logarithms
//   row.max(pack)*, row.any(condition)*
//   Row::Tally                 a sum for each member: clear()*, add(at, k, pack)*, finish()*, [k]
//   row.remember(k, f), row.recall(k, f)  f(), kept within a step if the schedule has room
//   row.keep(at, k, pack), row.reuse(at, k, f)       the same from one forward sweep to a later one
//   row.set_slot(i, value), row.slot(i)   the saved numbers; call row.publish()* between the two
//   row.contribute(value, weight), row.mean_factor()      the reduction
#pragma once

#include "call.h"
#include "math/elementary.h"

namespace uq {

// The defaults of an op. It also has a kName, and `forward` and `backward` templates over the row.
struct Op {
  static constexpr int kRowSlots = 0, kMemberSlots = 0, kTallies = 0;
  static constexpr int kFixedMembers = 0;  // for an op whose members are separate operands
  static constexpr bool kDifferentiable = true;
};

// Each family's header ends with a list of its ops, which gives them every CPU and CUDA schedule.
template <class... Ops>
struct OpList {};

// A sum over a row's classes. The schedule calls fold() every few steps, so plain additions stay few.
template <class Row>
struct Sum {
  typename Row::Scalar value = 0.0f;
  Compensated<typename Row::Scalar> folded;

  template <class At>
  UQ_FN void add(const At& at, typename Row::Pack x) {
    value = value + at.partial_sum(x);
  }
  UQ_FN void settle() {}  // for a derived sum, to bring `value` up to date
  UQ_FN void fold() {
    folded.add(value);
    value = 0.0f;
  }
};

template <class Row>
struct Largest {
  typename Row::Pack partial = -kInfinity;

  template <class At>
  UQ_FN void add(const At& at, typename Row::Pack x) {
    partial = max(at.only(x, -kInfinity), partial);
  }
  UQ_FN auto finish(Row& row) const { return row.max(partial); }
};

// The first of the largest values.
template <class Row>
struct Argmax {
  typename Row::Pack best = -kInfinity, best_index = 0.0f;
  typename Row::Scalar value, index;

  template <class At>
  UQ_FN void add(const At& at, typename Row::Pack x) {
    const auto better = at.only(x, -kInfinity) > best;
    best = select(better, x, best);
    best_index = select(better, at.index(), best_index);
  }
  UQ_FN void finish(Row& row) {
    value = row.max(best);
    index = -row.max(select(best == value, -best_index, -kInfinity));
  }
};

// Σ_k term(k), in blocks so that no accumulator takes more than 32 terms.
template <class T, class Term>
UQ_FN T sum_members(int members, Term term) {
  T total = 0.0f;
  UQ_ROLLED
  for (int first = 0; first < members; first += 32) {
    const int end = members < first + 32 ? members : first + 32;
    T block = 0.0f;
    UQ_ROLLED
    for (int k = first; k < end; ++k) block = block + term(k);
    total = total + block;
  }
  return total;
}

// The saved numbers are structs of Scalars, stored field by field from a first slot on.
template <template <class> class Fields>
constexpr int kSlotsOf = sizeof(Fields<float>) / sizeof(float);

template <template <class> class Fields, class Row>
UQ_FN void save(Row& row, int first, const Fields<typename Row::Scalar>& fields) {
  UQ_UNROLL
  for (int i = 0; i < kSlotsOf<Fields>; ++i) {
    row.set_slot(first + i, reinterpret_cast<const typename Row::Scalar*>(&fields)[i]);
  }
}

template <template <class> class Fields, class Row>
UQ_FN Fields<typename Row::Scalar> restore(const Row& row, int first) {
  Fields<typename Row::Scalar> fields;
  UQ_UNROLL
  for (int i = 0; i < kSlotsOf<Fields>; ++i) {
    reinterpret_cast<typename Row::Scalar*>(&fields)[i] = row.slot(first + i);
  }
  return fields;
}

// The members' weights over their sum; uniform if the operand is absent.
template <class Row>
struct Weights {
  const Row& row;
  int operand;
  typename Row::Scalar inverse_sum;

  UQ_FN Weights(const Row& row, int operand)
      : row(row), operand(operand), inverse_sum(1 / float(row.call.members)) {
    if (!row.has(operand)) return;
    Compensated<typename Row::Scalar> sum;
    UQ_ROLLED
    for (int k = 0; k < row.call.members; ++k) {
      const auto weight = row.get(operand, 1, k);
      sum.add(nan_unless(weight >= 0.0f, weight));
    }
    inverse_sum = 1.0f / nan_unless(sum.value() < kInfinity, sum.value());
  }
  UQ_FN auto operator[](int k) const { return row.get(operand, 1, k) * inverse_sum; }
};

// Whether a row counts in a loss, and the two ends of that loss. The loss is always the first output.
template <class Row>
struct Counted {
  using Scalar = typename Row::Scalar;
  Scalar label;

  UQ_FN static Counted by_label(Row& row, int target) { return {row.label(target)}; }
  UQ_FN static Counted by_mask(Row& row, int mask) { return {row.get(mask, 1) - 1.0f}; }
  UQ_FN static Counted always() { return {0.0f}; }

  // A selection, since an ignored row may hold NaN.
  template <class T>
  UQ_FN T or_zero(T x) const {
    return select(label == kIgnored, T(0.0f), x);
  }
  UQ_FN void finish(Row& row, Scalar loss, Scalar weight = 1.0f) const {
    loss = or_zero(loss * weight + taint(label));
    row.put(kFirstOutput, loss);
    row.contribute(loss, or_zero(weight));
  }
  UQ_FN Scalar upstream(const Row& row) const {
    return row.get(kFirstOutput, 0) * row.mean_factor() + taint(label);
  }
};

}  // namespace uq
