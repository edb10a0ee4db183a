// What may happen to logits as they are loaded: a soft cap, a scale, and a mask or a bias.
#pragma once

#include "core/layout.h"
#include "core/row_op.h"

namespace softlane::core {

/// A logit x becomes scale * softcap * tanh(x / softcap), or scale * x where there is no cap.
struct Scaling {
  double scale = 1;
  /// 0 for none.
  double softcap = 0;

  SOFTLANE_INLINE bool is_capped() const { return softcap != 0; }
  SOFTLANE_INLINE bool is_identity() const { return scale == 1 && !is_capped(); }
};

/// It applies to input 0.
struct LoadStep {
  Scaling scaling;
  /// It joins the logits after the scale, as the op's Addend says. In a boolean mask, false counts
  /// as -inf and true as 0.
  Matrix addend;
  /// Whether a row sees only the classes up to the offset that `positions` gives it.
  bool is_causal = false;
  Axis positions;

  SOFTLANE_INLINE bool changes_values() const {
    return !scaling.is_identity() || addend.data != nullptr;
  }
  SOFTLANE_INLINE bool hides() const { return is_causal || addend.data != nullptr; }
  SOFTLANE_INLINE bool is_active() const { return is_causal || changes_values(); }
};

/// To within 3 ULP.
template <class V>
SOFTLANE_INLINE V hyperbolic_tangent(const V& x) {
  const Shift<V> shift = no_shift<V>();
  const auto [power, above_one] = split_exp(V(-2) * magnitude(x), shift.rounder, shift.floor);
  // exp(-2 |x|) - 1, without cancellation.
  const V drop = mul_add(power, above_one, power - V(1));
  const V negative = drop / (drop + V(2));
  return select(less(x, V(0)), negative, -negative);
}

/// For x that is at most 1. NaN may give NaN or 0.
template <class V>
SOFTLANE_INLINE V at_least_zero(const V& x) {
  return maximum(V(0), x);
}

/// A Scaling, made ready for a loop.
template <class Real>
class Scaler {
 public:
  Scaler() = default;
  SOFTLANE_INLINE explicit Scaler(const Scaling& scaling)
      : factor_(static_cast<Real>(scaling.scale * (scaling.is_capped() ? scaling.softcap : 1))),
        inverse_factor_(1 / factor_),
        inverse_cap_(static_cast<Real>(scaling.is_capped() ? 1 / scaling.softcap : 0)),
        is_capped_(scaling.is_capped()) {}

  SOFTLANE_INLINE bool is_capped() const { return is_capped_; }
  /// The scale, times the cap if there is one.
  SOFTLANE_INLINE Real factor() const { return factor_; }

  template <class V>
  SOFTLANE_INLINE V operator()(const V& x) const {
    return (is_capped_ ? hyperbolic_tangent(x * V(inverse_cap_)) : x) * V(factor_);
  }

  /// Takes a gradient back through the cap, for logits that have become `z`. The op that gave the
  /// gradient has seen to the scale.
  template <class V>
  SOFTLANE_INLINE V through_cap(const V& gradient, const V& z) const {
    const V t = z * V(inverse_factor_);
    return gradient * at_least_zero(mul_add(-t, t, V(1)));
  }

 private:
  Real factor_;
  Real inverse_factor_;
  Real inverse_cap_;
  bool is_capped_;
};

/// A factor outside 2^-300 to 2^300 trades 2^600 with its logit, so that products of factors and
/// exponentials stay in range. Returns that power's exponent: -600, 0 or 600.
template <class V>
SOFTLANE_INLINE V traded_exponent(const V& factor) {
  const V size = magnitude(factor);
  return select(less(V(0x1p300), size), V(600), select(less(size, V(0x1p-300)), V(-600), V(0)));
}

/// What is left of a factor after that trade.
template <class V>
SOFTLANE_INLINE V rebased_factor(const V& factor) {
  using C = Constants<RealOf<V>>;
  return factor * low_bits_to_exponent(V(C::kRounder + C::kBias) - traded_exponent(factor));
}

/// The logits `x`, joined with the elements of a LoadStep's addend.
template <Addend kKind, class V>
SOFTLANE_INLINE V with_addend(const V& x, const V& addend) {
  if constexpr (kKind == Addend::kMask) {
    return select(equal(addend, -infinity<V>()), addend, x + addend);
  } else if constexpr (kKind == Addend::kFactor) {
    using C = Constants<RealOf<V>>;
    const V power = select(is_finite(addend), traded_exponent(addend), magnitude(addend));
    return select(equal(addend, V(0)), -infinity<V>(), mul_add(power, V(C::kLn2Hi + C::kLn2Lo), x));
  } else {
    return x + addend;
  }
}

}  // namespace softlane::core
