// Finds the largest of some logits that are adjacent in memory.
#pragma once

#include "cpu/kernels/row_access.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// The maximum so far in each lane, for elements of type T. It may or may not show a NaN.
template <class T>
class RunningMaximum {
 public:
  /// Takes in a Quad of elements.
  SOFTLANE_INLINE void add(const std::byte* from) {
    max_ = maximum(max_, largest_register(load<T, Quad<T>>(from)));
  }

  SOFTLANE_INLINE Vec<T> lanes() const { return max_; }

 private:
  Vec<T> max_ = -core::infinity<Vec<T>>();
};

/// Halves are compared by their bits, twice as many at a time and with no conversion. The largest
/// is the greatest signed integer if that is not negative, and otherwise the least unsigned one.
template <core::Half T>
class RunningMaximum<T> {
 public:
  SOFTLANE_INLINE void add(const std::byte* from) {
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      const auto bits = core::load_unaligned<simd::U16>(from + i * simd::kRegisterBytes);
      const auto with_sign = core::bits_as<simd::I16>(bits);
      greatest_ = with_sign > greatest_ ? with_sign : greatest_;
      least_ = bits < least_ ? bits : least_;
    }
  }

  /// Only after an add().
  SOFTLANE_INLINE Vec<float> lanes() const {
    const simd::U16 bits = greatest_ < 0 ? least_ : core::bits_as<simd::U16>(greatest_);
    const auto both = load<T, Registers<float, 0, 1>>(&bits);
    return maximum(Vec<float>(both.part[0]), Vec<float>(both.part[1]));
  }

 private:
  simd::I16 greatest_ = simd::I16{} - 1;
  simd::U16 least_ = ~simd::U16{};
};

/// A vector whose largest lane is the maximum of a row, where `running` has seen the first `seen`
/// elements.
template <class T>
SOFTLANE_INLINE Vec<ComputeType<T>> lane_maxima(const std::byte* row, std::ptrdiff_t classes,
                                                RunningMaximum<T> running = {},
                                                std::ptrdiff_t seen = 0) {
  using V = Vec<ComputeType<T>>;
  constexpr int kStep = Quad<ComputeType<T>>::kSize;
  if (classes >= kStep) {
    for (; seen + kStep <= classes; seen += kStep) running.add(row + seen * sizeof(T));
    // The last step overlaps the one before it, in place of a tail.
    if (seen < classes) running.add(row + (classes - kStep) * sizeof(T));
    return running.lanes();
  }
  V max = -core::infinity<V>();
  for (int c = 0; c < classes; c += V::kSize) {
    const int count = classes - c < V::kSize ? static_cast<int>(classes - c) : V::kSize;
    const V x = load_first<T>(row + c * sizeof(T), count);
    max = select(first_lanes<V>(count), maximum(max, x), max);
  }
  return max;
}

}  // namespace softlane::cpu::SOFTLANE_ISA
