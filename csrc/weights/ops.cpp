#include "common/call.h"
#include "weights/weights.h"

namespace specops {
namespace {

struct QuantizeWeightOp : Call {
  static constexpr const char* kName = "quantize_weight";
  using Call::Call;

  Tensor weight = tensor("weight");  // [N, K]
  int64_t bits = integer();
  Tensor importance = optional_tensor("importance");  // [K]
  std::vector<float> shares;
  QuantizeWeight args{};

  void check() {
    if (device.is_cuda()) weight.refuse("must be on the CPU (on a GPU, use torchao), got ", device.name());
    weight.has_shape({{"N"}, {"K"}}).is_float().has_contiguous_rows();
    if (bits != 8 && bits != 4) refuse(op, "bits must be 8 or 4, got ", bits);
    args.weight = weight.rows(), args.inputs = weight.size(1);
    args.out = {nullptr, int(bits), weight.size(0), ceil_div(args.inputs, kGroupInputs)};
    check_importance();
  }

  void check_importance() {
    const Scalars given = importance.has_shape({{"K", args.inputs}}).is_float().scalars();
    shares.resize(args.out.groups * kGroupInputs);
    float most = 0;
    for (int64_t input = 0; input < args.inputs; ++input) {
      const float value = shares[input] = given.get(input, 1);
      if (!(value > 0 && value < INFINITY)) importance.refuse("must be finite and above 0, got ", value, " at ", input);
      most = greater(most, value);
    }
    for (float& share : shares) share /= most;
    args.importance = shares.data();
  }

  void place_results() {
    args.out.data = result({args.out.outputs, args.out.groups, group_bytes(args.out.bits)}, Dtype::int8).data();
  }

  void run() {
    with_isa([&](auto isa) { quantize_weight_cpu<isa()>(args); });
  }
};

const Define<QuantizeWeightOp> quantize_weight("Tensor weight, int bits, Tensor? importance=None", "Tensor");

}  // namespace
}  // namespace specops
