// What the formulas in this folder are written in.
//
// A formula takes a type V that holds one or more lanes. V has a member type `Real`, the arithmetic
// operators, and functions that argument-dependent lookup finds: mul_add, select, maximum and so
// on, as in cpu/simd/vec.h. Plain float and double get those here, for the values of one row.
#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>

// SOFTLANE_INLINE also keeps a copy compiled for one instruction set from standing in for another's
// at link time. SOFTLANE_PER_ROW marks what a CPU is free to call rather than inline.
#ifdef __CUDACC__
#define SOFTLANE_INLINE __device__ __forceinline__
#define SOFTLANE_INLINE_LAMBDA
#define SOFTLANE_PER_ROW SOFTLANE_INLINE
#elif defined(SOFTLANE_QUICK_BUILD)
// For test builds that hold no instruction set beyond the CPU's. Forced inlining is most of the
// kernels' time to compile, above all with a sanitizer's checks.
#define SOFTLANE_INLINE inline
#define SOFTLANE_INLINE_LAMBDA
#define SOFTLANE_PER_ROW
#else
#define SOFTLANE_INLINE __attribute__((always_inline)) inline
#define SOFTLANE_INLINE_LAMBDA __attribute__((always_inline))
#define SOFTLANE_PER_ROW
#endif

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
SOFTLANE_INLINE bool equal(T a, T b) {
  return a == b;
}

template <std::floating_point T>
SOFTLANE_INLINE T mul_add(T a, T b, T c) {
  return std::fma(a, b, c);
}

/// The power of two whose exponent field is the low bits of a.
SOFTLANE_INLINE double low_bits_to_exponent(std::same_as<double> auto a) {
  return __builtin_bit_cast(double, __builtin_bit_cast(std::uint64_t, a) << 52U);
}

SOFTLANE_INLINE float low_bits_to_exponent(std::same_as<float> auto a) {
  return __builtin_bit_cast(float, __builtin_bit_cast(std::uint32_t, a) << 23U);
}

/// NaN if b is.
template <std::floating_point T>
SOFTLANE_INLINE T maximum(T a, T b) {
  return a > b ? a : b;
}

/// The exponent field of a positive a, plus 1.5 * 2^52.
SOFTLANE_INLINE double exponent_to_low_bits(std::same_as<double> auto a) {
  return 0x1.8p52 + static_cast<double>(__builtin_bit_cast(std::uint64_t, a) >> 52U);
}

template <std::floating_point T>
SOFTLANE_INLINE T magnitude(T a) {
  return std::fabs(a);
}

template <std::floating_point T>
SOFTLANE_INLINE T square_root(T a) {
  if constexpr (std::same_as<T, float>) {
    return ::sqrtf(a);
  } else {
    return ::sqrt(a);
  }
}

template <std::floating_point T>
SOFTLANE_INLINE T select(bool mask, T if_set, T if_clear) {
  return mask ? if_set : if_clear;
}

}  // namespace softlane::core
