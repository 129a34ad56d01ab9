// Vectorised conversion of rows between float32 and the storage types. Bit for bit the functions of floats.h.
#pragma once

#include "common/simd.h"

namespace specops::SPECOPS_ISA {

template <Dtype kType>
using DtypeTag = std::integral_constant<Dtype, kType>;

template <class Body>
SPECOPS_FORCE_INLINE void with_dtype(Dtype type, Body body) {
  if (type == Dtype::bfloat16) return body(DtypeTag<Dtype::bfloat16>());
  if (type == Dtype::float16) return body(DtypeTag<Dtype::float16>());
  if (type == Dtype::float32) return body(DtypeTag<Dtype::float32>());
  return body(DtypeTag<Dtype::float8>());
}

template <Dtype kType>
SPECOPS_FORCE_INLINE Floats load_floats(const char* row, int64_t index) {
  const char* from = row + index * float_bytes(kType);
  if constexpr (kType == Dtype::float32) {
    return load(from);
  } else if constexpr (kType == Dtype::bfloat16) {
    return Floats(widen(load<Halves>(from)) << 16);
  } else if constexpr (kType == Dtype::float16) {
    return decode_float16(load<Halves>(from));
  } else if constexpr (kType == Dtype::int8) {
    return to_floats(widen_signed(load<Bytes>(from)));
  } else {
    const Words code = widen(load<Bytes>(from));
    const Ints size = Ints(code & 0x7f);
    const Floats value = size < 8 ? to_floats(size) * 0x1p-9f : Floats((size << 20) + (120 << 23));
    return Floats(Words(size == 0x7f ? splat(NAN) : value) | (code & 0x80) << 24);
  }
}

template <Dtype kType>
SPECOPS_FORCE_INLINE void store_floats(char* row, int64_t index, Floats x) {
  char* to = row + index * float_bytes(kType);
  if constexpr (kType == Dtype::float32) {
    store(to, x);
  } else if constexpr (kType == Dtype::bfloat16) {
    const Words rounded = (Words(x) + 0x7fff + ((Words(x) >> 16) & 1)) >> 16;
    store(to, __builtin_convertvector(x != x ? Words{} + 0x7fc0 : rounded, Halves));
  } else if constexpr (kType == Dtype::float16) {
    store(to, encode_float16(x));
  } else {
    const Floats size = vmin(Floats(Words(x) & 0x7fffffffu), splat(kFloat8Max));
    const Words subnormal = Words(size + 0x1p14f) & 0xf;
    const Words normal = (Words(size) - (120u << 23) + 0x7ffff + ((Words(size) >> 20) & 1)) >> 20;
    const Words code = x != x ? Words{} + 0x7f : size < 0x1p-6f ? subnormal : normal;
    store(to, __builtin_convertvector(code | ((Words(x) >> 24) & 0x80), Bytes));
  }
}

// Widens `count` values and fills up the last vector with `padding`.
inline void read_row(const char* row, Dtype type, int64_t count, float* to, float padding = 0) {
  int64_t i = 0;
  with_dtype(type, [&](auto tag) {
    _Pragma("GCC unroll 4") for (; i + kLanes <= count; i += kLanes) store(to + i, load_floats<tag()>(row, i));
  });
  if (i < count) store(to + i, splat(padding));
  for (; i < count; ++i) to[i] = load_float(row, type, i);
}

// Rounds `count` values, each divided by `divisor`, to their storage type.
inline void write_row(const float* from, float divisor, int64_t count, char* row, Dtype type) {
  int64_t i = 0;
  with_dtype(type, [&](auto tag) {
    for (; i + kLanes <= count; i += kLanes) store_floats<tag()>(row, i, load(from + i) / divisor);
  });
  for (; i < count; ++i) store_float(row, type, i, from[i] / divisor);
}

}  // namespace specops::SPECOPS_ISA
