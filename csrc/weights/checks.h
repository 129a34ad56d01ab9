// The checks of a quantised weight, for every op that takes one.
#pragma once

#include "common/tensor.h"
#include "weights/weights.h"

namespace specops {

inline bool is_quantized(const Tensor& weight) { return weight.type() == Dtype::int8 && weight.dims() == 3; }

// -1 allows any number of inputs or of outputs.
inline QuantizedWeight quantized_weight_of(const Tensor& weight, int64_t inputs, int64_t outputs = -1) {
  if (weight.device().is_cuda()) {
    weight.refuse("is quantised, so it must be on the CPU (on a GPU, use torchao), got ", weight.device().name());
  }
  weight.has_shape({{"N", outputs}, {"ceil(K / 32)", inputs < 0 ? -1 : ceil_div(inputs, kGroupInputs)}, {"bytes"}});
  const int bits = weight.size(2) == group_bytes(8) ? 8 : 4;
  if (weight.size(2) != group_bytes(bits)) {
    weight.refuse("must have 34 or 18 bytes a group, as from quantize_weight, got ", weight.size(2));
  }
  weight.is_dense(weight.sizes(), weight.dims(), weight.torch_type());
  return {weight.data(), bits, weight.size(0), weight.size(1)};
}

}  // namespace specops
