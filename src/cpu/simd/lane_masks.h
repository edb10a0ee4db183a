// Comparisons for the instruction sets whose masks are ordinary registers.
#pragma once

#include "cpu/simd/registers.h"

namespace softlane::cpu::SOFTLANE_ISA::simd {

template <class Register>
SOFTLANE_INLINE auto equal(Register a, Register b) {
  return a == b;
}

template <class Register>
SOFTLANE_INLINE auto less(Register a, Register b) {
  return a < b;
}

template <class Register>
SOFTLANE_INLINE auto at_most(Register a, Register b) {
  return a <= b;
}

template <class Real, class Mask, class Register>
SOFTLANE_INLINE int store_selected(Real* to, Mask mask, Register x) {
  int count = 0;
#pragma GCC unroll 4
  for (std::size_t i = 0; i < sizeof(x) / sizeof(Real); ++i) {
    to[count] = x[i];
    count -= static_cast<int>(mask[i]);
  }
  return count;
}

template <class Mask, class Register>
SOFTLANE_INLINE Register select(Mask mask, Register if_set, Register if_clear) {
  return mask ? if_set : if_clear;
}

template <class Mask, class Register>
SOFTLANE_INLINE Register zero_where(Mask mask, Register x) {
  return bits_as<Register>(~mask & bits_as<Mask>(x));
}

template <class Mask>
SOFTLANE_INLINE bool all_of(Mask mask) {
  const auto words = bits_as<U64>(mask);
  std::uint64_t all = words[0];
#pragma GCC unroll 4
  for (int i = 1; i < kRegisterBytes / 8; ++i) all &= words[i];
  return ~all == 0;
}

/// Adds 1 to the lanes of `counts` that are set in `mask`.
template <class Bits, class Mask>
SOFTLANE_INLINE Bits tally(Bits counts, Mask mask) {
  return counts - bits_as<Bits>(mask);
}

}  // namespace softlane::cpu::SOFTLANE_ISA::simd
