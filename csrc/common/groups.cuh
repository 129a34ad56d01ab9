// Eight consecutive floats of any storage type, moved with the widest loads and stores that their address allows.
#pragma once

#include "common/cuda.cuh"
#include "common/ptx.cuh"

namespace specops {

constexpr int kGroup = 8;

__device__ __forceinline__ bool aligned_to(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

using Values = float[kGroup];

// values[index], without moving the array out of registers.
__device__ __forceinline__ float pick(const Values& values, int index) {
  float value = values[0];
#pragma unroll
  for (int i = 1; i < kGroup; ++i) value = i == index ? values[i] : value;
  return value;
}

// In a tree, so that few steps wait for another.
template <class T, class Join>
__device__ __forceinline__ T fold(const T (&values)[kGroup], Join join) {
  const auto pair = [&](int i) { return join(values[i], values[i + 1]); };
  return join(join(pair(0), pair(2)), join(pair(4), pair(6)));
}

// NaN if any is.
__device__ __forceinline__ float max_of(const Values& values) {
  return fold(values, [](float a, float b) { return ptx::max_or_nan(a, b); });
}

__device__ __forceinline__ void put(Values& values, int index, float value) {
#pragma unroll
  for (int i = 0; i < kGroup; ++i) values[i] = i == index ? value : values[i];
}

template <class Visit>
__device__ __forceinline__ void for_each_bit(unsigned bits, Visit visit) {
#pragma unroll 1
  for (; bits; bits &= bits - 1) visit(__ffs(bits) - 1);
}

// A group as it was loaded. Nothing waits for the load until `decode`, so several can be in flight.
struct RawGroup {
  uint4 low, high;
  bool halves;  // `low` holds eight 16-bit values; otherwise both hold float32

  __device__ __forceinline__ static RawGroup of(const Values& values) {
    const auto word = [&](int i) { return bit_cast<uint32_t>(values[i]); };
    return {{word(0), word(1), word(2), word(3)}, {word(4), word(5), word(6), word(7)}, false};
  }

  __device__ __forceinline__ void decode(Dtype type, Values& values) const {
    const uint32_t words[kGroup] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    if (!halves) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) values[i] = bit_cast<float>(words[i]);
    } else if (type == Dtype::bfloat16) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) values[i] = from_bfloat16(words[i / 2] >> (i % 2 * 16));
    } else {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) values[i] = from_float16(words[i / 2] >> (i % 2 * 16) & 0xffff);
    }
  }
};

// A group whose value `i` is `row[column(i)]`, or `padding` where that is outside the row.
template <class Column>
__device__ __forceinline__ RawGroup gather_group(const char* row, Dtype type, int size, float padding, Column column) {
  uint32_t w[kGroup];
  bool inside[kGroup];
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    const auto at = column(i);
    inside[i] = at >= 0 && at < size;
    w[i] = !inside[i]               ? 0u
           : type == Dtype::float32 ? reinterpret_cast<const uint32_t*>(row)[at]
                                    : reinterpret_cast<const uint16_t*>(row)[at];
  }
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    if (type != Dtype::float32) w[i] = type == Dtype::bfloat16 ? w[i] << 16 : bit_cast<uint32_t>(from_float16(w[i]));
    if (!inside[i]) w[i] = bit_cast<uint32_t>(padding);
  }
  return {{w[0], w[1], w[2], w[3]}, {w[4], w[5], w[6], w[7]}, false};
}

// The row is aligned to 16 bytes, and has all of the group.
__device__ __forceinline__ RawGroup load_whole_group(const char* row, Dtype type, int first) {
  const uint4* from = reinterpret_cast<const uint4*>(row + int64_t(first) * float_bytes(type));
  RawGroup group{from[0], {}, type != Dtype::float32};
  if (!group.halves) group.high = from[1];
  return group;
}

// Values `first` to `first + 7` of a float32 or 16-bit row of `size`; `first` is a multiple of 8.
__device__ __forceinline__ RawGroup load_group(const char* row, Dtype type, int size, int first, float padding) {
  if (!aligned_to(row, 16) || first + kGroup > size) {
    return gather_group(row, type, size, padding, [&](int i) { return first + i; });
  }
  return load_whole_group(row, type, first);
}

__device__ __forceinline__ void store_group(char* row, Dtype type, int size, int first, const Values& values) {
  if (!aligned_to(row, 16) || first + kGroup > size) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (first + i < size) store_float(row, type, first + i, values[i]);
    }
    return;
  }
  char* to = row + int64_t(first) * float_bytes(type);
  uint32_t w[kGroup] = {};
  if (type == Dtype::float8) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) w[i / 4] |= uint32_t(to_float8(values[i])) << (i % 4 * 8);
    *reinterpret_cast<uint2*>(to) = {w[0], w[1]};
    return;
  }
  if (type == Dtype::float32) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) w[i] = bit_cast<uint32_t>(values[i]);
    reinterpret_cast<uint4*>(to)[1] = {w[4], w[5], w[6], w[7]};
  } else {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      w[i / 2] |= uint32_t(type == Dtype::bfloat16 ? to_bfloat16(values[i]) : to_float16(values[i])) << (i % 2 * 16);
    }
  }
  *reinterpret_cast<uint4*>(to) = {w[0], w[1], w[2], w[3]};
}

}  // namespace specops
