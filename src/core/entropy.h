// The statistics that a row's entropy and its argmax need, beside its (max, rest).
#pragma once

#include "core/spread.h"

namespace softlane::core {

template <class R>
struct EntropyStats {
  /// sum(exp(x - max) (max - x)) / 4
  DoubleWord<R> quarter_gap;
  /// How many maximal entries come before the label.
  R earlier_maxima;
};

template <class R>
SOFTLANE_PER_ROW EntropyStats<R> merge_entropy(const EntropyStats<R>& a, const MaxRest<R>& of_a,
                                               const EntropyStats<R>& b, const MaxRest<R>& of_b) {
  const auto b_wins = less(of_a.max, of_b.max);
  const R max = select(b_wins, of_b.max, of_a.max);
  const R lower = select(b_wins, of_a.max, of_b.max);
  const DoubleWord<R> lift = (select(b_wins, of_a.rest, of_b.rest) + R(1)) *
                             quarter_distance(saturate(max), saturate(lower));
  const DoubleWord<R> from_loser =
      weigh(exp_of_difference(lower, max), select(b_wins, a.quarter_gap, b.quarter_gap) + lift);
  return {select(b_wins, b.quarter_gap, a.quarter_gap) + from_loser,
          select(equal(of_a.max, max), a.earlier_maxima, R(0)) +
              select(equal(of_b.max, max), b.earlier_maxima, R(0))};
}

/// `log_sum` is log1p(rest).
template <class R>
SOFTLANE_INLINE R entropy_of(const EntropyStats<R>& stats, const DoubleWord<R>& rest,
                             const DoubleWord<R>& log_sum) {
  return rounded(scaled(stats.quarter_gap, R(4)) / (rest + R(1)) + log_sum);
}

}  // namespace softlane::core
