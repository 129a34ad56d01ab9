// The products of queries with a block of a quantised head's rows. A row's whole panel is multiplied.
#pragma once

#include <algorithm>
#include <span>

#include "lm_head/cpu_scores.h"
#include "lm_head/lm_head.h"
#include "weights/cpu_product.h"

namespace specops::SPECOPS_ISA {

class RoundedQueries {
 public:
  RoundedQueries(const LmHead& args, int64_t first, int count)
      : panels_(args.quantized), queries_(count, args.depth, args.quantized.bits) {
    const Scratch widened(round_up(args.depth, kLanes));
    for (int query = 0; query < count; ++query) {
      read_row(args.hidden(first + query), args.hidden.type, args.depth, widened);
      queries_.set(query, widened);
    }
  }

  // scores[i * kBlock + j] = query `start + i` . row `now[j]`. The rows of `next` are prefetched.
  void score(int start, int count, std::span<const int64_t> now, std::span<const int64_t> next, float* scores) const {
    int64_t panels[2 * kBlock];
    int listed = 0, ends[2 * kBlock];  // of the run of rows in each panel
    const auto list = [&](std::span<const int64_t> rows) {
      for (size_t j = 0; j < rows.size(); ++j) {
        if (j == 0 || rows[j] / kPanelOutputs != panels[listed - 1]) panels[listed++] = rows[j] / kPanelOutputs;
        ends[listed - 1] = int(j) + 1;
      }
      return listed;
    };
    const int wanted = list(now), known = list(next);
    for (int first = 0, j = 0; first < wanted; first += kTilePanels) {
      const int in_tile = lesser(kTilePanels, wanted - first);
      PanelTile tile;
      for (int p = 0; p < kTilePanels; ++p) {
        tile.panels[p] = panels_[panels[first + lesser(p, in_tile - 1)]];
        tile.next[p] = panels_[panels[lesser(first + in_tile + p, known - 1)]];
      }
      float sums[kMostQueries * kTileOutputs];
      queries_.multiply(start, count, tile, sums);
      for (int p = 0; p < in_tile; ++p) {
        for (; j < ends[first + p]; ++j) {
          const float* column = sums + p * kPanelOutputs + now[j] % kPanelOutputs;
          for (int i = 0; i < count; ++i) scores[i * kBlock + j] = column[i * kTileOutputs];
        }
      }
    }
  }

 private:
  const Panels panels_;
  RoundedRows queries_;
};

}  // namespace specops::SPECOPS_ISA
