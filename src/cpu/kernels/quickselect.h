// Finds a threshold among some candidates, by a quickselect on whole vectors.
//
// Each round weighs the candidates on either side of a pivot, and packs those on the side that
// holds the answer. The pivot is the median of a few of them, so the rounds together touch each
// candidate about twice, however flat or tied they are.
#pragma once

#include "cpu/kernels/quad_sum.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// Finite values, each with a weight. There is room for a Quad after the last.
template <class Real>
struct Candidates {
  Real* values;
  /// Null if each weighs 1.
  Real* weights;
  std::int64_t count;
};

/// The median of three medians of three, from places that follow no pattern of a row's.
template <class Real>
SOFTLANE_INLINE Real choose_pivot(const Candidates<Real>& from, std::uint64_t& state) {
  const auto any = [&]() SOFTLANE_INLINE_LAMBDA {
    state = state * 6364136223846793005U + 1442695040888963407U;
    return from.values[static_cast<__uint128_t>(state) * from.count >> 64U];
  };
  const auto median_of = [](auto&& next) SOFTLANE_INLINE_LAMBDA {
    const Real a = next();
    const Real b = next();
    const Real c = next();
    const Real low = a < b ? a : b;
    const Real high = a < b ? b : a;
    const Real capped = c < high ? c : high;
    return low < capped ? capped : low;
  };
  return median_of([&]() SOFTLANE_INLINE_LAMBDA { return median_of(any); });
}

/// The largest value for which the candidates from there up weigh at least `goal`, which is
/// positive. If all of them weigh less, it is the least value. Overwrites the candidates.
template <bool kWeighted, class Real>
[[gnu::noinline]] Real quickselect(Candidates<Real> left, double goal) {
  using Q = Quad<Real>;
  std::uint64_t state = 0;
  Real pivot = 0;
  while (left.count > 0) {
    // NaN is on neither side.
    store<Real>(left.values + left.count, core::not_a_number<Q>());
    pivot = choose_pivot(left, state);
    QuadSum<Real> above;
    QuadSum<Real> level;
    for (std::int64_t i = 0; i < left.count; i += Q::kSize) {
      const Q x = load<Real, Q>(left.values + i);
      const Q weight = kWeighted ? load<Real, Q>(left.weights + i) : Q(1);
      above.add(select(less(Q(pivot), x), weight, Q(0)));
      level.add(select(equal(Q(pivot), x), weight, Q(0)));
    }
    const double over = above.total().hi;
    const bool is_above = over >= goal;
    if (!is_above) goal -= over + level.total().hi;
    if (goal <= 0) break;

    // With this sign, the side that stays is the one above.
    const Q sign(is_above ? 1 : -1);
    Real* values = left.values;
    Real* weights = left.weights;
    for (std::int64_t i = 0; i < left.count; i += Q::kSize) {
      const Q x = load<Real, Q>(left.values + i);
      const auto stays = less(Q(pivot) * sign, x * sign);
      values = store_selected(values, stays, x);
      if (kWeighted) weights = store_selected(weights, stays, load<Real, Q>(left.weights + i));
    }
    left.count = values - left.values;
  }
  return pivot;
}

}  // namespace softlane::cpu::SOFTLANE_ISA
