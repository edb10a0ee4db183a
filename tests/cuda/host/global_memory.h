// The memory that kernels on the host may touch, and a count of what they move.
#pragma once

#include <cstddef>
#include <cstdint>

namespace softlane::cuda::host {

/// In bytes.
struct Traffic {
  std::int64_t read = 0;
  std::int64_t written = 0;
  /// Of both, those moved 128 bits at a time.
  std::int64_t in_packs = 0;
};

struct Allocation {
  /// Pinned host memory, which every device can reach.
  static constexpr int kHost = -1;

  std::byte* data;
  std::size_t bytes;
  int device;
  /// Whether its stream has reached the allocation, and not yet the release.
  bool is_live;
  Traffic traffic;

  bool holds(const void* address, std::size_t size) const {
    const auto offset =
        reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(data);
    return offset < bytes && size <= bytes - offset;
  }
};

/// Aligned as CUDA's are, and full of NaN.
Allocation& allocate(std::size_t bytes, int device);
void release(const Allocation& allocation);

/// The allocation that has the byte at `address`, or null.
Allocation* find_allocation(const void* address);

}  // namespace softlane::cuda::host
