#include "common/groups.cuh"
#include "common/layers.cuh"
#include "recurrent/recurrent.h"

namespace specops {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerSm = 4;
constexpr int kRows = 2;  // of the state, in each thread's registers
constexpr int kQuad = 4;  // columns that move together
constexpr int kStagedSteps = 8;
constexpr int kStagedWidth = 256;  // a block's columns, or its rows
constexpr float kLog2E = 1.44269504f;
static_assert(kMaxStateColumns <= kStagedWidth && kMaxStateColumns <= 2 * kQuad * kWarp);
static_assert(sizeof(RecurrentCommit) + sizeof(LayerList<RecurrentLayer>) < 4096, "the limit on kernel parameters");

// Mamba-1 has half as many, and keeps as much of A beside them.
SPECOPS_INLINE constexpr int columns_a_thread(Decay decay) { return (decay == Decay::entry ? 2 : 4) * kQuad; }

// Mamba-1's rows share only their keys, so its blocks make one pass, and keep no registers for another.
SPECOPS_INLINE constexpr bool has_passes(Decay decay) { return decay != Decay::entry; }

// The inputs of one step, made once for the whole block.
struct Step {
  alignas(16) float keys[kStagedWidth];    // as given: `inverse_norm` scales what they meet
  alignas(16) float decays[kStagedWidth];  // one factor, or one a column; for Decay::entry, a step a row
  float values[kStagedWidth];
  float strength, inverse_norm;
};

// Over each run of `lanes` neighbouring lanes, a power of two from 2 on.
template <int kCount>
__device__ __forceinline__ void sum_over(int lanes, float (&values)[kCount]) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance > 1 && distance >= lanes) break;
#pragma unroll
    for (float& value : values)
      value += bit_cast<float>(uint32_t(__shfl_xor_sync(kAllLanes, bit_cast<uint32_t>(value), distance)));
  }
}

// One access of a `Word`'s width, into registers.
template <class Word>
__device__ __forceinline__ void load_word(void* to, const void* from) {
  const Word word = *static_cast<const Word*>(from);
  memcpy(to, &word, sizeof word);
}

// A lane's share of a vector: every 32nd value from `first`, or 0 from `end` on. Nothing waits until one is used.
template <int kCount>
struct Share {
  uint32_t bits[kCount] = {};
  Dtype type;

  __device__ __forceinline__ Share(const Strided& view, const char* start, int first, int end, int64_t stride = 1)
      : type(view.type) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (view && i * kWarp < end - first) bits[i] = load_bits(start, type, (int64_t(first) + i * kWarp) * stride);
    }
  }

  __device__ __forceinline__ float operator[](int i) const { return from_bits(bits[i], type); }
};

__device__ __forceinline__ float step_of(const Recurrence& recurrence, float step) {
  if (recurrence.softplus) step = greater(step, 0.0f) + log1pf(expf(-fabsf(step)));
  return lesser(greater(step, recurrence.least_step), recurrence.most_step);
}

struct BlockRows {
  int head, first, count;
  int width;  // the columns, with the padding that threads hold
};

// One warp stages one step, with its loads in flight together. Padding gets a key of zero, so it stays zero.
template <Decay kDecay, bool kDelta>
__device__ __forceinline__ void stage(const Recurrence& recurrence, const RecurrentLayer& layer, const BlockRows& rows,
                                      int64_t node, Step& step) {
  constexpr int kEach = 4, kGates = kDecay == Decay::head ? 1 : kEach;
  const int lane = threadIdx.x % kWarp, head = rows.head, group = recurrence.group_of(head);
  float strength = 0, squares[1] = {};
#pragma unroll 1
  for (int done = 0; done < greater(rows.width, rows.count); done += kEach * kWarp) {
    const int own = done + lane, gate = kDecay == Decay::head ? 0 : kDecay == Decay::entry ? rows.first + own : own;
    const int end = rows.first + rows.count, gate_end = kDecay == Decay::entry ? end : recurrence.columns;
    const Share<kEach> keys(layer.keys, layer.keys.at(node, group), own, recurrence.columns);
    const Share<kEach> values(layer.values, layer.values.at(node, head), rows.first + own, end);
    const Share<kGates> gates(layer.gates, layer.gates.at(node, head), gate, gate_end, layer.gates.strides[2]);
    const Share<kGates> biases(layer.biases, layer.biases.at(head), gate, gate_end, layer.biases.strides[1]);
    const Share<1> given_rate(layer.rates, layer.rates.at(head), 0, kDecay != Decay::entry);
    const Share<1> beta(layer.betas, layer.betas.at(node, head), 0, kDelta);
    const float rate = !kDelta ? given_rate[0] : layer.rates ? -expf(given_rate[0]) : 1;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int place = own + i * kWarp;
      step.keys[place] = keys[i], step.values[place] = values[i];
      squares[0] = fmaf(keys[i], keys[i], squares[0]);
      if (i >= kGates) continue;
      const float size = step_of(recurrence, gates[i] + biases[i]);
      step.decays[place] = kDecay == Decay::entry ? size : expf(rate * size);
      strength = kDelta ? beta[0] : size;
    }
  }
  float inverse_norm = 1;
  if (kDelta && recurrence.beta_sigmoid) strength = 1 / (1 + expf(-strength));
  if (kDelta && recurrence.l2norm) sum_over(kWarp, squares), inverse_norm = 1 / sqrtf(squares[0] + kNormEpsilon);
  if (lane == 0) step.strength = strength * inverse_norm, step.inverse_norm = inverse_norm;
}

// A thread's entries of a matrix: neighbouring rows, and in each, quads that are `gap` columns apart. Neighbouring
// lanes have neighbouring quads, so that a warp moves whole sectors.
template <int kColumns>
struct Tile {
  using Entries = float[kRows][kColumns];

  char* start;
  Dtype type;
  const int64_t* strides;
  int rows, columns;  // from `start` to the edges
  int gap;

  __device__ __forceinline__ bool has_whole_quads() const {
    return strides[1] == 1 && (strides[0] | columns) % kQuad == 0 && aligned_to(start, kQuad * float_bytes(type));
  }

  // Visits the entries inside the edges, `kEach` at a time.
  template <int kEach, class Visit>
  __device__ __forceinline__ void for_each(int bytes, Visit visit) const {
    const int64_t stride = (kEach == 1 ? strides[1] : 1) * bytes;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      char* quad = start + r * strides[0] * bytes;
      int left = r < rows ? columns : 0;
#pragma unroll
      for (int first = 0; first < kColumns; first += kQuad, quad += gap * stride, left -= gap) {
#pragma unroll
        for (int i = 0; i < kQuad; i += kEach) {
          if (i < left) visit(quad + i * stride, r, first + i);
        }
      }
    }
  }

  // Into zeros, which stay past the edges.
  __device__ __forceinline__ void load(Entries& to) const {
    const bool whole = has_whole_quads();
    if (whole && type == Dtype::float32) {
      return for_each<kQuad>(4, [&](char* place, int r, int i) { load_word<uint4>(to[r] + i, place); });
    }
    uint32_t bits[kRows][kColumns] = {};
    if (whole) {
      for_each<kQuad>(2, [&](char* place, int r, int i) { load_word<uint2>(bits[r] + i, place); });
    } else {
      for_each<1>(float_bytes(type), [&](char* place, int r, int i) { bits[r][i] = load_bits(place, type); });
    }
#pragma unroll
    for (int n = 0; n < kRows * kColumns; ++n) {
      const int r = n / kColumns, i = n % kColumns;
      to[r][i] = from_bits(whole ? bits[r][i - i % kQuad + i % kQuad / 2] >> i % 2 * 16 : bits[r][i], type);
    }
  }

  __device__ __forceinline__ void store(const Entries& from) const {
    const auto word = [&](int r, int i) { return bit_cast<uint32_t>(from[r][i]); };
    const auto half = [&](int r, int i) -> uint32_t {
      return type == Dtype::bfloat16 ? to_bfloat16(from[r][i]) : to_float16(from[r][i]);
    };
    if (!has_whole_quads()) {
      for_each<1>(float_bytes(type), [&](char* place, int r, int i) { store_float(place, type, 0, from[r][i]); });
    } else if (type == Dtype::float32) {
      for_each<kQuad>(4, [&](char* place, int r, int i) {
        *reinterpret_cast<uint4*>(place) = {word(r, i), word(r, i + 1), word(r, i + 2), word(r, i + 3)};
      });
    } else {
      for_each<kQuad>(2, [&](char* place, int r, int i) {
        *reinterpret_cast<uint2*>(place) = {half(r, i) | half(r, i + 1) << 16, half(r, i + 2) | half(r, i + 3) << 16};
      });
    }
  }
};

// Takes a thread's tile, which starts at `row` and `column` of the block, through one step.
template <Decay kDecay, bool kDelta, int kColumns>
__device__ __forceinline__ void advance(float (&h)[kRows][kColumns], const float (&rates)[kRows][kColumns],
                                        const Step& step, int row, int column, int lanes) {
  float key[kColumns], decays[kColumns], known[kRows] = {};
#pragma unroll
  for (int i = 0; i < kColumns; i += kQuad) {
    load_word<uint4>(key + i, step.keys + column + i * lanes);
    if (kDecay == Decay::column) load_word<uint4>(decays + i, step.decays + column + i * lanes);
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      h[r][i] *= kDecay == Decay::entry  ? exp2f(step.decays[row + r] * kLog2E * rates[r][i])
                 : kDecay == Decay::head ? step.decays[0]
                                         : decays[i];
      if (kDelta) known[r] = fmaf(h[r][i], key[i], known[r]);
    }
  }
  if (kDelta) sum_over(lanes, known);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    float written = kDelta ? fmaf(-step.inverse_norm, known[r], step.values[row + r]) : step.values[row + r];
    written *= kDecay == Decay::entry ? step.decays[row + r] : step.strength;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) h[r][i] = fmaf(written, key[i], h[r][i]);
  }
}

// Grid: requests, blocks of `height` rows, layers. 2^`log_lanes` threads share a row. The state is read once and
// written once, in passes over the block's rows, which share a short run's staged steps.
template <Decay kDecay, bool kDelta>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    recurrent_commit_kernel(const __grid_constant__ RecurrentCommit args,
                            const __grid_constant__ LayerList<RecurrentLayer> layers, const int log_lanes,
                            const int height) {
  constexpr int kColumns = columns_a_thread(kDecay);
  const Recurrence& recurrence = args.recurrence;
  const int64_t request = blockIdx.x;
  const Route route = args.slots.route(request);
  const Span span = args.runs.span(request);
  const int64_t length = args.runs.length(request, span);
  if (!route.writes(length)) return;

  const RecurrentLayer layer = layers[blockIdx.z];
  const int lanes = 1 << log_lanes, a_head = gridDim.y / recurrence.heads, first = blockIdx.y % a_head * height;
  const BlockRows rows{int(blockIdx.y / a_head), first, lesser(height, recurrence.rows - first), lanes * kColumns};
  const int own = (threadIdx.x >> log_lanes) * kRows, column = (threadIdx.x & (lanes - 1)) * kQuad;
  const Strided &state = layer.state, &A = layer.rates;
  Step* steps = &shared_memory<Step>();

#pragma unroll 1
  for (int start = 0; start < rows.count; start += kThreads * kRows >> log_lanes) {
    const int row = start + own;
    const auto tile_at = [&](char* place, Dtype type, const int64_t* strides) {
      return Tile<kColumns>{place, type, strides, rows.count - row, recurrence.columns - column, lanes * kQuad};
    };
    auto tile = tile_at(state.at(route.from, rows.head, first + row, column), state.type, state.strides + 2);
    float h[kRows][kColumns] = {}, rates[kRows][kColumns] = {};
    if (!route.fresh) tile.load(h);
    if (kDecay == Decay::entry) tile_at(A.at(rows.head, first + row, column), A.type, A.strides + 1).load(rates);
#pragma unroll 1
    for (int64_t done = 0; done < length; done += kStagedSteps) {
      const int count = int(lesser<int64_t>(length - done, kStagedSteps));
      if (start == 0 || length > kStagedSteps) {  // a float32 state is still on its way
        __syncthreads();
#pragma unroll 1
        for (int place = threadIdx.x / kWarp; place < count; place += kThreads / kWarp)
          stage<kDecay, kDelta>(recurrence, layer, rows, args.runs.row(request, span, done + place), steps[place]);
        __syncthreads();
      }
#pragma unroll 1
      for (int place = 0; place < count; ++place) advance<kDecay, kDelta>(h, rates, steps[place], row, column, lanes);
    }
    tile.start = state.at(route.to, rows.head, first + row, column);
    tile.store(h);
    if (!has_passes(kDecay)) break;
  }
}

}  // namespace

void recurrent_commit_cuda(const RecurrentCommit& args, const RecurrentLayer* layers, int64_t count, void* stream) {
  const Recurrence& recurrence = args.recurrence;
  int log_lanes = 1;
  while (columns_a_thread(recurrence.decay) << log_lanes < recurrence.columns) ++log_lanes;
  const auto blocks = [&](int height) { return recurrence.heads * ceil_div(recurrence.rows, height); };
  const int64_t requests = args.runs.batch.requests, two_waves = 2 * kBlocksPerSm * multiprocessors();
  for_each_layer_list(layers, count, [&](const LayerList<RecurrentLayer>& list, unsigned size) {
    int height = kThreads * kRows >> log_lanes;
    while (has_passes(recurrence.decay) && height < kStagedWidth && requests * size * blocks(2 * height) >= two_waves)
      height *= 2;
    const dim3 grid(unsigned(requests), unsigned(blocks(height)), size);
    const Launch launch{recurrence.delta ? "delta_commit" : "ssm_commit", grid, kThreads, stream,
                        kStagedSteps * sizeof(Step)};
    with_recurrence(recurrence, [&](auto decay, auto delta) {
      launch(recurrent_commit_kernel<decltype(decay)::value, decltype(delta)::value>, args, list, log_lanes, height);
    });
  });
}

}  // namespace specops
