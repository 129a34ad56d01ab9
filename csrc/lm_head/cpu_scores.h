// The products of a few queries with a block of a head's rows, wherever those lie.
#pragma once

#include "common/threads.h"
#include "common/tiles.h"

namespace specops::SPECOPS_ISA {

constexpr int kBlock = 32;        // rows
constexpr int kMostQueries = 96;  // at a time, which bounds the workspace
// Against two rows, each widened weight serves this many queries from the registers.
constexpr int kPassQueries = kRegisters == 32 ? 12 : 6;
constexpr int kPanelBytes = 24 << 10;  // of queries, which stay in the first-level cache while a block goes by

// Queries as float32 or as pairs of bfloat16, laid out for dot_step in passes of equal size.
class PackedQueries {
 public:
  PackedQueries(FloatRows hidden, int64_t first, int count, int64_t depth, Dtype stored, int most_a_pass)
      : count(count),
        a_pass(int(ceil_div(count, ceil_div(count, most_a_pass)))),
        depth(depth),
        in_pairs(meet_in_pairs(hidden.type, stored)),
        padded_(round_up(depth, kDotStep)),
        values_((count + 1) * padded_) {
    float* widened = values_ + count * padded_;
    for (int query = 0; query < count; ++query) {
      const int start = query - query % a_pass;
      if (in_pairs) {
        pack_pairs(hidden(first + query), depth, query - start, in_pass(start), values_ + start * padded_);
        continue;
      }
      read_row(hidden(first + query), hidden.type, depth, widened);
      pack_dot_row(widened, depth, stored, query - start, in_pass(start), values_ + start * padded_);
    }
  }

  int in_pass(int start) const { return lesser(a_pass, count - start); }
  const float* pass(int start) const { return values_ + start * padded_; }

  const int count, a_pass;
  const int64_t depth;
  const bool in_pairs;

 private:
  const int64_t padded_;
  const Scratch values_;
};

// The rows of a block, and those that will follow them. Both lists are filled up with valid rows.
struct BlockRows {
  const char* const* now;
  const char* const* next;
  int count;
};

// Adds inputs `begin` to `end` of kColumns rows, `gap` apart, to their vectors of sums, and prefetches that part of
// `next`, if any.
template <Dtype kType, bool kPairs, int kQueries, int kColumns>
__attribute__((noinline)) void add_products(const float* x, const char* const* rows, const char* const* next, int gap,
                                            int64_t begin, int64_t end, Floats* kept) {
  constexpr int kBytes = float_bytes(kType), kPacked = kQueries * packed_step(kPairs);
  Floats sums[kQueries][kColumns];
  const char *stored[kColumns], *ahead[kColumns];
  SPECOPS_UNROLL for (int j = 0; j < kColumns; ++j) {
    stored[j] = rows[j * gap], ahead[j] = next ? next[j * gap] : nullptr;
    SPECOPS_UNROLL for (int i = 0; i < kQueries; ++i) sums[i][j] = begin ? kept[j * gap * kQueries + i] : Floats{};
  }
  int64_t k = begin;
  for (x += k / kDotStep * kPacked; k + kDotStep <= end; k += kDotStep, x += kPacked) {
    if (next) {
      SPECOPS_UNROLL for (int j = 0; j < kColumns; ++j) prefetch(ahead[j], k * kBytes, kDotStep * kBytes);
    }
    dot_step<kType, kPairs>(x, stored, k, sums);
  }
  if (k < end) dot_tail<kType, kPairs>(x, stored, k, end, sums);
  SPECOPS_UNROLL for (int i = 0; i < kQueries; ++i) {
    SPECOPS_UNROLL for (int j = 0; j < kColumns; ++j) kept[j * gap * kQueries + i] = sums[i][j];
  }
}

// scores[i * kBlock + j] = query `start + i` . row j, for one pass. A score's bits depend on those two alone.
template <Dtype kType, bool kPairs, int kQueries>
void score_pass(const PackedQueries& queries, int start, const BlockRows& rows, int turn, int turns, float* scores) {
  constexpr int kColumns = dot_columns(kQueries) == 4 ? 4 : 2;
  const int64_t depth = queries.depth, chunk = dot_piece_length(depth, kQueries * (kPairs ? 2 : 4), kPanelBytes);
  // A tile's rows are far apart in the block: where rows follow each other in memory, that makes a few long streams.
  const int count = int(round_up(rows.count, 4)), gap = count / kColumns;
  Floats sums[kBlock * kQueries];
  for (int64_t k = 0; k < depth; k += chunk) {
    for (int j = 0; j < gap; ++j) {
      // The passes take turns to prefetch, which keeps the memory busy throughout.
      const char* const* next = j * kColumns / 4 % turns == turn ? rows.next + j : nullptr;
      add_products<kType, kPairs, kQueries, kColumns>(queries.pass(start), rows.now + j, next, gap, k,
                                                      lesser(k + chunk, depth), sums + j * kQueries);
    }
  }
  for (int i = 0; i < kQueries; ++i) {
    for (int j = 0; j < count; j += 4) {
      const Floats* four = sums + j * kQueries + i;
      store(scores + i * kBlock + j, lane_sums({four[0], four[kQueries], four[2 * kQueries], four[3 * kQueries]}));
    }
  }
}

inline void score_pass(Dtype type, const PackedQueries& queries, int start, const BlockRows& rows, int turn, int turns,
                       float* scores) {
  const auto run = [&](auto tag) {
    with_count<kPassQueries>(queries.in_pass(start), [&](auto count) {
      constexpr Dtype kType = decltype(tag)::value;
      constexpr bool kMayPair = kIsa == Isa::avx512 && kType == Dtype::bfloat16;
      const auto pass = queries.in_pairs ? score_pass<kType, kMayPair, count()> : score_pass<kType, false, count()>;
      pass(queries, start, rows, turn, turns, scores);
    });
  };
  type == Dtype::int8 ? run(DtypeTag<Dtype::int8>()) : with_dtype(type, run);
}

}  // namespace specops::SPECOPS_ISA
