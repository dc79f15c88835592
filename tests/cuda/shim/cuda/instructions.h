// Stands in for csrc/cuda/instructions.h. The approximate instructions err here too, by about as much as
// the PTX manual allows, so that no result leans on accuracy that a GPU lacks.
#pragma once

#include <cuda_runtime.h>

#include "math/portability.h"

namespace uq {

// A fixed function of x, in [-1, 1]; 0 for a power of two, where the hardware is exact.
inline double noise(float x) {
  const uint32_t fraction = shim::bits<uint32_t>(x) << 9;
  return int32_t((fraction ^ fraction >> 15) * 2654435761u) / 2147483648.0;
}

inline float flushed(double x) { return fabs(x) < 0x1p-126 ? 0.0f : float(x); }

inline float exp2(float x) { return flushed(::exp2(double(x)) * (1 + 0x1p-23 * noise(x))); }
inline float coarse_log2(float x) { return float(::log2(double(flushed(x))) + 0x1p-22 * noise(x)); }
inline float reciprocal(float x) { return flushed((1 + 0x1p-24 * noise(x)) / flushed(x)); }
inline float sqrt(float x) { return float(::sqrt(double(flushed(x))) * (1 + 0x1p-24 * noise(x))); }
inline float min(float a, float b) { return a != a || a < b ? a : b; }
inline float max(float a, float b) { return a != a || a > b ? a : b; }

inline float from_float16(uint32_t bits) { return shim::bits<_Float16>(uint16_t(bits)); }

inline uint32_t to_float16_pair(float low, float high) {
  return shim::bits<uint16_t>(_Float16(low)) | uint32_t(shim::bits<uint16_t>(_Float16(high))) << 16;
}

inline uint32_t to_bfloat16_pair(float low, float high) {
  const auto rounded = [](float x) {
    const uint32_t bits = shim::bits<uint32_t>(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
}

using shim::shared_memory;

}  // namespace uq
