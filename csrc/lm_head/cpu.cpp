#include <memory>
#include <vector>

#include "lm_head/cpu_quantized.h"
#include "lm_head/cpu_scores.h"
#include "lm_head/cpu_summary.h"

namespace specops::SPECOPS_ISA {
namespace {

// The next candidates that any of some queries scores. The others' rows are never read.
struct Block {
  int count = 0;
  int candidates[kBlock];
  uint32_t tokens[kBlock] = {};
  float scales[kBlock] = {}, biases[kBlock] = {};
  int64_t indices[kBlock];  // of the rows
  const char* rows[kBlock];
  uint32_t scored[kMostQueries];  // by query, a bit a candidate

  void fill(const LmHead& args, int64_t first_query, int queries, int& candidate, int end) {
    std::fill_n(scored, queries, 0);
    for (count = 0; count < kBlock && candidate < end; ++candidate) {
      const int64_t row = args.row(first_query, candidate), token = args.token(row);
      bool wanted = token >= 0 && !args.allowed;
      for (int query = 0; args.allowed && query < queries; ++query) {
        const bool allows = args.allows(first_query + query, token);
        scored[query] |= uint32_t(allows) << count, wanted |= allows;
      }
      if (!wanted) continue;
      candidates[count] = candidate, tokens[count] = uint32_t(token), indices[count] = row,
      rows[count] = args.weight(row);
      scales[count] = args.scale.get(row, 1), biases[count++] = args.bias.get(row, 0);
    }
    if (!args.allowed) std::fill_n(scored, queries, uint32_t((1ull << count) - 1));
    std::fill(rows + count, rows + kBlock, count ? rows[count - 1] : nullptr);
  }
};

// Up to kMostQueries queries, and the summaries of each range of their candidates.
class QueryGroup {
 public:
  QueryGroup(const LmHead& args, int64_t first)
      : args_(args), first_(first), count_(int(lesser<int64_t>(kMostQueries, args.queries - first))) {
    if (args.quantized) {
      rounded_ = std::make_unique<RoundedQueries>(args, first, count_);
    } else {
      packed_ = std::make_unique<PackedQueries>(args.hidden, first, count_, args.depth, args.weight.type,
                                                args.rows_by_query ? 1 : kPassQueries);
    }
    for (int query = 0; query < count_; ++query) temperings_.emplace_back(args, first + query);
  }

  void run() {
    const int count = count_, lists = args_.rows_by_query ? count : 1;
    const bool threaded = args_.candidates * args_.depth * (count + 3) > 1 << 19;
    // More tasks than threads, as `allowed` makes ranges unequal.
    const int64_t wanted = threaded ? ceil_div(4 * thread_count(), lists) : 1;
    const int span = int(round_up(ceil_div(args_.candidates, wanted), kBlock));
    const int ranges = int(ceil_div(args_.candidates, span));
    std::vector<Summary> summaries(ranges * count);
    for_each_task(lists * ranges, threaded, [&](int64_t task) {
      const int range = int(task % ranges), query = int(task / ranges);
      summarise(query, count / lists, range * span, lesser(args_.candidates, (range + 1) * span),
                &summaries[range * count]);
    });
    for (int query = 0; query < count; ++query) {
      for (int range = 1; range < ranges; ++range) {
        summaries[query].join(temperings_[query], args_.k, summaries[range * count + query]);
      }
      summaries[query].write(args_, temperings_[query], first_ + query);
    }
  }

 private:
  void summarise(int first, int count, int candidate, int end, Summary* summaries) const {
    const int a_pass = rounded_ ? count : packed_->a_pass, passes = int(ceil_div(count, a_pass));
    float scores[kMostQueries * kBlock];
    std::fill_n(scores, a_pass * kBlock, 0.0f);
    Block blocks[2], *now = &blocks[0], *next = &blocks[1];
    for (now->fill(args_, first_ + first, count, candidate, end); now->count; std::swap(now, next)) {
      next->fill(args_, first_ + first, count, candidate, end);
      for (int pass = 0; pass < passes; ++pass) {
        const int start = first + pass * a_pass, in_pass = lesser(a_pass, first + count - start);
        const uint32_t* scored = now->scored + (start - first);
        if (std::all_of(scored, scored + in_pass, std::logical_not<>())) continue;
        if (rounded_) {
          rounded_->score(start, in_pass, {now->indices, size_t(now->count)}, {next->indices, size_t(next->count)},
                          scores);
        } else {
          score_pass(args_.weight.type, *packed_, start, {now->rows, next->rows, now->count}, next->count ? pass : -1,
                     passes, scores);
        }
        for (int i = 0; i < in_pass; ++i) {
          const Tempering& tempering = temperings_[start + i];
          for (int j = 0; j < kBlock; j += kLanes) {
            const Floats logits = load(scores + i * kBlock + j) * load(now->scales + j) + load(now->biases + j);
            summaries[start + i].add(tempering, args_.k,
                                     choose(scored[i] >> j, logits * tempering.shrink, splat(-INFINITY)),
                                     now->tokens + j, now->candidates + j);
          }
        }
      }
    }
  }

  const LmHead& args_;
  const int64_t first_;
  const int count_;
  std::unique_ptr<PackedQueries> packed_;
  std::unique_ptr<RoundedQueries> rounded_;  // in their place, for a quantised head
  std::vector<Tempering> temperings_;
};

}  // namespace
}  // namespace specops::SPECOPS_ISA

template <specops::Isa>
void specops::lm_head_topk_cpu(const LmHead& args) {
  for (int64_t first = 0; first < args.queries; first += SPECOPS_ISA::kMostQueries)
    SPECOPS_ISA::QueryGroup(args, first).run();
}
template void specops::lm_head_topk_cpu<specops::Isa::SPECOPS_ISA>(const LmHead&);
