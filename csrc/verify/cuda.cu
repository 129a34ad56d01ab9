// Few rows: a team for every node at once, then a walk over their decisions. Many rows: a team for every request,
// reading only the rows that it walks. Either way teams grow until the chip is full.
#include "common/team_launch.cuh"
#include "verify/rows.cuh"
#include "verify/walk.h"

namespace specops {
namespace {

struct Workspace {
  Decision* decisions;  // [T], if every node is decided at once
  Trial* trials;        // [T], beside them, for a traversal
  Trails trails;
};

// One kernel serves both launches, so that the passes are compiled once.
template <bool kExtras, bool kTraversal>
__global__ void __launch_bounds__(kTeamThreads, kTeamBlocksPerSm)
    verify_kernel(const __grid_constant__ TeamMemory memory, const __grid_constant__ Verify args,
                  const __grid_constant__ Workspace workspace, bool decides_rows) {
  GpuRows<kExtras> rows(args, memory, workspace.trails);
  const int64_t request = decides_rows ? args.batch.owner(rows.team_index()) : rows.team_index();
  if (request == args.batch.requests) return;
  Walk<GpuRows<kExtras>, kTraversal> walk(args, rows, request);
  decides_rows ? walk.jump_to(rows.team_index()) : walk.start();
  while (walk.goes_on()) {
    const int64_t row = walk.row();
    // Bad cu_nodes can give a row to two requests; it was decided for one of them.
    const bool is_decided = !decides_rows && workspace.decisions && args.batch.owner(row) == rows.team_index();
    const Decision decision = is_decided ? workspace.decisions[row] : walk.decide();
    const bool has_trial = kTraversal && decision.token == Decision::kPending;
    if (decides_rows) {
      if (rows.writes()) workspace.decisions[row] = decision;
      if (rows.writes() && has_trial) workspace.trials[row] = walk.trial();
      return;
    }
    if (is_decided && has_trial) walk.trial() = workspace.trials[row];
    walk.advance(decision, !is_decided);
  }
}

}  // namespace

void verify_cuda(const Verify& args, const Device& device, void* stream) {
  const int64_t rows = args.batch.rows, requests = args.batch.requests;
  if (requests == 0) return;
  const bool traversal = args.rule == Rule::traversal;
  const bool extras =
      args.sampler.has_edits() || args.rule == Rule::kseq || args.drafts.are_logits || args.drafts.tokens;
  const auto kernel = traversal ? verify_kernel<true, true>
                      : extras  ? verify_kernel<true, false>
                                : verify_kernel<false, false>;
  constexpr size_t kSharedBytes = sizeof(TargetShared<DraftShared>);
  const auto teams = [&](int64_t count) { return teams_for(kernel, kSharedBytes, count, args.sampler.columns); };

  // A walk over decisions reads no row, unless it is a traversal.
  const bool all_rows = rows > requests && rows <= multiprocessors() && args.max_len > 1;
  const Teams deciders = all_rows ? teams(rows) : Teams{0, 1};
  const Teams walkers = all_rows && !traversal ? Teams{requests, 1} : teams(requests);
  const int trail_length = traversal ? int(lesser<int64_t>(lesser(args.max_len, kMaxNodes), rows)) : 0;
  const int64_t zeroed = deciders.bytes() + walkers.bytes(), trials = traversal ? deciders.count : 0;
  const int64_t trail_trials = walkers.count * walkers.size * trail_length;
  const Tensor memory = workspace_of(
      zeroed + deciders.count * sizeof(Decision) + (trials + trail_trials) * sizeof(Trial), zeroed, device, stream);

  Decision* decisions = reinterpret_cast<Decision*>(memory.data() + zeroed);
  Trial* first_trial = reinterpret_cast<Trial*>(decisions + deciders.count);
  const Workspace workspace{all_rows ? decisions : nullptr, first_trial, {first_trial + trials, trail_length}};
  deciders.launch("verify's rows", kernel, kSharedBytes, memory.data(), stream, args, workspace, true);
  walkers.launch("verify", kernel, kSharedBytes, memory.data() + deciders.bytes(), stream, args, workspace, false);
}

}  // namespace specops
