// The passes that filters.h lists, on the CPU.
#pragma once

#include "sampling/cpu_edits.h"
#include "sampling/cpu_row.h"
#include "sampling/filters.h"

namespace specops::SPECOPS_ISA {

SPECOPS_FORCE_INLINE Floats log_weights(const Distribution& distribution, Floats logits, float scale) {
  return vmin(logits - distribution.top, Floats{}) * scale;
}

SPECOPS_FORCE_INLINE Floats weights(const Distribution& distribution, Floats logits) {
  return logits >= distribution.floor ? vexp2(log_weights(distribution, logits, distribution.scale * kLog2E))
                                      : Floats{};
}

class CpuTarget {
 public:
  // `only_samples` says that each row gets one draw and no more.
  CpuTarget(const Sampler& sampler, bool threaded, TokenMap token_of = {}, bool only_samples = false)
      : row_(threaded),
        sampler_(sampler),
        only_samples_(only_samples),
        token_of_(token_of),
        edits_(sampler),
        edge_(threaded) {}

  static bool writes() { return true; }
  float logit(int column) const { return row_.at(column); }
  int token(int column) const { return token_of_(column); }
  Ranked best(int index) const { return best_[index]; }
  void narrow(const Distribution& distribution) { row_.narrow(distribution.floor); }

  template <class Work = Nothing>
  void open(const Place& place, Work meanwhile = {}) {
    meanwhile();
    row_.view(sampler_.logits(place.row), sampler_.logits.type, sampler_.columns);
    will_select_ = !only_samples_ || (sampler_.top_k && sampler_.top_k(place.slot) > 1) ||
                   sampler_.top_p.get(place.slot, 1) < kLeastTopPByRetrying;
    const TokenBits allowed = bits_at(sampler_.allowed, place.row);
    edits_.prepare(place) ? edits_.apply(place, row_.edit(allowed)) : token_of_.forbid(row_, allowed);
  }

  Ranked peak() { return peak_in(row_.find_top(will_select_)); }

  // From what find_top gives.
  Ranked peak_in(Ranked piece) const {
    if (piece == kSawNan || piece == 0) return piece;
    const float top = score_of(piece);
    int column = row_.count();
    row_.scan(column_of(piece), [&](int i, const Group& logits) SPECOPS_INLINE_LAMBDA {
      SPECOPS_UNROLL for (int j = 0; j < 4; ++j) {
        const uint32_t bits = lane_bits(logits.at[j] == top);
        if (bits) column = lesser(column, i + j * kLanes + __builtin_ctz(bits));
      }
    });
    return ranked(top, column);
  }

  float kth_largest(const Distribution& distribution, int k) {
    const float least = under_kth_largest(distribution, k);
    row_.narrow(least);
    edge_.view(row_);
    return count_down(k, least, distribution.top);
  }

  float nucleus_floor(const Distribution& distribution, float top_p) {
    // All the logits that weigh less than (1 - top_p) times the mean are cut. So, usually, are far heavier ones: the
    // pass that sums the weights also tries a guess, made from the pieces' tops.
    const auto logit_of = [&](double total) {
      return fmaxf(distribution.floor,
                   distribution.top + float(log((1 - double(top_p)) * total / row_.count())) / distribution.scale);
    };
    constexpr int kBoldness = 12;
    if (row_.tops()) edge_.view(row_.tops(), Dtype::float32, row_.top_count());
    const float guess = row_.tops() ? logit_of(kBoldness * weigh(edge_, distribution, INFINITY).total) : INFINITY;
    const Mass whole = mass(distribution, guess);
    const float least = fmaxf(logit_of(whole.total), whole.is_within(top_p) ? -FLT_MAX : guess);
    row_.narrow(least);
    edge_.view(row_);
    return find_edge(top_p * whole.total, least, distribution.top,
                     [&](float pivot) { return weigh(edge_, distribution, pivot).above; });
  }

  Mass mass(const Distribution& distribution, float pivot) const {
    // The commonest sum, of a whole row with a finite top, needs no comparison at all.
    if (pivot < INFINITY || distribution.floor > -FLT_MAX) return weigh(row_, distribution, pivot);
    return {row_.sum([top = distribution.top, scale = distribution.scale * kLog2E](int, Floats logits)
                         SPECOPS_INLINE_LAMBDA { return vexp2((logits - top) * scale); }),
            0};
  }

  // Rough weights settle all but about 1 draw in 100, at half the cost. A float's pattern, read as a number, is within
  // 6.2% of linear in its logarithm.
  bool is_in_nucleus(const Distribution& distribution, float logit, float top_p) const {
    constexpr double kMostError = 1.07;
    if (const float factor = distribution.scale * kLog2E * 0x1p23f; factor <= FLT_MAX) {
      const Mass rough = weigh(row_, distribution, logit, [distribution, factor](Floats logits) SPECOPS_INLINE_LAMBDA {
        const Floats pattern = vmax((logits - distribution.top) * factor + 127 * 0x1p23f, splat(0x1p23f));
        return logits >= distribution.floor ? Floats(__builtin_convertvector(pattern, Ints)) : Floats{};
      });
      // The slack covers the rounding of the sums, which matters as top_p nears 1.
      const double above = rough.above * (1 - double(top_p)), rest = (rough.total - rough.above) * top_p;
      const double slack = rough.total * 1e-5;
      if (above * kMostError + slack < rest) return true;
      if (rest * kMostError + slack < above) return false;
    }
    return mass(distribution, logit).is_within(top_p);
  }

  Ranked draw(const Distribution& distribution, uint64_t key) const {
    const Ranked start =
        ranked(distribution.perturbed(distribution.top, token(distribution.best), key), distribution.best);
    return row_.reduce(start, greater<Ranked>, [&](int first, Ranked& best) {
      Hopeful hopeful;
      find_hopeful(first, distribution, key, score_of(best), hopeful);
      for (int i = 0; i < hopeful.count; ++i) {
        if (hopeful.bounds[i] >= score_of(best)) best = greater(best, perturbed(distribution, hopeful.indices[i], key));
      }
    });
  }

  int rank(const Distribution& distribution, bool noisy, uint64_t key, int count) {
    int listed = 0;
    const auto to_beat = [&] { return listed < count ? -INFINITY : score_of(best_[count - 1]); };
    const float least = noisy ? distribution.floor : under_kth_largest(distribution, count);
    for (int first = 0; first < row_.count(); first += kPiece) {
      if (!row_.may_reach(first, least)) continue;
      Hopeful hopeful;
      noisy ? find_hopeful(first, distribution, key, to_beat(), hopeful)
            : find_at_least(first, greater(least, to_beat()), hopeful);
      for (int i = 0; i < hopeful.count; ++i) {
        const int index = hopeful.indices[i];
        const float bound = hopeful.bounds[i];
        if (bound < to_beat()) continue;
        const Ranked next = noisy ? perturbed(distribution, index, key) : ranked(bound, row_.column(index));
        if (listed == count && next < best_[count - 1]) continue;
        int at = listed < count ? listed++ : count - 1;
        for (; at > 0 && best_[at - 1] < next; --at) best_[at] = best_[at - 1];
        best_[at] = next;
      }
    }
    return listed;
  }

  int count_above(Ranked own) const {
    const float logit = score_of(own);
    const int index = row_.find(column_of(own));
    return row_.reduce(0, std::plus<int>(), [&, logit, index](int first, int& total) {
      if (!row_.may_reach(first, logit)) return;
      // A tie counts only before the token itself.
      Ints count{};
      row_.scan(first, [&](int i, const Group& logits) SPECOPS_INLINE_LAMBDA {
        if (i + kStride <= index) {
          SPECOPS_UNROLL for (int j = 0; j < 4; ++j) count = logits.at[j] >= logit ? count + 1 : count;
        } else {
          SPECOPS_UNROLL for (int j = 0; j < 4; ++j) count = logits.at[j] > logit ? count + 1 : count;
        }
      });
      if (index / kPiece == first / kPiece) {
        for (int i = index / kStride * kStride; i < index; ++i) total += row_.value(i) == logit;
      }
      total += int(lane_sum(to_floats(count)));
    });
  }

 protected:
  CpuRow row_;

 private:
  // The tokens of a piece that might win, each with a score that it cannot pass. They are only listed: a call inside a
  // scan's loop would cost it its registers.
  struct Hopeful {
    int count = 0, indices[kPiece];
    float bounds[kPiece];

    SPECOPS_FORCE_INLINE void add(int index, Floats scores, uint32_t bits) {
      store_chosen(indices + count, lane_indices() + uint32_t(index), bits);
      store_chosen(bounds + count, scores, bits);
      count += __builtin_popcount(bits);
    }
  };

  // The value in `edge_` at which `above(pivot)`, summed from the top down, reaches `wanted`.
  // It bisects, keeping the side that holds that value.
  template <class Above>
  float find_edge(double wanted, float low, float high, Above above) {
    while (low < high) {
      const float middle = low / 2 + high / 2, pivot = middle >= low && middle < high ? middle : low;
      const double over = above(pivot);
      const bool is_over = over >= wanted;
      if (!is_over) wanted -= over;
      Floats lows = splat(INFINITY), highs = splat(-INFINITY);
      edge_.keep(low, [&, low, pivot, is_over](Floats values) SPECOPS_INLINE_LAMBDA {
        const Ints inside = is_over ? values > pivot : (values >= low) & (values <= pivot);
        lows = inside ? vmin(lows, values) : lows, highs = inside ? vmax(highs, values) : highs;
        return lane_bits(inside);
      });
      if (!edge_.count()) break;
      low = -lane_max(-lows), high = lane_max(highs);
    }
    return low;
  }

  // The k-th largest value in `edge_`, or `low` if fewer than k reach that.
  float count_down(int k, float low, float high) {
    const auto count_from = [&](float least, bool inclusive) {
      return edge_.sum([=](int, Floats values) SPECOPS_INLINE_LAMBDA {
        return (inclusive ? values >= least : values > least) ? splat(1) : Floats{};
      });
    };
    if (count_from(low, true) < k) return low;
    return find_edge(k, low, high, [&](float pivot) { return count_from(pivot, false); });
  }

  // At most the k-th largest logit, and usually close to it: the k-th largest of the pieces' tops.
  float under_kth_largest(const Distribution& distribution, int k) {
    if (!row_.tops()) return distribution.floor;
    edge_.view(row_.tops(), Dtype::float32, row_.top_count());
    return count_down(k, distribution.floor, distribution.top);
  }

  Ranked perturbed(const Distribution& distribution, int index, uint64_t key) const {
    return ranked(distribution.perturbed(row_.value(index), token(row_.column(index)), key), row_.column(index));
  }

  void find_at_least(int first, float least, Hopeful& hopeful) const {
    row_.scan(first, [&](int i, const Group& logits) SPECOPS_INLINE_LAMBDA {
      if (!bits_at_least(logits.top(), least)) return;
      SPECOPS_UNROLL for (int j = 0; j < 4; ++j) {
        hopeful.add(i + j * kLanes, logits.at[j], bits_at_least(logits.at[j], least));
      }
    });
  }

  SPECOPS_FORCE_INLINE void find_hopeful(int first, const Distribution distribution, uint64_t key, float to_beat,
                                         Hopeful& hopeful) const {
    // Below this logit, no noise is large enough to win.
    const float floor =
        greater(distribution.floor,
                lesser(distribution.top, distribution.top + (to_beat - kMaxGumbel - 1) / distribution.scale));
    if (!row_.may_reach(first, floor)) return;
    const auto search = [&](auto tokens_at) SPECOPS_INLINE_LAMBDA {
      Words indices = lane_indices() + uint32_t(first - kStride);
      row_.scan(first, [&](int i, const Group& logits) SPECOPS_INLINE_LAMBDA {
        indices += kStride;
        if (!bits_at_least(logits.top(), floor)) return;
        Words draws[4];
        SPECOPS_UNROLL for (int j = 0; j < 4; ++j) {
          draws[j] = token_bits(key, tokens_at(i + j * kLanes, indices + uint32_t(j * kLanes)));
        }
        const auto bound = [&](Floats values, Words bits) SPECOPS_INLINE_LAMBDA {
          return log_weights(distribution, values, distribution.scale) +
                 gumbel_bound(to_floats(Ints(to_floats(Ints(bits >> 1)))));
        };
        // Nearly always, even a lane's best logit with its best noise falls short.
        const auto least = [](Words a, Words b) SPECOPS_INLINE_LAMBDA { return a < b ? a : b; };
        const Words luckiest = least(least(draws[0], draws[1]), least(draws[2], draws[3]));
        if (__builtin_expect(!bits_at_least(bound(logits.top(), luckiest), to_beat), 1)) return;
        SPECOPS_UNROLL for (int j = 0; j < 4; ++j) {
          const Floats bounds = bound(logits.at[j], draws[j]);
          hopeful.add(i + j * kLanes, bounds, bits_at_least(bounds, to_beat) & bits_at_least(logits.at[j], floor));
        }
      });
    };
    if (!row_.is_list() && !token_of_.tokens) {
      return search([](int, Words indices) SPECOPS_INLINE_LAMBDA { return indices; });
    }
    int ids[kPiece];
    const int count = lesser(kPiece, row_.count() - first);
    for (int i = 0; i < round_up(count, kStride); ++i) ids[i] = i < count ? token(row_.column(first + i)) : 0;
    search([&](int index, Words) SPECOPS_INLINE_LAMBDA { return load<Words>(ids + (index - first)); });
  }

  static Mass weigh(const CpuRow& row, const Distribution& distribution, float pivot) {
    return weigh(row, distribution, pivot,
                 [distribution](Floats logits) SPECOPS_INLINE_LAMBDA { return weights(distribution, logits); });
  }

  template <class Weight>
  static Mass weigh(const CpuRow& row, const Distribution& distribution, float pivot, Weight weight_of) {
    const auto add = [](Mass a, Mass b) { return Mass{a.total + b.total, a.above + b.above}; };
    return row.reduce(Mass{0, 0}, add, [&, distribution, pivot, weight_of](int first, Mass& mass) {
      if (!row.may_reach(first, distribution.floor)) return;
      Floats total[2] = {}, above[2] = {};
      row.scan(first, [&](int, const Group& logits) SPECOPS_INLINE_LAMBDA {
        if (distribution.floor > -FLT_MAX && !bits_at_least(logits.top(), distribution.floor)) return;
        SPECOPS_UNROLL for (int j = 0; j < 4; ++j) {
          const Floats weight = weight_of(logits.at[j]);
          total[j % 2] += weight;
          above[j % 2] = logits.at[j] > pivot ? above[j % 2] + weight : above[j % 2];
        }
      });
      mass = add(mass, {lane_sum(total[0] + total[1]), lane_sum(above[0] + above[1])});
    });
  }

  const Sampler& sampler_;
  const bool only_samples_;
  bool will_select_ = false;  // noting tops costs too much between threads to do it for nothing
  const TokenMap token_of_;
  CpuEdits edits_;
  CpuRow edge_;
  Ranked best_[kMaxRanked];
};

}  // namespace specops::SPECOPS_ISA
