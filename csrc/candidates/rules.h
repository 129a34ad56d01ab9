// The three ops, written once for all devices. A `Worker` is a CPU thread or a GPU block. It has these, each of which
// ends only when all its effects can be seen:
//
//   each(count, body)                 body(i), in any order
//   each(rows, columns, body)         body(row, column), likewise
//   top_down(count, parent_of, body)  body(i), after the body of its parent; parent_of(i) is below i
//   in_order(count, test, body)       body(i, how many before i passed) for each i that passes; gives how many did
//   lower_keys(keys, count, parent_of, own)
//                                     keys[i] is the least own(node, parent) among i and its ancestors, 0 left out
//   count_over(keys, count, key)      how many keys are above `key`
//   edge_of_best(keys, count, k)      a key that at least k reach and at most k pass; k is from 1 to count
//
// and for use inside a body: claim(slot, key), which fills an empty slot and gives its key, and raise(word, value).
#pragma once

#include "candidates/candidates.h"
#include "sampling/sampler.h"

namespace specops {

// Keys sort as scores do. 0 is a node that is never kept, and a root outranks every score.
constexpr uint32_t kRootKey = ~0u;

SPECOPS_INLINE uint32_t key_of(float score) { return score > -INFINITY ? order_key(score) : 0; }

// Keeps the keys above `key`, and the first `ties` that equal it.
struct Cut {
  uint32_t key = 0;
  int ties = 0;
};

template <class Worker>
SPECOPS_RULE Cut cut_for(Worker& worker, const uint32_t* keys, int count, int64_t wanted) {
  if (wanted >= count) return {};
  const uint32_t key = worker.edge_of_best(keys, count, int(wanted));
  return {key, key ? int(wanted) - worker.count_over(keys, count, key) : 0};
}

// Calls `keep(i, place)` for the keys that the cut keeps, in their order, and gives their number. It uses up the cut's
// ties, and zeroes the keys that tie in vain.
template <class Worker, class Keep>
SPECOPS_RULE int keep_by(Worker& worker, Cut& cut, uint32_t* keys, int count, Keep keep) {
  const uint32_t edge = cut.key;
  const int ties = edge ? worker.count_over(keys, count, edge - 1) - worker.count_over(keys, count, edge) : 0;
  if (ties > cut.ties) {
    worker.in_order(
        count, [=](int i) { return keys[i] == edge; },
        [&](int i, int before) { keys[i] = before < cut.ties ? edge : 0; });
  }
  cut.ties -= ties;
  return worker.in_order(count, [=](int i) { return keys[i] >= greater(edge, 1u); }, keep);
}

// -2 for an invalid one, which only a GPU can meet in a node that matters.
SPECOPS_INLINE int parent_in(const Candidates& from, int64_t request, int node) {
  const int64_t parent = from.parents(request, node);
  return parent >= -1 && parent < node ? int(parent) : -2;
}

SPECOPS_INLINE int place_among(const int32_t* rising, int count, int value) {
  int low = 0;
  while (low < count) {
    const int middle = (low + count) / 2;
    rising[middle] < value ? low = middle + 1 : count = middle;
  }
  return low;
}

// tree_select's first phase. A key never exceeds its parent's, and ties go to the lower index, so the best form a tree.
template <class Worker>
SPECOPS_RULE void serve(const TreeSelect& args, Worker& worker, int64_t request, uint32_t* keys) {
  const Candidates from = args.from;  // a copy, which no store can alias
  const uint32_t root = key_of(from.scores(request, 0));
  const auto parent_of = [&](int node) { return parent_in(from, request, node); };
  worker.lower_keys(keys, from.count, parent_of, [&](int node, int parent) {
    const uint32_t own = lesser(parent == 0 ? root : kRootKey, key_of(from.scores(request, node)));
    return !root || parent < -1 ? 0 : node ? own : kRootKey;
  });
  uint32_t* kept_keys = args.kept_keys + request * args.max_nodes;
  int32_t* kept_nodes = args.kept_nodes + request * args.max_nodes;
  Cut cut = cut_for(worker, keys, from.count, args.max_nodes);
  const int kept = keep_by(worker, cut, keys, from.count,
                           [&](int node, int place) { kept_keys[place] = keys[node], kept_nodes[place] = node; });
  worker.each(args.max_nodes - kept, [&](int i) { kept_keys[kept + i] = 0; });
}

// The batch's cut as it stands at a request, that request's first packed row, and the rows in all.
struct BudgetShare {
  Cut cut;
  int offset, total;
};

// Each worker finds this for itself, which costs less than one more launch. There are `width` keys a request.
template <class Worker>
SPECOPS_RULE BudgetShare share_of_budget(Worker& worker, const uint32_t* keys, int64_t requests, int width,
                                         int64_t budget, int64_t request) {
  const int entries = int(requests * width);
  const auto over = [&](int64_t end, uint32_t key) { return worker.count_over(keys, int(end * width), key); };
  const int64_t wanted = budget ? budget + over(requests, kRootKey - 1) : entries;
  Cut cut = cut_for(worker, keys, entries, wanted);
  const int total = cut.key ? int(wanted) : over(requests, 0);
  int offset = over(request, cut.key);
  if (cut.key) {
    const int earlier_ties = over(request, cut.key - 1) - offset;
    offset += lesser(earlier_ties, cut.ties), cut.ties -= earlier_ties;
  }
  return {cut, offset, total};
}

// tree_select's second phase, for some of the requests. Others read `kept_keys` too, so it changes only its own copy.
template <class Worker>
SPECOPS_RULE void pack(const TreeSelect& args, Worker& worker, int64_t begin, int64_t end, uint32_t* keys) {
  const int width = args.max_nodes;
  const BudgetShare share = share_of_budget(worker, args.kept_keys, args.requests, width, args.budget, begin);
  Cut cut = share.cut;
  int offset = share.offset;
  for (int64_t request = begin; request < end; ++request) {
    const int32_t* nodes = args.kept_nodes + request * width;
    worker.each(width, [&](int i) { keys[i] = args.kept_keys[request * width + i]; });
    int32_t* source = args.source + offset;
    const int kept = keep_by(worker, cut, keys, width, [&](int i, int place) { source[place] = nodes[i]; });
    worker.each(width, [&](int place) {
      if (place < kept) {
        const int parent = parent_in(args.from, request, source[place]);
        args.parents[offset + place] = parent < 0 ? -1 : place_among(source, place, parent);
        args.tokens[offset + place] = args.from.tokens(request, source[place]);
      }
      const int64_t row = request * width + place;
      if (row >= share.total) args.tokens[row] = args.parents[row] = args.source[row] = 0;
      if (place == 0) args.cu_nodes[request + 1] = offset + kept;
    });
    offset += kept;
  }
  worker.each(begin == 0, [&](int) { args.cu_nodes[0] = 0; });
}

template <class Worker>
SPECOPS_RULE void serve(const TreeGrow& args, Worker& worker, int64_t request, uint32_t* keys) {
  const Candidates from = args.from;
  const NewCandidates grown = args.grown;
  const int read = args.read_count, children = args.level * args.k;
  worker.each(from.count, [&](int node) {
    const int parent = greater(-1, parent_in(from, request, node));
    grown.set(request, node, from.scores(request, node), from.tokens(request, node), parent);
  });
  worker.each(children, [&](int child) {
    const int node = from.count + child, origin = child / args.k;
    const int64_t parent = args.read(request, read - args.level + origin), row = request * args.level + origin;
    const int64_t token = args.child_tokens(row, child % args.k);
    const bool hangs = parent >= 0 && parent < from.count && token >= 0;
    const float score = hangs ? from.scores(request, parent) + args.child_logprobs(row, child % args.k) : -INFINITY;
    keys[child] = key_of(score);
    grown.set(request, node, keys[child] ? score : -INFINITY, keys[child] ? token : -1, keys[child] ? parent : -1);
  });

  int32_t* new_read = args.new_read + request * (read + args.width);
  Cut cut = args.width ? cut_for(worker, keys, children, args.width) : Cut{kRootKey, 0};
  const int chosen =
      keep_by(worker, cut, keys, children, [&](int child, int place) { new_read[read + place] = from.count + child; });
  const int old_words = int(ceil_div(read, 32)), words = int(ceil_div(read + args.width, 32));
  worker.each(read + args.width, [&](int slot) {
    const int place = slot - read;
    if (place < 0) {
      const int64_t node = args.read(request, slot);
      return void(new_read[slot] = node >= 0 && node < from.count ? int32_t(node) : -1);
    }
    // A row without a node still holds a real token and sees itself, so that the drafter's pass stays finite.
    const bool live = place < chosen;
    const int child = live ? new_read[slot] - from.count : 0;
    const int64_t origin = request * args.level + child / args.k, row = request * args.width + place;
    if (!live) new_read[slot] = -1;
    args.origins[row] = int32_t(origin);
    args.level_tokens[row] = live ? args.child_tokens(origin, child % args.k) : 0;
    for (int word = 0; word < words; ++word) {
      const uint32_t inherited = live && word < old_words ? uint32_t(args.mask(origin, word)) : 0;
      args.new_mask[row * words + word] = inherited | uint32_t(word == slot / 32) << slot % 32;
    }
  });
}

// Both inputs of tree_merge, as one list.
struct Joined {
  const TreeMerge& args;
  int64_t request;

  SPECOPS_INLINE float score(int node) const {
    const int at = node - args.first.count;
    if (at < 0) return args.first.scores(request, node);
    if (!args.length) return args.second.scores(request, at);
    return load_float(args.sequence_scores(request, at / args.length, at % args.length), args.sequence_scores.type, 0);
  }

  SPECOPS_INLINE int64_t token(int node) const {
    const int at = node - args.first.count;
    if (at < 0) return args.first.tokens(request, node);
    return args.length ? args.second.tokens(request, at / args.length, at % args.length)
                       : args.second.tokens(request, at);
  }

  SPECOPS_INLINE int parent(int node) const {
    const int at = node - args.first.count;
    if (at < 0) return parent_in(args.first, request, node);
    if (args.length) return at % args.length ? node - 1 : 0;
    const int parent = parent_in(args.second, request, at);
    return parent < 0 ? parent : parent + args.first.count;
  }

  SPECOPS_INLINE bool is_live(int node) const {
    return score(node) > -INFINITY && token(node) >= 0 && token(node) < kMaxVocabulary;
  }
};

// A path is named by its slot in a hash table of (the parent's slot, token). Which slot that is may depend on a race;
// which nodes share one does not.
template <class Worker>
SPECOPS_RULE void serve(const TreeMerge& args, Worker& worker, int64_t request, uint32_t* scratch) {
  const Joined nodes{args, request};
  const int count = args.merged.count;
  uint64_t* table = reinterpret_cast<uint64_t*>(scratch);
  uint32_t *earliest = scratch + 2 * args.slots, *best = earliest + args.slots;  // ~node and key, so that both rise
  int32_t *slots = reinterpret_cast<int32_t*>(best + args.slots), *places = slots + count;
  worker.each(args.slots, [&](int slot) { table[slot] = earliest[slot] = best[slot] = 0; });
  // The levels come one after another, so they find each node's parent and token in the scratch.
  const bool has_root = nodes.is_live(0);
  worker.each(count, [&](int node) {
    places[node] = nodes.parent(node), slots[node] = has_root && nodes.is_live(node) ? int(nodes.token(node)) : -1;
  });
  worker.top_down(
      count, [&](int node) { return places[node]; },
      [&](int node) {
        const int parent = places[node], token = slots[node], above = parent < 0 ? -1 : slots[parent];
        slots[node] = -1;
        if (token < 0 || (parent != -1 && above < 0)) return;
        const uint64_t name = uint64_t(above + 2) << 32 | uint64_t(token);
        int slot = int(name * 0x9e3779b97f4a7c15ull >> 40) & (args.slots - 1);
        while (worker.claim(table + slot, name) != name) slot = (slot + 1) & (args.slots - 1);
        slots[node] = slot;
      });
  worker.each(count, [&](int node) {
    const int slot = slots[node];
    if (slot >= 0) worker.raise(earliest + slot, ~uint32_t(node)), worker.raise(best + slot, key_of(nodes.score(node)));
  });
  const auto first_of = [&](int node) { return int(~earliest[slots[node]]); };
  const auto is_first = [&](int node) { return slots[node] >= 0 && first_of(node) == node; };
  const int kept = worker.in_order(count, is_first, [&](int node, int place) { places[node] = place; });
  worker.each(count, [&](int node) {
    args.places[request * count + node] = slots[node] < 0 ? -1 : places[first_of(node)];
    if (node >= kept) args.merged.set(request, node, -INFINITY, -1, -1);
    if (!is_first(node)) return;
    const int parent = nodes.parent(node);
    args.merged.set(request, places[node], from_order_key(best[slots[node]]), nodes.token(node),
                    parent < 0 ? -1 : places[first_of(parent)]);
  });
}

}  // namespace specops
