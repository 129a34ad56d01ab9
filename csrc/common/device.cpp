#include "common/device.h"

#include <dlfcn.h>
#include <torch/csrc/stable/c/shim.h>

namespace specops {
namespace {

using StreamGetter = AOTITorchError (*)(int32_t device, void** stream);

// Only CUDA builds of torch have this function. Naming it would stop the library from loading on the others.
StreamGetter find_stream_getter() {
  void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  return library ? reinterpret_cast<StreamGetter>(dlsym(library, "aoti_torch_get_current_cuda_stream")) : nullptr;
}

}  // namespace

bool runs_on_gpu(Device device) { return device.is_cuda(); }

GpuScope::GpuScope(const char* op, Device device) {
  const auto fail = [&](const std::string& why) {
    throw std::runtime_error("specops." + std::string(op) + ": " + why);
  };
  if (!kHasCuda) {
    fail(
        "got CUDA tensors, but this build has no CUDA kernels. Put nvcc on PATH (or set CUDA_HOME) and run "
        "`pip install --no-build-isolation --force-reinstall --no-deps .` in the source folder");
  }
  static const StreamGetter current_stream = find_stream_getter();
  if (!current_stream || current_stream(device.index, &stream) != 0) fail("torch gave no stream for " + device.name());
  DeviceGuardHandle guard;
  if (aoti_torch_create_device_guard(device.index, &guard) != 0) fail("could not switch to " + device.name());
  guard_ = guard;
}

GpuScope::~GpuScope() { aoti_torch_delete_device_guard(static_cast<DeviceGuardHandle>(guard_)); }

}  // namespace specops

extern "C" __attribute__((visibility("default"))) bool specops_has_cuda() { return specops::kHasCuda; }
