// The passes that walk.h needs, on a GPU. A team of blocks shares each row, a thread taking eight tokens at a time.
// Masses are summed in fixed point, so a request's tokens do not depend on the team's size, hence on its neighbours.
#pragma once

#include "common/groups.cuh"
#include "common/team.cuh"
#include "verify/law.h"

namespace specops {

constexpr int kBins = kMaxColumns;

struct RowsShared {
  TeamShared team;
  union {
    uint64_t bins[kBins][kTeamThreads + 1];  // a private histogram a thread: no atomics, and no bank conflicts
    int32_t rejected[kMaxNodes];             // filled only after the node's floors are found
  };
};

class GpuRows {
 public:
  __device__ GpuRows(const Verify& args, Team& team, RowsShared& shared) : args_(args), team_(team), shared_(shared) {}

  // Every warp searches for itself, which needs no barrier.
  template <class Test>
  __device__ __forceinline__ static int first_where(int from, int end, Test test) {
    for (; from < end; from += kWarp) {
      const int i = from + threadIdx.x % kWarp;
      const unsigned passed = __ballot_sync(kAllLanes, i < end && test(i));
      if (passed) return from + __ffs(passed) - 1;
    }
    return end;
  }

  __device__ bool writes() const { return team_.rank() == 0 && threadIdx.x == 0; }
  __device__ int rejected(int index) const { return shared_.rejected[index]; }
  __device__ void reject(int index, int token) {
    if (threadIdx.x == 0) shared_.rejected[index] = token;
    __syncthreads();
  }

  __device__ __forceinline__ Ranked peak(int64_t row) {
    float top = -INFINITY;
    int best = -1;
    bool nan = false;
    scan_logits(row, [&](int first, const Values& logits) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        nan |= logits[i] != logits[i];
        if (logits[i] > top) top = logits[i], best = first + i;
      }
    });
    return team_.reduce<1>(nan ? kSawNan : best < 0 ? 0 : ranked(top, best), Max());
  }

  __device__ __forceinline__ float kth_largest(const Law& law, int k) { return select(law, k, 0); }
  __device__ __forceinline__ float nucleus_floor(const Law& law, float top_p) { return select(law, 0, top_p); }

  __device__ __forceinline__ bool is_in_nucleus(const Law& law, float logit, float top_p) {
    return mass(law, logit).is_within(top_p);
  }

  __device__ __forceinline__ Mass mass(const Law& law, float pivot) {
    uint64_t total = 0, above = 0;
    scan_logits(law.row, [&](int, const Values& logits) {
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
    Ranked best = law.perturbed(law.top, law.best, key);
    scan_logits(law.row, [&](int first, const Values& logits) {
      const float to_beat = score_of(best);
      unsigned hopeful = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        const float pattern = float(bit_cast<int32_t>(float(int32_t(token_bits(key, uint32_t(first + i)) >> 1))));
        hopeful |= unsigned(logits[i] >= law.floor && law.log_weight(logits[i]) + gumbel_bound(pattern) >= to_beat)
                   << i;
      }
      for (; hopeful; hopeful &= hopeful - 1) {
        const int i = __ffs(hopeful) - 1;
        best = greater(best, law.perturbed(pick(logits, i), first + i, key));
      }
    });
    return team_.reduce<1>(best, Max());
  }

  // Draft weights have no known size, so their largest sets the fixed point.
  __device__ __forceinline__ double draft_mass(const Residual& residual) {
    float top = 0;
    scan_drafts(residual, [&](const Values& drafts) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) top = fmaxf(top, drafts[i]);
    });
    top = bit_cast<float>(uint32_t(team_.reduce<1>(bit_cast<uint32_t>(top), Max())));
    if (top == 0) return 0;
    const float root = 1 / sqrtf(top);  // 1 / top itself can overflow
    uint64_t total = 0;
    scan_drafts(residual, [&](const Values& drafts) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) sum += drafts[i] * root;
      total += to_fixed(sum * root);
    });
    return from_fixed(team_.reduce<1>(total, Sum())) / (double(root) * root);
  }

  __device__ __forceinline__ double residual_mass(const Residual& residual) {
    uint64_t total = 0;
    scan_residual(residual, [&](int, const Values& weights) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) sum += weights[i];
      total += to_fixed(sum);
    });
    return from_fixed(team_.reduce<1>(total, Sum()));
  }

  __device__ __forceinline__ Ranked draw_residual(const Residual& residual, uint64_t key) {
    Ranked best = 0;
    float ratio = 0;  // log(weight) + noise can reach the best score only if weight / bits reaches this
    scan_residual(residual, [&](int first, const Values& weights) {
      unsigned hopeful = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        hopeful |= unsigned(weights[i] > ratio * float(token_bits(key, uint32_t(first + i)))) << i;
      }
      for (; hopeful; hopeful &= hopeful - 1) {
        const int i = __ffs(hopeful) - 1;
        best = greater(best, perturbed_weight(pick(weights, i), first + i, key));
        ratio = expf(score_of(best)) * (0.999f * 0x1p-32f);
      }
    });
    return team_.reduce<1>(best, Max());
  }

 private:
  using Values = float[kGroup];

  // Weights are at most 1 and a row has at most 2^22, so a sum stays under 2^61.
  __device__ static uint64_t to_fixed(float weight) { return uint64_t(weight * 0x1p38f + 0.5f); }
  __device__ static double from_fixed(uint64_t sum) { return double(sum) * 0x1p-38; }

  // values[index], without moving the array out of registers.
  __device__ __forceinline__ static float pick(const Values& values, int index) {
    float value = values[0];
#pragma unroll
    for (int i = 1; i < kGroup; ++i) value = i == index ? values[i] : value;
    return value;
  }

  // Runs `fetch(first token)` for kDepth of this thread's groups before it gives any of them to `use`.
  template <int kDepth, class Fetch, class Use>
  __device__ __forceinline__ void scan(Fetch fetch, Use use) const {
    constexpr int kStep = kTeamThreads * kGroup;
    const int share = (args_.vocabulary + team_.size() * kGroup - 1) / (team_.size() * kGroup) * kGroup;
    const int end = lesser(args_.vocabulary, (team_.rank() + 1) * share);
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

  __device__ __forceinline__ RawGroup fetch_logits(int64_t row, int first) const {
    return load_group(args_.logits(row), args_.logits.type, args_.vocabulary, first, -INFINITY);
  }

  // Forbidden tokens become -inf, but a NaN stays: it marks the whole row.
  __device__ __forceinline__ void decode_logits(int64_t row, int first, const RawGroup& raw, Values& logits) const {
    raw.decode(args_.logits.type, logits);
    if (!args_.allowed) return;
    const uint32_t bits = uint32_t(args_.allowed(row, first / 32)) >> first % 32;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (!(bits >> i & 1) && logits[i] == logits[i]) logits[i] = -INFINITY;
    }
  }

  __device__ __forceinline__ RawGroup fetch_drafts(const Residual& residual, int first) const {
    const Dtype type = args_.draft_probs.type;
    if (!args_.draft_columns) {
      return load_group(residual.draft, type, lesser(args_.vocabulary, args_.draft_vocabulary), first, 0);
    }
    return gather_group(residual.draft, type, args_.draft_vocabulary, 0,
                        [&](int i) { return first + i < args_.vocabulary ? args_.draft_columns(first + i) : -1; });
  }

  __device__ __forceinline__ unsigned rejected_bits(const Residual& residual, int first) const {
    unsigned bits = 0;
#pragma unroll 1
    for (int i = 0; i < residual.rejected; ++i) {
      const unsigned at = shared_.rejected[i] - first;
      if (at < kGroup) bits |= 1u << at;
    }
    return bits;
  }

  template <class Use>
  __device__ __forceinline__ void scan_logits(int64_t row, Use use) const {
    scan<4>([&](int first) { return fetch_logits(row, first); },
            [&](int first, const RawGroup& raw) {
              Values logits;
              decode_logits(row, first, raw, logits);
              use(first, logits);
            });
  }

  template <class Use>
  __device__ __forceinline__ void scan_drafts(const Residual& residual, Use use) const {
    scan<2>([&](int first) { return fetch_drafts(residual, first); },
            [&](int first, const RawGroup& raw) {
              Values drafts;
              raw.decode(args_.draft_probs.type, drafts);
              const unsigned gone = rejected_bits(residual, first);
#pragma unroll
              for (int i = 0; i < kGroup; ++i) drafts[i] = gone >> i & 1 ? 0 : draft_weight(drafts[i]);
              use(drafts);
            });
  }

  template <class Use>
  __device__ __forceinline__ void scan_residual(const Residual& residual, Use use) const {
    struct Both {
      RawGroup logits, drafts;
    };
    scan<1>([&](int first) { return Both{fetch_logits(residual.law.row, first), fetch_drafts(residual, first)}; },
            [&](int first, const Both& raw) {
              Values weights, drafts;
              decode_logits(residual.law.row, first, raw.logits, weights);
              raw.drafts.decode(args_.draft_probs.type, drafts);
              const unsigned gone = rejected_bits(residual, first);
#pragma unroll
              for (int i = 0; i < kGroup; ++i) {
                weights[i] = gone >> i & 1 ? 0 : residual.weight(weights[i], draft_weight(drafts[i]));
              }
              use(first, weights);
            });
  }

  // The logit at which, going down from the top, the count reaches k, or (k = 0) the mass reaches top_p of the whole.
  // A radix selection, four bits a pass, over only the bits that the logits' type has.
  __device__ __forceinline__ float select(const Law& law, int k, float top_p) {
    const Dtype type = args_.logits.type;
    const int last_shift = type == Dtype::bfloat16 ? 16 : type == Dtype::float16 ? 12 : 0;
    uint64_t wanted = k;
    uint32_t edge = 0;
#pragma unroll 1
    for (int shift = 28; shift >= last_shift; shift -= 4) {
#pragma unroll
      for (int bin = 0; bin < kBins; ++bin) shared_.bins[bin][threadIdx.x] = 0;
      scan_logits(law.row, [&](int, const Values& logits) {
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

  const Verify& args_;
  Team& team_;
  RowsShared& shared_;
};

}  // namespace specops
