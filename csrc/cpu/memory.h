// Moving a register's worth of any type to and from memory. Lanes past the end read as 1.
#pragma once

#include "call.h"
#include "cpu/vector.h"
#include "math/pack.h"

namespace uq {
namespace {

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

UQ_FN Vec from_bfloat16(Halves x) {
#if defined(__AVX512F__)
  return Floats(Bits(_mm512_cvtepu16_epi32(__m256i(x))) << 16);
#elif defined(__AVX2__)
  return Floats(Bits(_mm256_cvtepu16_epi32(__m128i(x))) << 16);
#else
  return Floats(__builtin_convertvector(x, Bits) << 16);
#endif
}

// The nearest bfloat16, in the upper half of each lane. A NaN's payload must not carry into its sign.
UQ_FN Bits round_to_bfloat16(Vec x) { return Bits(select(x == x, Floats(Bits(x.v) + 0x8000), x).v); }
UQ_FN Halves to_bfloat16(Vec x) { return __builtin_convertvector(round_to_bfloat16(x) >> 16, Halves); }

#if defined(__AVX512F__)

UQ_FN Vec from_float16(Halves x) { return _mm512_cvtph_ps(__m256i(x)); }
UQ_FN Halves to_float16(Vec x) { return Halves(_mm512_cvtps_ph(x.v, _MM_FROUND_NO_EXC)); }

#elif defined(__AVX2__)

UQ_FN Vec from_float16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
UQ_FN Halves to_float16(Vec x) { return Halves(_mm256_cvtps_ph(x.v, _MM_FROUND_NO_EXC)); }

#else

UQ_FN Vec from_float16(Halves x) {
  const Bits bits = __builtin_convertvector(x, Bits), magnitude = bits & 0x7fff;
  const Bits normal = (magnitude << 13) + (112 << 23);
  const Bits subnormal = Bits(__builtin_convertvector(Ints(magnitude), Floats) * 0x1p-24f);
  const Bits value = magnitude >= 0x7c00 ? normal + (112 << 23) : magnitude < 0x400 ? subnormal : normal;
  return Floats(value | (bits & 0x8000) << 16);
}

UQ_FN Halves to_float16(Vec x) {
  const Bits magnitude = Bits(abs(x).v);
  const Bits normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const Bits subnormal = Bits((abs(x) + 0.5f).v) - (126 << 23);  // the sum rounds at 2^-24
  const Bits special = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  const Bits value = magnitude >= (143 << 23) ? special : magnitude < (113 << 23) ? subnormal : normal;
  return __builtin_convertvector(value | (Bits(x.v) >> 16 & 0x8000), Halves);
}

#endif

// How an operand lies from lane to lane.
struct Spacing {
  enum Mode : uint8_t { kFloat32, kBfloat16, kFloat16, kUint8, kRepeated, kScattered };
  int64_t step;
  Dtype dtype;
  Mode mode;

  Spacing() = default;
  UQ_FN Spacing(Dtype dtype, int64_t step) : step(step), dtype(dtype), mode(kScattered) {
    if (step == 0 && dtype == Dtype::kFloat32) mode = kRepeated;
    if (step == size_of(dtype) && dtype <= Dtype::kUint8) mode = Mode(int(dtype) - int(Dtype::kFloat32));
  }
};

template <class T>
UQ_FN T read_unaligned(const char* address) {
  T value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
UQ_FN void write(char* address, T value) {
  __builtin_memcpy(address, &value, sizeof value);
}

UQ_FN Vec load_float32(const char* address) { return read_unaligned<Floats>(address); }

UQ_FN Vec load_flags(const char* address) {
#if defined(__AVX512F__)
  const Ints flags = Ints(_mm512_cvtepu8_epi32(read_unaligned<__m128i>(address)));
#elif defined(__AVX2__)
  const Ints flags = Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read_unaligned<int64_t>(address))));
#else
  const Ints flags = __builtin_convertvector(read_unaligned<Bytes>(address), Ints);
#endif
  return min(Vec(__builtin_convertvector(flags, Floats)), 1.0f);
}

// Whether this instruction set can move just some lanes of a contiguous type.
UQ_FN constexpr bool has_masked_moves(Spacing::Mode mode) {
  return (kLanes >= 8 && mode == Spacing::kFloat32) || (kLanes == 16 && mode == Spacing::kBfloat16);
}

template <Spacing::Mode kMode>
UQ_FN Vec load_masked([[maybe_unused]] const char* address, [[maybe_unused]] Mask mask) {
#if defined(__AVX512F__)
  if (kMode == Spacing::kFloat32) return _mm512_mask_loadu_ps(Vec(1.0f).v, mask.bits, address);
  return from_bfloat16(Halves(_mm256_mask_loadu_epi16(_mm256_set1_epi16(0x3f80), mask.bits, address)));
#elif defined(__AVX2__)
  return select(mask, _mm256_maskload_ps(reinterpret_cast<const float*>(address), __m256i(mask.bits)), 1.0f);
#else
  __builtin_unreachable();
#endif
}

template <Spacing::Mode kMode>
UQ_FN void store_masked([[maybe_unused]] char* address, [[maybe_unused]] Mask mask, [[maybe_unused]] Vec x) {
#if defined(__AVX512F__)
  if (kMode == Spacing::kFloat32) return _mm512_mask_storeu_ps(address, mask.bits, x.v);
  _mm256_mask_storeu_epi16(address, mask.bits, __m256i(to_bfloat16(x)));
#elif defined(__AVX2__)
  _mm256_maskstore_ps(reinterpret_cast<float*>(address), __m256i(mask.bits), x.v);
#endif
}

// As one expression, which the compiler assembles in quarters and not in a chain of single lanes.
template <int... I>
UQ_FN Vec gather_float32(const char* address, int64_t step, Indices<I...>) {
  return Floats{read_unaligned<float>(address + I * step)...};
}
UQ_FN Vec gather_float32(const char* address, int64_t step) {
  return gather_float32(address, step, IndicesBelow<kLanes>::Type{});
}

UQ_FN void scatter_float32(char* address, int64_t step, Vec values) {
  UQ_UNROLL
  for (int i = 0; i < kLanes; ++i) write<float>(address + i * step, values.v[i]);
}

// Any type and step, `count` lanes. Not inlined, since the main loops seldom come here.
__attribute__((noinline)) Vec gather(const char* address, int64_t step, Dtype dtype, int count) {
  if (kLanes >= 8 && dtype == Dtype::kFloat32 && step == 4)
    return load_masked<Spacing::kFloat32>(address, first_lanes(count));
  if (dtype == Dtype::kFloat32 && count == kLanes) return gather_float32(address, step);
  if (size_of(dtype) != 2) {
    Vec values = 1.0f;
    for (int i = 0; i < count; ++i) {
      values.v[i] =
          dtype == Dtype::kUint8 ? address[i * step] != 0 : read_unaligned<float>(address + i * step);
    }
    return values;
  }
  Halves halves{};
  if (step == 2 && count == kLanes) {
    halves = read_unaligned<Halves>(address);
#if defined(__AVX512F__)
  } else if (step == 2) {
    halves = Halves(_mm256_maskz_loadu_epi16(first_lanes(count).bits, address));
#endif
  } else {
    for (int i = 0; i < count; ++i) halves[i] = read_unaligned<uint16_t>(address + i * step);
  }
  return select(first_lanes(count), dtype == Dtype::kBfloat16 ? from_bfloat16(halves) : from_float16(halves),
                1.0f);
}

__attribute__((noinline)) void scatter(char* address, int64_t step, Dtype dtype, int count, Vec values) {
  if (dtype == Dtype::kFloat32) {
    if (kLanes >= 8 && step == 4) return store_masked<Spacing::kFloat32>(address, first_lanes(count), values);
    for (int i = 0; i < count; ++i) write<float>(address + i * step, values.v[i]);
    return;
  }
  const Halves halves = dtype == Dtype::kBfloat16 ? to_bfloat16(values) : to_float16(values);
  if (step == 2 && count == kLanes) return write(address, halves);
#if defined(__AVX512F__)
  if (step == 2) return _mm256_mask_storeu_epi16(address, first_lanes(count).bits, __m256i(halves));
#endif
  for (int i = 0; i < count; ++i) write<uint16_t>(address + i * step, halves[i]);
}

#define UQ_LIKELY(condition) __builtin_expect(bool(condition), 1)
#define UQ_USUALLY(condition) __builtin_expect_with_probability(bool(condition), 1, 0.999)

// One number, in every lane.
UQ_FN Vec load_one(const char* address, Dtype dtype) {
  return UQ_USUALLY(dtype == Dtype::kFloat32) ? read_unaligned<float>(address)
                                              : gather(address, 0, dtype, kLanes);
}

UQ_FN void store_one(char* address, Dtype dtype, Vec value) {
  if (UQ_USUALLY(dtype == Dtype::kFloat32)) return void(*reinterpret_cast<float*>(address) = value.v[0]);
  scatter(address, 0, dtype, 1, value);
}

// A register's worth of contiguous int64 labels.
UQ_FN Vec load_labels(const Call& call, const char* address) {
#if defined(__AVX512F__)
  const __m512i low = _mm512_loadu_si512(address), high = _mm512_loadu_si512(address + 64);
  const __m512i ignored = _mm512_set1_epi64(call.options.ignore_index), end = _mm512_set1_epi64(call.classes);
  const Mask skip{
      _mm512_kunpackb(_mm512_cmpeq_epi64_mask(high, ignored), _mm512_cmpeq_epi64_mask(low, ignored))};
  const Mask valid{_mm512_kunpackb(_mm512_cmplt_epu64_mask(high, end), _mm512_cmplt_epu64_mask(low, end))};
  const Ints values = Ints(shuffle(Floats(low), Floats(high), [](int i) { return 2 * i; }).v);
  return select(skip, kIgnored, select(valid, __builtin_convertvector(values, Floats), kNaN));
#else
  Floats labels{};
  UQ_UNROLL
  for (int i = 0; i < kLanes; ++i) labels[i] = to_label(call, read_unaligned<int64_t>(address + 8 * i));
  return labels;
#endif
}

}  // namespace
}  // namespace uq
