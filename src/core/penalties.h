// What happens to logits before a selection's temperature: the last steps of an output layer, and
// then the penalties and masks.
//
// No step lets a larger logit end below a smaller one. So the steps also turn an upper bound of a
// logit into one of its result, which is what screening rests on.
#pragma once

#include "core/problem.h"
#include "core/product.h"

namespace softlane::core {

/// A product x becomes scale x, or softcap tanh(scale x / softcap).
struct OutputSteps {
  double scale = 1;
  /// 0 for none.
  double softcap = 0;
  /// If it has half precision, the product and each step's result are rounded to it.
  DType rounding = DType::kFloat32;

  constexpr bool is_identity() const {
    return scale == 1 && softcap == 0 && rounding != DType::kFloat16 &&
           rounding != DType::kBFloat16;
  }
};

/// `round(x)` does the steps' rounding. With `is_bound`, x and the result are upper bounds.
template <class V, class Round>
SOFTLANE_INLINE V after_steps(const V& x, const OutputSteps& steps, bool is_bound, Round round) {
  const auto times = [&](const V& y, double factor) SOFTLANE_INLINE_LAMBDA {
    return round(round(y) * V(static_cast<RealOf<V>>(factor)));
  };
  if (steps.softcap == 0) return times(x, steps.scale);
  const V t = hyperbolic_tangent(times(x, steps.scale / steps.softcap));
  // The computed tangent rises only to within its error.
  return times(is_bound ? t + magnitude(t) * V(0x1p-19) : t, steps.softcap);
}

/// One row's options.
struct Penalties {
  double repetition;
  double frequency;
  double presence;
};

constexpr FoundFault fault_of(const Penalties& p) {
  if (!(p.repetition >= 1e-18 && p.repetition <= 1e18))
    return {RowFault::kRepetition, p.repetition};
  if (!(p.frequency >= -1e18 && p.frequency <= 1e18)) return {RowFault::kFrequency, p.frequency};
  if (!(p.presence >= -1e18 && p.presence <= 1e18)) return {RowFault::kPresence, p.presence};
  return {};
}

/// For a class that is `count` times in the history, and at least once.
template <class Real>
SOFTLANE_INLINE Real penalized(Real x, std::uint32_t count, const Penalties& p) {
  const auto repetition = static_cast<Real>(p.repetition);
  const Real damped = x < 0 ? x * repetition : x / repetition;
  return damped - static_cast<Real>(p.frequency * count) - static_cast<Real>(p.presence);
}

inline constexpr int kClassesPerWord = 32;

/// For the word of a bitmask that has the bit of class `c`.
SOFTLANE_INLINE bool is_allowed(std::int64_t word, std::int64_t c) {
  return ((word >> (c % kClassesPerWord)) & 1) != 0;
}

/// Changes logits in place. The arrays that have no data are left out.
struct PenaltyProblem {
  /// Scratch memory, with dense rows of floats or doubles.
  StridedMatrix logits;
  OutputSteps steps;
  Matrix bias;
  /// In row-major order, with so many tokens for each row.
  Line history;
  std::int64_t history_length = 0;
  RowOption<double> repetition;
  RowOption<double> frequency;
  RowOption<double> presence;
  /// Likewise. A negative number of words stands for no bitmask.
  Line bitmask;
  std::int64_t bitmask_words = -1;
  /// For the errors. A GPU leaves each row's in `faults`, for the selection to report.
  SelectionKind kind = SelectionKind::kSample;
  FoundFault* faults = nullptr;

  bool is_identity() const {
    return steps.is_identity() && bias.data == nullptr && history_length == 0 &&
           bitmask_words < 0 && repetition.line.data == nullptr && frequency.line.data == nullptr &&
           presence.line.data == nullptr;
  }
};

}  // namespace softlane::core
