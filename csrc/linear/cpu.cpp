#include "common/threads.h"
#include "common/tiles.h"
#include "linear/linear.h"
#include <cstdlib>
static int knob(const char* n, int d) { const char* v = getenv(n); return v ? atoi(v) : d; }

namespace specops::SPECOPS_ISA {
namespace {

bool worth_threads(const Linear& args) { return args.inputs * args.outputs * (args.rows + 3) > 1 << 19; }

// Few rows: reading the weights is the cost, so they go from memory straight into the multipliers.
template <Dtype kType>
void multiply_few(const Linear& args) {
  const int rows = int(args.rows), passes = int(ceil_div(rows, kDotRows)), pass_rows = int(ceil_div(rows, passes));
  const int64_t padded = round_up(args.inputs, kDotStep);
  const Scratch packed(rows * padded);
  for (int row = 0; row < rows; ++row) {
    const int first = row - row % pass_rows;
    pack_dot_row(args.x[row], args.inputs, kType, row - first, lesser(pass_rows, rows - first), packed + first * padded);
  }
  // A tile's weight rows come from far-apart parts of the task: several long streams get more of the memory's
  // bandwidth than one.
  const int columns = dot_columns(pass_rows);
  const int64_t wanted = knob("TASKS", 1) * thread_count();
  const int64_t task_outputs = round_up(ceil_div(args.outputs, wanted), columns);
  const int64_t ahead = knob("AHEAD", 1024);
  for_each_task(ceil_div(args.outputs, task_outputs), worth_threads(args), [&](int64_t task) {
    const int64_t begin = task * task_outputs, end = lesser(args.outputs, begin + task_outputs);
    const int64_t gap = ceil_div(end - begin, columns);
    for (int64_t output = begin; output < begin + gap; ++output) {
      const int count = int(ceil_div(end - output, gap));
      const char* weights[4];
      for (int j = 0; j < count; ++j) weights[j] = args.weight(output + j * gap);
      for (int first = 0; first < rows; first += pass_rows) {
        with_count<kDotRows>(lesser(pass_rows, rows - first), [&](auto tile_rows) {
          constexpr int kRows = decltype(tile_rows)::value;
          with_count<dot_columns(kRows)>(count, [&](auto tile_columns) {
            dot_tile<kType, kRows, decltype(tile_columns)::value>(packed + first * padded, weights, args.inputs,
                                                                  first ? 0 : ahead,
                                                                  args.out + first * args.outputs + output,
                                                                  args.outputs, gap);
          });
        });
      }
    }
    for (int64_t output = begin; args.bias && output < end; ++output) {
      const float bias = args.bias.get(output, 0);
      for (int row = 0; row < rows; ++row) args.out[row * args.outputs + output] += bias;
    }
  });
}

// Prefetches a block of weights in step with the tiles that work on the block before it.
class BlockPrefetcher {
 public:
  BlockPrefetcher(const char* first, int64_t stride, int64_t rows, int64_t bytes, int64_t steps)
      : first_(first), stride_(stride), rows_(rows), bytes_(bytes), lines_(ceil_div(rows * ceil_div(bytes, 64), steps)) {}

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

// Many rows: arithmetic is the cost. Rows of x lie along the lanes, and blocks of weights are widened once for all.
void multiply_many(const Linear& args, int64_t first_row, int rows) {
  const int kOutputs = knob("NB", 48), kDepth = knob("KC", 256);
  const int kPitch = kDepth + 16;  // keeps a tile's rows in different cache sets
  const int width = int(round_up(rows, kLanes)), panels = int(ceil_div(width, kOuterWidth));
  const int64_t inputs = args.inputs, bytes = float_bytes(args.weight.type);
  const Scratch packed(panels * inputs * kOuterWidth);  // [panel, input, row]
  const int64_t pieces = ceil_div(inputs, kDepth);
  for_each_task(panels * pieces, rows * inputs * 16 > kBytesWorthThreads, [&](int64_t task) {
    const int64_t panel = task / pieces, begin = task % pieces * kDepth, end = lesser(inputs, begin + kDepth);
    for (int64_t row = panel * kOuterWidth; row < lesser<int64_t>(width, (panel + 1) * kOuterWidth); ++row) {
      float* to = packed + panel * inputs * kOuterWidth + row % kOuterWidth;
      const float* from = row < rows ? args.x[first_row + row] : nullptr;
      for (int64_t k = begin; k < end; ++k) to[k * kOuterWidth] = from ? from[k] : 0;
    }
  });
  share_tasks(ceil_div(args.outputs, kOutputs), worth_threads(args), [&](TaskQueue& queue) {
    const Scratch weights(kOutputs * kPitch), sums(panels * kOutputs * kOuterWidth);  // sums: [panel, output, row]
    for (int64_t task; queue.take(task);) {
      const int64_t begin = task * kOutputs;
      const int outputs = int(lesser<int64_t>(kOutputs, args.outputs - begin));
      for (int64_t k = 0; k < inputs; k += kDepth) {
        const int64_t depth = lesser<int64_t>(kDepth, inputs - k), next = k + depth;
        for (int j = 0; j < outputs; ++j) {
          read_row(args.weight(begin + j) + k * bytes, args.weight.type, depth, weights + j * kPitch);
        }
        BlockPrefetcher ahead(args.weight(begin) + next * bytes, args.weight.strides[0], outputs,
                              lesser<int64_t>(kDepth, inputs - next) * bytes, panels * ceil_div(outputs, kOuterRows));
        for (int panel = 0; panel < panels; ++panel) {
          const OuterProduct product{weights, kPitch, 1, packed + (panel * inputs + k) * kOuterWidth, kOuterWidth,
                                     sums + panel * kOutputs * kOuterWidth, kOuterWidth, depth, k > 0};
          outer_product(product, outputs, lesser(kOuterWidth, width - panel * kOuterWidth), [&] { ahead.step(); });
        }
      }
      for (int j = 0; j < outputs; ++j) weights[j] = args.bias.get(begin + j, 0);
      for (int row = 0; row < rows; ++row) {
        const float* from = sums + row / kOuterWidth * kOutputs * kOuterWidth + row % kOuterWidth;
        float* to = args.out + (first_row + row) * args.outputs + begin;
        for (int j = 0; j < outputs; ++j) to[j] = from[j * kOuterWidth] + weights[j];
      }
    }
  });
}

// Weights stored [inputs, outputs]: the outputs already lie along the lanes, and x is broadcast.
void multiply_transposed(const Linear& args, int64_t first_row, int rows) {
  const int kOutputs = rows <= 16 ? knob("TN", 384) : knob("TN2", 128), kDepth = rows <= 16 ? knob("TK", 16) : knob("TK2", 128);
  const int pitch = kOutputs + 16;
  const int64_t inputs = args.inputs, bytes = float_bytes(args.weight.type), x_pitch = inputs + 16;
  const Scratch x(rows * x_pitch);
  for (int row = 0; row < rows; ++row) memcpy(x + row * x_pitch, args.x[first_row + row], inputs * sizeof(float));
  share_tasks(ceil_div(args.outputs, kOutputs), worth_threads(args), [&](TaskQueue& queue) {
    const Scratch weights(kDepth * pitch), sums(rows * pitch);
    for (int64_t task; queue.take(task);) {
      const int64_t begin = task * kOutputs;
      const int outputs = int(lesser<int64_t>(kOutputs, args.outputs - begin)), width = int(round_up(outputs, kLanes));
      for (int64_t k = 0; k < inputs; k += kDepth) {
        const int64_t depth = lesser<int64_t>(kDepth, inputs - k);
        for (int64_t i = 0; i < depth; ++i) {
          const char* row = args.weight(k + i) + begin * bytes;
          prefetch(row, 8 * args.weight.strides[0], outputs * bytes);
          read_row(row, args.weight.type, outputs, weights + i * pitch);
        }
        outer_product({x + k, x_pitch, 1, weights, pitch, sums, pitch, depth, k > 0}, rows, width, [] {});
      }
      for (int j = 0; j < outputs; ++j) weights[j] = args.bias.get(begin + j, 0);
      for (int row = 0; row < rows; ++row) {
        float* to = args.out + (first_row + row) * args.outputs + begin;
        for (int j = 0; j < outputs; ++j) to[j] = sums[row * pitch + j] + weights[j];
      }
    }
  });
}

void linear(const Linear& args) {
  if (args.rows == 0 || args.outputs == 0) return;
  if (args.inputs == 0) {
    for (int64_t i = 0; i < args.rows * args.outputs; ++i) args.out[i] = args.bias.get(i % args.outputs, 0);
    return;
  }
  if (!args.transposed && args.rows <= knob("FEW", 2 * kDotRows)) {
    if (args.weight.type == Dtype::bfloat16) return multiply_few<Dtype::bfloat16>(args);
    if (args.weight.type == Dtype::float16) return multiply_few<Dtype::float16>(args);
    return multiply_few<Dtype::float32>(args);
  }
  const int64_t kBlockRows = knob("MB", 256);
  const int64_t block = round_up(ceil_div(args.rows, ceil_div(args.rows, kBlockRows)), kOuterWidth);
  for (int64_t first = 0; first < args.rows; first += block) {
    (args.transposed ? multiply_transposed : multiply_many)(args, first, int(lesser(block, args.rows - first)));
  }
}

}  // namespace
}  // namespace specops::SPECOPS_ISA

template <specops::Isa>
void specops::linear_cpu(const Linear& args) {
  SPECOPS_ISA::linear(args);
}
template void specops::linear_cpu<specops::Isa::SPECOPS_ISA>(const Linear&);
