#include "cpu/block_cache.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <string_view>

#include "core/message.h"
#include "core/os.h"

namespace softlane::cpu {
namespace {

constexpr std::size_t kPage = 4096;

/// The freed blocks, oldest first.
std::array<MemoryBlock, 32> cached;
std::size_t cached_count = 0;
std::size_t cached_bytes = 0;
/// cache_limit(), once there has been a block.
std::size_t kept_bytes = 0;
std::mutex cache_mutex;
/// A child must not inherit the lock from a thread that it does not have.
[[maybe_unused]] const bool kLocksForFork = os::at_fork(
    [] { cache_mutex.lock(); }, [] { cache_mutex.unlock(); }, [] { cache_mutex.unlock(); });

MemoryBlock remove_cached(std::size_t index) {
  const MemoryBlock block = cached[index];
  std::copy(cached.begin() + index + 1, cached.begin() + cached_count, cached.begin() + index);
  --cached_count;
  cached_bytes -= block.bytes;
  return block;
}

void free_oldest() { os::free(remove_cached(0).data); }

std::size_t read_limit() {
  const char* value = std::getenv("SOFTLANE_CACHE_MB");  // NOLINT(concurrency-mt-unsafe): only read
  std::uint32_t megabytes = 512;
  if (value != nullptr && *value != '\0') {
    const std::string_view text(value);
    const auto [end, error] = std::from_chars(value, value + text.size(), megabytes);
    if (error != std::errc() || *end != '\0') {
      core::fail<ValueError>("softlane", "SOFTLANE_CACHE_MB is '", text,
                             "', but must be a whole number, 0 or more");
    }
  }
  return std::size_t{megabytes} << 20U;
}

}  // namespace

std::size_t cache_limit() {
  static const std::size_t limit = read_limit();
  return limit;
}

MemoryBlock acquire_block(std::size_t bytes) {
  const bool is_cacheable = bytes <= cache_limit();
  // Eight sizes for each power of two, so that batches of varying length find each other's blocks.
  if (const std::size_t step = std::bit_floor(bytes) / 8; step > 0 && is_cacheable) {
    bytes = (bytes + step - 1) / step * step;
  }
  const std::lock_guard lock(cache_mutex);
  kept_bytes = cache_limit();
  for (std::size_t i = cached_count; i-- > 0;) {
    if (cached[i].bytes == bytes) return remove_cached(i);
  }
  void* data = os::allocate(bytes);
  if (data == nullptr) {
    while (cached_count > 0) free_oldest();
    data = os::allocate(bytes);
  }
  return {data, bytes};
}

void release_block(MemoryBlock block) noexcept {
  const std::lock_guard lock(cache_mutex);
  if (block.bytes > kept_bytes) return os::free(block.data);
  while (cached_count == cached.size() || cached_bytes + block.bytes > kept_bytes) free_oldest();
  cached[cached_count++] = block;
  cached_bytes += block.bytes;
}

void free_block(MemoryBlock block) noexcept { os::free(block.data); }

void empty_cache() {
  const std::lock_guard lock(cache_mutex);
  while (cached_count > 0) free_oldest();
  os::trim_heap();
}

ResultBlock::ResultBlock(std::string_view op, std::size_t bytes, const void* input)
    : block_(acquire_block(bytes + kPage)) {
  if (block_.data == nullptr)
    core::fail<MemoryError>(op, "could not allocate ", bytes, " bytes for the result");
  // Half a page from the input: a load waits for any recent store with the same place in a page.
  const std::uintptr_t wanted = reinterpret_cast<std::uintptr_t>(input) + kPage / 2;
  const std::uintptr_t skip =
      (wanted - reinterpret_cast<std::uintptr_t>(block_.data)) % kPage / 64 * 64;
  data_ = static_cast<std::byte*>(block_.data) + skip;
}

}  // namespace softlane::cpu
