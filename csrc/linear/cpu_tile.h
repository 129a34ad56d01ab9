// The dot products of a few rows with a few rows of weights, as those stream from memory.
#pragma once

#include "common/tiles.h"

namespace specops::SPECOPS_ISA {

// Each stored row is prefetched from `bytes` past the start of the piece on, `pace` bytes further at each step.
struct Lookahead {
  int64_t bytes, pace;
  bool to_first_level;
};

// Inputs `begin` to `end` of a tile's dot products. Between pieces, the vectors of sums wait in `kept`.
struct DotPiece {
  int64_t begin, end;
  bool is_last;
  Floats* kept;
};

// out[i * out_row + j * out_column] = packed row i . stored[j]. The sum's order depends on neither the tile's shape nor
// the pieces.
template <Dtype kType, int kRows, int kColumns>
__attribute__((noinline)) void dot_tile(const float* packed, const char* const* rows, const DotPiece& piece,
                                        Lookahead ahead, float* out, int64_t out_row, int64_t out_column) {
  constexpr int kStepBytes = kDotStep * float_bytes(kType);
  Floats sums[kRows][kColumns];
  const char* stored[kColumns];
  int64_t k = piece.begin;
  const int64_t end = piece.end;
  SPECOPS_UNROLL for (int j = 0; j < kColumns; ++j) {
    stored[j] = rows[j];
    SPECOPS_UNROLL for (int i = 0; i < kRows; ++i) sums[i][j] = k ? piece.kept[i * kColumns + j] : Floats{};
  }
  int64_t offset = k * float_bytes(kType) + ahead.bytes;
  for (packed += k * kRows; k + kDotStep <= end; k += kDotStep, packed += kRows * kDotStep) {
    if (ahead.to_first_level) {
      SPECOPS_UNROLL for (int j = 0; j < kColumns; ++j) prefetch<kFirstLevel>(stored[j], offset, kStepBytes);
    } else {
      SPECOPS_UNROLL for (int j = 0; j < kColumns; ++j) prefetch(stored[j], offset, kStepBytes);
    }
    offset += ahead.pace;
    dot_step<kType>(packed, stored, k, sums);
  }
  if (!piece.is_last) {
    SPECOPS_UNROLL for (int at = 0; at < kRows * kColumns; ++at) piece.kept[at] = sums[at / kColumns][at % kColumns];
    return;
  }
  if (k < end) dot_tail<kType>(packed, stored, k, end, sums);
  store_sums(sums, out, out_row, out_column);
}

}  // namespace specops::SPECOPS_ISA
