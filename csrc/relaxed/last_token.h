// The token after verify_relaxed's path, for all devices, under verify's noise. Beyond the passes that siblings.h
// lists, a back end supplies:
//
//   peak_for_draw(is_plain, key)             peak(); if `is_plain`, all that follows is one unfiltered draw
//   draw_rest(tree, ending, residual, key)   draw_residual, without the tokens that the children exclude
#pragma once

#include "relaxed/walk.h"
#include "sampling/filters.h"
#include "verify/residual.h"

namespace specops {

// p - q, where q is a draft row, or nothing for -1.
template <class Rows>
SPECOPS_RULE Residual open_residual(const RelaxedTree& tree, Rows& rows, const Distribution& distribution,
                                    int64_t row) {
  const Drafts& drafts = tree.args.drafts;
  Residual left{distribution, {}, 0, 0, 0};
  rows.open_draft(tree.slot, row);
  if (row < 0) return left;
  if (drafts.are_logits) {
    left.draft.floor = fmaxf(drafts.floor(tree.slot, row), -FLT_MAX);
    left.draft.scale = inverse_of(drafts.temperature.get(tree.slot, 1));
    left.draft.top = rows.draft_top(left.draft.floor);
  }
  const double mass = rows.draft_mass(left);
  if (mass > 0 && mass <= DBL_MAX) left.root = float(sqrt(rows.mass(distribution, INFINITY).total / mass));
  return left;
}

// -1 if the row is unusable.
template <class Rows>
SPECOPS_RULE int choose_last_token(const RelaxedTree& tree, Rows& rows, const Ending& ending) {
  const Sampler& sampler = tree.args.sampler;
  const bool is_greedy = sampler.is_greedy(tree.slot);
  const bool subtracts = ending.last_child && ending.drawn && tree.has_draft(ending.node);
  const bool is_whole = !subtracts && !(ending.last_child && tree.relaxed.excluded.width);
  const uint64_t key = is_greedy      ? 0
                       : ending.drawn ? tree.key(0, Purpose::emit, ending.node)
                                      : tree.key(ending.depth, Purpose::fixed, 0);
  rows.open(tree.place(ending.node, false));
  const Ranked peak = rows.peak_for_draw(!is_greedy && is_whole && !has_filters(sampler, tree.slot), key);
  if (peak == kSawNan || score_of(peak) == -INFINITY) return -1;
  if (is_greedy) return column_of(peak);
  const Filtered filtered = apply_filters(sampler, rows, filters_of(sampler, tree.slot), peak, is_whole);
  if (!is_whole) {
    const Residual left =
        open_residual(tree, rows, filtered.distribution, subtracts ? tree.draft_row(ending.node) : -1);
    if (const Ranked drawn = rows.draw_rest(tree, ending, left, key)) return column_of(drawn);
  }
  return sample(rows, filtered, key);
}

template <class Rows>
SPECOPS_RULE void emit_last_token(const RelaxedTree& tree, Rows& rows, const Ending& ending) {
  if (ending.node < 0) return;
  const Verify& args = tree.args;
  const int token = choose_last_token(tree, rows, ending), stops = args.sampler.stop_count;
  const int stop = Rows::first_where(0, stops, [&](int i) { return args.sampler.stop_tokens(tree.slot, i) == token; });
  if (!rows.writes()) return;
  args.out_status[tree.request] = token < 0                          ? kUnusableRow
                                  : stop < stops                     ? kStopped
                                  : ending.depth + 1 == tree.limit() ? kAtLimit
                                                                     : kGoOn;
  if (token < 0) return;
  tree.out_tokens()[ending.depth] = token, tree.out_path()[ending.depth] = ending.node;
  args.out_lengths[tree.request] = ending.depth + 1;
}

}  // namespace specops
