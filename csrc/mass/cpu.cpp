// Cuts a call into tasks of (request, some KV heads, range of keys). Each owns its keys' sums, which are then added up.
#include <algorithm>
#include <vector>

#include "mass/cpu_block.h"

namespace specops::SPECOPS_ISA {
namespace {

struct Rows {
  Block block;
  Reach reach;
};

// One request.
struct Job {
  Span span;
  size_t first_rows = 0, end_rows = 0;  // its blocks
  Reach reach = kNoReach;               // of them all
  int64_t cost = 0, splits = 0;
  int64_t sums = 0, entropies = 0;  // where they start in the workspace: [Hkv, keys] and [splits, nodes, Hq]
};

// Blocks hold only nodes that have a weight.
Job list_rows(const AttentionMass& args, int64_t request, std::vector<Rows>& list) {
  const TreeAttention& in = args.attention;
  const int64_t group = in.q_heads / in.kv_heads, prefix = in.table.prefix_lens(request);
  const Visibility visibility = in.visibility.of(request);
  Job job{in.batch.span(request), list.size()};
  for (int64_t node = 0; prefix >= 0 && node < job.span.count; ++node) {
    if (args.weights.get(job.span.begin + node, 1) == 0) continue;
    const Reach reach = visibility.reach(job.span.begin + node, node, prefix);
    job.reach = job.reach.with(reach);
    for (int64_t pair = node * group, count; pair < (node + 1) * group; pair += count) {
      const Block* last = list.size() > job.first_rows ? &list.back().block : nullptr;
      if (!last || last->rows == kBlockRows || last->first + last->rows != pair) {
        list.push_back({{request, prefix, job.span.begin, pair, 0}, kNoReach});
      }
      Rows& rows = list.back();
      count = lesser<int64_t>((node + 1) * group - pair, kBlockRows - rows.block.rows);
      rows.block.rows += int(count), rows.reach = rows.reach.with(reach);
    }
  }
  job.end_rows = list.size();
  if (job.first_rows == job.end_rows) job.reach = {0, 0};
  for (size_t i = job.first_rows; i < job.end_rows; ++i) job.cost += list[i].reach.count() * (list[i].block.rows + 4);
  return job;
}

// Sets `to` to the sum of `layers` rows of `count` floats.
void add_layers(const float* from, int64_t layers, int64_t count, float* to) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Floats sum{};
    for (int64_t layer = 0; layer < layers; ++layer) sum += load(from + layer * count + i);
    store(to + i, sum);
  }
  for (; i < count; ++i) {
    float sum = 0;
    for (int64_t layer = 0; layer < layers; ++layer) sum += from[layer * count + i];
    to[i] = sum;
  }
}

// Adds the sums of the positions from `first` to `end` to their blocks.
void add_to_blocks(const float* sums, int64_t first, int64_t end, int64_t block, float* mass) {
  if (block == 1) return void(std::copy_n(sums, end - first, mass + first));
  for (int64_t index = first / block, position = first; position < end; ++index) {
    const int64_t stop = lesser(end, (index + 1) * block);
    Floats lanes{};
    for (; position + kLanes <= stop; position += kLanes) lanes += load(sums + (position - first));
    float sum = lane_sum(lanes);
    for (; position < stop; ++position) sum += sums[position - first];
    mass[index] += sum;
  }
}

// Few rows wait for memory. Where a slot holds its heads side by side, a task then takes several, and so reads in the
// order of the addresses: nearly twice as fast as a head's short pieces.
int heads_together(const TreeAttention& in, const std::vector<Rows>& list, int most_rows) {
  constexpr int kMostHeads = 8, kMostRows = 32, kLeastKeys = 2048;  // fewer keys would leave threads without a task
  int64_t keys = 0;
  for (const Rows& rows : list) keys += rows.reach.count();
  if (most_rows > kMostRows || keys < kLeastKeys || !heads_adjoin(in.k_cache)) return 1;
  int heads = kMostHeads;
  while (in.kv_heads % heads) --heads;
  return heads;
}

void attention_mass(const AttentionMass& args) {
  const TreeAttention& in = args.attention;
  const int64_t heads = in.kv_heads, requests = in.batch.requests;
  std::vector<Rows> list;
  std::vector<Job> jobs;
  int64_t total = 0, floats = 0;
  for (int64_t request = 0; request < requests; ++request) {
    total += jobs.emplace_back(list_rows(args, request, list)).cost * heads;
  }
  int most_rows = 1;
  for (const Rows& rows : list) most_rows = greater(most_rows, rows.block.rows);

  const int together = heads_together(in, list, most_rows), teams = int(heads / together);
  std::vector<std::pair<const Job*, int64_t>> tasks;  // and a split
  for (Job& job : jobs) {
    if (job.first_rows < job.end_rows) {
      job.splits = count_splits(job.cost * together, total, job.reach.count(), 2 * most_rows * together);
    }
    for (int64_t split = 0; split < job.splits; ++split) tasks.push_back({&job, split});
    job.sums = floats, floats += heads * job.reach.count();
    job.entropies = floats, floats += job.splits * job.span.count * in.q_heads;
  }

  const Scratch workspace(floats);
  for (const Job& job : jobs) std::fill_n(workspace + job.entropies, job.splits * job.span.count * in.q_heads, 0.0f);
  share_tasks(int64_t(tasks.size()) * teams, total * in.key_dim > 1 << 18, [&](TaskQueue& queue) {
    BlockMass mass(args, most_rows, together);
    for (int64_t index; queue.take(index);) {
      const int head = int(index % teams) * together;
      const auto [job, split] = tasks[index / teams];
      const int64_t keys = job->reach.count(), length = round_up(ceil_div(keys, job->splits), kTileKeys);
      const int64_t begin = lesser(split * length, keys), end = lesser(begin + length, keys);
      const KeySums sums{workspace + job->sums, job->reach};
      for (int each = head; each < head + together; ++each) std::fill_n(sums.of(each).sums + begin, end - begin, 0.0f);
      for (size_t i = job->first_rows; i < job->end_rows; ++i) {
        const auto& [block, reach] = list[i];
        const int64_t from = job->reach.position(begin), to = lesser(job->reach.position(end), reach.end);
        if (split > 0 && (from >= to || (from >= reach.kept && to <= reach.first))) continue;
        mass.run(block, head, from, to, split == 0 && in.sinks, sums,
                 workspace + job->entropies + split * job->span.count * in.q_heads);
      }
    }
  });

  const int64_t lists = args.by_head ? heads : 1, used = in.batch.cu_nodes(requests) * in.q_heads;
  std::fill(args.entropy + used, args.entropy + in.batch.rows * in.q_heads, 0.0f);
  for_each_task(requests * lists, floats * 4 > kBytesWorthThreads, [&](int64_t index) {
    const Job& job = jobs[index / lists];
    const Reach reach = job.reach;
    float *sums = workspace + job.sums + index % lists * reach.count(), *mass = args.mass + index * args.blocks;
    if (lists < heads) add_layers(sums, heads, reach.count(), sums);
    std::fill_n(mass, args.blocks, 0.0f);
    add_to_blocks(sums, 0, reach.kept, args.block, mass);
    add_to_blocks(sums + reach.kept, reach.first, reach.end, args.block, mass);
    if (index % lists) return;
    add_layers(workspace + job.entropies, job.splits, job.span.count * in.q_heads,
               args.entropy + job.span.begin * in.q_heads);
  });
}

}  // namespace
}  // namespace specops::SPECOPS_ISA

template <specops::Isa>
void specops::attention_mass_cpu(const AttentionMass& args) {
  SPECOPS_ISA::attention_mass(args);
}
template void specops::attention_mass_cpu<specops::Isa::SPECOPS_ISA>(const AttentionMass&);
