#include "common/layers.cuh"
#include "conv/conv.h"

namespace specops {
namespace {

constexpr int kChannels = 16;  // for each thread, a warp's width apart
constexpr int kBlocksPerSm = 2;
static_assert(sizeof(ConvCommit) + sizeof(LayerList<ConvLayer>) <= 4096, "the limit on kernel parameters");

// Grid: requests, blocks of channels, layers. A thread has one tap of its channels, so they all come from one row.
__global__ void __launch_bounds__((kMaxTaps - 1) * kWarp, kBlocksPerSm)
    conv_commit_kernel(const __grid_constant__ ConvCommit args, const __grid_constant__ LayerList<ConvLayer> layers) {
  const int64_t request = blockIdx.x;
  const Route route = args.slots.route(request);
  const Span span = args.runs.span(request);
  const int64_t length = args.runs.length(request, span);
  if (!route.writes(length)) return;

  const ConvLayer layer = layers[blockIdx.z];
  const Strided &x = layer.x, &state = layer.state;
  const int tap = threadIdx.x % args.history, channel = blockIdx.y * kChannels * kWarp + threadIdx.x / args.history;
  const int64_t step = length - args.history + tap;  // below 0, it counts back into the state
  const bool is_new = step >= 0;
  const Dtype type = is_new ? x.type : state.type;
  const char* from =
      is_new ? x.at(args.runs.row(request, span, step), channel) : state.at(route.from, channel, args.history + step);
  const int64_t to_spacing = kWarp * state.strides[1] * float_bytes(state.type);
  const int64_t from_spacing = is_new ? kWarp * float_bytes(x.type) : to_spacing;
  const int left = args.channels - channel, to_read = is_new || !route.fresh ? left : 0;
  uint32_t bits[kChannels] = {};
#pragma unroll
  for (int i = 0; i < kChannels; ++i, from += from_spacing) {
    if (i * kWarp < to_read) bits[i] = load_bits(from, type);
  }
  __syncthreads();  // other threads may be reading the taps that this one replaces
  char* to = state.at(route.to, channel, tap);
#pragma unroll
  for (int i = 0; i < kChannels; ++i, to += to_spacing) {
    if (i * kWarp < left) store_float(to, state.type, 0, from_bits(bits[i], type));
  }
}

}  // namespace

void conv_commit_cuda(const ConvCommit& args, const ConvLayer* layers, int64_t count, void* stream) {
  if (args.history == 0) return;
  for_each_layer_list(layers, count, [&](const LayerList<ConvLayer>& list, unsigned size) {
    const dim3 grid(unsigned(args.runs.batch.requests), unsigned(ceil_div(args.channels, kChannels * kWarp)), size);
    Launch{"conv_commit", grid, args.history * kWarp, stream}(conv_commit_kernel, args, list);
  });
}

}  // namespace specops
