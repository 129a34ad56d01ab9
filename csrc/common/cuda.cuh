// Launching CUDA kernels. Sources use this in place of <<< >>>, so that a C++ compiler can build them for the shim.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/views.h"

namespace specops {

constexpr int kWarp = 32;

inline void check_cuda(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("specops: ") + what + " failed: " + cudaGetErrorString(error));
}

struct Launch {
  const char* name;
  dim3 grid;
  int threads;
  void* stream;
  size_t shared_bytes = 0;
  bool cooperative = false;  // every block is resident at once, so blocks may wait for each other

  template <class... Parameters>
  void operator()(void (*kernel)(Parameters...), const std::remove_const_t<Parameters>&... arguments) const {
    if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
    cudaLaunchAttribute together{};
    together.id = cudaLaunchAttributeCooperative;
    together.val.cooperative = 1;
    cudaLaunchConfig_t config{};
    config.gridDim = grid;
    config.blockDim = dim3(threads);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = static_cast<cudaStream_t>(stream);
    config.attrs = &together;
    config.numAttrs = cooperative ? 1 : 0;
    check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), name);
  }
};

// The block's dynamic shared memory, as one object.
template <class T>
__device__ __forceinline__ T& shared_memory() {
  extern __shared__ uint4 dynamic_shared_memory[];
  return *reinterpret_cast<T*>(dynamic_shared_memory);
}

}  // namespace specops
