// A block for each request. Its scratch is shared memory, unless the request is too large for that.
#include "candidates/block_tree.cuh"
#include "common/workspace.cuh"

namespace specops {
namespace {

constexpr size_t kMostSharedBytes = 48 << 10;
constexpr int kBlocksPerSm = 2;  // left to itself, ptxas spills to reach an occupancy that no batch needs

__device__ __forceinline__ uint32_t* shared_scratch() {
  return reinterpret_cast<uint32_t*>(&shared_memory<Block::Shared>() + 1);
}

template <class Args>
__global__ void __launch_bounds__(Block::kThreads, kBlocksPerSm)
    serve_kernel(const __grid_constant__ Args args, uint32_t* spilled) {
  Block block(shared_memory<Block::Shared>());
  // Two calls, so that the usual one's addresses are known to be in shared memory.
  spilled ? serve(args, block, blockIdx.x, spilled + blockIdx.x * args.scratch_words())
          : serve(args, block, blockIdx.x, shared_scratch());
}

template <class Args>
__global__ void __launch_bounds__(Block::kThreads, kBlocksPerSm)
    pack_kernel(const __grid_constant__ Args args, int64_t share) {
  Block block(shared_memory<Block::Shared>());
  pack(args, block, blockIdx.x * share, lesser(args.requests, (blockIdx.x + 1) * share), shared_scratch());
}

__global__ void __launch_bounds__(Block::kThreads, kBlocksPerSm)
    rows_kernel(const __grid_constant__ BlockTree args, Choice* tables) {
  const int64_t request = blockIdx.x;
  Choice* table = tables + request * args.row_count() * args.k;
  shared_memory<RowTile>().make_rows(args, request, blockIdx.y, blockIdx.z * RowTile::kRows, table);
}

// Every step of the search waits for a row, so the whole block first copies them to shared memory, if they fit.
__global__ void __launch_bounds__(Block::kThreads, kBlocksPerSm)
    grow_kernel(const __grid_constant__ BlockTree args, const Choice* __restrict__ tables, int copied,
                uint32_t* spilled) {
  const int64_t request = blockIdx.x;
  const Choice* choices = tables + request * args.row_count() * args.k;
  GrowthShared& shared = shared_memory<GrowthShared>();
  Choice* copy = &shared_memory<Choice>(sizeof shared);
  uint32_t* scratch = reinterpret_cast<uint32_t*>(copy + copied);
  if (!copied) return shared.grow(args, request, choices, spilled ? spilled + request * args.scratch_words() : scratch);
#pragma unroll 8
  for (int i = threadIdx.x; i < copied; i += Block::kThreads) copy[i] = choices[i];
  __syncthreads();
  shared.grow(args, request, copy, scratch);  // apart, so that its addresses are known to be in shared memory
}

template <class Args>
void serve_all(const char* name, const Args& args, const Device& device, void* stream) {
  const size_t bytes = 4 * args.scratch_words();
  const bool fits = sizeof(Block::Shared) + bytes <= kMostSharedBytes;
  const Tensor spilled = fits ? Tensor() : workspace_of(args.requests * bytes, 0, device, stream);
  Launch{name, dim3(unsigned(args.requests)), Block::kThreads, stream, sizeof(Block::Shared) + (fits ? bytes : 0)}(
      serve_kernel<Args>, args, spilled.data<uint32_t>());
}

// Every block reads the whole batch's keys, so there are no more of them than can run at once.
template <class Args>
void pack_all(const char* name, const Args& args, void* stream) {
  const int64_t share = greater<int64_t>(1, ceil_div(args.requests, kBlocksPerSm * multiprocessors()));
  const dim3 grid(unsigned(greater<int64_t>(1, ceil_div(args.requests, share))));
  Launch{name, grid, Block::kThreads, stream, sizeof(Block::Shared) + 4 * args.max_nodes}(pack_kernel<Args>, args,
                                                                                          share);
}

}  // namespace

void candidates_cuda(const TreeSelect& args, const Device& device, void* stream) {
  serve_all("tree_select", args, device, stream);
  pack_all("tree_select", args, stream);
}

void candidates_cuda(const TreeGrow& args, const Device& device, void* stream) {
  serve_all("tree_grow", args, device, stream);
}

void candidates_cuda(const TreeMerge& args, const Device& device, void* stream) {
  serve_all("tree_merge", args, device, stream);
}

void candidates_cuda(const BlockTree& args, const Device& device, void* stream) {
  static_assert(sizeof(RowTile) <= kMostSharedBytes);
  const int choices = args.row_count() * args.k;
  const size_t table_bytes = choices * sizeof(Choice), scratch_bytes = 4 * args.scratch_words();
  const Tensor tables = workspace_of(args.requests * table_bytes, 0, device, stream);
  const dim3 tiles(unsigned(args.requests), args.depths, RowTile::count_in_depth(args));
  Launch{"block_tree", tiles, Block::kThreads, stream, sizeof(RowTile)}(rows_kernel, args, tables.data<Choice>());

  constexpr size_t kRoom = kMostSharedBytes - sizeof(GrowthShared);
  const bool scratch_fits = scratch_bytes <= kRoom, both_fit = scratch_bytes + table_bytes <= kRoom;
  const Tensor spilled = scratch_fits ? Tensor() : workspace_of(args.requests * scratch_bytes, 0, device, stream);
  const size_t shared_bytes = sizeof(GrowthShared) + (scratch_fits ? scratch_bytes : 0) + (both_fit ? table_bytes : 0);
  Launch{"block_tree", dim3(unsigned(args.requests)), Block::kThreads, stream, shared_bytes}(
      grow_kernel, args, tables.data<Choice>(), both_fit ? choices : 0, spilled.data<uint32_t>());
  pack_all("block_tree", args, stream);
}

}  // namespace specops
