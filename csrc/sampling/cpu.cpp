#include "sampling/children.h"
#include "sampling/cpu_target.h"
#include "sampling/logprobs.h"

namespace specops::SPECOPS_ISA {
namespace {

void draw_children(const DrawChildren& args) {
  const Sampler& sampler = args.sampler;
  std::vector<int> tokens(sampler.token_ids ? sampler.columns : 0);
  for (size_t column = 0; column < tokens.size(); ++column) {
    const int64_t token = sampler.token_ids(column);
    tokens[column] = sampler.is_token(token) ? int(token) : -1;
  }
  share_rows(args.rows, sampler.columns, [&](TaskQueue& queue, bool splits) {
    CpuTarget rows(sampler, splits, {tokens.empty() ? nullptr : tokens.data()});
    for (int64_t row; queue.take(row);) draw_row(args, rows, row);
  });
}

// A thread takes whole requests, as their tokens share a history.
void token_logprobs(const TokenLogprobs& args) {
  share_rows(args.paths.batch.requests, args.sampler.columns, [&](TaskQueue& queue, bool splits) {
    CpuTarget rows(args.sampler, splits);
    for (int64_t request; queue.take(request);) {
      for (int64_t k = 0; k < args.paths.max_len; ++k) score_token(args, rows, request * args.paths.max_len + k);
    }
  });
}

}  // namespace
}  // namespace specops::SPECOPS_ISA

template <specops::Isa>
void specops::draw_children_cpu(const DrawChildren& args) {
  SPECOPS_ISA::draw_children(args);
}
template void specops::draw_children_cpu<specops::Isa::SPECOPS_ISA>(const DrawChildren&);

template <specops::Isa>
void specops::token_logprobs_cpu(const TokenLogprobs& args) {
  SPECOPS_ISA::token_logprobs(args);
}
template void specops::token_logprobs_cpu<specops::Isa::SPECOPS_ISA>(const TokenLogprobs&);
