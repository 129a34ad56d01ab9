// Attention of one block of query rows, all of one KV head, over a range of positions: an online softmax, by tiles.
#pragma once

#include "attention/attention.h"
#include "common/threads.h"
#include "common/tiles.h"

namespace specops::SPECOPS_ISA {

constexpr int kBlockRows = 128;
constexpr int kTileKeys = 48;

// A request's rows for one KV head are its (node, query head of the group) pairs, in that order.
struct Block {
  int64_t request, prefix;
  int64_t begin;  // the request's first row in the batch
  int64_t first;  // this block's first pair
  int rows;
};

// Unnormalised results: `rows` of values, then each row's top score and its sum of weights, in base 2.
struct Partial {
  float* values;
  int pitch, rows;

  static int64_t floats(int pitch, int rows) { return int64_t(rows) * pitch + 2 * round_up(rows, kLanes); }
  float* tops() const { return values + rows * pitch; }
  float* sums() const { return tops() + round_up(rows, kLanes); }
};

class BlockAttention {
 public:
  BlockAttention(const TreeAttention& args, int most_rows)
      : args_(args),
        group_(args.q_heads / args.kv_heads),
        key_pitch_(int(round_up(args.key_dim, kDotStep)) + kLanes),
        value_pitch_(int(round_up(args.value_dim, kLanes))),
        queries_(round_up(most_rows, kOuterWidth) * key_pitch_),
        tile_(kTileKeys * greater(key_pitch_, value_pitch_ + kLanes)),
        scores_(round_up(most_rows, kOuterWidth) * kTileKeys) {}

  void run(const Block& block, int head, int64_t from, int64_t to, Partial partial) {
    block_ = block, head_ = head, partial_ = partial;
    wide_ = block.rows > kDotRows;
    width_ = int(round_up(block.rows, kLanes));
    memset(partial.values, 0, Partial::floats(partial.pitch, partial.rows) * sizeof(float));
    // Not -inf, so that a row that has seen nothing yet subtracts a number.
    for (int row = 0; row < width_; ++row) partial.tops()[row] = -FLT_MAX;
    load_queries();
    find_reach();
    Keys tiles[2];
    list_keys(from, to, tiles[0]);
    for (int now = 0; tiles[now].count; now ^= 1) {
      list_keys(from, to, tiles[now ^ 1]);
      attend(tiles[now], tiles[now ^ 1]);
    }
  }

 private:
  struct Keys {
    int count;
    int64_t positions[kTileKeys];
    const char* k[kTileKeys];
    const char* v[kTileKeys];
  };

  int64_t node_of(int row) const { return (block_.first + row) / group_; }

  // A wide block has its rows along the lanes, in panels of kOuterWidth. A narrow one would leave most lanes idle, so
  // it takes dot products and has its keys along the lanes.
  float* panel(float* base, int depth, int row) const {
    return base + row / kOuterWidth * depth * kOuterWidth + row % kOuterWidth;
  }
  float& score(int row, int key) const {
    return wide_ ? panel(scores_, kTileKeys, row)[key * kOuterWidth] : scores_[row * kTileKeys + key];
  }

  void load_queries() {
    const float factor = args_.scale * args_.k_scale.get(head_, 1) * (args_.softcap > 0 ? 1 / args_.softcap : kLog2E);
    const int dim = args_.key_dim;
    float* query = tile_;
    for (int row = 0; row < (wide_ ? width_ : block_.rows); ++row) {
      const int pair = lesser(row, block_.rows - 1);  // spare lanes repeat the last row
      read_row(args_.q(block_.begin + node_of(pair), head_ * group_ + (block_.first + pair) % group_), args_.q.type,
               dim, query);
      for (int d = 0; d < dim; ++d) query[d] *= factor;
      if (wide_) {
        float* to = panel(queries_, dim, row);
        for (int d = 0; d < dim; ++d) to[d * kOuterWidth] = query[d];
      } else {
        pack_dot_row(query, dim, dot_type(), row, block_.rows, queries_);
      }
    }
  }

  void find_reach() {
    const Visibility& visibility = args_.visibility;
    memset(seen_, 0, visibility.words * sizeof(uint32_t));
    shared_ = {0, visibility.mask ? block_.prefix : INT64_MAX};
    for (int row = 0; row < block_.rows; ++row) {
      const int64_t node = node_of(row);
      if (row && node == node_of(row - 1)) {
        reach_[row] = reach_[row - 1];
        continue;
      }
      const Reach reach = reach_[row] = visibility.reach(block_.begin + node, node, block_.prefix);
      shared_ = {greater(shared_.first, reach.first), lesser(shared_.end, reach.end)};
      if (visibility.mask) visibility.collect(block_.begin + node, reach.first - block_.prefix, seen_);
    }
  }

  // The next tile. Nodes that no row sees are left out: their slots may hold NaN, and their pages anything.
  void list_keys(int64_t& position, int64_t end, Keys& keys) const {
    const int64_t page_size = args_.table.page_size;
    int64_t column = position / page_size, offset = position % page_size;
    for (keys.count = 0; position < end && keys.count < kTileKeys; ++position) {
      const int64_t node = position - block_.prefix;
      if (node < 0 || !args_.visibility.mask || (seen_[node / 32] >> node % 32 & 1)) {
        const int64_t page = args_.table.block_table(block_.request, column);
        keys.k[keys.count] = args_.k_cache(page, offset, head_);
        keys.v[keys.count] = args_.v_cache(page, offset, head_);
        keys.positions[keys.count++] = position;
      }
      if (++offset == page_size) offset = 0, ++column;
    }
  }

  // The type in which narrow blocks read their keys: in place, but for float8, which is widened first.
  Dtype dot_type() const { return args_.k_cache.type == Dtype::float8 ? Dtype::float32 : args_.k_cache.type; }

  void widen_rows(const char* const* rows, int count, Dtype type, int dim, int pitch) {
    for (int key = 0; key < count; ++key) read_row(rows[key], type, dim, tile_ + key * pitch);
  }

  template <Dtype kType, class Between>
  void dot_scores(const char* const* keys, int count, Between between) {
    with_count<kDotRows>(block_.rows, [&](auto rows) {
      constexpr int kRows = decltype(rows)::value, kColumns = dot_columns(kRows);
      for (int key = 0; key < count; key += kColumns) {
        between();
        with_count<kColumns>(count - key, [&](auto columns) {
          dot_tile<kType, kRows, decltype(columns)::value>(queries_, keys + key, args_.key_dim, 0, scores_ + key,
                                                           kTileKeys, 1);
        });
      }
    });
  }

  template <class Between>
  void compute_scores(const Keys& keys, Between between) {
    const int dim = args_.key_dim;
    const Dtype type = args_.k_cache.type;
    if (wide_ || type == Dtype::float8) widen_rows(keys.k, keys.count, type, dim, key_pitch_);
    if (wide_) {
      for (int row = 0; row < width_; row += kOuterWidth) {
        outer_product({tile_, key_pitch_, 1, panel(queries_, dim, row), kOuterWidth, panel(scores_, kTileKeys, row),
                       kOuterWidth, dim, false},
                      keys.count, lesser(kOuterWidth, width_ - row), between);
      }
      return;
    }
    memset(scores_, 0, block_.rows * kTileKeys * sizeof(float));
    if (type == Dtype::bfloat16) return dot_scores<Dtype::bfloat16>(keys.k, keys.count, between);
    if (type == Dtype::float16) return dot_scores<Dtype::float16>(keys.k, keys.count, between);
    if (type == Dtype::float32) return dot_scores<Dtype::float32>(keys.k, keys.count, between);
    const char* widened[kTileKeys];
    for (int key = 0; key < keys.count; ++key) widened[key] = reinterpret_cast<char*>(tile_ + key * key_pitch_);
    dot_scores<Dtype::float32>(widened, keys.count, between);
  }

  void cap_scores(int count) {
    const auto cap = [&](float* at) { store(at, vtanh(load(at)) * (args_.softcap * kLog2E)); };
    for (int row = 0; row < block_.rows; row += wide_ ? kLanes : 1) {
      for (int key = 0; key < count; key += wide_ ? 1 : kLanes) cap(&score(row, key));
    }
  }

  void hide_unseen(const Keys& keys) {
    const Visibility& visibility = args_.visibility;
    uint64_t hidden = 0;
    for (int row = 0; row < block_.rows; ++row) {
      if (row == 0 || node_of(row) != node_of(row - 1)) {
        const int64_t batch_row = block_.begin + node_of(row);
        hidden = 0;
        for (int key = 0; key < keys.count; ++key) {
          const int64_t position = keys.positions[key], node = position - block_.prefix;
          const bool seen = position >= reach_[row].first && position < reach_[row].end &&
                            (node < 0 || !visibility.mask || (visibility.word(batch_row, node / 32) >> node % 32 & 1));
          hidden |= uint64_t(!seen) << key;
        }
      }
      for (uint64_t bits = hidden; bits; bits &= bits - 1) score(row, __builtin_ctzll(bits)) = -INFINITY;
    }
  }

  void rescale(int row, float factor) {
    float* values = partial_.values + row * partial_.pitch;
    for (int d = 0; d < value_pitch_; d += kLanes) store(values + d, load(values + d) * factor);
  }

  // Both softmaxes turn scores into weights in place, and rescale a row's earlier sums when its top score rises.
  void softmax_wide(int count) {
    for (int row = 0; row < width_; row += kLanes) {
      float* scores = panel(scores_, kTileKeys, row);
      const Floats old_top = load(partial_.tops() + row);
      Floats top = old_top, sum{};
      for (int key = 0; key < count; ++key) top = vmax(load(scores + key * kOuterWidth), top);
      _Pragma("GCC unroll 4") for (int key = 0; key < count; ++key) {
        const Floats weight = vexp2(load(scores + key * kOuterWidth) - top);
        store(scores + key * kOuterWidth, weight);
        sum += weight;
      }
      const Floats factor = vexp2(old_top - top);
      store(partial_.tops() + row, top);
      store(partial_.sums() + row, load(partial_.sums() + row) * factor + sum);
      for_each_bit(lane_bits(top > old_top), [&](int lane) {
        if (row + lane < block_.rows) rescale(row + lane, factor[lane]);
      });
    }
  }

  void softmax_narrow(int count) {
    for (int row = 0; row < block_.rows; ++row) {
      float* scores = scores_ + row * kTileKeys;
      for (int key = count; key % kLanes; ++key) scores[key] = -INFINITY;
      const float old_top = partial_.tops()[row];
      Floats tops = splat(old_top), sum{};
      for (int key = 0; key < count; key += kLanes) tops = vmax(load(scores + key), tops);
      const float top = partial_.tops()[row] = lane_max(tops);
      for (int key = 0; key < count; key += kLanes) {
        const Floats weight = vexp2(load(scores + key) - top);
        store(scores + key, weight);
        sum += weight;
      }
      const float factor = vexp2(splat(old_top - top))[0];
      partial_.sums()[row] = partial_.sums()[row] * factor + lane_sum(sum);
      if (top > old_top) rescale(row, factor);
    }
  }

  void attend(const Keys& keys, const Keys& next) {
    // Paged rows defeat the hardware's prefetcher, so the next tile is fetched a little before each register tile.
    const int panels = int(ceil_div(block_.rows, kOuterWidth));
    const int per_step = int(ceil_div(kOuterRows, panels));
    int fetched_k = 0, fetched_v = 0;
    const auto fetch = [&](const char* const* rows, int count, int& done, int64_t bytes) {
      for (const int end = lesser(count, done + per_step); done < end; ++done) prefetch(rows[done], 0, bytes);
    };
    const int64_t key_bytes = args_.key_dim * float_bytes(args_.k_cache.type);
    const int64_t value_bytes = args_.value_dim * float_bytes(args_.v_cache.type);

    compute_scores(keys, [&] { fetch(keys.v, keys.count, fetched_v, value_bytes); });
    if (args_.softcap > 0) cap_scores(keys.count);
    if (keys.positions[0] < shared_.first || keys.positions[keys.count - 1] >= shared_.end) hide_unseen(keys);
    wide_ ? softmax_wide(keys.count) : softmax_narrow(keys.count);

    const int pitch = value_pitch_ + kLanes;
    widen_rows(keys.v, keys.count, args_.v_cache.type, args_.value_dim, pitch);
    const int panel_rows = wide_ ? kOuterWidth : block_.rows;
    for (int row = 0; row < block_.rows; row += panel_rows) {
      outer_product({&score(row, 0), wide_ ? 1 : kTileKeys, wide_ ? kOuterWidth : 1, tile_, pitch,
                     partial_.values + row * partial_.pitch, partial_.pitch, keys.count, true},
                    lesser(panel_rows, block_.rows - row), value_pitch_,
                    [&] { fetch(next.k, next.count, fetched_k, key_bytes); });
    }
  }

  const TreeAttention& args_;
  const int group_, key_pitch_, value_pitch_;
  const Scratch queries_, tile_, scores_;

  Block block_{};
  int head_ = 0, width_ = 0;
  bool wide_ = false;
  Partial partial_{};
  Reach reach_[kBlockRows];
  Reach shared_{};  // positions that every row sees: tiles inside it do no mask work
  uint32_t seen_[kMaxNodes / 32];
};

}  // namespace specops::SPECOPS_ISA
