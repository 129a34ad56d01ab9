// Weights of 8 or 4 bits in groups: their layout, the rounding that makes them, and their products.
#pragma once

#include "common/isa.h"
#include "common/views.h"

namespace specops {

constexpr int kGroupInputs = 32;   // share a scale
constexpr int kPanelOutputs = 16;  // lie side by side, so that no sum crosses a vector's lanes

// What one output's group takes: a bfloat16 scale, and the codes.
constexpr int group_bytes(int bits) { return 2 + kGroupInputs * bits / 8; }

// A panel holds its groups in order. Each starts with the outputs' scales, and goes on in steps of a word an output.
// At 8 bits, a word has the signed codes of 4 inputs. At 4 bits, it has 8 codes plus 8: the first four in its bytes'
// low halves. Only the last panel may have fewer outputs.
struct QuantizedWeight {
  char* data = nullptr;
  int bits = 0;  // 0: the weight is not quantised
  int64_t outputs = 0, groups = 0;

  explicit operator bool() const { return bits != 0; }
  int64_t panels() const { return ceil_div(outputs, kPanelOutputs); }
  int64_t panel_bytes() const { return kPanelOutputs * groups * group_bytes(bits); }
  char* panel(int64_t index) const { return data + index * panel_bytes(); }
  int outputs_in(int64_t index) const { return int(lesser<int64_t>(kPanelOutputs, outputs - index * kPanelOutputs)); }
};

struct QuantizeWeight {
  FloatRows weight;
  int64_t inputs;
  QuantizedWeight out;
  const float* importance;  // of each input's squared error, up to 1, for whole groups
};

struct QuantizedProduct {
  QuantizedWeight weight;
  Scalars bias;
  float* out;  // [rows, outputs]
};

// Several weights of the same bits meet the same rows, which are then rounded once.
struct QuantizedLinear {
  const float* const* x;  // one pointer a row
  int64_t rows, inputs;
  const QuantizedProduct* products;
  int count;
};

template <Isa>
void quantize_weight_cpu(const QuantizeWeight& args);

template <Isa>
void quantized_linear_cpu(const QuantizedLinear& args);

}  // namespace specops
