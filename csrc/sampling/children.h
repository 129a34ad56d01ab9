// One row of draw_children, for all devices.
#pragma once

#include "sampling/filters.h"
#include "sampling/sampling.h"

namespace specops {

// Independent draws, from one list drawn without replacement: each repeats an earlier token with that token's
// probability, and is otherwise the list's next. That saves hashing the row once a child.
class Repeats {
 public:
  SPECOPS_RULE Repeats(uint64_t key, double total, int listed) : key_(key), total_(total), listed_(listed) {}

  template <class Weight>
  SPECOPS_RULE int next(int child, Weight weight) {
    double point = uniform(absorb(key_, child)) * total_;
    if (seen_ < listed_ && point >= seen_mass_) {
      seen_mass_ += weight(seen_);
      return seen_++;
    }
    int index = 0;
    while (index + 1 < seen_ && (point -= weight(index)) >= 0) ++index;
    return index;
  }

 private:
  uint64_t key_;
  double total_, seen_mass_ = 0;
  int listed_, seen_ = 0;
};

template <class Rows>
SPECOPS_RULE void draw_row(const DrawChildren& args, Rows& rows, int64_t row) {
  const Sampler& sampler = args.sampler;
  Place place{row, sampler.slot(row), {}, false};
  const Ranked peak = place.slot >= 0 && place.slot < sampler.slot_count ? open_usable(rows, place) : 0;
  const bool noisy = peak && !sampler.is_greedy(place.slot), is_drawn = noisy && args.drawn != Drawn::fixed;
  const auto key = [&](Purpose purpose) {
    const uint64_t seed = sampler.seeds(place.slot), root = args.positions(row);
    return is_drawn ? stream_key(seed, root, purpose, uint32_t(args.nodes(row)))
                    : stream_key(seed, root + uint64_t(args.depths(row)), Purpose::fixed, 0);
  };
  Distribution distribution = unfiltered(peak, 1);
  if (noisy) distribution = apply_filters(sampler, rows, filters_of(sampler, place.slot), peak, false).distribution;
  const double total = peak ? rows.mass(distribution, INFINITY).total : 1;
  const int listed = peak ? rows.rank(distribution, noisy, noisy ? key(Purpose::draft) : 0, args.k) : 0;
  if (!rows.writes()) return;

  const bool replaces = is_drawn && args.drawn == Drawn::with_replacement;
  Repeats repeats(replaces ? key(Purpose::repeat) : 0, total, listed);
  const auto logit = [&](int index) { return rows.logit(column_of(rows.best(index))); };
  const float normaliser = logf(float(total));
  for (int child = 0; child < args.k; ++child) {
    const int index = replaces ? repeats.next(child, [&](int i) { return distribution.weight(logit(i)); }) : child;
    args.out_tokens[row * args.k + child] = index < listed ? rows.token(column_of(rows.best(index))) : -1;
    args.out_logprobs[row * args.k + child] =
        index < listed ? distribution.log_weight(logit(index)) - normaliser : -INFINITY;
  }
  args.out_floors[row] = is_drawn ? distribution.floor : INFINITY;
}

}  // namespace specops
