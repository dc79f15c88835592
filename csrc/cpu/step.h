// One step of a sweep: a few registers of classes, and how they move to and from memory.
#pragma once

#include "cpu/memory.h"
#include "math/pack.h"

namespace uq {
namespace {

// Lanes run along the classes of one row, or across neighbouring rows.
enum class Direction { kAlong, kAcross };

struct Stream {
  char* data;
  int64_t member, klass;
  int64_t ahead;  // how far on lies what will be needed next
  Spacing spacing;
};

// Registers a step. With AVX-512, four beat two by a tenth to a quarter along a row, and lose across rows.
UQ_FN constexpr int registers_for(Direction direction) {
  return kLanes == 4 ? 1 : kLanes == 16 && direction == Direction::kAlong ? 4 : 2;
}

template <Direction kDirection>
struct Step {
  static constexpr bool kAlong = kDirection == Direction::kAlong;
  static constexpr int kRegisters = registers_for(kDirection);
  using Vecs = Pack<Vec, kRegisters>;
  static constexpr int kPerRegister = kAlong ? kLanes : 1, kClasses = kRegisters * kPerRegister;

  int64_t klass;
  Vec numbers;  // the classes in the first register
  int count;    // of the classes: kClasses, except in a row's last step
  int rows;

  UQ_FN Vecs index() const {
    return Vecs::generate([&](int i) { return i ? numbers + float(i * kPerRegister) : numbers; });
  }

  UQ_FN Vecs only(Vecs x, float fill) const {
    if (UQ_LIKELY(count == kClasses)) return x;
    return Vecs::generate([&](int i) { return select(first_lanes(live_lanes(i)), x.v[i], fill); });
  }

  UQ_FN Vec partial_sum(Vecs x) const { return only(x, 0).collapse(Add{}); }

  UQ_FN Vecs load(const Stream& s, int64_t k) const {
    const char* const first = s.data + k * s.member + klass * s.klass;
    const auto each = [&](int size, auto read) {
      prefetch(first + s.ahead, size);
      return Vecs::generate([&](int i) { return read(first + offset(s, i, size)); });
    };
    const auto mode = s.spacing.mode;
    if (UQ_LIKELY(is_whole())) {
      if (UQ_LIKELY(mode == Spacing::kFloat32)) return each(4, load_float32);
      if (mode == Spacing::kBfloat16) return each(2, load_bfloat16);
      if (mode == Spacing::kFloat16) return each(2, load_float16);
      if (mode == Spacing::kUint8) return each(1, load_flags);
      if (mode == Spacing::kRepeated) return each(0, read_unaligned<float>);
    }
    return Vecs::generate([&](int i) {
      return uq::load(first + offset(s, i, s.klass), s.spacing, kAlong ? live_lanes(i) : rows);
    });
  }

  UQ_FN void store(const Stream& s, int64_t k, Vecs x) const {
    char* const first = s.data + k * s.member + klass * s.klass;
    // Backwards: across rows, a register past the end lands on the last class, which must win.
    const auto each = [&](int64_t size, auto write) {
      UQ_UNROLL for (int i = kRegisters - 1; i >= 0; --i) write(first + offset(s, i, size), x.v[i], i);
    };
    const auto mode = s.spacing.mode;
    if (UQ_LIKELY(is_whole())) {
      prefetch(first + s.ahead, 4);
      if (UQ_LIKELY(mode == Spacing::kFloat32)) return each(4, [](char* to, Vec v, int) { write(to, v); });
      if (mode == Spacing::kBfloat16) return each(2, [](char* to, Vec v, int) { write(to, to_bfloat16(v)); });
      if (mode == Spacing::kFloat16) return each(2, [](char* to, Vec v, int) { write(to, to_float16(v)); });
    }
    each(s.klass,
         [&](char* to, Vec v, int i) { uq::store(to, s.spacing, kAlong ? live_lanes(i) : rows, v); });
  }

 private:
  // A sweep that waits for memory does no arithmetic, so each fetches for the next row while it computes.
  UQ_FN static void prefetch(const char* first, int size) {
    UQ_UNROLL
    for (int byte = 0; kAlong && byte < kClasses * size; byte += 64) __builtin_prefetch(first + byte);
  }

  // Whether every lane has memory behind it.
  UQ_FN bool is_whole() const { return kAlong ? count == kClasses : rows == kLanes; }

  UQ_FN int live_lanes(int i) const {
    const int left = count - i * kPerRegister;
    return left <= 0 ? 0 : kAlong && left < kLanes ? left : kLanes;
  }

  UQ_FN int64_t offset(const Stream& s, int i, int64_t size) const {
    return kAlong ? i * kLanes * size : (i == 0 || i < count ? i : count - 1) * s.klass;
  }
};

}  // namespace
}  // namespace uq
