#pragma once

#include "common/cuda.cuh"
#include "common/tensor.h"

namespace specops {

// Memory for one call, of which the first `zeroed` bytes are cleared.
inline Tensor workspace_of(int64_t bytes, int64_t zeroed, const Device& device, void* stream) {
  Tensor workspace = Tensor::empty({ceil_div(bytes, 8)}, Dtype::int64, device);
  if (zeroed) {
    check_cuda(cudaMemsetAsync(workspace.data(), 0, zeroed, static_cast<cudaStream_t>(stream)), "clearing a workspace");
  }
  return workspace;
}

}  // namespace specops
