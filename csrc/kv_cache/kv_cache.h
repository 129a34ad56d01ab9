// kv_append writes a tree's keys and values into a paged cache; kv_compact keeps the accepted path.
#pragma once

#include "common/isa.h"
#include "common/views.h"

namespace specops {

// The keys, or the values.
struct AppendSide {
  FloatRows source;  // (row, head)
  FloatRows cache;   // (page, offset, head)
  Scalars scale;
  int dim;

  SPECOPS_INLINE bool is_copy() const { return source.type == cache.type && !scale; }
};

struct KvAppend {
  AppendSide sides[2];
  int side_count;
  int heads;
  Batch batch;
  PageTable table;

  // No page for padding, nor for a row that bad values would send out of bounds.
  SPECOPS_INLINE Slot slot_of(int64_t row) const {
    const int64_t request = batch.owner(row);
    if (request == batch.requests) return {};
    const int64_t prefix = table.prefix_lens(request);
    const Span span = batch.span(request);
    return prefix < 0 || !span.valid ? Slot{} : table.find(request, prefix, row - span.begin);
  }
};

// One cache as bytes: a slot is `counts[0] * counts[1]` runs of contiguous bytes.
struct CacheBytes {
  char* data;
  int64_t page_stride, offset_stride;
  int64_t strides[2];
  uint32_t counts[2];
  uint32_t run;
  uint32_t unit;  // the widest load, up to 16 bytes, to which every run is aligned

  SPECOPS_INLINE char* at(Slot slot) const { return data + slot.page * page_stride + slot.offset * offset_stride; }
};

struct KvCompact {
  PageTable table;
  Indices path, lengths;
  int64_t requests;
  int64_t max_len;
  Flags chain{};

  // Negative if nothing of the request moves.
  SPECOPS_INLINE int64_t prefix(int64_t request) const { return chain(request) ? -1 : table.prefix_lens(request); }
};

template <Isa>
void kv_append_cpu(const KvAppend& args);
void kv_append_cuda(const KvAppend& args, void* stream);

template <Isa>
void kv_compact_cpu(const KvCompact& args, const CacheBytes* caches, int64_t count);
void kv_compact_cuda(const KvCompact& args, const CacheBytes* caches, int64_t count, void* stream);

}  // namespace specops
