// From a row to its distribution, and a draw from that. A back end supplies these passes over the row it last opened:
//
//   open(place, meanwhile)                  applies the grammar, bias, penalties and minimum length; runs `meanwhile`
//   logit(column), token(column)            one value of that row; the token that a column stands for
//   peak()                                  the best logit, or kSawNan
//   kth_largest(distribution, k)            the floor that top-k leaves
//   nucleus_floor(distribution, top_p)      the floor that top-p leaves; it narrows as well
//   narrow(distribution)                    a promise that no later pass looks under the distribution's floor
//   mass(distribution, pivot)               the distribution's weights, summed
//   is_in_nucleus(distribution, logit, p)   whether top-p keeps that logit
//   draw(distribution, key)                 the argmax of log-weight plus Gumbel noise
//   rank(distribution, noisy, key, count)   lists the best by that score, or by logit, for best(i); gives their number
//   count_above(ranked)                     how many logits outrank one
//   writes()                                whether this thread stores the results
#pragma once

#include "sampling/distribution.h"

namespace specops {

// Opens a row and gives its peak, or 0 if it is unusable. A minimum length yields where only stop tokens are left.
template <class Rows, class Work = Nothing>
SPECOPS_RULE Ranked open_usable(Rows& rows, Place& place, Work meanwhile = {}) {
  for (;; place.bans_stops = false) {
    rows.open(place, meanwhile);
    const Ranked peak = rows.peak();
    if (peak == kSawNan) return 0;
    if (score_of(peak) > -INFINITY) return peak;
    if (!place.bans_stops) return 0;
  }
}

// A retry is expected ln(1 / top_p) times; below this, finding the floor is cheaper.
constexpr float kLeastTopPByRetrying = 0.3f;

struct Filtered {
  Distribution distribution;
  float top_p;        // below 1: `distribution` has yet to be cut by it,
  float whole_floor;  // among the logits from this one up
};

// A request's temperature and filters.
struct Filters {
  float scale;        // 1 / temperature
  float min_p_depth;  // of its floor under the top; negative without one
  float top_p;
  int top_k;  // 0 without one
};

SPECOPS_RULE Filters filters_of(const Sampler& sampler, int64_t slot) {
  const float scale = inverse_of(sampler.temperature.get(slot, 1)), min_p = sampler.min_p.get(slot, 0);
  const int64_t top_k = sampler.top_k ? sampler.top_k(slot) : 0;
  return {scale, min_p > 0 ? -logf(fminf(min_p, 1)) / scale : -1, sampler.top_p.get(slot, 1),
          top_k > 0 && top_k < sampler.columns ? int(top_k) : 0};
}

// With `one_draw`, top-p may be left to `sample`, which does without its floor.
template <class Rows>
SPECOPS_RULE Filtered apply_filters(const Sampler& sampler, Rows& rows, const Filters& filters, Ranked peak,
                                    bool one_draw) {
  Distribution distribution = unfiltered(peak, filters.scale);
  const float least = filters.min_p_depth >= 0 ? distribution.top - filters.min_p_depth : -FLT_MAX;
  float top_p = filters.top_p;

  // The orders differ only in the tokens among which top-p is measured.
  if (sampler.order == FilterOrder::vllm || !(top_p < 1)) distribution.floor = fmaxf(distribution.floor, least);
  if (filters.top_k) {
    const bool rescales = sampler.order == FilterOrder::sglang && top_p > 0 && top_p < 1;
    const double whole = rescales ? rows.mass(distribution, INFINITY).total : 0;
    distribution.floor = rows.kth_largest(distribution, filters.top_k);
    rows.narrow(distribution);
    if (rescales) top_p = float(top_p * whole / rows.mass(distribution, INFINITY).total);
  }
  if (top_p < 1 && !(one_draw && top_p >= kLeastTopPByRetrying)) {
    distribution.floor = top_p > 0 ? rows.nucleus_floor(distribution, top_p) : distribution.top;
    top_p = 1;
  }
  const float whole_floor = distribution.floor;
  distribution.floor = fmaxf(distribution.floor, least);
  if (!one_draw) rows.narrow(distribution);
  return {distribution, top_p, whole_floor};
}

// If the winner falls outside top-p, so does every token that is no likelier; under the same noise, the best of the
// others is still the argmax over the survivors.
template <class Rows>
SPECOPS_RULE int sample(Rows& rows, const Filtered& filtered, uint64_t noise) {
  Distribution kept = filtered.distribution, whole = filtered.distribution;
  whole.floor = filtered.whole_floor;
  for (;;) {
    const int drawn = column_of(rows.draw(kept, noise));
    if (!(filtered.top_p < 1)) return drawn;
    const float logit = rows.logit(drawn);
    if (!(logit < kept.top) || rows.is_in_nucleus(whole, logit, filtered.top_p)) return drawn;
    // The next float up; but never a subnormal, which a CPU may be set to read as 0.
    kept.floor = fabsf(logit) < FLT_MIN ? FLT_MIN : from_order_key(order_key(logit) + 1);
  }
}

}  // namespace specops
