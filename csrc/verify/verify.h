// verify: walks each request's tree and emits tokens with exactly the target's law.
#pragma once

#include "common/isa.h"
#include "common/views.h"

namespace specops {

constexpr int kMaxVocabulary = 1 << 22;

enum class Drawn { fixed, with_replacement, without_replacement };
enum Status : int32_t { kGoOn = 0, kStopped = 1, kAtLimit = 2, kUnusableRow = -1, kMalformed = -2 };

struct Verify {
  FloatRows logits;
  int vocabulary;
  Indices tokens, parents;
  Batch batch;
  int max_len;

  Scalars temperature, top_p, min_p;
  Indices seeds, positions, top_k, allowed, stop_tokens, max_tokens;
  int stop_count;

  Drawn drawn;
  FloatRows draft_probs;
  int64_t draft_row_count;
  int draft_vocabulary;
  Indices draft_rows, draft_columns;

  int64_t* out_tokens;
  int32_t *out_path, *out_lengths, *out_status;
};

template <Isa>
void verify_cpu(const Verify& args);

// How a call is spread over the GPU. It changes the time taken and never a token.
struct VerifyPlan {
  bool all_rows;  // decide every node at once, then follow the decisions
  int team;       // blocks that share a row
  int64_t workspace_bytes;
};

VerifyPlan plan_verify_cuda(const Verify& args);
void verify_cuda(const Verify& args, const VerifyPlan& plan, char* workspace, void* stream);

}  // namespace specops
