#include <cstring>
#include <numeric>
#include <vector>

#include "common/threads.h"
#include "common/tiles.h"
#include "experts/experts.h"
#include "linear/linear.h"

namespace specops::SPECOPS_ISA {
namespace {

// Some of an expert's outputs, for the choices from `first` on in the sorted order.
struct Task {
  int64_t expert, first, rows, begin, outputs;
};

// Up to here, `linear` sums in one order on every instruction set, so that no row's bits depend on the other rows.
constexpr int64_t kBlockRows = 2 * kDotRows;
constexpr int64_t kLeastOutputs = 64, kCachedBytes = 256 << 10;

// A whole matrix streams best. But one that several blocks of rows meet goes in pieces that stay in the cache, and the
// last tasks shrink, so that the threads finish together.
std::vector<Task> plan_tasks(const ExpertWeights& weights, const std::vector<int64_t>& starts) {
  const int64_t threads = thread_count(), cached = kCachedBytes / (weights.inputs * float_bytes(weights.rows.type) + 1);
  int64_t left = 0;  // outputs, over the experts that were chosen
  for (int64_t expert = 0; expert < weights.count; ++expert) {
    if (starts[expert + 1] > starts[expert]) left += weights.outputs;
  }
  std::vector<Task> tasks;
  for (int64_t expert = 0; expert < weights.count; ++expert) {
    const int64_t rows = starts[expert + 1] - starts[expert];
    for (int64_t begin = 0; rows && begin < weights.outputs;) {
      const int64_t share = ceil_div(left, threads), wanted = rows > kBlockRows ? lesser(share, cached + 1) : share;
      const int64_t outputs = lesser(round_up(wanted, kLeastOutputs), weights.outputs - begin);
      tasks.push_back({expert, starts[expert], rows, begin, outputs});
      begin += outputs, left -= outputs;
    }
  }
  return tasks;
}

void expert_linear(const ExpertLinear& args) {
  const ExpertWeights& weights = args.weights;
  const int64_t pairs = args.tokens * args.choices;
  // A counting sort puts each expert's rows together.
  std::vector<int64_t> starts(weights.count + 1);
  for (int64_t pair = 0; pair < pairs; ++pair) ++starts[args.experts(pair / args.choices, pair % args.choices)];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<const float*> inputs(pairs);
  std::vector<float*> results(pairs);
  for (int64_t pair = pairs - 1; pair >= 0; --pair) {
    const int64_t token = pair / args.choices, choice = pair % args.choices, at = --starts[args.experts(token, choice)];
    inputs[at] = args.x + token * args.x_strides[0] + choice * args.x_strides[1];
    results[at] = args.out + pair * weights.outputs;
  }

  const std::vector<Task> tasks = plan_tasks(weights, starts);
  const int64_t output_bytes = weights.transposed ? float_bytes(weights.rows.type) : weights.rows.strides[1];
  const bool worth_threads = pairs * weights.inputs * weights.outputs > kBytesWorthThreads;
  share_tasks(int64_t(tasks.size()), worth_threads, [&](TaskQueue& queue) {
    Buffer<float> buffer;
    for (int64_t at; queue.take(at);) {
      const auto [expert, first, rows, begin, outputs] = tasks[at];
      const FloatRows matrix{weights.rows(expert) + begin * output_bytes, {weights.rows.strides[1]}, weights.rows.type};
      float* sums = buffer.reserve(rows * outputs);
      const int64_t block = weights.transposed ? rows : kBlockRows;  // those have one order for any number
      for (int64_t row = 0; row < rows; row += block) {
        linear_cpu<kIsa>({&inputs[first + row],
                          matrix,
                          weights.transposed,
                          {},
                          sums + row * outputs,
                          lesser(block, rows - row),
                          weights.inputs,
                          outputs});
      }
      for (int64_t row = 0; row < rows; ++row) {
        float* to = results[first + row] + begin;
        memcpy(to, sums + row * outputs, outputs * sizeof(float));
        for (int64_t j = 0; args.bias && j < outputs; ++j) to[j] += args.bias(expert, begin + j);
      }
    }
  });
}

}  // namespace
}  // namespace specops::SPECOPS_ISA

template <specops::Isa>
void specops::expert_linear_cpu(const ExpertLinear& args) {
  SPECOPS_ISA::expert_linear(args);
}
template void specops::expert_linear_cpu<specops::Isa::SPECOPS_ISA>(const ExpertLinear&);
