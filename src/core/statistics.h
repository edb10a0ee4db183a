// A row's statistics (max, rest), from which its log-probabilities follow without cancellation.
#pragma once

#include "core/log1p.h"
#include "core/row_op.h"

namespace softlane::core {

template <class V>
struct MaxRest {
  V max;
  /// The sum of exp(x - max) over all entries but one maximal entry.
  DoubleWord<V> rest;
};

/// Adds the shifted exponentials below the maximum to sum 0, and counts the maximal entries.
/// Returns the exponentials, those of the maximal entries included.
template <ExpPrecision kPrecision = ExpPrecision::kFine, class At, class R, class Sums>
SOFTLANE_INLINE auto accumulate_rest(const At& at, const Shift<R>& shift, Sums& sums) {
  using V = typename At::Value;
  const V x = offset_logits(at, shift);
  const V e = shifted_exp<kPrecision>(at, shift, x);
  if constexpr (requires { at.may_hold_maximum(x, shift.top); }) {
    if (!at.may_hold_maximum(x, shift.top)) [[likely]] {
      sums.add(0, e);
      return e;
    }
  }
  const auto maximal = equal(x, at.row(shift.top));
  if constexpr (requires { sums.add_unless(0, maximal, e); }) {
    sums.add_unless(0, maximal, e);
  } else {
    sums.add(0, zero_where(maximal, e));
  }
  sums.count(maximal);
  return e;
}

/// The statistics of what accumulate_rest saw. `peak` is peak_of(shift).
template <class V, int kSums>
SOFTLANE_INLINE MaxRest<V> summarize_rest(const Shift<V>& shift, const DoubleWord<V>& peak,
                                          const Totals<V, kSums>& totals) {
  return {shift.max, normalized(totals.sum[0]) / peak + (totals.count - V(1))};
}

/// The statistics of two parts of a row together. A NaN in either part shows in `rest`.
template <class V>
SOFTLANE_INLINE MaxRest<V> merge_rest(const MaxRest<V>& a, const MaxRest<V>& b) {
  const auto b_wins = less(a.max, b.max);
  const V max = select(b_wins, b.max, a.max);
  const DoubleWord<V> loser = select(b_wins, a.rest, b.rest) + V(1);
  const DoubleWord<V> factor = exp_of_difference(select(b_wins, a.max, b.max), max);
  return {max, normalized(select(b_wins, b.rest, a.rest) + loser * factor)};
}

/// The rest of a whole row as probabilities see it: NaN if the maximum is not finite.
template <class V>
SOFTLANE_INLINE DoubleWord<V> checked_rest(const MaxRest<V>& stats) {
  return {select(is_finite(stats.max), stats.rest.hi, not_a_number<V>()), stats.rest.lo};
}

/// The log-probabilities of the logits `x`. `log_sum` is log1p(rest).
template <class At, class V, class R>
SOFTLANE_INLINE V log_prob(const At& at, const V& x, const R& max, const R& log_sum) {
  return (x - at.row(max)) - at.row(log_sum);
}

}  // namespace softlane::core
