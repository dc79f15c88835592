// The row of ops/row.h on the GPU. It may belong to a thread, some lanes, a warp, a block or many blocks.
//
// All threads of a block take the same number of steps. One that has run out of classes or rows goes
// through the motions, so that no shuffle or barrier ever waits for an absent thread.
#pragma once

#include <cooperative_groups.h>

#include "cuda/memory.h"
#include "cuda/reduce.h"
#include "ops/all.h"

namespace uq {

// What a thread carries from one row to the next.
struct Carried {
  Compensated<float> total, weight;
  unsigned exchanges = 0;
};

template <Access kAccess>
class GpuRow {
  static constexpr int N = width_of(kAccess);

 public:
  using Scalar = float;
  using Pack = Floats<N>;
  using Stream = uq::Stream;
  using At = Step<kAccess>;
  static constexpr bool kHasFastLog = true;

  // In shared memory. Each thread has its own accumulators, or shares them with a cell of lanes if the
  // members are many.
  class Tally {
   public:
    UQ_FN Tally(GpuRow& row, int which, int members = 0)
        : row_(row),
          members_(members ? members : int(row.call.members)),
          cell_mask_((1 << row.schedule_.cell_bits) - 1),
          cells_(row.schedule_.threads >> row.schedule_.cell_bits),
          sums_(reinterpret_cast<float2*>(shared_memory()) + which * members_ * cells_ +
                (threadIdx.x >> row.schedule_.cell_bits)) {}

    UQ_FN void clear() {
      __syncwarp();  // the cell may still be reading the last row's totals
      UQ_ROLLED
      for (int k = 0; k < members_ && leads(); ++k) sums_[k * cells_] = {0, 0};
    }
    UQ_FN void add(const At& at, int k, Pack x) {
      float term[] = {at.partial_sum(x)};
      reduce_in_warp(term, cell_mask_, Add{});
      if (!leads()) return;
      Compensated<float> sum = read(k);
      sum.add(term[0]);
      sums_[k * cells_] = {sum.sum, sum.error};
    }
    UQ_FN void finish() {
      UQ_ROLLED
      for (int k = 0; k < members_; ++k) {
        float total[] = {leads() ? read(k).value() : 0.0f};
        row_.reduce(total, Add{});
        if (leads()) sums_[k * cells_].x = total[0];
      }
      __syncwarp();
    }
    UQ_FN float operator[](int k) const { return sums_[k * cells_].x; }

   private:
    GpuRow& row_;
    int members_, cell_mask_, cells_;
    float2* sums_;

    UQ_FN bool leads() const { return (threadIdx.x & cell_mask_) == 0; }
    UQ_FN Compensated<float> read(int k) const {
      const float2 stored = sums_[k * cells_];
      return {stored.x, stored.y};
    }
  };

  const Call& call;

  UQ_FN GpuRow(const Params& params, uint32_t group, int part, Carried& carried)
      : call(params.call), params_(params), schedule_(params.schedule), carried_(carried), part_(part) {
    lane_ = (threadIdx.x & schedule_.lane_mask()) >> schedule_.lane_shift;
    position_ =
        schedule_.lane_shift ? threadIdx.x & ~schedule_.lane_mask() : threadIdx.x >> schedule_.lane_bits;
    const uint32_t first = group * schedule_.group_rows(), rows = uint32_t(call.row_count());
    live_ = first + position_ < rows;
    index_[0] = index_[1] = 0;
    index_[2] = live_ ? first + position_ : rows - 1;
    tile_row_ = index_[2] - first;
    if (rows > call.rows[2]) {
      const uint32_t outer = index_[2] / uint32_t(call.rows[2]);
      index_[2] -= outer * uint32_t(call.rows[2]);
      index_[0] = outer / uint32_t(call.rows[1]);
      index_[1] = outer - index_[0] * uint32_t(call.rows[1]);
    }
    // Here a row's slots lie together, so that one address serves them all.
    slots_ = reinterpret_cast<float*>(call.saved.data + offset(call.saved) * call.slots);
  }

  UQ_FN bool has(int operand) const { return call.operands[operand].present(); }

  UQ_FN Stream open(int operand) const {
    const View& view = call.operands[operand];
    if (kAccess != Access::kStrided4 || !(schedule_.staged >> operand & 1)) {
      return {address(view), view.member, view.klass, view.dtype};
    }
    char* const tile = shared_memory() + schedule_.tile_offset[operand];
    const int64_t member = has_span_per_member(view) ? schedule_.threads * view.row[2] : view.member;
    return {tile + tile_row_ * int(view.row[2]), member, view.klass, view.dtype};
  }

  UQ_FN float get(int operand, float absent, int k = 0) const {
    const View& view = call.operands[operand];
    if (!view.in_memory()) return view.present() ? view.number : absent;
    return load_one(address(view) + uint32_t(k) * view.member, view.dtype);
  }

  UQ_FN void put(int operand, float value, int k = 0) const {
    const View& view = call.operands[operand];
    if (view.present() && leads()) store_one(address(view) + uint32_t(k) * view.member, view.dtype, value);
  }

  UQ_FN void put_index(int operand, float index) const {
    if (leads()) at_address<int64_t>(address(call.operands[operand])) = int(index);
  }

  UQ_FN float label(int operand) const {
    const View& view = call.operands[operand];
    return to_label(call, read_integer(address(view), view.dtype));
  }

  UQ_FN float lookup(int operand, float label) const {
    const View& table = call.operands[operand];
    return table.present() && label >= 0 ? load_one(table.data + int(label) * table.klass, table.dtype)
                                         : 1.0f;
  }

  template <class Body, class... Sums>
  UQ_FN void sweep_if(bool wanted, Body body, Sums&... sums) {
    visit(body, sums...);
    if (wanted) complete(sums...);
  }

  template <class Body, class... Sums>
  UQ_FN void sweep(Body body, Sums&... sums) {
    sweep_if(true, body, sums...);
  }

  template <class Body, class... Sums>
  UQ_FN void sweep_members(Body body, Sums&... sums) {
    UQ_ROLLED
    for (uint32_t k = 0; k < uint32_t(call.members); ++k) visit([&](const At& at) { body(at, k); }, sums...);
    complete(sums...);
  }

  UQ_FN float max(Pack partial) {
    float largest[] = {partial.collapse(Max{})};
    reduce(largest, Max{});
    return largest[0];
  }

  // Blocks that wait for each other must agree, and those of different groups have no way to.
  UQ_FN bool any(bool condition) const {
    return (schedule_.split > 1 && schedule_.groups > 1) || __syncthreads_or(condition);
  }

  // Registers cannot be indexed, and a member is cheap to compute again from the cache.
  template <class Compute>
  UQ_FN Pack remember(int, Compute compute) const {
    return compute();
  }
  template <class Compute>
  UQ_FN Pack recall(int, Compute compute) const {
    return compute();
  }

  UQ_FN void keep(const At&, int, Pack) const {}
  template <class Compute>
  UQ_FN Pack reuse(const At&, int, Compute compute) const {
    return compute();
  }

  // Each block of a split row writes the same value, so that it need only wait for itself. A thread
  // without a row reads the last row's, whatever state they are in, and its results go nowhere.
  UQ_FN void set_slot(int slot, float value) const {
    if (live_ && lane_ == 0) slots_[slot] = value;
  }
  UQ_FN float slot(int slot) const { return slots_[slot]; }
  UQ_FN void publish() const { schedule_.lane_mask() < kWarp ? __syncwarp() : __syncthreads(); }

  UQ_FN void contribute(float value, float weight) {
    if (!leads()) return;
    carried_.total.add(value);
    carried_.weight.add(weight);
  }
  UQ_FN float mean_factor() const { return call.mean_factor ? *call.mean_factor : 1.0f; }

 private:
  const Params& params_;
  const Schedule& schedule_;
  Carried& carried_;
  uint32_t index_[kRowAxes];
  float* slots_;
  int part_, lane_, position_, tile_row_;
  bool live_;

  UQ_FN bool leads() const { return live_ && lane_ == 0 && part_ == 0; }

  UQ_FN int64_t offset(const View& view) const {
    return index_[0] * view.row[0] + index_[1] * view.row[1] + index_[2] * view.row[2];
  }
  UQ_FN char* address(const View& view) const { return view.data + offset(view); }

  // A step's few terms are summed pairwise and folded at once.
  template <class Body, class... Sums>
  UQ_FN void visit(Body body, Sums&... sums) const {
    const int span = schedule_.lanes() * N, stride = span * schedule_.split,
              offset = lane_ * neighbours_of(kAccess);
    const float float_stride = float(stride);
    float number = float(part_ * span + offset);
    UQ_ROLLED
    for (uint32_t first = part_ * span; first < uint32_t(call.classes);
         first += stride, number += float_stride) {
      body(At(first + offset, number, uint32_t(call.classes), schedule_.lanes(), live_));
      (sums.fold(), ...);
    }
  }

  template <class... Sums>
  UQ_FN void complete(Sums&... sums) {
    if constexpr (sizeof...(Sums) > 0) {
      float values[] = {sums.folded.value()...};
      reduce(values, Add{});
      int i = 0;
      ((sums.value = values[i++]), ...);
    }
  }

  template <int n, class Combine>
  UQ_FN void reduce(float (&values)[n], Combine combine) {
    static_assert(n <= kMostSums);
    float* const scratch = reinterpret_cast<float*>(shared_memory() + schedule_.scratch_offset);
    UQ_ROLLED
    for (bool exchanged = schedule_.split == 1;; exchanged = true) {
      reduce_in_block(values, schedule_.lane_mask(), scratch, combine);
      if (exchanged) return;
      exchange(values, combine);
    }
  }

  // Posts this block's values, and leaves each lane with those of a share of the row's blocks.
  // Two sets of mailboxes take turns, so that one barrier is enough.
  template <int n, class Combine>
  UQ_FN void exchange(float (&values)[n], Combine combine) {
    const int split = schedule_.split, rows = schedule_.group_rows();
    const int first_block = (carried_.exchanges++ & 1) * schedule_.blocks + blockIdx.x - part_;
    float* const mailboxes = params_.mailboxes + (first_block * rows + position_ * split) * kMostSums;
    UQ_UNROLL
    for (int i = 0; i < n; ++i) {
      if (lane_ == 0) mailboxes[i * split + part_] = values[i];
      values[i] = Combine::kIdentity;
    }
    cooperative_groups::this_grid().sync();
    UQ_ROLLED
    for (int part = lane_; part < split; part += schedule_.lanes()) {
      UQ_UNROLL
      for (int i = 0; i < n; ++i) values[i] = combine(values[i], __ldcg(mailboxes + i * split + part));
    }
  }
};

}  // namespace uq
