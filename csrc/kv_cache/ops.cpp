#include <algorithm>

#include "common/batch_checks.h"
#include "common/call.h"
#include "kv_cache/kv_cache.h"

namespace specops {
namespace {

constexpr int64_t kMaxHeads = 4096, kMaxDim = 1 << 16;
constexpr int64_t kMaxSlotBytes = 1 << 26;

struct KvAppendOp : Call {
  static constexpr const char* kName = "kv_append";
  using Call::Call;

  Tensor k = tensor("k");                       // [T, Hkv, D]
  Tensor v = optional_tensor("v");              // [T, Hkv, Dv]
  Tensor k_cache = tensor("k_cache");           // [pages, page_size, Hkv, D]
  Tensor v_cache = optional_tensor("v_cache");  // [pages, page_size, Hkv, Dv]
  Tensor block_table = tensor("block_table");   // [B, max_pages]
  Tensor prefix_lens = tensor("prefix_lens");   // [B]
  Tensor cu_nodes = tensor("cu_nodes");         // [B + 1]
  Tensor k_scale = optional_tensor("k_scale");  // [], [1] or [Hkv]
  Tensor v_scale = optional_tensor("v_scale");
  KvAppend args{};

  void add_side(const Tensor& source, const Tensor& cache, const Tensor& scale) {
    source.is_float().has_contiguous_rows().has_size_between(2, "values a head", 1, kMaxDim);
    cache.is_writable();
    args.sides[args.side_count++] = {source.rows(), cache.rows(), scale_of(scale, args.heads), int(source.size(2))};
  }

  void check() {
    k.has_shape({{"T"}, {"Hkv"}, {"D"}}).has_size_between(1, "heads", 1, kMaxHeads);
    const Dim heads{"Hkv", args.heads = int(k.size(1))};
    check_kv_cache(k_cache, {"pages"}, {"page_size"}, heads, {"D", k.size(2)});
    add_side(k, k_cache, k_scale);
    if (bool(v) != bool(v_cache)) refuse(op, "v and v_cache must be given together, got only ", v ? "v" : "v_cache");
    if (v) {
      v.has_shape({{"T", k.size(0)}, heads, {"Dv"}});
      check_kv_cache(v_cache, {"pages", k_cache.size(0)}, {"page_size", k_cache.size(1)}, heads, {"Dv", v.size(2)});
      add_side(v, v_cache, v_scale);
    } else if (v_scale) {
      v_scale.refuse("must be None when v is, got a tensor");
    }
    args.batch = batch_of(cu_nodes, k);
    args.table = page_table_of(block_table, prefix_lens, k_cache, args.batch.requests);
    if (ValueChecks values(op, device); values.wanted()) check_values(values);
  }

  void check_values(ValueChecks& values) const {
    const Batch batch = values.batch(args.batch, cu_nodes);
    const PageTable table = values.table(args.table, block_table, prefix_lens);
    for (int64_t request = 0; request < batch.requests; ++request) {
      const int64_t prefix = table.prefix_lens(request);
      if (prefix >= 0) values.check_positions(table, request, prefix, 0, batch.span(request).count);
    }
  }

  void run() {
    if (!on_gpu()) return with_isa([&](auto isa) { kv_append_cpu<isa()>(args); });
    const GpuScope gpu(op, device);
    if constexpr (kHasCuda) kv_append_cuda(args, gpu.stream);
  }
};

struct Axis {
  int64_t count, stride;
};

// Splits a cache until each part has at most two strided axes around its contiguous run.
void add_parts(CacheBytes part, const Axis* axes, int64_t count, std::vector<CacheBytes>& parts) {
  if (count > 2) {
    const Axis outer = axes[count - 1];
    for (int64_t i = 0; i < outer.count; ++i, part.data += outer.stride) add_parts(part, axes, count - 1, parts);
    return;
  }
  uint64_t alignment = 16 | part.run | reinterpret_cast<uintptr_t>(part.data) | part.page_stride | part.offset_stride;
  for (int64_t i = 0; i < count; ++i) {
    part.counts[i] = uint32_t(axes[i].count);
    alignment |= part.strides[i] = axes[i].stride;
  }
  part.unit = uint32_t(alignment & -alignment);
  parts.push_back(part);
}

void describe_cache(const Tensor& cache, std::vector<Axis>& axes, std::vector<CacheBytes>& parts) {
  const int64_t element = cache.element_bytes();
  int64_t slot_bytes = element;
  axes.assign(1, {element, 1});
  for (int64_t dim = 2; dim < cache.dims(); ++dim) {
    slot_bytes *= cache.size(dim);
    if (cache.size(dim) > 1) axes.push_back({cache.size(dim), cache.stride(dim) * element});
  }
  if (slot_bytes > kMaxSlotBytes) cache.refuse("must have at most ", kMaxSlotBytes, " bytes a slot, got ", slot_bytes);
  if (slot_bytes == 0) return;
  // Bytes move in any order, so axes are sorted by stride and joined wherever one continues another.
  std::sort(axes.begin() + 1, axes.end(), [](Axis a, Axis b) { return a.stride < b.stride; });
  size_t last = 0;
  for (size_t i = 1; i < axes.size(); ++i) {
    if (axes[i].stride == axes[last].count * axes[last].stride) {
      axes[last].count *= axes[i].count;
    } else {
      axes[++last] = axes[i];
    }
  }
  const CacheBytes whole{
      cache.data(), cache.stride(0) * element, cache.stride(1) * element, {0, 0}, {1, 1}, uint32_t(axes[0].count), 1};
  add_parts(whole, axes.data() + 1, int64_t(last), parts);
}

struct KvCompactOp : Call {
  static constexpr const char* kName = "kv_compact";
  using Call::Call;

  std::vector<Tensor> caches = tensor_list("caches");  // each [pages, page_size, ...]
  Tensor block_table = tensor("block_table");          // [B, max_pages]
  Tensor prefix_lens = tensor("prefix_lens");          // [B]
  Tensor path = tensor("path");                        // [B, max_len]
  Tensor lengths = tensor("lengths");                  // [B]
  Tensor chain = optional_tensor("chain");             // [B]
  KvCompact args{};
  std::vector<CacheBytes> parts;

  void check() {
    if (caches.empty()) refuse(op, "caches must hold at least one tensor, got none");
    std::vector<Axis> axes;
    parts.reserve(caches.size());
    for (const Tensor& cache : caches) {
      if (cache.dims() < 2 || cache.size(0) != caches[0].size(0) || cache.size(1) != caches[0].size(1)) {
        cache.refuse("must have shape [pages, page_size, ...], both as in caches[0], got ", cache.shape());
      }
      describe_cache(cache.is_writable(), axes, parts);
    }
    check_distinct(caches, "cache");  // the usual fault is to pass MLA's V, a slice of K, beside K
    path.has_shape({{"B"}, {"max_len"}}).is_index().has_size_between(0, "requests", 0, kMaxCount);
    lengths.has_shape({{"B", path.size(0)}}).is_index();
    args = {page_table_of(block_table, prefix_lens, caches[0], path.size(0)),
            path.indices(),
            lengths.indices(),
            path.size(0),
            path.size(1),
            chain.has_shape({{"B", path.size(0)}}).is_flag().flags()};
    if (ValueChecks values(op, device); values.wanted()) check_values(values);
  }

  void check_values(ValueChecks& values) const {
    const PageTable table = values.table(args.table, block_table, prefix_lens);
    const Indices nodes = values.on_host(path), counts = values.on_host(lengths);
    const Flags is_chain = values.readable(chain).flags();
    for (int64_t request = 0; request < args.requests; ++request) {
      const int64_t prefix = table.prefix_lens(request), length = counts(request);
      if (prefix < 0 || is_chain(request)) continue;
      if (length < 0 || length > args.max_len) {
        refuse(op, "lengths[", request, "] must be from 0 to max_len=", args.max_len, ", got ", length);
      }
      values.check_positions(table, request, prefix, 0, length);
      for (int64_t k = 0, previous = -1; k < length; previous = nodes(request, k++)) {
        const int64_t node = nodes(request, k);
        if (node <= previous || node > kMaxCount) {
          refuse(op, "path must hold node indices that rise strictly, got ", node, " at [", request, ", ", k, "]");
        }
        values.check_positions(table, request, prefix, node, node + 1);
      }
    }
  }

  void run() {
    const int64_t count = int64_t(parts.size());
    if (!on_gpu()) return with_isa([&](auto isa) { kv_compact_cpu<isa()>(args, parts.data(), count); });
    const GpuScope gpu(op, device);
    if constexpr (kHasCuda) kv_compact_cuda(args, parts.data(), count, gpu.stream);
  }
};

const Define<KvAppendOp> kv_append(
    "Tensor k, Tensor? v, Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor block_table, Tensor prefix_lens, "
    "Tensor cu_nodes, *, Tensor? k_scale=None, Tensor? v_scale=None",
    "()");

const Define<KvCompactOp> kv_compact(
    "Tensor(a!)[] caches, Tensor block_table, Tensor prefix_lens, Tensor path, Tensor lengths, *, Tensor? chain=None",
    "()");

}  // namespace
}  // namespace specops
