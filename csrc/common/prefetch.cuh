// Starts a value on its way to the cache, so that a later chain of reads does not wait for memory at each step.
#pragma once

#include "common/ptx.cuh"
#include "common/views.h"

namespace specops {

__device__ __forceinline__ void prefetch(const Indices& values, int64_t i, int64_t j = 0) {
  const int64_t at = i * values.strides[0] + j * values.strides[1];
  if (values.data) ptx::prefetch(static_cast<const char*>(values.data) + at * (values.wide ? 8 : 4));
}

__device__ __forceinline__ void prefetch(const Scalars& values, int64_t i) {
  if (values) ptx::prefetch(static_cast<const char*>(values.data) + i * values.strides[0] * float_bytes(values.type));
}

}  // namespace specops
