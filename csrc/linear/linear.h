// linear: float32 rows times a weight matrix that stays in its own type and place.
#pragma once

#include "common/isa.h"
#include "common/views.h"

namespace specops {

struct Linear {
  const float* const* x;  // one pointer a row
  FloatRows weight;       // (output), or (input) when transposed
  bool transposed;        // stored [inputs, outputs], as GPT-2's are
  Scalars bias;
  float* out;  // [rows, outputs]
  int64_t rows, inputs, outputs;
};

template <Isa>
void linear_cpu(const Linear& args);

}  // namespace specops
