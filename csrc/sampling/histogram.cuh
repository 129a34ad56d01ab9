// One round of a radix selection: a block's sums in 256 bins, and the bin at which a running sum reaches a target.
// It lives in shared memory.
#pragma once

#include "common/groups.cuh"
#include "common/team.cuh"

namespace specops {

class Histogram {
 public:
  static constexpr unsigned kLastBin = kTeamThreads - 1;

  struct Crossing {
    uint64_t before, through;  // the running sum, without the bin and with it
    unsigned bin;
  };

  // By the whole block, once, and a barrier before the first addition.
  __device__ __forceinline__ void clear() { low_[threadIdx.x] = high_[threadIdx.x] = 0; }

  __device__ __forceinline__ void count(unsigned bin) { atomicAdd(&low_[bin], 1u); }

  // Shared memory adds only 32 bits at a time. All the low words go first, so that none waits for another's carry.
  template <int kCount>
  __device__ __forceinline__ void add(const unsigned (&bins)[kCount], const uint64_t (&amounts)[kCount]) {
    unsigned earlier[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) earlier[i] = amounts[i] ? atomicAdd(&low_[bins[i]], unsigned(amounts[i])) : 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (const unsigned high = unsigned((amounts[i] + earlier[i]) >> 32)) atomicAdd(&high_[bins[i]], high);
    }
  }

  // By the whole block. Thread t gets bin t, and leaves it empty.
  __device__ __forceinline__ uint64_t take() {
    __syncthreads();
    const uint64_t sum = uint64_t(high_[threadIdx.x]) << 32 | low_[threadIdx.x];
    clear();
    return sum;
  }

  // By the whole block, after `take`; thread t gives bin t. `wanted(total)` is at least 1. If the bins fall short of
  // it, `through` is their total.
  template <class Wanted>
  __device__ __forceinline__ Crossing find(uint64_t in_bin, Wanted wanted) {
    const unsigned lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    uint64_t through = in_bin, total = 0;
#pragma unroll
    for (unsigned distance = 1; distance < kWarp; distance *= 2) {
      const uint64_t earlier = __shfl_up_sync(kAllLanes, through, distance);
      through += lane >= distance ? earlier : 0;
    }
    if (lane == kWarp - 1) warp_sums_[warp] = through;
    __syncthreads();
#pragma unroll
    for (unsigned i = 0; i < kTeamWarps; ++i) total += warp_sums_[i], through += i < warp ? warp_sums_[i] : 0;
    const uint64_t target = wanted(total), before = through - in_bin;
    if (before < target && (through >= target || threadIdx.x == kLastBin)) crossing_ = {before, through, threadIdx.x};
    __syncthreads();
    return crossing_;
  }

 private:
  unsigned low_[kTeamThreads], high_[kTeamThreads];
  alignas(16) uint64_t warp_sums_[kTeamWarps];
  Crossing crossing_;
};

}  // namespace specops
