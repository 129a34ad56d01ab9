#include <algorithm>
#include <vector>

#include "common/activations.h"
#include "common/threads.h"
#include "layer/layer.h"

namespace specops::SPECOPS_ISA {
namespace {

template <class Body>
void for_each_row(int64_t rows, int64_t width, Body body) {
  for_each_task(rows, rows * width * 4 > kBytesWorthThreads, body);
}

void normalise(const RmsNorm& norm, const float* from, int64_t width, float* to) {
  Floats squares{};
  int64_t at = 0;
  for (; at + kLanes <= width; at += kLanes) squares += load(from + at) * load(from + at);
  float total = lane_sum(squares);
  for (; at < width; ++at) total += from[at] * from[at];
  const float scale = 1 / sqrtf(total / float(width) + norm.eps);
  for (at = 0; at < width; ++at) to[at] = from[at] * scale * norm.weight[at];
}

struct Projected {
  const Projection& by;
  float* out;
};

// Of the same rows. Quantised weights go together, so that the rows are rounded once, and the threads started once.
void project(const float* x, int64_t rows, std::initializer_list<Projected> parts) {
  const int64_t inputs = parts.begin()->by.inputs;
  std::vector<const float*> starts(rows);
  for (int64_t row = 0; row < rows; ++row) starts[row] = x + row * inputs;
  for (const auto& [by, out] : parts) {
    if (!by.quantized) linear_cpu<kIsa>({starts.data(), by.weight, false, by.bias, out, rows, inputs, by.outputs});
  }
  for (const int bits : {8, 4}) {
    std::vector<QuantizedProduct> products;
    for (const auto& [by, out] : parts) {
      if (by.quantized.bits == bits) products.push_back({by.quantized, by.bias, out});
    }
    if (!products.empty())
      quantized_linear_cpu<kIsa>({starts.data(), rows, inputs, products.data(), int(products.size())});
  }
}

void rotate(float* head, const float* cos, const float* sin, int64_t half) {
  for (int64_t i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i];
    head[i] = first * cos[i] - second * sin[i];
    head[half + i] = second * cos[half + i] + first * sin[half + i];
  }
}

void before_attention(const BeforeAttention& args) {
  const int64_t width = args.projections[0].inputs, dim = args.head_dim;
  const Scratch normed(args.rows * width);
  for_each_row(args.rows, width,
               [&](int64_t row) { normalise(args.norm, args.x + row * width, width, normed + row * width); });
  const Projection* by = args.projections;
  project(normed, args.rows, {{by[0], args.out[0]}, {by[1], args.out[1]}, {by[2], args.out[2]}});
  for_each_row(args.rows, args.projections[0].outputs, [&](int64_t row) {
    for (int part = 0; part < 2; ++part) {
      const int64_t outputs = args.projections[part].outputs;
      for (int64_t at = 0; at < outputs; at += dim) {
        float* head = args.out[part] + row * outputs + at;
        if (args.head_norms[part].weight) normalise(args.head_norms[part], head, dim, head);
        rotate(head, args.cos + row * dim, args.sin + row * dim, dim / 2);
      }
    }
  });
}

void add(const float* from, int64_t count, float* to) {
  for (int64_t i = 0; i < count; ++i) to[i] += from[i];
}

void after_attention(const AfterAttention& args) {
  const int64_t rows = args.rows, width = args.output.outputs, inner = args.gate.outputs;
  if (args.attended) {
    project(args.attended, rows, {{args.output, args.out}});
  } else {
    std::fill_n(args.out, rows * width, 0.0f);
  }
  if (!args.has_mlp) return add(args.x, rows * width, args.out);
  const Scratch narrow(rows * width), gates(rows * inner), ups(rows * inner);
  for_each_row(rows, width, [&](int64_t row) {
    add(args.x + row * width, width, args.out + row * width);
    normalise(args.norm, args.out + row * width, width, narrow + row * width);
  });
  project(narrow, rows, {{args.gate, gates}, {args.up, ups}});
  for_each_row(rows, inner, [&](int64_t row) {
    int64_t at = row * inner;
    for (; at + kLanes <= (row + 1) * inner; at += kLanes) store(ups + at, vsilu(load(gates + at)) * load(ups + at));
    for (; at < (row + 1) * inner; ++at) ups[at] *= vsilu(splat(gates[at]))[0];
  });
  project(ups, rows, {{args.down, narrow}});
  add(narrow, rows * width, args.out);
}

}  // namespace
}  // namespace specops::SPECOPS_ISA

template <specops::Isa>
void specops::before_attention_cpu(const BeforeAttention& args) {
  SPECOPS_ISA::before_attention(args);
}
template void specops::before_attention_cpu<specops::Isa::SPECOPS_ISA>(const BeforeAttention&);

template <specops::Isa>
void specops::after_attention_cpu(const AfterAttention& args) {
  SPECOPS_ISA::after_attention(args);
}
template void specops::after_attention_cpu<specops::Isa::SPECOPS_ISA>(const AfterAttention&);
