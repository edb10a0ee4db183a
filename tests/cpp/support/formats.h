// The floating formats, from their definitions: nothing here uses the library's conversions.
#pragma once

#include <array>
#include <cstddef>

#include "softlane/dtype.h"

namespace softlane::test {

inline constexpr std::array<DType, 4> kFloatTypes = {DType::kFloat32, DType::kFloat64,
                                                     DType::kFloat16, DType::kBFloat16};

inline bool is_half(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

/// The largest finite value.
double largest(DType dtype);

/// The gap between neighbouring values at the size of `x`.
double ulp(DType dtype, double x);

/// The largest relative error of a rounding.
inline double unit_roundoff(DType dtype) { return ulp(dtype, 1) / 2; }

/// Stores the nearest value, ties to even. Integer types too.
void encode(DType dtype, double x, std::byte* to);

double decode(DType dtype, const std::byte* from);

}  // namespace softlane::test
