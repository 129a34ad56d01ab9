// One emitted token of token_logprobs, for all devices.
#pragma once

#include "sampling/filters.h"
#include "sampling/sampling.h"

namespace specops {

// `index` counts over [B, max_len].
template <class Rows>
SPECOPS_RULE void score_token(const TokenLogprobs& args, Rows& rows, int64_t index) {
  const Sampler& sampler = args.sampler;
  const int64_t request = index / args.paths.max_len, step = index % args.paths.max_len;
  const int64_t row = args.paths.row(request, step), token = args.tokens(request, step);
  const int slot = sampler.slot(request);
  const bool live = row >= 0 && step < kMaxNodes && slot >= 0 && slot < sampler.slot_count && sampler.is_token(token);
  Place place{row, slot, {&args.tokens, nullptr, request, int(step) - 1}, sampler.bans_stops(request, int(step))};
  const Ranked peak = live ? open_usable(rows, place) : 0;

  Distribution distribution = unfiltered(peak, 1);
  float logprob = live ? NAN : 0, normaliser = 0;
  int rank = 0, listed = 0;
  if (peak) {
    if (sampler.temperature.get(slot, 0) > 0)
      distribution = apply_filters(sampler, rows, filters_of(sampler, slot), peak, false).distribution;
    normaliser = logf(float(rows.mass(distribution, INFINITY).total));
    if (args.n) listed = rows.rank(distribution, false, 0, args.n);
    const float logit = rows.logit(int(token));
    logprob = logit >= distribution.floor ? distribution.log_weight(logit) - normaliser : -INFINITY;
    // Most emitted tokens are among the listed ones, which saves a pass.
    const Ranked own = ranked(logit, int(token));
    while (rank < listed && rows.best(rank) > own) ++rank;
    rank = !(logit >= distribution.floor) ? 0 : 1 + (rank < listed || own == peak ? rank : rows.count_above(own));
  }
  if (!rows.writes()) return;
  args.out_logprobs[index] = logprob;
  args.out_ranks[index] = rank;
  for (int i = 0; i < args.n; ++i) {
    const Ranked best = i < listed ? rows.best(i) : 0;
    args.out_top_tokens[index * args.n + i] = best ? column_of(best) : -1;
    args.out_top_logprobs[index * args.n + i] = best ? distribution.log_weight(score_of(best)) - normaliser : -INFINITY;
  }
}

}  // namespace specops
