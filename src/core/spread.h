// Sums of how far a row's logits lie below its maximum. Losses are made of them.
#pragma once

#include "core/statistics.h"

namespace softlane::core {

/// Masses, and how far below the maximum they lie.
template <class R>
struct Spread {
  DoubleWord<R> mass;
  /// sum(mass (max - x)) / 4. The quarter leaves room for logits near the ends of the type's range;
  /// a smaller share would flush terms above 1e-307 to zero.
  DoubleWord<R> quarter_gap;
};

/// mass * value, where no mass gives 0 even at an infinite value.
template <class R>
SOFTLANE_INLINE DoubleWord<R> weigh(const DoubleWord<R>& mass, const DoubleWord<R>& value) {
  return select(equal(mass.hi, R(0)), double_word(R(0)), mass * value);
}

/// (max - x) / 4 exactly.
template <class R>
SOFTLANE_INLINE DoubleWord<R> quarter_distance(const R& max, const R& x) {
  return two_sum(max * R(0.25), x * R(-0.25));
}

/// Two blocks' spreads together, each measured from its own maximum.
template <class R>
SOFTLANE_PER_ROW Spread<R> merge_spread(const Spread<R>& a, const R& a_max, const Spread<R>& b,
                                        const R& b_max) {
  const DoubleWord<R> rise = quarter_distance(saturate(b_max), saturate(a_max));
  const auto b_wins = less(a_max, b_max);
  const DoubleWord<R> lift = select(b_wins, a.mass, scaled(b.mass, R(-1))) * rise;
  return {a.mass + b.mass, a.quarter_gap + b.quarter_gap + lift};
}

}  // namespace softlane::core
