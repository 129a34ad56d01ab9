// The host's side of the shim: the chip that it plays, and the checks and records of launches. Stands in for
// device.cpp.
#include <dlfcn.h>
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "common/device.h"
#include "threads.h"

namespace shim {
namespace {

constexpr int kPortableCluster = 8;

struct Chip {
  int arch, multiprocessors;

  bool operator==(const Chip&) const = default;
  int shared_bytes() const { return (arch == 80 ? 163 : arch == 90 || arch == 100 ? 227 : 99) << 10; }
  int largest_cluster() const { return arch < 90 ? 1 : arch < 120 ? 16 : kPortableCluster; }
};

// What a kernel has opted in to.
struct Allowance {
  size_t shared_bytes = 48 << 10;
  bool large_clusters = false;
};

bool enabled = false, dry_run = false;
std::vector<Chip> chips;  // each is a device of its own, as the library remembers what a device allows
int device, stream_multiprocessors;
std::map<std::pair<int, const void*>, Allowance> allowances;
cudaError_t last_error = cudaSuccess;
std::vector<int64_t> launches;  // grid x, y, z and threads, for each
std::vector<int64_t> kernels;   // the kernel's address in this library and its shared bytes, for each
std::vector<int64_t> cluster_sizes;
std::unordered_map<const void*, int> copies;

int cluster_size(const cudaLaunchConfig_t& config) { return config.numAttrs ? config.attrs->val.clusterDim.x : 1; }

cudaError_t check(const cudaLaunchConfig_t& config, const void* kernel) {
  const dim3 grid = config.gridDim;
  const unsigned threads = config.blockDim.x;
  const Allowance allowed = allowances[{device, kernel}];
  if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535 || threads > 1024 ||
      threads % 32 || config.dynamicSmemBytes > allowed.shared_bytes) {
    return last_error = cudaErrorInvalidConfiguration;
  }
  const int size = cluster_size(config);
  if (grid.x % size || size > chips[device].largest_cluster() || (size > kPortableCluster && !allowed.large_clusters)) {
    return last_error = cudaErrorInvalidClusterSize;
  }
  return cudaSuccess;
}

// A cluster lies within a group of up to 18 multiprocessors, and each of those holds two blocks if they are small.
int resident_clusters(const cudaLaunchConfig_t& config, int multiprocessors) {
  constexpr int kGroup = 18, kDriverBytes = 1024;
  const int blocks = 2 * int(config.dynamicSmemBytes) + kDriverBytes <= chips[device].shared_bytes() ? 2 : 1;
  const auto within = [&](int count) { return count * blocks / cluster_size(config); };
  return multiprocessors / kGroup * within(kGroup) + within(multiprocessors % kGroup);
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, const std::function<void()>& thread) {
  if (const cudaError_t error = check(config, kernel)) return error;
  if (!resident_clusters(config, stream_multiprocessors)) return last_error = cudaErrorInvalidClusterSize;
  Dl_info library;
  dladdr(kernel, &library);
  kernels.insert(kernels.end(), {intptr_t(kernel) - intptr_t(library.dli_fbase), int64_t(config.dynamicSmemBytes)});
  launches.insert(launches.end(), {config.gridDim.x, config.gridDim.y, config.gridDim.z, config.blockDim.x});
  cluster_sizes.push_back(cluster_size(config));
  if (!dry_run) run_grid(config, cluster_size(config), thread);
  return cudaSuccess;
}

}  // namespace shim

using namespace shim;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaGetDevice(int* current) {
  *current = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int index) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? chips[index].multiprocessors : chips[index].shared_bytes();
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {0, chips[device].arch < 90 ? 80 : 90};
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  Allowance& allowed = allowances[{device, kernel}];
  if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed) {
    allowed.large_clusters = value;
  } else if (value <= chips[device].shared_bytes()) {
    allowed.shared_bytes = value;
  } else {
    return last_error = cudaErrorInvalidConfiguration;
  }
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* kernel, const cudaLaunchConfig_t* config) {
  if (const cudaError_t error = check(*config, kernel)) return error;
  *clusters = resident_clusters(*config, chips[device].multiprocessors);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  memset(to, value, bytes);
  return cudaSuccess;
}

namespace specops {
bool runs_on_gpu(Device) { return enabled; }
GpuScope::GpuScope(const char*, Device) {}
GpuScope::~GpuScope() {}
}  // namespace specops

#pragma GCC visibility push(default)

extern "C" bool specops_has_cuda() { return true; }

// While enabled, CPU tensors go to the CUDA kernels. A dry run only records the launches.
extern "C" void shim_configure(bool enable, bool only_record, int arch, int multiprocessors, unsigned seed) {
  enabled = enable, dry_run = only_record, stream_multiprocessors = multiprocessors;
  device = int(std::find(chips.begin(), chips.end(), Chip{arch, multiprocessors}) - chips.begin());
  if (device == int(chips.size())) chips.push_back({arch, multiprocessors});
  seed_order(seed);
  launches.clear(), kernels.clear(), cluster_sizes.clear();
  copies_from = nullptr;
}

// Until the next shim_configure, the stream has only part of the chip, as in a green context.
extern "C" void shim_narrow_stream(int multiprocessors) { stream_multiprocessors = multiprocessors; }

extern "C" int shim_last_error() { return cudaGetLastError(); }

extern "C" int64_t shim_kernel_field(size_t field) { return kernels.at(field); }

// Field `field` of the launches since shim_configure, or -1 past their end.
extern "C" int64_t shim_launch_field(size_t field) { return field < launches.size() ? launches[field] : -1; }

extern "C" int shim_cluster_size(int launch) { return int(cluster_sizes.at(launch)); }

// Until the next shim_configure.
extern "C" void shim_count_copies() { copies.clear(), copies_from = &copies; }

// The most times that one address was copied to shared memory.
extern "C" int shim_most_copies() {
  int most = 0;
  for (const auto& [address, count] : copies) most = std::max(most, count);
  return most;
}

// Makes ASan report any read of a range.
extern "C" void shim_forbid(void* start, size_t bytes, bool forbidden) {
  forbidden ? __asan_poison_memory_region(start, bytes) : __asan_unpoison_memory_region(start, bytes);
}

#pragma GCC visibility pop
