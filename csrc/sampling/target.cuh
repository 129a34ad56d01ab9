// The passes that filters.h lists, on a GPU. A team of blocks shares each row. Once top-k has cut it, every block gets
// a list of what is left, and later passes read only that and stay in the block.
// Masses are summed in fixed point, so a request's tokens do not depend on the team's size, hence on its neighbours.
#pragma once

#include "sampling/distribution.h"
#include "sampling/histogram.cuh"
#include "sampling/slice.cuh"

namespace specops {

constexpr int kMaxListed = 2048;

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
  __device__ void narrow(const Distribution&) {}

  template <class Work = Nothing>
  __device__ __forceinline__ void open(const Place& place, Work meanwhile = {}) {
    drop_list();
    slice_.open(place, meanwhile);
  }

  __device__ __forceinline__ Ranked peak() {
    float top = -INFINITY;
    int column = 0;
    Values best = {};  // the first group that has the top
    slice_.scan([&](int first, const Values& logits) {
      const float group_top = max_of(logits);
      if (group_top > top) column = first, memcpy(best, logits, sizeof best);
      top = ptx::max_or_nan(top, group_top);
    });
    int index = 0;
#pragma unroll
    for (int i = kGroup - 1; i >= 0; --i) index = best[i] == top ? i : index;
    own_top_ = top, own_column_ = column + index;
    return reduce(top != top ? kSawNan : top > -INFINITY ? ranked(top, own_column_) : 0, Max());
  }

  // The k-th largest of the tops of 256 parts of the row is a little under the row's own, and costs no pass. So one
  // pass lists a few more than k logits, and the selection runs on those. A larger k has to select on the row first.
  // Either way the row ends as a list exactly if its survivors fit one, whatever the team's size.
  __device__ __forceinline__ float kth_largest(const Distribution& distribution, int k) {
    constexpr int kMostByTops = kTeamThreads * 7 / 8;
    float least = distribution.floor;
#pragma unroll 1
    for (bool on_tops = k <= kMostByTops;; on_tops = false) {
      if (on_tops) {
        const uint32_t top = uint32_t(team_.max_by_part(order_key(own_top_)));
        least = kth_in_block(top, least, distribution.top, k, k + (kTeamThreads - k) / 8);
      } else if (is_list() && listed_ <= kTeamThreads) {
        const Ranked own = int(threadIdx.x) < listed_ ? shared_.list[threadIdx.x] : 0;
        return kth_in_block(uint32_t(own >> 32), least, distribution.top, k, 0);
      } else {
        const auto wanted = [&](uint64_t) { return uint64_t(k); };
        const Edge edge = select<false>(distribution, wanted, is_list() ? 0 : kMaxListed);
        if (is_list() || edge.reached > kMaxListed) return edge.logit;
        least = edge.logit;
      }
      gather(least);
    }
  }

  __device__ __forceinline__ float nucleus_floor(const Distribution& distribution, float top_p) {
    const auto wanted = [&](uint64_t total) { return greater<uint64_t>(1, uint64_t(ceil(top_p * double(total)))); };
    return select<true>(distribution, wanted, 0).logit;
  }

  __device__ __forceinline__ bool is_in_nucleus(const Distribution& distribution, float logit, float top_p) {
    return mass(distribution, logit).is_within(top_p);
  }

  __device__ __forceinline__ Mass mass(const Distribution& distribution, float pivot) {
    uint64_t total = 0, above = 0;
    scan([&](int, const auto& logits) {
      float group_total = 0, group_above = 0;
#pragma unroll
      for (const float logit : logits) {
        const float weight = distribution.weight(logit);
        group_total += weight;
        if (logit > pivot) group_above += weight;
      }
      total += to_fixed(group_total), above += to_fixed(group_above);
    });
    uint64_t sums[] = {total, above};
    reduce(sums, Sum());
    return {from_fixed(sums[0]), from_fixed(sums[1])};
  }

  __device__ __forceinline__ Ranked draw(const Distribution& distribution, uint64_t key) {
    Ranked best = is_list() ? 0 : score(distribution, true, key, distribution.top, distribution.best);
    scan_scores(distribution, true, key, score_of(best), [&](Ranked next) { return best = greater(best, next); });
    return reduce(best, Max());
  }

  // Each thread holds its best two, and reads its part of the row again only if both have been taken.
  __device__ __forceinline__ int rank(const Distribution& distribution, bool noisy, uint64_t key, int count) {
    Ranked first = 0, second = 0, taken = kSawNan;
    bool has_more = true;
    float least = -INFINITY;
    if (!is_list()) {  // if `count` of the block's threads reach a score with their tops, nothing under it is listed
      const Ranked own = own_top_ >= distribution.floor ? score(distribution, noisy, key, own_top_, own_column_) : 0;
      least = kth_in_block(uint32_t(own >> 32), least, noisy ? kMaxGumbel : distribution.top, count, count + count / 2);
    }
    int listed = 0;
    for (; listed < count; ++listed) {
      if (!first && has_more) {
        scan_scores(distribution, noisy, key, least, [&](Ranked next) {
          if (next < taken) second = greater(second, lesser(first, next)), first = greater(first, next);
          return second;
        });
        has_more = second;
      }
      taken = reduce(first, Max());
      if (!taken) break;
      if (threadIdx.x == 0) shared_.best[listed] = taken;
      if (first == taken) first = second, second = 0;
    }
    __syncthreads();
    return listed;
  }

  __device__ __forceinline__ int count_above(Ranked own) {
    unsigned count = 0;
    scan([&](int column, const auto& logits) {
#pragma unroll
      for (const float logit : logits) count += ranked(logit, column++) > own;
    });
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
    is_list() ? scan_list(use) : slice_.scan(use);
  }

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

  template <class Use>
  __device__ __forceinline__ void scan_list(Use use) const {
#pragma unroll 1
    for (int at = threadIdx.x; at < listed_; at += kTeamThreads) {
      const float logit[] = {score_of(shared_.list[at])};
      use(column_of(shared_.list[at]), logit);
    }
  }

  // The log-weight plus noise, or else the logit.
  __device__ __forceinline__ Ranked score(const Distribution& distribution, bool noisy, uint64_t key, float logit,
                                          int column) const {
    return ranked(noisy ? distribution.perturbed(logit, token(column), key) : logit, column);
  }

  // Gives `use` every score that may reach both `least` and what `use` last returned.
  template <class Use>
  __device__ __forceinline__ void scan_scores(const Distribution& distribution, bool noisy, uint64_t key, float least,
                                              Use use) const {
    if (is_list()) {
      return scan_list([&](int column, const auto& logit) {
        if (logit[0] >= distribution.floor) use(score(distribution, noisy, key, logit[0], column));
      });
    }
    const auto may_pass = [&](float logit, uint32_t bits) {
      const float pattern = float(bit_cast<int32_t>(float(int32_t(bits >> 1))));
      const float bound = noisy ? distribution.log_weight(logit) + gumbel_bound(pattern) : logit;
      return (logit >= distribution.floor) & (bound >= least);
    };
    slice_.scan([&](int first, const Values& logits) {
      uint32_t bits[kGroup] = {};
#pragma unroll
      for (int i = 0; noisy && i < kGroup; ++i) bits[i] = token_bits(key, uint32_t(token(first | i)));
      // Most groups fail even with their best logit and their best noise together.
      if (!may_pass(max_of(logits), fold(bits, [](uint32_t a, uint32_t b) { return lesser(a, b); }))) return;
      unsigned hopeful = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) hopeful |= unsigned(may_pass(logits[i], bits[i])) << i;
      for_each_bit(hopeful, [&](int i) {
        least = fmaxf(least, score_of(use(score(distribution, noisy, key, pick(logits, i), first + i))));
      });
    });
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

  // The k-th largest of one order key from each thread, or `floor` if that is more. It may stop early, at a lower bound
  // that no more than `enough` reach. A probe is one barrier. They go down from the top in growing steps, then bisect.
  __device__ __forceinline__ float kth_in_block(uint32_t key, float floor, float top, int k, int enough) const {
    const int dropped = unused_bits();
    const uint32_t under_floor = (order_key(floor) - 1) >> dropped;
    uint32_t low = under_floor, high = order_key(top) >> dropped;
#pragma unroll 1
    for (uint32_t step = 1u << 22 >> dropped; low < high; step = greater(step, 2 * step)) {
      const uint32_t probe = high - lesser(step, (high - low) / 2);
      const int reached = __syncthreads_count(key >> dropped >= probe);
      if (reached >= k) low = probe;
      if (reached < k || reached <= enough) high = probe - 1;
    }
    return low == under_floor ? floor : from_order_key(low << dropped);
  }

  // The logit at which, going down from the top, the count or the mass reaches `wanted(its total)`. It may stop early,
  // at a lower bound that no more than `enough` reach.
  //
  // A radix selection, eight bits a round, over only the bits that the logits have. The first round's bins start at the
  // top and its last takes all the rest, so a bfloat16 edge over a quarter of the top needs no second round.
  template <bool kByMass, class Wanted>
  __device__ __forceinline__ Edge select(const Distribution& distribution, Wanted wanted, uint64_t enough) {
    const int dropped = unused_bits();
    // The edge's key is from `high - span` to `high`.
    uint32_t high = order_key(distribution.top) >> dropped,
             span = high - ((order_key(distribution.floor) - 1) >> dropped) - 1;
    uint64_t target = 0, above = 0;
    // A large k lies further down.
#pragma unroll 1
    for (int shift = (kByMass || is_list() ? 16 : 20) - dropped;; shift = greater(0, 24 - __clz(span))) {
      uint64_t in_bin =
          sum_bins<kByMass>(distribution, span, shift, [&](float x) { return high - (order_key(x) >> dropped); });
      if (!is_list()) in_bin = team_.sum_by_thread(in_bin);
      const auto [before, through, bin] = shared_.histogram.find(in_bin, [&](uint64_t total) {
        if (!target) target = wanted(total);
        return target - above;
      });
      const uint64_t reached = above + through;
      if (reached < target) return {distribution.floor, reached};
      high -= bin << shift, span -= bin << shift, above += before;
      if (bin < Histogram::kLastBin) span = lesser(span, (1u << shift) - 1);
      if (span == 0 || reached <= enough) return {from_order_key((high - span) << dropped), reached};
    }
  }

  // Thread t gets the block's sum over the logits whose depth is at most `span`, and is t after the shift.
  template <bool kByMass, class Depth>
  __device__ __forceinline__ uint64_t sum_bins(const Distribution& distribution, uint32_t span, int shift,
                                               Depth depth_of) {
    uint64_t last = 0;  // most of a row can fall in the last bin, where atomics would queue
    scan([&](int, const auto& logits) {
      constexpr int kCount = sizeof logits / sizeof(float);
      unsigned bins[kCount];
      uint64_t amounts[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const uint32_t depth = depth_of(logits[i]);
        bins[i] = depth >> shift;
        amounts[i] = depth > span ? 0 : kByMass ? to_fixed(distribution.weight(logits[i])) : 1;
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
  float own_top_ = 0;   // of this thread's part of the row, from `peak`
  int own_column_ = 0;  // the first that has it
};

}  // namespace specops
