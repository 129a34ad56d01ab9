// What a kernel needs to multiply by a quantised weight, a tile of panels at a time. weights/cpu.cpp defines it.
#pragma once

#include <vector>

#include "common/simd.h"
#include "common/threads.h"
#include "weights/weights.h"

namespace specops::SPECOPS_ISA {

constexpr int kTilePanels = kIsa == Isa::avx512 ? 2 : 1;
constexpr int kTileOutputs = kTilePanels * kPanelOutputs;

// A weight's panels, all whole: a narrow last one is copied, and filled up with zeros.
class Panels {
 public:
  explicit Panels(const QuantizedWeight& weight);
  const char* operator[](int64_t index) const {
    return weight_.outputs_in(index) < kPanelOutputs ? last_.data() : weight_.panel(index);
  }

 private:
  QuantizedWeight weight_;
  std::vector<char> last_;
};

struct PanelTile {
  const char* panels[kTilePanels];
  const char* next[kTilePanels];  // the panels that will be wanted after these
};

// One group of a row, rounded to 8 bits.
struct RowGroup {
  int8_t codes[kGroupInputs];
  float scale;
  int32_t correction;  // takes back what the weights' codes gain by being unsigned
};

class RoundedRows {
 public:
  RoundedRows(int64_t rows, int64_t inputs, int weight_bits);

  void set(int64_t row, const float* x);

  // sums[i * kTileOutputs + j] = row `first + i` . the tile's output j. A sum's bits depend on those two alone.
  void multiply(int64_t first, int count, const PanelTile& tile, float* sums) const;

 private:
  const int64_t inputs_, groups_;
  const int bits_;
  const bool has_dots_;
  Buffer<RowGroup> buffer_;
  RowGroup* const rows_;
};

}  // namespace specops::SPECOPS_ISA
