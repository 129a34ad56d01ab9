// The passes that siblings.h lists, on a GPU. A draft row is read in the order of the target's tokens.
#pragma once

#include "sampling/target.cuh"
#include "verify/residual.h"
#include "verify/verify.h"

namespace specops {

struct DraftShared {
  int32_t rejected[kMaxNodes];
  TokenIndex<kMaxSparseDrafts> sparse;
};

// By a whole team.
__device__ __forceinline__ void prefetch_row(const char* row, Dtype type, int size) {
  constexpr int kLine = 128;
  const int bytes = size * float_bytes(type), step = Team::size() * kTeamThreads * kLine;
#pragma unroll 1
  for (int at = (Team::rank() * kTeamThreads + threadIdx.x) * kLine; at < bytes; at += step)
    ptx::prefetch_to_l2(row + at);
}

// What a launch settles for its walks.
struct WalkPlan {
  Trial* trails;  // each block's own record of a traversal's way down
  int trail_length;
  int children_ahead;  // how many of a node's children have their rows prefetched

  __device__ Trial& trail(int depth) const { return trails[int64_t(blockIdx.x) * trail_length + depth]; }
};

template <Extra kExtra>
class GpuRows : public GpuTarget<kExtra, DraftShared> {
  using Target = GpuTarget<kExtra, DraftShared>;
  using Target::from_fixed;
  using Target::reduce;
  using Target::sampler_;
  using Target::shared_;
  using Target::slice_;
  using Target::to_fixed;

 public:
  __device__ __forceinline__ GpuRows(const Verify& args, const Slicing& slicing, const WalkPlan& plan)
      : Target(args.sampler, slicing), drafts_(args.drafts), plan_(plan) {}

  // Every warp searches for itself, which needs no barrier.
  template <class Test>
  __device__ __forceinline__ static int first_where(int from, int end, Test test) {
#pragma unroll 1
    for (; from < end; from += kWarp) {
      const int i = from + threadIdx.x % kWarp;
      const unsigned passed = __ballot_sync(kAllLanes, i < end && test(i));
      if (passed) return from + __ffs(passed) - 1;
    }
    return end;
  }

  // Starts the rows that may be read next on their way to the cache: the node's draft row, and its first children's.
  template <class Tree>
  __device__ __forceinline__ void look_ahead(const Tree& tree, int node) const {
    int children = plan_.children_ahead;
    if (!children) return;
    const int64_t row = tree.drawn ? tree.draft_row(node) : -1;
    if (row >= 0 && row < drafts_.row_count && tree.next_child(node, node) < tree.count) {
      prefetch_row(drafts_.values(tree.slot, row), drafts_.values.type, drafts_.width);
    }
#pragma unroll 1
    for (int from = node + 1; from < tree.count && children > 0; from += kWarp) {
      const int i = from + threadIdx.x % kWarp;
      for_each_bit(__ballot_sync(kAllLanes, i < tree.count && tree.parent(i) == node), [&](int lane) {
        if (children-- <= 0) return;
        prefetch_row(sampler_.logits(tree.begin + from + lane), sampler_.logits.type, sampler_.columns);
      });
    }
  }

  __device__ int rejected(int index) const { return shared_.later.rejected[index]; }
  __device__ void reject(int index, int token) {
    if (threadIdx.x == 0) shared_.later.rejected[index] = token;
    __syncthreads();
  }

  __device__ const Trial& recall(int depth) const { return plan_.trail(depth); }
  __device__ __forceinline__ void reopen(int, const Place& place, const Law&) { this->open(place); }
  __device__ __forceinline__ void remember(int depth, const Trial& trial) {
    if (threadIdx.x == 0) plan_.trail(depth) = trial;
    __syncthreads();
  }

  __device__ __forceinline__ void open_draft(int slot, int64_t row) {
    slot_ = slot, draft_row_ = int(row);
    this->drop_list();
    __syncthreads();  // the list, or the last node's rejections, may still be in use
    if (row < 0) return;
    if (!is_sparse()) return;
    shared_.later.sparse.clear();
    for (int i = threadIdx.x; i < drafts_.width; i += kTeamThreads) {
      const int64_t token = drafts_.tokens(slot, row, i);
      if (sampler_.is_token(token)) shared_.later.sparse.add(i, int(token));
    }
    __syncthreads();
  }

  __device__ __forceinline__ float drafted(const DraftLaw& law, int token) const {
    if (draft_row_ < 0) return 0;
    if (is_sparse()) return sparse_weight(drafts_, slot_, draft_row_, token);
    const int64_t column = drafts_.columns ? drafts_.columns(token) : token;
    if (column < 0 || column >= drafts_.width || !(allowed_from(token) & 1)) return 0;
    return law.weight(load_float(values(), drafts_.values.type, column));
  }

  __device__ __forceinline__ float draft_top(float floor) {
    float top = -INFINITY;
    scan_drafts(0, [&](const Values& logits) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        if (logits[i] >= floor && logits[i] <= FLT_MAX) top = fmaxf(top, logits[i]);
      }
    });
    return from_order_key(uint32_t(reduce(order_key(top), Max())));
  }

  // Draft weights have no known size. Unless their sum is near enough to 1, their largest sets the fixed point.
  __device__ __forceinline__ double draft_mass(const Residual& left) {
    constexpr float kLeastSum = 0.125f, kMostSum = 8;
    float root = 1;  // of 1 / the largest, which itself can overflow
#pragma unroll 1
    for (bool is_scaled = drafts_.are_logits && !left.rejected;; is_scaled = true) {
      float top = 0;
      uint64_t total = 0;
      scan_drafts(left.rejected, [&](Values& drafts) {
        weigh(left.draft, drafts);
        float sum = 0;
#pragma unroll
        for (int i = 0; i < kGroup; ++i) sum += drafts[i] * root;
        top = fmaxf(top, max_of(drafts)), total += to_fixed(fminf(sum * root, 2 * kMostSum));
      });
      const double sum = from_fixed(reduce(total, Sum()));
      if (is_scaled) return sum / (double(root) * root);
      if (sum >= kLeastSum && sum <= kMostSum) return sum;
      top = bit_cast<float>(uint32_t(reduce(bit_cast<uint32_t>(top), Max())));
      if (top == 0) return 0;
      root = 1 / sqrtf(top);
    }
  }

  __device__ __forceinline__ double residual_mass(const Residual& left) {
    uint64_t total = 0;
    scan_residual(left, [&](int, const Values& weights) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) sum += weights[i];
      total += to_fixed(sum);
    });
    return from_fixed(reduce(total, Sum()));
  }

  // Among the `kept` tokens.
  __device__ __forceinline__ Ranked draw_residual(const Residual& left, uint64_t key, TokenBits kept = {}) {
    Ranked best = 0;
    // log(weight) + noise can reach a score only if weight / bits reaches its ratio.
    const auto ratio_of = [](float score) { return ptx::rough_exp2(score * 1.44269504f - 32.002f); };
    float ratio = ratio_of(this->reached_in_warp(least_score(left, key, kept, this->own_best()), 1)), weight = 0;
    int token = -1;
    const auto settle = [&] {
      if (token < 0) return;
      best = greater(best, perturbed_weight(weight, token, key)), ratio = fmaxf(ratio, ratio_of(score_of(best)));
    };
    scan_residual(left, [&](int first, const Values& weights) {
      Values margins;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) margins[i] = weights[i] - ratio * float(token_bits(key, uint32_t(first ^ i)));
      if (max_of(margins) <= 0) return;
      unsigned hopeful = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) hopeful |= unsigned(margins[i] > 0) << i;
      for_each_bit(hopeful & kept.from(first), [&](int i) { settle(), weight = pick(weights, i), token = first + i; });
    });
    settle();
    return reduce(best, Max());
  }

 private:
  // At most a token's score in draw_residual, however that rounds its weight.
  __device__ __forceinline__ float least_score(const Residual& left, uint64_t key, TokenBits kept, int token) const {
    const float logit = this->logit(token);
    const float weight = left.weight(logit, drafted(left.draft, token)) - 1e-4f * left.law.weight(logit);
    if (!(weight > 0) || !kept.has(token) || rejected_bits(left.rejected, token) & 1) return -INFINITY;
    return ptx::rough_log2(weight) * 0.69314718f + least_gumbel(token_bits(key, uint32_t(token)));
  }

  __device__ bool is_sparse() const { return bool(drafts_.tokens); }
  __device__ const char* values() const { return drafts_.values(slot_, draft_row_); }

  __device__ __forceinline__ unsigned allowed_from(int token) const {
    return draft_row_ >= 0 ? drafts_.allowed_at(slot_, draft_row_).from(token) : ~0u;
  }

  __device__ static const auto& sparse() { return shared_memory<typename Target::Shared>().later.sparse; }

  // A sparse row may list a token twice. The sum is a double so that their order does not matter.
  __device__ __forceinline__ static float sparse_weight(const Drafts& drafts, int slot, int row, int token) {
    double sum = 0;
    sparse().for_each_near(token, [&](int entry) {
      if (drafts.tokens(slot, row, entry) != token) return;
      sum += DraftLaw{}.weight(load_float(drafts.values(slot, row), drafts.values.type, entry));
    });
    return fminf(float(sum), FLT_MAX);
  }

  // A group of a row that is sparse, mapped or unaligned. Called, not inlined, as every pass has it.
  __device__ __noinline__ static RawGroup gather_drafts(const Drafts& drafts, int vocabulary, int slot, int row,
                                                        int first) {
    if (!drafts.tokens) {
      return gather_group(drafts.values(slot, row), drafts.values.type, drafts.width, -INFINITY, [&](int i) {
        return first + i >= vocabulary ? -1 : drafts.columns ? drafts.columns(first + i) : first + i;
      });
    }
    Values weights = {};
    sparse().for_each_near(first, [&](int entry) {
      const int token = int(drafts.tokens(slot, row, entry));
      if (unsigned(token - first) < kGroup) put(weights, token - first, sparse_weight(drafts, slot, row, token));
    });
    return RawGroup::of(weights);
  }

  // The tokens under this one can be loaded as whole groups.
  __device__ __forceinline__ int whole_end() const {
    if (draft_row_ < 0 || is_sparse() || drafts_.columns || !aligned_to(values(), 16)) return 0;
    return lesser(sampler_.vocabulary, drafts_.width) / kGroup * kGroup;
  }

  __device__ __forceinline__ RawGroup fetch_drafts(const char* row, int whole, int first) const {
    if (__builtin_expect(first < whole, true)) return load_whole_group(row, drafts_.values.type, first);
    if (draft_row_ < 0 || first >= sampler_.vocabulary) return {};
    return gather_drafts(drafts_, sampler_.vocabulary, slot_, draft_row_, first);
  }

  __device__ __forceinline__ unsigned rejected_bits(int count, int first) const {
    unsigned bits = 0;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const unsigned at = rejected(i) - first;
      if (at < kGroup) bits |= 1u << at;
    }
    return bits;
  }

  __device__ __forceinline__ static void replace(Values& values, unsigned bits, float value) {
    if (__builtin_expect(!(bits & 0xff), true)) return;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) values[i] = bits >> i & 1 ? value : values[i];
  }

  // Asks once for the group whether the row holds weights or logits.
  __device__ __forceinline__ static void weigh(const DraftLaw& law, Values& drafts) {
    if (law.scale == 0) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) drafts[i] = DraftLaw{}.weight(drafts[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) drafts[i] = law.weight(drafts[i]);
    }
  }

  // Calls `use(stored values)` for each of this thread's groups. Forbidden tokens, and the first `rejected`, have -inf.
  template <class Use>
  __device__ __forceinline__ void scan_drafts(int rejected, Use use) const {
    constexpr int kInFlight = 4;
    const char* const row = values();
    const Dtype type = drafts_.values.type;
    const int whole = whole_end(), step = slice_.step();
    int first = slice_.start();
    Values drafts;
#pragma unroll 1
    while (first < whole && !rejected && !drafts_.allowed) {
      RawGroup groups[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        groups[i] = load_whole_group(row, type, lesser(first + i * step, whole - kGroup));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first < whole) groups[i].decode(type, drafts), use(drafts), first += step;
      }
    }
#pragma unroll 1
    for (; first < sampler_.vocabulary; first += step) {
      fetch_drafts(row, whole, first).decode(type, drafts);
      replace(drafts, rejected_bits(rejected, first) | ~allowed_from(first), -INFINITY);
      use(drafts);
    }
  }

  template <class Use>
  __device__ __forceinline__ void scan_residual(const Residual& left, Use use) const {
    const char* const row = values();
    const int whole = whole_end();
    slice_.scan([&](int first, Values& weights) {
      Values drafts;
      fetch_drafts(row, whole, first).decode(drafts_.values.type, drafts);
      if (drafts_.allowed) replace(drafts, ~allowed_from(first), -INFINITY);
      weigh(left.draft, drafts);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) weights[i] = left.weight(weights[i], drafts[i]);
      replace(weights, rejected_bits(left.rejected, first), 0);
      use(first, weights);
    });
  }

  const Drafts& drafts_;
  const WalkPlan& plan_;
  int slot_ = 0, draft_row_ = -1;
};

}  // namespace specops
