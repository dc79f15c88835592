// Turning a tile of narrow rows into one pack for each column, and back.
//
// The loads and stores place 16-byte pieces, so that only 4 × 4 blocks are left to the shuffle unit.
#pragma once

#include "cpu/step.h"

namespace uq {
namespace {

using Quad = float __attribute__((vector_size(16)));

UQ_FN Vec load_quads(const char* first, [[maybe_unused]] int64_t step) {
  const auto quad = [&](int i) { return read_unaligned<Quad>(first + i * step); };
#if defined(__AVX512F__)
  const __m512 two = _mm512_insertf32x4(_mm512_castps128_ps512(quad(0)), quad(1), 1);
  return _mm512_insertf32x4(_mm512_insertf32x4(two, quad(2), 2), quad(3), 3);
#elif defined(__AVX2__)
  return _mm256_set_m128(quad(1), quad(0));
#else
  return quad(0);
#endif
}

UQ_FN void store_quads(char* first, [[maybe_unused]] int64_t step, Vec x) {
#if defined(__AVX512F__)
  write(first, _mm512_castps512_ps128(x.v));
  write(first + step, _mm512_extractf32x4_ps(x.v, 1));
  write(first + 2 * step, _mm512_extractf32x4_ps(x.v, 2));
  write(first + 3 * step, _mm512_extractf32x4_ps(x.v, 3));
#elif defined(__AVX2__)
  write(first, _mm256_castps256_ps128(x.v));
  write(first + step, _mm256_extractf128_ps(x.v, 1));
#else
  write(first, x.v);
#endif
}

using Block = Pack<Vec, 4>;

// Within each quad.
UQ_FN Block transposed(Block x) {
  const auto zip = [](Vec a, Vec b, int half) {
    return shuffle(a, b, [=](int i) { return (i & ~3) + 2 * half + (i >> 1 & 1) + (i & 1) * kLanes; });
  };
  const auto join = [](Vec a, Vec b, int half) {
    return shuffle(a, b, [=](int i) { return (i & ~3) + 2 * half + (i & 1) + (i >> 1 & 1) * kLanes; });
  };
  const Block z = Block::generate([&](int i) { return zip(x.v[i & 2], x.v[(i & 2) + 1], i & 1); });
  return Block::generate([&](int i) { return join(z.v[i >> 1], z.v[(i >> 1) + 2], i & 1); });
}

// A transposed lane is 32 bits: one float32 column, or two neighbouring columns of a half type.
template <Dtype kDtype>
UQ_FN void unpack_columns(Vec word, Vecs* columns, int part) {
  const Bits bits = Bits(word.v);
  if constexpr (kDtype == Dtype::kFloat32) {
    columns[0].v[part] = word;
  } else if constexpr (kDtype == Dtype::kBfloat16) {
    columns[0].v[part] = Floats(bits << 16), columns[1].v[part] = Floats(bits & 0xffff0000);
  } else {
    for (int i = 0; i < 2; ++i)
      columns[i].v[part] = from_float16(__builtin_convertvector(bits >> 16 * i, Halves));
  }
}

template <Dtype kDtype>
UQ_FN Vec pack_columns(const Vecs* columns, int part) {
  if constexpr (kDtype == Dtype::kFloat32) {
    return columns[0].v[part];
  } else if constexpr (kDtype == Dtype::kBfloat16) {
    return Floats(round_to_bfloat16(columns[0].v[part]) >> 16 |
                  (round_to_bfloat16(columns[1].v[part]) & 0xffff0000));
  } else {
    const auto bits = [&](int i) { return __builtin_convertvector(to_float16(columns[i].v[part]), Bits); };
    return Floats(bits(0) | bits(1) << 16);
  }
}

// `length` contiguous elements of each of a tile's rows.
struct Run {
  char* first;
  int64_t row_step, length;
  Dtype dtype;
  int rows;
};

// One register's rows. The last block of columns overlaps the one before, so nothing past a row is touched.
template <bool kOutward, Dtype kDtype>
UQ_FN void transpose_blocks(char* first, int64_t row_step, int64_t length, Vecs* columns, int part) {
  constexpr int kPerWord = 4 / size_of(kDtype), kPerBlock = 4 * kPerWord;
  for (int64_t next = 0; next < length; next += kPerBlock) {
    const int64_t column = next + kPerBlock < length ? next : length - kPerBlock;
    char* const corner = first + column * size_of(kDtype);
    if constexpr (kOutward) {
      transposed(Block::generate([&](int i) {
        return pack_columns<kDtype>(columns + column + i * kPerWord, part);
      })).each([&](int i, Vec x) { store_quads(corner + i * row_step, 4 * row_step, x); });
    } else {
      transposed(Block::generate([&](int i) {
        return load_quads(corner + i * row_step, 4 * row_step);
      })).each([&](int i, Vec x) { unpack_columns<kDtype>(x, columns + column + i * kPerWord, part); });
    }
  }
}

template <bool kOutward>
__attribute__((flatten, noinline)) void transpose(const Run run, Vecs* columns) {
  const int size = size_of(run.dtype);
  for (int part = 0; part < kRegisters; ++part) {
    char* const first = run.first + part * kLanes * run.row_step;
    const int rows = run.rows - part * kLanes;
    if (rows < kLanes || size == 1 || run.length * size < int(sizeof(Quad))) {
      const int count = rows < 0 ? 0 : rows < kLanes ? rows : kLanes;
      for (int64_t c = 0; c < run.length; ++c) {
        Vec& lanes = columns[c].v[part];
        if (kOutward) scatter(first + c * size, run.row_step, run.dtype, count, lanes);
        if (!kOutward) lanes = gather(first + c * size, run.row_step, run.dtype, count);
      }
    } else if (run.dtype == Dtype::kFloat32) {
      transpose_blocks<kOutward, Dtype::kFloat32>(first, run.row_step, run.length, columns, part);
    } else if (run.dtype == Dtype::kBfloat16) {
      transpose_blocks<kOutward, Dtype::kBfloat16>(first, run.row_step, run.length, columns, part);
    } else {
      transpose_blocks<kOutward, Dtype::kFloat16>(first, run.row_step, run.length, columns, part);
    }
  }
}

}  // namespace
}  // namespace uq
