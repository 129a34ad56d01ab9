// Launching CUDA kernels. Sources use this in place of <<< >>>, so that a C++ compiler can build them for the shim.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/views.h"

namespace specops {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

inline void check_cuda(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("specops: ") + what + " failed: " + cudaGetErrorString(error));
}

inline int current_device() {
  int device = 0;
  check_cuda(cudaGetDevice(&device), "finding the device");
  return device;
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, current_device()), "reading the device's attributes");
  return value;
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

struct Launch {
  const char* name;
  dim3 grid;
  int threads;
  void* stream;
  size_t shared_bytes = 0;
  int cluster_size = 1;

  template <class... Parameters>
  void operator()(void (*kernel)(Parameters...), const std::remove_const_t<Parameters>&... arguments) const {
    if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
    cudaLaunchAttribute cluster{};
    const cudaLaunchConfig_t config = configure(cluster);
    check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), name);
  }

  // The result points to `cluster`.
  cudaLaunchConfig_t configure(cudaLaunchAttribute& cluster) const {
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim.x = cluster_size;
    cluster.val.clusterDim.y = cluster.val.clusterDim.z = 1;
    cudaLaunchConfig_t config{};
    config.gridDim = grid;
    config.blockDim = dim3(threads);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = static_cast<cudaStream_t>(stream);
    config.attrs = &cluster;
    config.numAttrs = cluster_size > 1 ? 1 : 0;
    return config;
  }
};

// An object in the block's dynamic shared memory, `offset` bytes in.
template <class T>
__device__ __forceinline__ T& shared_memory(int offset = 0) {
  extern __shared__ uint4 dynamic_shared_memory[];
  return *reinterpret_cast<T*>(reinterpret_cast<char*>(dynamic_shared_memory) + offset);
}

}  // namespace specops
