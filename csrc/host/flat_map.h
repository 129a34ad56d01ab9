// A hash map in two arrays, from which nothing is erased.
//
// std::unordered_map allocates each entry by itself. Those that outlive a step take the slivers that glibc cuts from an
// aligned block, such as the step's logits. The freed block is then too small for the next step's, and is never reused.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace specops {

template <class Value>
class FlatMap {
 public:
  const Value* find(uint64_t key) const {
    const uint32_t entry = table_[bucket(key)];
    return entry == kEmpty ? nullptr : &entries_[entry].second;
  }

  // The reference holds until the next insertion.
  Value& find_or_insert(uint64_t key, const Value& initial) {
    if (2 * entries_.size() >= table_.size()) grow();
    uint32_t& entry = table_[bucket(key)];
    if (entry == kEmpty) {
      entry = uint32_t(entries_.size());
      entries_.emplace_back(key, initial);
    }
    return entries_[entry].second;
  }

 private:
  static constexpr uint32_t kEmpty = UINT32_MAX;

  // The one that has the key, or else the empty one that would.
  size_t bucket(uint64_t key) const {
    const size_t mask = table_.size() - 1;
    size_t at = (key * 0x9E3779B97F4A7C15 >> 32) & mask;
    while (table_[at] != kEmpty && entries_[table_[at]].first != key) at = (at + 1) & mask;
    return at;
  }

  void grow() {
    table_.assign(2 * table_.size(), kEmpty);
    for (uint32_t entry = 0; entry < entries_.size(); ++entry) table_[bucket(entries_[entry].first)] = entry;
  }

  std::vector<std::pair<uint64_t, Value>> entries_;
  std::vector<uint32_t> table_ = std::vector<uint32_t>(64, kEmpty);  // a power of two, and at most half full
};

}  // namespace specops
