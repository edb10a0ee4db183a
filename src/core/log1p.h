// log(1 + x), which turns a row's `rest` into its log-sum without losing a small one.
#pragma once

#include "core/constants.h"
#include "core/double_word.h"

namespace softlane::core {

/// log(1 + f) = 2 atanh(s) for s = f / (2 + f), arranged as f plus a small correction.
template <class V>
struct Log1pParts {
  V s;
  V correction;
};

/// For 1 + f between sqrt(1/2) and sqrt(2).
template <class V>
SOFTLANE_INLINE Log1pParts<V> log1p_parts(const V& f) {
  const V s = f / (V(2) + f);
  const V s_squared = s * s;
  const V half_square = V(0.5) * f * f;
  const V series = mul_add(s_squared, Constants<RealOf<V>>::atanh_tail(s_squared), half_square);
  return {s, mul_add(s, series, -half_square)};
}

/// log(1 + x) for finite x >= 0, to within 0.5 u. NaN gives NaN.
template <class V>
SOFTLANE_INLINE DoubleWord<V> log1p_double_word(const DoubleWord<V>& x) {
  using C = Constants<RealOf<V>>;
  // 1 + x = 2^k (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). For k = 0, f is x itself.
  const V biased(C::kRounder + C::kBias);
  const V k = exponent_to_low_bits(mul_add(x.hi, V(C::kSqrt2), V(C::kSqrt2))) - biased;
  const V inverse_power = low_bits_to_exponent(biased - k);
  const DoubleWord<V> f = scaled(x, inverse_power) + (inverse_power - V(1));

  const auto [s, correction] = log1p_parts(f.hi);
  const DoubleWord<V> head = fast_two_sum(k * V(C::kLn2Hi), f.hi);
  const DoubleWord<V> sum = fast_two_sum(head.hi, correction);
  const V from_lo = mul_add(V(-2) * s, f.lo, f.lo);  // f.lo / (1 + f), near enough
  return normalized(DoubleWord<V>{sum.hi, mul_add(k, V(C::kLn2Lo), from_lo + (head.lo + sum.lo))});
}

}  // namespace softlane::core
