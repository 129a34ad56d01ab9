#include "common/call.h"
#include "experts/checks.h"

namespace specops {
namespace {

struct ExpertLinearOp : Call {
  static constexpr const char* kName = "expert_linear";
  using Call::Call;

  Tensor x = tensor("x");                 // [T, K], or [T, C, K]
  Tensor weight = tensor("weight");       // [E, N, K]
  Tensor experts = tensor("experts");     // [T, C]
  Tensor bias = optional_tensor("bias");  // [E, N]
  ExpertLinear args{};

  void check() {
    if (device.is_cuda()) x.refuse("must be on the CPU (on a GPU, use torch's grouped_mm), got ", device.name());
    const bool by_choice = x.dims() == 3;
    by_choice ? x.has_shape({{"T"}, {"C"}, {"K"}}) : x.has_shape({{"T"}, {"K"}});
    args.x = x.has_type({Dtype::float32}).has_contiguous_rows().data<float>();
    args.x_strides[0] = x.stride(0), args.x_strides[1] = by_choice ? x.stride(1) : 0;
    args.weights = expert_weights_of(weight, -1, x.size(x.dims() - 1));
    args.experts = experts.has_shape({{"T", x.size(0)}, {"C", by_choice ? x.size(1) : -1}}).is_index().indices();
    args.tokens = experts.size(0), args.choices = experts.size(1);
    args.bias = bias.has_shape({{"E", args.weights.count}, {"N", args.weights.outputs}}).is_float().scalars();
    for (int64_t pair = 0; pair < args.tokens * args.choices; ++pair) {
      const int64_t expert = args.experts(pair / args.choices, pair % args.choices);
      if (expert < 0 || expert >= args.weights.count) {
        experts.refuse("must be at least 0 and below E=", args.weights.count, ", got ", expert);
      }
    }
  }

  void place_results() {
    args.out = result({args.tokens, args.choices, args.weights.outputs}, Dtype::float32).data<float>();
  }

  void run() {
    with_isa([&](auto isa) { expert_linear_cpu<isa()>(args); });
  }
};

const Define<ExpertLinearOp> expert_linear("Tensor x, Tensor weight, Tensor experts, Tensor? bias=None", "Tensor");

}  // namespace
}  // namespace specops
