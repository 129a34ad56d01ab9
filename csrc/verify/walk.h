// The sampling rules, written once for the CPU and the GPU. A back end supplies the passes over a row:
//
//   first_where(from, end, test)   the first index that passes, or `end`
//   peak(row)                      the best allowed logit, or kSawNan
//   kth_largest(law, k)            the floor that top-k leaves
//   nucleus_floor(law, top_p)      the floor that top-p leaves
//   mass(law, pivot)               the law's weights, summed
//   is_in_nucleus(law, logit, p)   whether top-p keeps that logit
//   draw(law, key)                 the argmax of log-weight plus Gumbel noise
//   draft_mass(residual)           the draft weights of the target's tokens that are not rejected, summed
//   residual_mass(residual), draw_residual(residual, key)
//   rejected(i), reject(i, token)  the list of rejected tokens
//   writes()                       whether this thread stores the results
//
// On a GPU, every thread that shares the row runs this code in step.
#pragma once

#include "verify/law.h"

#ifdef __CUDACC__
#define SPECOPS_RULE __device__ __forceinline__
#else
#define SPECOPS_RULE inline
#endif

namespace specops {

// The token after a node (-1 if its row is unusable), and the child to go on from (-1 to stop).
struct Decision {
  int32_t token, child;
};

template <class Rows>
class Walk {
 public:
  SPECOPS_RULE Walk(const Verify& args, Rows& rows, int64_t request) : args_(args), rows_(rows), request_(request) {
    const Span span = args.batch.span(request);
    begin_ = span.begin;
    count_ = int(span.count);
    valid_ = span.valid && span.count <= kMaxNodes && !any_node([&](int node) { return is_malformed(node); });
    drawn_ = valid_ && args.drawn != Drawn::fixed &&
             any_node([&](int node) { return parent(node) >= 0 && draft_row(parent(node)) >= 0; });
  }

  // The node's depth under the root, or -1 if no walk can reach it.
  SPECOPS_RULE int depth_of(int64_t row) const {
    if (!valid_ || row < begin_ || row >= begin_ + count_) return -1;
    int depth = 0;
    int64_t node = row - begin_;
    for (; node > 0; node = parent(node)) ++depth;
    return node == 0 && depth < args_.max_len ? depth : -1;
  }

  // Depends on the node alone, not on the way there, so nodes can be decided in any order.
  SPECOPS_RULE Decision decide(int64_t row, int depth) {
    const int node = int(row - begin_);
    const Ranked peak = rows_.peak(row);
    if (peak == kSawNan || score_of(peak) == -INFINITY) return {-1, -1};
    const float temperature = args_.temperature.get(request_, 0);
    const int64_t top_k = args_.top_k ? args_.top_k(request_) : 0;
    if (!(temperature > 0) || top_k == 1) return follow(node, token_of(peak));

    Law law{row, score_of(peak), token_of(peak), fminf(fmaxf(1 / temperature, FLT_MIN), 1e37f), -FLT_MAX};
    if (law.top == INFINITY) law.floor = INFINITY;
    if (top_k > 1 && top_k < args_.vocabulary) law.floor = rows_.kth_largest(law, int(top_k));
    const bool has_drafts = drawn_ && draft_row(node) >= 0 && next_child(node, node) < count_;

    // Top-p comes before min-p, so its masses are those of `law`. A single draw can do without its floor.
    float top_p = args_.top_p.get(request_, 1);
    float floor = law.floor;
    if (top_p < 1 && (has_drafts || top_p < kLeastTopPByRetrying)) {
      floor = top_p > 0 ? rows_.nucleus_floor(law, top_p) : law.top;
      top_p = 1;
    }
    const float min_p = args_.min_p.get(request_, 0);
    if (min_p > 0) floor = fmaxf(floor, law.top + logf(fminf(min_p, 1)) / law.scale);
    Law kept = law;
    kept.floor = floor;

    const uint64_t noise = drawn_ ? key(0, Purpose::emit, node) : key(depth, Purpose::fixed, 0);
    if (has_drafts) {
      const Decision decision = test_children(node, kept, noise);
      if (decision.token >= 0) return decision;
    }
    return follow(has_drafts ? count_ : node, sample(law, kept, top_p, noise));
  }

  // Emits the run. `decide(row, depth)` gives each node's decision.
  template <class Decide>
  SPECOPS_RULE void run(Decide decide) {
    int64_t* tokens = args_.out_tokens + request_ * args_.max_len;
    int32_t* path = args_.out_path + request_ * args_.max_len;
    const int64_t limit = args_.max_tokens ? args_.max_tokens(request_) : INT64_MAX;
    Status status = !valid_ ? kMalformed : count_ > 0 && limit <= 0 ? kAtLimit : kGoOn;
    int length = 0;
    for (int node = count_ > 0 ? 0 : -1; status == kGoOn && node >= 0 && length < args_.max_len;) {
      const Decision decision = decide(begin_ + node, length);
      if (decision.token < 0) {
        status = kUnusableRow;
        break;
      }
      if (rows_.writes()) tokens[length] = decision.token, path[length] = node;
      ++length;
      const auto stops = [&](int i) { return args_.stop_tokens(request_, i) == decision.token; };
      if (length >= limit) status = kAtLimit;
      if (rows_.first_where(0, args_.stop_count, stops) < args_.stop_count) status = kStopped;
      node = decision.child;
    }
    if (!rows_.writes()) return;
    for (int k = length; k < args_.max_len; ++k) tokens[k] = path[k] = -1;
    args_.out_lengths[request_] = length;
    args_.out_status[request_] = status;
  }

 private:
  // A retry is expected ln(1 / top_p) times; below this, finding the floor is cheaper.
  static constexpr float kLeastTopPByRetrying = 0.3f;

  SPECOPS_RULE int64_t parent(int64_t node) const { return args_.parents(begin_ + node); }
  SPECOPS_RULE int64_t token(int64_t node) const { return args_.tokens(begin_ + node); }
  SPECOPS_RULE int64_t draft_row(int64_t node) const {
    return args_.draft_rows ? args_.draft_rows(begin_ + node) : begin_ + node;
  }

  SPECOPS_RULE uint64_t key(int depth, Purpose purpose, int node) const {
    return stream_key(args_.seeds(request_), uint64_t(args_.positions(request_)) + depth, purpose, node);
  }

  template <class Test>
  SPECOPS_RULE bool any_node(Test test) const {
    return rows_.first_where(0, count_, test) < count_;
  }

  // Only nodes with children need a draft row, so a chain of k drafts can pass k rows.
  SPECOPS_RULE bool is_malformed(int node) const {
    const int64_t above = parent(node);
    if (above < -1 || above >= node) return true;
    if (above < 0 || args_.drawn == Drawn::fixed) return false;
    return draft_row(above) < -1 || draft_row(above) >= args_.draft_row_count;
  }

  // Skips placeholders.
  SPECOPS_RULE int next_child(int node, int after) const {
    return rows_.first_where(after + 1, count_,
                             [&](int i) { return parent(i) == node && token(i) >= 0 && token(i) < args_.vocabulary; });
  }

  SPECOPS_RULE Decision follow(int node, int emitted) const {
    const int child =
        rows_.first_where(node + 1, count_, [&](int i) { return parent(i) == node && token(i) == emitted; });
    return {emitted, child < count_ ? child : -1};
  }

  // Draws from `kept`, cut further by the top-p of `whole`. If the winner falls outside top-p, so does every token that
  // is no likelier; under the same noise, the best of the others is still the argmax over the survivors.
  SPECOPS_RULE int sample(const Law& whole, Law kept, float top_p, uint64_t noise) {
    for (;;) {
      const int drawn = token_of(rows_.draw(kept, noise));
      if (!(top_p < 1)) return drawn;
      const float logit = logit_at(args_, kept.row, drawn);
      if (!(logit < kept.top) || rows_.is_in_nucleus(whole, logit, top_p)) return drawn;
      // The next float up; but never a subnormal, which a CPU may be set to read as 0.
      kept.floor = fabsf(logit) < FLT_MIN ? FLT_MIN : from_order_key(order_key(logit) + 1);
    }
  }

  // The ratio test, sibling by sibling. Gives no token if rounding left an empty residual.
  SPECOPS_RULE Decision test_children(int node, const Law& law, uint64_t noise) {
    const bool replaces = args_.drawn == Drawn::with_replacement;
    Residual residual{law, args_.draft_probs(draft_row(node)), 0, 0};
    double factor = 0, draft_mass = 0;
    for (int child = next_child(node, node); child < count_; child = next_child(node, child)) {
      const int x = int(token(child)), listed = residual.rejected;
      const double mass = listed ? rows_.residual_mass(residual) : rows_.mass(law, INFINITY).total;
      if (!(mass > 0)) return {-1, -1};
      // Summed again, never subtracted: a confident draft leaves far less than the first sum's rounding error.
      if (!listed || !replaces) draft_mass = rows_.draft_mass(residual);

      const bool repeated = rows_.first_where(0, listed, [&](int i) { return rows_.rejected(i) == x; }) < listed;
      const float drafted = repeated && !replaces ? 0 : draft_at(args_, residual.draft, x);
      const double p = repeated ? 0 : residual.weight(logit_at(args_, law.row, x), drafted) / mass;
      const bool is_fixed = drafted == 0 || !(draft_mass > 0 && draft_mass <= DBL_MAX);
      if (uniform(key(0, Purpose::accept, child)) * (is_fixed ? 1 : drafted / draft_mass) < p) return {x, child};

      if (!is_fixed) factor += mass / draft_mass;
      residual.root = float(sqrt(factor));
      if (!repeated) rows_.reject(residual.rejected++, x);
    }
    return {token_of(rows_.draw_residual(residual, noise)), -1};
  }

  const Verify& args_;
  Rows& rows_;
  int64_t request_, begin_;
  int count_;
  bool valid_, drawn_;
};

}  // namespace specops
