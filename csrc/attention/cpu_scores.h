// The scores of one block of query rows, in some KV heads, against the keys that they see, a tile at a time.
#pragma once

#include "attention/attention.h"
#include "attention/cpu_tiles.h"
#include "common/threads.h"

namespace specops::SPECOPS_ISA {

constexpr int kBlockRows = 128;

// A request's rows for one KV head are its (node, query head of the group) pairs, in that order.
struct Block {
  int64_t request, prefix;
  int64_t begin;  // the request's first row in the batch
  int64_t first;  // this block's first pair
  int rows;
};

// Into how many ranges to cut keys that take `cost` of a call's `total`. That follows from the shapes alone, so the
// result does not depend on the thread count.
inline int64_t count_splits(int64_t cost, int64_t total, int64_t keys, int rows) {
  constexpr int64_t kWantedTasks = 32;
  const int64_t least_keys = greater(128, 8 * rows);  // enough to pay for loading and merging the rows
  return greater<int64_t>(1, lesser(ceil_div(cost * kWantedTasks, greater<int64_t>(total, 1)), keys / least_keys));
}

// Whether a slot holds its heads side by side.
inline bool heads_adjoin(const FloatRows& cache) { return cache.strides[2] <= cache.strides[1]; }

class BlockScores {
 protected:
  struct Keys {
    int count;
    int64_t positions[kTileKeys];
    RowList k, v;
  };

  // It has room for the queries and the scores of `heads` KV heads.
  BlockScores(const TreeAttention& args, int most_rows, int heads = 1)
      : args_(args),
        group_(args.q_heads / args.kv_heads),
        key_pitch_(int(round_up(args.key_dim, kDotStep)) + kLanes),
        value_pitch_(int(round_up(args.value_dim, kLanes))),
        in_pairs_(meet_in_pairs(args.q.type, args.k_cache.type) && args.key_dim % 2 == 0),
        query_floats_(round_up(most_rows, kOuterWidth) * key_pitch_),
        score_floats_(round_up(most_rows, kOuterWidth) * kTileKeys),
        all_queries_(heads * query_floats_),
        tile_(kTileKeys * greater(key_pitch_, value_pitch_ + kLanes)),
        all_scores_(heads * score_floats_) {}

  void start(const Block& block, int first_head, int heads) {
    block_ = block, first_head_ = first_head, heads_ = heads;
    const bool fits_in_order = (args_.k_cache.type == Dtype::bfloat16 || args_.k_cache.type == Dtype::float32) &&
                               !in_pairs_ && args_.key_dim % 8 == 0;
    wide_ = block.rows > kDotRows || (args_.is_invariant && !fits_in_order);
    width_ = int(round_up(block.rows, kLanes));
    // More rows need that cache for themselves.
    to_first_level_ = block.rows <= 16 && streams_to_first_level();
    for (int index = 0; index < heads; ++index) turn_to(index), load_queries();
    find_reach();
  }

  void turn_to(int index) {
    head_ = first_head_ + index;
    queries_ = all_queries_ + index * query_floats_, scores_ = all_scores_ + index * score_floats_;
  }

  // Calls `visit` with each tile of a range, and the one after it.
  template <class Visit>
  void for_each_tile(int64_t from, int64_t to, Visit visit) const {
    Keys tiles[2];
    list_keys(from, to, tiles[0]);
    for (int now = 0; tiles[now].count; now ^= 1) {
      list_keys(from, to, tiles[now ^ 1]);
      visit(tiles[now], tiles[now ^ 1]);
    }
  }

  // A tile lists the first head's rows. These are `head_`'s.
  const RowList& own_rows(const RowList& rows, const FloatRows& cache, RowList& own) const {
    if (head_ == first_head_) return rows;
    for (int key = 0; key < kTileKeys; ++key) own[key] = rows[key] + (head_ - first_head_) * cache.strides[2];
    return own;
  }

  // `head_`'s share of all the heads' first `count` rows, in the order of their addresses.
  Ahead share_ahead(const RowList& rows, int count, const FloatRows& cache, int dim, RowList& share) const {
    const int bytes = dim * float_bytes(cache.type), first = (head_ - first_head_) * count;
    if (heads_ == 1 || !heads_adjoin(cache)) return {own_rows(rows, cache, share), count, bytes, to_first_level_};
    for (int at = 0, key = first / heads_, head = first % heads_; at < count; ++at) {
      share[at] = rows[key] + head * cache.strides[2];
      if (++head == heads_) head = 0, ++key;
    }
    return {share, count, bytes, to_first_level_};
  }

  // Fills `score` in base 2, with -inf where a row does not see a key.
  void score_tile(const Keys& keys, Ahead ahead) {
    RowList own;
    compute_scores(own_rows(keys.k, args_.k_cache, own), keys.count, ahead);
    if (in_pairs_) change_scores(keys.count, [factor = score_factor()](Floats x) { return x * factor; });
    if (args_.softcap > 0)
      change_scores(keys.count, [cap = args_.softcap * kLog2E](Floats x) { return vtanh(x) * cap; });
    const int64_t first = keys.positions[0], last = keys.positions[keys.count - 1];
    if (last >= shared_.kept && (first < shared_.first || last >= shared_.end)) hide_unseen(keys);
  }

  int64_t node_of(int row) const { return (block_.first + row) / group_; }
  int64_t q_head_of(int row) const { return head_ * group_ + (block_.first + row) % group_; }

  // A wide block has its rows along the lanes, in panels of kOuterWidth. A narrow one would leave most lanes idle, so
  // it takes dot products and has its keys along the lanes.
  float* panel(float* base, int depth, int row) const {
    return base + row / kOuterWidth * depth * kOuterWidth + row % kOuterWidth;
  }
  float& score(int row, int key) const {
    return wide_ ? panel(scores_, kTileKeys, row)[key * kOuterWidth] : scores_[row * kTileKeys + key];
  }

  float score_factor() const {
    return args_.scale * args_.k_scale.get(head_, 1) * (args_.softcap > 0 ? 1 / args_.softcap : kLog2E);
  }
  int query_words() const { return in_pairs_ ? args_.key_dim / 2 : args_.key_dim; }

  // They take the scores' factor, unless they stay in pairs.
  void load_queries() {
    const float factor = score_factor();
    const int dim = args_.key_dim, words = query_words();
    for (int row = 0; row < (wide_ ? width_ : block_.rows); ++row) {
      const int pair = lesser(row, block_.rows - 1);  // spare lanes repeat the last row
      const char* query = args_.q(block_.begin + node_of(pair), q_head_of(pair));
      if (!in_pairs_) {
        read_row(query, args_.q.type, dim, tile_);
        for (int d = 0; d < dim; d += kLanes) store(tile_ + d, load(tile_ + d) * factor);
        query = reinterpret_cast<const char*>(&tile_[0]);
      }
      if (wide_ || args_.is_invariant) {
        float* to = panel(queries_, words, row);
        for (int word = 0; word < words; ++word) memcpy(to + word * kOuterWidth, query + 4 * word, 4);
      } else if (in_pairs_) {
        pack_pairs(query, dim, row, block_.rows, queries_);
      } else {
        pack_dot_row(tile_, dim, args_.k_cache.type, row, block_.rows, queries_);
      }
    }
  }

  void find_reach() {
    const Visibility& visibility = visibility_ = args_.visibility.of(block_.request);
    memset(seen_, 0, visibility.words * sizeof(uint32_t));
    const int64_t unmasked = visibility.mask ? block_.prefix : INT64_MAX;
    shared_ = {0, unmasked, unmasked}, joined_ = kNoReach;
    for (int row = 0; row < block_.rows; ++row) {
      const int64_t node = node_of(row);
      if (row && node == node_of(row - 1)) {
        reach_[row] = reach_[row - 1];
        continue;
      }
      const Reach reach = reach_[row] = visibility.reach(block_.begin + node, node, block_.prefix);
      shared_ = {greater(shared_.first, reach.first), lesser(shared_.end, reach.end), lesser(shared_.kept, reach.kept)};
      joined_ = joined_.with(reach);
      visibility.collect(block_.begin + node, reach, block_.prefix, seen_);
    }
  }

  // The next tile. Nodes that no row sees are left out: their slots may hold NaN, and their pages anything.
  void list_keys(int64_t& position, int64_t end, Keys& keys) const {
    const int64_t page_size = args_.table.page_size, k_step = args_.k_cache.strides[1],
                  v_step = args_.v_cache.strides[1];
    const int64_t all_seen = visibility_.mask ? lesser(block_.prefix, end) : end;
    int count = 0;
    for (int64_t run; position < end && count < kTileKeys; position += run) {
      const int64_t node = position - block_.prefix;
      run = 1;
      if (!joined_.covers(position)) {
        run = joined_.first - position;
        continue;
      }
      if (position >= all_seen && !(seen_[node / 32] >> node % 32 & 1)) continue;
      const int64_t page = args_.table.block_table(block_.request, position / page_size), offset = position % page_size;
      if (position < all_seen) {
        const int64_t stop = position < joined_.kept ? lesser(joined_.kept, all_seen) : all_seen;
        run = lesser(lesser(stop - position, page_size - offset), int64_t(kTileKeys - count));
      }
      const char *k = args_.k_cache(page, offset, first_head_), *v = args_.v_cache(page, offset, first_head_);
      for (int64_t i = 0, first = position; i < run; ++i, ++count) {
        keys.k[count] = k + i * k_step, keys.v[count] = v + i * v_step, keys.positions[count] = first + i;
      }
    }
    keys.count = count;
    for (; count && count < kTileKeys; ++count) keys.k[count] = keys.k[0], keys.v[count] = keys.v[0];
  }

  void widen_rows(const RowList& rows, int count, Dtype type, int dim, int pitch) {
    with_dtype(type, [&](auto tag) {
      for (int key = 0; key < count; ++key) read_row(rows[key], tag(), dim, tile_ + key * pitch);
    });
  }

  void compute_scores(const RowList& keys, int count, Ahead ahead) {
    constexpr bool kMayPair = kIsa == Isa::avx512;
    const int dim = args_.key_dim, words = query_words();
    const Dtype type = args_.k_cache.type;
    if (!wide_ && args_.is_invariant) {
      return with_count<kDotRows>(block_.rows, [&](auto rows) {
        (type == Dtype::float32 ? score_in_order<Dtype::float32, rows()>
                                : score_in_order<Dtype::bfloat16, rows()>)(queries_, keys, count, dim, ahead, scores_);
      });
    }
    if (!wide_) {
      return with_dtype(type, [&](auto tag) {
        with_count<kDotRows>(block_.rows, [&](auto rows) {
          constexpr Dtype kType = decltype(tag)::value;
          constexpr int kRows = decltype(rows)::value;
          const auto product = in_pairs_ ? score_narrow < kType, kMayPair && kType == Dtype::bfloat16,
                     kRows >             : score_narrow<kType, false, kRows>;
          product(queries_, keys, count, dim, ahead, scores_);
        });
      });
    }
    const bool in_place = in_pairs_ || type == Dtype::float32;
    RowList widened;
    if (!in_place) {
      widen_rows(keys, count, type, dim, key_pitch_);
      for (int key = 0; key < kTileKeys; ++key) {
        widened[key] = reinterpret_cast<char*>(tile_ + (key < count ? key : 0) * key_pitch_);
      }
    }
    for (int row = 0; row < width_; row += kOuterWidth) {
      with_count<kOuterVectors>((width_ - row) / kLanes, [&](auto vectors) {
        const auto product = in_pairs_ ? score_wide<kMayPair, vectors()> : score_wide<false, vectors()>;
        product(panel(queries_, words, row), in_place ? keys : widened, count, words, in_place,
                ahead.share(row / kOuterWidth, int(ceil_div(width_, kOuterWidth))), panel(scores_, kTileKeys, row));
      });
    }
  }

  template <class Change>
  void change_scores(int count, Change change) {
    for (int row = 0; row < block_.rows; row += wide_ ? kLanes : 1) {
      float* scores = &score(row, 0);
      const int step = wide_ ? kOuterWidth : kLanes, end = wide_ ? count * kOuterWidth : count;
      for (int at = 0; at < end; at += step) store(scores + at, change(load(scores + at)));
    }
  }

  // A bit for each of the tile's keys that the row sees; higher bits may be anything.
  uint64_t seen_keys(int row, const Keys& keys) const {
    const int64_t batch_row = block_.begin + node_of(row), base = keys.positions[0], prefix = block_.prefix;
    const Reach reach = reach_[row];
    if (keys.positions[keys.count - 1] - base >= keys.count) {  // not one run of positions
      uint64_t seen = 0;
      for (int key = 0; key < keys.count; ++key) {
        seen |= uint64_t(visibility_.sees(batch_row, reach, prefix, keys.positions[key])) << key;
      }
      return seen;
    }
    const auto below = [&](int64_t end) { return (1ull << lesser<int64_t>(greater(end, base) - base, kTileKeys)) - 1; };
    uint64_t unmasked = visibility_.mask ? below(prefix) : ~0ull;
    for (int64_t index = greater<int64_t>(base - prefix, 0) / 32; index < visibility_.words; ++index) {
      const int64_t shift = prefix + 32 * index - base;
      if (shift >= keys.count) break;
      const uint64_t word = visibility_.word(batch_row, index);
      unmasked |= shift < 0 ? word >> -shift : word << shift;
    }
    return unmasked & (below(reach.kept) | (below(reach.end) & ~below(reach.first)));
  }

  void hide_unseen(const Keys& keys) {
    uint64_t hidden = 0;
    for (int row = 0; row < block_.rows; ++row) {
      if (row == 0 || node_of(row) != node_of(row - 1)) hidden = ~seen_keys(row, keys) & ((1ull << keys.count) - 1);
      for (uint64_t bits = hidden; bits; bits &= bits - 1) score(row, __builtin_ctzll(bits)) = -INFINITY;
    }
  }

  const TreeAttention& args_;
  const int group_, key_pitch_, value_pitch_;
  const bool in_pairs_;
  const int64_t query_floats_, score_floats_;
  const Scratch all_queries_, tile_, all_scores_;
  float *queries_ = nullptr, *scores_ = nullptr;  // of `head_`

  Block block_{};
  Visibility visibility_;
  int first_head_ = 0, heads_ = 1, head_ = 0, width_ = 0;
  bool wide_ = false, to_first_level_ = false;
  Reach reach_[kBlockRows];
  Reach joined_{};  // of all the rows: the pages in its gap may be gone
  Reach shared_{};  // positions that every row sees: tiles inside it do no mask work
  uint32_t seen_[kMaxNodes / 32];
};

}  // namespace specops::SPECOPS_ISA
