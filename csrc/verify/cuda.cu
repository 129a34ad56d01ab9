// Few rows: a team for every node at once, then a walk over their decisions. Many rows: a team for every request,
// reading only the rows that it walks.
#include "common/workspace.cuh"
#include "sampling/launch.cuh"
#include "verify/rows.cuh"
#include "verify/walk.h"

namespace specops {
namespace {

using Rows = GpuRows<Extra::edits>;

struct Workspace {
  Decision* decisions;  // [T], if every node is decided at once
  Trial* trials;        // [T], beside them, for a traversal
  WalkPlan plan;
};

// The walk reads these one after another, between its passes.
__device__ __forceinline__ void prefetch_request(const Verify& args, int64_t request, bool with_root) {
  const Sampler& sampler = args.sampler;
  const int slot = sampler.slot(request);
  if (slot < 0 || slot >= sampler.slot_count) return;
  prefetch(sampler.temperature, slot), prefetch(sampler.top_p, slot), prefetch(sampler.min_p, slot);
  prefetch(sampler.top_k, slot), prefetch(sampler.seeds, slot), prefetch(sampler.stop_tokens, slot);
  prefetch(args.positions, request), prefetch(args.max_tokens, request);
  const Span span = args.batch.span(request);
  if (with_root && span.count) prefetch_row(sampler.logits(span.begin), sampler.logits.type, sampler.columns);
  const int64_t row = span.begin + threadIdx.x;
  if (threadIdx.x < span.count) prefetch(args.tokens, row), prefetch(args.parents, row);
}

// One kernel serves both launches, so that the passes are compiled once.
template <bool kTraversal>
__global__ void __launch_bounds__(kTeamThreads, kTeamBlocksPerSm)
    verify_kernel(const __grid_constant__ Slicing slicing, const __grid_constant__ Verify args,
                  const __grid_constant__ Workspace workspace, bool decides_rows) {
  const int64_t request = decides_rows ? args.batch.owner(Team::index()) : Team::index();
  if (request == args.batch.requests) return;
  prefetch_request(args, request, workspace.plan.children_ahead);
  Rows rows(args, slicing, workspace.plan);
  Walk<Rows, kTraversal> walk(args, rows, request);
  decides_rows ? walk.jump_to(Team::index()) : walk.start();
  while (walk.goes_on()) {
    const int64_t row = walk.row();
    // Bad cu_nodes can give a row to two requests; it was decided for one of them.
    const bool is_decided = !decides_rows && workspace.decisions && args.batch.owner(row) == Team::index();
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

// A wrong guess costs bandwidth, which only a small batch has to spare.
int children_ahead(const Verify& args) {
  constexpr int64_t kSpareBytes = 10 << 20, kMostChildren = 4;
  const int64_t row_bytes = args.sampler.columns * float_bytes(args.sampler.logits.type);
  return int(lesser(kMostChildren, kSpareBytes / (args.batch.requests * row_bytes)));
}

}  // namespace

void verify_cuda(const Verify& args, const Device& device, void* stream) {
  const int64_t rows = args.batch.rows, requests = args.batch.requests;
  if (requests == 0) return;
  const bool traversal = args.rule == Rule::traversal;
  const auto kernel = traversal ? verify_kernel<true> : verify_kernel<false>;
  const auto teams = [&](int64_t count) { return RowTeams(kernel, sizeof(Rows::Shared), args.sampler, count); };
  RowTeams walkers = teams(requests);

  // Deciding every node pays only while the chip has room to give each the team that a walk would get.
  const bool all_rows = rows > requests && args.max_len > 1 && walkers.has_room_for(rows);
  if (all_rows && !traversal) walkers.shrink_to_blocks();  // that walk reads no row
  const int trail_length = traversal ? int(lesser<int64_t>(lesser(args.max_len, kMaxNodes), rows)) : 0;
  const int64_t decided = all_rows ? rows : 0, trials = traversal ? decided : 0;
  const int64_t bytes = decided * sizeof(Decision) + (trials + walkers.blocks() * trail_length) * sizeof(Trial);
  const Tensor memory = bytes ? workspace_of(bytes, 0, device, stream) : Tensor();

  Decision* decisions = memory.data<Decision>();
  Trial* first_trial = reinterpret_cast<Trial*>(decisions + decided);
  const WalkPlan plan{first_trial + trials, trail_length, all_rows ? 0 : children_ahead(args)};
  const Workspace workspace{all_rows ? decisions : nullptr, first_trial, plan};
  if (all_rows) teams(rows).launch("verify's rows", stream, args, workspace, true);
  walkers.launch("verify", stream, args, workspace, false);
}

}  // namespace specops
