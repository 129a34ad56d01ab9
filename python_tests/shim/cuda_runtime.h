// As much of CUDA as the kernels use, so that a C++ compiler can build the .cu files unchanged. threads.cpp runs them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

// Aligned as on a GPU, so that UBSan reports a vector load that would fault there.
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern dim3 threadIdx, blockIdx, gridDim;

// Only dynamic shared memory, reached through shared_memory<T>(): each block has its own, of the exact size, poisoned.
#define __shared__
#define dynamic_shared_memory (*shim_shared_memory)
namespace specops {
extern uint4 (*shim_shared_memory)[];
}

namespace shim {
struct Exchanged {
  uint64_t values[32];
  unsigned ballot, sum, max;  // the last two of the values' low words
};

// Waits for the whole warp, and returns what its 32 lanes gave.
const Exchanged& exchange(unsigned mask, uint64_t value);
}  // namespace shim

void __syncthreads();
int __syncthreads_count(int vote);
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }
inline void __syncwarp() { shim::exchange(~0u, 0); }
inline int __ffs(unsigned x) { return __builtin_ffs(int(x)); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }

inline unsigned atomicAdd(unsigned* to, unsigned value) { return (*to += value) - value; }

inline int __popc(unsigned x) { return __builtin_popcount(x); }

inline unsigned atomicMax(unsigned* to, unsigned value) { return std::exchange(*to, *to < value ? value : *to); }

inline unsigned long long atomicCAS(unsigned long long* to, unsigned long long expected, unsigned long long value) {
  return std::exchange(*to, *to == expected ? value : *to);
}

inline unsigned atomicAnd(unsigned* to, unsigned value) { return std::exchange(*to, *to & value); }

inline unsigned atomicExch(unsigned* to, unsigned value) { return std::exchange(*to, value); }

inline uint64_t __shfl_sync(unsigned mask, uint64_t value, int lane) {
  return shim::exchange(mask, value).values[lane % 32];
}

inline uint64_t __shfl_xor_sync(unsigned mask, uint64_t value, int bits) {
  return __shfl_sync(mask, value, (threadIdx.x % 32) ^ bits);
}

inline uint64_t __shfl_down_sync(unsigned mask, uint64_t value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane + distance < 32 ? lane + distance : lane);
}

inline uint64_t __shfl_up_sync(unsigned mask, uint64_t value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane);
}

inline unsigned __reduce_add_sync(unsigned mask, unsigned value) { return shim::exchange(mask, value).sum; }
inline unsigned __reduce_max_sync(unsigned mask, unsigned value) { return shim::exchange(mask, value).max; }
inline unsigned __ballot_sync(unsigned mask, bool vote) { return shim::exchange(mask, vote).ballot; }

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorInvalidClusterSize };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize, cudaFuncAttributeNonPortableClusterSizeAllowed };
enum cudaLaunchAttributeID { cudaLaunchAttributeClusterDimension };
using cudaStream_t = struct CUstream_st*;

struct cudaFuncAttributes {
  size_t sharedSizeBytes;
  int ptxVersion;
};

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    dim3 clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace shim {
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, const std::function<void()>& thread);
}  // namespace shim

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return shim::launch(*config, reinterpret_cast<const void*>(kernel), [&] { kernel(arguments...); });
}

cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel);
cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value);
cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* kernel, const cudaLaunchConfig_t* config);
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t);
cudaError_t cudaGetLastError();

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidConfiguration ? "invalid configuration" : "invalid cluster size";
}
