// The scalar conversions of the half types, for every value and every tie between two.
#include "core/convert.h"

#include <gtest/gtest.h>

#include <cmath>

#include "support/formats.h"

namespace softlane::test {
namespace {

template <class T>
void expect_conversions(bool ties_to_even) {
  const auto value_of = [](int bits) {
    const auto half = static_cast<std::uint16_t>(bits);
    return static_cast<float>(decode(dtype_of<T>(), reinterpret_cast<const std::byte*>(&half)));
  };
  for (int bits = 0; bits < 0x10000; ++bits) {
    const float value = value_of(bits);
    const float widened = core::to_float(T{static_cast<std::uint16_t>(bits)});
    if (std::isnan(value)) {
      ASSERT_TRUE(std::isnan(widened) && std::isnan(value_of(core::convert<T>(widened).bits)));
      continue;
    }
    ASSERT_EQ(widened, value);
    ASSERT_EQ(core::convert<T>(value).bits, bits);
    if (std::isinf(value)) continue;
    const auto tie =
        static_cast<float>(value + std::copysign(ulp(dtype_of<T>(), value) / 2, value));
    ASSERT_EQ(core::convert<T>(tie).bits, ties_to_even ? bits + bits % 2 : bits + 1);
    ASSERT_EQ(core::convert<T>(std::nextafter(tie, value)).bits, bits);
    ASSERT_EQ(core::convert<T>(std::nextafter(tie, tie * 2)).bits, bits + 1);
  }
}

TEST(Convert, Float16RoundsToNearestEven) { expect_conversions<Float16>(true); }
TEST(Convert, BFloat16RoundsToNearestAway) { expect_conversions<BFloat16>(false); }

}  // namespace
}  // namespace softlane::test
