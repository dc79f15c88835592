// What the host hands to a kernel.
#pragma once

#include <cuda_runtime.h>

#include "call.h"

namespace uq {

// How a thread reads its classes. Each op and pass is compiled once for each; all else is chosen at run time.
enum class Access {
  kFloat4,    // two 16-byte accesses, each of four neighbouring float32
  kPacked8,   // eight neighbours of any type, in 16-byte accesses
  kStrided4,  // any strides and alignment; neighbouring threads take neighbouring elements
};

UQ_HOST_FN constexpr int width_of(Access access) { return access == Access::kStrided4 ? 4 : 8; }
UQ_HOST_FN constexpr int neighbours_of(Access access) {
  return access == Access::kFloat4 ? 4 : access == Access::kPacked8 ? 8 : 1;
}

constexpr int kWarp = 32;
constexpr int kMostThreads = 256;
constexpr int kMostSums = 8;  // that one sweep completes together

// A block takes a group of rows at a time. Some bits of a thread's index number its lane within its row:
// the low ones if classes are neighbours in memory, the high ones if rows are.
struct Schedule {
  Access access;
  int threads, blocks, shared_bytes;
  int lane_bits, lane_shift;
  int split;      // blocks that share a group; more than one takes a cooperative launch
  int cell_bits;  // of the lanes that share one accumulator of a tally
  uint32_t groups;

  // Shared memory holds the tallies, then the reductions' scratch, then tiles of narrow rows.
  int scratch_offset;
  uint32_t staged;  // a bit for each operand that has a tile
  int tile_offset[kOperands];

  UQ_HOST_FN int lanes() const { return 1 << lane_bits; }
  UQ_HOST_FN int group_rows() const { return threads >> lane_bits; }
  UQ_HOST_FN int lane_mask() const { return (lanes() - 1) << lane_shift; }
};

// A tile holds a group's rows as they lie in memory: in one span, or in one span for each member.
UQ_HOST_FN bool has_span_per_member(const View& view) { return view.member > view.row[2]; }

struct Params {
  Call call;
  Schedule schedule;
  float* partials;   // each block's part of a reduced loss, and of its weight
  float* mailboxes;  // where split blocks exchange their sums
};

using KernelFunction = void (*)(Params);

// `op` is a position in AllOps.
template <Access kAccess, bool kBackward>
KernelFunction kernel_for(int op);

// Sums the partials, in one block of kMostThreads.
KernelFunction total_kernel();

}  // namespace uq
