// A thread's part of a row of logits, in shared memory, with the grammar and the edits applied. If the block has room,
// the row is read once and held there. If not, each pass streams it, a chunk ahead.
//
// A thread takes a group of eight columns in each round. Only that thread touches them, so nothing needs a barrier.
#pragma once

#include "common/random.h"
#include "sampling/edits.cuh"

namespace specops {

// What an op can do to a row besides `allowed`.
enum class Extra { none, edits, token_ids };

// The shared memory that follows a kernel's own: the edits, if the call has any, and then a slot for each round.
struct Slicing {
  static constexpr int kLeastSlots = 4, kMostStreamedSlots = 16;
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
    const bool has_halves = !rewrites && logit_bytes == 2;
    edits_offset = kernel_bytes;
    slots_offset = kernel_bytes + (sampler.has_edits() ? int(sizeof(GpuEdits)) : 0);
    slot_bytes = kTeamThreads * (kGroup * (has_halves ? 2 : 4) + 4 * has_mask_words);
    const int rounds = int(ceil_div(sampler.columns, team_size * kTeamThreads * kGroup));
    const int slots = greater(kLeastSlots, (most_bytes - slots_offset) / slot_bytes);
    holds = rounds <= slots;
    chunk_rounds = holds ? rounds : lesser(slots, kMostStreamedSlots) / 2;
    bytes = slots_offset + (holds ? 1 : 2) * chunk_rounds * slot_bytes;
    step = team_size * kTeamThreads * kGroup;
    has_bfloat16 = has_halves && logits.type == Dtype::bfloat16, has_float16 = has_halves && !has_bfloat16;
  }

  int edits_offset, slots_offset, slot_bytes, chunk_rounds, bytes;
  int step;                        // between a thread's groups
  bool has_bfloat16, has_float16;  // or the slots have float32. A Dtype would compile to an indirect jump
  unsigned logit_bytes;
  int copied_columns;  // those that whole, aligned groups cover
  bool rewrites;       // a group is changed after it arrives
  bool has_mask_words, holds;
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
  __device__ int step() const { return slicing_.step; }

  // A type that every logit of the open row fits exactly.
  __device__ Dtype precision() const { return is_edited() ? Dtype::float32 : sampler_.logits.type; }

  // By the whole block.
  __device__ __forceinline__ void open(const Place& place) {
    row_ = int(place.row), logits_ = sampler_.logits(place.row);
    if constexpr (kExtra == Extra::edits) is_edited_ = sampler_.has_edits() && edits().open(sampler_, place);
    if (!slicing_.holds) return;
    if (slicing_.rewrites) return fill(*this, 0);
    for_each_round(0, [&](int first, int slot) { copy(first, slot); });
    ptx::commit_copies();
  }

  // -1 for a column that has none.
  __device__ __forceinline__ int token(int column) const {
    if (!has_token_ids()) return column;
    const int64_t token = column < sampler_.columns ? sampler_.token_ids(column) : -1;
    return sampler_.is_token(token) ? int(token) : -1;
  }

  __device__ __forceinline__ const char* address(int column) const {
    return logits_ + size_t(unsigned(column)) * slicing_.logit_bytes;
  }

  // Of any column, so it is read again from global memory.
  __device__ __forceinline__ float logit(int column) const {
    if (!is_allowed(column)) return -INFINITY;
    const float logit = load_float(logits_, sampler_.logits.type, column);
    return is_edited() ? edited(*this, column, logit) : logit;
  }

  // token_bits of each of a group's tokens. `first` is a multiple of their number.
  template <int kCount>
  __device__ __forceinline__ void hash(uint64_t key, int first, uint32_t (&bits)[kCount]) const {
    if (has_token_ids()) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) bits[i] = token_bits(key, uint32_t(token(first + i)));
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) bits[i] = token_bits(key, uint32_t(first ^ i));
    }
  }

  // Calls `use(first column, logits)` for each of this thread's groups.
  template <class Use>
  __device__ __forceinline__ void scan(Use use) const {
    ptx::wait_for_copies<0>();
#pragma unroll 1
    for (int first = start(), chunk = 0; first < sampler_.columns; ++chunk) {
      if (__builtin_expect(!slicing_.holds, false)) fill(*this, chunk);
      const int end = lesser(sampler_.columns, first + slicing_.chunk_rounds * step());
#pragma unroll 1
      for (int slot = first_slot(chunk); first < end; first += step(), ++slot) {
        Values logits;
        stored(slot, Dtype::bfloat16).decode(Dtype::bfloat16, logits);
        if (__builtin_expect(!slicing_.has_bfloat16, false)) {
          const Dtype type = slicing_.has_float16 ? Dtype::float16 : Dtype::float32;
          stored(slot, type).decode(type, logits);
        }
        use(first, logits);
      }
    }
  }

 private:
  __device__ int first_slot(int chunk) const { return chunk % 2 * slicing_.chunk_rounds; }
  __device__ bool is_edited() const { return kExtra == Extra::edits && is_edited_; }
  __device__ bool has_token_ids() const { return kExtra == Extra::token_ids && sampler_.token_ids; }
  __device__ GpuEdits& edits() const { return shared_memory<GpuEdits>(slicing_.edits_offset); }

  // This thread's element of an array that starts `offset` bytes into a slot.
  template <class T>
  __device__ __forceinline__ T& own(int slot, int offset = 0) const {
    return shared_memory<T>(slicing_.slots_offset + slot * slicing_.slot_bytes + offset + threadIdx.x * sizeof(T));
  }

  __device__ __forceinline__ RawGroup stored(int slot, Dtype type) const {
    RawGroup group{own<uint4>(slot), {}, type != Dtype::float32};
    if (!group.halves) group.high = own<uint4>(slot, Slicing::kHighHalves);
    return group;
  }

  __device__ __forceinline__ bool is_allowed(int column) const {
    return token(column) >= 0 && bits_at(sampler_.allowed, row_).has(token(column));
  }

  __device__ __forceinline__ void copy(int first, int slot) const {
    const uint4* from = reinterpret_cast<const uint4*>(address(first));
    ptx::copy_async(&own<uint4>(slot), from);
    if (slicing_.logit_bytes == 4) ptx::copy_async(&own<uint4>(slot, Slicing::kHighHalves), from + 1);
  }

  // Makes a chunk ready, and requests the next. It is called, not inlined, as every pass has it, and takes the slice
  // by value so that the caller's stays in registers. It calls nothing itself, since nested calls' registers add up.
  __device__ __noinline__ static void fill(const RowSlice slice, int chunk) {
#pragma unroll 1
    for (int next = chunk ? chunk + 1 : 0; next <= chunk + 1; ++next) {
      slice.for_each_round(next, [&](int first, int slot) { slice.request(first, slot); });
      ptx::commit_copies();
    }
    ptx::wait_for_copies<1>();
    if (slice.slicing_.rewrites) slice.for_each_round(chunk, [&](int first, int slot) { slice.rewrite(first, slot); });
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_round(int chunk, Visit visit) const {
    const int span = slicing_.chunk_rounds * step(), end = lesser(sampler_.columns, (chunk + 1) * span);
#pragma unroll 1
    for (int first = start() + chunk * span, slot = first_slot(chunk); first < end; first += step())
      visit(first, slot++);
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
                             ? stored(slot, type)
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
