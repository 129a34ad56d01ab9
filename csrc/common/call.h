// From torch's dispatcher to an op: reading the arguments, registering the schema, choosing the device.
//
// An op is a struct derived from Call. Its members read the arguments in the schema's order, `check()` holds the one
// set of checks for every back end, `place_results()` asks for each result in turn, and `run()` starts a kernel.
#pragma once

#include <vector>

#include "common/device.h"
#include "common/isa.h"
#include "common/tensor.h"

namespace specops {

struct Stack {
  uint64_t* values;
  bool runs;         // and does not only check
  bool has_buffers;  // the last argument is `out`, the caller's memory for the first results
};

class Call {
 public:
  Call(const char* op, Stack stack) : op(op), stack_(stack) {}

  // Reading never throws, so that every argument has an owner before the first error. What it found is raised here.
  void check_arguments();

  void place_results() {}
  void check_buffer_count() const;
  void give_results();
  void give_description();

 protected:
  Tensor tensor(const char* name);
  Tensor optional_tensor(const char* name);
  std::vector<Tensor> tensor_list(const char* name);
  std::vector<Tensor> optional_tensor_list(const char* name);  // empty for None
  bool boolean();
  int64_t integer();
  double real();
  bool optional_real(double& value);
  std::string text();

  void check_between(const char* name, int64_t value, int64_t least, int64_t most) const;
  bool on_gpu() const { return runs_on_gpu(device); }

  // The next result, contiguous: the caller's buffer, or new memory. `like` gives a type that Dtype may lack.
  const Tensor& result(std::initializer_list<int64_t> sizes, Dtype type);
  const Tensor& result(const std::vector<int64_t>& sizes, const Tensor& like);

  const char* const op;
  Device device;  // of the first tensor; all the others must share it

 private:
  Tensor adopt(AtenTensorOpaque* handle, const char* name, bool required, int position = -1);
  std::vector<Tensor> adopt(const std::vector<AtenTensorOpaque*>& handles, const char* name);

  const Tensor& result(const int64_t* sizes, int64_t dims, int32_t torch_type);

  template <class T>
  T number();
  void describe(uint64_t word);
  void describe(const Tensor& tensor);

  struct Argument {
    const char* name;
    int position;
    Tensor::Extent memory;
  };
  static constexpr size_t kMaxResults = 7;

  const Stack stack_;
  int next_ = 0;
  std::vector<Argument> arguments_;  // listed only if there are buffers
  std::vector<Tensor> buffers_;
  Tensor results_[kMaxResults];
  size_t placed_ = 0;
  const char* first_ = nullptr;
  std::string problem_;
  // Filled only by a check. Calls with one layout differ in nothing but their tensors' addresses and contents.
  std::string layout_;
  std::vector<int64_t> addresses_;
};

using BoxedKernel = void (*)(uint64_t* stack, uint64_t arguments, uint64_t results);

struct Kernels {
  BoxedKernel run, check;
};

// Defines specops::<name>, and specops::_check_<name>, through which Python back ends use the same checks. That gives
// the call's layout and addresses, by which Triton launches are repeated. A public op with results also gets <name>_out
// and its check. An overload would not do: opcheck refuses ops that have several.
void define_op(const std::string& name, const std::string& parameters, const std::string& results, Kernels plain,
               Kernels into_buffers, bool cuda_in_python);

template <class Op>
struct Define {
  Define(const char* parameters, const char* results, bool cuda_in_python = false) {
    define_op(Op::kName, parameters, results, {boxed<true, false>, boxed<false, false>},
              {boxed<true, true>, boxed<false, true>}, cuda_in_python);
  }

  template <bool kRuns, bool kHasBuffers>
  static void boxed(uint64_t* values, uint64_t, uint64_t) {
    call({values, kRuns, kHasBuffers});
  }

  __attribute__((noinline)) static void call(Stack stack) {
    Op op(Op::kName, stack);
    op.check_arguments();
    op.check();
    op.place_results();
    op.check_buffer_count();
    if (!stack.runs) return op.give_description();
    op.run();
    op.give_results();
  }
};

}  // namespace specops
