#include "candidates/rules.h"
#include "common/simd.h"
#include "common/threads.h"

namespace specops::SPECOPS_ISA {
namespace {

struct Thread {
  template <class Body>
  static void each(int count, Body body) {
    for (int i = 0; i < count; ++i) body(i);
  }

  template <class ParentOf, class Body>
  static void top_down(int count, ParentOf, Body body) {
    each(count, body);
  }

  template <class Test, class Body>
  static int in_order(int count, Test test, Body body) {
    int before = 0;
    for (int i = 0; i < count; ++i) {
      if (test(i)) body(i, before++);
    }
    return before;
  }

  static int count_over(const uint32_t* keys, int count, uint32_t key) {
    Ints counts{};
    int i = 0, total = 0;
    for (; i + kLanes <= count; i += kLanes) counts -= load<Words>(keys + i) > key;
    for (; i < count; ++i) total += keys[i] > key;
    for (int lane = 0; lane < kLanes; ++lane) total += counts[lane];
    return total;
  }

  // Bit by bit: counts in vectors cost less than a partition's mispredicted branches.
  static uint32_t edge_of_best(const uint32_t* keys, int count, int k) {
    uint32_t key = 0;
    for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
      const int reach = count_over(keys, count, (key | bit) - 1);
      key |= reach >= k ? bit : 0;
      if (reach == k) break;
    }
    return key;
  }

  static uint64_t claim(uint64_t* slot, uint64_t key) { return *slot ? *slot : *slot = key; }
  static void raise(uint32_t* word, uint32_t value) { *word = greater(*word, value); }
};

constexpr int64_t kNodesWorthThreads = 4096;

template <class Args>
void serve_all(const Args& args, int nodes) {
  share_tasks(args.requests, args.requests * nodes > kNodesWorthThreads, [&](TaskQueue& queue) {
    Thread thread;
    Buffer<uint32_t> scratch;
    for (int64_t request; queue.take(request);) serve(args, thread, request, scratch.reserve(args.scratch_words()));
  });
}

void tree_select(const TreeSelect& args) {
  serve_all(args, args.from.count);
  const int64_t parts = args.requests * args.max_nodes > kNodesWorthThreads ? thread_count() : 1;
  for_each_task(parts, true, [&](int64_t part) {
    Thread thread;
    Buffer<uint32_t> keys;
    const int64_t share = ceil_div(args.requests, parts), end = lesser(args.requests, (part + 1) * share);
    if (part == 0 || part * share < end) pack(args, thread, part * share, end, keys.reserve(args.max_nodes));
  });
}

}  // namespace
}  // namespace specops::SPECOPS_ISA

template <specops::Isa kIsa>
void specops::CandidatesCpu<kIsa>::run(const TreeSelect& args) {
  SPECOPS_ISA::tree_select(args);
}

template <specops::Isa kIsa>
void specops::CandidatesCpu<kIsa>::run(const TreeGrow& args) {
  SPECOPS_ISA::serve_all(args, args.grown.count);
}

template <specops::Isa kIsa>
void specops::CandidatesCpu<kIsa>::run(const TreeMerge& args) {
  SPECOPS_ISA::serve_all(args, args.merged.count);
}

template struct specops::CandidatesCpu<specops::Isa::SPECOPS_ISA>;
