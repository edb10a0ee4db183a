// The sum of a whole row's terms, for the kernels that take one row at a time.
#pragma once

#include "core/double_word.h"
#include "cpu/simd/memory.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// It may miss a NaN.
template <class Real>
SOFTLANE_INLINE Real largest_lane(const Vec<Real>& lanes) {
  Real largest = lanes.lane(0);
  for (int i = 1; i < Vec<Real>::kSize; ++i)
    largest = lanes.lane(i) > largest ? lanes.lane(i) : largest;
  return largest;
}

/// The first or the second half of a register of floats.
SOFTLANE_INLINE simd::F64 half_as_doubles(const Vec<float>& x, int half) {
  const auto* const floats = reinterpret_cast<const float*>(x.part) + half * kLanes<double>;
  return __builtin_convertvector(core::load_unaligned<simd::HalfF32>(floats), simd::F64);
}

SOFTLANE_INLINE Vec<double> added_halves(const Vec<float>& x) {
  return Vec<double>(half_as_doubles(x, 0) + half_as_doubles(x, 1));
}

SOFTLANE_INLINE double sum_of_lanes(const Vec<double>& x) {
  double total = 0;
#pragma GCC unroll 4
  for (int i = 0; i < kLanes<double>; i += 2) total += x.part[0][i] + x.part[0][i + 1];
  return total;
}

/// A compensated (Kahan) sum of Quads, which adds their registers in pairs.
template <class Real>
class QuadSum {
  using V = Vec<Real>;

 public:
  SOFTLANE_INLINE void add(const Quad<Real>& terms) {
    add(V(terms.part[0] + terms.part[1]));
    add(V(terms.part[2] + terms.part[3]));
  }

  SOFTLANE_INLINE void add(const V& terms) {
    const core::DoubleWord<V> next = core::fast_two_sum(sum_.hi, terms);
    sum_ = {next.hi, sum_.lo + next.lo};
  }

  SOFTLANE_INLINE const core::DoubleWord<V>& lanes() const { return sum_; }

  SOFTLANE_INLINE core::DoubleWord<double> total() const {
    if constexpr (std::is_same_v<Real, float>) {
      return core::double_word(sum_of_lanes(added_halves(sum_.hi) + added_halves(sum_.lo)));
    } else {
      core::DoubleWord<double> total = core::double_word(0.0);
      for (int i = 0; i < V::kSize; ++i)
        total = total + core::DoubleWord<double>{sum_.hi.lane(i), sum_.lo.lane(i)};
      return core::normalized(total);
    }
  }

  /// The nearest double. The terms may have been infinite.
  SOFTLANE_INLINE double rounded_total() const {
    const double largest = largest_lane(sum_.hi);
    return largest == core::infinity<double>() ? largest : total().hi;
  }

 private:
  core::DoubleWord<V> sum_{V(0), V(0)};
};

}  // namespace softlane::cpu::SOFTLANE_ISA
