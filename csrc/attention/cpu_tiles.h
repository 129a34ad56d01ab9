// Products with a tile of keys or values, read through a list of their rows. Paged rows defeat the hardware's
// prefetcher, so each product fetches the rows of the next one as it goes.
#pragma once

#include "common/tiles.h"

namespace specops::SPECOPS_ISA {

constexpr int kTileKeys = 48;

using RowList = const char* [kTileKeys];  // filled up with valid rows

// Rows to prefetch, whole and in order, spread evenly over a product's `steps` steps.
struct Ahead {
  const char* const* rows;
  int count, bytes;
  bool to_first_level;
  int credit = 0;

  SPECOPS_FORCE_INLINE void step(int steps = kTileKeys) {
    if ((credit -= count) >= 0) return;
    credit += steps;
    to_first_level ? prefetch<kFirstLevel>(*rows++, 0, bytes) : prefetch(*rows++, 0, bytes);
  }

  Ahead share(int part, int parts) const {
    const int first = count * part / parts;
    return {rows + first, count * (part + 1) / parts - first, bytes, to_first_level};
  }
};

// scores[row * kTileKeys + key], for queries that are laid out for dot_step.
template <Dtype kType, bool kPairs, int kRows>
__attribute__((noinline)) void score_narrow(const float* queries, const RowList& keys, int count, int dim, Ahead ahead,
                                            float* scores) {
  constexpr int kColumns = dot_columns(kRows);
  for (int key = 0; key < count; key += kColumns) {
    Floats sums[kRows][kColumns];
    const char* stored[kColumns];
    SPECOPS_UNROLL for (int j = 0; j < kColumns; ++j) {
      stored[j] = keys[key + j];
      if (key + kColumns < count) prefetch<kFirstLevel>(keys[key + kColumns + j], 0, dim * float_bytes(kType));
      ahead.step();
      SPECOPS_UNROLL for (int i = 0; i < kRows; ++i) sums[i][j] = Floats{};
    }
    const float* x = queries;
    int64_t k = 0;
    for (; k + kDotStep <= dim; k += kDotStep, x += kRows * packed_step(kPairs)) {
      dot_step<kType, kPairs>(x, stored, k, sums);
    }
    if (k < dim) dot_tail<kType, kPairs>(x, stored, k, dim, sums);
    store_sums(sums, scores + key, kTileKeys, 1);
  }
}

// score_narrow with the bits of score_wide, for queries[d * kOuterWidth + row] and keys of float32 or bfloat16. The
// keys are turned to lie along the lanes, so that each sum goes value by value.
template <Dtype kType, int kRows>
__attribute__((noinline)) void score_in_order(const float* queries, const RowList& keys, int count, int dim,
                                              Ahead ahead, float* scores) {
  constexpr int kVectors = lesser(3, (kRegisters - 7) / kRows), kKeys = kVectors * kLanes;
  constexpr int kBytes = float_bytes(kType), kPerWord = 4 / kBytes, kStep = 4 * kPerWord;
  for (int key = 0; key < count; key += kKeys) {
    Floats sums[kRows][kVectors] = {};
    for (int d = 0, steps = 0; d < dim; d += kStep) {
      for (; steps * dim < kKeys * (d + kStep); ++steps) ahead.step();
      SPECOPS_UNROLL for (int j = 0; j < kVectors; ++j) {
        const char* const* stored = keys + key + j * kLanes;
        Floats turned[4];
        SPECOPS_UNROLL for (int at = 0; at < 4; ++at) {
          turned[at] = gather_quads([&](int quad) SPECOPS_INLINE_LAMBDA { return stored[4 * quad + at] + kBytes * d; });
        }
        transpose_quads(turned);
        SPECOPS_UNROLL for (int at = 0; at < kStep; ++at) {
          const Floats values = kPerWord == 1 ? turned[at % 4] : half_of_pairs(Words(turned[at / 2]), at % 2);
          SPECOPS_UNROLL for (int i = 0; i < kRows; ++i) {
            multiply_add(sums[i][j], values, splat(queries[(d + at) * kOuterWidth + i]));
          }
        }
        asm volatile("" ::: "memory");  // reload the queries: keeping them would spill the sums
      }
    }
    SPECOPS_UNROLL for (int i = 0; i < kRows; ++i) {
      SPECOPS_UNROLL for (int j = 0; j < kVectors; ++j) store(scores + i * kTileKeys + key + j * kLanes, sums[i][j]);
    }
  }
}

// scores[key * kOuterWidth + row], for queries[word * kOuterWidth + row]. A word is a float32, or a pair of bfloat16.
template <bool kPairs, int kVectors>
__attribute__((noinline)) void score_wide(const float* queries, const RowList& keys, int count, int words,
                                          bool in_place, Ahead ahead, float* scores) {
  constexpr int kKeys = kVectors == kOuterVectors ? kOuterRows : 8;  // fewer than 8 sums would wait for each other
  for (int key = 0; key < count; key += kKeys) {
    Floats sums[kKeys][kVectors];
    const char* stored[kKeys];
    SPECOPS_UNROLL for (int i = 0; i < kKeys; ++i) {
      stored[i] = keys[key + i];
      ahead.step();
      if (in_place && key + kKeys < count) prefetch<kFirstLevel>(keys[key + kKeys + i], 0, 4 * words);
      SPECOPS_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = Floats{};
    }
    const float* x = queries;
    for (int64_t at = 0; at < 4 * words; at += 4, x += kOuterWidth) {
      Floats rows[kVectors];
      SPECOPS_UNROLL for (int j = 0; j < kVectors; ++j) rows[j] = load(x + j * kLanes);
      SPECOPS_UNROLL for (int i = 0; i < kKeys; ++i) {
        const Words word = Words{} + load<uint32_t>(stored[i] + at);
        SPECOPS_UNROLL for (int j = 0; j < kVectors; ++j) {
          kPairs ? multiply_add_pairs(sums[i][j], word, Words(rows[j]))
                 : multiply_add(sums[i][j], Floats(word), rows[j]);
        }
      }
    }
    SPECOPS_UNROLL for (int i = 0; i < kKeys; ++i) {
      SPECOPS_UNROLL for (int j = 0; j < kVectors; ++j)
          store(scores + (key + i) * kOuterWidth + j * kLanes, sums[i][j]);
    }
  }
}

// out[row * pitch + column] += weights[row, key] * values[key][column]. `dim` is a multiple of kOuterWidth.
template <Dtype kType, bool kWide, int kRows>
__attribute__((noinline)) void add_values(const float* weights, const RowList& values, int count, int dim, Ahead ahead,
                                          float* out, int64_t pitch) {
  // With 16 registers, a tile has few sums and covers little of a row. In short runs of keys, the next columns' sums
  // need not wait for these, and their lines are still in the first-level cache.
  constexpr int kRun = kRegisters == 16 && !kWide ? 8 : kTileKeys;
  const int steps = dim / kOuterWidth * kTileKeys;
  for (int begin = 0; begin < count; begin += kRun) {
    for (int first = 0; first < dim; first += kOuterWidth) {
      Floats sums[kRows][kOuterVectors];
      SPECOPS_UNROLL for (int i = 0; i < kRows; ++i) {
        SPECOPS_UNROLL for (int j = 0; j < kOuterVectors; ++j) sums[i][j] = load(out + i * pitch + first + j * kLanes);
      }
      for (int64_t key = begin, end = lesser(count, begin + kRun); key < end; ++key) {
        ahead.step(steps);
        Floats row[kOuterVectors];
        SPECOPS_UNROLL for (int j = 0; j < kOuterVectors; ++j) {
          row[j] = load_floats<kType>(values[key], first + j * kLanes);
        }
        SPECOPS_UNROLL for (int i = 0; i < kRows; ++i) {
          const Floats weight = splat(weights[kWide ? key * kOuterWidth + i : i * kTileKeys + key]);
          SPECOPS_UNROLL for (int j = 0; j < kOuterVectors; ++j) multiply_add(sums[i][j], weight, row[j]);
        }
      }
      SPECOPS_UNROLL for (int i = 0; i < kRows; ++i) {
        SPECOPS_UNROLL for (int j = 0; j < kOuterVectors; ++j) store(out + i * pitch + first + j * kLanes, sums[i][j]);
      }
    }
  }
}

}  // namespace specops::SPECOPS_ISA
