// Rounds a panel of weights to codes. Outputs lie along the lanes, so a vector of groups is searched at once.
#pragma once

#include "common/transpose.h"
#include "weights/weights.h"

namespace specops::SPECOPS_ISA {

// Added to a small float, it leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

using GroupValues = Floats[kGroupInputs];

// The value of greatest magnitude takes the lowest code, which has no opposite. These are the levels that it is tried
// at.
constexpr int trials(int bits) { return bits == 8 ? 6 : 12; }
constexpr float tried_level(int bits, int trial) { return bits == 8 ? trial - 128.0f : trial * 0.1875f - 9; }

SPECOPS_FORCE_INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffffu); }

SPECOPS_FORCE_INLINE Floats as_bfloat16(Floats x) {
  return Floats((Words(x) + 0x7fff + (Words(x) >> 16 & 1)) & 0xffff0000u);
}

// 0 for a scale so small that it has none.
SPECOPS_FORCE_INLINE Floats inverse_of_scale(Floats scale) {
  return magnitude(scale) >= FLT_MIN ? 1.0f / scale : Floats{};
}

// Plus kRounder.
template <int kBits>
SPECOPS_FORCE_INLINE Floats nearest_code(Floats x) {
  constexpr float kLevels = 1 << (kBits - 1);
  return vmin(vmax(x, splat(-kLevels)), splat(kLevels - 1)) + kRounder;
}

// The tried scale with the least weighted squared error, as a bfloat16. NaN for a group that is not finite.
template <int kBits>
Floats search_scale(const GroupValues& values, const float* importance) {
  Floats extreme{}, nan_unless_finite{};
  for (const Floats value : values) {
    extreme = magnitude(value) > magnitude(extreme) ? value : extreme;
    nan_unless_finite += value * 0.0f;
  }
  Floats best{}, least = splat(INFINITY);
  for (int trial = 0; trial < trials(kBits); ++trial) {
    const Floats scale = as_bfloat16(extreme / tried_level(kBits, trial)), inverse = inverse_of_scale(scale);
    Floats squares[4] = {};  // of errors in codes, which cannot overflow
    for (int first = 0; first < kGroupInputs; first += 4) {
      SPECOPS_UNROLL for (int i = 0; i < 4; ++i) {
        const Floats exact = values[first + i] * inverse, error = exact - (nearest_code<kBits>(exact) - kRounder);
        squares[i] += error * error * importance[first + i];
      }
    }
    const Floats step = scale / extreme, error = (squares[0] + squares[1] + squares[2] + squares[3]) * step * step;
    best = error < least ? scale : best, least = vmin(error, least);
  }
  return best + nan_unless_finite;
}

// Writes the first `count` lanes' part of a group of a panel that has `outputs`.
template <int kBits>
void round_group(const GroupValues& values, const float* importance, int first, int count, int outputs, char* block) {
  const Floats scale = search_scale<kBits>(values, importance), inverse = inverse_of_scale(scale);
  char scales[sizeof(Halves)];
  store_floats<Dtype::bfloat16>(scales, 0, scale);
  memcpy(block + 2 * first, scales, 2 * count);
  for (int step = 0; step < kBits; ++step) {
    Words word{};
    for (int i = 0; i < 32 / kBits; ++i) {
      const Words code = Words(nearest_code<kBits>(values[step * 32 / kBits + i] * inverse));
      word |= (kBits == 8 ? code & 0xff : (code + 8) & 0xf) << (i % 4 * 8 + i / 4 * 4);
    }
    char* to = block + 2 * outputs + 4 * (step * outputs + first);
    count == kLanes ? store(to, word) : void(memcpy(to, &word, 4 * count));
  }
}

template <int kBits>
void round_panel(const QuantizeWeight& args, int64_t panel) {
  const int outputs = args.out.outputs_in(panel);
  for (int first = 0; first < outputs; first += kLanes) {
    const int count = lesser(kLanes, outputs - first);
    alignas(64) float band[kLanes][kGroupInputs] = {};
    for (int64_t group = 0; group < args.out.groups; ++group) {
      const int64_t input = group * kGroupInputs;
      for (int lane = 0; lane < count; ++lane) {
        const char* row = args.weight(panel * kPanelOutputs + first + lane) + input * float_bytes(args.weight.type);
        prefetch(row, 256, 64);
        read_padded(row, args.weight.type, 1, int(lesser<int64_t>(kGroupInputs, args.inputs - input)), band[lane],
                    kGroupInputs);
      }
      GroupValues values;
      transpose_band(band[0], kGroupInputs, kGroupInputs, reinterpret_cast<float*>(values), kLanes);
      round_group<kBits>(values, args.importance + input, first, count, outputs,
                         args.out.panel(panel) + group * outputs * group_bytes(kBits));
    }
  }
}

}  // namespace specops::SPECOPS_ISA
