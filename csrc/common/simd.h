// Vectors of the width that this file is being compiled for. Everything that differs by instruction set is here.
#pragma once

#include <array>

#include "common/isa.h"
#include "common/views.h"

#ifdef __x86_64__
// GCC 12 warns about its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <arm_neon.h>
#endif

#ifdef __SANITIZE_ADDRESS__  // with a check at each access, the register tiles would take minutes to compile
#define SPECOPS_FORCE_INLINE inline
#define SPECOPS_INLINE_LAMBDA
#define SPECOPS_UNROLL
#else
#define SPECOPS_FORCE_INLINE inline __attribute__((always_inline))
#define SPECOPS_INLINE_LAMBDA __attribute__((always_inline))
#define SPECOPS_UNROLL _Pragma("GCC unroll 32")
#endif

// Each instruction set has its own namespace, so that the linker never gives one's code to another.
namespace specops::SPECOPS_ISA {

constexpr Isa kIsa = Isa::SPECOPS_ISA;
constexpr int kLanes = kIsa == Isa::avx512 ? 16 : kIsa == Isa::avx2 ? 8 : 4;
constexpr int kRegisters = kIsa == Isa::avx512 || kIsa == Isa::neon ? 32 : 16;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // also what comparisons give: -1 or 0
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

template <class Vector = Floats>
SPECOPS_FORCE_INLINE Vector load(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
SPECOPS_FORCE_INLINE void store(void* to, Vector vector) {
  memcpy(to, &vector, sizeof vector);
}

SPECOPS_FORCE_INLINE Floats splat(float value) { return value - Floats{}; }
SPECOPS_FORCE_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

SPECOPS_FORCE_INLINE Words lane_indices() {
  static constexpr uint32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Words>(kIndices);
}

// vmax and vmin give `b` where either is NaN. lane_bits has a bit for each true lane.
#if defined(__AVX512F__)
SPECOPS_FORCE_INLINE Floats vmax(Floats a, Floats b) { return _mm512_max_ps(a, b); }
SPECOPS_FORCE_INLINE Floats vmin(Floats a, Floats b) { return _mm512_min_ps(a, b); }
SPECOPS_FORCE_INLINE uint32_t lane_bits(Ints test) { return _mm512_movepi32_mask(__m512i(test)); }
SPECOPS_FORCE_INLINE float lane_sum(Floats x) { return _mm512_reduce_add_ps(x); }
SPECOPS_FORCE_INLINE Words widen(Halves x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
SPECOPS_FORCE_INLINE Words widen(Bytes x) { return Words(_mm512_cvtepu8_epi32(__m128i(x))); }
SPECOPS_FORCE_INLINE Floats decode_float16(Halves x) { return _mm512_cvtph_ps(__m256i(x)); }
SPECOPS_FORCE_INLINE Halves encode_float16(Floats x) { return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__AVX2__) && !defined(SPECOPS_PORTABLE_LANES)
SPECOPS_FORCE_INLINE Floats vmax(Floats a, Floats b) { return _mm256_max_ps(a, b); }
SPECOPS_FORCE_INLINE Floats vmin(Floats a, Floats b) { return _mm256_min_ps(a, b); }
SPECOPS_FORCE_INLINE uint32_t lane_bits(Ints test) { return _mm256_movemask_ps(__m256(test)); }
SPECOPS_FORCE_INLINE float lane_sum(Floats x) {
  const __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}
SPECOPS_FORCE_INLINE Words widen(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
SPECOPS_FORCE_INLINE Words widen(Bytes x) { return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(int64_t(x)))); }
SPECOPS_FORCE_INLINE Floats decode_float16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
SPECOPS_FORCE_INLINE Halves encode_float16(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__aarch64__)
SPECOPS_FORCE_INLINE Floats vmax(Floats a, Floats b) { return a > b ? a : b; }
SPECOPS_FORCE_INLINE Floats vmin(Floats a, Floats b) { return a < b ? a : b; }
SPECOPS_FORCE_INLINE uint32_t lane_bits(Ints test) { return vaddvq_u32(uint32x4_t(test & Ints{1, 2, 4, 8})); }
SPECOPS_FORCE_INLINE float lane_sum(Floats x) { return vaddvq_f32(float32x4_t(x)); }
SPECOPS_FORCE_INLINE Words widen(Halves x) { return Words(vmovl_u16(uint16x4_t(x))); }
SPECOPS_FORCE_INLINE Words widen(Bytes x) { return __builtin_convertvector(x, Words); }
SPECOPS_FORCE_INLINE Floats decode_float16(Halves x) { return Floats(vcvt_f32_f16(float16x4_t(x))); }
SPECOPS_FORCE_INLINE Halves encode_float16(Floats x) { return Halves(vcvt_f16_f32(float32x4_t(x))); }
#else
SPECOPS_FORCE_INLINE Floats vmax(Floats a, Floats b) { return a > b ? a : b; }
SPECOPS_FORCE_INLINE Floats vmin(Floats a, Floats b) { return a < b ? a : b; }
inline uint32_t lane_bits(Ints test) {
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= (test[lane] & 1u) << lane;
  return bits;
}
inline float lane_sum(Floats x) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += x[lane];
  return sum;
}
SPECOPS_FORCE_INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }
SPECOPS_FORCE_INLINE Words widen(Bytes x) { return __builtin_convertvector(x, Words); }
inline Floats decode_float16(Halves x) {
  Floats out{};
  for (int lane = 0; lane < kLanes; ++lane) out[lane] = from_float16(x[lane]);
  return out;
}
inline Halves encode_float16(Floats x) {
  Halves out{};
  for (int lane = 0; lane < kLanes; ++lane) out[lane] = to_float16(x[lane]);
  return out;
}
#endif

SPECOPS_FORCE_INLINE Ints widen_signed(Bytes x) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepi8_epi32(__m128i(x)));
#elif defined(__AVX2__) && !defined(SPECOPS_PORTABLE_LANES)
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(int64_t(x))));
#else
  return Ints(widen(x) << 24) >> 24;
#endif
}

using TwoHalves = uint16_t __attribute__((vector_size(4 * kLanes)));

// 2 * kLanes float8 values as float16, 256 times too small. Sixteen-bit lanes do it in half the instructions.
SPECOPS_FORCE_INLINE TwoHalves float8_as_float16(const char* from) {
#if defined(__AVX512F__)
  const TwoHalves codes = TwoHalves(_mm512_cvtepi8_epi16(load<__m256i>(from)));
#elif defined(__AVX2__) && !defined(SPECOPS_PORTABLE_LANES)
  const TwoHalves codes = TwoHalves(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#else
  using TwoBytes = int8_t __attribute__((vector_size(2 * kLanes)));
  const TwoHalves codes = __builtin_convertvector(load<TwoBytes>(from), TwoHalves);
#endif
  const TwoHalves bits = codes << 7 & 0xbf80;
  return bits | ((bits + 0x80) & 0x4000);  // only NaN carries into the exponent's top bit
}

SPECOPS_FORCE_INLINE Halves half_of(TwoHalves both, bool second) {
#if defined(__AVX512F__)
  return Halves(second ? _mm512_extracti64x4_epi64(__m512i(both), 1) : _mm512_castsi512_si256(__m512i(both)));
#elif defined(__AVX2__) && !defined(SPECOPS_PORTABLE_LANES)
  return Halves(second ? _mm256_extracti128_si256(__m256i(both), 1) : _mm256_castsi256_si128(__m256i(both)));
#else
  return load<Halves>(reinterpret_cast<const char*>(&both) + second * sizeof(Halves));
#endif
}

// A bit for each lane in which either is NaN.
SPECOPS_FORCE_INLINE uint32_t nan_bits(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q);
#elif defined(__AVX2__) && !defined(SPECOPS_PORTABLE_LANES)
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q));
#else
  return lane_bits((a != a) | (b != b));
#endif
}

// lane_bits(values >= least), without a round trip through a vector.
SPECOPS_FORCE_INLINE uint32_t bits_at_least(Floats values, float least) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(values, splat(least), _CMP_GE_OQ);
#else
  return lane_bits(values >= least);
#endif
}

// A quad is four neighbouring lanes. gather_quads fills quad q from `from(q)`. transpose_quads transposes each 4 x 4
// block that four vectors hold in one quad.
using Quad = float __attribute__((vector_size(16)));
constexpr int kQuads = kLanes / 4;

template <class From>
SPECOPS_FORCE_INLINE Floats gather_quads(From from) {
#if defined(__AVX512F__)
  const __m512 two =
      _mm512_mask_broadcast_f32x4(_mm512_broadcast_f32x4(load<Quad>(from(0))), 0xf0, load<Quad>(from(1)));
  const __m512 three = _mm512_mask_broadcast_f32x4(two, 0xf00, load<Quad>(from(2)));
  return _mm512_mask_broadcast_f32x4(three, 0xf000, load<Quad>(from(3)));
#elif defined(__AVX2__) && !defined(SPECOPS_PORTABLE_LANES)
  return _mm256_set_m128(load<Quad>(from(1)), load<Quad>(from(0)));
#else
  Quad quads[kQuads];
  for (int quad = 0; quad < kQuads; ++quad) quads[quad] = load<Quad>(from(quad));
  return load(quads);
#endif
}

// Within each quad, alternates the first two lanes of `a` and `b`, or the last two.
SPECOPS_FORCE_INLINE Floats zip(Floats a, Floats b, bool last) {
#if defined(__AVX512F__)
  return last ? _mm512_unpackhi_ps(a, b) : _mm512_unpacklo_ps(a, b);
#elif defined(__AVX2__) && !defined(SPECOPS_PORTABLE_LANES)
  return last ? _mm256_unpackhi_ps(a, b) : _mm256_unpacklo_ps(a, b);
#elif defined(__aarch64__)
  return last ? vzip2q_f32(a, b) : vzip1q_f32(a, b);
#else
  Floats out{};
  for (int lane = 0; lane < kLanes; lane += 2) {
    const int from = lane / 4 * 4 + 2 * last + lane % 4 / 2;
    out[lane] = a[from], out[lane + 1] = b[from];
  }
  return out;
#endif
}

SPECOPS_FORCE_INLINE void transpose_quads(Floats (&x)[4]) {
  const Floats even[2] = {zip(x[0], x[2], false), zip(x[0], x[2], true)};
  const Floats odd[2] = {zip(x[1], x[3], false), zip(x[1], x[3], true)};
  SPECOPS_UNROLL for (int i = 0; i < 4; ++i) x[i] = zip(even[i / 2], odd[i / 2], i % 2);
}

// The lane sums of four vectors, for a third of the cost of one at a time.
SPECOPS_FORCE_INLINE Quad lane_sums(const Floats (&x)[4]) {
  const Floats even = zip(x[0], x[2], false) + zip(x[0], x[2], true);
  const Floats odd = zip(x[1], x[3], false) + zip(x[1], x[3], true);
  const Floats sums = zip(even, odd, false) + zip(even, odd, true);
  Quad quads[kQuads];
  store(quads, sums);
  SPECOPS_UNROLL for (int quad = 1; quad < kQuads; ++quad) quads[0] += quads[quad];
  return quads[0];
}

// sum += a * b, in place. Left to itself, GCC rotates a full tile's sums through other registers and spills them.
SPECOPS_FORCE_INLINE void multiply_add(Floats& sum, Floats a, Floats b) {
#if defined(__FMA__) && !defined(SPECOPS_PORTABLE_LANES)
  Floats kept = sum;
  asm("vfmadd231ps %2, %1, %0" : "+v"(kept) : "v"(a), "v"(b));
  sum = kept;
#else
  sum += a * b;
#endif
}

// sum += the two products of each lane's pairs of bfloat16, which are exact in float32. Only if has_fast_pairs().
SPECOPS_FORCE_INLINE void multiply_add_pairs(Floats& sum, Words a, Words b) {
#if defined(__AVX512F__)
  Floats kept = sum;
  asm("vdpbf16ps %2, %1, %0" : "+v"(kept) : "v"(a), "v"(b));
  sum = kept;
#else
  sum += Floats(a >> 16 << 16) * Floats(b >> 16 << 16), sum += Floats(a << 16) * Floats(b << 16);
#endif
}

// A vector of bfloat16 pairs as its even or its odd values: a shift or a mask, cheaper than two widenings.
SPECOPS_FORCE_INLINE Floats half_of_pairs(Words pairs, bool odd) {
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(SPECOPS_PORTABLE_LANES)
  static constexpr Words kOdd = Words{} + 0xffff0000u;  // stays in memory: a full tile has no register for it
  if (odd) asm("vpand %1, %0, %0" : "+x"(pairs) : "m"(kOdd));
  return Floats(odd ? pairs : pairs << 16);
#else
  return Floats(odd ? pairs & 0xffff0000u : pairs << 16);
#endif
}

SPECOPS_FORCE_INLINE float lane_max(Floats x) {
  float best = x[0];
  for (int lane = 1; lane < kLanes; ++lane) best = greater(best, x[lane]);
  return best;
}

// True in the lanes whose bit is set.
SPECOPS_FORCE_INLINE Ints lanes_of(uint32_t bits) { return (((Words{} + 1) << lane_indices()) & bits) != 0; }

// `yes` in the lanes whose bit is set, and `no` in the others.
SPECOPS_FORCE_INLINE Floats choose(uint32_t bits, Floats yes, Floats no) {
#if defined(__AVX512F__)
  return _mm512_mask_blend_ps(__mmask16(bits), no, yes);
#else
  return lanes_of(bits) ? yes : no;
#endif
}

template <class Visit>
SPECOPS_FORCE_INLINE void for_each_bit(uint32_t bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(__builtin_ctz(bits));
}

// Stores the lanes whose bit is set, side by side. It may write a whole vector.
template <class Vector>
SPECOPS_FORCE_INLINE void store_chosen(void* to, Vector vector, uint32_t bits) {
#if defined(__AVX512F__)
  store(to, _mm512_maskz_compress_epi32(__mmask16(bits), __m512i(vector)));
#elif defined(__AVX2__) && !defined(SPECOPS_PORTABLE_LANES)
  static constexpr auto kOrders = [] {
    std::array<uint64_t, 256> orders{};
    for (int chosen = 0; chosen < 256; ++chosen) {
      for (int lane = 7; lane >= 0; --lane) {
        if (chosen >> lane & 1) orders[chosen] = orders[chosen] << 8 | lane;
      }
    }
    return orders;
  }();
  store(to, _mm256_permutevar8x32_epi32(__m256i(vector), __m256i(widen(load<Bytes>(&kOrders[bits])))));
#else
  char* next = static_cast<char*>(to);
  for (int lane = 0; lane < kLanes; next += 4 * (bits >> lane++ & 1)) store(next, vector[lane]);
#endif
}

constexpr float kLog2E = 1.44269504f;

// 2^x for x <= 0, within 2e-7 of itself. Exactly 1 at 0 and exactly 0 from -127 down; NaN stays NaN.
SPECOPS_FORCE_INLINE Floats vexp2(Floats x) {
  const auto near_zero = [](Floats f) SPECOPS_INLINE_LAMBDA {
    return 1.0f +
           f * (0.693146978f + f * (0.240222421f + f * (0.0555073374f + f * (0.00967151277f + f * 0.00132647273f))));
  };
#if defined(__AVX512F__)
  const Floats whole = _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-126.5f), _CMP_NLE_UQ), near_zero(x - whole), whole);
#else
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves round(x) plus the exponent's bias in the low bits
  x = vmax(splat(-127), x);
  const Floats rounded = x + kRounder;
  return near_zero(x - (rounded - kRounder)) * Floats(Words(rounded) << 23);
#endif
}

SPECOPS_FORCE_INLINE Floats vtanh(Floats x) {
  const Words sign = Words(x) & 0x80000000u;
  const Floats size = Floats(Words(x) ^ sign), square = x * x;
  const Floats decay = vexp2(size * (-2 * kLog2E));
  // The quotient cancels near 0, where the series is exact to float32.
  const Floats series = size + size * square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315)));
  return Floats(Words(size < 0.15f ? series : (1.0f - decay) / (1.0f + decay)) | sign);
}

constexpr int kFirstLevel = 3, kSecondLevel = 2;

// Brings the lines of a range into a cache. The range need not be valid memory.
template <int kLevel = kSecondLevel>
SPECOPS_FORCE_INLINE void prefetch(const void* start, int64_t offset, int64_t bytes) {
  asm volatile("");  // or g++ takes a function that only prefetches for pure, and drops its calls
  for (int64_t at = 0; at < bytes; at += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(start) + offset + at), 0, kLevel);
  }
}

}  // namespace specops::SPECOPS_ISA
