#include "common/layers.cuh"
#include "conv/conv.h"

namespace specops {
namespace {

constexpr int kThreads = 256;
constexpr int kChannels = 4;  // for each thread
constexpr int kBlocksPerSm = 4;
static_assert(sizeof(ConvCommit) + sizeof(LayerList<ConvLayer>) <= 4096, "the limit on kernel parameters");

// Grid: requests, blocks of channels, layers. A thread owns its channels. Taps only move down, so it can work in place.
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    conv_commit_kernel(const __grid_constant__ ConvCommit args, const __grid_constant__ LayerList<ConvLayer> layers) {
  constexpr int kTaps = 4;  // in flight together
  const int64_t request = blockIdx.x, channel = blockIdx.y * kThreads * kChannels + threadIdx.x;
  const Route route = args.slots.route(request);
  const Span span = args.runs.span(request);
  const int64_t length = args.runs.length(request, span);
  if (!route.writes(length)) return;
  const ConvLayer layer = layers[blockIdx.z];
  const Strided &x = layer.x, &state = layer.state;
  const int64_t x_spacing = x.at(0, kThreads) - x.data, state_spacing = state.at(0, kThreads) - state.data;
  for (int first = 0; first < args.history; first += kTaps) {
    const int64_t step = length - args.history + first;  // below 0, it counts back into the state
    const auto exists = [&](int i, int c) {
      return first + i < args.history && channel + c * kThreads < args.channels;
    };
    int64_t rows[kTaps];
#pragma unroll
    for (int i = 0; i < kTaps; ++i)
      rows[i] = length ? args.runs.row(request, span, lesser(greater<int64_t>(step + i, 0), length - 1)) : 0;
    uint32_t bits[kTaps][kChannels] = {};
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const bool is_new = step + i >= 0;
      const char* from = is_new ? x.at(rows[i], channel) : state.at(route.from, channel, args.history + step + i);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        if (exists(i, c) && (is_new || !route.fresh))
          bits[i][c] = load_bits(from + c * (is_new ? x_spacing : state_spacing), is_new ? x.type : state.type);
      }
    }
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      char* to = state.at(route.to, channel, first + i);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        if (exists(i, c))
          store_float(to + c * state_spacing, state.type, 0,
                      from_bits(bits[i][c], step + i >= 0 ? x.type : state.type));
      }
    }
  }
}

}  // namespace

void conv_commit_cuda(const ConvCommit& args, const ConvLayer* layers, int64_t count, void* stream) {
  for_each_layer_list(layers, count, [&](const LayerList<ConvLayer>& list, unsigned size) {
    const dim3 grid(unsigned(args.runs.batch.requests), unsigned(ceil_div(args.channels, kThreads * kChannels)), size);
    Launch{"conv_commit", grid, kThreads, stream}(conv_commit_kernel, args, list);
  });
}

}  // namespace specops
