#include "common/cuda.cuh"
#include "tree/tree.h"

namespace specops {
namespace {

// Small blocks spread a batch over many SMs. After its first miss a climb runs out of L1, with no barrier.
constexpr int kThreads = 64;

__global__ void __launch_bounds__(kThreads) tree_mask_kernel(const TreeMask args) {
  const int64_t row = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (row < args.batch.rows) climb_row(args, row);
}

constexpr int kGatherThreads = 256;

template <class Unit>
__device__ void copy_row(const GatherPath& args) {
  const int64_t row = args.row_of(blockIdx.x);
  const uint32_t per_run = args.run / sizeof(Unit), units = per_run * args.runs;
  Unit* to = reinterpret_cast<Unit*>(args.out + blockIdx.x * args.row_bytes());
  for (uint32_t unit = blockIdx.y * kGatherThreads + threadIdx.x; unit < units; unit += gridDim.y * kGatherThreads) {
    to[unit] = row < 0 ? Unit{} : reinterpret_cast<const Unit*>(args.run_at(row, unit / per_run))[unit % per_run];
  }
}

// Grid: entries of the paths, pieces of a row.
__global__ void __launch_bounds__(kGatherThreads) gather_path_kernel(const __grid_constant__ GatherPath args) {
  if (args.unit == 16) copy_row<uint4>(args);
  if (args.unit == 8) copy_row<uint2>(args);
  if (args.unit == 4) copy_row<uint32_t>(args);
  if (args.unit == 2) copy_row<uint16_t>(args);
  if (args.unit == 1) copy_row<uint8_t>(args);
}

}  // namespace

void gather_path_cuda(const GatherPath& args, void* stream) {
  constexpr int64_t kMaxPieces = 64;
  const int64_t pieces = lesser(kMaxPieces, ceil_div(args.row_bytes() / args.unit, kGatherThreads));
  const dim3 grid(unsigned(args.entries()), unsigned(pieces));
  Launch{"gather_path", grid, kGatherThreads, stream}(gather_path_kernel, args);
}

void tree_mask_cuda(const TreeMask& args, void* stream) {
  Launch{"tree_mask", dim3(unsigned(ceil_div(args.batch.rows, kThreads))), kThreads, stream}(tree_mask_kernel, args);
}

}  // namespace specops
