// Softmax, log-softmax, logsumexp and the backward passes, as row ops (see row_op.h).
#pragma once

#include "core/statistics.h"

namespace softlane::core {

/// exp(x) / sum(exp(x))
template <class R, ExpPrecision kPrecision>
struct Softmax {
  static constexpr bool kIsFine = kPrecision == ExpPrecision::kFine;
  static constexpr OpTraits kTraits{.keeps = true,
                                    .allows_fast_exp = true,
                                    .precision = kPrecision,
                                    .has_coarse_form = kIsFine,
                                    .has_load_step = true,
                                    .addend = Addend::kMask,
                                    .seed = kIsFine ? 2 : 0};

  struct Stats {
    R max;
    /// Of the exponentials under shift_for(max).
    DoubleWord<R> sum;
  };
  struct Row {
    DoubleWord<R> scale;
  };

  /// Whether a row that is all -inf gives zeros rather than NaN.
  bool is_masked = false;

  template <class At, class Sums>
  SOFTLANE_INLINE void accumulate(const At& at, const Shift<R>& shift, Sums& sums) const {
    const auto e = shifted_exp<kPrecision>(at, shift, offset_logits(at, shift));
    at.keep(e);
    sums.add(0, e);
  }

  SOFTLANE_PER_ROW Stats summarize(const Shift<R>& shift, const Totals<R, 1>& totals) const {
    const DoubleWord<R>& sum = totals.sum[0];
    // A coarse term of +inf is infinite, and must still make the whole row NaN.
    return {shift.max, normalized(kIsFine ? sum : DoubleWord<R>{sum.hi, sum.hi * R(0)})};
  }

  SOFTLANE_PER_ROW Stats merge(const Stats& a, const Stats& b) const {
    const auto b_wins = less(a.max, b.max);
    const R max = select(b_wins, b.max, a.max);
    const DoubleWord<R> factor =
        conversion(shift_for(select(b_wins, a.max, b.max)), shift_for(max));
    return {max, normalized(select(b_wins, b.sum, a.sum) + select(b_wins, a.sum, b.sum) * factor)};
  }

  SOFTLANE_PER_ROW Row finish(const Stats& stats, NoInputs /*inputs*/) const {
    const DoubleWord<R> scale = double_word(R(1)) / stats.sum;
    return {is_masked ? select(equal(stats.sum.hi, R(0)), double_word(R(0)), scale) : scale};
  }

  SOFTLANE_PER_ROW Row rescale_for_block(const Row& row, const R& row_max, const R& block_max,
                                         std::int64_t /*block*/) const {
    return {row.scale * conversion(shift_for(block_max), shift_for(row_max))};
  }

  template <class At>
  SOFTLANE_INLINE auto output(const At& at, const Row& row) const {
    const auto e = at.kept();
    if constexpr (kIsFine) {
      return fused_mul_add(e, at.row(row.scale.hi), e * at.row(row.scale.lo));
    } else {
      return e * at.row(row.scale.hi);
    }
  }
};

/// The reduce step of an op that needs a row's (max, rest) and nothing else.
template <class R, ExpPrecision kPrecision = ExpPrecision::kFine>
struct ReducesToRest {
  using Stats = MaxRest<R>;

  template <class At, class Sums>
  SOFTLANE_INLINE void accumulate(const At& at, const Shift<R>& shift, Sums& sums) const {
    accumulate_rest<kPrecision>(at, shift, sums);
  }

  SOFTLANE_PER_ROW Stats summarize(const Shift<R>& shift, const Totals<R, 1>& totals) const {
    if constexpr (kPrecision == ExpPrecision::kFine) {
      return summarize_rest(shift, peak_of(shift), totals);
    } else {
      const R below = totals.sum[0].hi / coarse_peak_of(shift);
      return {shift.max, double_word(below + (totals.count - R(1)))};
    }
  }

  SOFTLANE_PER_ROW Stats merge(const Stats& a, const Stats& b) const { return merge_rest(a, b); }
};

/// (x - max) - log1p(rest)
template <class R, ExpPrecision kPrecision>
struct LogSoftmax : ReducesToRest<R, kPrecision> {
  static constexpr OpTraits kTraits{.counts = true,
                                    .allows_fast_exp = true,
                                    .precision = kPrecision,
                                    .has_coarse_form = kPrecision == ExpPrecision::kFine};

  struct Row {
    R max;
    R log_sum;
  };

  SOFTLANE_PER_ROW Row finish(const MaxRest<R>& stats, NoInputs /*inputs*/) const {
    return {stats.max, log1p_double_word(checked_rest(stats)).hi};
  }

  template <class At>
  SOFTLANE_INLINE auto output(const At& at, const Row& row) const {
    return log_prob(at, at.input(0), row.max, row.log_sum);
  }
};

/// max + log1p(rest)
template <class R>
struct LogSumExp : ReducesToRest<R> {
  static constexpr OpTraits kTraits{.counts = true,
                                    .stores = false,
                                    .allows_fast_exp = true,
                                    .has_load_step = true,
                                    .addend = Addend::kBias};

  struct Row {
    R result;
  };

  SOFTLANE_PER_ROW Row finish(const MaxRest<R>& stats, NoInputs /*inputs*/) const {
    return {rounded(log1p_double_word(stats.rest) + stats.max)};
  }
};

/// The per-row steps of an op that needs one sum over the row. Input 0 is the upstream gradient
/// and input 1 the forward pass's output.
template <class R>
struct ReducesToSum {
  using Stats = DoubleWord<R>;
  struct Row {
    R sum;
  };

  SOFTLANE_PER_ROW Stats summarize(const Shift<R>& /*shift*/, const Totals<R, 1>& totals) const {
    return totals.sum[0];
  }
  SOFTLANE_PER_ROW Stats merge(const Stats& a, const Stats& b) const { return a + b; }
  SOFTLANE_PER_ROW Row finish(const Stats& stats, NoInputs /*inputs*/) const {
    return {rounded(stats)};
  }
};

/// output * (grad - sum(grad * output))
template <class R>
struct SoftmaxBackward : ReducesToSum<R> {
  static constexpr OpTraits kTraits{.inputs = 2,
                                    .shifts = false,
                                    .memory_bound = true,
                                    .no_row_arguments = true,
                                    .has_load_step = true};

  template <class At, class Sums>
  SOFTLANE_INLINE void accumulate(const At& at, const Shift<R>& /*shift*/, Sums& sums) const {
    sums.add(0, at.input(0) * at.input(1));
  }

  template <class At>
  SOFTLANE_INLINE auto output(const At& at, const typename ReducesToSum<R>::Row& row) const {
    return at.input(1) * (at.input(0) - at.row(row.sum));
  }
};

/// grad - exp(output) * sum(grad)
template <class R>
struct LogSoftmaxBackward : ReducesToSum<R> {
  static constexpr OpTraits kTraits{.inputs = 2, .shifts = false, .no_row_arguments = true};

  template <class At, class Sums>
  SOFTLANE_INLINE void accumulate(const At& at, const Shift<R>& /*shift*/, Sums& sums) const {
    sums.add(0, at.input(0));
  }

  template <class At>
  SOFTLANE_INLINE auto output(const At& at, const typename ReducesToSum<R>::Row& row) const {
    return mul_add(plain_exp(at.input(1)), -at.row(row.sum), at.input(0));
  }
};

}  // namespace softlane::core
