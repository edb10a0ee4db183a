// The formulas of core that a GPU's special function unit can do in fewer instructions. These
// overloads are more specialised than core's templates, so argument-dependent lookup prefers them.
#pragma once

#include <algorithm>

#include "core/exp.h"
#include "cuda/kernels/lanes.h"

namespace softlane::cuda {

template <int... I>
using FastLanes = LanesOf<float, Accuracy::kFast, I...>;

/// exp(x) 2^-N in two instructions, and 0 below 2^-126 without any floor.
///
/// As a ratio to peak_of(), it is within 75 u for a term that is not flushed: 44 u from rounding an
/// exponent of up to 126, 20 u from rounding log2(e), and 5 u from each use of the instruction.
template <int... I>
SOFTLANE_INLINE FastLanes<I...> scaled_exp(const FastLanes<I...>& x, const FastLanes<I...>& rounder,
                                           const FastLanes<I...>& /*floor*/) {
  using C = core::Constants<float>;
  using V = FastLanes<I...>;
  const V power = mul_add(x, V(C::kLog2E), rounder - V(C::kRounder + C::kBias));
  return V::of(device::fast_exp2(power.lane[I])...);
}

/// Taken as the terms are, so that the error of log2(e) grows only with their distance from it.
template <int... I>
SOFTLANE_INLINE core::DoubleWord<FastLanes<I...>> peak_of(
    const core::Shift<FastLanes<I...>>& shift) {
  return core::double_word(core::shifted_exp(shift, core::saturate(shift.max)));
}

/// For a quotient that is in range. A step of Newton's method leaves it correctly rounded but for
/// about one in 2^23, and a second step for all (Markstein).
template <class T, Accuracy kAccuracy, int... I>
SOFTLANE_INLINE LanesOf<T, kAccuracy, I...> moderate_quotient(const LanesOf<T, kAccuracy, I...>& x,
                                                              T divisor, T inverse) {
  using V = LanesOf<T, kAccuracy, I...>;
  const auto refined = [&](const V& q) SOFTLANE_INLINE_LAMBDA {
    return mul_add(mul_add(q, V(-divisor), x), V(inverse), q);
  };
  const V nearly = refined(x * V(inverse));
  return kAccuracy == Accuracy::kFast ? nearly : refined(nearly);
}

/// The instruction that gives x can clamp it for free.
template <Accuracy kAccuracy, int... I>
SOFTLANE_INLINE LanesOf<float, kAccuracy, I...> at_least_zero(
    const LanesOf<float, kAccuracy, I...>& x) {
  return x.of(device::clamp_to_unit(x.lane[I])...);
}

/// To within 3 ULP, as core's is. It serves both accuracies, so that a forward and a backward pass
/// agree on which capped logit is the largest. The hardware's own tanh has only 11 bits.
template <Accuracy kAccuracy, int... I>
SOFTLANE_INLINE LanesOf<float, kAccuracy, I...> hyperbolic_tangent(
    const LanesOf<float, kAccuracy, I...>& y) {
  using C = core::Constants<float>;
  using V = LanesOf<float, kAccuracy, I...>;
  const V square = y * y;
  const V below_one = mul_add(y * square, C::tanh_tail(square), y);
  // Most logits lie within their cap. Squares are ordered as their bits are, with NaN last, and one
  // instruction takes the largest of three integers.
  std::uint32_t largest = 0;
  ((largest = std::max(largest, core::bits_as<std::uint32_t>(square.lane[I]))), ...);
  if (core::bits_as<float>(largest) < 1) return below_one;
  // 1 - 2 / (exp(2 |y|) + 1), which would cancel for a smaller y.
  const V power = magnitude(y) * V(2 * C::kLog2E);
  const V share = V::of(device::fast_reciprocal(device::fast_exp2(power.lane[I]) + 1)...);
  const V size = mul_add(share, V(-2), V(1));
  return select(less(square, V(1)), below_one, V::of(std::copysign(size.lane[I], y.lane[I])...));
}

}  // namespace softlane::cuda
