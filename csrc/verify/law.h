// The distributions that verify draws from. They are described, never stored: each pass recomputes them from the rows.
#pragma once

#include "common/random.h"
#include "verify/verify.h"

namespace specops {

// A token and its score as one number whose maximum is the best score, then the lowest id. 0 stands for no token.
using Ranked = uint64_t;
constexpr Ranked kSawNan = ~Ranked(0);

SPECOPS_INLINE Ranked ranked(float score, int token) { return Ranked(order_key(score)) << 32 | ~uint32_t(token); }
SPECOPS_INLINE int token_of(Ranked best) { return int(~uint32_t(best)); }
SPECOPS_INLINE float score_of(Ranked best) { return best ? from_order_key(uint32_t(best >> 32)) : -INFINITY; }

// The target's law after one node. Every filter keeps the likeliest tokens, so together they are one floor.
struct Law {
  int64_t row;
  float top;    // the largest allowed logit
  int best;     // the first token that has it
  float scale;  // 1 / temperature
  float floor;  // the least logit that survives; above -inf

  // Written so that logits of +inf get 0, not NaN.
  SPECOPS_INLINE float log_weight(float logit) const { return logit < top ? (logit - top) * scale : 0.0f; }
  SPECOPS_INLINE float weight(float logit) const { return logit >= floor ? expf(log_weight(logit)) : 0.0f; }

  SPECOPS_INLINE Ranked perturbed(float logit, int token, uint64_t key) const {
    return ranked(log_weight(logit) + gumbel(token_bits(key, uint32_t(token))), token);
  }
};

struct Mass {
  double total;
  double above;  // of the logits strictly over a pivot

  SPECOPS_INLINE bool is_within(float top_p) const { return above < top_p * total; }
};

// Weights that no draw can have come from count as 0.
SPECOPS_INLINE float draft_weight(float stored) { return stored > 0 && stored <= FLT_MAX ? stored : 0.0f; }

// What rejected children leave of a law: (weight - root^2 * draft weight)+, and nothing on a rejected token.
struct Residual {
  Law law;
  const char* draft;  // its row of draft_probs
  float root;         // the factor's square root, as the factor itself can pass float32's range
  int rejected;       // how many tokens the back end's list holds

  SPECOPS_INLINE float weight(float logit, float draft_value) const {
    return fmaxf(law.weight(logit) - draft_value * root * root, 0.0f);
  }
};

SPECOPS_INLINE Ranked perturbed_weight(float weight, int token, uint64_t key) {
  return ranked(logf(weight) + gumbel(token_bits(key, uint32_t(token))), token);
}

// -inf where the grammar forbids the token.
SPECOPS_INLINE float logit_at(const Verify& args, int64_t row, int token) {
  if (args.allowed && !(args.allowed(row, token / 32) >> token % 32 & 1)) return -INFINITY;
  return load_float(args.logits(row), args.logits.type, token);
}

SPECOPS_INLINE float draft_at(const Verify& args, const char* draft, int token) {
  const int64_t column = args.draft_columns ? args.draft_columns(token) : token;
  if (column < 0 || column >= args.draft_vocabulary) return 0;
  return draft_weight(load_float(draft, args.draft_probs.type, column));
}

}  // namespace specops
