// A block as the worker that rules.h asks for.
#pragma once

#include "common/cuda.cuh"

namespace specops {

class Block {
 public:
  static constexpr int kThreads = 256, kWarps = kThreads / kWarp;

  struct alignas(16) Shared {
    unsigned bins[kThreads];  // a digit's histogram, or which threads of top_down are done
    unsigned sums[2][kWarps];
    unsigned digit, left;  // how many of that digit's keys are wanted; 0 if all are
  };

  __device__ explicit Block(Shared& shared) : shared_(shared) {}

  template <class Body>
  __device__ __forceinline__ void each(int count, Body body) {
    for (int i = threadIdx.x; i < count; i += kThreads) body(i);
    __syncthreads();
  }

  template <class Body>
  __device__ __forceinline__ void each(int rows, int columns, Body body) {
    each(rows * columns, [&](int i) { body(i / columns, i % columns); });
  }

  // A thread a node. All nodes before the present ones are done, so a round settles a level of these.
  template <class ParentOf, class Body>
  __device__ __forceinline__ void top_down(int count, ParentOf parent_of, Body body) {
    for (int first = 0; first < count; first += kThreads) {
      const int node = first + threadIdx.x, parent = node < count ? parent_of(node) : -1;
      bool waits = node < count, is_ready = parent < first;
      shared_.bins[threadIdx.x] = 0;
      for (bool any = true; any;) {
        if (waits && is_ready) body(node), shared_.bins[threadIdx.x] = 1, waits = false;
        __syncthreads();
        is_ready = waits && shared_.bins[parent - first];
        any = __syncthreads_or(waits);
      }
    }
  }

  // Sums of log-probabilities already fall along every path, and then need no round for each level.
  template <class ParentOf, class KeyOf>
  __device__ __forceinline__ void lower_keys(uint32_t* keys, int count, ParentOf parent_of, KeyOf key_of) {
    each(count, [&](int i) { keys[i] = key_of(i, parent_of(i)); });
    const auto lowered = [&](int i) {
      const int parent = parent_of(i);
      return parent > 0 ? lesser(keys[parent], keys[i]) : keys[i];
    };
    bool rises = false;
    for (int i = threadIdx.x; i < count; i += kThreads) rises |= lowered(i) < keys[i];
    if (__syncthreads_or(rises)) top_down(count, parent_of, [&](int i) { keys[i] = lowered(i); });
  }

  template <class Test, class Body>
  __device__ __forceinline__ int in_order(int count, Test test, Body body) {
    int before = 0;
    for (int first = 0; first < count; first += kThreads) {
      const int i = first + threadIdx.x;
      const bool passed = i < count && test(i);
      const unsigned votes = __ballot_sync(kAllLanes, passed);
      const Sums sums = over_warps(__popc(votes));
      if (passed) body(i, before + sums.before + __popc(votes & ((1u << lane()) - 1)));
      before += sums.total;
    }
    __syncthreads();
    return before;
  }

  __device__ __forceinline__ int count_over(const uint32_t* keys, int count, uint32_t key) {
    unsigned own = 0;
    for (int i = threadIdx.x; i < count; i += kThreads) own += keys[i] > key;
    return over_warps(__reduce_add_sync(kAllLanes, own)).total;
  }

  // A byte at a time. Thread t stands for the digit 255 - t, so that a scan counts from the top.
  __device__ __forceinline__ uint32_t edge_of_best(const uint32_t* keys, int count, int k) {
    uint32_t key = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 0 && k; shift -= 8) {
      shared_.bins[threadIdx.x] = 0;
      __syncthreads();
      each(count, [&](int i) {
        if ((keys[i] ^ key) >> shift < 256) atomicAdd(&shared_.bins[255 - (keys[i] >> shift & 255)], 1u);
      });
      const unsigned own = shared_.bins[threadIdx.x];
      unsigned through = own;
      for (int distance = 1; distance < kWarp; distance *= 2) {
        const unsigned earlier = unsigned(__shfl_up_sync(kAllLanes, through, distance));
        through += lane() >= distance ? earlier : 0;
      }
      through += over_warps(__reduce_add_sync(kAllLanes, own)).before;
      if (through >= unsigned(k) && through - own < unsigned(k)) {
        shared_.digit = 255 - threadIdx.x, shared_.left = through == unsigned(k) ? 0 : k - (through - own);
      }
      __syncthreads();
      key |= shared_.digit << shift, k = shared_.left;
    }
    return key;
  }

  __device__ static uint64_t claim(uint64_t* slot, uint64_t key) {
    const uint64_t held = atomicCAS(reinterpret_cast<unsigned long long*>(slot), 0ull, key);
    return held ? held : key;
  }

  __device__ static void raise(uint32_t* word, uint32_t value) { atomicMax(word, value); }

 private:
  struct Sums {
    int before, total;
  };

  __device__ static int lane() { return threadIdx.x % kWarp; }

  // Of a value that each warp has. Two buffers used in turn let one barrier do.
  __device__ __forceinline__ Sums over_warps(unsigned value) {
    unsigned* values = shared_.sums[turn_ ^= 1];
    if (lane() == 0) values[threadIdx.x / kWarp] = value;
    __syncthreads();
    Sums sums{0, 0};
#pragma unroll
    for (unsigned warp = 0; warp < kWarps; ++warp) {
      sums.before += warp < threadIdx.x / kWarp ? values[warp] : 0, sums.total += values[warp];
    }
    return sums;
  }

  Shared& shared_;
  int turn_ = 0;
};

}  // namespace specops
