// Scalar conversions between float32 and the storage types, with the same bits on the host and on a GPU.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define SPECOPS_INLINE __host__ __device__ __forceinline__
#else
#define SPECOPS_INLINE inline
#endif

namespace specops {

enum class Dtype : int32_t { float32, bfloat16, float16, float8, int32, int64, int8, other };

constexpr float kFloat8Max = 448.0f;

SPECOPS_INLINE constexpr int float_bytes(Dtype type) {
  return type == Dtype::float32 ? 4 : type == Dtype::float8 || type == Dtype::int8 ? 1 : 2;
}

template <class To, class From>
SPECOPS_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

SPECOPS_INLINE float from_bfloat16(uint32_t bits) { return bit_cast<float>(bits << 16); }

SPECOPS_INLINE uint16_t to_bfloat16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return value != value ? 0x7fc0 : uint16_t((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

SPECOPS_INLINE float from_float16(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(uint16_t(bits)));
#else
  const uint32_t magnitude = bits & 0x7fff;
  const float value = magnitude >= 0x7c00  ? bit_cast<float>(0x7f800000 | magnitude << 13)
                      : magnitude < 0x0400 ? float(magnitude) * 0x1p-24f
                                           : bit_cast<float>((magnitude << 13) + (112u << 23));
  return bits & 0x8000 ? -value : value;
#endif
}

// The code of a finite magnitude in a narrower float format, rounded to nearest even.
template <int kMantissa, int kBias>
SPECOPS_INLINE uint32_t narrow_magnitude(float magnitude) {
  constexpr int kDropped = 23 - kMantissa;
  const uint32_t bits = bit_cast<uint32_t>(magnitude);
  if (bits < uint32_t(128 - kBias) << 23) {
    // Subnormal: adding a number whose last place is the format's smallest step does the rounding.
    constexpr uint32_t kAnchor = uint32_t(128 - kBias + kDropped) << 23;
    return bit_cast<uint32_t>(magnitude + bit_cast<float>(kAnchor)) - kAnchor;
  }
  return (bits - (uint32_t(127 - kBias) << 23) + (1u << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1)) >> kDropped;
}

SPECOPS_INLINE uint16_t to_float16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const uint32_t sign = (bit_cast<uint32_t>(value) >> 16) & 0x8000;
  return uint16_t(sign | (value != value ? 0x7e00 : narrow_magnitude<10, 15>(fminf(fabsf(value), 65536.0f))));
#endif
}

SPECOPS_INLINE float from_float8(uint32_t bits) {
  // Shifted into a float16, the code is off only by the two formats' biases.
  return (bits & 0x7f) == 0x7f ? NAN : from_float16((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256.0f;
}

// Saturates, as e4m3fn has no infinity.
SPECOPS_INLINE uint8_t to_float8(float value) {
  const uint32_t sign = (bit_cast<uint32_t>(value) >> 24) & 0x80;
  return uint8_t(sign | (value != value ? 0x7f : narrow_magnitude<3, 7>(fminf(fabsf(value), kFloat8Max))));
}

SPECOPS_INLINE float load_float(const void* data, Dtype type, int64_t index) {
  if (type == Dtype::float32) return static_cast<const float*>(data)[index];
  if (type == Dtype::float8) return from_float8(static_cast<const uint8_t*>(data)[index]);
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return type == Dtype::bfloat16 ? from_bfloat16(bits) : from_float16(bits);
}

SPECOPS_INLINE void store_float(void* data, Dtype type, int64_t index, float value) {
  if (type == Dtype::float32) {
    static_cast<float*>(data)[index] = value;
  } else if (type == Dtype::float8) {
    static_cast<uint8_t*>(data)[index] = to_float8(value);
  } else {
    static_cast<uint16_t*>(data)[index] = type == Dtype::bfloat16 ? to_bfloat16(value) : to_float16(value);
  }
}

// An integer that sorts as the float does, with both zeros equal. NaN has no place in the order.
SPECOPS_INLINE uint32_t order_key(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return bits >> 31 ? 0u - bits : bits | 0x80000000u;
}

SPECOPS_INLINE float from_order_key(uint32_t key) { return bit_cast<float>(key >> 31 ? key & 0x7fffffffu : 0u - key); }

}  // namespace specops
