// A team for each row, in one launch.
#include "common/team_launch.cuh"
#include "sampling/children.h"
#include "sampling/logprobs.h"
#include "sampling/target.cuh"

namespace specops {
namespace {

template <Extra kExtra>
__global__ void __launch_bounds__(kTeamThreads, kTeamBlocksPerSm)
    draw_children_kernel(const __grid_constant__ TeamMemory memory, const __grid_constant__ DrawChildren args) {
  GpuTarget<kExtra> rows(args.sampler, memory);
  draw_row(args, rows, rows.team_index());
}

template <Extra kExtra>
__global__ void __launch_bounds__(kTeamThreads, kTeamBlocksPerSm)
    token_logprobs_kernel(const __grid_constant__ TeamMemory memory, const __grid_constant__ TokenLogprobs args) {
  GpuTarget<kExtra> rows(args.sampler, memory);
  score_token(args, rows, rows.team_index());
}

template <class Kernel, class Args>
void launch_rows(const char* name, Kernel kernel, const Args& args, int64_t rows, const Device& device, void* stream) {
  constexpr size_t kSharedBytes = sizeof(GpuTarget<Extra::none>::Shared);
  if (rows == 0) return;
  const Teams teams = teams_for(kernel, kSharedBytes, rows, args.sampler.columns);
  const Tensor workspace = workspace_of(teams.bytes(), teams.counter_bytes(), device, stream);
  teams.launch(name, kernel, kSharedBytes, workspace.data(), stream, args);
}

}  // namespace

void draw_children_cuda(const DrawChildren& args, const Device& device, void* stream) {
  const auto kernel =
      args.sampler.token_ids ? draw_children_kernel<Extra::token_ids> : draw_children_kernel<Extra::none>;
  launch_rows("draw_children", kernel, args, args.rows, device, stream);
}

void token_logprobs_cuda(const TokenLogprobs& args, const Device& device, void* stream) {
  const auto kernel =
      args.sampler.has_edits() ? token_logprobs_kernel<Extra::edits> : token_logprobs_kernel<Extra::none>;
  launch_rows("token_logprobs", kernel, args, args.paths.batch.requests * args.paths.max_len, device, stream);
}

}  // namespace specops
