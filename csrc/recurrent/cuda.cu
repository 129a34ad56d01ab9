#include "common/groups.cuh"
#include "common/layers.cuh"
#include "recurrent/recurrent.h"

namespace specops {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerSm = 4;
constexpr int kStagedSteps = 8;
constexpr int kStagedWidth = 256;  // a block's columns, or its rows
static_assert(kMaxStateColumns <= kStagedWidth && kMaxStateColumns <= kGroup * kWarp);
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
__device__ __forceinline__ float sum_over(int lanes, float value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance >= lanes) continue;
    value += bit_cast<float>(uint32_t(__shfl_xor_sync(kAllLanes, bit_cast<uint32_t>(value), distance)));
  }
  return value;
}

__device__ __forceinline__ float step_of(const Recurrence& recurrence, const RecurrentLayer& layer, int64_t node,
                                         int head, int index) {
  float step = layer.gates(node, head, index) + (layer.biases ? layer.biases(head, index) : 0.0f);
  if (recurrence.softplus) step = greater(step, 0.0f) + log1pf(expf(-fabsf(step)));
  return lesser(greater(step, recurrence.least_step), recurrence.most_step);
}

struct BlockRows {
  int head, first, count;
  int width;  // the columns, with the padding that threads hold
};

// One warp stages one step. Padding gets a key and a value of zero, so it stays zero.
template <Decay kDecay, bool kDelta>
__device__ __forceinline__ void stage(const Recurrence& recurrence, const RecurrentLayer& layer, const BlockRows& rows,
                                      int64_t node, int place, Staged& staged) {
  const int lane = threadIdx.x % kWarp, head = rows.head, group = recurrence.group_of(head);
  const float rate = kDecay == Decay::entry ? 0 : layer.head_rate(head, kDelta);
  Values key;
  load_group(layer.keys.at(node, group), layer.keys.type, recurrence.columns, lane * kGroup, 0)
      .decode(layer.keys.type, key);
#pragma unroll 1
  for (int row = lane; row < rows.count; row += kWarp) {
    const bool real = rows.first + row < recurrence.rows;
    staged.values[place][row] = real ? layer.values(node, head, rows.first + row) : 0;
    if (kDecay == Decay::entry)
      staged.decays[place][row] = real ? step_of(recurrence, layer, node, head, rows.first + row) : 0;
  }
#pragma unroll 1
  for (int column = lane; kDecay == Decay::column && column < rows.width; column += kWarp) {
    staged.decays[place][column] =
        column < recurrence.columns ? expf(rate * step_of(recurrence, layer, node, head, column)) : 0;
  }
  if (kDecay != Decay::entry && lane == 0) {
    float strength = kDecay == Decay::head ? step_of(recurrence, layer, node, head, 0) : 0;
    if (kDecay == Decay::head) staged.decays[place][0] = expf(rate * strength);
    if (kDelta) strength = layer.betas(node, head);
    staged.strengths[place] = recurrence.beta_sigmoid ? 1 / (1 + expf(-strength)) : strength;
  }
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) squares += key[i] * key[i];
  const float scale = kDelta && recurrence.l2norm ? 1 / sqrtf(sum_over(kWarp, squares) + kNormEpsilon) : 1;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) staged.keys[place][lane * kGroup + i] = key[i] * scale;
}

// Eight columns of a row whose columns may have any stride.
__device__ __forceinline__ RawGroup load_columns(const char* row, Dtype type, int64_t stride, int columns, int first) {
  if (stride == 1) return load_group(row, type, columns, first, 0);
  uint32_t w[kGroup];
#pragma unroll
  for (int i = 0; i < kGroup; ++i)
    w[i] = first + i < columns ? bit_cast<uint32_t>(load_float(row, type, (first + i) * stride)) : 0;
  return {{w[0], w[1], w[2], w[3]}, {w[4], w[5], w[6], w[7]}, false};
}

__device__ __forceinline__ void store_columns(char* row, Dtype type, int64_t stride, int columns, int first,
                                              const Values& values) {
  if (stride == 1) return store_group(row, type, columns, first, values);
#pragma unroll 1
  for (int i = 0; i < lesser(kGroup, columns - first); ++i)
    store_float(row, type, (first + i) * stride, pick(values, i));
}

// Grid: requests, blocks of rows, layers. `lanes` threads share a row. The state is read once and written once.
template <Decay kDecay, bool kDelta>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    recurrent_commit_kernel(const __grid_constant__ RecurrentCommit args,
                            const __grid_constant__ LayerList<RecurrentLayer> layers, const int lanes) {
  constexpr int kRows = rows_a_thread(kDecay);
  const Recurrence& recurrence = args.recurrence;
  const int64_t request = blockIdx.x;
  const Route route = args.slots.route(request);
  const Span span = args.runs.span(request);
  const int64_t length = args.runs.length(request, span);
  if (!route.writes(length)) return;

  const RecurrentLayer layer = layers[blockIdx.z];
  const Strided& state = layer.state;
  const int spacing = kThreads / lanes, a_head = gridDim.y / recurrence.heads, columns = recurrence.columns;
  const BlockRows rows{int(blockIdx.y) / a_head, int(blockIdx.y) % a_head * spacing * kRows, spacing * kRows,
                       lanes * kGroup};
  const int own = threadIdx.x / lanes, column = threadIdx.x % lanes * kGroup;

  RawGroup raw[kRows] = {};
  Values h[kRows], rates[kRows] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int row = rows.first + own + r * spacing;
    if (row >= recurrence.rows) continue;
    if (!route.fresh)
      raw[r] = load_columns(state.at(route.from, rows.head, row), state.type, state.strides[3], columns, column);
    if (kDecay != Decay::entry) continue;
    const Strided& A = layer.rates;
    load_columns(A.at(rows.head, row), A.type, A.strides[2], columns, column).decode(A.type, rates[r]);
  }

  Staged& staged = shared_memory<Staged>();
  const auto stage_from = [&](int64_t first) {
#pragma unroll 1
    for (int place = threadIdx.x / kWarp; place < kStagedSteps && first + place < length; place += kThreads / kWarp) {
      stage<kDecay, kDelta>(recurrence, layer, rows, args.runs.row(request, span, first + place), place, staged);
    }
    __syncthreads();
  };
  stage_from(0);  // while the state is on its way
#pragma unroll
  for (int r = 0; r < kRows; ++r) raw[r].decode(state.type, h[r]);

#pragma unroll 1
  for (int64_t step = 0; step < length; ++step) {
    const int place = int(step % kStagedSteps);
    if (step > 0 && place == 0) __syncthreads(), stage_from(step);
    const float *key = staged.keys[place] + column, *decays = staged.decays[place];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int row = own + r * spacing;
      const float strength = kDecay == Decay::entry ? decays[row] : staged.strengths[place];
      float known = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        h[r][i] *=
            kDecay == Decay::entry ? expf(strength * rates[r][i]) : decays[kDecay == Decay::head ? 0 : column + i];
        known = fmaf(h[r][i], key[i], known);
      }
      const float written = strength * (staged.values[place][row] - (kDelta ? sum_over(lanes, known) : 0));
#pragma unroll
      for (int i = 0; i < kGroup; ++i) h[r][i] = fmaf(written, key[i], h[r][i]);
    }
  }

#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int row = rows.first + own + r * spacing;
    if (row < recurrence.rows)
      store_columns(state.at(route.to, rows.head, row), state.type, state.strides[3], columns, column, h[r]);
  }
}

}  // namespace

void recurrent_commit_cuda(const RecurrentCommit& args, const RecurrentLayer* layers, int64_t count, void* stream) {
  const Recurrence& recurrence = args.recurrence;
  int lanes = 2;  // with fewer, a block's rows would not fit the staging
  while (lanes * kGroup < recurrence.columns) lanes *= 2;
  const int64_t blocks =
      recurrence.heads * ceil_div(recurrence.rows, kThreads / lanes * rows_a_thread(recurrence.decay));
  for_each_layer_list(layers, count, [&](const LayerList<RecurrentLayer>& list, unsigned size) {
    const dim3 grid(unsigned(args.runs.batch.requests), unsigned(blocks), size);
    const Launch launch{recurrence.delta ? "delta_commit" : "ssm_commit", grid, kThreads, stream, sizeof(Staged)};
    with_recurrence(recurrence, [&](auto decay, auto delta) {
      launch(recurrent_commit_kernel<decltype(decay)::value, decltype(delta)::value>, args, list, lanes);
    });
  });
}

}  // namespace specops
