// Every op's kernel for one access (UQ_ACCESS) and one direction (UQ_BACKWARD).
#include "cuda/grid.h"

namespace uq {

// The 1 grants every register; left to itself, the compiler stops at 128 and spills.
template <class Op, Access kAccess, bool kBackward>
__global__ void __launch_bounds__(kMostThreads, 1) kernel(const __grid_constant__ Params params) {
  run_block<Op, kAccess, kBackward>(params);
}

template <class Op, Access kAccess, bool kBackward>
KernelFunction kernel_if_defined() {
  if constexpr (kBackward && !Op::kDifferentiable) {
    return nullptr;
  } else {
    return kernel<Op, kAccess, kBackward>;
  }
}

template <Access kAccess, bool kBackward, class... Ops>
KernelFunction pick_kernel(OpList<Ops...>, int op) {
  const KernelFunction kernels[] = {kernel_if_defined<Ops, kAccess, kBackward>()...};
  return kernels[op];
}

template <Access kAccess, bool kBackward>
KernelFunction kernel_for(int op) {
  return pick_kernel<kAccess, kBackward>(AllOps{}, op);
}

template KernelFunction kernel_for<Access::UQ_ACCESS, UQ_BACKWARD>(int);

}  // namespace uq
