// Bias, penalties and minimum length on a GPU. As a row is read, a hash table finds the few tokens that have an edit.
// It all lives in shared memory, to leave the passes their registers.
#pragma once

#include "common/prefetch.cuh"
#include "sampling/sampler.h"
#include "sampling/token_index.cuh"

namespace specops {

class alignas(16) GpuEdits {
 public:
  // By the whole block. Says whether the row has any edit.
  __device__ __forceinline__ bool open(const Sampler& sampler, const Place& place) {
    const Penalties penalties = sampler.penalties(place.slot);
    if (!penalties.any() && !sampler.bias_count && !place.bans_stops) return false;
    index_.clear();
    const auto add = [&](int entry, int64_t token) {
      if (sampler.is_token(token)) index_.add(entry, int(token));
    };
    if (threadIdx.x == 0) {
      slot_ = place.slot, lineage_ = place.lineage, penalties_ = penalties;
      if (penalties.any()) place.lineage.for_each([&](int index) { add(index, place.lineage.token(index)); });
    }
    for (int i = threadIdx.x; i < sampler.bias_count; i += kTeamThreads) {
      add(kFirstBias + i, sampler.bias_tokens(place.slot, i));
    }
    for (int i = threadIdx.x; place.bans_stops && i < sampler.stop_count; i += kTeamThreads) {
      add(kFirstStop + i, sampler.stop_tokens(place.slot, i));
    }
    __syncthreads();
    return true;
  }

  // What `marked` will read.
  __device__ __forceinline__ void prefetch_history(const Sampler& sampler, int first) const {
    if (!penalties_.any()) return;
    prefetch(sampler.output_counts, slot_, first);
    prefetch(sampler.prompt_mask, slot_, first / 32);
  }

  // A bit for each token of the group that has an edit.
  __device__ __forceinline__ unsigned marked(const Sampler& sampler, int first) const {
    const int size = lesser(kGroup, sampler.vocabulary - first);
    unsigned bits = 0;
    if (penalties_.any() && sampler.output_counts) bits = counted(sampler.output_counts, first, size);
    if (penalties_.repetition != 1 && sampler.prompt_mask) bits |= bits_at(sampler.prompt_mask, slot_).from(first);
    index_.for_each_near(first, [&](int entry) {
      const unsigned at = unsigned(token_of(sampler, entry) - first);
      if (at < kGroup) bits |= 1u << at;
    });
    return bits & ((1u << size) - 1);
  }

  __device__ __forceinline__ float apply(const Sampler& sampler, int token, float logit) const {
    int count = sampler.output_count(slot_, token);
    double bias = 0;
    index_.for_each_near(token, [&](int entry) {
      if (token_of(sampler, entry) != token) return;
      count += entry < kFirstBias;
      bias += entry < kFirstBias ? 0 : entry < kFirstStop ? sampler.bias(slot_, entry - kFirstBias) : -INFINITY;
    });
    return penalties_.apply<float>(logit, float(count), count || sampler.in_prompt(slot_, token), float(bias));
  }

 private:
  static constexpr int kFirstBias = kMaxNodes, kFirstStop = kFirstBias + kMaxBiases;

  __device__ __forceinline__ int token_of(const Sampler& sampler, int entry) const {
    return int(entry < kFirstBias   ? lineage_.token(entry)
               : entry < kFirstStop ? sampler.bias_tokens(slot_, entry - kFirstBias)
                                    : sampler.stop_tokens(slot_, entry - kFirstStop));
  }

  __device__ __forceinline__ unsigned counted(const Indices& counts, int first, int size) const {
    unsigned bits = 0;
    const int32_t* from = static_cast<const int32_t*>(counts.data) + slot_ * counts.strides[0] + first;
    if (size < kGroup || counts.wide || counts.strides[1] != 1 || !aligned_to(from, 16)) {
#pragma unroll 1
      for (int i = 0; i < size; ++i) bits |= unsigned(counts(slot_, first + i) > 0) << i;
      return bits;
    }
    const uint4 low = reinterpret_cast<const uint4*>(from)[0], high = reinterpret_cast<const uint4*>(from)[1];
    const unsigned words[kGroup] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < kGroup; ++i) bits |= unsigned(int(words[i]) > 0) << i;
    return bits;
  }

  int64_t slot_;
  Lineage lineage_;
  Penalties penalties_;
  TokenIndex<kFirstStop + kMaxBannedStops> index_;
};

}  // namespace specops
