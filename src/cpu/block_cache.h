// Memory for large results.
//
// Fresh pages cost more to fault in than a softmax costs to compute, and the C library returns
// large blocks to the system as soon as they are freed. So freed results are kept, up to a limit,
// for the next call of a similar size.
#pragma once

#include <cstddef>
#include <string_view>

namespace softlane::cpu {

/// The C library reuses smaller blocks well.
inline constexpr std::size_t kCachedFromBytes = 64 << 10;

struct MemoryBlock {
  void* data;
  std::size_t bytes;
};

/// At least `bytes` bytes, aligned to a cache line. `data` is null if there is no memory.
MemoryBlock acquire_block(std::size_t bytes);

void release_block(MemoryBlock block) noexcept;

/// Gives a block straight back to the system.
void free_block(MemoryBlock block) noexcept;

/// Frees the blocks that are kept.
void empty_cache();

/// A block for the result of an op, placed to suit its input.
class ResultBlock {
 public:
  /// Throws MemoryError.
  ResultBlock(std::string_view op, std::size_t bytes, const void* input);
  ResultBlock(const ResultBlock&) = delete;
  ResultBlock& operator=(const ResultBlock&) = delete;
  ~ResultBlock() { release_block(block_); }

  void* data() const { return data_; }

 private:
  MemoryBlock block_;
  void* data_;
};

/// The most bytes that the cache keeps: SOFTLANE_CACHE_MB, or else 512 MiB.
std::size_t cache_limit();

}  // namespace softlane::cpu
