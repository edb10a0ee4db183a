// The operations that the formulas in this folder are written in, for plain float and double.
//
// A formula takes a type V that holds one or more lanes. A back end's vector type supplies the same
// names (found by argument-dependent lookup), arithmetic operators, and a member type `Real`.
#pragma once

#include <cmath>
#include <concepts>

// Also keeps a copy compiled for one instruction set from standing in for another's at link time.
#define SOFTLANE_INLINE __attribute__((always_inline)) inline
#define SOFTLANE_INLINE_LAMBDA __attribute__((always_inline))

namespace softlane::core {

template <class V>
struct LaneTraits {
  using Real = typename V::Real;
};

template <std::floating_point T>
struct LaneTraits<T> {
  using Real = T;
};

template <class V>
using RealOf = typename LaneTraits<V>::Real;

/// a * b + c, rounded once.
template <std::floating_point T>
SOFTLANE_INLINE T fused_mul_add(T a, T b, T c) {
  return std::fma(a, b, c);
}

template <std::floating_point T>
SOFTLANE_INLINE bool less(T a, T b) {
  return a < b;
}

template <std::floating_point T>
SOFTLANE_INLINE T magnitude(T a) {
  return std::fabs(a);
}

template <std::floating_point T>
SOFTLANE_INLINE T select(bool mask, T if_set, T if_clear) {
  return mask ? if_set : if_clear;
}

}  // namespace softlane::core
