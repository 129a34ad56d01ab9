// A thread keeps its large blocks for its next call, though never more of them than it has used at once. The heap would
// give them back to the system, and mapping them anew in each layer costs a prefill an eighth of its time.
#include "common/scratch.h"

#include <iterator>
#include <map>
#include <memory>
#include <new>
#include <utility>

namespace specops {
namespace {

constexpr std::align_val_t kAlignment{64};

struct Free {
  void operator()(void* data) const { ::operator delete(data, kAlignment); }
};
using Block = std::unique_ptr<void, Free>;

thread_local std::multimap<size_t, Block> spare;  // by size

bool is_kept([[maybe_unused]] size_t size) {
#ifdef __SANITIZE_ADDRESS__
  return false;  // a larger block would hide an overrun
#else
  return size >= 1 << 20 && size <= 64 << 20;
#endif
}

}  // namespace

void* Bytes::grow(size_t size) {
  release();
  if (is_kept(size) && !spare.empty()) {
    if (const auto fit = spare.lower_bound(size); fit != spare.end()) {
      size_ = fit->first;
      return data_ = spare.extract(fit).mapped().release();
    }
    spare.erase(std::prev(spare.end()));
  }
  size_ = size;
  return data_ = ::operator new(size, kAlignment);
}

void Bytes::release() {
  Block block(std::exchange(data_, nullptr));
  if (block && is_kept(size_)) spare.emplace(size_, std::move(block));
}

}  // namespace specops
