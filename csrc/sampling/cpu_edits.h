// Bias, penalties and minimum length on the CPU. A request's counts are read once, into a list that serves all its
// rows.
#pragma once

#include <algorithm>
#include <vector>

#include "common/simd.h"
#include "common/threads.h"
#include "sampling/sampler.h"

namespace specops::SPECOPS_ISA {

class CpuEdits {
 public:
  explicit CpuEdits(const Sampler& sampler) : sampler_(sampler) {}

  // Readies the edits of a row, and says whether it has any.
  bool prepare(const Place& place) {
    if (!sampler_.has_edits()) return false;
    if (place.slot != slot_) list_history(place.slot);
    return penalties_.any() || !biases_.empty() || place.bans_stops;
  }

  void apply(const Place& place, float* logits) {
    // The few tokens with more to them than their history are worked out apart, from the logits as they were.
    lineage_.clear();
    place.lineage.for_each([&](int index) {
      const int64_t token = place.lineage.token(index);
      if (penalties_.any() && sampler_.is_token(token)) lineage_.push_back({int(token), 1, 0});
    });
    std::sort(lineage_.begin(), lineage_.end());
    special_.resize(lineage_.size() + biases_.size());
    std::merge(lineage_.begin(), lineage_.end(), biases_.begin(), biases_.end(), special_.begin());
    join_repeats(special_);
    for (Special& entry : special_) {
      const int count = sampler_.output_count(slot_, entry.token) + entry.count;
      const bool seen = count || sampler_.in_prompt(slot_, entry.token);
      entry.value = penalties_.apply<float>(logits[entry.token], float(count), seen, float(entry.value));
    }
    apply_history(logits);
    for (const Special& entry : special_) logits[entry.token] = float(entry.value);
    for (int i = 0; place.bans_stops && i < sampler_.stop_count; ++i) {
      const int64_t token = sampler_.stop_tokens(slot_, i);
      if (sampler_.is_token(token) && logits[token] == logits[token]) logits[token] = -INFINITY;
    }
  }

 private:
  struct Special {
    int token, count;
    double value;  // its bias, and then its edited logit

    bool operator<(const Special& other) const { return token < other.token; }
  };

  static void join_repeats(std::vector<Special>& sorted) {
    size_t kept = 0;
    for (const Special entry : sorted) {
      if (kept && sorted[kept - 1].token == entry.token) {
        sorted[kept - 1].count += entry.count, sorted[kept - 1].value += entry.value;
      } else {
        sorted[kept++] = entry;
      }
    }
    sorted.resize(kept);
  }

  void apply_history(float* logits) const {
    constexpr int kBatch = 256;
    const Penalties penalties = penalties_;
    alignas(64) float values[kBatch] = {};
    for (int first = 0; first < size_; first += kBatch) {
      const int count = lesser(kBatch, size_ - first), *tokens = tokens_ + first;
      _Pragma("GCC unroll 4") for (int i = 0; i < count; ++i) values[i] = logits[tokens[i]];
      for (int i = 0; i < count; i += kLanes) {
        const Floats counts = to_floats(load<Ints>(counts_ + first + i));
        store(values + i, penalties.apply(load(values + i), counts, splat(1), Floats{}));
      }
      _Pragma("GCC unroll 4") for (int i = 0; i < count; ++i) logits[tokens[i]] = values[i];
    }
  }

  void list_history(int64_t slot) {
    slot_ = slot, penalties_ = sampler_.penalties(slot);
    biases_.clear();
    for (int i = 0; i < sampler_.bias_count; ++i) {
      const int64_t token = sampler_.bias_tokens(slot, i);
      if (sampler_.is_token(token)) biases_.push_back({int(token), 0, sampler_.bias(slot, i)});
    }
    std::sort(biases_.begin(), biases_.end());

    const TokenBits prompt = penalties_.repetition != 1 ? bits_at(sampler_.prompt_mask, slot) : TokenBits{};
    const Indices& history = sampler_.output_counts;
    const bool has_counts = penalties_.any() && history;
    size_ = 0;
    if (!prompt && !has_counts) return;
    const int vocabulary = sampler_.vocabulary;
    int* tokens = tokens_ = token_buffer_.reserve(vocabulary + kLanes);
    int* counts = counts_ = count_buffer_.reserve(vocabulary + kLanes);
    int size = 0, first = 0;
    // No branch depends on the history, which would be as good as random.
    const auto add = [&](Ints count, uint32_t inside) SPECOPS_INLINE_LAMBDA {
      const uint32_t seen = (lane_bits(count > 0) | (prompt ? prompt.from(first) : 0)) & inside;
      store_chosen(tokens + size, lane_indices() + uint32_t(first), seen);
      store_chosen(counts + size, count & (count > 0), seen);
      size += __builtin_popcount(seen);
    };
    if (has_counts && !history.wide && history.strides[1] == 1) {
      const int32_t* row = static_cast<const int32_t*>(history.data) + slot * history.strides[0];
      for (; first + kLanes <= vocabulary; first += kLanes) {
        prefetch(row + first, 4096, 1);
        add(load<Ints>(row + first), (1u << kLanes) - 1);
      }
    }
    for (; first < vocabulary; first += kLanes) {
      const int lanes = lesser(kLanes, vocabulary - first);
      int32_t some[kLanes] = {};
      for (int lane = 0; has_counts && lane < lanes; ++lane) some[lane] = sampler_.output_count(slot, first + lane);
      add(load<Ints>(some), (1u << lanes) - 1);
    }
    store(counts + size, Ints{});
    size_ = size;
  }

  const Sampler& sampler_;
  int64_t slot_ = -1;
  Penalties penalties_{};
  int size_ = 0, *tokens_ = nullptr, *counts_ = nullptr;  // of the tokens that the prompt or the output holds
  Buffer<int> token_buffer_, count_buffer_;
  std::vector<Special> biases_, lineage_, special_;  // each by token
};

}  // namespace specops::SPECOPS_ISA
