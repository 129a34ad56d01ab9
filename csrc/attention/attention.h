// tree_attention: each row attends to its request's prefix and to the nodes in its mask.
#pragma once

#include "common/isa.h"
#include "common/views.h"

namespace specops {

constexpr int kMaxKeyDim = 576, kMaxValueDim = 512;

// A row sees no position outside [0, kept) and [first, end), where kept <= first.
struct Reach {
  int64_t first, end, kept = 0;

  bool covers(int64_t position) const { return position < kept || (position >= first && position < end); }

  // The positions that it covers, numbered from 0 without the gap.
  int64_t count() const { return kept + end - first; }
  int64_t position(int64_t index) const { return index < kept ? index : index - kept + first; }

  // Of two rows of one request together.
  Reach with(Reach other) const {
    const int64_t start = lesser(first, other.first);
    return {start, greater(end, other.end), lesser(greater(kept, other.kept), start)};
  }
};

constexpr Reach kNoReach{INT64_MAX, 0};  // only as the start of a series of `with`

// Which positions a row sees.
struct Visibility {
  Indices mask;  // false: a causal chain
  int words = 0;
  int64_t window = 0;
  Flags chain{};
  int64_t keep_first = 0;
  Indices windows{};

  // What holds for one request, as the functions below need it.
  Visibility of(int64_t request) const {
    return chain(request) ? Visibility{{}, 0, window, {}, keep_first, windows} : *this;
  }

  uint32_t word(int64_t row, int64_t index) const { return uint32_t(mask(row, index)); }
  int64_t window_of(int64_t row) const { return windows ? windows(row) : window; }

  // `node` is the row's index in its request.
  Reach reach(int64_t row, int64_t node, int64_t prefix) const {
    Reach reach = last_keys(row, node, prefix);
    if (keep_first) reach.kept = lesser(end_of_first_keys(row, prefix), reach.first);
    return reach;
  }

  bool sees(int64_t row, Reach reach, int64_t prefix, int64_t position) const {
    const int64_t node = position - prefix;
    return reach.covers(position) && (node < 0 || !mask || (word(row, node / 32) >> node % 32 & 1));
  }

  // Adds to `seen` the nodes that a masked row sees.
  void collect(int64_t row, Reach reach, int64_t prefix, uint32_t* seen) const {
    const auto below = [](int64_t count) { return count >= 32 ? ~0u : (1u << greater<int64_t>(count, 0)) - 1; };
    for (int64_t index = 0, base = prefix; index < words; ++index, base += 32) {
      seen[index] |= word(row, index) & (below(reach.kept - base) | ~below(reach.first - base));
    }
  }

  Reach last_keys(int64_t row, int64_t node, int64_t prefix) const {
    int64_t end = prefix, room = window_of(row) > 0 ? window_of(row) : INT64_MAX;
    if (!mask) return {greater<int64_t>(0, prefix + node + 1 - room), prefix + node + 1};
    for (int index = words - 1; index >= 0; --index) {
      uint32_t bits = word(row, index);
      if (!bits) continue;
      end = greater(end, prefix + index * 32 + 32 - __builtin_clz(bits));
      int64_t count = __builtin_popcount(bits);
      if (count >= room) {  // the window starts inside this word
        for (; count > room; --count) bits &= bits - 1;
        return {prefix + index * 32 + __builtin_ctz(bits), end};
      }
      room -= count;
    }
    return {greater<int64_t>(0, prefix - room), end};
  }

  // After a prefix shorter than `keep_first`, the row's first nodes make up the number.
  int64_t end_of_first_keys(int64_t row, int64_t prefix) const {
    int64_t room = keep_first - prefix;
    if (!mask || room <= 0) return keep_first;
    for (int index = 0; index < words; ++index) {
      for (uint32_t bits = word(row, index); bits; bits &= bits - 1) {
        if (--room == 0) return prefix + index * 32 + __builtin_ctz(bits) + 1;
      }
    }
    return INT64_MAX;
  }
};

struct TreeAttention {
  FloatRows q, out;            // (row, head)
  FloatRows k_cache, v_cache;  // (page, offset, head)
  float* lse;                  // [T, Hq]
  Batch batch;
  PageTable table;
  Visibility visibility;
  Scalars sinks, k_scale, v_scale;
  int q_heads, kv_heads, key_dim, value_dim;
  float scale, softcap;
  // A row's bits then follow from its query and the keys that it sees alone: not from their slots, or the other rows.
  bool is_invariant = false;
};

template <Isa>
void tree_attention_cpu(const TreeAttention& args);

}  // namespace specops
