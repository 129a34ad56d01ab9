#include "candidates/candidates.h"
#include "common/batch_checks.h"
#include "common/call.h"
#include "sampling/sampler.h"

namespace specops {
namespace {

constexpr int64_t kMaxEntries = 1 << 30;  // of the whole batch; leaves kernels room to step past a 32-bit count

// Three dimensions of any strides, as rows of one value.
FloatRows strided_floats(const Tensor& tensor) {
  FloatRows rows = tensor.rows();
  rows.strides[2] = tensor.stride(2) * tensor.element_bytes();
  return rows;
}

struct TreeCall : Call {
  using Call::Call;

  int64_t requests = 0;

  void check_total(const char* what, int64_t each, int64_t most) const {
    if (each > most) refuse(op, what, " must be at most ", most, ", got ", each);
    if (each && requests > kMaxEntries / each) {
      refuse(op, "B times ", what, " must be at most ", kMaxEntries, ", got ", requests, " times ", each);
    }
  }

  // Gives the batch's budget, or 0 if it cannot bind.
  int64_t check_budgets(int64_t max_nodes, int64_t batch_budget) const {
    check_between("max_nodes", max_nodes, 1, kMaxNodes);
    check_total("max_nodes", max_nodes, kMaxNodes);
    if (batch_budget < 0) refuse(op, "batch_budget must be 0 (none) or more, got ", batch_budget);
    return batch_budget < requests * max_nodes ? batch_budget : 0;
  }

  template <class Args>
  void launch(const Args& args) const {
    if (on_gpu()) {
      const GpuScope gpu(op, device);
      if constexpr (kHasCuda) candidates_cuda(args, device, gpu.stream);
    } else {
      with_isa([&](auto isa) { CandidatesCpu<isa()>::run(args); });
    }
  }
};

// An op that starts with a batch of candidates.
struct CandidatesCall : TreeCall {
  using TreeCall::TreeCall;

  Tensor scores = tensor("scores");  // [B, M], as are the next two
  Tensor tokens = tensor("tokens");
  Tensor parents = tensor("parents");

  Candidates own_candidates() {
    requests = scores.has_shape({{"B"}, {"M"}}).has_size_between(1, "candidates", 1, kMaxCandidates).size(0);
    return candidates_of(scores, tokens, parents, {"M", scores.size(1)});
  }

  Candidates candidates_of(const Tensor& scores, const Tensor& tokens, const Tensor& parents, Dim count) const {
    const Dim batch{"B", requests};
    return {scores.has_shape({batch, count}).is_float().scalars(),
            tokens.has_shape({batch, count}).is_index().indices(),
            parents.has_shape({batch, count}).is_index().indices(), int(count.size)};
  }

  // Nodes that can never be kept may have any parent, so that padding needs only its score.
  void check_parents(ValueChecks& values, const Tensor& scores, const Tensor& parents) const {
    const Indices given = values.on_host(parents);
    const Scalars worth = values.floats_on_host(scores);
    for (int64_t request = 0; request < requests; ++request) {
      for (int64_t node = 0, count = scores.size(1); node < count; ++node) {
        const int64_t parent = given(request, node);
        if (uint64_t(parent) + 1 <= uint64_t(node)) [[likely]]  // from -1 to node - 1
          continue;
        if (!(worth(request, node) > -INFINITY)) continue;
        if (!(worth(request, 0) > -INFINITY)) break;
        refuse(op, parents.name(), "[", request, ", ", node, "] must be from -1 to ", node - 1, ", got ", parent);
      }
    }
  }

  // Results 0 to 2.
  NewCandidates new_candidates(int count) {
    return {result({requests, count}, Dtype::float32).data<float>(),
            result({requests, count}, Dtype::int64).data<int64_t>(),
            result({requests, count}, Dtype::int32).data<int32_t>(), count};
  }
};

struct TreeSelectOp : CandidatesCall {
  static constexpr const char* kName = "tree_select";
  using CandidatesCall::CandidatesCall;

  int64_t max_nodes = integer();
  int64_t batch_budget = integer();
  TreeSelect args{};

  void check() {
    args.from = own_candidates(), args.requests = requests;
    args.budget = check_budgets(max_nodes, batch_budget), args.max_nodes = int(max_nodes);
    if (ValueChecks values(op, device); values.wanted()) check_parents(values, scores, parents);
  }

  void place_results() {
    const int64_t rows = requests * max_nodes;
    args.tokens = result({rows}, Dtype::int64).data<int64_t>();
    args.parents = result({rows}, Dtype::int32).data<int32_t>();
    args.cu_nodes = result({requests + 1}, Dtype::int32).data<int32_t>();
    args.source = result({rows}, Dtype::int32).data<int32_t>();
  }

  void run() {
    const int64_t rows = requests * max_nodes;
    const Tensor kept = Tensor::empty({2, rows}, Dtype::int32, device);
    args.kept_keys = kept.data<uint32_t>(), args.kept_nodes = kept.data<int32_t>() + rows;
    launch(args);
  }
};

struct TreeGrowOp : CandidatesCall {
  static constexpr const char* kName = "tree_grow";
  using CandidatesCall::CandidatesCall;

  Tensor read = tensor("read");                  // [B, E]
  Tensor mask = tensor("mask");                  // [B * W, ceil(E / 32)]
  Tensor child_tokens = tensor("child_tokens");  // [B * W, k], as is the next
  Tensor child_logprobs = tensor("child_logprobs");
  int64_t width = integer();
  TreeGrow args{};

  void check() {
    args.from = own_candidates(), args.requests = requests;
    read.has_shape({{"B", requests}, {"E"}}).is_index().has_size_between(1, "nodes", 1, kMaxNodes);
    args.read = read.indices(), args.read_count = int(read.size(1));
    child_tokens.has_shape({{"B * W"}, {"k"}}).is_index().has_size_between(1, "children a row", 1, kMaxCandidates);
    const int64_t rows = child_tokens.size(0), level = rows / greater<int64_t>(requests, 1);
    if (rows != requests * level || (requests && (level < 1 || level > args.read_count))) {
      child_tokens.refuse("must have from 1 to E=", args.read_count, " rows for each of the ", requests,
                          " requests, got ", rows, " in all");
    }
    args.level = int(level), args.k = int(child_tokens.size(1)), args.child_tokens = child_tokens.indices();
    args.child_logprobs = child_logprobs.has_shape({{"B * W", rows}, {"k", args.k}}).is_float().scalars();
    mask.has_shape({{"B * W", rows}, {"ceil(E / 32)", ceil_div(args.read_count, 32)}}).has_type({Dtype::int32});
    args.mask = mask.indices();
    check_between("width", width, 0, kMaxNodes - args.read_count);
    check_total("E + width", args.read_count + (args.width = int(width)), kMaxNodes);
    check_total("M + W * k", args.from.count + level * args.k, kMaxCandidates);
    if (ValueChecks values(op, device); values.wanted()) check_values(values);
  }

  void check_values(ValueChecks& values) const {
    check_parents(values, scores, parents);
    const Indices nodes = values.on_host(read);
    for (int64_t request = 0; request < requests; ++request) {
      for (int slot = 0; slot < args.read_count; ++slot) {
        const int64_t node = nodes(request, slot);
        if (node >= -1 && node < args.from.count) continue;
        refuse(op, "read[", request, ", ", slot, "] must be from -1 to ", args.from.count - 1, ", got ", node);
      }
    }
  }

  void place_results() {
    const int64_t slots = args.read_count + width, rows = requests * width;
    args.grown = new_candidates(args.from.count + args.level * args.k);
    args.new_read = result({requests, slots}, Dtype::int32).data<int32_t>();
    args.new_mask = result({rows, ceil_div(slots, 32)}, Dtype::int32).data<uint32_t>();
    args.level_tokens = result({rows}, Dtype::int64).data<int64_t>();
    args.origins = result({rows}, Dtype::int32).data<int32_t>();
  }

  void run() { launch(args); }
};

struct TreeMergeOp : CandidatesCall {
  static constexpr const char* kName = "tree_merge";
  using CandidatesCall::CandidatesCall;

  Tensor other_scores = tensor("other_scores");  // [B, N], or without parents [B, S, L]; as is the next
  Tensor other_tokens = tensor("other_tokens");
  Tensor other_parents = optional_tensor("other_parents");  // [B, N]
  TreeMerge args{};

  void check() {
    args.first = own_candidates(), args.requests = requests;
    if (other_parents) {
      other_scores.has_shape({{"B", requests}, {"N"}});
      check_total("M + N", args.first.count + other_scores.size(1), kMaxCandidates);
      args.second = candidates_of(other_scores, other_tokens, other_parents, {"N", other_scores.size(1)});
    } else {
      check_sequences();
    }
    if (ValueChecks values(op, device); values.wanted()) {
      check_parents(values, scores, parents);
      if (other_parents) check_parents(values, other_scores, other_parents);
    }
  }

  void check_sequences() {
    other_scores.has_shape({{"B", requests}, {"S"}, {"L"}}).is_float();
    other_scores.has_size_between(1, "sequences", 0, kMaxCandidates).has_size_between(2, "tokens each", 0, kMaxNodes);
    const int64_t sequences = other_scores.size(1), length = other_scores.size(2);
    check_total("M + S * L", args.first.count + sequences * length, kMaxCandidates);
    args.second.tokens =
        other_tokens.has_shape({{"B", requests}, {"S", sequences}, {"L", length}}).is_index().indices();
    args.second.count = int(sequences * length), args.length = int(length);
    args.sequence_scores = strided_floats(other_scores);
  }

  void place_results() {
    args.merged = new_candidates(args.first.count + args.second.count);
    args.places = result({requests, args.merged.count}, Dtype::int32).data<int32_t>();
  }

  void run() {
    const int count = args.merged.count;
    for (args.slots = 4; args.slots < count + count / 2 + 1;) args.slots *= 2;
    launch(args);
  }
};

struct BlockTreeOp : TreeCall {
  static constexpr const char* kName = "block_tree";
  using TreeCall::TreeCall;

  Tensor roots = tensor("roots");    // [B]
  Tensor tokens = tensor("tokens");  // [B, L, K], as is the next
  Tensor logprobs = tensor("logprobs");
  int64_t max_nodes = integer();
  int64_t batch_budget = integer();
  int64_t max_children = integer();
  Tensor predecessors = optional_tensor("predecessors");  // [V, R], as is the next
  Tensor successors = optional_tensor("successors");
  Tensor gates = optional_tensor("gates");              // [B, L, R]
  Tensor temperature = optional_tensor("temperature");  // [B], as are the next two
  Tensor seeds = optional_tensor("seeds");
  Tensor positions = optional_tensor("positions");
  std::string drawn = text();
  bool packed = boolean();
  BlockTree args{};

  void check() {
    args.requests = requests = roots.has_shape({{"B"}}).is_index().size(0), args.roots = roots.indices();
    const Dim batch{"B", requests};
    tokens.has_shape({batch, {"L"}, {"K"}}).is_index().has_size_between(1, "positions", 1, kMaxBlockSide);
    args.tokens = tokens.has_size_between(2, "candidates a position", 1, kMaxBlockSide).indices();
    const Dim length{"L", tokens.size(1)};
    args.k = int(tokens.size(2));
    args.logprobs = strided_floats(logprobs.has_shape({batch, length, {"K", args.k}}).is_float());
    args.budget = check_budgets(max_nodes, batch_budget), args.max_nodes = int(max_nodes);
    if (max_children < 0) refuse(op, "max_children must be 0 (no limit) or more, got ", max_children);
    args.max_children = int(max_children ? lesser<int64_t>(max_children, args.k) : args.k);
    args.depths = int(lesser(length.size, greater<int64_t>(max_nodes - 1, 1)));
    check_neighbours(batch, length);
    check_sampling(batch);
    check_total("max_nodes * K", max_nodes * args.k, kMaxEntries);
    check_total(args.rank ? "L * K * K" : "L * K", length.size * args.k * (args.rank ? args.k : 1), kMaxEntries);
    if (ValueChecks values(op, device); values.wanted()) check_tokens(values);
  }

  void check_neighbours(Dim batch, Dim length) {
    args.vocabulary = kMaxVocabulary;
    if (!predecessors && !successors && !gates) return;
    for (const Tensor* table : {&predecessors, &successors}) {
      if (!*table) table->refuse("must be given for a score between neighbours, got None");
    }
    predecessors.has_shape({{"V"}, {"R"}}).is_float().has_size_between(0, "tokens", 1, kMaxVocabulary);
    args.predecessors = predecessors.has_size_between(1, "values a token", 1, kMaxRank).has_contiguous_rows().rows();
    args.vocabulary = int(predecessors.size(0)), args.rank = int(predecessors.size(1));
    successors.has_shape({{"V", args.vocabulary}, {"R", args.rank}}).has_type({predecessors.type()});
    args.successors = successors.has_contiguous_rows().rows();
    args.gates = gates.has_shape({batch, length, {"R", args.rank}}).is_float().has_contiguous_rows().rows();
  }

  void check_sampling(Dim batch) {
    args.temperature = temperature.has_shape({batch}).is_float().scalars();
    for (const Tensor* needed : {&seeds, &positions}) {
      if (temperature && !*needed) needed->refuse("must be given with temperature, got None");
    }
    args.seeds = seeds.has_shape({batch}).is_index().indices();
    args.positions = positions.has_shape({batch}).is_index().indices();
    args.draws = drawn == "without_replacement";
    if (!args.draws && drawn != "fixed")
      refuse(op, "drawn must be 'fixed' or 'without_replacement', got '", drawn, "'");
  }

  void check_tokens(ValueChecks& values) const {
    const Indices own_roots = values.on_host(roots), candidates = values.on_host(tokens);
    const FloatRows worth = strided_floats(values.readable(logprobs));
    for (int64_t request = 0; request < requests; ++request) {
      const int64_t root = own_roots(request);
      if (root >= args.vocabulary) refuse(op, "roots[", request, "] must be below ", args.vocabulary, ", got ", root);
      for (int64_t depth = 0; root >= 0 && depth < tokens.size(1); ++depth) {
        for (int column = 0; column < args.k; ++column) {
          const int64_t token = candidates(request, depth, column);
          if (token < args.vocabulary || !(load_float(worth(request, depth, column), worth.type, 0) > -INFINITY))
            continue;
          refuse(op, "tokens[", request, ", ", depth, ", ", column, "] must be below ", args.vocabulary, ", got ",
                 token);
        }
      }
    }
  }

  void place_results() {
    const int64_t rows = requests * max_nodes, draft_width = args.draws ? args.k : 0;
    args.out.tokens = result({rows}, Dtype::int64).data<int64_t>();
    args.out.parents = result({rows}, Dtype::int32).data<int32_t>();
    args.cu_nodes = result({requests + 1}, Dtype::int32).data<int32_t>();
    args.out.scores = result({rows}, Dtype::float32).data<float>();
    args.draft_tokens = result({rows, draft_width}, Dtype::int64).data<int64_t>();
    args.draft_probs = result({rows, draft_width}, Dtype::float32).data<float>();
  }

  void run() {
    const int64_t rows = requests * max_nodes, words = 1 + sizeof(GrownNode) / 4 + (args.draws ? args.k : 0);
    const Tensor grown = Tensor::empty({rows, words}, Dtype::int32, device);
    args.grown.keys = grown.data<uint32_t>();
    args.grown.nodes = reinterpret_cast<GrownNode*>(args.grown.keys + rows);
    args.grown.weights = reinterpret_cast<float*>(args.grown.nodes + rows);
    args.packed = packed;
    launch(args);
  }
};

const Define<TreeSelectOp> tree_select(
    "Tensor scores, Tensor tokens, Tensor parents, SymInt max_nodes, *, SymInt batch_budget=0",
    "(Tensor tokens, Tensor parents, Tensor cu_nodes, Tensor source)");

const Define<TreeGrowOp> tree_grow(
    "Tensor scores, Tensor tokens, Tensor parents, Tensor read, Tensor mask, Tensor child_tokens, "
    "Tensor child_logprobs, SymInt width",
    "(Tensor scores, Tensor tokens, Tensor parents, Tensor read, Tensor mask, Tensor level_tokens, Tensor origins)");

const Define<TreeMergeOp> tree_merge(
    "Tensor scores, Tensor tokens, Tensor parents, Tensor other_scores, Tensor other_tokens, "
    "Tensor? other_parents=None",
    "(Tensor scores, Tensor tokens, Tensor parents, Tensor places)");

const Define<BlockTreeOp> block_tree(
    "Tensor roots, Tensor tokens, Tensor logprobs, SymInt max_nodes, *, SymInt batch_budget=0, int max_children=0, "
    "Tensor? predecessors=None, Tensor? successors=None, Tensor? gates=None, Tensor? temperature=None, "
    "Tensor? seeds=None, Tensor? positions=None, str drawn=\"fixed\", bool packed=True",
    "(Tensor tokens, Tensor parents, Tensor cu_nodes, Tensor scores, Tensor draft_tokens, Tensor draft_probs)");

}  // namespace
}  // namespace specops
