// A block for each request. Its scratch is shared memory, unless the request is too large for that.
#include "candidates/block.cuh"
#include "candidates/rules.h"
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
  serve(args, block, blockIdx.x, spilled ? spilled + blockIdx.x * args.scratch_words() : shared_scratch());
}

__global__ void __launch_bounds__(Block::kThreads, kBlocksPerSm)
    pack_kernel(const __grid_constant__ TreeSelect args, int64_t share) {
  Block block(shared_memory<Block::Shared>());
  pack(args, block, blockIdx.x * share, lesser(args.requests, (blockIdx.x + 1) * share), shared_scratch());
}

template <class Args>
void serve_all(const char* name, const Args& args, const Device& device, void* stream) {
  const size_t bytes = 4 * args.scratch_words();
  const bool fits = sizeof(Block::Shared) + bytes <= kMostSharedBytes;
  const Tensor spilled = fits ? Tensor() : workspace_of(args.requests * bytes, 0, device, stream);
  Launch{name, dim3(unsigned(args.requests)), Block::kThreads, stream, sizeof(Block::Shared) + (fits ? bytes : 0)}(
      serve_kernel<Args>, args, spilled.data<uint32_t>());
}

}  // namespace

void candidates_cuda(const TreeSelect& args, const Device& device, void* stream) {
  serve_all("tree_select", args, device, stream);
  // Every block reads the whole batch's keys, so there are no more of them than can run at once.
  const int64_t share = greater<int64_t>(1, ceil_div(args.requests, kBlocksPerSm * multiprocessors()));
  const dim3 grid(unsigned(greater<int64_t>(1, ceil_div(args.requests, share))));
  Launch{"tree_select", grid, Block::kThreads, stream, sizeof(Block::Shared) + 4 * args.max_nodes}(pack_kernel, args,
                                                                                                   share);
}

void candidates_cuda(const TreeGrow& args, const Device& device, void* stream) {
  serve_all("tree_grow", args, device, stream);
}

void candidates_cuda(const TreeMerge& args, const Device& device, void* stream) {
  serve_all("tree_merge", args, device, stream);
}

}  // namespace specops
