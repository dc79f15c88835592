// The row of ops/row.h on the CPU. Along a row, a Scalar holds its number in every lane; across rows,
// each lane has a row of its own, so the arithmetic for a row is vectorised as well.
#pragma once

#include "cpu/worker.h"

namespace uq {
namespace {

template <Direction kDirection>
class CpuRow {
  static constexpr bool kAlong = kDirection == Direction::kAlong;
  static constexpr int kStepsPerFold = 16;

 public:
  using Scalar = Vec;
  using Pack = typename Step<kDirection>::Vecs;
  using Stream = uq::Stream;
  using At = Step<kDirection>;

  class Tally {
   public:
    UQ_FN Tally(CpuRow& row, int which, int members = 0)
        : row_(row),
          members_(members ? members : int(row.call.members)),
          sums_(row.worker_.tallies + int64_t(which) * members_) {}

    UQ_FN void clear() {
      for (int k = 0; k < members_; ++k) sums_[k] = {};
    }
    UQ_FN void add(const At& at, int k, Pack x) { sums_[k].add(at.partial_sum(x)); }
    UQ_FN void finish() {
      for (int k = 0; k < members_; ++k) sums_[k].sum = row_.combine(sums_[k].value(), Add{});
    }
    UQ_FN Vec operator[](int k) const { return sums_[k].sum; }

   private:
    CpuRow& row_;
    int members_;
    Compensated<Vec>* sums_;
  };

  const Call& call;

  UQ_FN explicit CpuRow(Worker& worker)
      : call(worker.call),
        worker_(worker),
        slots_(worker.slots),
        present_(worker.present),
        end_(call.classes) {
    if (!kAlong || worker.team.size == 1) return;
    const int64_t share = (call.classes + worker.team.size * 64 - 1) / (worker.team.size * 64) * 64;
    begin_ = worker.team.rank * share;
    if (begin_ + share < end_) end_ = begin_ + share;
  }

  UQ_FN bool has(int operand) const { return present_ >> operand & 1; }
  UQ_FN Stream open(int operand) const { return has(operand) ? worker_.open(operand) : Stream{}; }

  UQ_FN Vec get(int operand, float absent, int k = 0) const {
    if (!has(operand)) return absent;
    const Stream s = worker_.open(operand);
    const char* address = s.data + k * s.member;
    return kAlong || s.spacing.step == 0 ? load_one(address, s.spacing.dtype)
                                         : load(address, s.spacing, worker_.rows);
  }

  UQ_FN void put(int operand, Vec value, int k = 0) const {
    if (!has(operand) || !leads()) return;
    const Stream s = worker_.open(operand);
    char* address = s.data + k * s.member;
    kAlong ? store_one(address, s.spacing.dtype, value) : store(address, s.spacing, worker_.rows, value);
  }

  UQ_FN void put_index(int operand, Vec index) const {
    const Stream s = worker_.open(operand);
    for (int i = 0; i < worker_.rows && leads(); ++i) {
      *reinterpret_cast<int64_t*>(s.data + i * s.spacing.step) = int64_t(index.v[i]);
    }
  }

  UQ_FN Vec label(int operand) const {
    const Stream s = worker_.open(operand);
    Vec labels = kIgnored;
    if (kAlong) {
      labels = to_label(call, read_integer(s.data, s.spacing.dtype));
    } else if (s.spacing.dtype == Dtype::kInt64 && s.spacing.step == 8 && worker_.rows == kLanes) {
      labels = load_labels(call, s.data);
    } else {
      for (int i = 0; i < worker_.rows; ++i) {
        labels.v[i] = to_label(call, read_integer(s.data + i * s.spacing.step, s.spacing.dtype));
      }
    }
    worker_.saw_bad_label |= uq::any(!(labels == labels));
    return labels;
  }

  UQ_FN Vec lookup(int operand, Vec label) const {
    Vec values = 1.0f;
    if (!has(operand)) return values;
    const View& table = call.operands[operand];
    for (int i = 0; i < worker_.rows; ++i) {
      if (label.v[i] >= 0)
        values.v[i] = load_one(table.data + int64_t(label.v[i]) * table.klass, table.dtype).v[0];
    }
    return kAlong ? values.v[0] : values;
  }

  template <class Body, class... Sums>
  UQ_FN void sweep_if(bool wanted, Body body, Sums&... sums) {
    visit(body, sums...);
    if (wanted) (complete(sums), ...);
  }

  template <class Body, class... Sums>
  UQ_FN void sweep(Body body, Sums&... sums) {
    sweep_if(true, body, sums...);
  }

  template <class Body, class... Sums>
  UQ_FN void sweep_members(Body body, Sums&... sums) {
    for (int64_t k = 0; k < call.members; ++k) visit([&](const At& at) { body(at, k); }, sums...);
    (complete(sums), ...);
  }

  UQ_FN Vec max(Pack partial) { return combine(partial.collapse(Max{}), Max{}); }
  UQ_FN bool any(Mask condition) const { return uq::any(condition); }

  template <class Compute>
  UQ_FN Pack remember(int k, Compute compute) {
    return reinterpret_cast<Pack*>(worker_.remembered)[k] = compute();
  }
  template <class Compute>
  UQ_FN Pack recall(int k, Compute) const {
    return reinterpret_cast<Pack*>(worker_.remembered)[k];
  }

  UQ_FN void keep(const At& at, int k, Pack x) const {
    if (worker_.kept) kept(at, k) = x;
  }
  template <class Compute>
  UQ_FN Pack reuse(const At& at, int k, Compute compute) const {
    return worker_.kept ? kept(at, k) : compute();
  }

  UQ_FN void set_slot(int slot, Vec value) { slots_[slot] = value; }
  UQ_FN Vec slot(int slot) const { return slots_[slot]; }
  UQ_FN void publish() const {}  // every thread has its own copy

  UQ_FN void contribute(Vec value, Vec weight) {
    if (!call.total || !leads()) return;
    worker_.total.add(select(first_lanes(worker_.rows), value, 0.0f));
    worker_.weight.add(select(first_lanes(worker_.rows), weight, 0.0f));
  }
  UQ_FN float mean_factor() const { return call.mean_factor ? *call.mean_factor : 1; }

 private:
  Worker& worker_;
  Vec* const slots_;
  const uint32_t present_;
  int64_t begin_ = 0, end_;

  UQ_FN Pack& kept(const At& at, int k) const {
    return reinterpret_cast<Pack*>(worker_.kept)[k * worker_.steps + uint64_t(at.klass) / At::kClasses];
  }

  UQ_FN bool leads() const { return !kAlong || worker_.team.rank == 0; }

  template <class Body, class... Sums>
  UQ_FN void visit(Body body, Sums&... sums) const {
    At at{begin_, float(begin_) + (kAlong ? lane_numbers() : 0.0f), At::kClasses, worker_.rows};
    const int64_t end = end_;
    while (at.klass < end) {
      const int64_t next_fold = sizeof...(Sums) ? at.klass + kStepsPerFold * At::kClasses : end;
      for (const int64_t stop = next_fold < end ? next_fold : end; at.klass < stop;
           at.klass += At::kClasses) {
        at.count = end - at.klass < At::kClasses ? int(end - at.klass) : At::kClasses;
        body(at);
        at.numbers = at.numbers + float(At::kClasses);
      }
      (sums.fold(), ...);
    }
  }

  template <class Combine>
  UQ_FN Vec combine(Vec partial, Combine operation) {
    if (!kAlong) return partial;
    if (!UQ_USUALLY(worker_.team.size == 1)) partial = worker_.exchange_with_team(partial, operation);
    return across_lanes(partial, operation);
  }

  UQ_FN void complete(Sum<CpuRow>& sum) { sum.value = combine(sum.folded.value(), Add{}); }
};

}  // namespace
}  // namespace uq
