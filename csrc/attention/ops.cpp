#include "attention/checks.h"
#include "common/call.h"

namespace specops {
namespace {

struct TreeAttentionOp : Call {
  static constexpr const char* kName = "tree_attention";
  using Call::Call;

  Tensor q = tensor("q");                      // [T, Hq, D]
  Tensor k_cache = tensor("k_cache");          // [pages, page_size, Hkv, D]
  Tensor v_cache = tensor("v_cache");          // [pages, page_size, Hkv, Dv]
  Tensor block_table = tensor("block_table");  // [B, max_pages]
  Tensor prefix_lens = tensor("prefix_lens");  // [B]
  Tensor cu_nodes = tensor("cu_nodes");        // [B + 1]
  Tensor mask = optional_tensor("mask");       // [T, words]
  double scale;
  bool has_scale = optional_real(scale);
  int64_t window = integer();
  double softcap = real();
  Tensor sinks = optional_tensor("sinks");      // [Hq]
  Tensor k_scale = optional_tensor("k_scale");  // [], [1] or [Hkv]
  Tensor v_scale = optional_tensor("v_scale");
  Tensor chain = optional_tensor("chain");  // [B]
  int64_t keep_first = integer();
  Tensor windows = optional_tensor("windows");  // [T]
  TreeAttention args{};

  void check() {
    ScoreArguments{q, k_cache, scale, has_scale, softcap, sinks, k_scale}.check(op, args);
    check_kv_cache(v_cache, {"pages", k_cache.size(0)}, {"page_size", k_cache.size(1)}, {"Hkv", args.kv_heads}, {"Dv"});
    v_cache.has_size_between(3, "values a head", 1, kMaxValueDim);
    args.v_cache = v_cache.rows(), args.value_dim = int(v_cache.size(3));
    args.v_scale = scale_of(v_scale, args.kv_heads);
    args.batch = batch_of(cu_nodes, q);
    args.table = page_table_of(block_table, prefix_lens, k_cache, args.batch.requests);
    const VisibilityArguments sight{mask, window, chain, keep_first, windows};
    args.visibility = sight.checked(op, args.batch);
    if (ValueChecks values(op, device); values.wanted()) {
      const Batch batch = values.batch(args.batch, cu_nodes);
      sight.check_values(values, batch, values.table(args.table, block_table, prefix_lens));
    }
  }

  void place_results() {
    args.out = result({q.size(0), args.q_heads, args.value_dim}, q.type()).rows();
    args.lse = result({q.size(0), args.q_heads}, Dtype::float32).data<float>();
  }

  void run() {
    with_isa([&](auto isa) { tree_attention_cpu<isa()>(args); });
  }
};

// Private to specops/runtime/plan.py. A quantised product rounds its input, which would magnify a last bit's
// difference.
struct InvariantAttentionOp : TreeAttentionOp {
  static constexpr const char* kName = "_invariant_attention";
  using TreeAttentionOp::TreeAttentionOp;

  void check() {
    if (device.is_cuda()) q.refuse("must be on the CPU, got ", device.name());
    TreeAttentionOp::check();
    args.is_invariant = true;
  }
};

constexpr const char* kParameters =
    "Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor prefix_lens, Tensor cu_nodes, "
    "Tensor? mask=None, *, float? scale=None, int window=0, float softcap=0.0, Tensor? sinks=None, "
    "Tensor? k_scale=None, Tensor? v_scale=None, Tensor? chain=None, int keep_first=0, Tensor? windows=None";
const Define<TreeAttentionOp> tree_attention(kParameters, "(Tensor out, Tensor lse)", /*cuda_in_python=*/true);
const Define<InvariantAttentionOp> invariant_attention(kParameters, "(Tensor out, Tensor lse)");

}  // namespace
}  // namespace specops
