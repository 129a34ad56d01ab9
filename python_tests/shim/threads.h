// What runtime.cpp asks of threads.cpp.
#pragma once

#include <cuda_runtime.h>

#include <unordered_map>

namespace shim {

void seed_order(unsigned seed);
void run_grid(const cudaLaunchConfig_t& config, unsigned cluster_size, const std::function<void()>& thread);

// If set, counts the asynchronous copies from each address.
extern std::unordered_map<const void*, int>* copies_from;

}  // namespace shim
