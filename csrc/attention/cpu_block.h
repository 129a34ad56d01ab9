// Attention of one block of query rows, all of one KV head, over a range of positions: an online softmax, by tiles.
#pragma once

#include "attention/cpu_scores.h"

namespace specops::SPECOPS_ISA {

constexpr int kFewRows = kIsa == Isa::avx512 ? 24 : 8;  // more of them gain from a copy of the values

// Unnormalised results: `rows` of values, then each row's top score and its sum of weights, in base 2.
struct Partial {
  float* values;
  int pitch, rows;

  static int64_t floats(int pitch, int rows) { return int64_t(rows) * pitch + 2 * round_up(rows, kLanes); }
  float* tops() const { return values + rows * pitch; }
  float* sums() const { return tops() + round_up(rows, kLanes); }
};

class BlockAttention : BlockScores {
 public:
  BlockAttention(const TreeAttention& args, int most_rows) : BlockScores(args, most_rows) {}

  void run(const Block& block, int head, int64_t from, int64_t to, Partial partial) {
    start(block, head);
    partial_ = partial;
    memset(partial.values, 0, Partial::floats(partial.pitch, partial.rows) * sizeof(float));
    // Not -inf, so that a row that has seen nothing yet subtracts a number.
    for (int row = 0; row < width_; ++row) partial.tops()[row] = -FLT_MAX;
    for_each_tile(from, to, [&](const Keys& keys, const Keys& next) { attend(keys, next); });
  }

 private:
  void rescale(int row, float factor) {
    float* values = partial_.values + row * partial_.pitch;
    for (int d = 0; d < value_pitch_; d += kLanes) store(values + d, load(values + d) * factor);
  }

  // Both softmaxes turn scores into weights in place, and rescale a row's earlier sums when its top score rises.
  //
  // An invariant row must not show where its tiles end. So its sum goes key by key, its top is an even integer, and its
  // scores are multiples of 2^-17: their differences from the top are then exact, and so is a rescaling.
  template <bool kInvariant>
  void softmax_wide(int count) {
    for (int row = 0; row < width_; row += kLanes) {
      float* scores = panel(scores_, kTileKeys, row);
      const Floats old_top = load(partial_.tops() + row);
      Floats top = old_top, sum{};
      for (int key = 0; key < count; ++key) top = vmax(load(scores + key * kOuterWidth), top);
      if (kInvariant) top = top * top < 0x1p44f ? top + 0x1.8p24f - 0x1.8p24f : top;
      const Floats factor = vexp2(old_top - top), earlier = load(partial_.sums() + row) * factor;
      if (kInvariant) sum = earlier;
      _Pragma("GCC unroll 4") for (int key = 0; key < count; ++key) {
        const Floats score = load(scores + key * kOuterWidth);
        const Floats weight = vexp2((kInvariant ? score + 192.0f - 192.0f : score) - top);
        store(scores + key * kOuterWidth, weight);
        sum += weight;
      }
      store(partial_.tops() + row, top);
      store(partial_.sums() + row, kInvariant ? sum : earlier + sum);
      for_each_bit(lane_bits(top > old_top), [&](int lane) {
        if (row + lane < block_.rows) rescale(row + lane, factor[lane]);
      });
    }
  }

  void softmax_narrow(int count) {
    for (int row = 0; row < block_.rows; ++row) {
      float* scores = scores_ + row * kTileKeys;
      for (int key = count; key % kLanes; ++key) scores[key] = -INFINITY;
      float &top = partial_.tops()[row], &total = partial_.sums()[row];
      Floats tops = splat(top), sum{};
      for (int key = 0; key < count; key += kLanes) tops = vmax(load(scores + key), tops);
      if (lane_bits(tops > top)) {
        const float higher = lane_max(tops), factor = vexp2(splat(top - higher))[0];
        top = higher, total *= factor;
        rescale(row, factor);
      }
      tops = splat(top);
      for (int key = 0; key < count; key += kLanes) {
        const Floats weight = vexp2(load(scores + key) - tops);
        store(scores + key, weight);
        sum += weight;
      }
      total += lane_sum(sum);
    }
  }

  template <Dtype kType>
  void weigh_in_place(const Keys& keys, Ahead ahead) {
    const int panel_rows = wide_ ? kOuterWidth : block_.rows;
    int part = 0, parts = 0;
    for (int first = 0; first < block_.rows; first += panel_rows) {
      parts += int(ceil_div(lesser(panel_rows, block_.rows - first), kOuterRows)) * (args_.value_dim / kOuterWidth);
    }
    for (int column = 0; column < args_.value_dim; column += kOuterWidth) {
      for (int row = 0, count; row < block_.rows; row += count) {
        count = next_tile_rows(lesser(block_.rows - row, panel_rows - row % panel_rows));
        with_count<kOuterRows>(count, [&](auto rows) {
          const auto product = wide_ ? add_values<kType, true, rows()> : add_values<kType, false, rows()>;
          product(&score(row, 0), keys.v, keys.count, column, ahead.share(part++, parts),
                  partial_.values + row * partial_.pitch, partial_.pitch);
        });
      }
    }
  }

  void weigh_values(const Keys& keys, Ahead ahead) {
    const Dtype type = args_.v_cache.type;
    if (block_.rows <= kFewRows && args_.value_dim % kOuterWidth == 0) {
      if (type == Dtype::bfloat16) return weigh_in_place<Dtype::bfloat16>(keys, ahead);
      if (type == Dtype::float16) return weigh_in_place<Dtype::float16>(keys, ahead);
      if (type == Dtype::float32) return weigh_in_place<Dtype::float32>(keys, ahead);
    }
    const int pitch = value_pitch_ + kLanes, panel_rows = wide_ ? kOuterWidth : block_.rows;
    widen_rows(keys.v, keys.count, type, args_.value_dim, pitch);
    const int tiles = int(ceil_div(block_.rows, kOuterRows) * ceil_div(value_pitch_, kOuterWidth));
    const int a_tile = int(ceil_div(kTileKeys, tiles));
    int fetched = 0;
    for (int row = 0; row < block_.rows; row += panel_rows) {
      outer_product({&score(row, 0), wide_ ? 1 : kTileKeys, wide_ ? kOuterWidth : 1, tile_, pitch,
                     partial_.values + row * partial_.pitch, partial_.pitch, keys.count, true},
                    lesser(panel_rows, block_.rows - row), value_pitch_, [&] {
                      for (const int end = lesser(kTileKeys, fetched + a_tile); fetched < end;) ahead.fetch(fetched++);
                    });
    }
  }

  void attend(const Keys& keys, const Keys& next) {
    score_tile(keys, {keys.v, 0, args_.value_dim * float_bytes(args_.v_cache.type)});
    if (args_.is_invariant) {
      softmax_wide<true>(keys.count);
    } else {
      wide_ ? softmax_wide<false>(keys.count) : softmax_narrow(keys.count);
    }
    weigh_values(keys, keys_ahead(keys, next));
  }

  Partial partial_{};
};

}  // namespace specops::SPECOPS_ISA
