// A tensor argument or result: its checks, and the plain views that kernels take.
#pragma once

#include <initializer_list>
#include <sstream>
#include <stdexcept>
#include <string>

#include "common/refusal.h"
#include "common/views.h"

struct AtenTensorOpaque;

namespace specops {

// Reaches Python as ValueError("specops.<op>: ...").
template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void refuse(const char* op, const Parts&... parts) {
  std::ostringstream text;
  text << "specops." << op << ": ";
  (text << ... << parts);
  throw_invalid_argument(text.str());
}

struct Device {
  int32_t type = 0;
  int32_t index = -1;

  bool is_cuda() const;
  std::string name() const;
  static Device cpu();
};

// One expected dimension: its name, and its size unless any will do.
struct Dim {
  const char* name;
  int64_t size = -1;
};

// Owns one reference to a tensor, or nothing for None. A check on None passes, and a view of None is false.
class Tensor {
 public:
  Tensor() = default;
  Tensor(AtenTensorOpaque* handle, const char* op, const char* name, int position = -1) noexcept;
  Tensor(Tensor&& other) noexcept : Tensor() { *this = std::move(other); }
  Tensor& operator=(Tensor&& other) noexcept;
  ~Tensor();

  // From a tensor's first byte to just past its last.
  struct Extent {
    uintptr_t begin = 0, end = 0;

    bool overlaps(Extent other) const { return begin < other.end && other.begin < end; }
  };

  static int32_t torch_type_of(Dtype type);
  static std::string name_of(const char* name, int position);
  static Tensor allocate(const int64_t* sizes, int64_t dims, int32_t torch_type, Device device);
  static Tensor empty(std::initializer_list<int64_t> sizes, Dtype type, Device device) {
    return allocate(sizes.begin(), int64_t(sizes.size()), torch_type_of(type), device);
  }
  Tensor copy_to_host() const;  // waits for the GPU
  AtenTensorOpaque* release();

  explicit operator bool() const { return info_.defined; }
  int64_t dims() const { return info_.dims; }
  const int64_t* sizes() const { return info_.sizes; }
  int64_t size(int64_t dim) const { return info_.sizes[dim]; }
  int64_t stride(int64_t dim) const { return info_.strides[dim]; }
  int64_t element_bytes() const;
  Dtype type() const { return info_.type; }
  Device device() const { return info_.device; }
  int32_t torch_type() const { return info_.torch_type; }
  std::string name() const { return name_of(info_.name, info_.position); }
  std::string shape() const;
  Extent extent() const;

  template <class T = char>
  T* data() const {
    return static_cast<T*>(info_.data);
  }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    specops::refuse(info_.op, name(), " ", parts...);
  }

  const Tensor& has_shape(std::initializer_list<Dim> dims) const;
  const Tensor& has_type(std::initializer_list<Dtype> types) const;
  const Tensor& is_float() const { return has_type({Dtype::float32, Dtype::bfloat16, Dtype::float16}); }
  const Tensor& is_index() const { return has_type({Dtype::int32, Dtype::int64}); }
  const Tensor& is_flag() const;  // bool, or an index
  const Tensor& has_contiguous_rows() const;
  const Tensor& is_dense(const int64_t* sizes, int64_t dims, int32_t torch_type) const;  // as `allocate` gives it
  const Tensor& is_writable() const;  // no dimension repeats an element
  const Tensor& has_size_between(int64_t dim, const char* what, int64_t least, int64_t most) const;

  Indices indices() const;
  Flags flags() const;
  Scalars scalars() const;
  FloatRows rows() const;

 private:
  AtenTensorOpaque* handle_ = nullptr;
  struct Info {
    const char* op = "";
    const char* name = "";
    int position = -1;  // in a list
    bool defined = false;
    void* data = nullptr;
    int64_t dims = 0;
    int64_t* sizes = nullptr;
    int64_t* strides = nullptr;
    int32_t torch_type = 0;
    Dtype type = Dtype::other;
    Device device;
  } info_;
};

}  // namespace specops
