// The two halves of a Llama layer around its attention, for the decoding loop on a CPU. Activations are dense float32.
#pragma once

#include "experts/experts.h"
#include "linear/linear.h"
#include "weights/weights.h"

namespace specops {

struct RmsNorm {
  const float* weight;  // null: no norm
  float eps;
};

struct Projection {
  FloatRows weight;
  QuantizedWeight quantized;  // in its place
  Scalars bias;
  int64_t inputs, outputs;
};

struct BeforeAttention {
  const float* x;
  RmsNorm norm, head_norms[2];
  Projection projections[3];  // queries, keys and values
  const float *cos, *sin;     // [rows, head_dim]
  float* out[3];
  int64_t rows, head_dim;
};

// An MLP of SwiGLU experts. A row takes those with the highest logits, weighted by their softmax.
struct Mixture {
  Projection router;
  ExpertWeights gate_up, down;
  int64_t choices;   // 0: the MLP is dense
  bool renormalize;  // the softmax is over the chosen experts alone
};

struct AfterAttention {
  const float *x, *attended;  // null attended: the attention half is skipped
  RmsNorm norm;
  Projection output, gate, up, down;
  Mixture mixture;
  float scale = 1;  // of what each half adds to x
  float* out;
  int64_t rows;
  bool has_mlp;
};

template <Isa>
void before_attention_cpu(const BeforeAttention& args);

template <Isa>
void after_attention_cpu(const AfterAttention& args);

}  // namespace specops
