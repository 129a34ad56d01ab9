#include "candidates/block_tree.h"
#include "common/convert.h"
#include "common/threads.h"

namespace specops::SPECOPS_ISA {
namespace {

struct Thread {
  template <class Body>
  static void each(int count, Body body) {
    for (int i = 0; i < count; ++i) body(i);
  }

  template <class Body>
  static void each(int rows, int columns, Body body) {
    for (int row = 0; row < rows; ++row) each(columns, [&](int column) { body(row, column); });
  }

  template <class ParentOf, class Body>
  static void top_down(int count, ParentOf, Body body) {
    each(count, body);
  }

  template <class ParentOf, class KeyOf>
  static void lower_keys(uint32_t* keys, int count, ParentOf parent_of, KeyOf key_of) {
    for (int i = 0; i < count; ++i) {
      const int parent = parent_of(i);
      keys[i] = lesser(parent > 0 ? keys[parent] : kRootKey, key_of(i, parent));
    }
  }

  template <class Test, class Body>
  static int in_order(int count, Test test, Body body) {
    int before = 0;
    for (int i = 0; i < count; ++i) {
      if (test(i)) body(i, before++);
    }
    return before;
  }

  __attribute__((noinline)) static int count_over(const uint32_t* keys, int count, uint32_t key) {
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

  static int best(const uint32_t* keys, int count) {
    uint32_t top = 0;
    for (int i = 0; i < count; ++i) top = greater(top, keys[i]);
    if (!top) return -1;
    int i = 0;
    while (i + kLanes <= count && !lane_bits(load<Words>(keys + i) == top)) i += kLanes;
    while (keys[i] != top) ++i;
    return i;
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

template <class Args>
void pack_all(const Args& args) {
  const int64_t parts = args.requests * args.max_nodes > kNodesWorthThreads ? thread_count() : 1;
  for_each_task(parts, true, [&](int64_t part) {
    Thread thread;
    Buffer<uint32_t> keys;
    const int64_t share = ceil_div(args.requests, parts), end = lesser(args.requests, (part + 1) * share);
    if (part == 0 || part * share < end) pack(args, thread, part * share, end, keys.reserve(args.max_nodes));
  });
}

// block_tree's rows, each made when it is first asked for: a tree reaches few of them.
class LazyRows {
 public:
  explicit LazyRows(const BlockTree& args)
      : args_(args),
        levels_(level_memory_.reserve(args.depths)),
        // A node may ask for one row as it is added, and for another once it is drawn.
        choices_(choice_memory_.reserve(lesser(args.row_count(), 2 * args.max_nodes) * args.k)),
        query_(args.rank + kLanes),
        gates_(args.rank + kLanes) {}

  void start(int64_t request) { request_ = request, opened_ = made_ = 0, rows_.assign(args_.row_count(), nullptr); }

  const Choice* row(int depth, int column) {
    const Choice*& row = rows_[args_.row_index(depth, column)];
    return row ? row : row = make_row(depth, column);
  }

 private:
  __attribute__((noinline)) const Choice* make_row(int depth, int column) {
    Thread thread;
    for (; opened_ <= depth; ++opened_) {
      for (int i = 0; args_.rank && i < args_.k; ++i) {
        const int token = greater(candidate_token(args_, request_, opened_, i), 0);
        prefetch(args_.successors(token), 0, args_.rank * float_bytes(args_.successors.type));
      }
      open_level(args_, thread, request_, opened_, levels_[opened_]);
    }
    float logits[kMaxBlockSide] = {};
    if (args_.rank) score_neighbours(depth, previous_token(args_, request_, depth, column), logits);
    LogSum sum;
    Choice* row = choices_ + made_++ * args_.k;
    sort_rows(thread, levels_[depth], args_.k, 1, logits, &sum, row);
    return row;
  }

  // Not inlined, as each copy has four unrolled loops.
  __attribute__((noinline)) void widen(const char* vector, Dtype type, float* to) const {
    read_row(vector, type, args_.rank, to);
  }

  void score_neighbours(int depth, int previous, float* scores) {
    const int rank = args_.rank, whole = rank / kLanes * kLanes;
    widen(args_.predecessors(previous), args_.predecessors.type, query_);
    if (args_.gates.data) {
      widen(args_.gates(request_, depth), args_.gates.type, gates_);
      for (int i = 0; i < rank; i += kLanes) store(query_ + i, load(query_ + i) * load(gates_ + i));
    }
    const auto successor = [&](int column) { return args_.successors(greater(levels_[depth].tokens[column], 0)); };
    with_dtype(args_.successors.type, [&](auto tag) {
      for (int first = 0; first < args_.k; first += 4) {
        const char* vectors[4];
        Floats sums[4] = {};
        for (int j = 0; j < 4; ++j) vectors[j] = successor(lesser(first + j, args_.k - 1));
        for (int i = 0; i < whole; i += kLanes) {
          SPECOPS_UNROLL for (int j = 0; j < 4; ++j) sums[j] += load(query_ + i) * load_floats<tag()>(vectors[j], i);
        }
        store(scores + first, lane_sums(sums));
      }
    });
    for (int column = 0; whole < rank && column < args_.k; ++column) {
      const char* vector = successor(column);
      for (int i = whole; i < rank; ++i) scores[column] += query_[i] * load_float(vector, args_.successors.type, i);
    }
  }

  const BlockTree& args_;
  Buffer<Level> level_memory_;
  Buffer<Choice> choice_memory_;
  Level* levels_;
  Choice* choices_;
  Scratch query_, gates_;
  std::vector<const Choice*> rows_;
  int64_t request_ = 0;
  int opened_ = 0, made_ = 0;
};

void grow_all(const BlockTree& args) {
  constexpr int64_t kChoicesWorthThreads = 1024;
  const int64_t choices = args.requests * lesser(args.row_count(), args.max_nodes) * args.k;
  share_tasks(args.requests, choices > kChoicesWorthThreads, [&](TaskQueue& queue) {
    Thread thread;
    LazyRows table(args);
    Buffer<uint32_t> scratch;
    for (int64_t request; queue.take(request);) {
      table.start(request);
      const Growth tree(scratch.reserve(args.scratch_words()), args.max_nodes);
      const int count = take_best_nodes(args, thread, table, request, tree);
      DrawnRow drawn;
      for (int parent = 0, end = args.draws_for(request) ? count : 0; parent < end; ++parent) {
        if (tree.children[parent]) draw_under(args, thread, table, request, tree, count, parent, drawn);
      }
      store_grown(args, thread, request, tree, count);
    }
  });
}

}  // namespace
}  // namespace specops::SPECOPS_ISA

template <specops::Isa kIsa>
void specops::CandidatesCpu<kIsa>::run(const TreeSelect& args) {
  SPECOPS_ISA::serve_all(args, args.from.count);
  SPECOPS_ISA::pack_all(args);
}

template <specops::Isa kIsa>
void specops::CandidatesCpu<kIsa>::run(const TreeGrow& args) {
  SPECOPS_ISA::serve_all(args, args.grown.count);
}

template <specops::Isa kIsa>
void specops::CandidatesCpu<kIsa>::run(const TreeMerge& args) {
  SPECOPS_ISA::serve_all(args, args.merged.count);
}

template <specops::Isa kIsa>
void specops::CandidatesCpu<kIsa>::run(const BlockTree& args) {
  SPECOPS_ISA::grow_all(args);
  SPECOPS_ISA::pack_all(args);
}

template struct specops::CandidatesCpu<specops::Isa::SPECOPS_ISA>;
