// The second launch of a reducing pass: sums the blocks' parts in a fixed order.
#include "cuda/reduce.h"
#include "math/elementary.h"

namespace uq {

__global__ void __launch_bounds__(kMostThreads) sum_partials(const __grid_constant__ Params params) {
  Compensated<float> total, weight;
  for (int block = threadIdx.x; block < params.schedule.blocks; block += kMostThreads) {
    total.add(params.partials[2 * block]);
    weight.add(params.partials[2 * block + 1]);
  }
  float sums[] = {total.value(), weight.value()};
  reduce_in_block(sums, kMostThreads - 1, reinterpret_cast<float*>(shared_memory()), Add{});
  if (threadIdx.x == 0) write_total(params.call, sums[0], sums[1]);
}

KernelFunction total_kernel() { return sum_partials; }

}  // namespace uq
