// The passes that filters.h lists, on a GPU. A team of blocks shares each row, a thread taking eight columns at a time.
// Masses are summed in fixed point, so a request's tokens do not depend on the team's size, hence on its neighbours.
#pragma once

#include "sampling/edits.cuh"
#include "sampling/law.h"

namespace specops {

// What a kernel can do to a row besides `allowed`. Each costs registers, so a kernel has only what its call needs.
enum class Extra { none, edits, token_ids };

constexpr int kBins = kMaxColumns;

// `Later` is what an op keeps once a row's floors are found.
template <class Later>
struct TargetShared {
  TeamShared team;
  GpuEdits edits;
  union {
    uint64_t bins[kBins][kTeamThreads + 1];  // a private histogram a thread: no atomics, and no bank conflicts
    Ranked best[kMaxRanked];
    Later later;
  };
};

template <Extra kExtra, class Later = char>
class GpuTarget {
 public:
  using Shared = TargetShared<Later>;
  static_assert(sizeof(Shared) <= 48 << 10, "the limit without opting in to more");

  __device__ GpuTarget(const Sampler& sampler, const TeamMemory& memory)
      : sampler_(sampler), shared_(shared_memory<Shared>()), team_(memory, shared_.team) {}

  __device__ int64_t team_index() const { return team_.index(); }
  __device__ bool writes() const { return team_.rank() == 0 && threadIdx.x == 0; }
  __device__ Ranked best(int index) const { return shared_.best[index]; }
  __device__ void narrow(const Law&) {}

  __device__ __forceinline__ void open(const Place& place) {
    row_ = int(place.row);
    if constexpr (kExtra == Extra::edits) is_edited_ = shared_.edits.open(sampler_, place);
  }

  // -1 for a column that has none.
  __device__ __forceinline__ int token(int column) const {
    if constexpr (kExtra != Extra::token_ids) return column;
    const int64_t token = column < sampler_.columns ? sampler_.token_ids(column) : -1;
    return sampler_.is_token(token) ? int(token) : -1;
  }

  __device__ __forceinline__ float logit(int column) const {
    if (!is_allowed(column)) return -INFINITY;
    const float logit = load_float(sampler_.logits(row_), sampler_.logits.type, column);
    return kExtra == Extra::edits && is_edited_ ? shared_.edits.apply(sampler_, column, logit) : logit;
  }

  __device__ __forceinline__ Ranked peak() {
    float top = -INFINITY;
    int best = -1;
    bool nan = false;
    scan_logits([&](int first, const Values& logits) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        nan |= logits[i] != logits[i];
        if (logits[i] > top) top = logits[i], best = first + i;
      }
    });
    return reduce(nan ? kSawNan : best < 0 ? 0 : ranked(top, best), Max());
  }

  __device__ __forceinline__ float kth_largest(const Law& law, int k) { return select(law, k, 0); }
  __device__ __forceinline__ float nucleus_floor(const Law& law, float top_p) { return select(law, 0, top_p); }

  __device__ __forceinline__ bool is_in_nucleus(const Law& law, float logit, float top_p) {
    return mass(law, logit).is_within(top_p);
  }

  __device__ __forceinline__ Mass mass(const Law& law, float pivot) {
    uint64_t total = 0, above = 0;
    scan_logits([&](int, const Values& logits) {
      float group_total = 0, group_above = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        const float weight = law.weight(logits[i]);
        group_total += weight;
        group_above += logits[i] > pivot ? weight : 0;
      }
      total += to_fixed(group_total), above += to_fixed(group_above);
    });
    // Even threads carry the total and odd ones the rest, so that one meeting sums both.
    const bool odd = threadIdx.x % 2;
    const uint64_t pair = (odd ? above : total) + __shfl_xor_sync(kAllLanes, odd ? total : above, 1);
    const uint64_t sum = team_.reduce<2>(pair, Sum());
    return {from_fixed(__shfl_sync(kAllLanes, sum, 0)), from_fixed(__shfl_sync(kAllLanes, sum, 1))};
  }

  __device__ __forceinline__ Ranked draw(const Law& law, uint64_t key) {
    Ranked best = ranked(law.perturbed(law.top, token(law.best), key), law.best);
    scan_scores(law, true, key, best, [&](Ranked next) { best = greater(best, next); });
    return reduce(best, Max());
  }

  // Each thread holds its best two, and reads its part of the row again only if both have been taken.
  __device__ __forceinline__ int rank(const Law& law, bool noisy, uint64_t key, int count) {
    Ranked first = 0, second = 0, taken = kSawNan;
    bool has_more = true;
    int listed = 0;
    for (; listed < count; ++listed) {
      if (!first && has_more) {
        scan_scores(law, noisy, key, second, [&](Ranked next) {
          if (next < taken) second = greater(second, lesser(first, next)), first = greater(first, next);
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
    scan_logits([&](int first, const Values& logits) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) count += ranked(logits[i], first + i) > own;
    });
    return int(reduce(count, Sum()));
  }

 protected:
  // Weights are at most 1 and a row has at most 2^22, so a sum stays under 2^61.
  __device__ static uint64_t to_fixed(float weight) { return uint64_t(weight * 0x1p38f + 0.5f); }
  __device__ static double from_fixed(uint64_t sum) { return double(sum) * 0x1p-38; }

  template <class Join>
  __device__ __forceinline__ uint64_t reduce(uint64_t value, Join join) {
    return team_.reduce<1>(value, join);
  }

  // Runs `fetch(first column)` for kDepth of this thread's groups before it gives any of them to `use`.
  template <int kDepth, class Fetch, class Use>
  __device__ __forceinline__ void scan(Fetch fetch, Use use) const {
    constexpr int kStep = kTeamThreads * kGroup;
    const int share = (sampler_.columns + team_.size() * kGroup - 1) / (team_.size() * kGroup) * kGroup;
    const int end = lesser(sampler_.columns, (team_.rank() + 1) * share);
#pragma unroll 1
    for (int first = team_.rank() * share + threadIdx.x * kGroup; first < end; first += kDepth * kStep) {
      decltype(fetch(0)) fetched[kDepth] = {};
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (first + i * kStep < end) fetched[i] = fetch(first + i * kStep);
      }
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (first + i * kStep < end) use(first + i * kStep, fetched[i]);
      }
    }
  }

  __device__ __forceinline__ RawGroup fetch_logits(int first) const {
    return load_group(sampler_.logits(row_), sampler_.logits.type, sampler_.columns, first, -INFINITY);
  }

  // Forbidden tokens become -inf, but a NaN stays: it marks the whole row.
  __device__ __forceinline__ void decode_logits(int first, const RawGroup& raw, Values& logits) const {
    raw.decode(sampler_.logits.type, logits);
    if (kExtra == Extra::token_ids || sampler_.allowed) {
      const uint32_t bits = kExtra == Extra::token_ids ? 0 : bits_at(sampler_.allowed, row_).from(first);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        const bool allowed = kExtra == Extra::token_ids ? is_allowed(first + i) : bits >> i & 1;
        if (!allowed && logits[i] == logits[i]) logits[i] = -INFINITY;
      }
    }
    if (kExtra == Extra::edits && is_edited_) {
      for_each_bit(shared_.edits.marked(sampler_, first),
                   [&](int i) { put(logits, i, shared_.edits.apply(sampler_, first + i, pick(logits, i))); });
    }
  }

  const Sampler& sampler_;
  Shared& shared_;

 private:
  __device__ __forceinline__ bool is_allowed(int column) const {
    return token(column) >= 0 && bits_at(sampler_.allowed, row_).has(token(column));
  }

  template <class Use>
  __device__ __forceinline__ void scan_logits(Use use) const {
    scan<kExtra == Extra::none ? 4 : 2>([&](int first) { return fetch_logits(first); },
                                        [&](int first, const RawGroup& raw) {
                                          Values logits;
                                          decode_logits(first, raw, logits);
                                          use(first, logits);
                                        });
  }

  // Gives `use` every score that may pass `to_beat`: the log-weight plus noise, or else the logit.
  template <class Use>
  __device__ __forceinline__ void scan_scores(const Law& law, bool noisy, uint64_t key, const Ranked& to_beat,
                                              Use use) const {
    scan_logits([&](int first, const Values& logits) {
      const float least = score_of(to_beat);
      unsigned hopeful = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        const float pattern =
            float(bit_cast<int32_t>(float(int32_t(token_bits(key, uint32_t(token(first + i))) >> 1))));
        const float bound = noisy ? law.log_weight(logits[i]) + gumbel_bound(pattern) : logits[i];
        hopeful |= unsigned(logits[i] >= law.floor && bound >= least) << i;
      }
      for_each_bit(hopeful, [&](int i) {
        use(ranked(noisy ? law.perturbed(pick(logits, i), token(first + i), key) : pick(logits, i), first + i));
      });
    });
  }

  // The logit at which, going down from the top, the count reaches k, or (k = 0) the mass reaches top_p of the whole.
  // A radix selection, four bits a pass, over only the bits that the logits have.
  __device__ __forceinline__ float select(const Law& law, int k, float top_p) {
    const Dtype type = is_edited_ ? Dtype::float32 : sampler_.logits.type;
    const int last_shift = type == Dtype::bfloat16 ? 16 : type == Dtype::float16 ? 12 : 0;
    uint64_t wanted = k;
    uint32_t edge = 0;
#pragma unroll 1
    for (int shift = 28; shift >= last_shift; shift -= 4) {
#pragma unroll
      for (int bin = 0; bin < kBins; ++bin) shared_.bins[bin][threadIdx.x] = 0;
      scan_logits([&](int, const Values& logits) {
#pragma unroll
        for (int i = 0; i < kGroup; ++i) {
          const uint32_t bin = (order_key(logits[i]) ^ edge) >> shift;
          if (bin < kBins && logits[i] >= law.floor) {
            shared_.bins[bin][threadIdx.x] += k ? 1 : to_fixed(law.weight(logits[i]));
          }
        }
      });
      __syncthreads();
      uint64_t in_bin = 0;
#pragma unroll
      for (int i = 0; i < kBins; ++i) in_bin += shared_.bins[threadIdx.x % kBins][threadIdx.x / kBins * kBins + i];
      in_bin = team_.reduce<kBins>(in_bin, Sum());

      // Each half-warp now holds the histogram. Sum it from the top bin down.
      uint64_t from_top = in_bin;
#pragma unroll
      for (int distance = 1; distance < kBins; distance *= 2) {
        const uint64_t higher = __shfl_down_sync(kAllLanes, from_top, distance);
        if (threadIdx.x % kBins + distance < kBins) from_top += higher;
      }
      const uint64_t total = __shfl_sync(kAllLanes, from_top, 0);
      if (!k && shift == 28) wanted = greater<uint64_t>(1, uint64_t(ceil(double(top_p) * double(total))));
      if (total < wanted) return law.floor;
      const int chosen = 31 - __clz(__ballot_sync(kAllLanes, from_top >= wanted) & 0xffff);
      wanted -= __shfl_sync(kAllLanes, from_top - in_bin, chosen);
      edge |= uint32_t(chosen) << shift;
    }
    return from_order_key(edge);
  }

  Team team_;
  int row_ = 0;
  bool is_edited_ = false;
};

}  // namespace specops
