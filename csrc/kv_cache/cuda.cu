#include "common/groups.cuh"
#include "kv_cache/kv_cache.h"

namespace specops {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerSm = 4;  // left to itself, ptxas spills to fit more

// One block for each row and side; one thread for each eight values.
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) kv_append_kernel(const __grid_constant__ KvAppend args) {
  const int64_t row = blockIdx.x;
  const Slot slot = args.slot_of(row);
  if (slot.page < 0) return;
  const AppendSide& side = args.sides[blockIdx.y];
  const int groups = int(ceil_div(side.dim, kGroup)), bytes = float_bytes(side.cache.type);
  for (int item = threadIdx.x; item < args.heads * groups; item += kThreads) {
    const int head = item / groups, first = item % groups * kGroup;
    const char* from = side.source(row, head);
    char* to = side.cache(slot.page, slot.offset, head);
    if (!side.is_copy()) {
      float values[kGroup];
      load_group(from, side.source.type, side.dim, first, 0).decode(side.source.type, values);
      const float scale = side.scale.get(head, 1);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) values[i] /= scale;
      store_group(to, side.cache.type, side.dim, first, values);
    } else if (aligned_to(from, 16) && aligned_to(to, 16) && first + kGroup <= side.dim) {
      for (int at = first * bytes / 16; at < (first + kGroup) * bytes / 16; ++at) {
        reinterpret_cast<uint4*>(to)[at] = reinterpret_cast<const uint4*>(from)[at];
      }
    } else {
      for (int at = first * bytes / 2; at < lesser(first + kGroup, side.dim) * bytes / 2; ++at) {
        reinterpret_cast<uint16_t*>(to)[at] = reinterpret_cast<const uint16_t*>(from)[at];
      }
    }
  }
}

// The caches travel as kernel parameters, so a captured graph needs no table in memory.
constexpr int kCachesPerLaunch = 64;
struct CacheList {
  CacheBytes caches[kCachesPerLaunch];
};
static_assert(sizeof(CacheList) + sizeof(KvCompact) <= 4096, "the limit on kernel parameters");

__host__ __device__ uint32_t units_in_slot(const CacheBytes& cache) {
  return cache.run / cache.unit * cache.counts[0] * cache.counts[1];
}

// A thread owns the same bytes of every slot and goes up the path. As path[k] >= k, it has read a slot before it
// overwrites it, and no other thread touches those bytes.
template <class Unit>
__device__ void move_units(const KvCompact& args, const CacheBytes& cache, int64_t request, int64_t at) {
  constexpr int kInFlight = 4;
  const int64_t prefix = args.prefix(request), length = lesser(args.lengths(request), args.max_len);
  for (int64_t first = 0; prefix >= 0 && first < length; first += kInFlight) {
    Unit values[kInFlight] = {};
    Unit* targets[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t k = first + i, node = k < length ? args.path(request, k) : k;
      if (node == k) continue;
      const Slot from = args.table.find(request, prefix, node), to = args.table.find(request, prefix, k);
      if (from.page < 0 || to.page < 0) continue;
      values[i] = *reinterpret_cast<const Unit*>(cache.at(from) + at);
      targets[i] = reinterpret_cast<Unit*>(cache.at(to) + at);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (targets[i]) *targets[i] = values[i];
    }
  }
}

// Grid: requests, caches, pieces of a slot.
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    kv_compact_kernel(const __grid_constant__ KvCompact args, const __grid_constant__ CacheList list) {
  const CacheBytes& cache = list.caches[blockIdx.y];
  const uint32_t per_run = cache.run / cache.unit, units = units_in_slot(cache);
  for (uint32_t unit = blockIdx.z * kThreads + threadIdx.x; unit < units; unit += gridDim.z * kThreads) {
    const uint32_t run = unit / per_run;
    const int64_t at = unit % per_run * cache.unit + run % cache.counts[0] * cache.strides[0] +
                       run / cache.counts[0] * cache.strides[1];
    if (cache.unit == 16) move_units<uint4>(args, cache, blockIdx.x, at);
    if (cache.unit == 8) move_units<uint2>(args, cache, blockIdx.x, at);
    if (cache.unit == 4) move_units<uint32_t>(args, cache, blockIdx.x, at);
    if (cache.unit == 2) move_units<uint16_t>(args, cache, blockIdx.x, at);
    if (cache.unit == 1) move_units<uint8_t>(args, cache, blockIdx.x, at);
  }
}

}  // namespace

void kv_append_cuda(const KvAppend& args, void* stream) {
  Launch{"kv_append", dim3(unsigned(args.batch.rows), args.side_count), kThreads, stream}(kv_append_kernel, args);
}

void kv_compact_cuda(const KvCompact& args, const CacheBytes* caches, int64_t count, void* stream) {
  constexpr int64_t kMaxPieces = 16;
  for (int64_t first = 0; first < count; first += kCachesPerLaunch) {
    const int64_t size = lesser<int64_t>(kCachesPerLaunch, count - first);
    CacheList list{};
    int64_t pieces = 1;
    for (int64_t i = 0; i < size; ++i) {
      list.caches[i] = caches[first + i];
      pieces = greater(pieces, ceil_div(units_in_slot(list.caches[i]), kThreads));
    }
    const dim3 grid(unsigned(args.requests), unsigned(size), unsigned(lesser(pieces, kMaxPieces)));
    Launch{"kv_compact", grid, kThreads, stream}(kv_compact_kernel, args, list);
  }
}

}  // namespace specops
