// log|sum(b exp(x))| and the sum's sign, as a row op (see row_op.h). Input 1 holds the factors b,
// which may be negative.
#pragma once

#include "core/load_step.h"
#include "core/statistics.h"

namespace softlane::core {

/// The factors at the maximal entries are summed apart from the other terms. They need no
/// exponential, so they cancel exactly, and a sum near 1 keeps its small logarithm.
template <class R>
struct WeightedLogSumExp {
  static constexpr OpTraits kTraits{.inputs = 2,
                                    .sums = 2,
                                    .stores = false,
                                    .has_load_step = true,
                                    .addend = Addend::kFactor,
                                    .is_double_only = true};

  /// Both sums are relative to exp(max).
  struct Stats {
    R max;
    DoubleWord<R> maximal;
    DoubleWord<R> rest;
  };
  struct Row {
    R result;
    R sign;

    /// The logarithm of the sum itself, which is NaN if that is negative.
    SOFTLANE_INLINE R without_sign() const {
      return select(less(sign, R(0)), not_a_number<R>(), result);
    }
  };

  template <class At, class Sums>
  SOFTLANE_INLINE void accumulate(const At& at, const Shift<R>& shift, Sums& sums) const {
    using V = typename At::Value;
    const V x = offset_logits(at, shift);
    const V factor = rebased_factor(at.input(1));
    const auto is_maximal = equal(x, at.row(shift.top));
    // Infinite terms of both signs must give NaN.
    const V own = select(less(x, infinity<V>()), factor, factor * x);
    sums.add(0, select(is_maximal, own, V(0)));
    sums.add(1, zero_where(is_maximal, factor * shifted_exp(at, shift, x)));
  }

  SOFTLANE_PER_ROW Stats summarize(const Shift<R>& shift, const Totals<R, 2>& totals) const {
    return {shift.max, totals.sum[0], totals.sum[1] / peak_of(shift)};
  }

  SOFTLANE_PER_ROW Stats merge(const Stats& a, const Stats& b) const {
    const auto b_wins = less(a.max, b.max);
    const R max = select(b_wins, b.max, a.max);
    const DoubleWord<R> loser = select(b_wins, a.maximal + a.rest, b.maximal + b.rest) *
                                exp_of_difference(select(b_wins, a.max, b.max), max);
    const auto is_tie = equal(a.max, b.max);
    return {max, select(is_tie, a.maximal + b.maximal, select(b_wins, b.maximal, a.maximal)),
            select(is_tie, a.rest + b.rest, select(b_wins, b.rest, a.rest) + loser)};
  }

  SOFTLANE_PER_ROW Row finish(const Stats& stats, NoInputs /*inputs*/) const {
    const DoubleWord<R> sum = stats.maximal + stats.rest;
    const R total = rounded(sum);
    const R sign = select(less(total, R(0)), R(-1), R(1));
    const DoubleWord<R> size = scaled(two_sum(sum.hi, sum.lo), sign);
    const DoubleWord<R> excess = scaled(stats.maximal, sign) + R(-1) + scaled(stats.rest, sign);
    const DoubleWord<R> above_one = two_sum(excess.hi, excess.lo);
    // Below 1, log(t) = -log1p((1 - t) / t).
    const auto is_small = less(above_one.hi, R(0));
    const DoubleWord<R> log_size =
        log1p_double_word(select(is_small, scaled(above_one, R(-1)) / size, above_one));
    const R result = rounded(scaled(log_size, select(is_small, R(-1), R(1))) + stats.max);

    const auto is_zero = equal(select(equal(stats.max, -infinity<R>()), total * R(0), total), R(0));
    return {select(is_zero, -infinity<R>(), select(is_finite(total), result, magnitude(total))),
            select(is_zero, R(0), select(equal(total, total), sign, total))};
  }
};

}  // namespace softlane::core
