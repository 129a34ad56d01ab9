// The two register tiles that every matrix product on the CPU is made of.
#pragma once

#include "common/convert.h"

namespace specops::SPECOPS_ISA {

// Calls `body` with `count`, from 1 to kMost, as a compile-time constant.
template <int kMost, class Body>
SPECOPS_FORCE_INLINE void with_count(int count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>());
}

// Outer products: c[i, :] += a[i, k] * b[k, :] over k, broadcasting `a`. No lane is summed, so it reaches the peak
// rate, but the rows of `b` and `c` must fill whole vectors.
constexpr int kOuterRows = 6;
constexpr int kOuterVectors = kRegisters == 32 ? 4 : 2;
constexpr int kOuterWidth = kOuterVectors * kLanes;

// Two tiles of 4 hide the multipliers' latency; one of 6 and one of 2 do not.
constexpr int next_tile_rows(int left) {
  return left <= kOuterRows ? left : left < 2 * kOuterRows ? (left + 1) / 2 : kOuterRows;
}

struct OuterProduct {
  const float* a;
  int64_t a_row, a_step;  // strides along i and k
  const float* b;
  int64_t b_step;
  float* c;
  int64_t c_row;
  int64_t depth;
  bool accumulate;
};

template <int kRows, int kVectors, bool kStreamed>
__attribute__((noinline)) void outer_tile(const OuterProduct& p, const float* a, const float* b, float* c) {
  Floats sums[kRows][kVectors];
  const int64_t a_row = p.a_row, a_step = p.a_step, b_step = p.b_step, c_row = p.c_row;
  SPECOPS_UNROLL for (int i = 0; i < kRows; ++i) {
    SPECOPS_UNROLL for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = p.accumulate ? load(c + i * c_row + j * kLanes) : Floats{};
    }
  }
  for (int64_t k = p.depth; k > 0; --k, a += a_step, b += b_step) {
    Floats row[kVectors];
    SPECOPS_UNROLL for (int j = 0; j < kVectors; ++j) {
      row[j] = load(b + j * kLanes);
      if (kStreamed && j * kLanes % 16 == 0) prefetch<kFirstLevel>(b, 4 * (4 * kOuterWidth + j * kLanes), 64);
    }
    SPECOPS_UNROLL for (int i = 0; i < kRows; ++i) {
      const Floats factor = splat(a[i * a_row]);
      SPECOPS_UNROLL for (int j = 0; j < kVectors; ++j) multiply_add(sums[i][j], factor, row[j]);
    }
  }
  SPECOPS_UNROLL for (int i = 0; i < kRows; ++i) {
    SPECOPS_UNROLL for (int j = 0; j < kVectors; ++j) store(c + i * c_row + j * kLanes, sums[i][j]);
  }
}

// The product over `rows` rows and `width` columns, a multiple of kLanes. `between` runs before each tile: the place
// to prefetch a little at a time. kStreamed says that `b` is one packed panel, too large for the first-level cache.
template <bool kStreamed = false, class Between>
void outer_product(const OuterProduct& p, int rows, int width, Between between) {
  for (int column = 0; column < width; column += kOuterWidth) {
    for (int row = 0, count; row < rows; row += count) {
      count = next_tile_rows(rows - row);
      between();
      with_count<kOuterRows>(count, [&](auto tile_rows) {
        with_count<kOuterVectors>((width - column) / kLanes, [&](auto vectors) {
          outer_tile<decltype(tile_rows)::value, decltype(vectors)::value, kStreamed>(
              p, p.a + row * p.a_row, p.b + column, p.c + row * p.c_row + column);
        });
      });
    }
  }
}

// Dot products of a few float32 rows with a few stored rows, read in place. Lanes run along the depth, so one row is
// as efficient as many.
constexpr int kDotRows = kRegisters == 32 ? 8 : 6;
constexpr int kDotStep = 2 * kLanes;  // values of a stored row that one turn of the loop reads

// The stored rows that fit in the registers beside `rows` float32 rows.
constexpr int dot_columns(int rows) { return lesser(4, (kRegisters - 1) / (rows + 1)); }

// Lays out row `row` of `rows` for dot_step: step by step, each step holding every row's two vectors. Against bfloat16
// the even values come first, since a shift and a mask split a vector of pairs more cheaply than two widenings.
inline void pack_dot_row(const float* x, int64_t depth, Dtype stored, int row, int rows, float* packed) {
  for (int64_t k = 0; k < depth; k += kDotStep) {
    float step[kDotStep] = {};
    if (k + kDotStep <= depth) {
      memcpy(step, x + k, sizeof step);
    } else {
      memcpy(step, x + k, (depth - k) * sizeof(float));
    }
    float* to = packed + k * rows + row * kDotStep;
    if (stored == Dtype::bfloat16) {
      for (int i = 0; i < kLanes; ++i) to[i] = step[2 * i], to[kLanes + i] = step[2 * i + 1];
    } else {
      memcpy(to, step, sizeof step);
    }
  }
}

// Whether rows of these types meet as pairs of bfloat16, which is as exact and twice as fast.
inline bool meet_in_pairs(Dtype a, Dtype b) {
  return kIsa == Isa::avx512 && a == Dtype::bfloat16 && b == Dtype::bfloat16 && has_fast_pairs();
}

constexpr int packed_step(bool pairs) { return pairs ? kLanes : kDotStep; }  // floats of a packed row in one step

inline void pack_pairs(const char* x, int64_t depth, int row, int rows, float* packed) {
  packed += row * kLanes;
  for (int64_t k = 0; k < depth; k += kDotStep, packed += rows * kLanes) {
    store(packed, Words{});
    memcpy(packed, x + 2 * k, 2 * lesser<int64_t>(kDotStep, depth - k));
  }
}

template <Dtype kType, bool kPairs = false, int kRows, int kColumns>
SPECOPS_FORCE_INLINE void dot_step(const float* x, const char* const (&stored)[kColumns], int64_t k,
                                   Floats (&sums)[kRows][kColumns]) {
  if constexpr (kPairs) {
    Words values[kColumns];
    SPECOPS_UNROLL for (int j = 0; j < kColumns; ++j) values[j] = load<Words>(stored[j] + 2 * k);
    SPECOPS_UNROLL for (int i = 0; i < kRows; ++i) {
      const Words row = load<Words>(x + i * kLanes);
      SPECOPS_UNROLL for (int j = 0; j < kColumns; ++j) multiply_add_pairs(sums[i][j], row, values[j]);
    }
    return;
  }
  constexpr bool kThroughFloat16 = kType == Dtype::float8 && kIsa != Isa::sse2;
  [[maybe_unused]] TwoHalves small[kColumns];
  if constexpr (kThroughFloat16) {
    SPECOPS_UNROLL for (int j = 0; j < kColumns; ++j) small[j] = float8_as_float16(stored[j] + k);
  }
  SPECOPS_UNROLL for (int half = 0; half < 2; ++half) {
    Floats values[kColumns];
    SPECOPS_UNROLL for (int j = 0; j < kColumns; ++j) {
      if constexpr (kType == Dtype::bfloat16) {
        values[j] = half_of_pairs(load<Words>(stored[j] + 2 * k), half);
      } else if constexpr (kThroughFloat16) {
        values[j] = decode_float16(half_of(small[j], half)) * 256.0f;
      } else {
        values[j] = load_floats<kType>(stored[j], k + half * kLanes);
      }
    }
    SPECOPS_UNROLL for (int i = 0; i < kRows; ++i) {
      const Floats row = load(x + i * kDotStep + half * kLanes);
      SPECOPS_UNROLL for (int j = 0; j < kColumns; ++j) multiply_add(sums[i][j], row, values[j]);
    }
    asm volatile("" ::: "memory");  // reload the pairs: keeping them would spill the sums
  }
}

// The last step, from `k` to `depth`, which must not read past the stored rows.
template <Dtype kType, bool kPairs = false, int kRows, int kColumns>
SPECOPS_FORCE_INLINE void dot_tail(const float* x, const char* (&stored)[kColumns], int64_t k, int64_t depth,
                                   Floats (&sums)[kRows][kColumns]) {
  constexpr int kBytes = float_bytes(kType);
  char tails[kColumns][kDotStep * kBytes] = {};
  const char* padded[kColumns];
  const int64_t bytes = lesser<int64_t>(depth - k, kDotStep) * kBytes;  // a bound that the compiler can see
  SPECOPS_UNROLL for (int j = 0; j < kColumns; ++j) {
    for (int64_t at = 0; at < bytes; ++at) tails[j][at] = stored[j][k * kBytes + at];
    padded[j] = tails[j];
  }
  dot_step<kType, kPairs>(x, padded, 0, sums);
}

// out[i * out_row + j * out_column] = the sum of the lanes of sums[i][j].
template <int kRows, int kColumns>
SPECOPS_FORCE_INLINE void store_sums(const Floats (&sums)[kRows][kColumns], float* out, int64_t out_row,
                                     int64_t out_column) {
  constexpr int kSums = kRows * kColumns;
  SPECOPS_UNROLL for (int first = 0; first < kSums; first += 4) {
    Floats four[4];
    SPECOPS_UNROLL for (int at = first; at < first + 4; ++at) {
      four[at - first] = sums[lesser(at, kSums - 1) / kColumns][lesser(at, kSums - 1) % kColumns];
    }
    const Quad total = lane_sums(four);
    SPECOPS_UNROLL for (int at = first; at < first + 4; ++at) {
      if (at < kSums) out[at / kColumns * out_row + at % kColumns * out_column] = total[at - first];
    }
  }
}

// The length of equal pieces of the depth, such that a piece of the packed rows takes at most `panel_bytes`.
constexpr int64_t dot_piece_length(int64_t depth, int input_bytes, int panel_bytes) {
  return round_up(ceil_div(depth, ceil_div(depth, panel_bytes / input_bytes / kDotStep * kDotStep)), kDotStep);
}

}  // namespace specops::SPECOPS_ISA
