#include <vector>

#include "common/convert.h"
#include "common/threads.h"
#include "kv_cache/kv_cache.h"

namespace specops::SPECOPS_ISA {
namespace {

// Runs are a few hundred bytes, where a call to memcpy costs as much as the copy.
// `each_line(at)` runs before each cache line.
template <class EachLine>
SPECOPS_FORCE_INLINE void copy_run(char* to, const char* from, int64_t bytes, EachLine each_line) {
  int64_t at = 0;
  for (; at + 64 <= bytes; at += 64) {
    each_line(at);
    SPECOPS_UNROLL for (size_t part = 0; part < 64; part += sizeof(Words))
        store(to + at + part, load<Words>(from + at + part));
  }
  if (at < bytes) memmove(to + at, from + at, bytes - at);
}

// Fetches the same run of the next row, and of the next slot, as it goes.
void copy_to_slot(const AppendSide& side, const char* from, char* to, int64_t bytes) {
  const int64_t next_row = side.source.strides[0], next_slot = side.cache.strides[1];
  copy_run(to, from, bytes, [&](int64_t at) {
    prefetch<kFirstLevel>(from, next_row + at, 64), prefetch<kFirstLevel>(to, next_slot + at, 64);
  });
}

void append_head(const AppendSide& side, const char* from, char* to, int head) {
  if (side.is_copy()) return copy_to_slot(side, from, to, side.dim * float_bytes(side.cache.type));
  constexpr int kPiece = 256;
  alignas(64) float values[kPiece];
  for (int at = 0; at < side.dim; at += kPiece) {
    const int count = lesser(kPiece, side.dim - at);
    read_row(from + at * float_bytes(side.source.type), side.source.type, count, values);
    write_row(values, side.scale.get(head, 1), count, to + at * float_bytes(side.cache.type), side.cache.type);
  }
}

void kv_append(const KvAppend& args) {
  constexpr int64_t kTaskRows = 8;
  const int64_t rows = args.batch.rows, row_bytes = int64_t(args.heads) * args.sides[0].dim * args.side_count * 2;
  for_each_task(ceil_div(rows, kTaskRows), rows * row_bytes > kBytesWorthThreads, [&](int64_t task) {
    for (int64_t row = task * kTaskRows; row < lesser(rows, (task + 1) * kTaskRows); ++row) {
      const Slot slot = args.slot_of(row);
      for (int s = 0; slot.page >= 0 && s < args.side_count; ++s) {
        const AppendSide& side = args.sides[s];
        const int64_t head_bytes = side.dim * float_bytes(side.cache.type);
        if (side.is_copy() && side.source.strides[1] == head_bytes && side.cache.strides[2] == head_bytes) {
          copy_to_slot(side, side.source(row), side.cache(slot.page, slot.offset), args.heads * head_bytes);
          continue;
        }
        for (int head = 0; head < args.heads; ++head) {
          append_head(side, side.source(row, head), side.cache(slot.page, slot.offset, head), head);
        }
      }
    }
  });
}

struct Move {
  Slot from, to;
};

template <class Visit>
SPECOPS_FORCE_INLINE void for_each_run(const CacheBytes& cache, Visit visit) {
  for (int64_t j = 0; j < cache.counts[1]; ++j) {
    for (int64_t i = 0; i < cache.counts[0]; ++i) visit(i * cache.strides[0] + j * cache.strides[1]);
  }
}

void kv_compact(const KvCompact& args, const CacheBytes* caches, int64_t count) {
  // Pages are looked up once for all caches. A request's moves stay in order: each frees the place of a later one.
  std::vector<Move> moves;
  std::vector<size_t> group_ends;
  constexpr size_t kGroupMoves = 32;
  for (int64_t request = 0; request < args.requests; ++request) {
    const int64_t prefix = args.prefix(request);
    for (int64_t k = 0; prefix >= 0 && k < args.lengths(request); ++k) {
      const int64_t node = args.path(request, k);
      if (node != k) moves.push_back({args.table.find(request, prefix, node), args.table.find(request, prefix, k)});
    }
    const size_t pending = moves.size() - (group_ends.empty() ? 0 : group_ends.back());
    if (pending >= (request + 1 == args.requests ? 1 : kGroupMoves)) group_ends.push_back(moves.size());
  }
  int64_t bytes = 0;
  for (int64_t i = 0; i < count; ++i) bytes += int64_t(caches[i].run) * caches[i].counts[0] * caches[i].counts[1];
  const int64_t groups = int64_t(group_ends.size());
  for_each_task(count * groups, bytes * int64_t(moves.size()) > kBytesWorthThreads, [&](int64_t task) {
    const CacheBytes cache = caches[task / groups];
    const int64_t group = task % groups;
    for (size_t m = group ? group_ends[group - 1] : 0; m < group_ends[group]; ++m) {
      char *from = cache.at(moves[m].from), *to = cache.at(moves[m].to);
      for_each_run(cache, [&](int64_t at) { copy_run(to + at, from + at, cache.run, [](int64_t) {}); });
    }
  });
}

}  // namespace
}  // namespace specops::SPECOPS_ISA

template <specops::Isa>
void specops::kv_append_cpu(const KvAppend& args) {
  SPECOPS_ISA::kv_append(args);
}
template void specops::kv_append_cpu<specops::Isa::SPECOPS_ISA>(const KvAppend&);

template <specops::Isa>
void specops::kv_compact_cpu(const KvCompact& args, const CacheBytes* caches, int64_t count) {
  SPECOPS_ISA::kv_compact(args, caches, count);
}
template void specops::kv_compact_cpu<specops::Isa::SPECOPS_ISA>(const KvCompact&, const CacheBytes*, int64_t);
