// The instructions that only PTX reaches, such as asynchronous copies and messages between the blocks of a cluster.
// The shim has its own version of this file.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace specops::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void prefetch(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }

// NaN if either is.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// From global to shared memory. A thread commits its copies in batches, and then waits for all but the latest few.
__device__ __forceinline__ void copy_async(uint4* to, const uint4* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

__device__ __forceinline__ void copy_async(int32_t* to, const int32_t* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

#if __CUDA_ARCH__ >= 900

__device__ __forceinline__ unsigned cluster_size() { return __clusterSizeInBlocks(); }
__device__ __forceinline__ unsigned cluster_rank() { return __clusterRelativeBlockRank(); }

// An mbarrier's phase ends once one thread has said how many bytes to expect, and they have come.
__device__ __forceinline__ void init_mbarrier(uint64_t* mbarrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(mbarrier)) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// By every thread of the cluster. It orders no access to memory but the mbarriers' initialisation.
__device__ __forceinline__ void cluster_barrier() {
  __syncthreads();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// Stores to block `rank`'s copy of `*to`, and counts the bytes on its copy of the mbarrier.
__device__ __forceinline__ void send(unsigned rank, uint64_t* to, uint64_t value, uint64_t* mbarrier) {
  asm volatile(
      "{\n.reg .b32 to, mbarrier;\n"
      "mapa.shared::cluster.u32 to, %0, %2;\n"
      "mapa.shared::cluster.u32 mbarrier, %1, %2;\n"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [to], %3, [mbarrier];\n}" ::"r"(shared_address(to)),
      "r"(shared_address(mbarrier)), "r"(rank), "l"(value)
      : "memory");
}

__device__ __forceinline__ void expect_bytes(uint64_t* mbarrier, unsigned bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(mbarrier)), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void wait_for_phase(uint64_t* mbarrier, unsigned parity) {
  unsigned ended;
  do {
    asm volatile("{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.b32 %0, 1, 0, p;\n}"
                 : "=r"(ended)
                 : "r"(shared_address(mbarrier)), "r"(parity)
                 : "memory");
  } while (!ended);
}

#else  // every block is alone, so the rest is never reached

__device__ __forceinline__ unsigned cluster_size() { return 1; }
__device__ __forceinline__ unsigned cluster_rank() { return 0; }
__device__ __forceinline__ void init_mbarrier(uint64_t*) { __trap(); }
__device__ __forceinline__ void cluster_barrier() { __trap(); }
__device__ __forceinline__ void send(unsigned, uint64_t*, uint64_t, uint64_t*) { __trap(); }
__device__ __forceinline__ void expect_bytes(uint64_t*, unsigned) { __trap(); }
__device__ __forceinline__ void wait_for_phase(uint64_t*, unsigned) { __trap(); }

#endif

}  // namespace specops::ptx
