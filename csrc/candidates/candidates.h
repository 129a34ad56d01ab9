// Ops on candidates: [B, M] scores, tokens and parents, from which a draft tree is chosen.
#pragma once

#include "common/isa.h"
#include "common/views.h"

namespace specops {

struct Device;

constexpr int kMaxCandidates = 1 << 16;

struct Candidates {
  Scalars scores;
  Indices tokens, parents;
  int count = 0;
};

// Contiguous, `count` a request.
struct NewCandidates {
  float* scores;
  int64_t* tokens;
  int32_t* parents;
  int count;

  SPECOPS_INLINE void set(int64_t request, int node, float score, int64_t token, int64_t parent) const {
    const int64_t at = request * count + node;
    scores[at] = score, tokens[at] = token, parents[at] = int32_t(parent);
  }
};

// Each op works request by request, in `scratch_words()` of memory.

struct TreeSelect {
  Candidates from;
  int64_t requests, budget;
  int max_nodes;
  int64_t* tokens;
  int32_t *parents, *cu_nodes, *source;
  // What each request would keep but for the budget, `max_nodes` entries each, between the op's two phases.
  uint32_t* kept_keys;
  int32_t* kept_nodes;

  SPECOPS_INLINE int64_t scratch_words() const { return from.count; }
};

struct TreeGrow {
  Candidates from;
  int64_t requests;
  Indices read, mask, child_tokens;
  Scalars child_logprobs;
  int read_count, level, k, width;  // the last `level` nodes read have `k` children each; `width` are read next
  NewCandidates grown;
  int32_t* new_read;
  uint32_t* new_mask;
  int64_t* level_tokens;
  int32_t* origins;

  SPECOPS_INLINE int64_t scratch_words() const { return level * k; }
};

struct TreeMerge {
  Candidates first, second;
  int64_t requests;
  int length;                 // of the second's sequences; 0 if it is a tree
  FloatRows sequence_scores;  // with a stride for each of the three dimensions
  int slots;                  // of the hash table, a power of two
  NewCandidates merged;
  int32_t* places;

  SPECOPS_INLINE int64_t scratch_words() const { return 4 * int64_t(slots) + 2 * merged.count; }
};

template <Isa>
struct CandidatesCpu {
  static void run(const TreeSelect& args);
  static void run(const TreeGrow& args);
  static void run(const TreeMerge& args);
};

void candidates_cuda(const TreeSelect& args, const Device& device, void* stream);
void candidates_cuda(const TreeGrow& args, const Device& device, void* stream);
void candidates_cuda(const TreeMerge& args, const Device& device, void* stream);

}  // namespace specops
