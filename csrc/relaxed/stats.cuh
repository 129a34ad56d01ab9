// The passes that stats.h lists, on a GPU. Each thread keeps its own top as it goes, so one pass gives the spread, and
// the ranks of four siblings with it.
#pragma once

#include "relaxed/stats.h"
#include "sampling/target.cuh"

namespace specops {

class GpuStats : public GpuTarget<Extra::none> {
 public:
  __device__ GpuStats(const TokenStats& args, const Families& families, const Slicing& slicing)
      : GpuTarget(args.sampler, slicing), args_(args), families_(families) {}

  template <class Visit>
  __device__ __forceinline__ void for_each(int count, Visit visit) const {
    for (int i = Team::rank() * kTeamThreads + threadIdx.x; i < count; i += Team::size() * kTeamThreads) visit(i);
  }

  __device__ __forceinline__ Spread<double> spread(const Distribution& distribution, int node) {
    const float scale = distribution.scale / kLn2;
    Spread<float> own = Spread<float>::nothing();
    count_while(node, [&](const auto& logits) {
      float top = logits[0];
#pragma unroll
      for (const float logit : logits) top = fmaxf(top, logit);
      own.raise_top(top, scale);
      float total = 0, distances = 0;
#pragma unroll
      for (const float logit : logits) {
        const float distance = logit >= own.top ? 0 : (own.top - logit) * scale;
        const float weight = logit < distribution.floor ? 0 : exp2f(-distance);
        total += weight, distances += weight * fminf(distance, 200);
      }
      own.total += total, own.distances += distances;
    });
    const Ranked top = reduce(own.total == own.total ? ranked(own.top, 0) : kSawNan, Max());
    if (top == kSawNan) return {0, NAN, 0};
    own.raise_top(score_of(top), scale);
    uint64_t sums[] = {to_fixed(own.total), to_fixed(own.distances)};
    reduce(sums, Sum());
    return {own.top, from_fixed(sums[0]), from_fixed(sums[1])};
  }

  __device__ __forceinline__ int outranking(int node, Ranked) {
    if (given_ == kSiblings) count_while(node, [](const auto&) {});
    const int sibling = given_++;
    return int(uint32_t((sibling < 2 ? counts_[0] : counts_[1]) >> sibling % 2 * 32));
  }

 private:
  static constexpr int kSiblings = 4;

  // Counts the logits that outrank each sibling from `node` on, and shows them all to `use`.
  template <class Use>
  __device__ __forceinline__ void count_while(int node, Use use) {
    Ranked tokens[kSiblings] = {};
    unsigned counts[kSiblings] = {};
    int siblings = 0;
#pragma unroll
    for (int j = 0; j < kSiblings; ++j) {
      if (node >= 0 && args_.tokens) tokens[j] = own_token(args_, *this, node), node = families_.next(node), ++siblings;
    }
    scan([&](int first, const auto& logits) {
      use(logits);
#pragma unroll
      for (int j = 0; j < kSiblings; ++j) {
        if (j < siblings) counts[j] += count_in(logits, first, tokens[j]);
      }
    });
    counts_[0] = uint64_t(counts[1]) << 32 | counts[0], counts_[1] = uint64_t(counts[3]) << 32 | counts[2];
    if (siblings > 0) reduce(counts_, Sum());
    given_ = 0;
  }

  // Before the token's own group a tie counts too, so the bar is one float lower.
  template <int kCount>
  __device__ __forceinline__ static unsigned count_in(const float (&logits)[kCount], int first, Ranked own) {
    const int before = int(unsigned(column_of(own)) - first);
    const float bar = from_order_key(uint32_t(own >> 32) - (before >= kCount));
    unsigned count = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) count += logits[i] > bar;
    if (before > 0 && before < kCount) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) count += i < before && logits[i] == bar;
    }
    return count;
  }

  const TokenStats& args_;
  const Families& families_;
  uint64_t counts_[kSiblings / 2] = {};  // two to a word, so that one reduction sums them all
  int given_ = 0;
};

}  // namespace specops
