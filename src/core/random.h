// The one generator of random numbers. It has no state, so threads and devices need share none.
#pragma once

#include <cstdint>

#include "core/lanes.h"

namespace softlane::core {

struct RandomBits {
  std::uint64_t low;
  std::uint64_t high;
};

/// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): 128 random bits for each counter and key.
SOFTLANE_INLINE RandomBits philox(RandomBits counter, std::uint64_t key) {
  const auto low = [](std::uint64_t x)
                       SOFTLANE_INLINE_LAMBDA { return static_cast<std::uint32_t>(x); };
  std::uint32_t x0 = low(counter.low);
  std::uint32_t x1 = low(counter.low >> 32U);
  std::uint32_t x2 = low(counter.high);
  std::uint32_t x3 = low(counter.high >> 32U);
  for (std::uint32_t round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{0xd2511f53U} * x0;
    const std::uint64_t second = std::uint64_t{0xcd9e8d57U} * x2;
    x0 = low(second >> 32U) ^ x1 ^ (low(key) + round * 0x9e3779b9U);
    x2 = low(first >> 32U) ^ x3 ^ (low(key >> 32U) + round * 0xbb67ae85U);
    x1 = low(second);
    x3 = low(first);
  }
  return {std::uint64_t{x1} << 32U | x0, std::uint64_t{x3} << 32U | x2};
}

}  // namespace softlane::core
