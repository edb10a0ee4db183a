// Numbers of twice the working precision, for the few values computed once per row.
#pragma once

#include <limits>

#include "core/lanes.h"

namespace softlane::core {

template <class V>
SOFTLANE_INLINE V infinity() {
  return V(std::numeric_limits<RealOf<V>>::infinity());
}

template <class V>
SOFTLANE_INLINE V not_a_number() {
  return V(std::numeric_limits<RealOf<V>>::quiet_NaN());
}

template <class V>
SOFTLANE_INLINE auto is_finite(const V& x) {
  return less(magnitude(x), infinity<V>());
}

/// The number hi + lo. The operators never let `lo` reach `hi`, so `hi` is what plain arithmetic
/// would give, infinities included, and `lo` collects the rounding errors made on the way.
template <class V>
struct DoubleWord {
  V hi;
  V lo;
};

template <class V>
SOFTLANE_INLINE DoubleWord<V> double_word(const V& x) {
  return {x, V(0)};
}

/// The same number in every lane.
template <class V>
SOFTLANE_INLINE DoubleWord<V> splat(const DoubleWord<RealOf<V>>& x) {
  return {V(x.hi), V(x.lo)};
}

/// Keeps the part of a double that a float has no room for.
template <class Real>
SOFTLANE_INLINE DoubleWord<Real> split(const DoubleWord<double>& x) {
  const auto hi = static_cast<Real>(x.hi);
  return {hi, static_cast<Real>((x.hi - hi) + x.lo)};
}

/// The nearest V. An infinite `hi` has a meaningless `lo`.
template <class V>
SOFTLANE_INLINE V rounded(const DoubleWord<V>& x) {
  return select(is_finite(x.hi), x.hi + x.lo, x.hi);
}

template <class Mask, class V>
SOFTLANE_INLINE DoubleWord<V> select(const Mask& mask, const DoubleWord<V>& if_set,
                                     const DoubleWord<V>& if_clear) {
  return {select(mask, if_set.hi, if_clear.hi), select(mask, if_set.lo, if_clear.lo)};
}

/// a + b exactly (Knuth).
template <class V>
SOFTLANE_INLINE DoubleWord<V> two_sum(const V& a, const V& b) {
  const V sum = a + b;
  const V from_b = sum - a;
  return {sum, (a - (sum - from_b)) + (b - from_b)};
}

/// a + b in half the steps (Dekker): exact if a's exponent is at least b's, else within u |b|.
template <class V>
SOFTLANE_INLINE DoubleWord<V> fast_two_sum(const V& a, const V& b) {
  const V sum = a + b;
  return {sum, b - (sum - a)};
}

/// The same finite number, with `hi` as near to it as can be.
template <class V>
SOFTLANE_INLINE DoubleWord<V> normalized(const DoubleWord<V>& x) {
  return fast_two_sum(x.hi, x.lo);
}

template <class V>
SOFTLANE_INLINE DoubleWord<V> operator+(const DoubleWord<V>& a, const DoubleWord<V>& b) {
  const DoubleWord<V> sum = two_sum(a.hi, b.hi);
  return {sum.hi, sum.lo + (a.lo + b.lo)};
}

template <class V>
SOFTLANE_INLINE DoubleWord<V> operator+(const DoubleWord<V>& a, const V& b) {
  const DoubleWord<V> sum = two_sum(a.hi, b);
  return {sum.hi, sum.lo + a.lo};
}

template <class V>
SOFTLANE_INLINE DoubleWord<V> operator*(const DoubleWord<V>& a, const DoubleWord<V>& b) {
  const V product = a.hi * b.hi;
  return {product, fused_mul_add(a.hi, b.hi, -product) + (a.hi * b.lo + a.lo * b.hi)};
}

template <class V>
SOFTLANE_INLINE DoubleWord<V> operator/(const DoubleWord<V>& a, const DoubleWord<V>& b) {
  const V quotient = a.hi / b.hi;
  const V remainder = fused_mul_add(-quotient, b.hi, a.hi) + (a.lo - quotient * b.lo);
  return {quotient, remainder / b.hi};
}

/// x times a power of two, which is exact.
template <class V>
SOFTLANE_INLINE DoubleWord<V> scaled(const DoubleWord<V>& x, const V& power_of_two) {
  return {x.hi * power_of_two, x.lo * power_of_two};
}

}  // namespace softlane::core
