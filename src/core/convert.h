// Scalar conversions between the element types and the types that arithmetic is done in.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/lanes.h"
#include "softlane/dtype.h"

namespace softlane::core {

/// Reads a T at any alignment.
template <class T>
SOFTLANE_INLINE T load_unaligned(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
SOFTLANE_INLINE void store_unaligned(void* to, const T& value) {
  std::memcpy(to, &value, sizeof(T));
}

template <class To, class From>
SOFTLANE_INLINE To bits_as(const From& from) {
  return __builtin_bit_cast(To, from);
}

// The float16 conversions never form a subnormal float, so they work with those flushed to zero.

SOFTLANE_INLINE float to_float(Float16 x) {
  constexpr std::uint32_t kRebias = (127U - 15U) << 23U;
  const std::uint32_t sign = (x.bits & 0x8000U) << 16U;
  const std::uint32_t body = x.bits & 0x7fffU;
  const auto subnormal = bits_as<std::uint32_t>(static_cast<float>(body) * 0x1p-24F);
  const std::uint32_t normal = (body << 13U) + (body >= 0x7c00U ? 2 * kRebias : kRebias);
  return bits_as<float>(sign | (body < 0x400U ? subnormal : normal));
}

SOFTLANE_INLINE float to_float(BFloat16 x) {
  return bits_as<float>(static_cast<std::uint32_t>(x.bits) << 16U);
}

/// A subnormal float is an ordinary double, but a cast would flush it.
SOFTLANE_INLINE double to_double(float x) {
  const auto bits = bits_as<std::int32_t>(x);
  const double subnormal = (bits & 0x7fffff) * (bits < 0 ? -0x1p-149 : 0x1p-149);
  return (bits & 0x7f800000) == 0 ? subnormal : static_cast<double>(x);
}

/// To nearest, ties to even.
SOFTLANE_INLINE Float16 to_float16(float x) {
  constexpr std::uint32_t kRebias = (127U - 15U) << 23U;
  const std::uint32_t sign = (bits_as<std::uint32_t>(x) >> 16U) & 0x8000U;
  const std::uint32_t body = bits_as<std::uint32_t>(x) & 0x7fffffffU;
  std::uint32_t result = (body - kRebias + 0xfffU + ((body >> 13U) & 1U)) >> 13U;
  if (body < bits_as<std::uint32_t>(0x1p-14F)) {
    // The last place of 0.5 is that of a float16 subnormal, so the addition does the rounding.
    result = bits_as<std::uint32_t>(bits_as<float>(body) + 0.5F) - bits_as<std::uint32_t>(0.5F);
  }
  if (body >= bits_as<std::uint32_t>(0x1p16F)) result = body > 0x7f800000U ? 0x7e00U : 0x7c00U;
  return {static_cast<std::uint16_t>(sign | result)};
}

/// To nearest, ties away from zero: the rule that takes the vector code one addition.
SOFTLANE_INLINE BFloat16 to_bfloat16(float x) {
  const auto bits = bits_as<std::uint32_t>(x);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return {static_cast<std::uint16_t>(is_nan ? 0x7fc0U : (bits + 0x8000U) >> 16U)};
}

/// To nearest, ties to even, as a cast does in PyTorch and on a GPU.
SOFTLANE_INLINE BFloat16 to_bfloat16_even(float x) {
  const auto bits = bits_as<std::uint32_t>(x);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  const std::uint32_t half = 0x7fffU + ((bits >> 16U) & 1U);
  return {static_cast<std::uint16_t>(is_nan ? 0x7fc0U : (bits + half) >> 16U)};
}

template <class T>
concept Half = std::same_as<T, Float16> || std::same_as<T, BFloat16>;

/// static_cast, for the half types too.
template <class To, class From>
SOFTLANE_INLINE To convert(From x) {
  if constexpr (Half<From>) {
    return convert<To>(to_float(x));
  } else if constexpr (std::same_as<To, Float16>) {
    return to_float16(static_cast<float>(x));
  } else if constexpr (std::same_as<To, BFloat16>) {
    return to_bfloat16(static_cast<float>(x));
  } else if constexpr (std::same_as<From, float> && std::same_as<To, double>) {
    return to_double(x);
  } else {
    return static_cast<To>(x);
  }
}

}  // namespace softlane::core
