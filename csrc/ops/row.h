// What an op may ask of a row. An op is straight-line code over one row; a schedule (cpu/, cuda/) decides
// which lanes and threads hold it. Every thread of a row must make the same collective calls (*).
//
//   Row::Scalar, Row::Pack     one number of the row; the numbers of several classes
//   row.call, row.options()    sizes and options; the second has the constants of a usual call
//   Row::kIsUsual              whether this kernel serves only such calls
//   row.has(operand)
//   row.get(operand, default, k), row.put(operand, value, k)     operands without a class axis
//   row.label(operand), row.lookup(operand, label), row.put_index(operand, index)
//   row.open(operand)          a stream, for at.load(stream, k) and at.store(stream, k, value)
//   row.sweep(body, sums...)*  calls body(at) over the classes, then completes the sums
//   row.sweep_if(wanted, body, sums...)*  completes them only if wanted; the body may flush them too
//   row.complete(sums...)*                completes them later
//   row.sweep_members(body, sums...)*     a sweep with body(at, k), over every member too; it has an `_if` as
//   well at.index(), at.only(pack, fill)       the lanes' classes; `fill` in lanes past the row's end
//   at.may_hold(label)                    false only if no lane has that class
//   Row::kHasFastLog           if not, at.partial_product(pack) serves to take fewer logarithms
//   row.stays_in_cache()       whether one more sweep costs no memory traffic
//   row.max(pack)*, row.any(condition)*
//   Row::MemberSums            a sum for each member: clear()*, add(at, k, pack)*, finish()*, [k]
//   row.cache_in_tile(k, f), row.from_tile_cache(k, f)          f(), kept within a step; k < 2 members
//   row.cache_in_row(at, k, pack), row.from_row_cache(at, k, f) the same from one forward sweep to a later
//   one row.save_stat(i, value), row.stat(i)  the saved statistics; call row.barrier()* between the two
//   row.update_stat(i, value)             overwrites one that was read, for the backward pass alone
//   row.contribute(value, weight), row.mean_factor()            the reduction
#pragma once

#include "generated/ops.h"
#include "math/elementary.h"

namespace uq {

// An op derives from this, and adds `forward` and `backward` templates over the row. `Declared` gives it its
// name, operands and saved statistics (generated/ops.h); here are the defaults of its launch hints.
template <class Declared>
struct Op : Declared {
  static constexpr int kMemberSums = 0;               // how many Row::MemberSums it has at once
  static constexpr bool kNeedsEveryRegister = false;  // on a GPU it would spill at 128

  // An op that names the operands of its sweeps here, and wraps each sweep's body in `reading`, also gets
  // faster kernels for its usual calls: those that have none of the unusual operands, and whose options
  // `assume_usual` leaves unchanged. Both are then constants to the compiler.
  static constexpr uint32_t kStreamed = 0;
  static constexpr uint32_t kPacked = 0;  // the same for the CPU alone, which needs no `reading`
  static constexpr uint32_t unusual_operands(bool /*backward*/) { return 0; }
  UQ_HOST_FN static void assume_usual(Options&) {}

  // Whether a pass has a sum or a maximum over the classes, for which all of a row's threads must meet.
  static bool combines_lanes(const Call& call) { return !call.backward; }
};

// What a kernel knows of its calls at compile time.
template <class SomeOp, bool kBackward>
struct UsualCall {
  static constexpr bool kIsUsual = true;
  static constexpr uint32_t kAbsent = SomeOp::unusual_operands(kBackward);

  UQ_HOST_FN static Options options(const Call& call) {
    Options options = call.options;
    SomeOp::assume_usual(options);
    return options;
  }

  UQ_INLINE static bool describes(const Call& call) {
    for (int operand = 0; operand < kOperands; ++operand) {
      if (kAbsent >> operand & 1 && call.has(operand)) return false;
    }
    Options usual;
    __builtin_memcpy(&usual, &call.options, sizeof usual);  // with its padding, for the comparison
    SomeOp::assume_usual(usual);
    return __builtin_memcmp(&usual, &call.options, sizeof usual) == 0;
  }
};

struct AnyCall {
  static constexpr bool kIsUsual = false;
  static constexpr uint32_t kAbsent = 0;
  UQ_HOST_FN static const Options& options(const Call& call) { return call.options; }
};

// What a sweep reads: one member of an operand, two operands as members 0 and 1, or all members of one.
template <class Row>
struct OneMember {
  static constexpr int kCount = 1;
  typename Row::Stream stream;
  int k;

  UQ_FN int first() const { return k; }
  UQ_FN int size() const { return 1; }
  template <class Visit>
  UQ_FN void each(Visit visit) const {
    visit(stream, k);
  }
};

template <class Row>
struct TwoMembers {
  static constexpr int kCount = 2;
  typename Row::Stream p, q;

  UQ_FN int first() const { return 0; }
  UQ_FN int size() const { return 2; }
  template <class Visit>
  UQ_FN void each(Visit visit) const {
    visit(p, 0), visit(q, 0);
  }
};

template <class Row>
struct AllMembers {
  static constexpr int kCount = 0;  // not known until run time
  typename Row::Stream stream;
  int count;

  UQ_FN int first() const { return 0; }
  UQ_FN int size() const { return count; }
  template <class Visit>
  UQ_FN void each(Visit visit) const {
    UQ_ROLLED
    for (int k = 0; k < count; ++k) visit(stream, k);
  }
};

template <class Members, class Body>
struct Reading : Body {
  Members members;
};

template <class Members, class Body>
UQ_FN Reading<Members, Body> reading(const Members& members, Body body) {
  return {body, members};
}

// Each family's header ends with a list of its ops, which gives them every CPU and CUDA schedule.
template <class... Ops>
struct OpList {};

// A sum over a row's classes. The schedule calls flush() every few steps, so plain additions stay few.
template <class Row>
struct Sum {
  typename Row::Scalar value = 0.0f;
  Compensated<typename Row::Scalar> flushed;

  template <class At>
  UQ_FN void add(const At& at, typename Row::Pack x) {
    value = value + at.partial_sum(x);
  }
  // These two take one instruction a class, a fused or a masked addition, and so are not pairwise.
  template <class At>
  UQ_FN void add_product(const At& at, typename Row::Pack a, typename Row::Pack b) {
    a = at.only(a, 0), b = at.only(b, 0);
    in_turn(a, b, [&](auto a, auto b) { value = a * b + value; });
  }
  template <class At>
  UQ_FN void add_if_below(const At& at, typename Row::Pack x, float limit) {
    x = at.only(x, 0);
    in_turn(x, x, [&](auto x, auto) { value = select(x < limit, value + x, value); });
  }
  UQ_FN void before_flush() {}  // for a derived sum, to bring `value` up to date
  UQ_FN void flush() {
    flushed.add(value);
    value = 0.0f;
  }

  // Of one lane's part, before the sum is complete.
  UQ_FN auto so_far() const { return value + (flushed.sum + flushed.error); }
  UQ_FN void scale(typename Row::Scalar factor) {
    value = value * factor, flushed.sum = flushed.sum * factor, flushed.error = flushed.error * factor;
  }

 private:
  // Over the parts of two packs that belong to one row.
  template <class Visit>
  UQ_FN static void in_turn(typename Row::Pack a, typename Row::Pack b, Visit visit) {
    if constexpr (sizeof(a) == sizeof(value)) {
      visit(a, b);
    } else {
      a.each([&](int i, auto part) { visit(part, b.v[i]); });
    }
  }
};

template <class Row>
struct RowMax {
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

// The saved statistics are structs of Scalars, stored field by field from a first stat on.
template <template <class> class Fields>
constexpr int kStatsOf = sizeof(Fields<float>) / sizeof(float);
#define UQ_STAT(Fields, field) int(__builtin_offsetof(Fields<float>, field) / sizeof(float))

template <template <class> class Fields, class Row>
UQ_FN void save(Row& row, int first, const Fields<typename Row::Scalar>& fields) {
  UQ_UNROLL
  for (int i = 0; i < kStatsOf<Fields>; ++i) {
    row.save_stat(first + i, reinterpret_cast<const typename Row::Scalar*>(&fields)[i]);
  }
}

template <template <class> class Fields, class Row>
UQ_FN Fields<typename Row::Scalar> restore(const Row& row, int first) {
  Fields<typename Row::Scalar> fields;
  UQ_UNROLL
  for (int i = 0; i < kStatsOf<Fields>; ++i) {
    reinterpret_cast<typename Row::Scalar*>(&fields)[i] = row.stat(first + i);
  }
  return fields;
}

// The members' weights over their sum; uniform if the operand is absent.
template <class Row>
struct Weights {
  const Row& row;
  int operand;
  typename Row::Scalar inv_sum;

  UQ_FN Weights(const Row& row, int operand) : row(row), operand(operand), inv_sum(row.call.inv_members) {
    if (!row.has(operand)) return;
    Compensated<typename Row::Scalar> sum;
    UQ_ROLLED
    for (int k = 0; k < row.call.members; ++k) {
      sum.add(nan_if_negative(row.get(operand, 1, k)));
    }
    inv_sum = reciprocal(nan_unless(sum.value() < kInfinity, sum.value()));
  }
  UQ_FN auto operator[](int k) const { return row.get(operand, 1, k) * inv_sum; }
};

// Whether a row is valid or ignored in a loss, and the two ends of that loss. The loss is always the first
// output.
template <class Row>
struct ValidMask {
  using Scalar = typename Row::Scalar;
  Scalar label;

  UQ_FN static ValidMask from_label(Row& row, int target) { return {row.label(target)}; }
  UQ_FN static ValidMask from_mask(Row& row, int mask) { return {row.get(mask, 1) - 1.0f}; }
  UQ_FN static ValidMask always() { return {0.0f}; }

  // A selection, since an ignored row may hold NaN.
  template <class T>
  UQ_FN T zero_ignored(T x) const {
    return select(label == kIgnored, T(0.0f), x);
  }
  template <class At>
  UQ_FN void store(const At& at, const typename Row::Stream& stream, int k,
                   typename Row::Pack gradient) const {
    if (any(label == kIgnored)) {
      unusual_path();
      gradient = zero_ignored(gradient);
    }
    at.store(stream, k, gradient);
  }
  UQ_FN void finish(Row& row, Scalar loss, Scalar weight = 1.0f) const {
    loss = zero_ignored(loss * weight + propagate_nan(label));
    row.put(kFirstOutput, loss);
    row.contribute(loss, zero_ignored(weight));
  }
  UQ_FN Scalar upstream(const Row& row) const {
    return row.get(kFirstOutput, 0) * row.mean_factor() + propagate_nan(label);
  }
};

}  // namespace uq
