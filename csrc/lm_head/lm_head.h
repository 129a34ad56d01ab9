// lm_head_topk: the best tokens of a head, without its logits ever being stored.
#pragma once

#include "common/isa.h"
#include "common/views.h"
#include "weights/weights.h"

namespace specops {

constexpr int kMaxHeadBest = 64;

struct LmHead {
  FloatRows hidden, weight;
  int64_t queries, depth;
  int candidates;  // for each query: the rows listed, or all the weight's
  int k;
  Indices rows;  // (query, candidate)
  bool rows_by_query;
  Indices token_ids, allowed;
  int64_t allowed_tokens;  // that `allowed` has bits for
  Scalars bias, scale, temperature;
  Indices seeds, positions;
  int64_t* out_tokens;
  float *out_logprobs, *out_lse;
  float *out_entropy, *out_noise;  // optional
  int64_t entropy_stride, noise_strides[2];
  QuantizedWeight quantized;  // in the place of `weight`

  int64_t row(int64_t query, int candidate) const { return rows ? rows(query, candidate) : candidate; }
  int64_t token(int64_t row) const { return row >= 0 && token_ids ? token_ids(row) : row; }
  bool allows(int64_t query, int64_t token) const {
    return token >= 0 && (!allowed || (token < allowed_tokens && allowed(query, token >> 5) >> (token & 31) & 1));
  }
};

template <Isa>
void lm_head_topk_cpu(const LmHead& args);

}  // namespace specops
