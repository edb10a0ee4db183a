// The exponential of a row of logits, shifted so that it cannot overflow.
//
// exp(x - max) would lose up to 64 ULP in the subtraction. Instead x itself is split into
// n ln 2 + r, and the shift is an integer N taken from the maximum: the result is exp(r) 2^(n - N).
#pragma once

#include "core/constants.h"
#include "core/double_word.h"

namespace softlane::core {

/// The nearest finite number. NaN stays NaN.
template <class V>
SOFTLANE_INLINE V saturate(const V& x) {
  const V largest(Constants<RealOf<V>>::kLargest);
  return minimum(largest, maximum(-largest, x));
}

/// How a row's exponentials are scaled: a logit x stands for exp(x - offset) 2^-N.
/// The largest of them lies between 0.7 and 2.
template <class V>
struct Shift {
  /// The largest logit.
  V max;
  /// A quarter of the finite number nearest to it.
  V quarter_max;
  /// 0, or `max` when that is so large that n would not be exact, and x - max is.
  V offset;
  /// max - offset
  V top;
  /// Adding this to (x - offset) / ln 2 leaves the biased exponent of 2^(n - N) in the low bits.
  V rounder;
  /// The x - offset at which that exponent is 0, and the result with it.
  V floor;
  /// Whether any lane's offset is not 0.
  bool has_offset;
};

template <class V>
SOFTLANE_INLINE Shift<V> shift_for(const V& max) {
  using C = Constants<RealOf<V>>;
  const V finite = saturate(max);
  const auto is_moderate = less(magnitude(finite), V(C::kExactFrom));
  const V offset = select(is_moderate, V(0), finite);
  const V power = mul_add(finite - offset, V(C::kLog2E), V(C::kRounder)) - V(C::kRounder);
  return {max,
          finite * V(0.25),
          offset,
          max - offset,
          V(C::kRounder + C::kBias) - power,
          (power - V(C::kBias)) * V(C::kLn2Hi + C::kLn2Lo),
          !all_of(is_moderate)};
}

/// x = n ln 2 + coarse - n kLn2Lo, with no rounding error.
template <class V>
struct ReducedArgument {
  V n;
  V coarse;
  /// 2^(n - N)
  V power;
};

template <class V>
SOFTLANE_INLINE ReducedArgument<V> reduce_argument(const V& x, const V& rounder) {
  using C = Constants<RealOf<V>>;
  const V exponent = mul_add(x, V(C::kLog2E), rounder);
  const V n = exponent - rounder;
  return {n, mul_add(n, V(-C::kLn2Hi), x), low_bits_to_exponent(exponent)};
}

/// exp(x) 2^-N = power (1 + above_one)
template <class V>
struct SplitExp {
  V power;
  V above_one;
};

template <class V>
SOFTLANE_INLINE SplitExp<V> split_exp(const V& x, const V& rounder, const V& floor) {
  using C = Constants<RealOf<V>>;
  const auto [n, coarse, power] = reduce_argument(maximum(floor, x), rounder);
  const V r = mul_add(n, V(-C::kLn2Lo), coarse);
  return {power, mul_add(C::exp_tail(r), r * r, r)};
}

/// exp(x) 2^-N to within 1.43 u, or 0 from `floor` down. NaN gives NaN.
template <class V>
SOFTLANE_INLINE V scaled_exp(const V& x, const V& rounder, const V& floor) {
  const auto [power, above_one] = split_exp(x, rounder, floor);
  return times_one_plus(power, above_one);
}

/// The same to within 0.2 u, for x that is not below the floor.
template <class V>
SOFTLANE_INLINE DoubleWord<V> scaled_exp_double_word(const V& x, const V& rounder) {
  using C = Constants<RealOf<V>>;
  const auto [n, coarse, power] = reduce_argument(x, rounder);
  const DoubleWord<V> r = fast_two_sum(coarse, n * V(-C::kLn2Lo));
  const DoubleWord<V> above_one = fast_two_sum(r.hi, r.hi * r.hi * C::exp_tail(r.hi));
  const DoubleWord<V> sum = fast_two_sum(V(1), above_one.hi);
  return scaled(DoubleWord<V>{sum.hi, mul_add(r.lo, sum.hi, sum.lo + above_one.lo)}, power);
}

/// Whether V can look values up in a register: V::kTableSize, and table_power().
template <class V>
concept HasExpTable = V::kTableSize >
0;

/// scaled_exp() times the gain of `entries`. A table lookup takes the place of three terms of the
/// polynomial. Denormal numbers must count as zero. R is V, or a float where all lanes have the
/// same shift, which then goes into the table and costs nothing in a loop.
template <HasExpTable V, class R>
SOFTLANE_INLINE V table_exp(const V& logits, const R& rounder, const R& floor,
                            const std::uint32_t* entries) {
  using C = Constants<float>;
  using Table = ExpTable<V::kTableSize>;
  // Adding this rounds n to a multiple of 1 / kTableSize.
  constexpr float kFineRounder = C::kRounder / V::kTableSize;
  const V x = maximum(V(floor), logits);
  const V exponent = mul_add(x, V(C::kLog2E), V(kFineRounder));
  const V power = table_power(exponent, entries, rounder);
  // n times the first factor of ln 2 is exact, so one more step gives x - n ln 2.
  const V multiple = mul_add(exponent, V(Table::kLn2Factor), V(-kFineRounder * Table::kLn2Factor));
  const V r = mul_add(multiple, V(-Table::kLn2Cofactor), x);
  return times_one_plus(power, mul_add(Table::exp_tail(r), r * r, r));
}

/// exp(x) 2^-N to within 9e-5, which is under a fifth of the last place of a float16.
template <class V>
SOFTLANE_INLINE V coarse_exp(const V& x, const V& rounder, const V& floor) {
  using C = Constants<float>;
  if constexpr (V::kCanScale) {
    const V power = mul_add(x, V(C::kLog2E), rounder - V(C::kRounder + C::kBias));
    return times_power_of_floor(CoarseExp2::of_fraction(fraction_of(power)), power);
  } else {
    const V clamped = maximum(floor, x);
    const V exponent = mul_add(clamped, V(C::kLog2E), rounder);
    const V fraction = mul_add(clamped, V(C::kLog2E), rounder - exponent);
    return CoarseExp2::around_zero(fraction) * low_bits_to_exponent(exponent);
  }
}

/// The precision of an op's exponentials. The second is for results in half precision.
enum class ExpPrecision { kFine, kCoarse };

/// The term of a row's sum for x. It is exp(x) 2^-N, to within 1.5 u, times a gain near 1. The gain
/// makes a table's entries nearly exact, and cancels in every ratio, as peak_of() has it too.
template <ExpPrecision kPrecision = ExpPrecision::kFine, class V, class R>
SOFTLANE_INLINE V term_of(const V& x, const R& rounder, const R& floor) {
  if constexpr (kPrecision == ExpPrecision::kCoarse) {
    return coarse_exp(x, V(rounder), V(floor));
  } else if constexpr (HasExpTable<V>) {
    return table_exp(x, rounder, floor, ExpTable<V::kTableSize>::kEntries);
  } else {
    return scaled_exp(x, V(rounder), V(floor));
  }
}

/// The logits that `at` stands for (see row_op.h), less the offset.
template <class At, class R>
SOFTLANE_INLINE auto offset_logits(const At& at, const Shift<R>& shift) {
  auto x = at.input(0);
  if (shift.has_offset) [[unlikely]] {
    x = x - at.row(shift.offset);
  }
  return x;
}

/// The shifted exponentials of offset_logits().
template <ExpPrecision kPrecision = ExpPrecision::kFine, class At, class R, class V>
SOFTLANE_INLINE V shifted_exp(const At& at, const Shift<R>& shift, const V& x) {
  if constexpr (requires { at.row_number(shift.floor); }) {
    return term_of<kPrecision>(x, at.row_number(shift.rounder), at.row_number(shift.floor));
  } else {
    return term_of<kPrecision>(x, at.row(shift.rounder), at.row(shift.floor));
  }
}

/// The shifted exponential of one logit per row.
template <class V>
SOFTLANE_INLINE V shifted_exp(const Shift<V>& shift, const V& x) {
  return term_of(x - shift.offset, shift.rounder, shift.floor);
}

/// The shifted exponential of the maximum itself. An infinite maximum counts as 0.
template <class V>
SOFTLANE_INLINE DoubleWord<V> peak_of(const Shift<V>& shift) {
  const auto peak = scaled_exp_double_word(saturate(shift.max) - shift.offset, shift.rounder);
  if constexpr (HasExpTable<V>) {
    using Table = ExpTable<V::kTableSize>;
    return peak * DoubleWord<V>{V(Table::kGainHi), V(Table::kGainLo)};
  } else {
    return peak;
  }
}

template <class V>
SOFTLANE_INLINE V coarse_peak_of(const Shift<V>& shift) {
  return coarse_exp(saturate(shift.max) - shift.offset, shift.rounder, shift.floor);
}

/// The factor that takes exponentials from the shift of a part of a row to that of the whole row.
/// It is an exact power of two unless a maximum is huge.
template <class V>
SOFTLANE_INLINE DoubleWord<V> conversion(const Shift<V>& part, const Shift<V>& whole) {
  using C = Constants<RealOf<V>>;
  const V part_power = V(C::kRounder + C::kBias) - part.rounder;
  const DoubleWord<V> factor =
      scaled_exp_double_word(part.offset - whole.offset, whole.rounder + part_power);
  // The margin keeps the factor's exponent in range, and drops only terms below 1e-37 (1e-307).
  const auto negligible = less(saturate(part.max) - whole.offset, whole.floor + V(1));
  return select(negligible, double_word(V(0)), factor);
}

/// The shift with N = 0.
template <class V>
SOFTLANE_INLINE Shift<V> no_shift() {
  using C = Constants<RealOf<V>>;
  return {V(0), V(0), V(0), V(0), V(C::kRounder + C::kBias), V(-C::kBias * (C::kLn2Hi + C::kLn2Lo)),
          false};
}

/// x, or where its exponential overflows, a number for which scaled_exp() says so with N = 0.
template <class V>
SOFTLANE_INLINE V below_ceiling(const V& x) {
  using C = Constants<RealOf<V>>;
  return minimum(V((C::kBias + 1) * (C::kLn2Hi + C::kLn2Lo)), x);
}

/// exp(x) for a log-probability, to within 2.2 u, and exactly 1 for 0. It is not finite from 0.7 of
/// the largest number on.
template <class V>
SOFTLANE_INLINE V plain_exp(const V& x) {
  const Shift<V> shift = no_shift<V>();
  if constexpr (HasExpTable<V>) {
    return table_exp(below_ceiling(x), first_lane(shift.rounder), first_lane(shift.floor),
                     ExpTable<V::kTableSize>::kPlainEntries);
  } else {
    return scaled_exp(below_ceiling(x), shift.rounder, shift.floor);
  }
}

/// exp(x - max) for x <= max, with no error from the subtraction. Equal infinities give 1.
template <class V>
SOFTLANE_INLINE DoubleWord<V> exp_of_difference(const V& x, const V& max) {
  const Shift<V> shift = no_shift<V>();
  const DoubleWord<V> difference = select(equal(x, max), double_word(V(0)), two_sum(x, -max));
  DoubleWord<V> result = scaled_exp_double_word(difference.hi, shift.rounder);
  result.lo = mul_add(difference.lo, result.hi, result.lo);
  return select(less(difference.hi, shift.floor), double_word(V(0)), normalized(result));
}

}  // namespace softlane::core
