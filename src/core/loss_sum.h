// The sum or the mean of the losses of many rows.
#pragma once

#include <cstdint>

#include "core/double_word.h"

namespace softlane::core {

/// What numbers are multiplied by that might overflow otherwise.
inline constexpr double kHugeScale = 0x1p-64;

/// A sum of any number of doubles that is as good as exact, and overflows only if its result does.
class LossSum {
 public:
  SOFTLANE_INLINE void add(const DoubleWord<double>& term) {
    if (magnitude(term.hi) < kHugeFrom) {
      plain_ = plain_ + term;
    } else {
      huge_ = huge_ + scaled(term, double{kHugeScale});
    }
  }

  /// For a row's loss as CrossEntropy gives it.
  SOFTLANE_INLINE void add_loss(const DoubleWord<double>& loss) {
    if (is_finite(loss.hi)) return add(loss);
    huge_ = huge_ + loss.lo;
  }

  SOFTLANE_INLINE void add(const LossSum& other) {
    plain_ = plain_ + other.plain_;
    huge_ = huge_ + other.huge_;
  }

  SOFTLANE_INLINE DoubleWord<double> total() const { return divided_by(double_word(1.0)); }

  SOFTLANE_INLINE DoubleWord<double> divided_by(const DoubleWord<double>& divisor) const {
    return plain_ / divisor + scaled(huge_ / divisor, 1 / kHugeScale);
  }

 private:
  // A mask of the lowest double under label smoothing gives losses that overflow a plain sum.
  static constexpr double kHugeFrom = 0x1p900;

  DoubleWord<double> plain_{0, 0};
  DoubleWord<double> huge_{0, 0};
};

/// What a mean divides by, from the sum of the rows' weights. If it is 0, no row counts.
SOFTLANE_INLINE DoubleWord<double> mean_divisor(const DoubleWord<double>& weight_sum,
                                                std::int64_t classes) {
  // PyTorch's mean over rows without classes is NaN.
  if (classes == 0) return double_word(0.0);
  // The terms may have cancelled, leaving all of the sum in `lo`.
  return is_finite(weight_sum.hi) ? two_sum(weight_sum.hi, weight_sum.lo) : weight_sum;
}

SOFTLANE_INLINE double reduced_loss(const LossSum& sum, const DoubleWord<double>& divisor,
                                    double empty_mean) {
  return divisor.hi == 0 ? empty_mean : rounded(sum.divided_by(divisor));
}

}  // namespace softlane::core
