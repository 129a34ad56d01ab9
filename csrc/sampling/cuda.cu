// A team for each row, in one launch.
#include "sampling/children.h"
#include "sampling/launch.cuh"
#include "sampling/logprobs.h"
#include "sampling/target.cuh"

namespace specops {
namespace {

__global__ void __launch_bounds__(kTeamThreads, kTeamBlocksPerSm)
    draw_children_kernel(const __grid_constant__ Slicing slicing, const __grid_constant__ DrawChildren args) {
  GpuTarget<Extra::token_ids> rows(args.sampler, slicing);
  draw_row(args, rows, Team::index());
}

__global__ void __launch_bounds__(kTeamThreads, kTeamBlocksPerSm)
    token_logprobs_kernel(const __grid_constant__ Slicing slicing, const __grid_constant__ TokenLogprobs args) {
  GpuTarget<Extra::edits> rows(args.sampler, slicing);
  score_token(args, rows, Team::index());
}

}  // namespace

void draw_children_cuda(const DrawChildren& args, const Device&, void* stream) {
  if (args.rows == 0) return;
  RowTeams(draw_children_kernel, sizeof(TargetShared<>), args.sampler, args.rows).launch("draw_children", stream, args);
}

void token_logprobs_cuda(const TokenLogprobs& args, const Device&, void* stream) {
  const int64_t rows = args.paths.batch.requests * args.paths.max_len;
  if (rows == 0) return;
  RowTeams(token_logprobs_kernel, sizeof(TargetShared<>), args.sampler, rows).launch("token_logprobs", stream, args);
}

}  // namespace specops
