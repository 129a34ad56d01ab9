// Calls the NEON kernels without torch, so that they can run under an emulator. Prints every argument and result for
// test_neon.py to check: a line of JSON, followed for a tensor by its bytes.
#include <cstdio>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "attention/attention.h"
#include "common/threads.h"
#include "kv_cache/kv_cache.h"
#include "linear/linear.h"
#include "tree/tree.h"
#include "verify/verify.h"

namespace specops {

int thread_count() { return 2; }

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
  Scalars scalars() { return {data(), 1, dtype}; }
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
  std::uniform_real_distribution<float> values(least, most);
  for (int64_t i = 0; i < array.stride(-1) / array.element; ++i) store_float(array.data(), dtype, i, values(generator));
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
  cache.print("k_cache"), cache.print("v_cache"), mask.print("mask");
  block_table.print("block_table"), prefix_lens.print("prefix_lens"), cu_nodes.print("cu_nodes");
  option("scale", "0.25"), option("window", std::to_string(window)), option("softcap", std::to_string(softcap));
  tree_attention_cpu<Isa::neon>({q.rows(),
                                 out.rows(),
                                 cache.rows(),
                                 cache.rows(),
                                 lse.data<float>(),
                                 batch,
                                 table,
                                 {mask.indices(), words, window},
                                 {},
                                 {},
                                 {},
                                 2 * kHeads,
                                 kHeads,
                                 kDim,
                                 kDim,
                                 0.25f,
                                 softcap});
  out.print("out", "result"), lse.print("lse", "result");
  finish("tree_attention");

  Array path = ints({1, 3}, [](int i) { return 2 * i; }).print("path");
  Array lengths = ints({1}, [](int) { return 3; }).print("lengths");
  cache.print("caches"), block_table.print("block_table"), prefix_lens.print("prefix_lens");
  const CacheBytes bytes{cache.data(), cache.stride(0), cache.stride(1), {0, 0}, {1, 1}, uint32_t(cache.stride(1)), 1};
  kv_compact_cpu<Isa::neon>({table, path.indices(), lengths.indices(), 1, 3}, &bytes, 1);
  cache.print("caches", "changed");
  finish("kv_compact");
}

// Roots with two children, under every mixture of the controls.
void verify_case(Dtype type, int vocabulary, bool drawn) {
  constexpr int kRequests = 48, kRows = 3 * kRequests;
  const auto control = [](const char* name, auto value) {
    Array array = floats(Dtype::float32, {kRequests});
    for (int i = 0; i < kRequests; ++i) array.data<float>()[i] = value(i);
    return array.print(name);
  };
  Array logits = floats(type, {kRows, vocabulary}, -4, 4).print("logits"),
        drafts = floats(type, {kRows, vocabulary}, 0, 1);
  Array tokens = ints({kRows}, [&](int) { return generator() % vocabulary; }).print("tokens");
  Array parents = ints({kRows}, [](int i) { return i % 3 ? 0 : -1; }).print("parents");
  Array cu_nodes = ints({kRequests + 1}, [](int i) { return 3 * i; }).print("cu_nodes");
  Array seeds = ints({kRequests}, [](int i) { return i; }).print("seeds").print("positions");
  Array top_k = ints({kRequests}, [](int i) { return i / 12 % 2 * 9; }).print("top_k");
  Array allowed = ints({kRows, (vocabulary + 31) / 32}, [](int) { return generator() | generator(); }).print("allowed");
  Array temperature = control("temperature", [](int i) { return float(i % 4) * 0.5f; });
  Array top_p = control("top_p", [](int i) { return 0.2f + float(i / 4 % 3) * 0.45f; });
  Array min_p = control("min_p", [](int i) { return float(i / 24) * 0.1f; });
  Array emitted{"int64", 8, {kRequests, 2}};
  Array path = zeros({kRequests, 2}), lengths = zeros({kRequests}), status = lengths;
  option("max_len", "2");
  if (drawn) option("drawn", "\"without_replacement\""), drafts.print("draft_probs");
  verify_cpu<Isa::neon>({logits.rows(),
                         vocabulary,
                         tokens.indices(),
                         parents.indices(),
                         {cu_nodes.indices(), kRequests, kRows},
                         2,
                         temperature.scalars(),
                         top_p.scalars(),
                         min_p.scalars(),
                         seeds.indices(),
                         seeds.indices(),
                         top_k.indices(),
                         allowed.indices(),
                         {},
                         {},
                         0,
                         drawn ? Drawn::without_replacement : Drawn::fixed,
                         drafts.rows(),
                         kRows,
                         vocabulary,
                         {},
                         {},
                         emitted.data<int64_t>(),
                         path.data<int32_t>(),
                         lengths.data<int32_t>(),
                         status.data<int32_t>()});
  emitted.print("tokens", "result"), path.print("path", "result");
  lengths.print("lengths", "result"), status.print("status", "result");
  finish("verify");
}

}  // namespace
}  // namespace specops

int main() {
  using namespace specops;
  for (const Dtype type : {Dtype::float32, Dtype::bfloat16, Dtype::float16}) {
    for (const int rows : {1, 2, 5, 8, 13, 17, 50}) linear_case(type, rows);
    step_case(type, type, 3, 0, 0);
    step_case(type, type, 150, 40, 5);
    step_case(type, Dtype::float8, 2, 0, 5);
    for (const int vocabulary : {21, 1500}) verify_case(type, vocabulary, false), verify_case(type, vocabulary, true);
  }
}
