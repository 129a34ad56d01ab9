// Few rows: a team for every node at once, then a walk over their decisions. Many rows: a team for every request,
// reading only the rows that it walks. Either way teams grow until the chip is full.
#include "verify/rows.cuh"
#include "verify/walk.h"

namespace specops {
namespace {

constexpr int kBlocksPerSm = 2;
constexpr int kLeastTokensPerBlock = 512;

__global__ void __launch_bounds__(kTeamThreads, kBlocksPerSm)
    decide_rows_kernel(const __grid_constant__ Verify args, const __grid_constant__ TeamMemory memory,
                       Decision* decisions) {
  RowsShared& shared = shared_memory<RowsShared>();
  Team team(memory, shared.team);
  GpuRows rows(args, team, shared);
  const int64_t row = team.index(), request = args.batch.owner(row);
  if (request == args.batch.requests) return;
  Walk<GpuRows> walk(args, rows, request);
  const int depth = walk.depth_of(row);
  if (depth < 0) return;
  const Decision decision = walk.decide(row, depth);
  if (rows.writes()) decisions[row] = decision;
}

__global__ void __launch_bounds__(kTeamThreads, kBlocksPerSm)
    walk_kernel(const __grid_constant__ Verify args, const __grid_constant__ TeamMemory memory,
                const Decision* decisions) {
  RowsShared& shared = shared_memory<RowsShared>();
  Team team(memory, shared.team);
  GpuRows rows(args, team, shared);
  const int64_t request = team.index();
  Walk<GpuRows> walk(args, rows, request);
  walk.run([&](int64_t row, int depth) {
    // Bad cu_nodes can give a row to two requests; it was decided for one of them.
    return decisions && args.batch.owner(row) == request ? decisions[row] : walk.decide(row, depth);
  });
}

int multiprocessors() {
  int device = 0, count = 0;
  check_cuda(cudaGetDevice(&device), "finding the device");
  check_cuda(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "counting multiprocessors");
  return count;
}

template <class Kernel>
int resident_blocks_per_sm(Kernel kernel) {
  int blocks = 0;
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, kTeamThreads, sizeof(RowsShared)),
             "finding verify's occupancy");
  return lesser(blocks, kBlocksPerSm);
}

int64_t team_count(const Verify& args, bool all_rows) { return all_rows ? args.batch.rows : args.batch.requests; }

}  // namespace

VerifyPlan plan_verify_cuda(const Verify& args) {
  const int64_t sms = multiprocessors();
  const bool all_rows = args.batch.rows > args.batch.requests && args.batch.rows <= sms && args.max_len > 1;
  const int64_t teams = greater<int64_t>(1, team_count(args, all_rows));
  const int64_t resident =
      sms * (all_rows ? resident_blocks_per_sm(decide_rows_kernel) : resident_blocks_per_sm(walk_kernel));
  const int64_t most = lesser(sms, ceil_div(args.vocabulary, kLeastTokensPerBlock));
  const int team = int(greater<int64_t>(1, lesser(most, resident / teams)));
  return {all_rows, team, TeamMemory::bytes(teams, team) + (all_rows ? teams * int64_t(sizeof(Decision)) : 0)};
}

void verify_cuda(const Verify& args, const VerifyPlan& plan, char* workspace, void* stream) {
  if (args.batch.requests == 0) return;
  const int64_t teams = team_count(args, plan.all_rows), counter_bytes = TeamMemory::counter_bytes(teams, plan.team);
  if (counter_bytes) {
    check_cuda(cudaMemsetAsync(workspace, 0, counter_bytes, static_cast<cudaStream_t>(stream)), "clearing counters");
  }
  const TeamMemory memory{reinterpret_cast<unsigned*>(workspace),
                          reinterpret_cast<uint64_t*>(workspace + counter_bytes), plan.team};
  const auto launch = [&](const char* name, int64_t count, int team) {
    return Launch{name, dim3(unsigned(count * team)), kTeamThreads, stream, sizeof(RowsShared), team > 1};
  };
  if (!plan.all_rows) return launch("verify", teams, plan.team)(walk_kernel, args, memory, nullptr);
  Decision* decisions = reinterpret_cast<Decision*>(workspace + TeamMemory::bytes(teams, plan.team));
  launch("verify's rows", teams, plan.team)(decide_rows_kernel, args, memory, decisions);
  launch("verify", args.batch.requests, 1)(walk_kernel, args, TeamMemory{nullptr, nullptr, 1}, decisions);
}

}  // namespace specops
