// tree_mask: each node's ancestors as bits, and its depth.
#pragma once

#include "common/isa.h"
#include "common/views.h"

namespace specops {

struct TreeMask {
  Indices parents;
  Batch batch;
  int max_nodes;
  int words;
  uint32_t* mask;
  int32_t* depth;
};

template <Isa>
void tree_mask_cpu(const TreeMask& args);
void tree_mask_cuda(const TreeMask& args, void* stream);

// Fills one row by climbing to the prefix. It needs no other row's result, and holds for any values at all.
SPECOPS_INLINE void climb_row(const TreeMask& args, int64_t row) {
  uint32_t* mask = args.mask + row * args.words;
  for (int word = 0; word < args.words; ++word) mask[word] = 0;
  const int64_t request = args.batch.owner(row);
  if (request == args.batch.requests) {
    args.depth[row] = 0;
    return;
  }
  const Span span = args.batch.span(request);
  int64_t node = row - span.begin;
  bool valid = node >= 0 && node < lesser<int64_t>(span.count, args.max_nodes);
  int depth = -1;
  for (uint32_t bits = 0; valid && node >= 0; ++depth) {
    const int64_t parent = args.parents(span.begin + node);
    valid = parent >= -1 && parent < node;
    bits |= 1u << (node & 31);
    if (parent >> 5 != node >> 5) {  // ancestors only fall, so this word is finished
      mask[node >> 5] = bits;
      bits = 0;
    }
    node = parent;
  }
  for (int word = 0; !valid && word < args.words; ++word) mask[word] = 0;
  args.depth[row] = valid ? depth : -1;
}

}  // namespace specops
