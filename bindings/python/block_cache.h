// Memory for large results.
//
// Fresh pages cost more to fault in than a softmax costs to compute, and the C library returns
// large blocks to the system as soon as they are freed. So freed results are kept, up to a limit,
// for the next call of a similar size. The GIL guards the cache.
#pragma once

#include <cstddef>

namespace softlane::python {

struct MemoryBlock {
  void* data;
  std::size_t bytes;
};

/// At least `bytes` bytes, aligned to a cache line. `data` is null if there is no memory.
MemoryBlock acquire_block(std::size_t bytes);

void release_block(MemoryBlock block) noexcept;

/// The most bytes that the cache keeps: SOFTLANE_CACHE_MB, or else 512 MiB.
std::size_t cache_limit();

}  // namespace softlane::python
