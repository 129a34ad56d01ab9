// Many layers in one launch. Their addresses travel as kernel parameters, so a captured graph needs no table in memory.
#pragma once

#include "common/cuda.cuh"
#include "common/states.h"

namespace specops {

// A float32 or 16-bit value as it is stored. Nothing waits for the load until `from_bits`, so several can be in flight.
__device__ __forceinline__ uint32_t load_bits(const void* data, Dtype type, int64_t index = 0) {
  return type == Dtype::float32 ? static_cast<const uint32_t*>(data)[index] : static_cast<const uint16_t*>(data)[index];
}

__device__ __forceinline__ float from_bits(uint32_t bits, Dtype type) {
  return type == Dtype::float16 ? from_float16(bits) : bit_cast<float>(bits << (type == Dtype::bfloat16 ? 16 : 0));
}

// Layers that differ only in their addresses. A `Layer` has kViews views, which `for_each_view` visits with an index.
template <class Layer>
struct LayerList {
  static constexpr int kCapacity = 3072 / (8 * Layer::kViews);  // leaves 1 KB of the parameters for the rest

  Layer layout;
  char* addresses[kCapacity][Layer::kViews];

  __device__ __forceinline__ Layer operator[](unsigned layer) const {
    Layer own = layout;
    own.for_each_view([&](int index, Strided& view) { view.data = addresses[layer][index]; });
    return own;
  }
};

// Calls `launch(list, size)` for each run of layers with the same strides and types.
template <class Layer, class Start>
void for_each_layer_list(const Layer* layers, int64_t count, Start launch) {
  for (int64_t first = 0, size; first < count; first += size) {
    LayerList<Layer> list{layers[first], {}};
    Strided layouts[Layer::kViews];
    list.layout.for_each_view([&](int index, Strided& view) { layouts[index] = view; });
    for (size = 0; size < list.kCapacity && first + size < count; ++size) {
      bool alike = true;
      Layer(layers[first + size]).for_each_view([&](int index, Strided& view) {
        list.addresses[size][index] = view.data;
        alike &= view.type == layouts[index].type && !memcmp(view.strides, layouts[index].strides, sizeof view.strides);
      });
      if (!alike) break;
    }
    launch(list, unsigned(size));
  }
}

}  // namespace specops
