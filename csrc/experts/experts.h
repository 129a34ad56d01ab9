// expert_linear: each token's rows times the matrices of the experts that it chose.
#pragma once

#include "common/isa.h"
#include "common/views.h"

namespace specops {

struct ExpertWeights {
  FloatRows rows;   // (expert, output), or (expert, input) when transposed
  bool transposed;  // stored [experts, inputs, outputs], as gpt-oss's are
  int64_t count, inputs, outputs;
};

struct ExpertLinear {
  const float* x;
  int64_t x_strides[2];  // by token and by choice
  Indices experts;       // (token, choice), all valid
  ExpertWeights weights;
  Scalars bias;  // (expert, output)
  float* out;    // [tokens, choices, outputs]
  int64_t tokens, choices;
};

template <Isa>
void expert_linear_cpu(const ExpertLinear& args);

}  // namespace specops
