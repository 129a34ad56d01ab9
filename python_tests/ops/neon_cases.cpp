// Calls the NEON kernels without torch, so that they can run under an emulator. Prints every argument and result for
// test_neon.py to check: a line of JSON, followed for a tensor by its bytes.
#include <cstdio>
#include <random>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "attention/attention.h"
#include "candidates/candidates.h"
#include "common/threads.h"
#include "conv/conv.h"
#include "experts/experts.h"
#include "kv_cache/kv_cache.h"
#include "linear/linear.h"
#include "lm_head/lm_head.h"
#include "loss/loss.h"
#include "mass/mass.h"
#include "merge/merge.h"
#include "quantized/quantized.h"
#include "recurrent/recurrent.h"
#include "relaxed/relaxed.h"
#include "sampling/sampling.h"
#include "tree/tree.h"
#include "verify/verify.h"
#include "weights/weights.h"

namespace specops {

int thread_count() { return 2; }
bool streams_to_first_level() { return false; }

bool byte_dots = true;
bool has_byte_dots() { return byte_dots; }

void run_on_threads(int, void (*work)(void*), void* context) {
  std::thread other(work, context);
  work(context);
  other.join();
}

namespace {

std::mt19937 generator;

struct Array {
  std::string type;
  int64_t element;
  std::vector<int64_t> shape;
  Dtype dtype = Dtype::float32;
  std::vector<char> bytes = std::vector<char>(stride(-1));

  int64_t stride(int dim) const {
    int64_t size = element;
    for (size_t i = dim + 1; i < shape.size(); ++i) size *= shape[i];
    return size;
  }
  template <class T = char>
  T* data() {
    return reinterpret_cast<T*>(bytes.data());
  }
  FloatRows rows() { return {data(), {stride(0), stride(1), stride(2)}, dtype}; }
  Scalars scalars() { return {data(), {stride(0) / element, 1}, dtype}; }
  Strided strided() {
    Strided view{data(), {0, 0, 0, 0}, dtype};
    for (size_t dim = 0; dim < shape.size(); ++dim) view.strides[dim] = stride(int(dim)) / element;
    return view;
  }
  Indices indices() { return {data(), {stride(0) / element, 1}, element == 8, true}; }

  // `role` is "argument", "result", or "changed" for an argument after the call.
  Array& print(const char* name, const char* role = "argument") {
    printf(R"({"role": "%s", "name": "%s", "dtype": "%s", "shape": [)", role, name, type.c_str());
    for (size_t i = 0; i < shape.size(); ++i) printf("%s%ld", i ? ", " : "", shape[i]);
    printf("]}\n");
    fwrite(bytes.data(), 1, bytes.size(), stdout);
    return *this;
  }
};

Array floats(Dtype dtype, std::vector<int64_t> shape, float least = -2, float most = 2) {
  const char* name = dtype == Dtype::float32    ? "float32"
                     : dtype == Dtype::bfloat16 ? "bfloat16"
                     : dtype == Dtype::float16  ? "float16"
                                                : "float8_e4m3fn";
  Array array{name, float_bytes(dtype), shape, dtype};
  const Dtype stored = dtype == Dtype::int8 ? Dtype::float8 : dtype;  // any bytes will do
  std::uniform_real_distribution<float> values(least, most);
  for (int64_t i = 0; i < array.stride(-1) / array.element; ++i)
    store_float(array.data(), stored, i, values(generator));
  return array;
}

template <class Value>
Array ints(std::vector<int64_t> shape, Value value) {
  Array array{"int32", 4, shape};
  for (int i = 0; i < array.stride(-1) / 4; ++i) array.data<int32_t>()[i] = int32_t(value(i));
  return array;
}

Array zeros(std::vector<int64_t> shape) { return {"int32", 4, shape}; }

void option(const char* name, const std::string& json) {
  printf("{\"role\": \"option\", \"name\": \"%s\", \"value\": %s}\n", name, json.c_str());
}

void finish(const char* op) { printf("{\"role\": \"call\", \"name\": \"%s\"}\n", op); }

void linear_case(Dtype type, int rows) {
  constexpr int kInputs = 203, kOutputs = 77;
  Array x = floats(Dtype::float32, {rows, kInputs}).print("x"), bias = floats(type, {kOutputs}).print("bias");
  Array weight = floats(type, {kOutputs, kInputs}).print("weight"), out = floats(Dtype::float32, {rows, kOutputs});
  std::vector<const float*> pointers;
  for (int row = 0; row < rows; ++row) pointers.push_back(x.data<float>() + row * kInputs);
  linear_cpu<Isa::neon>(
      {pointers.data(), weight.rows(), false, bias.scalars(), out.data<float>(), rows, kInputs, kOutputs});
  out.print("out", "result");
  finish("linear");
}

void experts_case(Dtype type, int tokens) {
  constexpr int kExperts = 5, kChoices = 2, kInputs = 75, kOutputs = 37;
  Array x = floats(Dtype::float32, {tokens, kInputs}).print("x"),
        bias = floats(type, {kExperts, kOutputs}).print("bias");
  Array weight = floats(type, {kExperts, kOutputs, kInputs}).print("weight");
  Array chosen = ints({tokens, kChoices}, [](int i) { return i * i % kExperts; }).print("experts");
  Array out = floats(Dtype::float32, {tokens, kChoices, kOutputs});
  const ExpertWeights weights{weight.rows(), false, kExperts, kInputs, kOutputs};
  expert_linear_cpu<Isa::neon>(
      {x.data<float>(), {kInputs, 0}, chosen.indices(), weights, bias.scalars(), out.data<float>(), tokens, kChoices});
  out.print("out", "result");
  finish("expert_linear");
}

// A weight is rounded, and then meets some rows.
void weights_case(int bits, int rows) {
  constexpr int kInputs = 75, kOutputs = 37, kGroups = 3;
  Array weight = floats(Dtype::float32, {kOutputs, kInputs}),
        rounded{"int8", 1, {kOutputs, kGroups, group_bytes(bits)}};
  const QuantizedWeight quantized{rounded.data(), bits, kOutputs, kGroups};
  const std::vector<float> importance(kGroups * kGroupInputs, 1);
  quantize_weight_cpu<Isa::neon>({weight.print("weight").rows(), kInputs, quantized, importance.data()});
  option("bits", std::to_string(bits)), rounded.print("out", "result");
  finish("quantize_weight");

  Array x = floats(Dtype::float32, {rows, kInputs}).print("x"), out = floats(Dtype::float32, {rows, kOutputs});
  std::vector<const float*> pointers;
  for (int row = 0; row < rows; ++row) pointers.push_back(x.data<float>() + row * kInputs);
  const QuantizedProduct product{quantized, {}, out.data<float>()};
  quantized_linear_cpu<Isa::neon>({pointers.data(), rows, kInputs, &product, 1});
  rounded.print("weight"), out.print("out", "result");
  finish("linear");
}

void merge_case(Dtype type) {
  constexpr int kRows = 3, kHeads = 6, kDim = 42;
  Array part = floats(type, {kRows, kHeads, kDim}).print("outs"), out = floats(type, part.shape);
  Array log_sum = floats(Dtype::float32, {kRows, kHeads}).print("lses"), lse = floats(Dtype::float32, log_sum.shape);
  Array other = floats(type, part.shape).print("outs"), other_sum = floats(Dtype::float32, lse.shape).print("lses");
  const auto view = [](Array& values, Array& logs) {
    return AttentionPart{values.data(), logs.data<float>(), {values.stride(0), values.stride(1)}, {kHeads, 1}};
  };
  merge_attention_cpu<Isa::neon>(
      {{view(part, log_sum), view(other, other_sum)}, 2, kHeads, kDim, kRows, out.rows(), lse.data<float>()});
  out.print("out", "result"), lse.print("lse", "result");
  finish("merge_attention");
}

// The head is the identity, so the hidden states are the logits, and their gradient is the kernel's.
void loss_case(Dtype type, LossKind kind, const std::string& name) {
  constexpr int kRows = 3, kColumns = 533;
  const int k = kind == LossKind::top_k ? 10 : 0;
  Array logits = floats(Dtype::float32, {kRows, kColumns}, -6, 6).print("hidden");
  Array target = floats(type, logits.shape, -6, 6).print("target"), loss = floats(Dtype::float32, {kRows});
  Array summary = floats(Dtype::float32, {kRows, kLossSummaryFloats + 2 * k});
  const LossRows args{logits.rows(), target.rows(), summary.rows(), kRows, kColumns, kind, k, 0.5f, {}, 0};
  loss_summaries_cpu<Isa::neon>(args), loss_slopes_cpu<Isa::neon>(args);
  for (int row = 0; row < kRows; ++row) loss.data<float>()[row] = load_float(summary.rows()(row), Dtype::float32, 0);
  option("kind", '"' + name + '"'), option("temperature", "0.5");
  loss.print("loss", "result"), logits.print("hidden", "result");
  finish("distill_loss");
}

// Two groups are quantised, and a node sees one and the others both.
void quantized_case(Dtype type, int nodes, int bits) {
  constexpr int kDim = 48, kWords = 66 * kDim + 256;
  Array cache = floats(type, {2, kGroupTokens, 1, kDim}).print("k_cache").print("v_cache");
  Array stored = zeros({2, 1, kWords}).print("planes"), pages = ints({2}, [](int i) { return 1 - i; }).print("targets");
  Array sources = ints({2, 1}, [](int i) { return i; }).print("block_table");
  const Planes planes{stored.data<uint32_t>(), kWords, kWords, 1, kDim};
  kv_quantize_cpu<Isa::neon>({cache.rows(), cache.rows(), planes, sources.indices(), pages.indices(), 2, kGroupTokens});
  stored.print("planes", "changed");
  finish("kv_quantize");

  Array q = floats(type, {nodes, 1, kDim}).print("q"), out = q, lse = floats(Dtype::float32, {nodes, 1});
  Array table = ints({1, 2}, [](int i) { return i; }).print("plane_table");
  Array counts = ints({nodes}, [](int i) { return i ? 2 : 1; }).print("page_counts");
  Array ends = ints({2}, [&](int i) { return i * nodes; }).print("cu_nodes");
  stored.print("planes"), option("bits", std::to_string(bits)), option("scale", "0.25");
  const Batch batch{ends.indices(), 1, nodes};
  quantized_attention_cpu<Isa::neon>(
      {q.rows(), out.rows(), lse.data<float>(), planes, batch, table.indices(), counts.indices(), 1, bits, 0.25f, 0});
  out.print("out", "result"), lse.print("lse", "result");
  finish("quantized_attention");
}

// A step's ops on one request: a ternary tree after a prefix, in reversed pages.
void step_case(Dtype type, Dtype stored, int nodes, int window, float softcap) {
  constexpr int kPrefix = 300, kPageSize = 16, kPages = 32, kHeads = 2, kDim = 42;
  const int words = (nodes + 31) / 32;
  Array parents = ints({nodes}, [](int i) { return (i + 2) / 3 - 1; }).print("parents");
  Array cu_nodes = ints({2}, [&](int i) { return i * nodes; }).print("cu_nodes");
  Array mask = zeros({nodes, words}), depth = zeros({nodes});
  const Batch batch{cu_nodes.indices(), 1, nodes};
  option("max_nodes", std::to_string(nodes));
  tree_mask_cpu<Isa::neon>({parents.indices(), batch, nodes, words, mask.data<uint32_t>(), depth.data<int32_t>()});
  mask.print("mask", "result"), depth.print("depth", "result");
  finish("tree_mask");

  Array block_table = ints({1, kPages}, [](int i) { return kPages - 1 - i; });
  Array prefix_lens = ints({1}, [](int) { return kPrefix; });
  const PageTable table{block_table.indices(), prefix_lens.indices(), kPages * kPageSize, kPages, kPageSize};
  Array cache = floats(stored, {kPages, kPageSize, kHeads, kDim}).print("k_cache");
  Array k = floats(type, {nodes, kHeads, kDim}).print("k");
  block_table.print("block_table"), prefix_lens.print("prefix_lens"), cu_nodes.print("cu_nodes");
  option("v", "null"), option("v_cache", "null");
  kv_append_cpu<Isa::neon>({{{k.rows(), cache.rows(), {}, kDim}, {}}, 1, kHeads, batch, table});
  cache.print("k_cache", "changed");
  finish("kv_append");

  Array q = floats(type, {nodes, 2 * kHeads, kDim}).print("q"), out = q,
        lse = floats(Dtype::float32, {nodes, 2 * kHeads});
  const auto print_keys = [&] {
    cache.print("k_cache"), mask.print("mask");
    block_table.print("block_table"), prefix_lens.print("prefix_lens"), cu_nodes.print("cu_nodes");
    option("scale", "0.25"), option("window", std::to_string(window)), option("softcap", std::to_string(softcap));
    option("keep_first", std::to_string(window / 8));
  };
  TreeAttention attention{};
  attention.q = q.rows(), attention.out = out.rows(), attention.k_cache = attention.v_cache = cache.rows();
  attention.lse = lse.data<float>(), attention.batch = batch, attention.table = table;
  attention.visibility = {mask.indices(), words, window, {}, window / 8};
  attention.q_heads = 2 * kHeads, attention.kv_heads = kHeads, attention.key_dim = attention.value_dim = kDim;
  attention.scale = 0.25f, attention.softcap = softcap;
  tree_attention_cpu<Isa::neon>(attention);
  print_keys(), cache.print("v_cache"), out.print("out", "result"), lse.print("lse", "result");
  finish("tree_attention");

  Array mass = floats(Dtype::float32, {1, kPages}), entropy = floats(Dtype::float32, lse.shape);
  attention_mass_cpu<Isa::neon>(
      {attention, lse.scalars(), {}, kPageSize, kPages, false, mass.data<float>(), entropy.data<float>()});
  print_keys(), q.print("q"), lse.print("lse"), option("block", "16");
  mass.print("mass", "result"), entropy.print("entropy", "result");
  finish("attention_mass");

  Array path = ints({1, 3}, [](int i) { return 2 * i; }).print("path");
  Array lengths = ints({1}, [](int) { return 3; }).print("lengths");
  cache.print("caches"), block_table.print("block_table"), prefix_lens.print("prefix_lens");
  const CacheBytes bytes{cache.data(), cache.stride(0), cache.stride(1), {0, 0}, {1, 1}, uint32_t(cache.stride(1)), 1};
  kv_compact_cpu<Isa::neon>({table, path.indices(), lengths.indices(), 1, 3}, &bytes, 1);
  cache.print("caches", "changed");
  finish("kv_compact");
}

// The sampling ops in turn, on roots with two children, under every mixture of the controls.
void sampling_case(Dtype type, int vocabulary, Drawn drawn, Rule rule) {
  constexpr int kRequests = 48, kRows = 3 * kRequests, kBest = 3;
  const auto control = [](auto value) {
    Array array = floats(Dtype::float32, {kRequests});
    for (int i = 0; i < kRequests; ++i) array.data<float>()[i] = value(i);
    return array;
  };
  Array logits = floats(type, {kRows, vocabulary}, -4, 4), drafts = floats(type, {kRows, vocabulary}, 0, 1);
  Array allowed = ints({kRows, (vocabulary + 31) / 32}, [](int) { return generator() | generator(); });
  Array cu_nodes = ints({kRequests + 1}, [](int i) { return 3 * i; });
  Array seeds = ints({kRequests}, [](int i) { return i; }), owners = ints({kRows}, [](int i) { return i / 3; });
  Array top_k = ints({kRequests}, [](int i) { return i / 12 % 2 * 9; });
  Array temperature = control([](int i) { return float(i % 4) * 0.5f; });
  Array top_p = control([](int i) { return 0.2f + float(i / 4 % 3) * 0.45f; });
  Array min_p = control([](int i) { return float(i / 24) * 0.1f; });
  Array penalty = control([](int i) { return 1 + float(i % 3) * 0.25f; });
  Array counts = ints({kRequests, vocabulary}, [](int) { return generator() % 9 / 7; });
  const auto print_sampler = [&] {
    logits.print("logits"), allowed.print("allowed"), temperature.print("temperature");
    top_k.print("top_k"), top_p.print("top_p"), min_p.print("min_p");
  };
  const auto print_edits = [&] { penalty.print("repetition_penalty"), counts.print("output_counts"); };
  const char* drawn_name = drawn == Drawn::fixed              ? R"("fixed")"
                           : drawn == Drawn::with_replacement ? R"("with_replacement")"
                                                              : R"("without_replacement")";
  Sampler sampler{};
  sampler.logits = logits.rows(), sampler.columns = sampler.vocabulary = vocabulary, sampler.slot_count = kRequests;
  sampler.allowed = allowed.indices(), sampler.seeds = seeds.indices(), sampler.top_k = top_k.indices();
  sampler.temperature = temperature.scalars(), sampler.top_p = top_p.scalars(), sampler.min_p = min_p.scalars();

  Array children{"int64", 8, {kRows, kBest}};
  Array scores = floats(Dtype::float32, {kRows, kBest}), floors = floats(Dtype::float32, {kRows});
  DrawChildren draw{sampler,
                    kRows,
                    kBest,
                    drawn,
                    owners.indices(),
                    owners.indices(),
                    owners.indices(),
                    children.data<int64_t>(),
                    scores.data<float>(),
                    floors.data<float>()};
  draw.sampler.slots = owners.indices();
  draw_children_cpu<Isa::neon>(draw);
  print_sampler(), seeds.print("seeds"), owners.print("slots").print("positions").print("nodes").print("depths");
  option("k", "3"), option("drawn", drawn_name);
  children.print("tokens", "result"), scores.print("logprobs", "result");
  finish("draw_children");

  sampler.repetition = penalty.scalars(), sampler.output_counts = counts.indices();
  Array tokens = ints({kRows}, [&](int i) { return i % 3 ? children.data<int64_t>()[i / 3 * 3 * kBest + i % 3] : 0; });
  Array parents = ints({kRows}, [](int i) { return i % 3 ? 0 : -1; }), emitted{"int64", 8, {kRequests, 2}};
  Array path = zeros({kRequests, 2}), lengths = zeros({kRequests}), status = lengths;
  Drafts rows{};
  rows.values = {drafts.data(), {0, drafts.stride(0)}, type}, rows.row_count = kRows, rows.width = vocabulary;
  const Batch batch{cu_nodes.indices(), kRequests, kRows};
  verify_cpu<Isa::neon>({sampler,
                         tokens.indices(),
                         parents.indices(),
                         batch,
                         2,
                         seeds.indices(),
                         {},
                         drawn,
                         rule,
                         rows,
                         emitted.data<int64_t>(),
                         path.data<int32_t>(),
                         lengths.data<int32_t>(),
                         status.data<int32_t>()});
  print_sampler(), print_edits(), seeds.print("seeds").print("positions");
  tokens.print("tokens"), parents.print("parents"), cu_nodes.print("cu_nodes");
  option("max_len", "2"), option("drawn", drawn_name);
  option("rule", rule == Rule::token ? R"("token")" : rule == Rule::kseq ? R"("kseq")" : R"("traversal")");
  if (drawn != Drawn::fixed) drafts.print("draft_probs");
  emitted.print("tokens", "result"), path.print("path", "result");
  lengths.print("lengths", "result"), status.print("status", "result");
  finish("verify");

  const auto print_trees = [&] {
    print_sampler(), tokens.print("tokens"), parents.print("parents"), cu_nodes.print("cu_nodes");
  };
  Sampler unedited = draw.sampler;
  unedited.slots = {};
  Array own = floats(Dtype::float32, {kRows}), tops = own, entropies = own, places = zeros({kRows});
  token_stats_cpu<Isa::neon>({unedited,
                              kRows,
                              batch,
                              tokens.indices(),
                              parents.indices(),
                              {},
                              {children.indices(), kBest},
                              own.data<float>(),
                              tops.data<float>(),
                              entropies.data<float>(),
                              scores.data<float>(),
                              places.data<int32_t>()});
  print_trees(), children.print("neighbours");
  own.print("logprobs", "result"), places.print("ranks", "result"), tops.print("top_logprobs", "result");
  entropies.print("entropies", "result"), scores.print("neighbour_logprobs", "result");
  finish("token_stats");

  Array accept = floats(Dtype::float32, {kRows}, 0, 1), run = emitted, nodes = path, sizes = lengths;
  const Verify walks{unedited,
                     tokens.indices(),
                     parents.indices(),
                     batch,
                     2,
                     seeds.indices(),
                     {},
                     drawn,
                     rule,
                     rows,
                     run.data<int64_t>(),
                     nodes.data<int32_t>(),
                     sizes.data<int32_t>(),
                     status.data<int32_t>()};
  verify_relaxed_cpu<Isa::neon>({walks, {}, accept.scalars(), false, {}, {}});
  print_trees(), option("max_len", "2"), accept.print("accept"), seeds.print("seeds").print("positions");
  if (drawn != Drawn::fixed) drafts.print("draft_probs");
  run.print("tokens", "result"), nodes.print("path", "result"), sizes.print("lengths", "result");
  status.print("status", "result");
  finish("verify_relaxed");

  const Paths paths{batch, path.indices(), lengths.indices(), 2};
  const auto print_paths = [&] { cu_nodes.print("cu_nodes"), path.print("path"), lengths.print("lengths"); };
  Array logprobs = floats(Dtype::float32, {kRequests, 2}), ranks = zeros({kRequests, 2});
  Array top_logprobs = floats(Dtype::float32, {kRequests, 2, kBest}), top_tokens{"int64", 8, {kRequests, 2, kBest}};
  token_logprobs_cpu<Isa::neon>({sampler, emitted.indices(), paths, kBest, logprobs.data<float>(),
                                 top_logprobs.data<float>(), ranks.data<int32_t>(), top_tokens.data<int64_t>()});
  print_sampler(), print_edits(), print_paths(), emitted.print("tokens"), option("n", "3");
  logprobs.print("logprobs", "result"), ranks.print("ranks", "result");
  top_tokens.print("top_tokens", "result"), top_logprobs.print("top_logprobs", "result");
  finish("token_logprobs");

  Array gathered = floats(type, {kRequests, 2, vocabulary});
  gather_path_cpu<Isa::neon>(
      {paths, logits.data(), logits.stride(0), {}, {1, 1, 1}, 1, uint32_t(logits.stride(0)), 1, gathered.data()});
  logits.print("values"), print_paths(), gathered.print("out", "result");
  finish("gather_path");
}

void head_case(Dtype type, int queries) {
  constexpr int kDepth = 203, kRows = 77, kBest = 5;
  Array hidden = floats(Dtype::float32, {queries, kDepth}).print("hidden"), weight = floats(type, {kRows, kDepth});
  if (type == Dtype::int8) weight.type = "int8";
  Array scale = floats(Dtype::float32, {kRows}, 0.01f, 0.02f).print("scale");
  Array temperature = floats(Dtype::float32, {queries}).print("temperature");
  Array seeds = ints({queries}, [](int i) { return i; }).print("seeds").print("positions");
  Array tokens{"int64", 8, {queries, kBest}}, logprobs = floats(Dtype::float32, {queries, kBest});
  Array lse = floats(Dtype::float32, {queries});
  LmHead args{};
  args.hidden = hidden.rows(), args.weight = weight.print("weight").rows();
  args.queries = queries, args.depth = kDepth, args.candidates = kRows, args.k = kBest;
  args.scale = scale.scalars(), args.temperature = temperature.scalars(), args.seeds = args.positions = seeds.indices();
  args.out_tokens = tokens.data<int64_t>(), args.out_logprobs = logprobs.data<float>(),
  args.out_lse = lse.data<float>();
  lm_head_topk_cpu<Isa::neon>(args);
  option("k", "5"), tokens.print("tokens", "result"), logprobs.print("logprobs", "result"), lse.print("lse", "result");
  finish("lm_head_topk");
}

// One request: a ternary tree of few different tokens, which is selected from, grown, and merged with itself.
void candidates_case() {
  constexpr int kNodes = 50, kKept = 20;
  Array scores = floats(Dtype::float32, {1, kNodes}), tokens = ints({1, kNodes}, [](int i) { return i % 2; });
  Array parents = ints({1, kNodes}, [](int i) { return (i + 2) / 3 - 1; });
  const Candidates from{scores.scalars(), tokens.indices(), parents.indices(), kNodes};
  const auto finish_with = [&](const char* op, std::vector<Array*> results) {
    scores.print("scores"), tokens.print("tokens"), parents.print("parents");
    for (size_t i = 0; i < results.size(); ++i) results[i]->print(std::to_string(i).c_str(), "result");
    finish(op);
  };
  Array kept{"int64", 8, {kKept}}, above = zeros({kKept}), source = above, keys = above, nodes = above;
  Array cu_nodes = zeros({2});
  CandidatesCpu<Isa::neon>::run(TreeSelect{from, 1, 9, kKept, kept.data<int64_t>(), above.data<int32_t>(),
                                           cu_nodes.data<int32_t>(), source.data<int32_t>(), keys.data<uint32_t>(),
                                           nodes.data<int32_t>()});
  option("max_nodes", "20"), option("batch_budget", "9");
  finish_with("tree_select", {&kept, &above, &cu_nodes, &source});

  Array new_scores = floats(Dtype::float32, {1, 2 * kNodes}), new_tokens{"int64", 8, {1, 2 * kNodes}};
  Array new_parents = zeros({1, 2 * kNodes}), places = new_parents;
  const NewCandidates to{new_scores.data<float>(), new_tokens.data<int64_t>(), new_parents.data<int32_t>(), 2 * kNodes};
  Array read = zeros({1, 1}).print("read").print("mask"), new_read = zeros({1, 1 + kKept}), mask = zeros({kKept, 1});
  CandidatesCpu<Isa::neon>::run(TreeGrow{from, 1, read.indices(), read.indices(), from.tokens, from.scores, 1, 1,
                                         kNodes, kKept, to, new_read.data<int32_t>(), mask.data<uint32_t>(),
                                         kept.data<int64_t>(), source.data<int32_t>()});
  tokens.print("child_tokens"), scores.print("child_logprobs"), option("width", "20");
  finish_with("tree_grow", {&new_scores, &new_tokens, &new_parents, &new_read, &mask, &kept, &source});

  CandidatesCpu<Isa::neon>::run(TreeMerge{from, from, 1, 0, {}, 256, to, places.data<int32_t>()});
  scores.print("other_scores"), tokens.print("other_tokens"), parents.print("other_parents");
  finish_with("tree_merge", {&new_scores, &new_tokens, &new_parents, &places});
}

// One request, with a neighbour score whose rank is no multiple of the lanes.
void block_tree_case() {
  constexpr int kDepths = 3, kColumns = 6, kTokens = kDepths * kColumns, kRank = 19, kNodes = 20;
  Array roots = zeros({1}).print("roots"),
        tokens = ints({1, kDepths, kColumns}, [](int i) { return i; }).print("tokens");
  Array logprobs = floats(Dtype::float32, {1, kDepths, kColumns}).print("logprobs");
  Array table = floats(Dtype::bfloat16, {kTokens, kRank}, -1, 1).print("predecessors").print("successors");
  Array gates = floats(Dtype::float16, {1, kDepths, kRank}).print("gates");
  Array kept{"int64", 8, {kNodes}}, parents = zeros({kNodes}), cu_nodes = zeros({2}), keys = parents;
  Array scores = floats(Dtype::float32, {kNodes});
  GrownNode nodes[kNodes];
  BlockTree args{};
  args.requests = 1, args.roots = roots.indices(), args.tokens = {tokens.data(), {kTokens, kColumns, 1}, false, true};
  args.logprobs = logprobs.rows(), args.predecessors = args.successors = table.rows(), args.gates = gates.rows();
  args.depths = kDepths, args.k = args.max_children = kColumns, args.rank = kRank, args.vocabulary = kTokens;
  args.max_nodes = kNodes, args.packed = true, args.grown = {keys.data<uint32_t>(), nodes, nullptr};
  args.out = {scores.data<float>(), kept.data<int64_t>(), parents.data<int32_t>(), kNodes};
  args.cu_nodes = cu_nodes.data<int32_t>();
  CandidatesCpu<Isa::neon>::run(args);
  option("max_nodes", "20"), kept.print("tokens", "result"), parents.print("parents", "result");
  cu_nodes.print("cu_nodes", "result"), scores.print("scores", "result");
  finish("block_tree");
}

// One request for the recurrent layers: a ternary tree or a chain, and the path [0, 1, 4].
struct StateBatch {
  int nodes;
  bool masked;
  Array slot = zeros({1}), cu_nodes = ints({2}, [this](int i) { return i * nodes; });
  Array mask = zeros({nodes, (nodes + 31) / 32});
  Array path = ints({1, 3}, [](int i) { return i * i; }), lengths = ints({1}, [](int) { return 3; });
  Batch batch{cu_nodes.indices(), 1, nodes};
  StateSlots slots{slot.indices(), {}, {}, 1};
  ScanTrees trees{batch, masked ? mask.indices() : Indices{}, int(mask.shape[1])};
  Runs runs{batch, false, path.indices(), lengths.indices(), 3};

  StateBatch(int count, bool is_tree) : nodes(count), masked(is_tree) {
    Array parents = ints({nodes}, [](int i) { return (i + 2) / 3 - 1; }), depth = zeros({nodes});
    tree_mask_cpu<Isa::neon>(
        {parents.indices(), batch, nodes, trees.words, mask.data<uint32_t>(), depth.data<int32_t>()});
  }

  void print(bool scans, bool commits) {
    slot.print("slots"), cu_nodes.print("cu_nodes");
    if (scans) masked ? void(mask.print("mask")) : option("mask", "null");
    if (commits) path.print("path"), lengths.print("lengths");
    if (scans && commits) slot.print("last_starts");
  }
};

void recurrent_case(Dtype type, Decay decay, bool delta, StateBatch batch) {
  constexpr int kHeads = 2, kRows = 32, kColumns = 20;
  const int nodes = batch.nodes;
  Array state = floats(type, {1, kHeads, kRows, kColumns}), values = floats(type, {nodes, kHeads, kRows}), out = values;
  Array keys = floats(type, {nodes, 1, kColumns}, -0.3f, 0.3f), queries = floats(type, {nodes, 1, kColumns});
  Array gates =
      decay == Decay::head ? floats(type, {nodes, kHeads}) : floats(type, {nodes, kHeads, delta ? kColumns : kRows});
  Array rates = decay == Decay::entry ? floats(type, {kHeads, kRows, kColumns}, -2, 0) : floats(type, {kHeads}, -2, 0);
  Array betas = floats(type, {nodes, kHeads});
  const RecurrentLayer layer{state.strided(), rates.strided(), {}, keys.strided(), values.strided(),
                             gates.strided(), betas.strided()};
  const auto print_nodes = [&](const std::string& prefix) {
    keys.print((prefix + (delta ? "k" : "B")).c_str()), values.print((prefix + (delta ? "v" : "x")).c_str());
    gates.print((prefix + (delta ? "g" : "dt")).c_str());
    if (delta) betas.print((prefix + "beta").c_str());
  };
  for (const auto& [op, scans, commits] :
       {std::tuple{"_tree_scan", true, false}, {"_commit", false, true}, {"_commit_scan", true, true}}) {
    batch.print(scans, commits), print_nodes(""), state.print("state"), rates.print(delta ? "A_log" : "A");
    option(delta ? "beta_sigmoid" : "dt_softplus", "true");
    const Recurrence rule{decay, delta, kHeads, 1, kRows, kColumns, true, delta, delta, -INFINITY, INFINITY};
    const RecurrentCommit commit{rule, batch.slots, commits ? batch.runs : Runs{}};
    if (delta) option("qk_l2norm", "true");
    if (scans) {
      recurrent_scan_cpu<Isa::neon>({commit, layer, layer, batch.trees, queries.strided(), {}, {}, out.strided(), 1});
      queries.print(delta ? "q" : "C"), out.print("out", "result");
      if (delta) option("scale", "1");
      if (commits) print_nodes("last_");
    } else {
      recurrent_commit_cpu<Isa::neon>(commit, &layer, 1);
    }
    state.print("state", "changed");
    finish(((delta ? "delta" : "ssm") + std::string(op)).c_str());
  }
}

void conv_case(Dtype type, StateBatch batch) {
  constexpr int kChannels = 37, kHistory = 4;
  Array state = floats(type, {1, kChannels, kHistory}), x = floats(type, {batch.nodes, kChannels}), out = x;
  Array weight = floats(type, {kChannels, kHistory + 1}).print("weight");
  const ConvLayer layer{state.strided(), x.strided()};
  conv_tree_scan_cpu<Isa::neon>(
      {layer, batch.slots, batch.trees, weight.strided(), {}, out.strided(), kChannels, kHistory, true});
  batch.print(true, false), state.print("state"), x.print("x"), option("silu", "true"), out.print("out", "result");
  finish("conv_tree_scan");

  batch.print(false, true), state.print("state"), x.print("x");
  conv_commit_cpu<Isa::neon>({batch.slots, batch.runs, kChannels, kHistory}, &layer, 1);
  state.print("state", "changed");
  finish("conv_commit");
}

}  // namespace
}  // namespace specops

int main() {
  using namespace specops;
  candidates_case();
  block_tree_case();
  for (const bool dots : {true, false}) {
    byte_dots = dots;
    for (const int rows : {1, 2, 3, 4, 9}) weights_case(8, rows), weights_case(4, rows);
  }
  for (const Dtype type : {Dtype::float32, Dtype::bfloat16, Dtype::float16, Dtype::float8, Dtype::int8}) {
    for (const int queries : {1, 12, 17}) head_case(type, queries);
  }
  for (const Dtype type : {Dtype::float32, Dtype::bfloat16, Dtype::float16}) {
    for (const int rows : {1, 2, 5, 8, 13, 17, 50}) linear_case(type, rows);
    for (const int tokens : {1, 40}) experts_case(type, tokens);
    for (const bool is_tree : {true, false}) {
      const int nodes = is_tree && type == Dtype::float32 ? 260 : 50;
      for (const bool delta : {false, true}) {
        recurrent_case(type, Decay::head, delta, {nodes, is_tree});
        recurrent_case(type, delta ? Decay::column : Decay::entry, delta, {nodes, is_tree});
      }
      conv_case(type, {nodes, is_tree});
    }
    merge_case(type);
    loss_case(type, LossKind::forward_kl, "forward_kl"), loss_case(type, LossKind::reverse_kl, "reverse_kl");
    loss_case(type, LossKind::tv, "tv"), loss_case(type, LossKind::top_k, "top_k");
    for (const int bits : {4, 8}) quantized_case(type, type == Dtype::float16 ? 9 : 3, bits);
    step_case(type, type, 3, 0, 0);
    step_case(type, type, 150, 40, 5);
    step_case(type, Dtype::float8, 2, 0, 5);
    for (const int vocabulary : {21, 1500}) {
      sampling_case(type, vocabulary, Drawn::fixed, Rule::token);
      sampling_case(type, vocabulary, Drawn::with_replacement, Rule::kseq);
      sampling_case(type, vocabulary, Drawn::without_replacement,
                    type == Dtype::float16 ? Rule::token : Rule::traversal);
    }
  }
}
