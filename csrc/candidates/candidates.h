// Ops on candidates: [B, M] scores, tokens and parents, from which a draft tree is chosen.
#pragma once

#include "common/isa.h"
#include "common/views.h"

namespace specops {

struct Device;

constexpr int kMaxCandidates = 1 << 16;
constexpr int kMaxBlockSide = 64, kMaxRank = 4096;  // block_tree's L and K, and its R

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

// An entry of one of block_tree's sorted rows.
struct alignas(8) Choice {
  float score;
  int32_t column;
};

struct GrownNode {
  int32_t token, parent;
  int32_t drawn_depth;  // of the candidates that its children were drawn from, or -1
};

struct BlockTree {
  int64_t requests, budget;
  Indices roots, tokens, seeds, positions;
  FloatRows logprobs;  // with a stride for each of the three dimensions
  FloatRows predecessors, successors, gates;
  Scalars temperature;
  int depths, k, rank, vocabulary, max_nodes, max_children;  // `rank` is 0 without a neighbour score
  bool draws, packed;
  NewCandidates out;  // as one request
  int32_t* cu_nodes;
  int64_t* draft_tokens;
  float* draft_probs;
  // Between the op's two phases: `max_nodes` entries a request, and `k` weights for each.
  struct {
    uint32_t* keys;
    GrownNode* nodes;
    float* weights;
  } grown;

  SPECOPS_INLINE bool samples(int64_t request) const { return temperature.get(request, 0) > 0; }
  SPECOPS_INLINE bool draws_for(int64_t request) const { return draws && samples(request); }
  SPECOPS_INLINE float logprob(int64_t request, int depth, int column) const {
    return load_float(logprobs(request, depth, column), logprobs.type, 0);
  }
  // The root has one row. Every other depth has one for each candidate above it, unless they would all be the same.
  SPECOPS_INLINE int row_index(int depth, int column) const {
    return rank && depth ? 1 + (depth - 1) * k + column : depth;
  }
  SPECOPS_INLINE int row_count() const { return row_index(depths, 0); }
  SPECOPS_INLINE int64_t scratch_words() const { return 7 * max_nodes; }
};

template <Isa>
struct CandidatesCpu {
  static void run(const TreeSelect& args);
  static void run(const TreeGrow& args);
  static void run(const TreeMerge& args);
  static void run(const BlockTree& args);
};

void candidates_cuda(const TreeSelect& args, const Device& device, void* stream);
void candidates_cuda(const TreeGrow& args, const Device& device, void* stream);
void candidates_cuda(const TreeMerge& args, const Device& device, void* stream);
void candidates_cuda(const BlockTree& args, const Device& device, void* stream);

}  // namespace specops
