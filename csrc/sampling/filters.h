// From a row to its law, and a draw from that. A back end supplies the passes, over the row that it last opened:
//
//   open(place)                    applies the grammar, bias, penalties and minimum length
//   logit(column), token(column)   one value of that row; the token that a column stands for
//   peak()                         the best logit, or kSawNan
//   kth_largest(law, k)            the floor that top-k leaves
//   nucleus_floor(law, top_p)      the floor that top-p leaves; it narrows as well
//   narrow(law)                    a promise that no later pass looks under the law's floor
//   mass(law, pivot)               the law's weights, summed
//   is_in_nucleus(law, logit, p)   whether top-p keeps that logit
//   draw(law, key)                 the argmax of log-weight plus Gumbel noise
//   rank(law, noisy, key, count)   lists the best by that score, or by logit, for best(i); gives how many there are
//   count_above(ranked)            how many logits outrank one
//   writes()                       whether this thread stores the results
#pragma once

#include "sampling/law.h"

namespace specops {

// Opens a row and gives its peak, or 0 if it is unusable. A minimum length yields where only stop tokens are left.
// `meanwhile` runs while a GPU waits for the row.
template <class Rows, class Work>
SPECOPS_RULE Ranked open_usable(Rows& rows, Place& place, Work meanwhile) {
  for (;; place.bans_stops = false) {
    rows.open(place);
    meanwhile();
    const Ranked peak = rows.peak();
    if (peak == kSawNan) return 0;
    if (score_of(peak) > -INFINITY) return peak;
    if (!place.bans_stops) return 0;
  }
}

template <class Rows>
SPECOPS_RULE Ranked open_usable(Rows& rows, Place& place) {
  return open_usable(rows, place, [] {});
}

// A retry is expected ln(1 / top_p) times; below this, finding the floor is cheaper.
constexpr float kLeastTopPByRetrying = 0.3f;

struct Filtered {
  Law law;
  float top_p;        // below 1: `law` has yet to be cut by it,
  float whole_floor;  // among the logits from this one up
};

// One request's temperature and filters, in the form that each of its rows needs.
struct Controls {
  Controls() = default;

  SPECOPS_RULE Controls(const Sampler& sampler, int64_t slot) {
    const int64_t k = sampler.top_k ? sampler.top_k(slot) : 0;
    const float min_p = sampler.min_p.get(slot, 0);
    top_p = sampler.top_p.get(slot, 1);
    scale = inverse_of(sampler.temperature.get(slot, 1));
    least_offset = min_p > 0 ? logf(fminf(min_p, 1)) / scale : NAN;
    top_k = k > 0 && k < sampler.columns ? int(k) : 0;
  }

  SPECOPS_RULE explicit operator bool() const { return scale > 0; }

  float scale = 0;         // 1 / temperature
  float least_offset = 0;  // from the top to min-p's floor; NaN without one
  float top_p = 0;
  int top_k = 0;  // 0 without one
};

// With `one_draw`, top-p may be left to `sample`, which does without its floor.
template <class Rows>
SPECOPS_RULE Filtered apply_filters(const Sampler& sampler, Rows& rows, const Controls& controls, Ranked peak,
                                    bool one_draw) {
  Law law = unfiltered(peak, 1);
  law.scale = controls.scale;
  const float least = fmaxf(law.top + controls.least_offset, -FLT_MAX);
  float top_p = controls.top_p;

  // The orders differ only in the tokens among which top-p is measured.
  if (sampler.order == FilterOrder::vllm || !(top_p < 1)) law.floor = fmaxf(law.floor, least);
  if (controls.top_k) {
    const bool rescales = sampler.order == FilterOrder::sglang && top_p > 0 && top_p < 1;
    const double whole = rescales ? rows.mass(law, INFINITY).total : 0;
    law.floor = rows.kth_largest(law, controls.top_k);
    rows.narrow(law);
    if (rescales) top_p = float(top_p * whole / rows.mass(law, INFINITY).total);
  }
  if (top_p < 1 && !(one_draw && top_p >= kLeastTopPByRetrying)) {
    law.floor = top_p > 0 ? rows.nucleus_floor(law, top_p) : law.top;
    top_p = 1;
  }
  const float whole_floor = law.floor;
  law.floor = fmaxf(law.floor, least);
  if (!one_draw) rows.narrow(law);
  return {law, top_p, whole_floor};
}

// If the winner falls outside top-p, so does every token that is no likelier; under the same noise, the best of the
// others is still the argmax over the survivors.
template <class Rows>
SPECOPS_RULE int sample(Rows& rows, const Filtered& filtered, uint64_t noise) {
  Law kept = filtered.law, whole = filtered.law;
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
