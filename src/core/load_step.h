// What may happen to logits as they are loaded: a soft cap, a scale and a mask.
#pragma once

#include "core/exp.h"
#include "core/layout.h"

namespace softlane::core {

/// A logit x becomes scale * softcap * tanh(x / softcap), or scale * x where there is no cap.
struct Scaling {
  double scale = 1;
  /// 0 for none.
  double softcap = 0;

  SOFTLANE_INLINE bool is_capped() const { return softcap != 0; }
  SOFTLANE_INLINE bool is_identity() const { return scale == 1 && !is_capped(); }
};

/// It applies to input 0. Only an op with OpTraits::masks may have entries hidden.
struct LoadStep {
  Scaling scaling;
  /// Added after the scale. Of booleans, false counts as -inf and true as 0.
  Matrix mask;
  /// Whether a row sees only the classes up to the offset that `positions` gives it.
  bool is_causal = false;
  Axis positions;

  SOFTLANE_INLINE bool changes_values() const {
    return !scaling.is_identity() || mask.data != nullptr;
  }
  SOFTLANE_INLINE bool hides() const { return is_causal || mask.data != nullptr; }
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

/// An entry that the mask hides is -inf, whatever it held.
template <class V>
SOFTLANE_INLINE V masked(const V& x, const V& mask) {
  return select(equal(mask, -infinity<V>()), mask, x + mask);
}

}  // namespace softlane::core
