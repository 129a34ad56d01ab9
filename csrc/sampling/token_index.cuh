// Finds the entries of a short, unsorted list of tokens that fall in a group of eight, at once whatever the list's
// length. It lives in shared memory, and holds no token: the caller says which one each entry has.
#pragma once

#include "common/groups.cuh"
#include "common/team.cuh"

namespace specops {

template <int kEntries>
class TokenIndex {
 public:
  // By the whole block, which must meet at a barrier again between adding and finding.
  __device__ __forceinline__ void clear() {
    __syncthreads();
    for (int i = threadIdx.x; i < kBuckets; i += kTeamThreads) heads_[i] = kNone;
    __syncthreads();
  }

  // Entries are chained in no fixed order, so nothing may depend on it.
  __device__ __forceinline__ void add(int entry, int token) {
    next_[entry] = uint16_t(atomicExch(&heads_[bucket(token)], unsigned(entry)));
  }

  // Visits every entry whose token may share a group with this one.
  template <class Visit>
  __device__ __forceinline__ void for_each_near(int token, Visit visit) const {
#pragma unroll 1
    for (unsigned entry = heads_[bucket(token)]; entry != kNone; entry = next_[entry]) visit(int(entry));
  }

 private:
  static constexpr int kBuckets = 512;
  static constexpr unsigned kNone = 0xffff;
  static_assert(kEntries < kNone);

  __device__ static unsigned bucket(int token) { return unsigned(token) / kGroup % kBuckets; }

  unsigned heads_[kBuckets];
  uint16_t next_[kEntries];
};

}  // namespace specops
