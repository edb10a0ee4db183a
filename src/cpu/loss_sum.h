// A sum of any number of doubles that is as good as exact, and overflows only if its result does.
#pragma once

#include "core/wide.h"

namespace softlane::cpu {

class LossSum {
 public:
  SOFTLANE_INLINE void add(const core::Wide<double>& term) {
    if (core::magnitude(term.hi) < kHugeFrom) {
      plain_ = plain_ + term;
    } else {
      huge_ = huge_ + core::scaled(term, kHugeScale);
    }
  }

  SOFTLANE_INLINE void add(const LossSum& other) {
    plain_ = plain_ + other.plain_;
    huge_ = huge_ + other.huge_;
  }

  SOFTLANE_INLINE core::Wide<double> total() const { return divided_by(core::widen(1.0)); }

  SOFTLANE_INLINE core::Wide<double> divided_by(const core::Wide<double>& divisor) const {
    return plain_ / divisor + core::scaled(huge_ / divisor, 1 / kHugeScale);
  }

 private:
  // A mask of the lowest double under label smoothing gives losses that overflow a plain sum.
  static constexpr double kHugeFrom = 0x1p900;
  static constexpr double kHugeScale = 0x1p-64;

  core::Wide<double> plain_{0, 0};
  core::Wide<double> huge_{0, 0};
};

}  // namespace softlane::cpu
