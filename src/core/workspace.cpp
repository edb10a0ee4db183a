#include <new>

#include "core/message.h"
#include "softlane/context.h"

namespace softlane {
namespace {
constexpr std::size_t kAlignment = 128;
}

Workspace::~Workspace() { release(); }

void Workspace::release() {
  if (data_ != nullptr) memory_->deallocate(data_, size_, kAlignment);
  data_ = nullptr;
  size_ = 0;
}

std::byte* Workspace::reserve(std::size_t bytes) {
  if (bytes <= size_) return data_;
  release();
  try {
    data_ = static_cast<std::byte*>(memory_->allocate(bytes, kAlignment));
  } catch (const std::bad_alloc&) {
    core::fail<MemoryError>("softlane", "could not allocate ", bytes, " bytes of scratch memory");
  }
  size_ = bytes;
  return data_;
}

}  // namespace softlane
