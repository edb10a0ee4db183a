#pragma once

#include <cstdint>

#include "cuda/arguments.h"

namespace softlane::cuda {

/// A pack as it lies in memory.
struct alignas(kPackBytes) Raw {
  static constexpr int kWords = kPackBytes / 4;

  std::uint32_t word[kWords];
};

}  // namespace softlane::cuda
