// What turns a row of logits into a distribution: the arguments that verify, draw_children and token_logprobs share.
#pragma once

#include "common/views.h"

// The rules are written once for all devices. On a GPU, every thread that shares a row runs them in step.
#ifdef __CUDACC__
#define SPECOPS_RULE __device__ __forceinline__
#else
#define SPECOPS_RULE inline
#endif

namespace specops {

struct Device;

constexpr int kMaxVocabulary = 1 << 22;
constexpr int kMaxBiases = 1024, kMaxBannedStops = 512;  // a GPU indexes these in shared memory

enum class FilterOrder { transformers, vllm, sglang };
enum class Drawn { fixed, with_replacement, without_replacement };

// A bit for each token. Without words, every bit is set.
struct TokenBits {
  const int32_t* words = nullptr;
  int64_t stride = 0;

  SPECOPS_INLINE explicit operator bool() const { return words != nullptr; }
  // The bits from `token` to the end of its word.
  SPECOPS_INLINE uint32_t from(int token) const {
    return words ? uint32_t(words[(token >> 5) * stride]) >> (token & 31) : ~0u;
  }
  SPECOPS_INLINE bool has(int token) const { return from(token) & 1; }
};

SPECOPS_INLINE TokenBits bits_at(const Indices& masks, int64_t offset, int64_t stride) {
  return {masks ? static_cast<const int32_t*>(masks.data) + offset : nullptr, stride};
}

SPECOPS_INLINE TokenBits bits_at(const Indices& masks, int64_t row) {
  return bits_at(masks, row * masks.strides[0], masks.strides[1]);
}

struct Penalties {
  float repetition, presence, frequency;
  bool bias_last;

  SPECOPS_INLINE bool any() const { return repetition != 1 || presence != 0 || frequency != 0; }

  // `Float` may be a vector. `count` is how often the output holds the token, and `seen` is 1 if it or the prompt does.
  // Never makes a NaN, and never revives a forbidden token.
  template <class Float>
  SPECOPS_INLINE Float apply(Float logit, Float count, Float seen, Float bias) const {
    const Float zero{}, factor = seen > 0 ? zero + repetition : zero + 1, once = count > 0 ? zero + presence : zero;
    const Float first = bias_last ? logit - (frequency * count + once) : logit + bias;
    const Float scaled = first > 0 ? first / factor : first * factor;
    const Float edited = bias_last ? scaled + bias : scaled - (frequency * count + once);
    // Only infinities that meet leave a NaN. The bias then decides, unless it is finite.
    const Float settled = edited == edited   ? edited
                          : bias > FLT_MAX   ? bias
                          : bias >= -FLT_MAX ? logit
                                             : zero - INFINITY;
    return logit > -INFINITY ? settled : logit;
  }
};

// The tokens that a row's text has beyond the request's history.
struct Lineage {
  const Indices* tokens = nullptr;
  const Indices* parents = nullptr;  // none: the tokens are a chain, in row `start`
  int64_t start = 0;                 // of the tree in the packed batch
  int last = -1;

  SPECOPS_INLINE int64_t token(int index) const { return parents ? (*tokens)(start + index) : (*tokens)(start, index); }

  // A tree's root is history already.
  template <class Visit>
  SPECOPS_RULE void for_each(Visit visit) const {
    for (int index = last; index >= (parents ? 1 : 0); index = parents ? int((*parents)(start + index)) : index - 1) {
      visit(index);
    }
  }
};

// A row of logits, and whose it is.
struct Place {
  int64_t row;
  int slot;
  Lineage lineage;
  bool bans_stops;
};

// The default for work that can overlap the reading of a row.
struct Nothing {
  SPECOPS_INLINE void operator()() const {}
};

struct Sampler {
  FloatRows logits;
  int columns;        // of the logits
  int vocabulary;     // tokens are below this; it differs from `columns` only under `token_ids`
  Indices token_ids;  // each column's token
  Indices allowed;
  Indices min_tokens;  // by request

  Indices slots;  // everything below is by slot
  int slot_count;
  Scalars temperature, top_p, min_p;
  Indices top_k, seeds;
  FilterOrder order;
  Scalars repetition, presence, frequency, bias_values;
  Indices output_counts, prompt_mask, bias_tokens, stop_tokens;
  int bias_count, stop_count;

  SPECOPS_INLINE int slot(int64_t request) const {
    return int(slots ? lesser(greater<int64_t>(slots(request), -1), kMaxCount) : request);
  }
  SPECOPS_INLINE bool is_token(int64_t token) const { return token >= 0 && token < vocabulary; }
  SPECOPS_INLINE bool has_edits() const { return repetition || presence || frequency || bias_count || min_tokens; }

  SPECOPS_INLINE bool is_greedy(int64_t slot) const {
    return !(temperature.get(slot, 0) > 0) || (top_k && top_k(slot) == 1);
  }

  SPECOPS_INLINE bool bans_stops(int64_t request, int depth) const { return min_tokens && depth < min_tokens(request); }

  SPECOPS_INLINE Penalties penalties(int64_t slot) const {
    const float factor = repetition.get(slot, 1), once = presence.get(slot, 0), each = frequency.get(slot, 0);
    return {factor > 0 && factor <= FLT_MAX ? factor : 1, fabsf(once) <= FLT_MAX ? once : 0,
            fabsf(each) <= FLT_MAX ? each : 0, order == FilterOrder::sglang};
  }

  SPECOPS_INLINE int output_count(int64_t slot, int token) const {
    return output_counts ? int(lesser<int64_t>(greater<int64_t>(output_counts(slot, token), 0), 1 << 30)) : 0;
  }

  SPECOPS_INLINE bool in_prompt(int64_t slot, int token) const {
    return prompt_mask && bits_at(prompt_mask, slot).has(token);
  }

  SPECOPS_INLINE float bias(int64_t slot, int entry) const {
    const float value = bias_values(slot, entry);
    return value == value ? value : 0;
  }
};

}  // namespace specops
