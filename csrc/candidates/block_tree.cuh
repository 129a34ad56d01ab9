// block_tree on a GPU. One kernel makes every row at once, so that the search, which is serial, only looks them up.
#pragma once

#include "candidates/block.cuh"
#include "candidates/block_tree.h"
#include "common/groups.cuh"

namespace specops {

// The rows of one depth after 16 tokens. Their neighbour scores are a product of [16, R] by [R, k], in chunks of R.
struct RowTile {
  static constexpr int kRows = 16, kChunk = 128, kPerLane = kChunk / kWarp;
  static constexpr int kVectors = kRows + kMaxBlockSide, kPerWarp = kVectors / Block::kWarps;

  struct alignas(16) Four {
    float values[4];
  };

  Block::Shared block;
  Level level;
  int32_t previous[kRows];
  LogSum sums[kRows];
  float logits[kRows * kMaxBlockSide];
  Four vectors[kVectors][kChunk / 4 + 1];  // the predecessors', then the successors'; padded against bank conflicts

  __host__ __device__ static int count_in_depth(const BlockTree& args) {
    return args.rank ? int(ceil_div(args.k, kRows)) : 1;
  }

  // A lane's share of a chunk, as stored, or zeros. Converting a value at once would wait for its load.
  template <class Word>
  __device__ __forceinline__ static void load_bits(const char* vector, int start, int end, uint32_t (&bits)[kPerLane]) {
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      const int at = start + j * kWarp + threadIdx.x % kWarp;
      bits[j] = at < end ? reinterpret_cast<const Word*>(vector)[at] : 0;
    }
  }

  __device__ __forceinline__ static float value_of(uint32_t bits, Dtype type) {
    return type == Dtype::float16 ? from_float16(bits) : bit_cast<float>(type == Dtype::bfloat16 ? bits << 16 : bits);
  }

  // A warp a vector.
  template <class Word>
  __device__ __forceinline__ void load_vectors(const BlockTree& args, int start, uint32_t (&bits)[kPerWarp][kPerLane]) {
#pragma unroll
    for (int i = 0; i < kPerWarp; ++i) {
      const int vector = i * Block::kWarps + threadIdx.x / kWarp, column = vector - kRows;
      const bool is_predecessor = i * Block::kWarps < kRows;
      const int token = is_predecessor ? previous[vector] : column < args.k ? level.tokens[column] : -1;
      const FloatRows& table = is_predecessor ? args.predecessors : args.successors;
      load_bits<Word>(table(greater(token, 0)), start, token < 0 ? 0 : args.rank, bits[i]);
    }
  }

  // All of a thread's loads are in flight before the first is used.
  __device__ __forceinline__ void stage(const BlockTree& args, const char* gates, int start) {
    uint32_t bits[kPerWarp][kPerLane], gate_bits[kPerLane];
    const int gate_end = gates ? args.rank : 0;
    args.gates.type == Dtype::float32 ? load_bits<uint32_t>(gates, start, gate_end, gate_bits)
                                      : load_bits<uint16_t>(gates, start, gate_end, gate_bits);
    args.successors.type == Dtype::float32 ? load_vectors<uint32_t>(args, start, bits)
                                           : load_vectors<uint16_t>(args, start, bits);
#pragma unroll
    for (int i = 0; i < kPerWarp; ++i) {
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) {
        const int at = j * kWarp + threadIdx.x % kWarp;
        const float gate = i * Block::kWarps < kRows && gates ? value_of(gate_bits[j], args.gates.type) : 1;
        vectors[i * Block::kWarps + threadIdx.x / kWarp][at / 4].values[at % 4] =
            value_of(bits[i][j], args.successors.type) * gate;
      }
    }
  }

  // A thread has one row, and every 16th column.
  __device__ __forceinline__ void score_neighbours(const BlockTree& args, int64_t request, int depth) {
    constexpr int kAcross = Block::kThreads / kRows, kColumns = kMaxBlockSide / kAcross;
    const int row = threadIdx.x / kAcross, first = threadIdx.x % kAcross;
    const char* gates = args.gates.data ? args.gates(request, depth) : nullptr;
    float products[kColumns] = {};
    for (int start = 0; start < args.rank; start += kChunk) {
      stage(args, gates, start);
      __syncthreads();
      const int fours = int(ceil_div(lesser(kChunk, args.rank - start), 4));
#pragma unroll 4
      for (int at = 0; at < fours; ++at) {
        const Four left = vectors[row][at];
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          if (i * kAcross >= args.k) continue;
          const Four right = vectors[kRows + i * kAcross + first][at];
#pragma unroll
          for (int j = 0; j < 4; ++j) products[i] += left.values[j] * right.values[j];
        }
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if (i * kAcross + first < args.k) logits[row * args.k + i * kAcross + first] = products[i];
    }
    __syncthreads();
  }

  __device__ __forceinline__ void make_rows(const BlockTree& args, int64_t request, int depth, int first,
                                            Choice* table) {
    const int count = lesser(kRows, (depth && args.rank ? args.k : 1) - first);
    if (count <= 0) return;
    Block worker(block);
    const int row = threadIdx.x - (Block::kThreads - kRows);  // the last threads, which open_level leaves idle
    if (row >= 0) previous[row] = row < count ? previous_token(args, request, depth, first + row) : -1;
    open_level(args, worker, request, depth, level);
    score_neighbours(args, request, depth);
    sort_rows(worker, level, args.k, count, logits, sums, table + args.row_index(depth, first) * args.k);
  }
};

struct MadeRows {
  const BlockTree& args;
  const Choice* choices;

  __device__ const Choice* row(int depth, int column) const { return choices + args.row_index(depth, column) * args.k; }
};

// The worker of the search and the draws, whose steps are too short for a block's barriers.
struct Warp {
  template <class Body>
  __device__ __forceinline__ static void each(int count, Body body) {
    __syncwarp();
    for (int i = threadIdx.x % kWarp; i < count; i += kWarp) body(i);
    __syncwarp();
  }

  __device__ __forceinline__ static int best(const uint32_t* keys, int count) {
    unsigned key = 0, index = 0;
    for (int i = threadIdx.x % kWarp; i < count; i += kWarp) {
      if (keys[i] > key) key = keys[i], index = i;
    }
    const unsigned top = __reduce_max_sync(kAllLanes, key);
    return top ? int(~__reduce_max_sync(kAllLanes, key == top ? ~index : 0)) : -1;
  }
};

struct alignas(16) GrowthShared {
  Block::Shared block;
  DrawnRow drawn[Block::kWarps];
  int count;

  // One warp searches. Then the warps share out the draws, a depth at a time.
  __device__ __forceinline__ void grow(const BlockTree& args, int64_t request, const Choice* choices,
                                       uint32_t* scratch) {
    const Growth tree(scratch, args.max_nodes);
    const int own = threadIdx.x / kWarp;
    MadeRows table{args, choices};
    Warp warp;
    if (own == 0) {
      const int taken = take_best_nodes(args, warp, table, request, tree);
      if (threadIdx.x == 0) count = taken;
    }
    __syncthreads();
    for (int depth = 0, parents = args.draws_for(request); parents; ++depth) {
      parents = 0;
      for (int first = 0; first < count; first += kWarp) {
        const int node = first + threadIdx.x % kWarp;
        const bool is_due = node < count && tree.depths[node] == depth && tree.children[node];
        for_each_bit(__ballot_sync(kAllLanes, is_due), [&](int lane) {
          if (parents++ % Block::kWarps == own)
            draw_under(args, warp, table, request, tree, count, first + lane, drawn[own]);
        });
      }
      __syncthreads();
    }
    Block worker(block);
    store_grown(args, worker, request, tree, count);
  }
};

}  // namespace specops
