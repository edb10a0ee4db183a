// Written by scripts/derive_constants.py. Edit that script, not this file.
#pragma once

#include "core/lanes.h"

namespace softlane::core {

template <class Real>
struct Constants;

template <>
struct Constants<float> {
  /// the largest finite value
  static constexpr float kLargest = 0x1.fffffep+127F;
  /// of the exponent field
  static constexpr float kBias = 0x1.fcp+6F;
  /// adding it rounds to an integer
  static constexpr float kRounder = 0x1.8p+23F;
  /// from this |max| up, x - max is exact
  static constexpr float kExactFrom = 0x1p+8F;
  /// 1 / ln 2
  static constexpr float kLog2E = 0x1.715476p+0F;
  /// the first 15 bits of ln 2
  static constexpr float kLn2Hi = 0x1.62e4p-1F;
  /// the rest of ln 2
  static constexpr float kLn2Lo = 0x1.7f7d1cp-20F;
  /// the square root of 2
  static constexpr float kSqrt2 = 0x1.6a09e6p+0F;

  /// exp(x) = 1 + x + x^2 exp_tail(x) for |x| <= ln(2) / 2, to 0.053 u.
  template <class V>
  SOFTLANE_INLINE static V exp_tail(const V& x) {
    V p(0x1.6a4748p-10F);
    p = mul_add(p, x, V(0x1.1239a2p-7F));
    p = mul_add(p, x, V(0x1.5558b6p-5F));
    p = mul_add(p, x, V(0x1.555492p-3F));
    p = mul_add(p, x, V(0x1.fffffcp-2F));
    return p;
  }

  /// 2 atanh(s) = 2 s + s x atanh_tail(x) for x = s^2 < 0.0295, to 0.014 u.
  template <class V>
  SOFTLANE_INLINE static V atanh_tail(const V& x) {
    V p(0x1.31e23ep-2F);
    p = mul_add(p, x, V(0x1.995eccp-2F));
    p = mul_add(p, x, V(0x1.55557ap-1F));
    return p;
  }

  /// tanh(y) = y + y x tanh_tail(x) for x = y^2 < 1, to 0.078 u.
  template <class V>
  SOFTLANE_INLINE static V tanh_tail(const V& x) {
    V p(-0x1.77d8d6p-12F);
    p = mul_add(p, x, V(0x1.2da41ep-9F));
    p = mul_add(p, x, V(-0x1.0460f4p-7F));
    p = mul_add(p, x, V(0x1.6009dcp-6F));
    p = mul_add(p, x, V(-0x1.b9623ep-5F));
    p = mul_add(p, x, V(0x1.110be4p-3F));
    p = mul_add(p, x, V(-0x1.55553cp-2F));
    return p;
  }
};

template <>
struct Constants<double> {
  /// the largest finite value
  static constexpr double kLargest = 0x1.fffffffffffffp+1023;
  /// of the exponent field
  static constexpr double kBias = 0x1.ff8p+9;
  /// adding it rounds to an integer
  static constexpr double kRounder = 0x1.8p+52;
  /// from this |max| up, x - max is exact
  static constexpr double kExactFrom = 0x1p+11;
  /// 1 / ln 2
  static constexpr double kLog2E = 0x1.71547652b82fep+0;
  /// the first 41 bits of ln 2
  static constexpr double kLn2Hi = 0x1.62e42fefa3p-1;
  /// the rest of ln 2
  static constexpr double kLn2Lo = 0x1.3de6af278ece6p-42;
  /// the square root of 2
  static constexpr double kSqrt2 = 0x1.6a09e667f3bcdp+0;

  /// exp(x) = 1 + x + x^2 exp_tail(x) for |x| <= ln(2) / 2, to 0.033 u.
  template <class V>
  SOFTLANE_INLINE static V exp_tail(const V& x) {
    V p(0x1.ad97820c6d592p-26);
    p = mul_add(p, x, V(0x1.28adb7c39b328p-22));
    p = mul_add(p, x, V(0x1.71df131266dep-19));
    p = mul_add(p, x, V(0x1.a01999b6d0f69p-16));
    p = mul_add(p, x, V(0x1.a01a013494efp-13));
    p = mul_add(p, x, V(0x1.6c16c184538c7p-10));
    p = mul_add(p, x, V(0x1.11111111253dep-7));
    p = mul_add(p, x, V(0x1.555555555074dp-5));
    p = mul_add(p, x, V(0x1.5555555555508p-3));
    p = mul_add(p, x, V(0x1.000000000000ap-1));
    return p;
  }

  /// 2 atanh(s) = 2 s + s x atanh_tail(x) for x = s^2 < 0.0295, to 0.011 u.
  template <class V>
  SOFTLANE_INLINE static V atanh_tail(const V& x) {
    V p(0x1.2f0ef1d1ac5b1p-3);
    p = mul_add(p, x, V(0x1.39a0cf6f0881dp-3));
    p = mul_add(p, x, V(0x1.746647bdee7ddp-3));
    p = mul_add(p, x, V(0x1.c71c51df9fc7cp-3));
    p = mul_add(p, x, V(0x1.24924942230fap-2));
    p = mul_add(p, x, V(0x1.999999997fa44p-2));
    p = mul_add(p, x, V(0x1.5555555555593p-1));
    return p;
  }
};

}  // namespace softlane::core
