// Attention of one block of query rows, in some KV heads, over a range of positions: an online softmax, by tiles.
#pragma once

#include <utility>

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
  BlockAttention(const TreeAttention& args, int most_rows, int heads) : BlockScores(args, most_rows, heads) {}

  // The heads' results lie `stride` floats apart, from `first` on.
  void run(const Block& block, int first_head, int heads, int64_t from, int64_t to, Partial first, int64_t stride) {
    start(block, first_head, heads);
    const auto for_each_head = [&](auto visit) {
      for (int index = 0; index < heads; ++index) {
        turn_to(index), partial_ = {first.values + index * stride, first.pitch, first.rows};
        visit();
      }
    };
    for_each_head([&] {
      memset(partial_.values, 0, Partial::floats(first.pitch, first.rows) * sizeof(float));
      // Not -inf, so that a row that has seen nothing yet subtracts a number.
      for (int row = 0; row < width_; ++row) partial_.tops()[row] = -FLT_MAX;
    });
    bool is_first = true;
    for_each_tile(from, to, [&](const Keys& keys, const Keys& next) {
      RowList share, own;
      if (std::exchange(is_first, false)) fetch_first_tile(keys);
      touch_pages(next);
      for_each_head([&] {
        score_tile(keys, share_ahead(keys.v, keys.count, args_.v_cache, args_.value_dim, share));
        if (args_.is_invariant) {
          wide_ ? softmax_wide<true>(keys.count) : softmax_narrow<true>(keys.count);
        } else {
          wide_ ? softmax_wide<false>(keys.count) : softmax_narrow<false>(keys.count);
        }
      });
      for_each_head([&] {
        weigh_values(own_rows(keys.v, args_.v_cache, own), keys.count,
                     share_ahead(next.k, next.count, args_.k_cache, args_.key_dim, share));
      });
    });
  }

 private:
  // Touching all of a tile's memory pages early, and at once, lets the walks of the page table overlap.
  void touch_pages(const Keys& keys) const {
    const auto touch = [&](const RowList& rows, const FloatRows& cache) {
      const int step = int(greater<int64_t>(1, 2048 / greater<int64_t>(cache.strides[1], 1)));
      for (int head = 0; head < (heads_adjoin(cache) ? 1 : heads_); ++head) {
        for (int key = 0; key < keys.count; key += step) prefetch<kFirstLevel>(rows[key], head * cache.strides[2], 64);
      }
    };
    touch(keys.k, args_.k_cache), touch(keys.v, args_.v_cache);
  }

  // No product comes before it to do that.
  void fetch_first_tile(const Keys& keys) {
    touch_pages(keys);
    for (int index = 0; index < heads_; ++index) {
      RowList share;
      turn_to(index);
      Ahead ahead = share_ahead(keys.k, keys.count, args_.k_cache, args_.key_dim, share);
      for (int key = 0; key < kTileKeys; ++key) ahead.step();
    }
  }

  void rescale(int row, float factor) {
    float* values = partial_.values + row * partial_.pitch;
    for (int d = 0; d < value_pitch_; d += kLanes) store(values + d, load(values + d) * factor);
  }

  // Both softmaxes turn scores into weights in place, and rescale a row's earlier sums when its top score rises.
  //
  // An invariant row must not show where its tiles end. So its sum goes key by key, its top is an even integer, and its
  // scores are multiples of 2^-17: their differences from the top are then exact, and so is a rescaling.
  static Floats even_top(Floats top) { return top * top < 0x1p44f ? top + 0x1.8p24f - 0x1.8p24f : top; }
  static Floats coarse(Floats score) { return score + 192.0f - 192.0f; }

  template <bool kInvariant>
  void softmax_wide(int count) {
    for (int row = 0; row < width_; row += kLanes) {
      float* scores = panel(scores_, kTileKeys, row);
      const Floats old_top = load(partial_.tops() + row);
      Floats top = old_top, sum{};
      for (int key = 0; key < count; ++key) top = vmax(load(scores + key * kOuterWidth), top);
      if (kInvariant) top = even_top(top);
      const Floats factor = vexp2(old_top - top), earlier = load(partial_.sums() + row) * factor;
      if (kInvariant) sum = earlier;
      _Pragma("GCC unroll 4") for (int key = 0; key < count; ++key) {
        const Floats score = load(scores + key * kOuterWidth);
        const Floats weight = vexp2((kInvariant ? coarse(score) : score) - top);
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

  template <bool kInvariant>
  void softmax_narrow(int count) {
    for (int row = 0; row < block_.rows; ++row) {
      float* scores = scores_ + row * kTileKeys;
      for (int key = count; key % kLanes; ++key) scores[key] = -INFINITY;
      float &top = partial_.tops()[row], &total = partial_.sums()[row];
      Floats tops = splat(top), sum{};
      for (int key = 0; key < count; key += kLanes) tops = vmax(load(scores + key), tops);
      if (kInvariant) tops = even_top(tops);
      if (lane_bits(tops > top)) {
        const float higher = lane_max(tops), factor = vexp2(splat(top - higher))[0];
        top = higher, total *= factor;
        rescale(row, factor);
      }
      tops = splat(top);
      for (int key = 0; key < count; key += kLanes) {
        const Floats score = load(scores + key), weight = vexp2((kInvariant ? coarse(score) : score) - tops);
        store(scores + key, weight);
        sum += weight;
      }
      if (!kInvariant) total += lane_sum(sum);
    }
    if (!kInvariant) return;
    with_count<kDotRows>(block_.rows, [&](auto rows) {
      float totals[rows()];
      memcpy(totals, partial_.sums(), sizeof totals);
      for (int key = 0; key < count; ++key) {
        for (int row = 0; row < rows(); ++row) totals[row] += scores_[row * kTileKeys + key];
      }
      memcpy(partial_.sums(), totals, sizeof totals);
    });
  }

  template <Dtype kType>
  void weigh_in_place(const RowList& values, int keys, Ahead ahead) {
    const int panel_rows = wide_ ? kOuterWidth : block_.rows;
    int part = 0, parts = 0;
    for (int first = 0; first < block_.rows; first += panel_rows) {
      parts += int(ceil_div(lesser(panel_rows, block_.rows - first), kOuterRows));
    }
    for (int row = 0, count; row < block_.rows; row += count) {
      count = next_tile_rows(lesser(block_.rows - row, panel_rows - row % panel_rows));
      with_count<kOuterRows>(count, [&](auto rows) {
        const auto product = wide_ ? add_values<kType, true, rows()> : add_values<kType, false, rows()>;
        product(&score(row, 0), values, keys, args_.value_dim, ahead.share(part++, parts),
                partial_.values + row * partial_.pitch, partial_.pitch);
      });
    }
  }

  void weigh_values(const RowList& values, int keys, Ahead ahead) {
    const Dtype type = args_.v_cache.type;
    if (block_.rows <= kFewRows && args_.value_dim % kOuterWidth == 0) {
      if (type == Dtype::bfloat16) return weigh_in_place<Dtype::bfloat16>(values, keys, ahead);
      if (type == Dtype::float16) return weigh_in_place<Dtype::float16>(values, keys, ahead);
      if (type == Dtype::float32) return weigh_in_place<Dtype::float32>(values, keys, ahead);
    }
    const int pitch = value_pitch_ + kLanes, panel_rows = wide_ ? kOuterWidth : block_.rows;
    widen_rows(values, keys, type, args_.value_dim, pitch);
    const int tiles = int(ceil_div(block_.rows, kOuterRows) * ceil_div(value_pitch_, kOuterWidth));
    const int a_tile = int(ceil_div(kTileKeys, tiles));
    int steps = 0;
    for (int row = 0; row < block_.rows; row += panel_rows) {
      outer_product({&score(row, 0), wide_ ? 1 : kTileKeys, wide_ ? kOuterWidth : 1, tile_, pitch,
                     partial_.values + row * partial_.pitch, partial_.pitch, keys, true},
                    lesser(panel_rows, block_.rows - row), value_pitch_, [&] {
                      for (const int end = lesser(kTileKeys, steps + a_tile); steps < end; ++steps) ahead.step();
                    });
    }
  }

  Partial partial_{};
};

}  // namespace specops::SPECOPS_ISA
