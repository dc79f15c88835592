// The only code that needs a real GPU's instruction set. The tests' emulator replaces this file.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

#include "math/portability.h"

namespace uq {

// Each is one special-function instruction, good to an ulp or two.
#define UQ_APPROXIMATE(name, instruction)                          \
  UQ_FN float name(float x) {                                      \
    float y;                                                       \
    asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                                      \
  }
UQ_APPROXIMATE(exp2, "ex2")
UQ_APPROXIMATE(coarse_log2, "lg2")
UQ_APPROXIMATE(reciprocal, "rcp")
UQ_APPROXIMATE(sqrt, "sqrt")
#undef UQ_APPROXIMATE

#if __CUDA_ARCH__ >= 800
UQ_FN float min(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
UQ_FN float max(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#else
UQ_FN float min(float a, float b) { return a < b ? a : b; }
UQ_FN float max(float a, float b) { return a > b ? a : b; }
#endif

UQ_FN float from_float16(uint32_t bits) { return __half2float(__ushort_as_half(uint16_t(bits))); }

UQ_FN uint32_t to_float16_pair(float low, float high) {
  const __half2_raw pair = __floats2half2_rn(low, high);
  return pair.x | uint32_t(pair.y) << 16;
}

UQ_FN uint32_t to_bfloat16_pair(float low, float high) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return pair.x | uint32_t(pair.y) << 16;
}

UQ_FN char* shared_memory() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<char*>(memory);
}

}  // namespace uq
