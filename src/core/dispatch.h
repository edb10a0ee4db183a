// The one place where a run-time DType becomes a C++ type.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/lanes.h"
#include "softlane/dtype.h"

namespace softlane::core {

/// Calls `f(std::type_identity<T>{})` with the element type of a floating `dtype`.
template <class F>
SOFTLANE_INLINE decltype(auto) with_floating(DType dtype, F&& f) {
  switch (dtype) {
    case DType::kFloat16:
      return f(std::type_identity<Float16>{});
    case DType::kBFloat16:
      return f(std::type_identity<BFloat16>{});
    case DType::kFloat32:
      return f(std::type_identity<float>{});
    default:
      return f(std::type_identity<double>{});
  }
}

/// The same for an integer `dtype`.
template <class F>
SOFTLANE_INLINE decltype(auto) with_integer(DType dtype, F&& f) {
  switch (dtype) {
    case DType::kInt8:
      return f(std::type_identity<std::int8_t>{});
    case DType::kInt16:
      return f(std::type_identity<std::int16_t>{});
    case DType::kInt32:
      return f(std::type_identity<std::int32_t>{});
    case DType::kUInt8:
      return f(std::type_identity<std::uint8_t>{});
    case DType::kUInt16:
      return f(std::type_identity<std::uint16_t>{});
    case DType::kUInt32:
      return f(std::type_identity<std::uint32_t>{});
    case DType::kUInt64:
      return f(std::type_identity<std::uint64_t>{});
    default:
      return f(std::type_identity<std::int64_t>{});
  }
}

/// The type that arithmetic on elements of type T is done in.
template <class T>
using ComputeType = std::conditional_t<std::is_same_v<T, double>, double, float>;

}  // namespace softlane::core
