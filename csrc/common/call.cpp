#include "common/call.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <bit>
#include <concepts>

namespace specops {

using torch::stable::detail::to;
using Handles = std::vector<AtenTensorHandle>;

static uint64_t bits_of(double value) { return std::bit_cast<uint64_t>(value); }
static uint64_t bits_of(std::integral auto value) { return uint64_t(value); }

// FSDP and offloading libraries resize a storage to 0, and leave the tensor its shape.
static bool fits_its_storage(AtenTensorHandle handle, const Tensor& tensor) {
  const Tensor::Extent memory = tensor.extent();
  if (memory.begin == memory.end) return true;
  int64_t bytes = 0, offset = 0;
  aoti_torch_get_storage_size(handle, &bytes);
  aoti_torch_get_storage_offset(handle, &offset);
  return offset * tensor.element_bytes() + int64_t(memory.end - memory.begin) <= bytes;
}

// Seven bits to a byte. The eighth says that more follow.
void Call::describe(uint64_t word) {
  if (stack_.runs) return;
  for (; word >= 128; word >>= 7) layout_ += char(128 | (word & 127));
  layout_ += char(word);
}

void Call::describe(const Tensor& tensor) {
  describe(tensor ? tensor.dims() + 1 : 0);
  if (stack_.runs || !tensor) return;
  for (int64_t dim = 0; dim < tensor.dims(); ++dim) describe(tensor.size(dim)), describe(tensor.stride(dim));
  const int64_t address = addresses_.emplace_back(reinterpret_cast<int64_t>(tensor.data()));
  const int64_t first_alias = std::find(addresses_.begin(), addresses_.end(), address) - addresses_.begin();
  const Device device = tensor.device();
  for (int64_t word : {int64_t(tensor.torch_type()), address % 16, first_alias}) describe(word);
  describe(device.type), describe(device.index + 1);
}

Tensor Call::adopt(AtenTensorOpaque* handle, const char* name, bool required, int position) {
  Tensor tensor(handle, op, name, position);
  describe(tensor);
  if (!problem_.empty()) return tensor;
  if (stack_.has_buffers && tensor) arguments_.push_back({name, position, tensor.extent()});
  if (!tensor) {
    if (required) problem_ = tensor.name() + " must be a tensor, got None";
  } else if (!first_) {
    first_ = name;
    device = tensor.device();
  } else if (tensor.device().type != device.type || tensor.device().index != device.index) {
    problem_ = tensor.name() + " must be on " + device.name() + " like " + first_ + ", got " + tensor.device().name();
  }
  if (tensor && problem_.empty() && !fits_its_storage(handle, tensor)) {
    problem_ = tensor.name() + " must lie within its storage, which has been freed or resized";
  }
  return tensor;
}

Tensor Call::tensor(const char* name) { return adopt(to<AtenTensorHandle>(stack_.values[next_++]), name, true); }

Tensor Call::optional_tensor(const char* name) {
  return adopt(to<std::optional<AtenTensorHandle>>(stack_.values[next_++]).value_or(nullptr), name, false);
}

std::vector<Tensor> Call::adopt(const Handles& handles, const char* name) {
  std::vector<Tensor> tensors;
  tensors.reserve(handles.size());
  describe(handles.size());
  for (AtenTensorHandle handle : handles) tensors.push_back(adopt(handle, name, true, int(tensors.size())));
  return tensors;
}

std::vector<Tensor> Call::tensor_list(const char* name) { return adopt(to<Handles>(stack_.values[next_++]), name); }

std::vector<Tensor> Call::optional_tensor_list(const char* name) {
  const auto handles = to<std::optional<Handles>>(stack_.values[next_++]);
  if (handles && handles->empty() && problem_.empty())
    problem_ = std::string(name) + " must be None or hold tensors, got none";
  return adopt(handles.value_or(Handles()), name);
}

template <class T>
T Call::number() {
  const T value = to<T>(stack_.values[next_++]);
  describe(bits_of(value));
  return value;
}

bool Call::boolean() { return number<bool>(); }
int64_t Call::integer() { return number<int64_t>(); }
double Call::real() { return number<double>(); }

bool Call::optional_real(double& value) {
  const auto given = to<std::optional<double>>(stack_.values[next_++]);
  value = given.value_or(0);
  describe(given.has_value()), describe(bits_of(value));
  return given.has_value();
}

// torch's own conversion to std::string leaks on every call.
std::string Call::text() {
  const StringHandle handle = to<StringHandle>(stack_.values[next_++]);
  const char* characters = "";
  torch_string_c_str(handle, &characters);
  std::string value = characters;
  torch_delete_string(handle);
  describe(value.size());
  for (unsigned char character : value) describe(character);
  return value;
}

void Call::check_arguments() {
  if (stack_.has_buffers) buffers_ = tensor_list("out");
  if (!problem_.empty()) refuse(op, problem_);
}

void Call::check_between(const char* name, int64_t value, int64_t least, int64_t most) const {
  if (value < least || value > most) refuse(op, name, " must be from ", least, " to ", most, ", got ", value);
}

const Tensor& Call::result(std::initializer_list<int64_t> sizes, Dtype type) {
  return result(sizes.begin(), int64_t(sizes.size()), Tensor::torch_type_of(type));
}

const Tensor& Call::result(const std::vector<int64_t>& sizes, const Tensor& like) {
  return result(sizes.data(), int64_t(sizes.size()), like.torch_type());
}

const Tensor& Call::result(const int64_t* sizes, int64_t dims, int32_t torch_type) {
  const size_t position = placed_++;
  if (position >= buffers_.size()) {
    if (stack_.runs) results_[position] = Tensor::allocate(sizes, dims, torch_type, device);
    return results_[position];
  }
  const Tensor& buffer = buffers_[position].is_dense(sizes, dims, torch_type);
  // Kernels read while they write. The buffers are the last arguments, and each is compared with those before it.
  for (size_t i = 0; i < arguments_.size() - buffers_.size() + position; ++i) {
    const Argument& other = arguments_[i];
    if (other.memory.overlaps(buffer.extent())) {
      buffer.refuse("must not overlap ", Tensor::name_of(other.name, other.position));
    }
  }
  return buffer;
}

void Call::check_buffer_count() const {
  if (!stack_.has_buffers || (!buffers_.empty() && buffers_.size() <= placed_)) return;
  refuse(op, "out must hold from 1 to ", placed_, " tensors, got ", buffers_.size());
}

void Call::give_results() {
  for (size_t i = 0; !stack_.has_buffers && i < placed_; ++i) {
    stack_.values[i] = torch::stable::detail::from(results_[i].release());
  }
}

// The layout goes as integers, as torch never frees a string that an op returns.
void Call::give_description() {
  std::vector<int64_t> words((layout_.size() + 7) / 8);
  std::copy(layout_.begin(), layout_.end(), reinterpret_cast<char*>(words.data()));
  stack_.values[0] = torch::stable::detail::from(words);
  stack_.values[1] = torch::stable::detail::from(addresses_);
}

void define_op(const std::string& name, const std::string& parameters, const std::string& results, Kernels plain,
               Kernels into_buffers, bool cuda_in_python) {
  using Library = torch::stable::detail::StableLibrary;
  static Library schemas(Library::Kind::DEF, "specops", nullptr, __FILE__, __LINE__);
  static Library cpu(Library::Kind::IMPL, "specops", "CPU", __FILE__, __LINE__);
  static Library cuda(Library::Kind::IMPL, "specops", "CUDA", __FILE__, __LINE__);
  const std::string checker = "_check_" + name, signature = "(" + parameters + ") -> ";
  schemas.def((name + signature + results).c_str())
      .def((checker + signature + "(int[] layout, int[] addresses)").c_str());
  cpu.impl(name.c_str(), plain.run).impl(checker.c_str(), plain.check);
  cuda.impl(checker.c_str(), plain.check);
  if (!cuda_in_python) cuda.impl(name.c_str(), plain.run);
  if (results == "()" || name[0] == '_') return;
  const char* keyword = parameters.find('*') == std::string::npos ? ", *, " : ", ";
  define_op(name + "_out", parameters + keyword + "Tensor(z!)[] out", "()", into_buffers, {}, cuda_in_python);
}

}  // namespace specops
