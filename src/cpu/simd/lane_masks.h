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

template <class Mask, class Register>
SOFTLANE_INLINE Register select(Mask mask, Register if_set, Register if_clear) {
  return mask ? if_set : if_clear;
}

}  // namespace softlane::cpu::SOFTLANE_ISA::simd
