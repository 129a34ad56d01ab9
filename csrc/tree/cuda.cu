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

}  // namespace

void tree_mask_cuda(const TreeMask& args, void* stream) {
  Launch{"tree_mask", dim3(unsigned(ceil_div(args.batch.rows, kThreads))), kThreads, stream}(tree_mask_kernel, args);
}

}  // namespace specops
