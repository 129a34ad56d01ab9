// Finds what followed a context's suffixes, anywhere in a batch's sequences. Appending and looking up take constant
// time.
#pragma once

#include "host/context.h"
#include "host/flat_map.h"

namespace specops {

class SuffixIndex {
 public:
  struct Match {
    int next;  // the token that followed
    int length;
    int sequence, position;  // where that token is
  };

  int add_sequence() {
    sequences_.emplace_back();
    return int(sequences_.size()) - 1;
  }

  const std::vector<int>& operator[](int sequence) const { return sequences_.at(sequence); }

  void append(int sequence, int token) {
    std::vector<int>& tokens = sequences_.at(sequence);
    const Context context(tokens);
    for (const int order : kOrders) {
      if (order > context.size()) continue;
      int64_t& newest = newest_.find_or_insert(context.hash(order), kNone);
      places_.push_back({sequence, int(tokens.size()), newest});
      newest = int64_t(places_.size()) - 1;
    }
    tokens.push_back(token);
  }

  // Takes back a sequence's last token. Its places are the newest of that sequence, so they are soon found.
  void pop(int sequence) {
    std::vector<int>& tokens = sequences_.at(sequence);
    tokens.pop_back();
    const Context context(tokens);
    for (const int order : kOrders) {
      if (order > context.size()) continue;
      int64_t* link = &newest_.find_or_insert(context.hash(order), kNone);
      while (places_[*link].sequence != sequence) link = &places_[*link].earlier;
      *link = places_[*link].earlier;
    }
  }

  // Longer and newer matches come first. Each order lists only its newest places, so a long match is never buried
  // under many short ones.
  template <class Visit>
  void for_each_match(const Context& context, Visit visit) const {
    int covered = Context::kLength + 1;
    for (const int order : kOrders) {
      const int64_t* found = order <= context.size() ? newest_.find(context.hash(order)) : nullptr;
      int64_t at = found ? *found : kNone;
      for (int seen = 0; at != kNone && seen < kPlacesPerOrder; at = places_[at].earlier, ++seen) {
        const Place& place = places_[at];
        const std::vector<int>& tokens = sequences_[place.sequence];
        const int length = context.match(tokens, place.position);
        if (length >= order && length < covered) {
          visit(Match{tokens[place.position], length, place.sequence, place.position});
        }
      }
      covered = order;
    }
  }

 private:
  static constexpr int kOrders[] = {16, 8, 4, 2, 1};
  static constexpr int kPlacesPerOrder = 16;
  static constexpr int64_t kNone = -1;

  struct Place {
    int sequence, position;
    int64_t earlier;  // the previous place after the same tokens
  };

  std::vector<std::vector<int>> sequences_;
  std::vector<Place> places_;
  FlatMap<int64_t> newest_;
};

}  // namespace specops
