#include "verify/verify_call.h"

namespace specops {
namespace {

struct VerifyOp : VerifyCall {
  static constexpr const char* kName = "verify";
  using VerifyCall::VerifyCall;

  Controls controls = read_controls();
  std::string drawn = text();
  std::string rule = text();
  DraftTensors drafts = read_drafts();
  Tensor slots = optional_tensor("slots");  // [B]
  std::string filter_order = text();
  Edits edits = read_edits();
  Tensor chain = optional_tensor("chain");  // [B]

  void check() {
    check_trees();
    args.chain = flags_of(chain, args.batch);
    check_controls(controls, slots, filter_order, edits);
    args.drawn = drawn_as(drawn);
    args.rule = choice<Rule>("rule", rule, {"token", "traversal", "kseq"});
    if (args.rule == Rule::kseq && args.drawn != Drawn::with_replacement) {
      refuse(op, "rule 'kseq' is exact only with drawn='with_replacement', got '", drawn, "'");
    }
    if (args.drawn == Drawn::fixed) {
      check_no_drafts(drafts, "drawn='fixed', got a tensor. Say how the children were drawn");
      args.rule = Rule::token;  // no rule has anything to do
    } else if (!drafts.probs && !drafts.logits) {
      drafts.probs.refuse("must be given with drawn='", drawn, "', or else draft_logits; got None");
    } else {
      check_drafts(drafts, controls.temperature);
    }
  }

  void run() {
    if (on_gpu()) {
      const GpuScope gpu(op, device);
      if constexpr (kHasCuda) verify_cuda(args, device, gpu.stream);
    } else {
      with_isa([&](auto isa) { verify_cpu<isa()>(args); });
    }
  }
};

const Define<VerifyOp> verify(
    "Tensor logits, Tensor tokens, Tensor parents, Tensor cu_nodes, SymInt max_len, *, " SPECOPS_CONTROL_PARAMETERS
    ", str drawn=\"fixed\", str rule=\"token\", " SPECOPS_DRAFT_PARAMETERS
    ", Tensor? slots=None, str filter_order=\"transformers\", " SPECOPS_EDIT_PARAMETERS ", Tensor? chain=None",
    "(Tensor tokens, Tensor path, Tensor lengths, Tensor status)");

}  // namespace
}  // namespace specops
