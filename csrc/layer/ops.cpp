// Private to specops/runtime/fused.py.
#include "common/call.h"
#include "experts/checks.h"
#include "layer/layer.h"
#include "weights/checks.h"

namespace specops {
namespace {

struct LayerCall : Call {
  using Call::Call;

  const float* dense(const Tensor& tensor, std::initializer_list<Dim> shape) const {
    if (device.is_cuda()) tensor.refuse("must be on the CPU, got ", device.name());
    tensor.has_shape(shape).has_type({Dtype::float32});
    for (int64_t dim = tensor.dims() - 1, step = 1; dim >= 0 && tensor.data(); step *= tensor.size(dim--)) {
      if (tensor.size(dim) > 1 && tensor.stride(dim) != step) tensor.refuse("must be contiguous");
    }
    return tensor.data<float>();
  }

  // A norm's weight is read at each call, in the model's own type, so that no copy of it can go stale.
  const float* widened(const Tensor& weight, Dim size) {
    const Scalars stored = weight.has_shape({size}).is_float().scalars();
    if (!stored) return nullptr;
    std::vector<float>& values = widened_.emplace_back(size.size);
    for (int64_t at = 0; at < size.size; ++at) values[at] = stored(at, 0);
    return values.data();
  }

  static Projection projection(const Tensor& weight, int64_t inputs, int64_t outputs = -1) {
    if (is_quantized(weight)) return {{}, quantized_weight_of(weight, inputs, outputs), {}, inputs, weight.size(0)};
    weight.has_shape({{"N", outputs}, {"K", inputs}}).is_float().has_contiguous_rows();
    return {weight.rows(), {}, {}, inputs, weight.size(0)};
  }

 private:
  std::vector<std::vector<float>> widened_;
};

struct BeforeAttentionOp : LayerCall {
  static constexpr const char* kName = "_before_attention";
  using LayerCall::LayerCall;

  Tensor x = tensor("x"), cos = tensor("cos"), sin = tensor("sin"), norm = tensor("norm");
  float eps = float(real());
  Tensor weights[3] = {tensor("query"), tensor("key"), tensor("value")};
  Tensor biases[3] = {optional_tensor("query_bias"), optional_tensor("key_bias"), optional_tensor("value_bias")};
  Tensor head_norms[2] = {optional_tensor("query_norm"), optional_tensor("key_norm")};
  BeforeAttention args{};

  void check() {
    args.x = dense(x, {{"T"}, {"K"}});
    args.rows = x.size(0);
    args.norm = {widened(norm, {"K", x.size(1)}), eps};
    args.cos = dense(cos, {{"T", args.rows}, {"D"}});
    const int64_t dim = args.head_dim = cos.size(1);
    args.sin = dense(sin, {{"T", args.rows}, {"D", dim}});
    if (dim == 0 || dim % 2) cos.refuse("must have an even number of columns, got ", dim);
    for (int part = 0; part < 3; ++part) {
      Projection& by = args.projections[part] = projection(weights[part], x.size(1));
      if (by.outputs % dim) weights[part].refuse("must hold whole heads of ", dim, ", got ", by.outputs, " rows");
      by.bias = biases[part].has_shape({{"N", by.outputs}}).is_float().scalars();
      if (part < 2) args.head_norms[part] = {widened(head_norms[part], {"D", dim}), eps};
    }
  }

  void place_results() {
    for (int part = 0; part < 3; ++part) {
      const int64_t heads = args.projections[part].outputs / args.head_dim;
      args.out[part] = result({args.rows, heads, args.head_dim}, Dtype::float32).data<float>();
    }
  }

  void run() {
    with_isa([&](auto isa) { before_attention_cpu<isa()>(args); });
  }
};

// All but the MLP.
struct AfterAttentionCall : LayerCall {
  using LayerCall::LayerCall;

  Tensor x = tensor("x"), attended = optional_tensor("attended"), norm = tensor("norm");
  float eps = float(real());
  Tensor output = tensor("output");
  AfterAttention args{};

  void check_attention_half() {
    args.x = dense(x, {{"T"}, {"K"}});
    args.rows = x.size(0);
    args.attended = dense(attended, {{"T", args.rows}, {"H"}, {"D"}});
    args.norm = {widened(norm, {"K", x.size(1)}), eps};
    args.output = projection(output, attended ? attended.size(1) * attended.size(2) : -1, x.size(1));
  }

  void place_results() { args.out = result({x.size(0), x.size(1)}, Dtype::float32).data<float>(); }

  void run() {
    with_isa([&](auto isa) { after_attention_cpu<isa()>(args); });
  }
};

struct AfterAttentionOp : AfterAttentionCall {
  static constexpr const char* kName = "_after_attention";
  using AfterAttentionCall::AfterAttentionCall;

  Tensor gate = tensor("gate"), up = tensor("up"), down = tensor("down");
  bool has_mlp = boolean();

  void check() {
    check_attention_half();
    args.gate = projection(gate, x.size(1));
    args.up = projection(up, x.size(1), args.gate.outputs);
    args.down = projection(down, args.gate.outputs, x.size(1));
    args.has_mlp = has_mlp;
  }
};

struct ExpertsAfterAttentionOp : AfterAttentionCall {
  static constexpr const char* kName = "_experts_after_attention";
  using AfterAttentionCall::AfterAttentionCall;

  Tensor router = tensor("router"), gate_up = tensor("gate_up"), down = tensor("down");
  int64_t choices = integer();
  bool renormalize = boolean();
  float scale = float(real());
  bool has_mlp = boolean();

  void check() {
    check_attention_half();
    const Projection routing = projection(router, x.size(1));
    check_between("choices", choices, 1, routing.outputs);
    const ExpertWeights first = expert_weights_of(gate_up, routing.outputs, x.size(1));
    if (first.outputs % 2) gate_up.refuse("must have as many gates as values, got ", first.outputs, " rows");
    const ExpertWeights second = expert_weights_of(down, routing.outputs, first.outputs / 2, x.size(1));
    args.mixture = {routing, first, second, choices, renormalize};
    args.scale = scale, args.has_mlp = has_mlp;
  }
};

const Define<BeforeAttentionOp> before_attention(
    "Tensor x, Tensor cos, Tensor sin, Tensor norm, float eps, Tensor query, Tensor key, Tensor value, "
    "Tensor? query_bias, Tensor? key_bias, Tensor? value_bias, Tensor? query_norm, Tensor? key_norm",
    "(Tensor, Tensor, Tensor)");
const Define<AfterAttentionOp> after_attention(
    "Tensor x, Tensor? attended, Tensor norm, float eps, Tensor output, Tensor gate, Tensor up, Tensor down, "
    "bool has_mlp=True",
    "Tensor");
const Define<ExpertsAfterAttentionOp> experts_after_attention(
    "Tensor x, Tensor? attended, Tensor norm, float eps, Tensor output, Tensor router, Tensor gate_up, Tensor down, "
    "int choices, bool renormalize, float scale, bool has_mlp=True",
    "Tensor");

}  // namespace
}  // namespace specops
