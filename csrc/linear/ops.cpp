#include "common/call.h"
#include "linear/linear.h"
#include "weights/checks.h"

namespace specops {
namespace {

struct LinearOp : Call {
  static constexpr const char* kName = "linear";
  using Call::Call;

  Tensor x = tensor("x");                 // [..., K]
  Tensor weight = tensor("weight");       // [N, K], or quantised
  Tensor bias = optional_tensor("bias");  // [N]
  Linear args{};
  QuantizedWeight quantized;

  void check() {
    if (device.is_cuda()) x.refuse("must be on the CPU (on a GPU, use torch's linear), got ", device.name());
    if (x.dims() == 0) x.refuse("must have shape [..., K], got []");
    x.has_type({Dtype::float32}).has_contiguous_rows();
    args.inputs = x.size(x.dims() - 1);
    if (is_quantized(weight)) {
      quantized = quantized_weight_of(weight, args.inputs);
    } else {
      check_float_weight();
    }
    args.outputs = weight.size(0);
    args.bias = bias.has_shape({{"N", args.outputs}}).is_float().scalars();
  }

  void check_float_weight() {
    weight.has_shape({{"N"}, {"K", args.inputs}}).is_float();
    args.weight = weight.rows();
    args.transposed = args.inputs > 1 && weight.stride(1) != 1;
    if (args.transposed) {
      if (weight.size(0) > 1 && weight.stride(0) != 1) {
        weight.refuse("must have a stride of 1, got strides [", weight.stride(0), ", ", weight.stride(1), "]");
      }
      args.weight.strides[0] = weight.stride(1) * weight.element_bytes();
    }
  }

  void place_results() {
    std::vector<int64_t> sizes(x.sizes(), x.sizes() + x.dims());
    sizes.back() = args.outputs;
    args.out = result(sizes, x).data<float>();
  }

  void run() {
    args.rows = 1;
    for (int64_t dim = 0; dim + 1 < x.dims(); ++dim) args.rows *= x.size(dim);
    std::vector<const float*> rows(args.rows, x.data<float>());
    for (int64_t row = 0; row < args.rows; ++row) {
      for (int64_t dim = x.dims() - 2, rest = row; dim >= 0; rest /= x.size(dim--)) {
        rows[row] += rest % x.size(dim) * x.stride(dim);
      }
    }
    args.x = rows.data();
    const QuantizedProduct product{quantized, args.bias, args.out};
    with_isa([&](auto isa) {
      quantized ? quantized_linear_cpu<isa()>({args.x, args.rows, args.inputs, &product, 1}) : linear_cpu<isa()>(args);
    });
  }
};

const Define<LinearOp> linear("Tensor x, Tensor weight, Tensor? bias=None", "Tensor");

}  // namespace
}  // namespace specops
