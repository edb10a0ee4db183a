// A few values in one thread's registers, with the operations that core's formulas are written in.
#pragma once

#include <limits>
#include <utility>

#include "core/constants.h"
#include "core/dispatch.h"
#include "cuda/kernel.h"
#include "cuda/kernels/device.h"

namespace softlane::cuda {

template <class T, Accuracy kAccuracy, int... I>
struct LanesOf {
  using Real = T;
  using V = LanesOf;
  static constexpr int kSize = sizeof...(I);
  static constexpr bool kHasFastExp = kAccuracy == Accuracy::kFast;

  T lane[kSize];

  LanesOf() = default;
  SOFTLANE_INLINE explicit LanesOf(T x) : lane{(void(I), x)...} {}

  template <Accuracy kOther>
  SOFTLANE_INLINE explicit LanesOf(const LanesOf<T, kOther, I...>& other)
      : lane{other.lane[I]...} {}

  /// Lane i is `f(i)`.
  template <class F>
  SOFTLANE_INLINE static V generate(F&& f) {
    return of(f(I)...);
  }

  /// Without the first lane, and with `last` after the others.
  SOFTLANE_INLINE V shifted_down(T last) const {
    return of((I + 1 < kSize ? lane[(I + 1) % kSize] : last)...);
  }

  friend SOFTLANE_INLINE T first_lane(const V& a) { return a.lane[0]; }

  friend SOFTLANE_INLINE V operator+(const V& a, const V& b) {
    return of(a.lane[I] + b.lane[I]...);
  }
  friend SOFTLANE_INLINE V operator-(const V& a, const V& b) {
    return of(a.lane[I] - b.lane[I]...);
  }
  friend SOFTLANE_INLINE V operator*(const V& a, const V& b) {
    return of(a.lane[I] * b.lane[I]...);
  }
  friend SOFTLANE_INLINE V operator/(const V& a, const V& b) {
    if constexpr (kAccuracy == Accuracy::kFast) {
      // The formulas divide only by sums of exponentials, which are far from the ends of the range.
      return of(a.lane[I] * device::fast_reciprocal(b.lane[I])...);
    } else {
      return of(a.lane[I] / b.lane[I]...);
    }
  }
  friend SOFTLANE_INLINE V operator-(const V& a) { return of(-a.lane[I]...); }

  friend SOFTLANE_INLINE V fused_mul_add(const V& a, const V& b, const V& c) {
    return of(core::fused_mul_add(a.lane[I], b.lane[I], c.lane[I])...);
  }
  friend SOFTLANE_INLINE V mul_add(const V& a, const V& b, const V& c) {
    return fused_mul_add(a, b, c);
  }
  friend SOFTLANE_INLINE V times_one_plus(const V& a, const V& b) { return fused_mul_add(b, a, a); }

  friend SOFTLANE_INLINE V maximum(const V& a, const V& b) {
    return of(device::maximum(a.lane[I], b.lane[I])...);
  }
  friend SOFTLANE_INLINE V minimum(const V& a, const V& b) {
    return of(device::minimum(a.lane[I], b.lane[I])...);
  }
  friend SOFTLANE_INLINE V magnitude(const V& a) { return of(core::magnitude(a.lane[I])...); }

  struct Mask {
    bool lane[kSize];
  };
  template <class F>
  SOFTLANE_INLINE static Mask mask_where(F&& f) {
    return {{f(I)...}};
  }
  friend SOFTLANE_INLINE Mask equal(const V& a, const V& b) {
    return {{a.lane[I] == b.lane[I]...}};
  }
  friend SOFTLANE_INLINE Mask less(const V& a, const V& b) {
    return {{(a.lane[I] < b.lane[I])...}};
  }
  friend SOFTLANE_INLINE V select(const Mask& mask, const V& if_set, const V& if_clear) {
    return of((mask.lane[I] ? if_set.lane[I] : if_clear.lane[I])...);
  }
  friend SOFTLANE_INLINE V zero_where(const Mask& mask, const V& a) {
    return select(mask, V(0), a);
  }
  friend SOFTLANE_INLINE bool all_of(const Mask& mask) { return (mask.lane[I] && ...); }

  /// The power of two whose exponent field is the low bits of a.
  friend SOFTLANE_INLINE V low_bits_to_exponent(const V& a) {
    return of(core::bits_as<T>(core::bits_as<Bits>(a.lane[I]) << kFractionBits)...);
  }
  /// The inverse: the exponent field of a positive a, plus 1.5 * 2^kFractionBits.
  friend SOFTLANE_INLINE V exponent_to_low_bits(const V& a) {
    const auto rounder = core::bits_as<Bits>(static_cast<T>(3LL << (kFractionBits - 1)));
    return of(core::bits_as<T>(core::bits_as<Bits>(a.lane[I]) >> kFractionBits | rounder)...);
  }

  // For the friends above.
  using Bits = std::conditional_t<std::is_same_v<T, float>, std::uint32_t, std::uint64_t>;
  static constexpr unsigned kFractionBits = std::numeric_limits<T>::digits - 1;

  template <class... Values>
  SOFTLANE_INLINE static V of(Values... values) {
    V result;
    ((result.lane[I] = values), ...);
    return result;
  }
};

template <class T, Accuracy kAccuracy, class Sequence>
struct LanesFor;

template <class T, Accuracy kAccuracy, int... I>
struct LanesFor<T, kAccuracy, std::integer_sequence<int, I...>> {
  using Type = LanesOf<T, kAccuracy, I...>;
};

/// A per-row value. Each thread of a team has its own copy.
template <class Real, Accuracy kAccuracy>
using Scalar = LanesOf<Real, kAccuracy, 0>;

/// A pack of elements of type T, in the type that they are computed in.
template <class T, Accuracy kAccuracy = Accuracy::kExact>
using Pack = typename LanesFor<core::ComputeType<T>, kAccuracy,
                               std::make_integer_sequence<int, kPackBytes / sizeof(T)>>::Type;

}  // namespace softlane::cuda
