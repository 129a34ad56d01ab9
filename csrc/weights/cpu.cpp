#include "common/tiles.h"
#include "weights/cpu_rounding.h"
#include "weights/cpu_tile.h"

namespace specops::SPECOPS_ISA {

Panels::Panels(const QuantizedWeight& weight) : weight_(weight) {
  const int outputs = int(weight.outputs % kPanelOutputs);
  if (!outputs || !weight.groups) return;
  last_.resize(weight.panel_bytes());
  const char* from = weight.panel(weight.panels() - 1);
  char* to = last_.data();
  for (int64_t group = 0; group < weight.groups; ++group) {
    for (int part = 0; part <= weight.bits; ++part) {  // the scales, and then as many steps as bits
      const int bytes = part ? 4 : 2;
      memcpy(to, from, outputs * bytes);
      from += outputs * bytes, to += kPanelOutputs * bytes;
    }
  }
}

RoundedRows::RoundedRows(int64_t rows, int64_t inputs, int weight_bits)
    : inputs_(inputs),
      groups_(ceil_div(inputs, kGroupInputs)),
      bits_(weight_bits),
      has_dots_(kMayHaveDots && has_byte_dots()),
      rows_(buffer_.reserve(rows * groups_)) {}

void RoundedRows::set(int64_t row, const float* x) {
  const int offset = code_offset(bits_, has_dots_);
  float padded[kGroupInputs];
  for (int64_t group = 0; group < groups_; ++group, x += kGroupInputs) {
    if (const int64_t left = inputs_ - group * kGroupInputs; left < kGroupInputs) {
      memset(padded, 0, sizeof padded);
      x = static_cast<float*>(memcpy(padded, x, left * sizeof(float)));
    }
    // As integers, magnitudes keep their order, and NaN is the greatest.
    int32_t top = 0, sum = 0;
    for (int i = 0; i < kGroupInputs; ++i) top = greater(top, load<int32_t>(x + i) & 0x7fffffff);
    RowGroup rounded;
    rounded.scale = greater(bit_cast<float>(top) / 127, FLT_MIN);
    for (int i = 0; i < kGroupInputs; ++i) {
      rounded.codes[i] = int8_t(bit_cast<int32_t>(x[i] / rounded.scale + kRounder));
      sum += rounded.codes[i];
    }
    rounded.correction = -offset * sum;
    rows_[row * groups_ + group] = rounded;
  }
}

namespace {

template <int kBits, bool kDots>
void multiply_in_passes(const RowGroup* x, int64_t groups, int rows, const PanelTile& tile, float* sums) {
  constexpr int kBlockBytes = kPanelOutputs * group_bytes(kBits), kLookahead = 4096;
  const int passes = int(ceil_div(rows, tile_rows(kDots)));
  // The passes each prefetch a share of the next panels, which keeps the memory busy throughout.
  Streams ahead{{}, kBlockBytes / passes};
  const auto streams = [&](int p) { return passes == 1 && tile.next[p] == tile.panels[p] + groups * kBlockBytes; };
  const bool to_first_level = streams(0) && streams_to_first_level();  // whole panels would not fit there
  for (int pass = 0, row = 0; pass < passes; ++pass) {
    for (int p = 0; p < kTilePanels; ++p) {
      ahead.from[p] = streams(p) ? tile.panels[p] + lesser<int64_t>(kLookahead, groups * kBlockBytes)
                                 : tile.next[p] + pass * groups * ahead.bytes;
    }
    const int count = int(ceil_div(rows - row, passes - pass));
    with_count<tile_rows(kDots)>(count, [&](auto known) {
      const auto product = to_first_level ? quantized_tile<kBits, kDots, known(), kFirstLevel>
                                          : quantized_tile<kBits, kDots, known(), kSecondLevel>;
      product(x + row * groups, groups, tile, ahead, sums + row * kTileOutputs);
    });
    row += count;
  }
}

}  // namespace

void RoundedRows::multiply(int64_t first, int count, const PanelTile& tile, float* sums) const {
  const auto eight = has_dots_ ? multiply_in_passes<8, kMayHaveDots> : multiply_in_passes<8, false>;
  const auto four = has_dots_ ? multiply_in_passes<4, kMayHaveDots> : multiply_in_passes<4, false>;
  (bits_ == 8 ? eight : four)(rows_ + first * groups_, groups_, count, tile, sums);
}

namespace {

// The panels of all of a call's weights, in one list.
class PanelList {
 public:
  explicit PanelList(const QuantizedLinear& args) : products_(args.products) {
    for (int at = 0; at < args.count; ++at) {
      panels_.emplace_back(products_[at].weight);
      count += products_[at].weight.panels();
    }
  }

  const char* operator[](int64_t index) const {
    const int product = find(index);
    return panels_[product][index];
  }

  // Adds the bias to one panel's sums, and stores them.
  void write(int64_t index, const float* sums, int64_t first_row, int rows) const {
    const QuantizedProduct& product = products_[find(index)];
    const int outputs = product.weight.outputs_in(index);
    float bias[kPanelOutputs] = {};
    for (int j = 0; product.bias && j < outputs; ++j) bias[j] = product.bias(index * kPanelOutputs + j, 0);
    for (int row = 0; row < rows; ++row, sums += kTileOutputs) {
      float* to = product.out + (first_row + row) * product.weight.outputs + index * kPanelOutputs;
      int j = 0;
      for (; j + kLanes <= outputs; j += kLanes) store(to + j, load(sums + j) + load(bias + j));
      for (; j < outputs; ++j) to[j] = sums[j] + bias[j];
    }
  }

  int64_t count = 0;

 private:
  // The product that has the panel, within which `index` then counts.
  int find(int64_t& index) const {
    int product = 0;
    while (index >= products_[product].weight.panels()) index -= products_[product++].weight.panels();
    return product;
  }

  const QuantizedProduct* products_;
  std::vector<Panels> panels_;
};

constexpr int kBlockRows = 256;

void multiply_block(const QuantizedLinear& args, const PanelList& panels, int64_t first_row, int rows) {
  RoundedRows x(rows, args.inputs, args.products[0].weight.bits);
  for_each_task(ceil_div(rows, 4), rows * args.inputs * 4 > kBytesWorthThreads, [&](int64_t task) {
    for (int64_t row = task * 4; row < lesser<int64_t>(rows, task * 4 + 4); ++row) x.set(row, args.x[first_row + row]);
  });
  // A tile's panels come from far apart: several long streams get more of the memory's bandwidth than one.
  const int64_t tiles = ceil_div(panels.count, kTilePanels);
  const bool worth_threads = panels.count * kPanelOutputs * args.inputs * (rows + 7) > 1 << 20;
  for_each_in_runs(tiles, worth_threads, [&](int64_t at) {
    PanelTile tile;
    for (int p = 0; p < kTilePanels; ++p) {
      tile.panels[p] = panels[lesser(at + p * tiles, panels.count - 1)];
      tile.next[p] = panels[lesser(at + p * tiles + 1, panels.count - 1)];
    }
    alignas(64) float sums[kBlockRows * kTileOutputs];
    x.multiply(0, rows, tile, sums);
    for (int p = 0; p < kTilePanels && at + p * tiles < panels.count; ++p) {
      panels.write(at + p * tiles, sums + p * kPanelOutputs, first_row, rows);
    }
  });
}

void quantized_linear(const QuantizedLinear& args) {
  const PanelList panels(args);
  for (int64_t first = 0; first < args.rows; first += kBlockRows) {
    multiply_block(args, panels, first, int(lesser<int64_t>(kBlockRows, args.rows - first)));
  }
}

}  // namespace
}  // namespace specops::SPECOPS_ISA

template <specops::Isa>
void specops::quantized_linear_cpu(const QuantizedLinear& args) {
  SPECOPS_ISA::quantized_linear(args);
}
template void specops::quantized_linear_cpu<specops::Isa::SPECOPS_ISA>(const QuantizedLinear&);

template <specops::Isa>
void specops::quantize_weight_cpu(const QuantizeWeight& args) {
  const auto round = args.out.bits == 8 ? SPECOPS_ISA::round_panel<8> : SPECOPS_ISA::round_panel<4>;
  const bool worth_threads = args.out.outputs * args.inputs > 1 << 15;
  for_each_task(args.out.panels(), worth_threads, [&](int64_t panel) { round(args, panel); });
}
template void specops::quantize_weight_cpu<specops::Isa::SPECOPS_ISA>(const QuantizeWeight&);
