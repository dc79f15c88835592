// Reductions among threads, in a fixed order. Every thread of the block takes part, and all the threads
// of a set end with the same bits.
#pragma once

#include "cuda/pack.h"
#include "cuda/params.h"

namespace uq {

constexpr unsigned kWholeWarp = 0xffffffff;

// A set is the threads whose indices differ only in the bits of `mask`, which are adjacent.
template <int n, class Combine>
UQ_FN void reduce_in_warp(float (&values)[n], int mask, Combine combine) {
  UQ_ROLLED
  for (int distance = mask & -mask; distance & mask & (kWarp - 1); distance *= 2) {
    UQ_UNROLL
    for (float& value : values) value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
}

// `scratch` has n floats for each thread; it is not touched if each set lies within a warp.
template <int n, class Combine>
UQ_FN void reduce_in_block(float (&values)[n], int mask, float* scratch, Combine combine) {
  reduce_in_warp(values, mask, combine);
  const int warps = mask & -kWarp, thread = threadIdx.x, threads = blockDim.x;
  if (warps == 0) return;
  __syncthreads();  // the previous reduction may still be reading
  UQ_UNROLL
  for (int i = 0; i < n; ++i) scratch[i * threads + thread] = values[i], values[i] = Combine::kIdentity;
  __syncthreads();
  UQ_ROLLED
  for (int warp = 0; warp <= warps; warp += warps & -warps) {
    UQ_UNROLL
    for (int i = 0; i < n; ++i)
      values[i] = combine(values[i], scratch[i * threads + (thread & ~warps) + warp]);
  }
}

}  // namespace uq
