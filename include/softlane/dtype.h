// Element types.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace softlane {

enum class DType : std::uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  /// For tensors. The ops on views do not take it.
  kBool,
};

/// The storage of an IEEE binary16 number.
struct Float16 {
  std::uint16_t bits;
};

/// The storage of a bfloat16 number: the upper half of a float.
struct BFloat16 {
  std::uint16_t bits;
};

/// A C++ type that has a DType.
template <class T>
concept Element = std::same_as<T, Float16> || std::same_as<T, BFloat16> || std::same_as<T, float> ||
    std::same_as<T, double> ||(std::integral<T> && !std::same_as<T, bool> && sizeof(T) <= 8);

template <Element T>
constexpr DType dtype_of() {
  constexpr bool kSigned = std::is_signed_v<T>;
  if (std::same_as<T, Float16>) return DType::kFloat16;
  if (std::same_as<T, BFloat16>) return DType::kBFloat16;
  if (std::same_as<T, float>) return DType::kFloat32;
  if (std::same_as<T, double>) return DType::kFloat64;
  if (sizeof(T) == 1) return kSigned ? DType::kInt8 : DType::kUInt8;
  if (sizeof(T) == 2) return kSigned ? DType::kInt16 : DType::kUInt16;
  if (sizeof(T) == 4) return kSigned ? DType::kInt32 : DType::kUInt32;
  return kSigned ? DType::kInt64 : DType::kUInt64;
}

/// The size of one element in bytes.
std::size_t size_of(DType dtype);

bool is_floating(DType dtype);

/// NumPy's name for the type, such as "float32".
std::string_view name_of(DType dtype);

}  // namespace softlane
