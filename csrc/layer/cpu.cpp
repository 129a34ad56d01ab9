#include <algorithm>
#include <cmath>
#include <numeric>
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

// `to` may be either input.
void add_scaled(const float* base, float scale, const float* addend, int64_t count, float* to) {
  for (int64_t i = 0; i < count; ++i) to[i] = base[i] + scale * addend[i];
}

void swiglu(const float* gates, int64_t count, float* ups) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) store(ups + at, vsilu(load(gates + at)) * load(ups + at));
  for (; at < count; ++at) ups[at] *= vsilu(splat(gates[at]))[0];
}

// Overwrites `normed`.
void add_mlp(const AfterAttention& args, float* normed) {
  const int64_t rows = args.rows, inner = args.gate.outputs;
  const Scratch gates(rows * inner), ups(rows * inner);
  project(normed, rows, {{args.gate, gates}, {args.up, ups}});
  for_each_row(rows, inner, [&](int64_t row) { swiglu(gates + row * inner, inner, ups + row * inner); });
  project(ups, rows, {{args.down, normed}});
  add_scaled(args.out, args.scale, normed, rows * args.down.outputs, args.out);
}

// Chooses one row's experts. A NaN among the logits reaches the weights, and the experts are valid all the same.
void route(const Mixture& mixture, const float* logits, int64_t* experts, float* weights) {
  std::vector<int64_t> order(mixture.router.outputs);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t choice = 0; choice < mixture.choices; ++choice) {
    auto best = order.begin() + choice;
    for (auto other = best + 1; other != order.end(); ++other) {
      if (logits[*other] > logits[*best] || std::isnan(logits[*other])) best = other;
    }
    std::swap(order[choice], *best);
    experts[choice] = order[choice];
  }
  const auto odds = [&](int64_t rank) { return expf(logits[order[rank]] - logits[order[0]]); };
  float total = 0;
  for (int64_t rank = 0; rank < (mixture.renormalize ? mixture.choices : mixture.router.outputs); ++rank) {
    total += odds(rank);
  }
  for (int64_t choice = 0; choice < mixture.choices; ++choice) weights[choice] = odds(choice) / total;
}

void add_mixture(const AfterAttention& args, const float* normed) {
  const Mixture& mixture = args.mixture;
  const int64_t rows = args.rows, choices = mixture.choices, pairs = rows * choices, count = mixture.router.outputs;
  const int64_t width = mixture.down.outputs, inner = mixture.down.inputs;
  const Scratch logits(rows * count), weights(pairs), gated(pairs * 2 * inner), results(pairs * width);
  std::vector<int64_t> chosen(pairs);
  const Indices experts{chosen.data(), {choices, 1}, true, true};
  project(normed, rows, {{mixture.router, logits}});
  for_each_row(rows, choices * count, [&](int64_t row) {
    route(mixture, logits + row * count, &chosen[row * choices], weights + row * choices);
  });
  expert_linear_cpu<kIsa>({normed, {width, 0}, experts, mixture.gate_up, {}, gated, rows, choices});
  for_each_row(pairs, inner, [&](int64_t at) { swiglu(gated + 2 * at * inner, inner, gated + (2 * at + 1) * inner); });
  expert_linear_cpu<kIsa>(
      {gated + inner, {choices * 2 * inner, 2 * inner}, experts, mixture.down, {}, results, rows, choices});
  for_each_row(rows, choices * width, [&](int64_t row) {
    float* to = args.out + row * width;
    for (int64_t pair = row * choices; pair < (row + 1) * choices; ++pair) {
      add_scaled(to, args.scale * weights[pair], results + pair * width, width, to);
    }
  });
}

void after_attention(const AfterAttention& args) {
  const int64_t rows = args.rows, width = args.output.outputs;
  if (args.attended) {
    project(args.attended, rows, {{args.output, args.out}});
  } else {
    std::fill_n(args.out, rows * width, 0.0f);
  }
  const Scratch normed(rows * width);
  for_each_row(rows, width, [&](int64_t row) {
    float* out = args.out + row * width;
    add_scaled(args.x + row * width, args.scale, out, width, out);
    if (args.has_mlp) normalise(args.norm, out, width, normed + row * width);
  });
  if (args.has_mlp) args.mixture.choices ? add_mixture(args, normed) : add_mlp(args, normed);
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
