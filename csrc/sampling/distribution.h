// The distributions that tokens are drawn from. They are described, never stored: each pass recomputes them from a row.
#pragma once

#include "common/random.h"
#include "sampling/sampler.h"

namespace specops {

// A column and its score as one number whose maximum is the best score, then the lowest column. 0 stands for none.
using Ranked = uint64_t;
constexpr Ranked kSawNan = ~Ranked(0);
constexpr int kMaxRanked = 256;  // the most that one pass lists

SPECOPS_INLINE Ranked ranked(float score, int column) { return Ranked(order_key(score)) << 32 | ~uint32_t(column); }
SPECOPS_INLINE int column_of(Ranked best) { return int(~uint32_t(best)); }
SPECOPS_INLINE float score_of(Ranked best) { return best ? from_order_key(uint32_t(best >> 32)) : -INFINITY; }

SPECOPS_INLINE float inverse_of(float temperature) { return fminf(fmaxf(1 / temperature, FLT_MIN), 1e37f); }

// A GPU takes 2 to the power of a rounded product and flushes tiny weights to 0, as the CPU's vectors do. That is two
// instructions, where __expf has five.
SPECOPS_INLINE float weight_of_log(float log_weight) {
#ifdef __CUDA_ARCH__
  float weight;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(weight) : "f"(log_weight * 1.44269504f));
  return weight;
#else
  return expf(log_weight);
#endif
}

// The distribution after one row. Every filter keeps the likeliest tokens, so together they are one floor.
struct Distribution {
  float top;    // the largest allowed logit
  int best;     // the first column that has it
  float scale;  // 1 / temperature
  float floor;  // the least logit that survives; above -inf

  // Written so that logits of +inf get 0, not NaN.
  SPECOPS_INLINE float log_weight(float logit) const { return logit < top ? (logit - top) * scale : 0.0f; }
  SPECOPS_INLINE float weight(float logit) const { return logit >= floor ? weight_of_log(log_weight(logit)) : 0.0f; }

  SPECOPS_INLINE float perturbed(float logit, int token, uint64_t key) const {
    return log_weight(logit) + gumbel(token_bits(key, uint32_t(token)));
  }
};

SPECOPS_INLINE Distribution unfiltered(Ranked peak, float scale) {
  const float top = score_of(peak);
  return {top, column_of(peak), scale, top == INFINITY ? INFINITY : -FLT_MAX};
}

struct Mass {
  double total;
  double above;  // of the logits strictly over a pivot

  SPECOPS_INLINE bool is_within(float top_p) const { return above < top_p * total; }
};

}  // namespace specops
