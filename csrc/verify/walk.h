// One request's way down its tree, for all devices:
//
//   for (walk.start(); walk.goes_on();) walk.advance(walk.decide());
//
// A traversal also needs the back end's remember(depth, trial), recall(depth) and reopen(depth, place, distribution),
// to come back up.
#pragma once

#include "sampling/filters.h"
#include "verify/siblings.h"

namespace specops {

template <class Rows, bool kTraversal>
class Walk {
 public:
  SPECOPS_RULE Walk(const Verify& args, Rows& rows, int64_t request) : args_(args), rows_(rows), tree_(args, request) {}

  SPECOPS_RULE void start() {
    const Status status = !tree_.valid ? kMalformed : tree_.count > 0 && limit() <= 0 ? kAtLimit : kGoOn;
    if (status != kGoOn || tree_.count == 0) finish(0, status);
  }

  SPECOPS_RULE bool goes_on() const { return node_ >= 0; }
  SPECOPS_RULE int64_t row() const { return tree_.begin + node_; }
  SPECOPS_RULE Trial& trial() { return trial_; }

  // In place of `start`, to decide one node out of turn.
  SPECOPS_RULE void jump_to(int64_t row) {
    depth_ = tree_.depth_of(row);
    node_ = depth_ >= 0 && limit() > 0 ? int(row - tree_.begin) : -1;
  }

  // Depends on the node alone, not on the way there, so nodes can be decided in any order.
  SPECOPS_RULE Decision decide() {
    const Sampler& sampler = args_.sampler;
    trial_ = {};  // or a GPU would hold the last node's in registers all through the passes
    Place place = tree_.place(node_, sampler.bans_stops(tree_.request, depth_));
    bool samples = false;
    Filters filters{};
    uint64_t key = 0;
    const Ranked peak = open_usable(rows_, place, [&] {  // while a GPU waits for the row
      samples = !sampler.is_greedy(tree_.slot);
      if (!samples) return;
      filters = filters_of(sampler, tree_.slot);
      key = tree_.drawn ? tree_.key(0, Purpose::emit, node_) : tree_.key(tree_.root() + depth_, Purpose::fixed, 0);
    });
    if (!peak) return {Decision::kUnusable, -1};
    int token = column_of(peak);
    if (samples) {
      const bool tests = tree_.drawn && has_children(node_, depth_) && (kTraversal || tree_.has_draft(node_));
      const Filtered filtered = apply_filters(sampler, rows_, filters, peak, !tests);
      if (tests) return test_children(filtered.distribution, place.bans_stops);
      token = sample(rows_, filtered, key);
    }
    return {token, tree_.child_holding(node_, token)};
  }

  // `is_open` says that the decision was made here, just now.
  SPECOPS_RULE void advance(Decision decision, bool is_open = true) {
    if constexpr (kTraversal) {
      if (tree_.drawn) return traverse(decision, is_open);
    }
    if (emit(depth_, node_, decision.token, decision.child < 0)) node_ = decision.child, ++depth_;
  }

 private:
  SPECOPS_RULE int64_t limit() const { return args_.max_tokens ? args_.max_tokens(tree_.request) : INT64_MAX; }

  // A traversal looks past the tokens that it emits, so it must be told to leave out what max_len would cut.
  SPECOPS_RULE bool has_children(int node, int depth) const {
    return (!kTraversal || depth + 1 < args_.max_len) && tree_.next_child(node, node) < tree_.count;
  }

  SPECOPS_RULE Decision test_children(const Distribution& distribution, bool bans_stops) {
    Siblings<Rows> siblings(tree_, rows_, trial_);
    siblings.start(node_, distribution, bans_stops);
    if constexpr (kTraversal) {
      return {Decision::kPending, -1};
    } else {
      if (args_.rule == Rule::kseq) {
        const Decision decision = siblings.accept_by_kseq();
        if (decision.token != Decision::kPending) return decision;
      }
      return siblings.accept_one();
    }
  }

  // Goes on from a node just reached, until it reaches a new one or accepts a path. An unusable row is a leaf.
  SPECOPS_RULE void traverse(Decision decision, bool is_open) {
    if (decision.token == Decision::kPending) {
      trial_.share = share_;
    } else if (!(tree_.accept_uniform(node_) < share_)) {
      decision.token = Decision::kFailed;
    }
    while (decision.token == Decision::kPending || decision.token == Decision::kFailed) {
      // The root's share is 1, so it never fails.
      if (decision.token == Decision::kFailed) trial_ = rows_.recall(--depth_), node_ = trial_.node, is_open = false;
      Siblings<Rows> siblings(tree_, rows_, trial_);
      if (!is_open) siblings.resume(depth_);
      decision = siblings.descend(share_, [&](int child) { return has_children(child, depth_ + 1); });
      if (decision.child < 0) continue;
      rows_.remember(depth_++, trial_);
      node_ = decision.child;
      return;
    }
    for (int depth = 0; goes_on(); ++depth) {
      const bool is_last = depth == depth_;
      const int token = is_last ? decision.token : int(tree_.token(rows_.recall(depth).child));
      emit(depth, is_last ? node_ : rows_.recall(depth).node, token, is_last);
    }
  }

  // Says whether the run goes on.
  SPECOPS_RULE bool emit(int k, int node, int token, bool is_last) {
    const Sampler& sampler = args_.sampler;
    const auto stops = [&](int i) { return sampler.stop_tokens(tree_.slot, i) == token; };
    const Status status = token == Decision::kUnusable                                           ? kUnusableRow
                          : Rows::first_where(0, sampler.stop_count, stops) < sampler.stop_count ? kStopped
                          : k + 1 >= limit()                                                     ? kAtLimit
                                                                                                 : kGoOn;
    if (rows_.writes()) write(k, node, token);
    if (status != kGoOn || is_last || k + 1 == args_.max_len) finish(k + (status != kUnusableRow), status);
    return goes_on();
  }

  SPECOPS_RULE void finish(int length, Status status) {
    node_ = -1;
    if (!rows_.writes()) return;
    for (int k = length; k < args_.max_len; ++k) write(k, -1, -1);
    if (length) args_.out_path[int64_t(tree_.request) * args_.max_len] = tree_.root();  // not 0 in a chunk
    args_.out_lengths[tree_.request] = length;
    args_.out_status[tree_.request] = status;
  }

  SPECOPS_RULE void write(int k, int node, int token) const {
    const int64_t at = int64_t(tree_.request) * args_.max_len + k;
    args_.out_tokens[at] = token, args_.out_path[at] = node;
  }

  const Verify& args_;
  Rows& rows_;
  const RequestTree<Rows> tree_;
  Trial trial_{};
  float share_ = 1;  // a traversal's, on reaching the node
  int node_ = 0, depth_ = 0;
};

}  // namespace specops
