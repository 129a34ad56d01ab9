// The passes that filters.h lists, on a GPU. A team of blocks shares each row. Once top-k has cut it, every block gets
// a list of what is left, and later passes read only that and stay in the block.
// Masses are summed in fixed point, so a request's tokens do not depend on the team's size, hence on its neighbours.
#pragma once

#include "sampling/histogram.cuh"
#include "sampling/law.h"
#include "sampling/slice.cuh"

namespace specops {

constexpr int kMaxListed = 2048;

// Bounds of gumbel(bits), from the rough logarithm.
__device__ __forceinline__ float most_gumbel(uint32_t bits) {
  return ptx::rough_log2(float(bits)) * -0.69314718f + (32 * 0.69314718f + 1e-3f);
}

__device__ __forceinline__ float least_gumbel(uint32_t bits) {
  const float head = fmaxf(1 - float(bits) * 0x1p-32f, 0x1p-24f);
  return ptx::rough_log2(ptx::rough_log2(head) * -0.69314718f + 2e-6f) * -0.69314718f - 1e-3f;
}

// `Later` is what an op keeps once it has dropped the list.
template <class Later = char>
struct TargetShared {
  TeamShared team;  // first, as Team expects
  Histogram histogram;
  unsigned gathered;
  Ranked best[kMaxRanked];
  union {
    Ranked list[kMaxListed];
    Later later;
  };
};

template <Extra kExtra, class Later = char>
class GpuTarget {
 public:
  using Shared = TargetShared<Later>;

  __device__ __forceinline__ GpuTarget(const Sampler& sampler, const Slicing& slicing)
      : sampler_(sampler), shared_(shared_memory<Shared>()), slice_(sampler, slicing) {
    shared_.histogram.clear();
  }

  __device__ bool writes() const { return Team::rank() == 0 && threadIdx.x == 0; }
  __device__ Ranked best(int index) const { return shared_.best[index]; }
  __device__ __forceinline__ int token(int column) const { return slice_.token(column); }
  __device__ __forceinline__ float logit(int column) const { return slice_.logit(column); }
  __device__ void narrow(const Law&) {}

  __device__ __forceinline__ void open(const Place& place) {
    drop_list();
    slice_.open(place);
  }

  __device__ __forceinline__ Ranked peak() {
    float top = -INFINITY;
    int column = 0;
    Values best = {};
    slice_.scan([&](int first, const Values& logits) {
      const float group_top = max_of(logits);
      if (group_top > top) column = first, memcpy(best, logits, sizeof best);
      top = ptx::max_or_nan(top, group_top);
    });
    int place = 0;
#pragma unroll
    for (int i = kGroup - 1; i >= 0; --i) place = best[i] == top ? i : place;
    own_top_ = top, own_best_ = column + place;
    return reduce(top != top ? kSawNan : top > -INFINITY ? ranked(top, own_best_) : 0, Max());
  }

  // The k-th largest of the tops of 256 parts of the row is a little under the row's own, and costs no pass. So one
  // pass lists a few more than k logits, and the selection runs on those. A larger k has to select on the row first.
  // Either way the row ends as a list exactly if its survivors fit one, whatever the team's size.
  __device__ __forceinline__ float kth_largest(const Law& law, int k) {
    constexpr int kMostByTops = 224;
    if (k <= kMostByTops) {
      const uint32_t top = uint32_t(team_.max_by_part(order_key(own_top_)));
      gather(kth_in_block(law, top, k, k + (kTeamThreads - k) / 16));
    }
#pragma unroll 1
    while (!is_list() || listed_ > kTeamThreads) {
      const Edge edge = select<false>(law, [&](uint64_t) { return uint64_t(k); }, is_list() ? 0 : kMaxListed);
      if (is_list() || edge.reached > kMaxListed) return edge.logit;
      gather(edge.logit);
    }
    return kth_in_block(law, int(threadIdx.x) < listed_ ? uint32_t(shared_.list[threadIdx.x] >> 32) : 0, k, 0);
  }

  __device__ __forceinline__ float nucleus_floor(const Law& law, float top_p) {
    const auto wanted = [&](uint64_t total) { return greater<uint64_t>(1, uint64_t(ceil(top_p * double(total)))); };
    return select<true>(law, wanted, 0).logit;
  }

  __device__ __forceinline__ bool is_in_nucleus(const Law& law, float logit, float top_p) {
    return mass(law, logit).is_within(top_p);
  }

  __device__ __forceinline__ Mass mass(const Law& law, float pivot) {
    uint64_t total = 0, above = 0;
    scan([&](int, const auto& logits) {
      float group_total = 0, group_above = 0;
#pragma unroll
      for (int i = 0; i < kCountOf<decltype(logits)>; ++i) {
        const float weight = law.weight(logits[i]);
        group_total += weight;
        if (logits[i] > pivot) group_above += weight;
      }
      total += to_fixed(group_total), above += to_fixed(group_above);
    });
    uint64_t sums[] = {total, above};
    reduce(sums, Sum());
    return {from_fixed(sums[0]), from_fixed(sums[1])};
  }

  __device__ __forceinline__ Ranked draw(const Law& law, uint64_t key) {
    Ranked best = 0;
    const float least = least_gumbel(token_bits(key, uint32_t(token(law.best))));
    scan_scores(law, true, key, least, [&](Ranked next) { return best = greater(best, next); });
    return reduce(best, Max());
  }

  // Each thread holds its best two, and reads its part of the row again only if both have been taken.
  __device__ __forceinline__ int rank(const Law& law, bool noisy, uint64_t key, int count) {
    Ranked first = 0, second = 0, taken = kSawNan;
    bool has_more = true;
    const float least = reached_in_warp(least_score(law, noisy, key), count);
    int listed = 0;
    for (; listed < count; ++listed) {
      if (!first && has_more) {
        scan_scores(law, noisy, key, least, [&](Ranked next) {
          if (next < taken) second = greater(second, lesser(first, next)), first = greater(first, next);
          return second;
        });
        has_more = second;
      }
      taken = reduce(first, Max());
      if (!taken) break;
      if (threadIdx.x == 0) shared_.best[listed] = taken, ptx::prefetch(slice_.address(column_of(taken)));
      if (first == taken) first = second, second = 0;
    }
    __syncthreads();
    return listed;
  }

  __device__ __forceinline__ int count_above(Ranked own) {
    unsigned count = 0;
    scan([&](int first, const auto& logits) { count += count_in(logits, first, own); });
    return int(reduce(count, Sum()));
  }

 protected:
  // Weights are at most 1 and a row has at most 2^22, so a sum stays under 2^61.
  __device__ static uint64_t to_fixed(float weight) { return uint64_t(weight * 0x1p38f + 0.5f); }
  __device__ static double from_fixed(uint64_t sum) { return double(sum) * 0x1p-38; }

  template <class Value, class Join>
  __device__ __forceinline__ auto reduce(Value&& value, Join join) {
    return team_.reduce(value, join, is_list());
  }

  // Calls `use(first column, logits)` for each of this thread's groups. A list's entry is a group of one.
  template <class Use>
  __device__ __forceinline__ void scan(Use use) const {
    if (!is_list()) return slice_.scan(use);
#pragma unroll 1
    for (int at = threadIdx.x; at < listed_; at += kTeamThreads) {
      const float logit[] = {from_order_key(uint32_t(shared_.list[at] >> 32))};
      use(column_of(shared_.list[at]), logit);
    }
  }

  // How many of a group outrank `own`. Before its own group a tie counts too, so the bar is one float lower.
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

  // The best score that `count` of a warp's threads reach.
  __device__ __forceinline__ static float reached_in_warp(float score, int count) {
    if (count > kWarp) return -INFINITY;
    unsigned own = order_key(score), top = 0;
#pragma unroll 1
    for (int reached = 0; reached < count; own = own == top ? 0 : own) {
      top = __reduce_max_sync(kAllLanes, own);
      reached += __popc(__ballot_sync(kAllLanes, own == top));
    }
    return from_order_key(top);
  }

  // The column of this thread's top in the last row that `peak` saw, or 0.
  __device__ int own_best() const { return own_best_; }

  // Passes read the whole row again.
  __device__ void drop_list() { listed_ = -1; }

  const Sampler& sampler_;
  Shared& shared_;
  RowSlice<kExtra> slice_;

 private:
  struct Edge {
    float logit;
    uint64_t reached;  // by the logits from that one up
  };

  __device__ bool is_list() const { return listed_ >= 0; }

  // At most the score of this thread's top.
  __device__ __forceinline__ float least_score(const Law& law, bool noisy, uint64_t key) const {
    if (own_top_ < law.floor) return -INFINITY;
    return noisy ? law.log_weight(own_top_) + least_gumbel(token_bits(key, uint32_t(token(own_best_)))) : own_top_;
  }

  // Gives `use` every score that may reach `least`, or what `use` last returned: the log-weight plus noise, or else the
  // logit. A thread puts its latest off, so that a warp usually takes the slow logarithms once, at the end.
  template <class Use>
  __device__ __forceinline__ void scan_scores(const Law& law, bool noisy, uint64_t key, float least, Use use) const {
    float logit = 0;
    int column = -1;
    const auto settle = [&] {
      if (column < 0) return;
      least = fmaxf(least, score_of(use(ranked(noisy ? law.perturbed(logit, token(column), key) : logit, column))));
    };
    scan([&](int first, const auto& logits) {
      constexpr int kCount = kCountOf<decltype(logits)>;
      float bounds[kCount];
      memcpy(bounds, logits, sizeof bounds);
      if (noisy) {
        uint32_t bits[kCount];
        slice_.hash(key, first, bits);
#pragma unroll
        for (int i = 0; i < kCount; ++i) bounds[i] = __fmul_rn(logits[i] - law.top, law.scale) + most_gumbel(bits[i]);
      }
      if (max_of(bounds) < least) return;
      unsigned hopeful = 0;  // the bound of an infinite logit can be NaN
#pragma unroll
      for (int i = 0; i < kCount; ++i) hopeful |= unsigned(logits[i] >= law.floor && !(bounds[i] < least)) << i;
      for_each_bit(hopeful, [&](int i) { settle(), logit = pick(logits, i), column = first + i; });
    });
    settle();
  }

  // Makes the row a list of its logits from `least` up, if they fit.
  __device__ __forceinline__ void gather(float least) {
    drop_list();
    if (threadIdx.x == 0) shared_.gathered = 0;
    __syncthreads();
    if (own_top_ >= least) {
      slice_.scan([&](int first, const Values& logits) {
        if (max_of(logits) < least) return;
        unsigned kept = 0;
#pragma unroll
        for (int i = 0; i < kGroup; ++i) kept |= unsigned(logits[i] >= least) << i;
        unsigned at = atomicAdd(&shared_.gathered, unsigned(__popc(kept)));
        for_each_bit(kept, [&](int i) {
          if (at < kMaxListed) shared_.list[at++] = ranked(pick(logits, i), first + i);
        });
      });
    }
    __syncthreads();
    const int total = team_.join_lists(shared_.list, shared_.gathered, kMaxListed);
    if (total <= kMaxListed) listed_ = total;
  }

  // The low bits of an order key that are 0 in all of the row's.
  __device__ __forceinline__ int unused_bits() const {
    const Dtype type = slice_.precision();
    return type == Dtype::bfloat16 ? 16 : type == Dtype::float16 ? 13 : 0;
  }

  // The k-th largest of one order key from each thread, or the floor. It may stop early, at a lower bound that no more
  // than `enough` reach. A probe costs one barrier, and they go down from the top in growing steps, then bisect.
  __device__ __forceinline__ float kth_in_block(const Law& law, uint32_t key, int k, int enough) const {
    const int dropped = unused_bits();
    uint32_t low = (order_key(law.floor) - 1) >> dropped, high = order_key(law.top) >> dropped;
    float edge = law.floor;
#pragma unroll 1
    for (uint32_t step = 1u << 21 >> dropped; low < high; step = greater(step, 2 * step)) {
      const uint32_t probe = high - lesser(step, (high - low) / 2);
      const int reached = __syncthreads_count(key >> dropped >= probe);
      reached < k ? high = probe - 1 : low = probe;
      if (reached >= k) edge = from_order_key(probe << dropped);
      if (reached >= k && reached <= enough) break;
    }
    return edge;
  }

  // The logit at which, going down from the top, the count or the mass reaches `wanted(its total)`. It may stop early,
  // at a lower bound that no more than `enough` reach.
  //
  // A radix selection, eight bits a round, over only the bits that the logits have. The first round's bins start at the
  // top and its last takes all the rest, so a bfloat16 edge over a quarter of the top needs no second round.
  template <bool kByMass, class Wanted>
  __device__ __forceinline__ Edge select(const Law& law, Wanted wanted, uint64_t enough) {
    const int dropped = unused_bits();
    // The edge's key is from `high - span` to `high`.
    uint32_t high = order_key(law.top) >> dropped, span = high - ((order_key(law.floor) - 1) >> dropped) - 1;
    uint64_t target = 0, above = 0;
    // A large k lies further down.
#pragma unroll 1
    for (int shift = (kByMass || is_list() ? 16 : 20) - dropped;; shift = greater(0, 24 - __clz(span))) {
      uint64_t in_bin = sum_bins<kByMass>(law, span, shift, [&](float x) { return high - (order_key(x) >> dropped); });
      if (!is_list()) in_bin = team_.sum_by_thread(in_bin);
      const auto [before, through, bin] = shared_.histogram.find(in_bin, [&](uint64_t total) {
        if (!target) target = wanted(total);
        return target - above;
      });
      const uint64_t reached = above + through;
      if (reached < target) return {law.floor, reached};
      high -= bin << shift, span -= bin << shift, above += before;
      if (bin < Histogram::kLastBin) span = lesser(span, (1u << shift) - 1);
      if (span == 0 || reached <= enough) return {from_order_key((high - span) << dropped), reached};
    }
  }

  // Thread t gets the block's sum over the logits whose depth is at most `span`, and is t after the shift.
  template <bool kByMass, class Depth>
  __device__ __forceinline__ uint64_t sum_bins(const Law& law, uint32_t span, int shift, Depth depth_of) {
    uint64_t last = 0;  // most of a row can fall in the last bin, where atomics would queue
    scan([&](int, const auto& logits) {
      constexpr int kCount = kCountOf<decltype(logits)>;
      unsigned bins[kCount];
      uint64_t amounts[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const uint32_t depth = depth_of(logits[i]);
        bins[i] = depth >> shift;
        amounts[i] = depth > span ? 0 : kByMass ? to_fixed(law.weight(logits[i])) : 1;
        if (bins[i] >= Histogram::kLastBin) last += amounts[i], amounts[i] = 0;
        if (!kByMass && amounts[i]) shared_.histogram.count(bins[i]);
      }
      if (kByMass) shared_.histogram.add(bins, amounts);
    });
    last = Sum::over_warp(last);
    if (threadIdx.x % kWarp == 0) shared_.histogram.add({Histogram::kLastBin}, {last});
    return shared_.histogram.take();
  }

  Team team_;
  int listed_ = -1;
  float own_top_ = 0;  // of this thread's part of the row, from `peak`
  int own_best_ = 0;
};

}  // namespace specops
