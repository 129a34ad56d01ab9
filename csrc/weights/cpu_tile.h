// The register tile of a quantised product. A lane has an output, and meets four bytes of a row at each step.
#pragma once

#include "common/convert.h"
#include "weights/cpu_product.h"

namespace specops::SPECOPS_ISA {

constexpr int tile_rows(bool dots) { return dots && kIsa == Isa::avx512 ? 6 : dots || kLanes > 4 ? 4 : 2; }
constexpr int kTileVectors = kTileOutputs / kLanes, kPanelVectors = kPanelOutputs / kLanes;
constexpr int kSteps = kGroupInputs / 4;

// Whether some CPUs of this instruction set have a dot product of bytes: VNNI's, or NEON's.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr bool kMayHaveDots = true;
#else
constexpr bool kMayHaveDots = false;
#endif

// What the tile adds to each of the weights' codes. VNNI takes one side unsigned.
constexpr int code_offset(int bits, bool dots) { return bits == 4 ? 8 : dots && kIsa == Isa::avx512 ? 128 : 0; }

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

// Makes the compiler finish a sum here. It would put a group's additions off, and spill their terms.
template <class Vector>
SPECOPS_FORCE_INLINE void settle([[maybe_unused]] Vector& sum) {
#if defined(__aarch64__)
  asm("" : "+w"(sum));
#elif !defined(SPECOPS_PORTABLE_LANES)
  asm("" : "+v"(sum));
#endif
}

// sum += each lane's four codes . the four of step kStep of a row. Only if has_byte_dots().
template <int kBits, int kStep>
SPECOPS_FORCE_INLINE void add_dots([[maybe_unused]] Ints& sum, [[maybe_unused]] Words codes,
                                   [[maybe_unused]] const int8_t* row) {
#if defined(__AVX512F__)
  Ints kept = sum;
  asm("vpdpbusd %2, %1, %0"
      : "+v"(kept)
      : "v"(kBits == 8 ? codes ^ 0x80808080u : codes), "v"(Words{} + load<uint32_t>(row + 4 * kStep)));
  sum = kept;
#elif defined(__aarch64__)
#ifdef __ARM_FEATURE_DOTPROD
#define SPECOPS_ALLOW_SDOT
#else
#define SPECOPS_ALLOW_SDOT ".arch armv8.2-a+dotprod\n\t"  // for the assembler only, so the rest runs on any Arm
#endif
  asm(SPECOPS_ALLOW_SDOT "sdot %0.4s, %1.16b, %2.4b[%c3]"
      : "+w"(sum)
      : "w"(codes), "w"(load<Words>(row + kStep / 4 * 16)), "i"(kStep % 4));
#endif
}

// The products of neighbouring bytes, added in pairs. The codes are signed at 8 bits, and small at 4.
template <int kBits>
SPECOPS_FORCE_INLINE Shorts pair_products(Words codes, Words row) {
#if defined(__AVX512F__)
  const __m512i w = __m512i(codes), x = __m512i(row);
  if (kBits == 4) return Shorts(_mm512_maddubs_epi16(w, x));
  return Shorts(
      _mm512_maddubs_epi16(_mm512_abs_epi8(w), _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x)));
#elif defined(__AVX2__) && !defined(SPECOPS_PORTABLE_LANES)
  const __m256i w = __m256i(codes), x = __m256i(row);
  if (kBits == 4) return Shorts(_mm256_maddubs_epi16(w, x));
  return Shorts(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w)));
#else
  const auto even = [](Words bytes) { return Shorts(TwoHalves(bytes) << 8) >> 8; };
  return Shorts(TwoHalves(even(codes) * even(row)) + TwoHalves((Shorts(codes) >> 8) * (Shorts(row) >> 8)));
#endif
}

SPECOPS_FORCE_INLINE Ints add_pairs(Shorts pairs) {
#if defined(__AVX512F__)
  return Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
#elif defined(__AVX2__) && !defined(SPECOPS_PORTABLE_LANES)
  return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
#else
  return (Ints(Words(pairs) << 16) >> 16) + (Ints(pairs) >> 16);
#endif
}

// Calls `body` with each step of a group, as a compile-time constant.
template <int kStep = 0, class Body>
SPECOPS_FORCE_INLINE void for_each_step(Body body) {
  body(std::integral_constant<int, kStep>());
  if constexpr (kStep + 1 < kSteps) for_each_step<kStep + 1>(body);
}

// For each group, each panel's stream is prefetched `bytes` further from its place in `from`.
struct Streams {
  std::array<const char*, kTilePanels> from;
  int64_t bytes;
};

// A group's sum is an exact integer, and the groups are added in order. So a sum is the same in every tile.
template <int kBits, bool kDots, int kRows, int kLevel>
__attribute__((noinline)) void quantized_tile(const RowGroup* x, int64_t groups, const PanelTile& tile,
                                              const Streams& ahead, float* out) {
  constexpr int kBlockBytes = kPanelOutputs * group_bytes(kBits), kStepBytes = 4 * kPanelOutputs;
  constexpr bool kInShorts = kBits == 4 && !kDots;  // 16 products of 15 and 127 fit
  constexpr bool kIsOffset = code_offset(kBits, kDots) != 0;
  const auto from = ahead.from;
  const int64_t share = ahead.bytes, spacing = share / (kBits + 1);
  Floats totals[kRows][kTileVectors] = {};
  for (int64_t group = 0; group < groups; ++group, ++x) {
    const char* blocks[kTilePanels];
    SPECOPS_UNROLL for (int p = 0; p < kTilePanels; ++p) { blocks[p] = tile.panels[p] + group * kBlockBytes; }
    // One line at a time, between the steps: a burst of prefetches would stall the arithmetic behind it.
    const auto fetch = [&](int line) SPECOPS_INLINE_LAMBDA {
      SPECOPS_UNROLL for (int p = 0; p < kTilePanels; ++p) prefetch<kLevel>(from[p], group * share + line * spacing, 1);
    };
    fetch(0);
    Ints sums[kRows][kTileVectors];
    SPECOPS_UNROLL for (int i = 0; i < kRows; ++i) {
      SPECOPS_UNROLL for (int j = 0; j < kTileVectors; ++j) {
        sums[i][j] = Ints{} + (kIsOffset && !kInShorts ? x[i * groups].correction : 0);
      }
    }
    for_each_step([&](auto step) SPECOPS_INLINE_LAMBDA {
      constexpr int kStep = decltype(step)::value;
      if (kBits == 8 || kStep % 2) fetch(kStep * kBits / 8 + 1);
      Words codes[kTileVectors];
      SPECOPS_UNROLL for (int j = 0; j < kTileVectors; ++j) {
        const char* words = blocks[j / kPanelVectors] + 2 * kPanelOutputs + kStep * kBits / 8 * kStepBytes;
        codes[j] = load<Words>(words + j % kPanelVectors * sizeof(Words));
        if (kBits == 4) codes[j] = codes[j] >> kStep % 2 * 4 & 0x0f0f0f0fu;
      }
      SPECOPS_UNROLL for (int i = 0; i < kRows; ++i) {
        const int8_t* row = x[i * groups].codes;
        SPECOPS_UNROLL for (int j = 0; j < kTileVectors; ++j) {
          if constexpr (kDots) {
            add_dots<kBits, kStep>(sums[i][j], codes[j], row);
          } else {
            const Shorts pairs = pair_products<kBits>(codes[j], Words{} + load<uint32_t>(row + 4 * kStep));
            Ints sum = kInShorts ? Ints(TwoHalves(sums[i][j]) + TwoHalves(pairs)) : sums[i][j] + add_pairs(pairs);
            settle(sum);
            sums[i][j] = sum;
          }
        }
      }
    });
    SPECOPS_UNROLL for (int j = 0; j < kTileVectors; ++j) {
      const Floats scales = load_floats<Dtype::bfloat16>(blocks[j / kPanelVectors], j % kPanelVectors * kLanes);
      SPECOPS_UNROLL for (int i = 0; i < kRows; ++i) {
        const Ints sum = kInShorts ? add_pairs(Shorts(sums[i][j])) + x[i * groups].correction : sums[i][j];
        multiply_add(totals[i][j], to_floats(sum), scales * x[i * groups].scale);
      }
    }
  }
  SPECOPS_UNROLL for (int i = 0; i < kRows; ++i) {
    SPECOPS_UNROLL for (int j = 0; j < kTileVectors; ++j) store(out + i * kTileOutputs + j * kLanes, totals[i][j]);
  }
}

}  // namespace specops::SPECOPS_ISA
