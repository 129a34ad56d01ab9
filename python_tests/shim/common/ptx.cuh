// Stands in for csrc/common/ptx.cuh, which says what these do. threads.cpp has them.
#pragma once

#include <cuda_runtime.h>

namespace shim {
void copy_async(void* to, const void* from, size_t bytes);
void wait_for_copies(unsigned pending);
}  // namespace shim

namespace specops::ptx {

inline void prefetch(const void*) {}

inline float max_or_nan(float a, float b) { return a != a || a > b ? a : b; }

// It copies twice, so that the sanitizers see both addresses. The shim then spoils the copy until it is waited for.
template <class T>
void copy_async(T* to, const T* from) {
  *to = *from;
  shim::copy_async(to, from, sizeof(T));
}

void commit_copies();

template <int kPending>
void wait_for_copies() {
  shim::wait_for_copies(kPending);
}

unsigned cluster_size();
unsigned cluster_rank();
void init_mbarrier(uint64_t* mbarrier);
void cluster_barrier();
void send(unsigned rank, uint64_t* to, uint64_t value, uint64_t* mbarrier);
void expect_bytes(uint64_t* mbarrier, unsigned bytes);
void wait_for_phase(uint64_t* mbarrier, unsigned parity);

}  // namespace specops::ptx
