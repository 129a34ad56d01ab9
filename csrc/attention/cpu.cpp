// Cuts a call into tasks of (block of rows, KV heads, range of keys), and joins the ranges.
#include <vector>

#include "attention/cpu_block.h"

namespace specops::SPECOPS_ISA {
namespace {

struct Job {
  Block block;
  Reach reach;  // of all its rows together
  int64_t splits = 1;
  int64_t partials = 0;  // where its partial results start, if it has several splits
};

struct Task {
  int64_t job, split;
};

void zero_rows(const TreeAttention& args, int64_t begin, int64_t count) {
  if (count == 0) return;
  memset(args.out(begin), 0, count * args.out.strides[0]);
  memset(args.lse + begin * args.q_heads, 0, count * args.q_heads * sizeof(float));
}

std::vector<Job> list_jobs(const TreeAttention& args) {
  const int64_t group = args.q_heads / args.kv_heads;
  std::vector<Job> jobs;
  for (int64_t request = 0; request < args.batch.requests; ++request) {
    const Span span = args.batch.span(request);
    const int64_t prefix = args.table.prefix_lens(request), pairs = span.count * group;
    const Visibility visibility = args.visibility.of(request);
    if (prefix < 0) zero_rows(args, span.begin, span.count);
    for (int64_t first = 0; prefix >= 0 && first < pairs; first += kBlockRows) {
      Job job{{request, prefix, span.begin, first, int(lesser<int64_t>(kBlockRows, pairs - first))}, kNoReach};
      for (int64_t node = first / group; node * group < first + job.block.rows; ++node) {
        job.reach = job.reach.with(visibility.reach(span.begin + node, node, prefix));
      }
      jobs.push_back(job);
    }
  }
  const int64_t used = args.batch.cu_nodes(args.batch.requests);
  zero_rows(args, used, args.batch.rows - used);
  return jobs;
}

// Merges `splits` partial results that lie `stride` floats apart, adds the sinks, and writes the block's rows.
void finish(const TreeAttention& args, const Block& block, int head, Partial first, int64_t splits, int64_t stride) {
  const int group = args.q_heads / args.kv_heads;
  const float v_scale = args.v_scale.get(head, 1);
  for (int row = 0; row < block.rows; ++row) {
    const int64_t batch_row = block.begin + (block.first + row) / group;
    const int64_t q_head = head * group + (block.first + row) % group;
    const float sink = args.sinks.get(q_head, -INFINITY) * kLog2E;
    float top = greater(sink, -FLT_MAX);
    for (int64_t split = 0; split < splits; ++split) top = greater(top, first.tops()[split * stride + row]);
    float sum = args.sinks ? exp2f(sink - top) : 0;
    float* values = first.values + row * first.pitch;
    for (int64_t split = 0; split < splits; ++split) {
      const float factor = exp2f(first.tops()[split * stride + row] - top);
      sum += factor * first.sums()[split * stride + row];
      for (int d = 0; d < args.value_dim; d += kLanes) {
        const Floats part = load(values + split * stride + d) * (factor * v_scale);
        store(values + d, split ? load(values + d) + part : part);
      }
    }
    if (sum == 0) memset(values, 0, args.value_dim * sizeof(float));
    write_row(values, sum == 0 ? 1 : sum, args.value_dim, args.out(batch_row, q_head), args.out.type);
    args.lse[batch_row * args.q_heads + q_head] = (top + log2f(sum)) / kLog2E;
  }
}

// Into how many tasks to cut the KV heads of one range. With few rows a task takes several: it then reads long runs of
// a slot, and lists their keys once. That changes no bit, so it may follow the thread count.
int64_t count_teams(const TreeAttention& args, int most_rows, int64_t ranges) {
  if (most_rows > kDotRows) return args.kv_heads;
  const int slot_bytes = heads_adjoin(args.k_cache) ? 2048 : 1024;
  const int together = lesser(16, greater(1, slot_bytes / (args.key_dim * float_bytes(args.k_cache.type))));
  int64_t teams = ceil_div(args.kv_heads, together);
  const int threads = thread_count();
  while (teams < args.kv_heads && ranges * teams < 3 * threads && ranges * teams % threads) ++teams;
  return teams;
}

void tree_attention(const TreeAttention& args) {
  std::vector<Job> jobs = list_jobs(args);
  const int64_t heads = args.kv_heads;
  const int pitch = int(round_up(args.value_dim, kLanes)) + kLanes;
  const auto cost = [](const Job& job) { return job.reach.count() * (job.block.rows + 4); };
  int64_t total = 0, partial_floats = 0;
  for (const Job& job : jobs) total += cost(job) * heads;

  std::vector<Task> tasks;
  std::vector<int64_t> split_jobs;
  int most_rows = 1;
  // Last first: a causal chain's later blocks are the longest.
  for (int64_t index = int64_t(jobs.size()) - 1; index >= 0; --index) {
    Job& job = jobs[index];
    job.splits = args.is_invariant ? 1 : count_splits(cost(job), total, job.reach.count(), job.block.rows);
    for (int64_t split = 0; split < job.splits; ++split) tasks.push_back({index, split});
    most_rows = greater(most_rows, job.block.rows);
    if (job.splits == 1) continue;
    split_jobs.push_back(index);
    job.partials = partial_floats;
    partial_floats += heads * job.splits * Partial::floats(pitch, job.block.rows);
  }

  const Scratch partials(partial_floats);
  const auto partial_of = [&](const Job& job, int64_t head, int64_t split) {
    const int rows = job.block.rows;
    return Partial{partials + job.partials + (head * job.splits + split) * Partial::floats(pitch, rows), pitch, rows};
  };
  const bool large = total * (args.key_dim + args.value_dim) > 1 << 18;
  const int64_t teams = count_teams(args, most_rows, int64_t(tasks.size())), most_heads = ceil_div(heads, teams);
  share_tasks(int64_t(tasks.size()) * teams, large, [&](TaskQueue& queue) {
    BlockAttention attention(args, most_rows, int(most_heads));
    const Scratch own(most_heads * Partial::floats(pitch, most_rows));
    for (int64_t index; queue.take(index);) {
      const int64_t team = index % teams;  // the first is never the smaller: its thread starts sooner
      const int first = int(ceil_div(team * heads, teams)), end = int(ceil_div((team + 1) * heads, teams));
      const int64_t split = tasks[index / teams].split;
      const Job& job = jobs[tasks[index / teams].job];
      const int64_t length = round_up(ceil_div(job.reach.count(), job.splits), kTileKeys);
      const int64_t from = job.reach.position(split * length), to = job.reach.position((split + 1) * length);
      const int rows = job.block.rows;
      const int64_t stride = job.splits * Partial::floats(pitch, rows);
      const Partial partial = job.splits > 1 ? partial_of(job, first, split) : Partial{own, pitch, rows};
      attention.run(job.block, first, end - first, from, lesser(job.reach.end, to), partial, stride);
      for (int head = first; job.splits == 1 && head < end; ++head) {
        finish(args, job.block, head, {own + (head - first) * stride, pitch, rows}, 1, 0);
      }
    }
  });
  for_each_task(int64_t(split_jobs.size()) * heads, partial_floats * 4 > kBytesWorthThreads, [&](int64_t index) {
    const Job& job = jobs[split_jobs[index / heads]];
    const int head = int(index % heads);
    finish(args, job.block, head, partial_of(job, head, 0), job.splits, Partial::floats(pitch, job.block.rows));
  });
}

}  // namespace
}  // namespace specops::SPECOPS_ISA

template <specops::Isa>
void specops::tree_attention_cpu(const TreeAttention& args) {
  SPECOPS_ISA::tree_attention(args);
}
template void specops::tree_attention_cpu<specops::Isa::SPECOPS_ISA>(const TreeAttention&);
