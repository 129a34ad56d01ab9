// token_stats, for all devices. The nodes that one row scores are a family. Beyond the passes that filters.h lists, a
// back end supplies:
//
//   spread(distribution, node)   of the open row, by the distribution's scale and floor; `node` is its family's first
//   outranking(node, own)        count_above, for each node of the family in turn; `own` is 0 if it is not needed
//   for_each(count, visit)       shares the indices out among the threads that share the row
#pragma once

#include "relaxed/relaxed.h"
#include "sampling/filters.h"

namespace specops {

constexpr float kLn2 = 0.69314718f;

// Sums over logits, each of which weighs 2^-d for a distance d = (top - logit) * scale.
template <class Real>
struct Spread {
  float top;
  Real total;      // NaN if a logit is
  Real distances;  // of weight * d

  SPECOPS_INLINE static Spread nothing() { return {-FLT_MAX, 0, 0}; }

  SPECOPS_INLINE void raise_top(float higher, float scale) {
    if (!(higher > top)) return;
    const Real shift = fminf((higher - top) * scale, 200), factor = exp2(-shift);
    distances = (distances + shift * total) * factor, total *= factor, top = higher;
  }
};

// Linked lists of nodes, by the node whose row scores them. Links count from 1, so that zeros are empty lists.
struct Families {
  unsigned *heads, *links;  // [T]

  SPECOPS_INLINE int first(int64_t source) const { return int(heads[source]) - 1; }
  SPECOPS_INLINE int next(int node) const { return int(links[node]) - 1; }
};

SPECOPS_INLINE int64_t request_of(const TokenStats& args, int64_t node) {
  return args.batch.cu_nodes ? args.batch.owner(node) : node;
}

SPECOPS_INLINE int64_t row_of(const TokenStats& args, int64_t node) { return args.rows ? args.rows(node) : node; }

constexpr int64_t kNoSource = -1, kBadSource = -2;

// The node whose row scores this one.
SPECOPS_INLINE int64_t source_of(const TokenStats& args, int64_t node) {
  const int64_t request = request_of(args, node);
  if (request == args.batch.requests || args.sampler.slot(request) < 0) return kNoSource;
  if (args.sampler.slot(request) >= args.sampler.slot_count) return kBadSource;
  if (args.batch.cu_nodes && !has_rows_to_itself(args.batch, request)) return kBadSource;
  int64_t source = node;
  if (args.parents) {
    const int64_t begin = args.batch.cu_nodes(request), parent = args.parents(node);
    if (parent < 0 || parent >= node - begin) return parent == -1 ? kNoSource : kBadSource;
    source = begin + parent;
  }
  const int64_t row = row_of(args, source);
  return row >= 0 && row < args.logit_rows ? source : row == -1 ? kNoSource : kBadSource;
}

// Of the open row; -inf for what is no token.
template <class Rows>
SPECOPS_RULE float logit_of(const TokenStats& args, const Rows& rows, int64_t token) {
  return args.sampler.is_token(token) ? rows.logit(int(token)) : -INFINITY;
}

template <class Rows>
SPECOPS_RULE Ranked own_token(const TokenStats& args, const Rows& rows, int node) {
  const int64_t token = args.tokens ? args.tokens(node) : -1;
  return ranked(logit_of(args, rows, token), int(token));
}

// Gives each of a node's floats one value.
template <class Rows>
SPECOPS_RULE void fill_stats(const TokenStats& args, const Rows& rows, int64_t node, float value) {
  rows.for_each(args.neighbours.width,
                [&](int i) { args.out_neighbour_logprobs[node * args.neighbours.width + i] = value; });
  if (!rows.writes()) return;
  args.out_logprobs[node] = args.out_top_logprobs[node] = args.out_entropies[node] = value;
  args.out_ranks[node] = 0;
}

// Fills the results of `source` if no row scores it, and those of the family that its own row scores.
template <class Rows>
SPECOPS_RULE void score_family(const TokenStats& args, const Families& families, Rows& rows, int64_t source) {
  if (const int64_t above = source_of(args, source); above < 0) {
    fill_stats(args, rows, source, above == kNoSource ? 0 : NAN);
  }
  int node = families.first(source);
  if (node < 0) return;

  const Sampler& sampler = args.sampler;
  const int slot = sampler.slot(request_of(args, source));
  const bool samples = sampler.temperature.get(slot, 0) > 0;
  Distribution distribution{0, 0, samples ? inverse_of(sampler.temperature(slot, 0)) : 1, -FLT_MAX};
  rows.open({row_of(args, source), slot, {}, false});
  bool usable = true;
  if (samples && has_filters(sampler, slot)) {
    const Ranked peak = rows.peak();
    usable = peak != kSawNan && score_of(peak) > -INFINITY;
    if (usable) distribution = apply_filters(sampler, rows, filters_of(sampler, slot), peak, false).distribution;
  }
  const Spread<double> spread = usable ? rows.spread(distribution, node) : Spread<double>::nothing();
  if (!(spread.total > 0)) {
    for (; node >= 0; node = families.next(node)) fill_stats(args, rows, node, NAN);
    return;
  }

  distribution.top = spread.top;
  if (distribution.top == INFINITY) distribution.floor = INFINITY;
  const float normaliser = logf(float(spread.total));
  const float entropy = normaliser + kLn2 * float(spread.distances) / float(spread.total);
  const auto logprob = [&](float logit) {
    return logit >= distribution.floor ? distribution.log_weight(logit) - normaliser : -INFINITY;
  };
  for (; node >= 0; node = families.next(node)) {
    rows.for_each(args.neighbours.width, [&](int i) {
      args.out_neighbour_logprobs[int64_t(node) * args.neighbours.width + i] =
          logprob(logit_of(args, rows, args.neighbours.tokens(node, i)));
    });
    const Ranked own = own_token(args, rows, node);
    const bool can_be_drawn = score_of(own) >= distribution.floor;
    const int above = rows.outranking(node, can_be_drawn ? own : 0);
    if (!rows.writes()) continue;
    args.out_logprobs[node] = logprob(score_of(own));
    args.out_ranks[node] = can_be_drawn ? 1 + above : 0;
    args.out_top_logprobs[node] = 0 - normaliser;
    args.out_entropies[node] = entropy;
  }
}

}  // namespace specops
