#include <vector>

#include "common/threads.h"
#include "linear/cpu_tile.h"
#include "linear/linear.h"

namespace specops::SPECOPS_ISA {
namespace {

bool worth_threads(const Linear& args) { return args.inputs * args.outputs * (args.rows + 3) > 1 << 19; }

// Few rows: reading the weights is the cost, so they go from memory straight into the multipliers.
template <Dtype kType>
void multiply_few(const Linear& args) {
  // Long rows overflow the first-level cache. With 32 registers it pays to take them in pieces. With 16, it is better
  // to take fewer rows to a tile, which then reads less for each product.
  const int rows = int(args.rows), most = kRegisters == 16 && rows > kDotRows && args.inputs > 1400 ? 4 : kDotRows;
  const int passes = int(ceil_div(rows, most)), pass_rows = int(ceil_div(rows, passes));
  const int64_t padded = round_up(args.inputs, kDotStep);
  const Scratch packed(rows * padded);
  for (int row = 0; row < rows; ++row) {
    const int first = row - row % pass_rows;
    pack_dot_row(args.x[row], args.inputs, kType, row - first, lesser(pass_rows, rows - first),
                 packed + first * padded);
  }
  // A tile's weight rows come from far apart: several long streams get more of the memory's
  // bandwidth than one.
  const int columns = dot_columns(pass_rows);
  const int64_t part_outputs = round_up(ceil_div(args.outputs, thread_count()), columns);
  // Each pass goes over a block of tiles, so that its rows stay in the first-level cache. Two passes over very long
  // rows take each piece together instead, and the second finds the weights there.
  constexpr int64_t kBlockTiles = 6, kBytes = float_bytes(kType);
  const bool in_pieces = kRegisters == 32 && pass_rows > 4;
  const int together = in_pieces && passes == 2 && args.inputs > 4096 ? 2 : 1;
  const int64_t length = in_pieces ? dot_piece_length(args.inputs, 4 * pass_rows * together, 32 << 10) : padded;
  const int64_t stride = args.weight.strides[0], block_bytes = kBlockTiles * stride;
  // How far on lie the weights to prefetch: the next that will be read, or the next block if passes come back to this.
  const auto bytes_ahead = [&](int64_t tile, const DotPiece& piece) -> int64_t {
    if (together < passes) return block_bytes;
    if (length >= args.inputs) return 2048;
    if (tile + 1 < kBlockTiles) return stride;
    return stride + (piece.is_last ? -piece.begin * kBytes : length * kBytes - block_bytes);
  };
  // Every pass prefetches its share of every tile, which keeps the memory evenly busy.
  const int64_t pace = ceil_div(kDotStep * kBytes, passes), share = length * kBytes / passes;
  const bool to_first_level = streams_to_first_level();
  const auto multiply_tile = [&](int pass, const DotPiece& piece, int64_t ahead, int64_t output, int64_t end,
                                 int64_t gap) {
    const int first = pass * pass_rows;
    const char* weights[4];
    int count = 0;
    for (; count < columns && output + count * gap < end; ++count) weights[count] = args.weight(output + count * gap);
    with_count<kDotRows>(lesser(pass_rows, rows - first), [&](auto tile_rows) {
      constexpr int kRows = decltype(tile_rows)::value;
      with_count<dot_columns(kRows)>(count, [&](auto tile_columns) {
        dot_tile<kType, kRows, decltype(tile_columns)::value>(
            packed + first * padded, weights, piece, {ahead + pass * share, pace, to_first_level},
            args.out + first * args.outputs + output, args.outputs, gap);
      });
    });
  };
  const auto multiply_block = [&](int64_t begin, int64_t end, int64_t gap, int64_t block) {
    // Touching a later block's pages all at once lets the walks of the page table overlap.
    const int64_t touched = lesser(block_bytes, kBlockTiles * args.inputs * kBytes);
    for (int64_t at = 0; at < touched; at += 4096) {
      for (int j = 0; j < columns; ++j)
        prefetch(args.weight(begin + block), (j * gap + 2 * kBlockTiles) * stride + at, 64);
    }
    Floats kept[kBlockTiles][2][kRegisters];
    for (int first_pass = 0; first_pass < passes; first_pass += together) {
      for (int64_t k = 0; k < args.inputs; k += length) {
        for (int64_t tile = 0; tile < lesser(gap - block, kBlockTiles); ++tile) {
          for (int turn = 0; turn < together; ++turn) {
            const DotPiece piece{k, lesser(k + length, args.inputs), k + length >= args.inputs, kept[tile][turn]};
            multiply_tile(first_pass + turn, piece, bytes_ahead(tile, piece), begin + block + tile, end, gap);
          }
        }
      }
    }
  };
  // A thread streams through a part of its own, and then helps with the others: cores differ in speed.
  struct alignas(64) Cursor {
    std::atomic<int64_t> block{0};
  };
  const int64_t parts = ceil_div(args.outputs, part_outputs);
  std::vector<Cursor> cursors(parts);
  for_each_task(parts, worth_threads(args), [&](int64_t own) {
    for (int64_t turn = 0; turn < lesser<int64_t>(parts, 4); ++turn) {
      const int64_t part = (own + turn) % parts, begin = part * part_outputs;
      const int64_t end = lesser(args.outputs, begin + part_outputs), gap = ceil_div(end - begin, columns);
      for (int64_t block; (block = cursors[part].block.fetch_add(kBlockTiles, std::memory_order_relaxed)) < gap;) {
        multiply_block(begin, end, gap, block);
      }
    }
  });
  for (int64_t output = 0; args.bias && output < args.outputs; ++output) {
    const float bias = args.bias.get(output, 0);
    for (int row = 0; row < rows; ++row) args.out[row * args.outputs + output] += bias;
  }
}

// Prefetches a block of weights in step with the tiles that work on the block before it.
class BlockPrefetcher {
 public:
  BlockPrefetcher(const char* first, int64_t stride, int64_t rows, int64_t bytes, int64_t steps)
      : first_(first),
        stride_(stride),
        rows_(rows),
        bytes_(bytes),
        lines_(ceil_div(rows * ceil_div(bytes, 64), steps)) {}

  void step() {
    for (int64_t line = 0; line < lines_ && row_ < rows_; ++line) {
      prefetch(first_, row_ * stride_ + at_, 64);
      if ((at_ += 64) >= bytes_) at_ = 0, ++row_;
    }
  }

 private:
  const char* first_;
  int64_t stride_, rows_, bytes_, lines_, row_ = 0, at_ = 0;
};

// Widens `depth` inputs, from `k` on, of the kLanes weight rows from `first` on, so that outputs lie along the lanes.
template <Dtype kType>
void transpose_weights(const Linear& args, int64_t first, int64_t k, int64_t depth, float* panel, int64_t pitch) {
  constexpr int kBytes = float_bytes(kType), kPerLane = 4 / kBytes;
  const char* rows[kLanes];
  for (int lane = 0; lane < kLanes; ++lane)
    rows[lane] = args.weight(lesser(first + lane, args.outputs - 1)) + k * kBytes;
  int64_t at = 0;
  for (; at + 4 * kPerLane <= depth; at += 4 * kPerLane) {
    Floats block[4];
    SPECOPS_UNROLL for (int i = 0; i < 4; ++i) block[i] =
        gather_quads([&](int q) { return rows[4 * q + i] + at * kBytes; });
    transpose_quads(block);
    SPECOPS_UNROLL for (int i = 0; i < 4 * kPerLane; ++i) {
      Floats values = block[i / kPerLane];
      if constexpr (kType == Dtype::bfloat16) values = half_of_pairs(Words(values), i % 2);
      if constexpr (kType == Dtype::float16) {
        values = decode_float16(__builtin_convertvector(Words(values) >> (i % 2 * 16), Halves));
      }
      store(panel + (at + i) * pitch, values);
    }
  }
  for (; at < depth; ++at) {
    for (int lane = 0; lane < kLanes; ++lane) panel[at * pitch + lane] = load_float(rows[lane], kType, at);
  }
}

// Many rows: arithmetic is the cost. A panel of weights is widened once for all rows, and x is broadcast against it.
// Weights stored [inputs, outputs] come here with few rows too, in wide and shallow panels that follow their memory.
template <Dtype kType>
void multiply_many(const Linear& args, int64_t first_row, int rows) {
  constexpr int64_t kBytes = float_bytes(kType);
  const bool shallow = args.transposed && rows <= 16;
  const int64_t inputs = args.inputs, stride = args.weight.strides[0];
  const int64_t share = round_up(ceil_div(args.outputs, thread_count()), kLanes);
  const int64_t width = shallow ? lesser<int64_t>(share, 384) : kOuterWidth;
  const int64_t chunk = shallow ? 8 : round_up(ceil_div(inputs, ceil_div(inputs, 1024)), 32);
  // The extra line keeps a tile's rows in different cache sets.
  const int64_t pitch = shallow ? width + 16 : width, x_pitch = round_up(inputs, 32) + 16;
  const Scratch x(rows * x_pitch);
  for_each_task(ceil_div(rows, 16), rows * inputs * 4 > kBytesWorthThreads, [&](int64_t task) {
    for (int64_t row = task * 16; row < lesser<int64_t>(rows, task * 16 + 16); ++row) {
      memcpy(x + row * x_pitch, args.x[first_row + row], inputs * sizeof(float));
    }
  });
  const int64_t ahead_outputs = thread_count() * width;  // where this thread's next task probably starts
  share_tasks(ceil_div(args.outputs, width), worth_threads(args), [&](TaskQueue& queue) {
    const Scratch panel(chunk * pitch), sums(rows * pitch);
    for (int64_t task; queue.take(task);) {
      const int64_t begin = task * width, outputs = lesser(width, args.outputs - begin);
      const int64_t tiles = ceil_div(rows, kOuterRows) * ceil_div(outputs, kOuterWidth);
      for (int64_t k = 0; k < inputs; k += chunk) {
        const int64_t depth = lesser(chunk, inputs - k);
        for (int64_t i = 0; args.transposed && i < depth; ++i) {
          read_row(args.weight(k + i) + begin * kBytes, kType, outputs, panel + i * pitch);
        }
        for (int64_t j = 0; !args.transposed && j < outputs; j += kLanes) {
          transpose_weights<kType>(args, begin + j, k, depth, panel + j, pitch);
        }
        const bool last = k + depth == inputs;
        const int64_t next_k = last ? 0 : k + depth, next_depth = lesser(chunk, inputs - next_k);
        const int64_t next = last ? lesser(begin + ahead_outputs, args.outputs - 1) : begin;
        BlockPrefetcher ahead =
            args.transposed
                ? BlockPrefetcher(args.weight(next_k) + next * kBytes, stride, next_depth, outputs * kBytes, tiles)
                : BlockPrefetcher(args.weight(next) + next_k * kBytes, stride, outputs, next_depth * kBytes, tiles);
        outer_product<true>({x + k, x_pitch, 1, panel, pitch, sums, pitch, depth, k > 0}, rows,
                            int(round_up(outputs, kLanes)), [&] { ahead.step(); });
      }
      float* bias = panel;
      for (int64_t j = 0; j < outputs; ++j) bias[j] = args.bias.get(begin + j, 0);
      for (int row = 0; row < rows; ++row) {
        float* to = args.out + (first_row + row) * args.outputs + begin;
        for (int64_t j = 0; j < outputs; ++j) to[j] = sums[row * pitch + j] + bias[j];
      }
    }
  });
}

template <Dtype kType>
void multiply(const Linear& args) {
  constexpr int kFewRows = (kIsa == Isa::avx2 ? 5 : kIsa == Isa::avx512 ? 6 : 2) * kDotRows, kBlockRows = 512;
  if (!args.transposed && args.rows <= kFewRows) return multiply_few<kType>(args);
  const int64_t block = round_up(ceil_div(args.rows, ceil_div(args.rows, kBlockRows)), kOuterRows);
  for (int64_t first = 0; first < args.rows; first += block) {
    multiply_many<kType>(args, first, int(lesser(block, args.rows - first)));
  }
}

void linear(const Linear& args) {
  if (args.rows == 0 || args.outputs == 0) return;
  if (args.inputs == 0) {
    for (int64_t i = 0; i < args.rows * args.outputs; ++i) args.out[i] = args.bias.get(i % args.outputs, 0);
    return;
  }
  if (args.weight.type == Dtype::bfloat16) return multiply<Dtype::bfloat16>(args);
  if (args.weight.type == Dtype::float16) return multiply<Dtype::float16>(args);
  multiply<Dtype::float32>(args);
}

}  // namespace
}  // namespace specops::SPECOPS_ISA

template <specops::Isa>
void specops::linear_cpu(const Linear& args) {
  SPECOPS_ISA::linear(args);
}
template void specops::linear_cpu<specops::Isa::SPECOPS_ISA>(const Linear&);
