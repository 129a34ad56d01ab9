// Reductions over a team: one or more blocks that share a row. Everything reduced is an integer, so the result is the
// same however the row was shared out.
#pragma once

#include "common/cuda.cuh"

namespace specops {

constexpr int kTeamThreads = 256;
constexpr int kTeamWarps = kTeamThreads / kWarp;
constexpr int kMaxColumns = 16;
constexpr unsigned kAllLanes = 0xffffffffu;

struct Sum {
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return a + b; }
};

struct Max {
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return greater(a, b); }
};

// Global memory through which the blocks of each team meet. A team of one needs none.
struct TeamMemory {
  static constexpr int kCounterWords = 32;  // a cache line each

  unsigned* counters;  // zero at launch
  uint64_t* slots;     // [team, 2, block, column]
  int size;            // blocks in a team
};

// Both here and in global memory, two buffers used in turn let one barrier serve a reduction.
struct TeamShared {
  uint64_t partials[2][kTeamWarps][kMaxColumns];
};

class Team {
 public:
  __device__ Team(const TeamMemory& memory, TeamShared& shared) : memory_(memory), shared_(shared) {}

  __device__ int size() const { return memory_.size; }
  __device__ unsigned index() const { return blockIdx.x / size(); }
  __device__ int rank() const { return blockIdx.x % size(); }

  // Thread t gives a value for column t % kColumns, and gets that column's result. 0 must be the identity.
  template <int kColumns, class Join>
  __device__ __forceinline__ uint64_t reduce(uint64_t value, Join join) {
    value = reduce_block<kColumns>(value, join);
    if (size() == 1) return value;
    volatile uint64_t* slots = memory_.slots + (int64_t(index()) * 2 + meetings_ % 2) * size() * kMaxColumns;
    if (threadIdx.x < kColumns) slots[rank() * kColumns + threadIdx.x] = value;
    meet();
    value = 0;
    for (int i = threadIdx.x; i < size() * kColumns; i += kTeamThreads) value = join(value, slots[i]);
    return reduce_block<kColumns>(value, join);
  }

 private:
  template <int kColumns, class Join>
  __device__ __forceinline__ uint64_t reduce_block(uint64_t value, Join join) {
#pragma unroll
    for (int distance = kWarp / 2; distance >= kColumns; distance /= 2) {
      value = join(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    auto& partials = shared_.partials[turn_ ^= 1];
    if (threadIdx.x % kWarp < kColumns) partials[threadIdx.x / kWarp][threadIdx.x % kWarp] = value;
    __syncthreads();
    value = 0;
#pragma unroll
    for (int warp = 0; warp < kTeamWarps; ++warp) value = join(value, partials[warp][threadIdx.x % kColumns]);
    return value;
  }

  // A barrier across the team's blocks, safe because a cooperative launch keeps them all resident.
  __device__ __forceinline__ void meet() {
    ++meetings_;
    __syncthreads();
    if (threadIdx.x == 0) {
      unsigned* counter = memory_.counters + index() * TeamMemory::kCounterWords;
      __threadfence();
      atomicAdd(counter, 1u);
      while (int(*static_cast<volatile unsigned*>(counter) - meetings_ * size()) < 0) __nanosleep(20);
      __threadfence();
    }
    __syncthreads();
  }

  const TeamMemory& memory_;
  TeamShared& shared_;
  unsigned meetings_ = 0;
  int turn_ = 0;
};

}  // namespace specops
