// What the ops need from torch's CUDA runtime. The test shim links its own version of device.cpp.
#pragma once

#include "common/tensor.h"

namespace specops {

#ifdef SPECOPS_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

bool runs_on_gpu(Device device);

// Makes a device current while it lives. Raises in a build without CUDA.
class GpuScope {
 public:
  GpuScope(const char* op, Device device);
  GpuScope(const GpuScope&) = delete;
  GpuScope& operator=(const GpuScope&) = delete;
  ~GpuScope();

  void* stream = nullptr;  // torch's current one

 private:
  [[maybe_unused]] void* guard_ = nullptr;
};

}  // namespace specops
