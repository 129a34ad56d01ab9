#include "common/batch_checks.h"
#include "common/call.h"
#include "verify/verify.h"

namespace specops {
namespace {

constexpr int64_t kMaxLen = 1 << 16, kMaxStopTokens = 1 << 16;

struct VerifyOp : Call {
  static constexpr const char* kName = "verify";
  using Call::Call;

  Tensor logits = tensor("logits");      // [T, V]
  Tensor tokens = tensor("tokens");      // [T]
  Tensor parents = tensor("parents");    // [T]
  Tensor cu_nodes = tensor("cu_nodes");  // [B + 1]
  int64_t max_len = integer();
  Tensor temperature = optional_tensor("temperature");  // [B], as are the next five
  Tensor seeds = optional_tensor("seeds");
  Tensor positions = optional_tensor("positions");
  Tensor top_k = optional_tensor("top_k");
  Tensor top_p = optional_tensor("top_p");
  Tensor min_p = optional_tensor("min_p");
  Tensor allowed = optional_tensor("allowed");          // [T, ceil(V / 32)]
  Tensor stop_tokens = optional_tensor("stop_tokens");  // [B, S]
  Tensor max_tokens = optional_tensor("max_tokens");    // [B]
  std::string drawn = text();
  std::string rule = text();
  Tensor draft_probs = optional_tensor("draft_probs");      // [R, Vd]
  Tensor draft_rows = optional_tensor("draft_rows");        // [T]
  Tensor draft_columns = optional_tensor("draft_columns");  // [V]
  Verify args{};

  void check() {
    logits.has_shape({{"T"}, {"V"}}).is_float().has_contiguous_rows().has_size_between(1, "tokens", 1, kMaxVocabulary);
    args.logits = logits.rows();
    args.vocabulary = int(logits.size(1));
    args.tokens = tokens.has_shape({{"T", logits.size(0)}}).is_index().indices();
    args.parents = parents.has_shape({{"T", logits.size(0)}}).is_index().indices();
    args.batch = batch_of(cu_nodes, logits);
    check_between("max_len", max_len, 1, kMaxLen);
    args.max_len = int(max_len);
    check_controls();
    check_drafts();
  }

  void check_controls() {
    const Dim requests{"B", args.batch.requests};
    if (temperature && !(seeds && positions)) {
      refuse(op, seeds ? "positions" : "seeds", " must be given with temperature, got None");
    }
    args.temperature = temperature.has_shape({requests}).is_float().scalars();
    args.top_p = top_p.has_shape({requests}).is_float().scalars();
    args.min_p = min_p.has_shape({requests}).is_float().scalars();
    args.seeds = seeds.has_shape({requests}).is_index().indices();
    args.positions = positions.has_shape({requests}).is_index().indices();
    args.top_k = top_k.has_shape({requests}).is_index().indices();
    args.max_tokens = max_tokens.has_shape({requests}).is_index().indices();
    allowed.has_shape({{"T", logits.size(0)}, {"ceil(V / 32)", ceil_div(args.vocabulary, 32)}});
    args.allowed = allowed.has_type({Dtype::int32}).indices();
    stop_tokens.has_shape({requests, {"S"}}).is_index().has_size_between(1, "tokens a request", 0, kMaxStopTokens);
    args.stop_tokens = stop_tokens.indices();
    args.stop_count = stop_tokens ? int(stop_tokens.size(1)) : 0;
  }

  void check_drafts() {
    if (drawn != "fixed" && drawn != "with_replacement" && drawn != "without_replacement") {
      refuse(op, "drawn must be 'fixed', 'with_replacement' or 'without_replacement', got '", drawn, "'");
    }
    if (rule != "token") refuse(op, "rule must be 'token', the only one in this version, got '", rule, "'");
    if (drawn == "fixed") {
      for (const Tensor* draft : {&draft_probs, &draft_rows, &draft_columns}) {
        if (*draft) draft->refuse("must be None with drawn='fixed', got a tensor. Say how the children were drawn");
      }
      args.drawn = Drawn::fixed;
      return;
    }
    if (!draft_probs) draft_probs.refuse("must be given with drawn='", drawn, "', got None");
    args.drawn = drawn == "with_replacement" ? Drawn::with_replacement : Drawn::without_replacement;
    draft_probs.has_shape({{"R"}, {"Vd"}}).is_float().has_contiguous_rows();
    args.draft_probs = draft_probs.has_size_between(1, "tokens", 1, kMaxVocabulary).rows();
    args.draft_row_count = draft_probs.size(0);
    args.draft_vocabulary = int(draft_probs.size(1));
    args.draft_rows = draft_rows.has_shape({{"T", logits.size(0)}}).is_index().indices();
    args.draft_columns = draft_columns.has_shape({{"V", args.vocabulary}}).is_index().indices();
  }

  void run() {
    const int64_t requests = args.batch.requests;
    Tensor emitted = Tensor::empty({requests, max_len}, Dtype::int64, device);
    Tensor path = Tensor::empty({requests, max_len}, Dtype::int32, device);
    Tensor lengths = Tensor::empty({requests}, Dtype::int32, device);
    Tensor status = Tensor::empty({requests}, Dtype::int32, device);
    args.out_tokens = emitted.data<int64_t>(), args.out_path = path.data<int32_t>();
    args.out_lengths = lengths.data<int32_t>(), args.out_status = status.data<int32_t>();
    if (on_gpu()) {
      const GpuScope gpu(op, device);
      if constexpr (kHasCuda) {
        const VerifyPlan plan = plan_verify_cuda(args);
        const Tensor workspace = Tensor::empty({ceil_div(plan.workspace_bytes, 8)}, Dtype::int64, device);
        verify_cuda(args, plan, workspace.data(), gpu.stream);
      }
    } else {
      with_isa([&](auto isa) { verify_cpu<isa()>(args); });
    }
    give(0, emitted);
    give(1, path);
    give(2, lengths);
    give(3, status);
  }
};

const Define<VerifyOp> verify(
    "Tensor logits, Tensor tokens, Tensor parents, Tensor cu_nodes, SymInt max_len, *, Tensor? temperature=None, "
    "Tensor? seeds=None, Tensor? positions=None, Tensor? top_k=None, Tensor? top_p=None, Tensor? min_p=None, "
    "Tensor? allowed=None, Tensor? stop_tokens=None, Tensor? max_tokens=None, str drawn=\"fixed\", "
    "str rule=\"token\", Tensor? draft_probs=None, Tensor? draft_rows=None, Tensor? draft_columns=None",
    "(Tensor tokens, Tensor path, Tensor lengths, Tensor status)");

}  // namespace
}  // namespace specops
