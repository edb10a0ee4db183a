// The arithmetic of the elementwise ops and the reductions, which the CPU and the GPU share.
//
// It is done in one of three types: float, double or int64.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/convert.h"
#include "core/dispatch.h"
#include "core/random.h"

namespace softlane::arrays {

/// Of up to three inputs a, b and c, three constants k, and the element's number i.
enum class MapOp : std::uint8_t {
  kCopy,
  /// a + k0 b
  kAdd,
  kMul,
  kDiv,
  kEqual,
  kNotEqual,
  kLess,
  kLessEqual,
  kRelu,
  /// a ? b : 0
  kMask,
  /// a <= 0 ? 0 : b
  kMaskByRelu,
  /// a ? b : c
  kWhere,
  kAbs,
  /// To the nearest integer, with ties to even.
  kRound,
  kSqrt,
  kPow,
  /// These two work on the bits of integers.
  kAnd,
  kOr,
  /// k0 a + k1 b
  kBlend,
  /// k0 a + k1 b^2
  kBlendSquare,
  /// a - k0 b / (k1 sqrt(c) + k2)
  kAdamStep,
  // Each back end has these four of its own.
  kSigmoid,
  kTanh,
  kExp,
  kLog,
  // The rest have no input.
  /// k0 + k1 i
  kRange,
  /// In [0, 1), in steps of k0.
  kUniform,
  /// With mean k0 and deviation k1.
  kNormal,
  /// From k0 to k1 - 1.
  kInteger,
};

template <class T>
struct MapConstants {
  T k[3];
  /// With the element's number, these two decide a random draw.
  std::uint64_t seed;
  std::uint64_t call;
};

/// Calls `f(std::integral_constant<MapOp, op>{})`, for an op from kFirst to kLast.
template <MapOp kFirst, MapOp kLast, class F>
SOFTLANE_INLINE void with_op(MapOp op, F&& f) {
  if (op == kFirst) return f(std::integral_constant<MapOp, kFirst>{});
  if constexpr (kFirst != kLast)
    with_op<static_cast<MapOp>(static_cast<int>(kFirst) + 1), kLast>(op, f);
}

/// Calls `f(std::type_identity<T>{})` with the type that arithmetic in `dtype` is done in.
template <class F>
SOFTLANE_INLINE decltype(auto) with_compute_type(DType dtype, F&& f) {
  if (dtype == DType::kFloat64) return f(std::type_identity<double>{});
  if (dtype < DType::kFloat64) return f(std::type_identity<float>{});
  return f(std::type_identity<std::int64_t>{});
}

/// A bool in memory, where any byte but 0 is true.
struct Bool {
  std::uint8_t bits;
};

/// The same for the type that a tensor's elements are stored in.
template <class F>
SOFTLANE_INLINE decltype(auto) with_stored_type(DType dtype, F&& f) {
  if (dtype == DType::kBool) return f(std::type_identity<Bool>{});
  if (dtype == DType::kInt64) return f(std::type_identity<std::int64_t>{});
  return core::with_floating(dtype, f);
}

/// As PyTorch converts. What an int64 cannot hold becomes the lowest one.
template <class To, class From>
SOFTLANE_INLINE To cast(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else if constexpr (std::is_same_v<From, Bool>) {
    return x.bits != 0 ? To{1} : To{0};
  } else if constexpr (core::Half<From>) {
    return cast<To>(core::to_float(x));
  } else if constexpr (std::is_same_v<To, Bool>) {
    return {x != 0};
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return core::to_bfloat16_even(static_cast<float>(x));
  } else if constexpr (std::is_same_v<To, std::int64_t>) {
    constexpr To kLowest = std::numeric_limits<To>::min();
    return x > From{-0x1p63} && x < From{0x1p63} ? static_cast<To>(x) : kLowest;
  } else {
    return core::convert<To>(x);
  }
}

/// Integers wrap around.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;

template <class T>
SOFTLANE_INLINE T plus(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
}

template <class T>
SOFTLANE_INLINE T times(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) * static_cast<Wrapping<T>>(b));
}

/// As in PyTorch, a negative exponent gives 0 unless the base is 1 or -1.
SOFTLANE_INLINE std::int64_t integer_power(std::int64_t base, std::int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  std::int64_t result = 1;
  for (auto bits = static_cast<std::uint64_t>(exponent); bits != 0; bits >>= 1U) {
    if ((bits & 1U) != 0) result = times(result, base);
    base = times(base, base);
  }
  return result;
}

/// For the ops up to kAdamStep.
template <MapOp kOp, class T>
SOFTLANE_INLINE T apply(T a, [[maybe_unused]] T b, [[maybe_unused]] T c,
                        [[maybe_unused]] const T (&k)[3]) {
  using enum MapOp;
  if constexpr (kOp == kAdd) return plus(a, times(k[0], b));
  if constexpr (kOp == kMul) return times(a, b);
  if constexpr (kOp == kEqual) return a == b ? 1 : 0;
  if constexpr (kOp == kNotEqual) return a != b ? 1 : 0;
  if constexpr (kOp == kLess) return a < b ? 1 : 0;
  if constexpr (kOp == kLessEqual) return a <= b ? 1 : 0;
  if constexpr (kOp == kRelu) return a < 0 ? 0 : a;
  if constexpr (kOp == kMask) return a != 0 ? b : 0;
  if constexpr (kOp == kWhere) return a != 0 ? b : c;
  if constexpr (std::is_integral_v<T>) {
    if constexpr (kOp == kAbs) return a < 0 ? times<T>(a, -1) : a;
    if constexpr (kOp == kPow) return integer_power(a, b);
    if constexpr (kOp == kAnd) return a & b;
    if constexpr (kOp == kOr) return a | b;
  } else {
    if constexpr (kOp == kAbs) return core::magnitude(a);
    if constexpr (kOp == kRound) return static_cast<T>(::rint(double{a}));
    if constexpr (kOp == kSqrt) return core::square_root(a);
    if constexpr (kOp == kPow && sizeof(T) == 4) return ::powf(a, b);
    if constexpr (kOp == kPow && sizeof(T) == 8) return ::pow(a, b);
    if constexpr (kOp == kDiv) return a / b;
    if constexpr (kOp == kMaskByRelu) return a <= 0 ? 0 : b;
    if constexpr (kOp == kBlend) return k[0] * a + k[1] * b;
    if constexpr (kOp == kBlendSquare) return k[0] * a + k[1] * b * b;
    if constexpr (kOp == kAdamStep) return a - k[0] * (b / (k[1] * core::square_root(c) + k[2]));
  }
  return a;
}

/// For the ops from kRange on. `cos_pi(x)` is cos(pi x).
template <class T, class CosPi>
SOFTLANE_INLINE T generate(MapOp op, std::int64_t i, const MapConstants<T>& constants,
                           CosPi cos_pi) {
  const auto& k = constants.k;
  if (op == MapOp::kRange) return plus(k[0], times(k[1], static_cast<T>(i)));
  const core::RandomBits bits =
      core::philox({static_cast<std::uint64_t>(i), constants.call}, constants.seed);
  if constexpr (std::is_integral_v<T>) {
    // The upper half of a product, whose bias is below range / 2^64.
    const auto range = static_cast<std::uint64_t>(k[1]) - static_cast<std::uint64_t>(k[0]);
    return plus(k[0], static_cast<T>(static_cast<__uint128_t>(bits.low) * range >> 64U));
  } else {
    const auto fraction = [](std::uint64_t x) SOFTLANE_INLINE_LAMBDA {
      constexpr int kDigits = std::numeric_limits<T>::digits;
      return static_cast<T>(static_cast<std::int64_t>(x >> (64 - kDigits))) /
             static_cast<T>(1LL << kDigits);
    };
    if (op == MapOp::kUniform) return std::floor(fraction(bits.low) / k[0]) * k[0];
    // Box and Muller.
    const T radius = std::sqrt(-2 * std::log(1 - fraction(bits.low)));
    return k[0] + k[1] * radius * cos_pi(2 * fraction(bits.high));
  }
}

enum class ReduceOp : std::uint8_t { kSum, kMax, kMin };

/// What some elements of a row come to. Floats are summed in double.
template <class T>
struct Partial {
  using Value = std::conditional_t<std::is_integral_v<T>, std::int64_t, double>;

  Value value = 0;
  /// That of the extreme element, or -1 if there is none yet.
  std::int64_t index = -1;
};

/// Whether `x` takes the place of an earlier extreme. A NaN does, and then stays.
template <class T>
SOFTLANE_INLINE bool beats(ReduceOp op, T x, T best) {
  // Without short circuits, so that loops over it become vector code.
  const bool is_beyond = op == ReduceOp::kMax ? !(x <= best) : !(x >= best);
  return static_cast<bool>(is_beyond & (best == best));
}

/// Adds the elements of `other`, wherever in the row they lie.
template <class T>
SOFTLANE_INLINE void join(ReduceOp op, Partial<T>& partial, const Partial<T>& other) {
  if (op == ReduceOp::kSum) {
    partial.value = plus(partial.value, other.value);
  } else if (other.index >= 0) {
    const bool is_earlier = other.index < partial.index && !beats(op, partial.value, other.value);
    if (partial.index < 0 || is_earlier || beats(op, other.value, partial.value)) partial = other;
  }
}

}  // namespace softlane::arrays
