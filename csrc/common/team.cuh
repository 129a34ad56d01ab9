// Reductions over a team: the blocks that share a row. That is a cluster, or before sm_90 one block. Everything reduced
// is an integer, so the result is the same however the row was shared out.
//
// A block stores into the others' shared memory, and waits on an mbarrier for their stores into its own. A cluster
// barrier would also cost a fence and the first-level cache. As each block waits for all that is sent to it, none is
// sent anything after its exit.
#pragma once

#include "common/cuda.cuh"
#include "common/ptx.cuh"

namespace specops {

constexpr int kTeamThreads = 256;
constexpr int kTeamWarps = kTeamThreads / kWarp;
constexpr int kTeamBlocksPerSm = 2;
constexpr int kMaxTeamSize = 16;  // sizes are powers of two

// 0 is the identity of both.
struct Sum {
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return a + b; }

  // In three pieces, each of whose sums fits a word.
  __device__ __forceinline__ static uint64_t over_warp(uint64_t value) {
    const auto piece = [&](int shift) {
      return uint64_t(__reduce_add_sync(kAllLanes, unsigned(value >> shift) & 0x3fffff)) << shift;
    };
    return piece(0) + piece(22) + piece(44);
  }
};

struct Max {
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return greater(a, b); }

  __device__ __forceinline__ static uint64_t over_warp(uint64_t value) {
    const unsigned high = __reduce_max_sync(kAllLanes, unsigned(value >> 32));
    return uint64_t(high) << 32 | __reduce_max_sync(kAllLanes, value >> 32 == high ? unsigned(value) : 0u);
  }
};

// Two buffers are used in turn. A thread that has had everyone's next message knows that they are done with the last.
struct TeamShared {
  alignas(16) uint64_t partials[2][2][kTeamWarps];
  uint64_t inboxes[2][kTeamThreads];
  uint64_t inbox_mbarriers[2], list_mbarrier;
};

// A kernel's shared memory starts with a TeamShared.
// Every call is made by all the threads of the team, or of the block if it stays in the block.
class Team {
 public:
  __device__ __forceinline__ Team() {
    if (size() == 1) return;
    if (threadIdx.x == 0) {
      ptx::init_mbarrier(&shared().inbox_mbarriers[0]);
      ptx::init_mbarrier(&shared().inbox_mbarriers[1]);
      ptx::init_mbarrier(&shared().list_mbarrier);
    }
    ptx::cluster_barrier();
  }

  __device__ __forceinline__ static unsigned size() { return ptx::cluster_size(); }
  __device__ __forceinline__ static unsigned rank() { return ptx::cluster_rank(); }
  __device__ __forceinline__ static unsigned index() { return blockIdx.x >> log_size(); }

  // One or two values at once.
  template <int kCount, class Join>
  __device__ __forceinline__ void reduce(uint64_t (&values)[kCount], Join join, bool stays_in_block) {
    Words<kCount> words;
    memcpy(words.values, values, sizeof values);
    words = reduce_words(*this, words, join, stays_in_block);
    memcpy(values, words.values, sizeof values);
    turns_ = (turns_ ^ kPartialsTurn) + (stays_in_block ? 0 : kExchange);
  }

  template <class Join>
  __device__ __forceinline__ uint64_t reduce(uint64_t value, Join join, bool stays_in_block) {
    uint64_t values[] = {value};
    reduce(values, join, stays_in_block);
    return values[0];
  }

  // Thread t gets the sum of the values of every block's thread t.
  __device__ __forceinline__ uint64_t sum_by_thread(uint64_t value) {
    return size() == 1 ? value : transpose(over_run(transpose(value), Sum()));
  }

  // Splits the team's threads into kTeamThreads parts. Thread t of every block gets the largest value of part t.
  __device__ __forceinline__ uint64_t max_by_part(uint64_t value) {
    return size() == 1 ? value : transpose(over_run(value, Max()));
  }

  // Appends the other blocks' lists to each block's own, unless the total, which it gives, would pass `capacity`.
  // Follows a __syncthreads.
  __device__ __forceinline__ int join_lists(uint64_t* list, int count, int capacity) {
    if (size() == 1) return count;
    const uint64_t* counts = exchange(count, size());
    const unsigned listed = lane() < size() ? unsigned(counts[lane()]) : 0u;
    const int total = __reduce_add_sync(kAllLanes, listed);
    const int before = __reduce_add_sync(kAllLanes, lane() < rank() ? listed : 0u);
    if (total > capacity) return total;
    const unsigned to = place_in_run();
    uint64_t* const theirs = list + before + (rank() < to ? counts[to] : 0);
#pragma unroll 1
    for (int i = threadIdx.x >> log_size(); to != rank() && i < count; i += kTeamThreads >> log_size()) {
      ptx::send(to, theirs + i, list[i], &shared().list_mbarrier);
    }
    receive(&shared().list_mbarrier, total - count, turns_ / kListTurn % 2);
    turns_ ^= kListTurn;
    return total;
  }

 private:
  // The bits of `turns_`, under a count of the exchanges.
  static constexpr unsigned kPartialsTurn = 1, kListTurn = 2, kExchange = 4;

  template <int kCount>
  struct Words {
    uint64_t values[kCount];
  };

  // Called, not inlined, as every pass ends in it. The caller moves its own team's turns on.
  template <int kCount, class Join>
  __device__ __noinline__ static Words<kCount> reduce_words(Team team, Words<kCount> words, Join, bool stays_in_block) {
    auto& values = words.values;
    auto& partials = shared().partials[team.turns_ / kPartialsTurn % 2];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = Join::over_warp(values[i]);
      if (lane() == 0) partials[i][threadIdx.x / kWarp] = values[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = Join::over_warp(lane() < kTeamWarps ? partials[i][lane()] : 0);
    if (stays_in_block || size() == 1) return words;
    const uint64_t* inbox = team.exchange(threadIdx.x < size() ? values[0] : values[kCount - 1], kCount * size());
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = Join::over_warp(lane() < size() ? inbox[i * size() + lane()] : 0);
    return words;
  }

  __device__ __forceinline__ static TeamShared& shared() { return shared_memory<TeamShared>(); }
  __device__ __forceinline__ static unsigned lane() { return threadIdx.x % kWarp; }
  __device__ __forceinline__ static unsigned log_size() { return 31 - __clz(size()); }

  // A run is as many neighbouring threads as the team has blocks.
  __device__ __forceinline__ static unsigned place_in_run() { return threadIdx.x & (size() - 1); }

  template <class Join>
  __device__ __forceinline__ static uint64_t over_run(uint64_t value, Join join) {
#pragma unroll 1
    for (unsigned distance = 1; distance < size(); distance *= 2) {
      value = join(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
  }

  // Each of the first `threads` threads sends its value: from place j of a run in block r, to place r of that run in
  // block j. Every thread must be done with the last inbox: in the senders' warps, or in all if only some warps send.
  __device__ __forceinline__ const uint64_t* exchange(uint64_t value, unsigned threads) {
    const unsigned turn = turns_ / kExchange % 2, parity = turns_ / kExchange / 2 % 2, to = place_in_run();
    uint64_t *inbox = shared().inboxes[turn], *mbarrier = &shared().inbox_mbarriers[turn];
    if (threadIdx.x < threads) ptx::send(to, inbox + (threadIdx.x - to + rank()), value, mbarrier);
    receive(mbarrier, threads, parity);
    turns_ += kExchange;
    return inbox;
  }

  __device__ __forceinline__ uint64_t transpose(uint64_t value) {
    __syncwarp();
    return exchange(value, kTeamThreads)[threadIdx.x];
  }

  __device__ __forceinline__ static void receive(uint64_t* mbarrier, unsigned values, unsigned parity) {
    if (threadIdx.x == 0) ptx::expect_bytes(mbarrier, values * sizeof(uint64_t));
    __syncwarp();
    ptx::wait_for_phase(mbarrier, parity);
  }

  unsigned turns_ = 0;
};

}  // namespace specops
