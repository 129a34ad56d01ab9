// A thread's part of a row of logits, in shared memory, with the grammar and the edits applied. If the block has room,
// the row is read once and held there. If not, it streams through a ring, once for each pass.
//
// A thread takes a group of eight columns in each round. Only that thread touches them, so nothing needs a barrier.
#pragma once

#include "sampling/edits.cuh"

namespace specops {

// What an op can do to a row besides `allowed`.
enum class Extra { none, edits, token_ids };

// The shared memory that follows a kernel's own: the edits, if the call has any, and then a slot for each round.
struct Slicing {
  static constexpr int kRingSlots = 4;
  // A slot has 16 bytes of each thread's group, then 16 more for float32, then each group's word of `allowed`.
  static constexpr int kHighHalves = kTeamThreads * 16, kMaskWords = 2 * kHighHalves;

  Slicing() = default;

  Slicing(const Sampler& sampler, int team_size, int kernel_bytes, int most_bytes) {
    const FloatRows& logits = sampler.logits;
    const bool aligned = reinterpret_cast<uintptr_t>(logits.data) % 16 == 0 && logits.strides[0] % 16 == 0;
    copied_columns = aligned ? sampler.columns / kGroup * kGroup : 0;
    rewrites = copied_columns < sampler.columns || sampler.allowed || sampler.token_ids || sampler.has_edits();
    has_mask_words = sampler.allowed && !sampler.token_ids;
    logit_bytes = float_bytes(logits.type);
    has_halves = !rewrites && logit_bytes == 2;
    edits_offset = kernel_bytes;
    slots_offset = kernel_bytes + (sampler.has_edits() ? int(sizeof(GpuEdits)) : 0);
    slot_bytes = kTeamThreads * (kGroup * (has_halves ? 2 : 4) + 4 * has_mask_words);
    const int rounds = int(ceil_div(sampler.columns, team_size * kTeamThreads * kGroup));
    holds = rounds <= greater(kRingSlots, (most_bytes - slots_offset) / slot_bytes);
    holds_bfloat16 = holds && has_halves && logits.type == Dtype::bfloat16;
    slot_mask = holds ? ~0 : kRingSlots - 1;
    bytes = slots_offset + (holds ? rounds : kRingSlots) * slot_bytes;
  }

  int edits_offset, slots_offset, slot_bytes, slot_mask, bytes;
  unsigned logit_bytes;
  int copied_columns;  // those that whole, aligned groups cover
  bool rewrites;       // a group is changed after it arrives
  bool has_halves;     // the passes read 16-bit values
  bool has_mask_words, holds, holds_bfloat16;
};

template <Extra kExtra>
class RowSlice {
 public:
  __device__ RowSlice(const Sampler& sampler, const Slicing& slicing) : sampler_(sampler), slicing_(slicing) {}

  // This thread's first column, and the distance between its groups. Warps take turns among the blocks, as likely
  // tokens crowd at low ids.
  __device__ __forceinline__ static int start() {
    return ((threadIdx.x / kWarp * Team::size() + Team::rank()) * kWarp + threadIdx.x % kWarp) * kGroup;
  }
  __device__ __forceinline__ static int step() { return Team::size() * kTeamThreads * kGroup; }

  // A type that every logit of the open row fits exactly.
  __device__ Dtype precision() const { return is_edited() ? Dtype::float32 : sampler_.logits.type; }

  // By the whole block. `meanwhile` runs while the row is on its way.
  template <class Work>
  __device__ __forceinline__ void open(const Place& place, Work meanwhile) {
    row_ = int(place.row), logits_ = sampler_.logits(place.row);
    if constexpr (kExtra == Extra::edits) is_edited_ = sampler_.has_edits() && edits().open(sampler_, place);
    if (slicing_.holds && slicing_.rewrites) {
      fill(*this, 0);
    } else if (slicing_.holds) {
#pragma unroll 1
      for (int first = start(), slot = 0; first < sampler_.columns; first += step()) copy(first, slot++);
    }
    ptx::commit_copies();
    meanwhile();
    ptx::wait_for_copies<0>();
  }

  // -1 for a column that has none.
  __device__ __forceinline__ int token(int column) const {
    if (!has_token_ids()) return column;
    const int64_t token = column < sampler_.columns ? sampler_.token_ids(column) : -1;
    return sampler_.is_token(token) ? int(token) : -1;
  }

  // Of any column, so it is read again from global memory.
  __device__ __forceinline__ float logit(int column) const {
    if (!is_allowed(column)) return -INFINITY;
    const float logit = load_float(logits_, sampler_.logits.type, column);
    return is_edited() ? edited(*this, column, logit) : logit;
  }

  // Calls `use(first column, logits)` for each of this thread's groups.
  template <class Use>
  __device__ __forceinline__ void scan(Use use) const {
    Values logits;
    if (slicing_.holds_bfloat16) {  // the usual case, without the four branches a round of `read`
      const uint4* group = &own<uint4>(0);
#pragma unroll 1
      for (int first = start(); first < sampler_.columns; first += step(), group += kTeamThreads) {
        RawGroup{*group, {}, true}.decode(Dtype::bfloat16, logits);
        use(first, logits);
      }
      return;
    }
#pragma unroll 1
    for (int first = start(), round = 0; first < sampler_.columns; first += step(), ++round) {
      read(round, first, logits);
      use(first, logits);
    }
  }

  // A pass reads each of this thread's rounds, in order.
  __device__ __forceinline__ void read(int round, int first, Values& logits) const {
    if (!slicing_.holds && (round == 0 || slicing_.rewrites)) {
      fill(*this, round);
    } else if (!slicing_.holds) {
      if (const int ahead = first + kAhead * step(); ahead < sampler_.columns) copy(ahead, slot_of(round + kAhead));
      ptx::commit_copies();
      ptx::wait_for_copies<kAhead>();
    }
    stored(slot_of(round), slicing_.has_halves).decode(sampler_.logits.type, logits);
  }

 private:
  static constexpr int kAhead = Slicing::kRingSlots - 1;

  __device__ int slot_of(int round) const { return round & slicing_.slot_mask; }
  __device__ bool is_edited() const { return kExtra == Extra::edits && is_edited_; }
  __device__ bool has_token_ids() const { return kExtra == Extra::token_ids && sampler_.token_ids; }
  __device__ GpuEdits& edits() const { return shared_memory<GpuEdits>(slicing_.edits_offset); }

  // This thread's element of an array that starts `offset` bytes into a slot.
  template <class T>
  __device__ __forceinline__ T& own(int slot, int offset = 0) const {
    return shared_memory<T>(slicing_.slots_offset + slot * slicing_.slot_bytes + offset + threadIdx.x * sizeof(T));
  }

  __device__ __forceinline__ RawGroup stored(int slot, bool halves) const {
    RawGroup group{own<uint4>(slot), {}, halves};
    if (!group.halves) group.high = own<uint4>(slot, Slicing::kHighHalves);
    return group;
  }

  __device__ __forceinline__ bool is_allowed(int column) const {
    return token(column) >= 0 && bits_at(sampler_.allowed, row_).has(token(column));
  }

  __device__ __forceinline__ const char* address(int column) const {
    return logits_ + size_t(unsigned(column)) * slicing_.logit_bytes;
  }

  __device__ __forceinline__ void copy(int first, int slot) const {
    const uint4* from = reinterpret_cast<const uint4*>(address(first));
    ptx::copy_async(&own<uint4>(slot), from);
    if (slicing_.logit_bytes == 4) ptx::copy_async(&own<uint4>(slot, Slicing::kHighHalves), from + 1);
  }

  // Makes a round ready in its slot, or every round of a row that is held. It is called, not inlined, as every pass
  // has it, and takes the slice by value so that the caller's stays in registers. It calls nothing itself, since
  // the registers of nested calls add up.
  __device__ __noinline__ static void fill(const RowSlice slice, int round) {
    const bool holds = slice.slicing_.holds;
    const int columns = slice.sampler_.columns;
    const auto first_of = [](int round) { return start() + round * step(); };
#pragma unroll 1
    for (int next = round ? round + kAhead : 0; holds ? first_of(next) < columns : next <= round + kAhead; ++next) {
      if (first_of(next) < columns) slice.request(first_of(next), slice.slot_of(next));
      ptx::commit_copies();
    }
    holds ? ptx::wait_for_copies<0>() : ptx::wait_for_copies<kAhead>();
#pragma unroll 1
    for (int next = round; slice.slicing_.rewrites && (holds ? first_of(next) < columns : next == round); ++next) {
      slice.rewrite(first_of(next), slice.slot_of(next));
    }
  }

  __device__ __noinline__ static float edited(const RowSlice slice, int column, float logit) {
    return slice.edits().apply(slice.sampler_, column, logit);
  }

  __device__ __forceinline__ void request(int first, int slot) const {
    first < slicing_.copied_columns ? copy(first, slot) : ptx::prefetch(address(first));
    if (slicing_.has_mask_words) {
      const TokenBits allowed = bits_at(sampler_.allowed, row_);
      ptx::copy_async(&own<int32_t>(slot, Slicing::kMaskWords), allowed.words + first / 32 * allowed.stride);
    }
    if (is_edited()) edits().prefetch_history(sampler_, first);
  }

  // To float32. Forbidden tokens become -inf, but a NaN stays: it marks the whole row.
  __device__ __forceinline__ void rewrite(int first, int slot) const {
    const Dtype type = sampler_.logits.type;
    const auto column = [&](int i) { return first + i; };
    const RawGroup raw = first < slicing_.copied_columns
                             ? stored(slot, type != Dtype::float32)
                             : gather_group(logits_, type, sampler_.columns, -INFINITY, column);
    Values logits;
    raw.decode(type, logits);
    unsigned allowed = slicing_.has_mask_words ? own<unsigned>(slot, Slicing::kMaskWords) >> first % 32 : ~0u;
    if (has_token_ids()) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) allowed ^= unsigned(!is_allowed(first + i)) << i;
    }
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (!(allowed >> i & 1) && logits[i] == logits[i]) logits[i] = -INFINITY;
    }
    const RawGroup rewritten = RawGroup::of(logits);
    own<uint4>(slot) = rewritten.low, own<uint4>(slot, Slicing::kHighHalves) = rewritten.high;
    if (!is_edited()) return;
    for_each_bit(edits().marked(sampler_, first), [&](int i) {
      float& logit = reinterpret_cast<float*>(&own<uint4>(slot, i / 4 * Slicing::kHighHalves))[i % 4];
      logit = edits().apply(sampler_, first + i, logit);
    });
  }

  const Sampler& sampler_;
  const Slicing& slicing_;
  const char* logits_ = nullptr;
  int row_ = 0;
  int is_edited_ = false;  // a whole register, which a call passes without packing
};

}  // namespace specops
