// One step of a sweep: a few registers of lanes, and how they move to and from memory.
#pragma once

#include "cpu/memory.h"
#include "math/pack.h"

namespace uq {
namespace {

// Lanes run along the classes of one row, or across neighbouring rows.
enum class Direction { kAlong, kAcross };

// Enough independent work to cover the polynomials' latency, and no more than the registers hold.
constexpr int kRegisters = kLanes == 16 ? 4 : 2;
constexpr int kWidth = kRegisters * kLanes;
using Vecs = Pack<Vec, kRegisters>;

struct Stream {
  char* data;
  int64_t member, klass;
  const char* next;  // what to prefetch: the next rows' memory, even if `data` is a copy
  int64_t next_member;
  Spacing spacing;
};

// The first lanes of a step, where a row or the rows run out.
struct Ragged {
  Mask masks[kRegisters];
  int counts[kRegisters];

  UQ_FN explicit Ragged(int count = 0) {
    for (int i = 0; i < kRegisters; ++i, count -= kLanes) {
      counts[i] = count < 0 ? 0 : count < kLanes ? count : kLanes;
      masks[i] = first_lanes(counts[i]);
    }
  }

  UQ_FN Vecs only(Vecs x, float fill) const {
    return Vecs::generate([&](int i) { return select(masks[i], x.v[i], fill); });
  }
};

UQ_FN Vecs load_packed(const char* first) {
  return Vecs::generate([&](int i) { return load_float32(first + i * sizeof(Vec)); });
}
UQ_FN void store_packed(char* first, Vecs x) {
  x.each([&](int i, Vec lanes) { write(first + i * sizeof(Vec), lanes.v); });
}

UQ_FN Vecs load_bfloat16(const char* first) {
  return Vecs::generate(
      [&](int i) { return from_bfloat16(read_unaligned<Halves>(first + i * sizeof(Halves))); });
}
UQ_FN void store_bfloat16(char* first, Vecs x) {
  x.each([&](int i, Vec lanes) { write(first + i * sizeof(Halves), to_bfloat16(lanes)); });
}

// Register by register: GCC copies a whole pack by way of the stack.
UQ_FN Vec copy_of(const Vec& x) { return x; }
UQ_FN Vecs copy_of(const Vecs& x) {
  return Vecs::generate([&](int i) { return x.v[i]; });
}
UQ_FN void assign(Vec& to, Vec x) { to = x; }
UQ_FN void assign(Vecs& to, Vecs x) {
  x.each([&](int i, Vec lanes) { to.v[i] = lanes; });
}

// Any type and step. `ragged` is null if every lane has memory behind it.
__attribute__((noinline)) Vecs gather_lanes(const char* first, int64_t step, Dtype dtype,
                                            const Ragged* ragged) {
  if (dtype == Dtype::kFloat32 && !ragged) {
    return Vecs::generate([&](int i) { return gather_float32(first + i * kLanes * step, step); });
  }
  return Vecs::generate([&](int i) {
    return gather(first + i * kLanes * step, step, dtype, ragged ? ragged->counts[i] : kLanes);
  });
}
__attribute__((noinline)) void scatter_lanes(char* first, int64_t step, Dtype dtype, const Ragged* ragged,
                                             const Vecs& x) {
  if (dtype == Dtype::kFloat32 && !ragged) {
    return x.each([&](int i, Vec lanes) { scatter_float32(first + i * kLanes * step, step, lanes); });
  }
  x.each([&](int i, Vec lanes) {
    scatter(first + i * kLanes * step, step, dtype, ragged ? ragged->counts[i] : kLanes, lanes);
  });
}

UQ_FN void store_slowly(char* first, const Spacing& spacing, const Ragged* ragged, Vecs x) {
  Vecs copy;  // taking the address of `x` would put it in memory on every path
  assign(copy, x);
  scatter_lanes(first, spacing.step, spacing.dtype, ragged, copy);
}

UQ_FN Vecs load_lanes(const char* first, const Spacing& spacing, const Ragged* ragged) {
  constexpr Spacing::Mode kFloat32 = Spacing::kFloat32, kBfloat16 = Spacing::kBfloat16;
  const Spacing::Mode mode = spacing.mode;
  if (UQ_LIKELY(!ragged)) {
    if (UQ_LIKELY(mode == kFloat32)) return load_packed(first);
    const auto half = [&](int i) { return read_unaligned<Halves>(first + i * sizeof(Halves)); };
    if (UQ_LIKELY(mode == kBfloat16)) return load_bfloat16(first);
    if (mode == Spacing::kFloat16) return Vecs::generate([&](int i) { return from_float16(half(i)); });
    if (mode == Spacing::kUint8) return Vecs::generate([&](int i) { return load_flags(first + i * kLanes); });
  } else if (UQ_LIKELY(has_masked_moves(mode))) {
    const Mask* const masks = ragged->masks;
    if (mode == kFloat32)
      return Vecs::generate([&](int i) { return load_masked<kFloat32>(first + i * sizeof(Vec), masks[i]); });
    return Vecs::generate(
        [&](int i) { return load_masked<kBfloat16>(first + i * sizeof(Halves), masks[i]); });
  }
  if (UQ_LIKELY(mode == Spacing::kRepeated)) return read_unaligned<float>(first);
  return copy_of(gather_lanes(first, spacing.step, spacing.dtype, ragged));
}

UQ_FN void store_lanes(char* first, const Spacing& spacing, const Ragged* ragged, Vecs x) {
  constexpr Spacing::Mode kFloat32 = Spacing::kFloat32, kBfloat16 = Spacing::kBfloat16;
  const Spacing::Mode mode = spacing.mode;
  if (UQ_LIKELY(!ragged)) {
    if (UQ_LIKELY(mode == kFloat32)) return store_packed(first, x);
    const auto half = [&](int i, Halves halves) { write(first + i * sizeof(Halves), halves); };
    if (UQ_LIKELY(mode == kBfloat16)) return store_bfloat16(first, x);
    if (mode == Spacing::kFloat16) return x.each([&](int i, Vec lanes) { half(i, to_float16(lanes)); });
  } else if (UQ_LIKELY(has_masked_moves(mode))) {
    const Mask* const masks = ragged->masks;
    if (mode == kFloat32)
      return x.each(
          [&](int i, Vec lanes) { store_masked<kFloat32>(first + i * sizeof(Vec), masks[i], lanes); });
    return x.each(
        [&](int i, Vec lanes) { store_masked<kBfloat16>(first + i * sizeof(Halves), masks[i], lanes); });
  }
  store_slowly(first, spacing, ragged, x);
}

// A whole step has every lane inside the tensors, and their elements side by side: float32, or along a row
// bfloat16 too. The tests that it spares are a third of a short sweep's instructions.
template <Direction kDirection, bool kWhole = false>
struct Step {
  static constexpr bool kAlong = kDirection == Direction::kAlong;
  static constexpr int kClasses = kAlong ? kWidth : 1;

  int64_t klass;
  Vec numbers;  // the classes in the first register
  const Ragged* ragged;
  bool flushes;  // whether a long row's member_sums are flushed in this step

  UQ_FN Vecs index() const {
    return Vecs::generate([&](int i) { return kAlong && i ? numbers + float(i * kLanes) : numbers; });
  }

  // A selection costs less than a branch that cannot be predicted.
  template <class Scalar>
  UQ_FN static bool may_hold(Scalar) {
    return true;
  }

  UQ_FN Vecs only(Vecs x, float fill) const {
    return UQ_LIKELY(kWhole || !kAlong || !ragged) ? x : ragged->only(x, fill);
  }

  template <class Combine>
  UQ_FN auto partial(Vecs x, Combine combine) const {
    if constexpr (kAlong) {
      return only(x, Combine::kIdentity).collapse(combine);
    } else {
      return x;
    }
  }
  UQ_FN auto partial_sum(Vecs x) const { return partial(x, Add{}); }
  UQ_FN auto partial_max(Vecs x) const { return partial(x, Max{}); }
  UQ_FN auto partial_product(Vecs x) const { return partial(x, Multiply{}); }

  UQ_FN Vecs load(const Stream& s, int64_t k) const {
    prefetch(s, k);
    const char* const first = s.data + k * s.member + klass * s.klass;
    if (!kWhole) return load_lanes(first, s.spacing, ragged);
    return is_float32(s) ? load_packed(first) : load_bfloat16(first);
  }

  UQ_FN void store(const Stream& s, int64_t k, Vecs x) const {
    prefetch(s, k);
    char* const first = s.data + k * s.member + klass * s.klass;
    if (!kWhole) return store_lanes(first, s.spacing, ragged, x);
    is_float32(s) ? store_packed(first, x) : store_bfloat16(first, x);
  }

 private:
  UQ_FN static bool is_float32(const Stream& s) {
    return UQ_LIKELY(!kAlong || s.spacing.mode == Spacing::kFloat32);
  }

  // A sweep that waits for memory does no arithmetic, so each fetches for the next rows while it computes.
  UQ_FN void prefetch(const Stream& s, int64_t k) const {
    const char* const first = s.next + k * (kAlong ? s.member : s.next_member) + klass * s.klass;
    UQ_UNROLL
    for (size_t byte = 0; byte < sizeof(Vecs); byte += 64) __builtin_prefetch(first + byte, 0, 2);
  }
};

}  // namespace
}  // namespace uq
