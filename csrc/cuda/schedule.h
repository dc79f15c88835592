// Host code: how a call's rows map to threads and blocks.
#pragma once

#include <algorithm>

#include "cuda/params.h"
#include "ops/all.h"

namespace uq {

constexpr int kUsualThreads = 128;
constexpr int kSharedBytes = 48 << 10;  // what every card gives a block without being asked
constexpr int kTallyBytes = 32 << 10;
constexpr int kNarrowRow = 32;     // classes
constexpr int kStepsPerLane = 8;   // spreads a row's fixed costs over enough classes
constexpr int kStepsToSplit = 16;  // fewer are over before a grid-wide barrier would be
constexpr int kWaves = 4;          // of resident blocks; beyond that, blocks loop over groups

struct Device {
  int multiprocessors;
  bool cooperative;
};

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline int ceil_log2(int64_t x) {
  int bits = 0;
  while (int64_t(1) << bits < x) ++bits;
  return bits;
}

// The widest access that the strides allow, supposing that the addresses are aligned too.
inline Access widest_access(const Call& call) {
  bool all_float32 = true;
  for (const View& view : call.operands) {
    if (!view.present() || !view.per_class) continue;
    const int size = size_of(view.dtype), alignment = std::min(16, 8 * size);
    if (view.klass != size || (view.member | view.row[0] | view.row[1] | view.row[2]) % alignment) {
      return Access::kStrided4;
    }
    all_float32 &= view.dtype == Dtype::kFloat32;
  }
  const Access access = all_float32 ? Access::kFloat4 : Access::kPacked8;
  return call.classes % neighbours_of(access) == 0 ? access : Access::kStrided4;
}

inline bool addresses_are_aligned(const Call& call) {
  return std::all_of(std::begin(call.operands), std::end(call.operands), [](const View& view) {
    return !view.per_class || reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
  });
}

class Scheduler {
 public:
  Scheduler(const Call& call, const OpInfo& op, const Device& device, Access access)
      : call_(call),
        device_(device),
        tally_bytes_(op.tallies ? int(op.tallies * op.members(call) * sizeof(float2)) : 0),
        packs_(ceil_div(call.classes, width_of(access))) {
    schedule_.access = access;
    if (!(rows_are_neighbours() && lay_threads_across_rows()) && !stage_narrow_rows())
      lay_threads_along_rows();
    schedule_.groups = uint32_t(ceil_div(call.row_count(), schedule_.group_rows()));
  }

  // `resident(threads, shared_bytes)` is how many such blocks a multiprocessor holds.
  template <class Resident>
  Schedule with_grid(Resident resident) const {
    Schedule schedule = schedule_;
    const int64_t capacity =
        int64_t(device_.multiprocessors) * resident(schedule.threads, schedule.shared_bytes);
    const int64_t steps = ceil_div(packs_, schedule.lanes());
    const bool splits = device_.cooperative && steps >= kStepsToSplit;
    schedule.split = splits ? int(std::clamp<int64_t>(capacity / schedule.groups, 1, steps / 2)) : 1;
    schedule.blocks = int(std::min<int64_t>(int64_t(schedule.groups) * schedule.split, kWaves * capacity));
    return schedule;
  }

 private:
  const Call& call_;
  const Device& device_;
  const int tally_bytes_;  // for one cell
  const int64_t packs_;
  Schedule schedule_{};

  bool rows_are_neighbours() const {
    const View& first = call_.operands[0];
    return first.klass != size_of(first.dtype) && first.row[2] == size_of(first.dtype);
  }

  // The lanes a row would need for all rows together to keep the chip busy.
  int lane_bits_to_fill_chip() const {
    const int64_t lanes = ceil_div(int64_t(device_.multiprocessors) * 512, call_.row_count());
    return ceil_log2(std::min(lanes, ceil_div(packs_, 2)));
  }

  void set_block(int threads, int lane_bits, int cell_bits) {
    schedule_.threads = threads, schedule_.lane_bits = lane_bits, schedule_.cell_bits = cell_bits;
    schedule_.scratch_offset = tally_bytes_ * (threads >> cell_bits);
    const int sums = schedule_.lane_mask() >= kWarp ? kMostSums : 2;
    schedule_.shared_bytes =
        int(ceil_div(schedule_.scratch_offset + sums * threads * sizeof(float), 16) * 16);
  }

  bool lay_threads_across_rows() {
    int threads = kUsualThreads;
    while (threads >= kWarp && threads * tally_bytes_ > kTallyBytes) threads /= 2;
    if (threads < kWarp) return false;
    const int fewest_row_bits = std::min(ceil_log2(call_.row_count()), ceil_log2(kWarp));
    const int lane_bits = std::min(lane_bits_to_fill_chip(), ceil_log2(threads) - fewest_row_bits);
    schedule_.lane_shift = ceil_log2(threads) - lane_bits;
    set_block(threads, lane_bits, 0);
    return true;
  }

  // A tile is a verbatim copy, so it suits an operand whose rows follow each other without gaps.
  int staged_row_bytes(const View& view) const {
    if (!view.in_memory() || !view.per_class || view.dtype == Dtype::kUint8) return 0;
    const int64_t size = size_of(view.dtype), run = call_.classes * size,
                  members = view.member ? call_.members : 1;
    const bool classes_inner = view.klass == size && (view.member == 0 || view.member == run);
    const bool members_inner = view.member == size && view.klass == members * size;
    const bool one_span = (classes_inner || members_inner) && view.row[2] == members * run;
    const bool many_spans = view.klass == size && view.row[2] == run && has_span_per_member(view);
    return (one_span || many_spans) && members * run <= kSharedBytes ? int(members * run) : 0;
  }

  bool stage_narrow_rows() {
    const bool narrow = call_.classes <= kNarrowRow && call_.row_count() == call_.rows[2];
    if (schedule_.access != Access::kStrided4 || !narrow || !staged_row_bytes(call_.operands[0]))
      return false;
    for (int threads = kUsualThreads; threads >= kWarp; threads /= 2) {
      set_block(threads, 0, 0);
      for (int operand = 0; operand < kOperands; ++operand) {
        const int bytes = threads * staged_row_bytes(call_.operands[operand]);
        schedule_.staged |= uint32_t(bytes > 0) << operand;
        schedule_.tile_offset[operand] = schedule_.shared_bytes;
        schedule_.shared_bytes += bytes;
      }
      if (schedule_.shared_bytes <= kSharedBytes) return true;
    }
    schedule_.staged = 0;
    return false;
  }

  void lay_threads_along_rows() {
    // Enough lanes that a row's accesses fill whole 32-byte sectors.
    const int sector = 32 / std::min(16, neighbours_of(schedule_.access) * size_of(call_.operands[0].dtype));
    const int64_t lanes = std::max(std::min<int64_t>(sector, packs_), ceil_div(packs_, kStepsPerLane));
    const int lane_bits = std::max(ceil_log2(lanes), lane_bits_to_fill_chip());
    int threads = lane_bits > ceil_log2(kUsualThreads) ? kMostThreads : kUsualThreads;
    while (threads / kWarp * tally_bytes_ > kTallyBytes) threads /= 2;
    const int cell_bits = ceil_log2(ceil_div(threads * tally_bytes_, kTallyBytes));
    set_block(threads, std::clamp(lane_bits, cell_bits, ceil_log2(threads)), cell_bits);
  }
};

}  // namespace uq
