// Launching a team for each row. How a call is spread changes only its time, and the last bits of an entropy.
#pragma once

#include <cstdlib>
#include <vector>

#include "common/refusal.h"
#include "sampling/slice.cuh"

namespace specops {

inline int largest_team_allowed() {
  const char* given = getenv("SPECOPS_MAX_CLUSTER");
  if (!given || !*given) return kMaxTeamSize;
  for (int size = 1; size <= kMaxTeamSize; size *= 2) {
    if (std::to_string(size) == given) return size;
  }
  throw_invalid_argument(std::string("specops: SPECOPS_MAX_CLUSTER must be 1, 2, 4, 8 or 16, got ") + given);
}

// What the current device allows a kernel. The driver is asked each question once a thread.
class KernelLimits {
 public:
  static KernelLimits& of(const void* kernel) {
    thread_local std::vector<KernelLimits> known;
    const int device = current_device();
    for (KernelLimits& limits : known) {
      if (limits.kernel_ == kernel && limits.device_ == device) return limits;
    }
    return known.emplace_back(KernelLimits(kernel, device));
  }

  int resident_blocks() const { return kTeamBlocksPerSm * multiprocessors_; }
  int largest_team() const { return largest_team_; }

  // The most that each may take, if this many blocks are to be resident.
  int shared_bytes(int64_t blocks) const {
    constexpr int kDriverBytes = 1024;  // of each block's share of a multiprocessor
    return (shared_bytes_ + kDriverBytes) / (blocks > multiprocessors_ ? kTeamBlocksPerSm : 1) - kDriverBytes;
  }

  // 0 for a size that the device refuses.
  int resident_clusters(int size, int shared_bytes) {
    for (const Clusters& known : clusters_) {
      if (known.size == size && known.shared_bytes == shared_bytes) return known.count;
    }
    cudaLaunchAttribute cluster{};
    const auto config = Launch{"", dim3(size), kTeamThreads, nullptr, size_t(shared_bytes), size}.configure(cluster);
    int count = 0;
    if (cudaOccupancyMaxActiveClusters(&count, kernel_, &config) != cudaSuccess) cudaGetLastError(), count = 0;
    clusters_.push_back({size, shared_bytes, count});
    return count;
  }

 private:
  struct Clusters {
    int size, shared_bytes, count;
  };

  KernelLimits(const void* kernel, int device) : kernel_(kernel), device_(device) {
    cudaFuncAttributes attributes{};
    check_cuda(cudaFuncGetAttributes(&attributes, kernel), "reading a kernel's attributes");
    multiprocessors_ = multiprocessors();
    shared_bytes_ = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - int(attributes.sharedSizeBytes);
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes_),
               "allowing a kernel its shared memory");
    // The code decides, not the GPU: a later one may be running the PTX for sm_80.
    largest_team_ = lesser(largest_team_allowed(), attributes.ptxVersion >= 90 ? kMaxTeamSize : 1);
    constexpr int kPortableSize = 8;
    if (largest_team_ > kPortableSize &&
        cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1) != cudaSuccess) {
      cudaGetLastError(), largest_team_ = kPortableSize;
    }
  }

  const void* kernel_;
  int device_, multiprocessors_, shared_bytes_, largest_team_;
  std::vector<Clusters> clusters_;
};

// The largest teams that the chip runs all at once, short of leaving a block too little of a row. No team waits for
// another, so a busy chip only takes them in turn. The kernel's first parameter is the slicing.
template <class Kernel>
class RowTeams {
 public:
  // `kernel_bytes` is the kernel's own shared memory.
  RowTeams(Kernel kernel, size_t kernel_bytes, const Sampler& sampler, int64_t count)
      : kernel_(kernel), kernel_bytes_(int(kernel_bytes)), sampler_(sampler), count_(count) {
    constexpr int kLeastColumns = 512;
    for (resize(limits().largest_team()); size_ > 1; resize(size_ / 2)) {
      if (size_ <= ceil_div(sampler.columns, kLeastColumns) && has_room_for(count)) break;
    }
  }

  int64_t blocks() const { return count_ * size_; }
  void shrink_to_blocks() { resize(1); }

  // For that many teams like these.
  bool has_room_for(int64_t count) const {
    if (count * size_ > limits().resident_blocks()) return false;
    return size_ == 1 || count <= limits().resident_clusters(size_, slicing_.bytes);
  }

  template <class... Arguments>
  void launch(const char* name, void* stream, const Arguments&... arguments) const {
    try {
      const Launch launch{name, dim3(unsigned(blocks())), kTeamThreads, stream, size_t(slicing_.bytes), size_};
      launch(kernel_, slicing_, arguments...);
    } catch (const std::runtime_error&) {
      if (size_ == 1) throw;
      // A stream with part of the chip may have no room for one cluster. Any other failure comes again.
      RowTeams smaller = *this;
      smaller.resize(size_ / 2);
      smaller.launch(name, stream, arguments...);
    }
  }

 private:
  KernelLimits& limits() const { return KernelLimits::of(reinterpret_cast<const void*>(kernel_)); }

  void resize(int size) {
    size_ = size;
    slicing_ = Slicing(sampler_, size, kernel_bytes_, limits().shared_bytes(blocks()));
  }

  Kernel kernel_;
  int kernel_bytes_;
  const Sampler& sampler_;
  int64_t count_;
  int size_ = 1;
  Slicing slicing_;
};

}  // namespace specops
