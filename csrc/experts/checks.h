// The checks of a layer's experts, for every op that takes them.
#pragma once

#include "common/tensor.h"
#include "experts/experts.h"

namespace specops {

// -1 allows any number of experts, or of outputs.
inline ExpertWeights expert_weights_of(const Tensor& weight, int64_t count, int64_t inputs, int64_t outputs = -1) {
  weight.has_shape({{"E", count}, {"N", outputs}, {"K", inputs}}).is_float();
  const bool transposed = weight.size(2) > 1 && weight.stride(2) != 1;
  if (transposed && weight.size(1) > 1 && weight.stride(1) != 1) {
    weight.refuse("must have a stride of 1 along N or K, got ", weight.stride(1), " and ", weight.stride(2));
  }
  FloatRows rows = weight.rows();
  if (transposed) rows.strides[1] = weight.stride(2) * weight.element_bytes();
  return {rows, transposed, weight.size(0), weight.size(2), weight.size(1)};
}

}  // namespace specops
