// The weights of one block of query rows in some KV heads, over a range of positions: summed by key, and by row.
#pragma once

#include <vector>

#include "attention/cpu_scores.h"
#include "mass/mass.h"

namespace specops::SPECOPS_ISA {

// A sum for each KV head and position of a reach.
struct KeySums {
  float* sums;
  Reach reach;

  KeySums of(int head) const { return {sums + head * reach.count(), reach}; }
  float* at(int64_t position) const {
    return sums + (position < reach.kept ? position : position - reach.first + reach.kept);
  }
};

class BlockMass : BlockScores {
 public:
  BlockMass(const AttentionMass& args, int most_rows, int heads)
      : BlockScores(args.attention, most_rows, heads), mass_(args), head_rows_(heads) {}

  // Adds to `sums`, and sets the rows' entries of `entropy`, which is `[nodes, Hq]`. One range counts the sinks.
  void run(const Block& block, int first_head, int64_t from, int64_t to, bool with_sinks, KeySums sums,
           float* entropy) {
    const int heads = int(head_rows_.size());
    start(block, first_head, heads);
    for (int index = 0; index < heads; ++index) turn_to(index), load_rows();
    for_each_tile(from, to, [&](const Keys& keys, const Keys& next) {
      for (int index = 0; index < heads; ++index) {
        RowList share;
        turn_to(index);
        score_tile(keys, share_ahead(next.k, next.count, args_.k_cache, args_.key_dim, share));
        add_tile(keys, sums.of(head_));
      }
    });
    for (int index = 0; index < heads; ++index) turn_to(index), write_entropy(with_sinks, entropy);
  }

 private:
  struct HeadRows {
    float log_sums[kBlockRows];
    float bits[greater(kBlockRows, kDotRows* kLanes)];  // the entropy so far; a narrow block has a vector for each row
  };

  void turn_to(int index) {
    BlockScores::turn_to(index);
    log_sums_ = head_rows_[index].log_sums, bits_ = head_rows_[index].bits;
  }

  void add_tile(const Keys& keys, KeySums sums) {
    float totals[kTileKeys];
    wide_ ? weigh_wide(keys.count, totals) : weigh_narrow(keys.count, totals);
    if (keys.count == kTileKeys && keys.positions[kTileKeys - 1] - keys.positions[0] == kTileKeys - 1) {
      float* run = sums.at(keys.positions[0]);
      for (int key = 0; key < kTileKeys; key += kLanes) store(run + key, load(run + key) + load(totals + key));
    } else {
      for (int key = 0; key < keys.count; ++key) *sums.at(keys.positions[key]) += totals[key];
    }
  }

  void write_entropy(bool with_sinks, float* entropy) const {
    for (int row = 0; row < block_.rows; ++row) {
      float bits = wide_ ? bits_[row] : lane_sum(load(bits_ + row * kLanes));
      if (with_sinks) {
        const Floats log = log_weights(splat(args_.sinks(q_head_of(row), 0) * kLog2E), splat(log_sums_[row]));
        bits -= (vexp2(log) * log)[0];
      }
      entropy[node_of(row) * args_.q_heads + q_head_of(row)] = bits / kLog2E;
    }
  }

  // Rounding may leave a score above the lse. At the lower bound a weight is 0, and 0 times it is not NaN.
  static Floats log_weights(Floats scores, Floats log_sums) {
    return vmax(splat(-127), vmin(Floats{}, scores - log_sums));
  }

  void load_rows() {
    for (int row = 0; row < width_; ++row) {
      const int pair = lesser(row, block_.rows - 1);
      const int64_t batch_row = block_.begin + node_of(pair);
      log_sums_[row] = greater(mass_.lse(batch_row, q_head_of(pair)) * kLog2E, -FLT_MAX);
      weights_[row] = row == pair ? mass_.weights.get(batch_row, 1) : 0;
    }
    memset(bits_, 0, (wide_ ? width_ : block_.rows * kLanes) * sizeof(float));
  }

  void weigh_wide(int count, float* totals) {
    Floats by_lane[kTileKeys / 4][4];
    for (int key = count; key % 4; ++key) by_lane[key / 4][key % 4] = Floats{};
    for (int row = 0; row < width_; row += kLanes) {
      const float* scores = panel(scores_, kTileKeys, row);
      const Floats log_sums = load(log_sums_ + row), weights = load(weights_ + row);
      Floats bits{};
      _Pragma("GCC unroll 4") for (int key = 0; key < count; ++key) {
        const Floats logs = log_weights(load(scores + key * kOuterWidth), log_sums), shares = vexp2(logs);
        Floats& total = by_lane[unsigned(key) / 4][unsigned(key) % 4];
        total = (row ? total : Floats{}) + shares * weights;
        bits -= shares * logs;
      }
      store(bits_ + row, load(bits_ + row) + bits);
    }
    for (int key = 0; key < count; key += 4) store(totals + key, lane_sums(by_lane[key / 4]));
  }

  void weigh_narrow(int count, float* totals) {
    for (int row = 0; row < block_.rows; ++row) {
      for (int key = count; key % kLanes; ++key) score(row, key) = -INFINITY;
    }
    for (int key = 0; key < count; key += kLanes) {
      Floats total{};
      for (int row = 0; row < block_.rows; ++row) {
        const Floats logs = log_weights(load(scores_ + row * kTileKeys + key), splat(log_sums_[row]));
        const Floats shares = vexp2(logs);
        total += shares * weights_[row];
        store(bits_ + row * kLanes, load(bits_ + row * kLanes) - shares * logs);
      }
      store(totals + key, total);
    }
  }

  const AttentionMass& mass_;
  std::vector<HeadRows> head_rows_;
  float *log_sums_ = nullptr, *bits_ = nullptr;  // of `head_`
  float weights_[kBlockRows];
};

}  // namespace specops::SPECOPS_ISA
