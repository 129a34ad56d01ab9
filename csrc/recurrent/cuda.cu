#include "common/groups.cuh"
#include "common/layers.cuh"
#include "recurrent/recurrent.h"

namespace specops {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerSm = 3;
constexpr int kStagedSteps = 8;
constexpr int kStagedWidth = kGroup * kWarp;  // a block's columns, or its rows
constexpr int kQuad = kGroup / 2;
constexpr float kLog2E = 1.4426950408889634f;
static_assert(kMaxStateColumns <= kStagedWidth);
static_assert(sizeof(RecurrentCommit) + sizeof(LayerList<RecurrentLayer>) < 4096, "the limit on kernel parameters");

// A thread keeps eight columns of this many rows in registers. Mamba-1 keeps as much of A beside them.
SPECOPS_INLINE constexpr int rows_a_thread(Decay decay) { return decay == Decay::entry ? 2 : 4; }

// The inputs of a few steps, made once for the whole block.
struct Staged {
  alignas(16) float keys[kStagedSteps][kStagedWidth];
  alignas(16) float decays[kStagedSteps][kStagedWidth];  // one factor, or one a column; for Decay::entry, a step a row
  float values[kStagedSteps][kStagedWidth];
  float strengths[kStagedSteps];
};

// Over each run of `lanes` neighbouring lanes, a power of two.
template <int kCount>
__device__ __forceinline__ void sum_over(int lanes, float (&values)[kCount]) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance >= lanes) break;
#pragma unroll
    for (float& value : values)
      value += bit_cast<float>(uint32_t(__shfl_xor_sync(kAllLanes, bit_cast<uint32_t>(value), distance)));
  }
}

// A lane's share of up to 256 values that a warp loads: every 32nd, or 0 past their end.
template <int kCount>
struct Share {
  uint32_t bits[kCount] = {};
  Dtype type;

  __device__ __forceinline__ Share(const Strided& view, const char* start, int64_t stride, int size) : type(view.type) {
    const int lane = kCount == 1 ? 0 : threadIdx.x % kWarp;
    stride *= float_bytes(type), start += lane * stride;
#pragma unroll
    for (int i = 0; i < kCount; ++i, start += kWarp * stride) {
      if (view && lane + i * kWarp < size) bits[i] = load_bits(start, type);
    }
  }

  __device__ __forceinline__ float operator[](int i) const { return from_bits(bits[i], type); }
};

// One warp stages one step for `count` rows, with all its loads in flight together. Padding stays zero.
template <Decay kDecay, bool kDelta>
__device__ __forceinline__ void stage(const Recurrence& recurrence, const RecurrentLayer& layer, int head, int first,
                                      int count, int64_t node, int place, Staged& staged) {
  constexpr int kGates = kDecay == Decay::head ? 1 : kGroup;
  const int lane = threadIdx.x % kWarp, first_gate = kDecay == Decay::entry ? first : 0;
  const int gate_count = kDecay == Decay::entry ? count : recurrence.columns;
  const Share<kGroup> key(layer.keys, layer.keys.at(node, recurrence.group_of(head)), 1, recurrence.columns);
  const Share<kGroup> values(layer.values, layer.values.at(node, head, first), 1, count);
  const Share<kGates> gates(layer.gates, layer.gates.at(node, head, first_gate), layer.gates.strides[2], gate_count);
  const Share<kGates> biases(layer.biases, layer.biases.at(head, first_gate), layer.biases.strides[1], gate_count);
  const Share<1> given_rate(layer.rates, layer.rates.at(head), 0, kDecay != Decay::entry);
  const Share<1> beta(layer.betas, layer.betas.at(node, head), 0, kDelta);

  const float rate = !kDelta ? given_rate[0] : layer.rates ? -expf(given_rate[0]) : 1;
  float step = 0;
#pragma unroll
  for (int i = 0; i < kGates; ++i) {
    float decay = 0;
    if (i * kWarp < gate_count) {
      step = gates[i] + biases[i];
      if (recurrence.softplus) step = greater(step, 0.0f) + log1pf(expf(-fabsf(step)));
      step = lesser(greater(step, recurrence.least_step), recurrence.most_step);
      decay = kDecay == Decay::entry ? step : expf(rate * step);
    }
    staged.decays[place][lane + i * kWarp] = lane + i * kWarp < gate_count ? decay : 0;
  }
  if (lane == 0)
    staged.strengths[place] = !kDelta ? step : recurrence.beta_sigmoid ? 1 / (1 + expf(-beta[0])) : beta[0];
  float squares[1] = {}, scale = 1;
  if (kDelta && recurrence.l2norm) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) squares[0] += key[i] * key[i];
    sum_over(kWarp, squares);
    scale = 1 / sqrtf(squares[0] + kNormEpsilon);
  }
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    staged.keys[place][lane + i * kWarp] = key[i] * scale;
    staged.values[place][lane + i * kWarp] = values[i];
  }
}

// A thread's eight columns: four in each half of a row, so that a warp's accesses cover whole sectors.
struct Columns {
  int first, half, size;

  __device__ __forceinline__ int operator[](int i) const { return first + i % kQuad + i / kQuad * half; }
};

// A thread's columns of a matrix with any strides.
struct Matrix {
  char* start;
  int64_t row_bytes, column_bytes;
  Dtype type;
  Columns columns;
  bool whole;  // four columns move at once

  __device__ __forceinline__ Matrix(char* start, const int64_t* strides, Dtype type, const Columns& columns)
      : start(start),
        row_bytes(strides[0] * float_bytes(type)),
        column_bytes(strides[1] * float_bytes(type)),
        type(type),
        columns(columns),
        whole(strides[1] == 1 && (strides[0] | columns.size) % kQuad == 0 &&
              aligned_to(start, kQuad * float_bytes(type))) {}

  __device__ __forceinline__ char* at(int row, int i) const {
    return start + row * row_bytes + columns[i] * column_bytes;
  }

  // Rows `first`, `first + spacing` and so on. Nothing waits for them until `decode`.
  template <int kRows>
  __device__ __forceinline__ void load(int first, int spacing, int end, uint32_t (&bits)[kRows][kGroup]) const {
    const auto each = [&](int width, auto fetch) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int i = 0; i < kGroup; i += width) {
          if (first + r * spacing < end && columns[i] < columns.size) fetch(at(first + r * spacing, i), bits[r] + i);
        }
      }
    };
    if (!whole) return each(1, [&](const char* from, uint32_t* to) { *to = load_bits(from, type); });
    if (type == Dtype::float32) {
      return each(kQuad, [](const char* from, uint32_t* to) {
        const uint4 words = *reinterpret_cast<const uint4*>(from);
        to[0] = words.x, to[1] = words.y, to[2] = words.z, to[3] = words.w;
      });
    }
    each(kQuad, [](const char* from, uint32_t* to) {
      const uint2 words = *reinterpret_cast<const uint2*>(from);
      to[0] = words.x, to[1] = words.y;
    });
  }

  template <int kRows>
  __device__ __forceinline__ void decode(const uint32_t (&bits)[kRows][kGroup], Values (&values)[kRows]) const {
    const auto each = [&](auto value) {
#pragma unroll
      for (int n = 0; n < kRows * kGroup; ++n) values[n / kGroup][n % kGroup] = value(bits[n / kGroup], n % kGroup);
    };
    if (type == Dtype::float32) return each([](const uint32_t* words, int i) { return bit_cast<float>(words[i]); });
    each([&](const uint32_t* words, int i) {
      return from_bits(whole ? words[i / kQuad * kQuad + i % kQuad / 2] >> i % 2 * 16 & 0xffff : words[i], type);
    });
  }

  __device__ __forceinline__ void store(int row, const Values& values) const {
    if (!whole) {
#pragma unroll 1
      for (int i = 0; i < kGroup && columns[i] < columns.size; ++i) store_float(at(row, i), type, 0, pick(values, i));
      return;
    }
    const auto word = [&](int i) { return bit_cast<uint32_t>(values[i]); };
    const auto half = [&](int i) -> uint32_t {
      return type == Dtype::bfloat16 ? to_bfloat16(values[i]) : to_float16(values[i]);
    };
#pragma unroll
    for (int i = 0; i < kGroup; i += kQuad) {
      if (columns[i] >= columns.size) continue;
      if (type == Dtype::float32) {
        *reinterpret_cast<uint4*>(at(row, i)) = {word(i), word(i + 1), word(i + 2), word(i + 3)};
      } else {
        *reinterpret_cast<uint2*>(at(row, i)) = {half(i) | half(i + 1) << 16, half(i + 2) | half(i + 3) << 16};
      }
    }
  }
};

// Takes a thread's rows through one staged step.
template <Decay kDecay, bool kDelta, int kRows>
__device__ __forceinline__ void advance(Values (&h)[kRows], const Values (&rates)[kRows], const Staged& staged,
                                        int place, int first, int spacing, const Columns& columns) {
  Values key, decays;
#pragma unroll
  for (int i = 0; i < kGroup; i += kQuad) {
    memcpy(key + i, __builtin_assume_aligned(staged.keys[place] + columns[i], 16), 16);
    if (kDecay == Decay::column)
      memcpy(decays + i, __builtin_assume_aligned(staged.decays[place] + columns[i], 16), 16);
  }
  float known[kRows] = {}, strengths[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    strengths[r] = kDecay == Decay::entry ? staged.decays[place][first + r * spacing] : staged.strengths[place];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      h[r][i] *= kDecay == Decay::entry  ? exp2f(strengths[r] * kLog2E * rates[r][i])
                 : kDecay == Decay::head ? staged.decays[place][0]
                                         : decays[i];
      if (kDelta) known[r] = fmaf(h[r][i], key[i], known[r]);
    }
  }
  if (kDelta) sum_over(columns.half / kQuad, known);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const float written = strengths[r] * (staged.values[place][first + r * spacing] - known[r]);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) h[r][i] = fmaf(written, key[i], h[r][i]);
  }
}

// Grid: requests, blocks of rows, layers. `lanes` threads share a row. The state is read once and written once, in
// passes over the block's rows. They share the staged steps, and each is loaded during the one before.
template <Decay kDecay, bool kDelta>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    recurrent_commit_kernel(const __grid_constant__ RecurrentCommit args,
                            const __grid_constant__ LayerList<RecurrentLayer> layers, const int lanes,
                            const int block_rows) {
  constexpr int kRows = rows_a_thread(kDecay);
  const Recurrence& recurrence = args.recurrence;
  const int64_t request = blockIdx.x;
  const Route route = args.slots.route(request);
  const Span span = args.runs.span(request);
  const int64_t length = args.runs.length(request, span);
  if (!route.writes(length)) return;

  const RecurrentLayer layer = layers[blockIdx.z];
  const int spacing = kThreads / lanes, a_head = gridDim.y / recurrence.heads, own = threadIdx.x / lanes;
  const int head = blockIdx.y / a_head, first = blockIdx.y % a_head * block_rows;
  const int count = lesser(block_rows, recurrence.rows - first);
  const Columns columns{int(threadIdx.x) % lanes * kQuad, lanes * kQuad, recurrence.columns};
  const Matrix from(layer.state.at(route.from, head, first), layer.state.strides + 2, layer.state.type, columns);
  const Matrix to(layer.state.at(route.to, head, first), layer.state.strides + 2, layer.state.type, columns);
  const Matrix A(layer.rates.at(head, first), layer.rates.strides + 1, layer.rates.type, columns);
  Staged& staged = shared_memory<Staged>();

  uint32_t state_bits[kRows][kGroup] = {}, rate_bits[kRows][kGroup] = {};
  Values h[kRows], rates[kRows];
#pragma unroll 1
  for (int start = -spacing * kRows; start < count; start += spacing * kRows) {  // the first pass only loads and stages
    const int row = start + own;
    from.decode(state_bits, h);
    if (kDecay == Decay::entry) A.decode(rate_bits, rates);
    if (!route.fresh) from.load(row + spacing * kRows, spacing, count, state_bits);
    if (kDecay == Decay::entry) A.load(row + spacing * kRows, spacing, count, rate_bits);
#pragma unroll 1
    for (int64_t done = 0; done < length; done += kStagedSteps) {
      const int steps = int(lesser<int64_t>(length - done, kStagedSteps));
      if (start < 0 || done > 0 || (start > 0 && length > kStagedSteps)) {
        __syncthreads();
#pragma unroll 1
        for (int place = threadIdx.x / kWarp; place < steps; place += kThreads / kWarp) {
          const int64_t node = args.runs.row(request, span, done + place);
          stage<kDecay, kDelta>(recurrence, layer, head, first, count, node, place, staged);
        }
        __syncthreads();
      }
      if (start < 0) break;
#pragma unroll 1
      for (int place = 0; place < steps; ++place)
        advance<kDecay, kDelta>(h, rates, staged, place, row, spacing, columns);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (start >= 0 && row + r * spacing < count) to.store(row + r * spacing, h[r]);
    }
  }
}

}  // namespace

void recurrent_commit_cuda(const RecurrentCommit& args, const RecurrentLayer* layers, int64_t count, void* stream) {
  const Recurrence& recurrence = args.recurrence;
  int lanes = 2;  // with fewer, a pass's rows would not fit the staging
  while (lanes * kGroup < recurrence.columns) lanes *= 2;
  const auto blocks = [&](int rows) { return recurrence.heads * ceil_div(recurrence.rows, rows); };
  const int64_t enough = 2 * kBlocksPerSm * multiprocessors();
  for_each_layer_list(layers, count, [&](const LayerList<RecurrentLayer>& list, unsigned size) {
    int block_rows = kThreads / lanes * rows_a_thread(recurrence.decay);
    while (block_rows < kStagedWidth && args.runs.batch.requests * size * blocks(2 * block_rows) >= enough)
      block_rows *= 2;
    const dim3 grid(unsigned(args.runs.batch.requests), unsigned(blocks(block_rows)), size);
    const Launch launch{recurrence.delta ? "delta_commit" : "ssm_commit", grid, kThreads, stream, sizeof(Staged)};
    with_recurrence(recurrence, [&](auto decay, auto delta) {
      launch(recurrent_commit_kernel<decltype(decay)::value, decltype(delta)::value>, args, list, lanes, block_rows);
    });
  });
}

}  // namespace specops
