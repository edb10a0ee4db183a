// The formulas on the hardware's approximate instructions, whose stand-ins err as far as they may.
#include "cuda/kernels/fast_math.h"

#include <gtest/gtest.h>

#include <cmath>

#include "support/formats.h"

namespace softlane::test {
namespace {

using Fast = cuda::FastLanes<0>;

double error_in_ulps(float got, double exact) {
  return (got - exact) / ulp(DType::kFloat32, exact);
}

/// Calls `f(x)` for floats from `first` up to `last`, at about 2,000 to each power of two.
template <class F>
void for_floats(float first, float last, F f) {
  for (auto bits = core::bits_as<std::uint32_t>(first); core::bits_as<float>(bits) < last;
       bits += 4099) {
    f(core::bits_as<float>(bits));
  }
}

TEST(CudaFastMath, TheStandInsAreAsWrongAsAllowedOnBothSides) {
  const auto expect_range = [](double least, double most, auto error_at) {
    double lowest = 0;
    double highest = 0;
    for_floats(0.01F, 126, [&](float x) {
      lowest = std::min(lowest, error_at(x));
      highest = std::max(highest, error_at(x));
    });
    EXPECT_TRUE(-lowest > least && -lowest <= most) << lowest;
    EXPECT_TRUE(highest > least && highest <= most) << highest;
  };
  expect_range(2.4, 2.5, [](float x) {
    return error_in_ulps(cuda::device::fast_exp2(-x), std::exp2(double{-x}));
  });
  expect_range(0.9, 1, [](float x) {
    return error_in_ulps(cuda::device::fast_reciprocal(x), 1 / double{x});
  });
}

TEST(CudaFastMath, ATermIsWithin75UnitsOfItsRatioToThePeak) {
  for (const float max : {0.0F, 0.3F, -17.25F, 88.5F, 255.0F, -255.0F, 256.0F, -20000.0F}) {
    const auto shift = core::shift_for(Fast(max));
    const double peak = peak_of(shift).hi.lane[0];
    for_floats(0.01F, 85, [&](float gap) {
      const float x = max - gap;
      const double ratio = core::shifted_exp(shift, Fast(x)).lane[0] / peak;
      ASSERT_NEAR(ratio / std::exp(double{x} - max), 1, 75 * 0x1p-24) << x << " under " << max;
    });
  }
}

TEST(CudaFastMath, TanhIsWithinThreeUlps) {
  const auto tanh = [](float y) { return hyperbolic_tangent(Fast(y)).lane[0]; };
  for_floats(1e-30F, 1e30F, [&](float y) {
    ASSERT_LE(std::abs(error_in_ulps(tanh(y), std::tanh(double{y}))), 3) << y;
    ASSERT_EQ(tanh(-y), -tanh(y)) << y;
  });
  EXPECT_EQ(tanh(-HUGE_VALF), -1);
  EXPECT_EQ(tanh(0), 0);
  EXPECT_TRUE(std::isnan(tanh(std::nanf(""))));
}

}  // namespace
}  // namespace softlane::test
