// Uninitialised memory for the CPU kernels. It starts on a cache line, and is allocated only if it is asked for.
#pragma once

#include <cstddef>
#include <cstdint>

namespace specops {

class Bytes {
 public:
  Bytes() = default;
  Bytes(const Bytes&) = delete;
  Bytes& operator=(const Bytes&) = delete;
  ~Bytes() { release(); }

  // Growing loses the contents.
  void* reserve(size_t size) { return data_ && size <= size_ ? data_ : grow(size); }

 private:
  void* grow(size_t size);
  void release();

  void* data_ = nullptr;
  size_t size_ = 0;
};

template <class T>
class Buffer {
 public:
  T* reserve(int64_t count) { return static_cast<T*>(bytes_.reserve(count * sizeof(T))); }

 private:
  Bytes bytes_;
};

class Scratch {
 public:
  explicit Scratch(int64_t count) : data_(buffer_.reserve(count)) {}
  operator float*() const { return data_; }

 private:
  Buffer<float> buffer_;
  float* data_;
};

}  // namespace specops
