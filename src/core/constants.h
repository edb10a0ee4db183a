// Written by scripts/derive_constants.py. Edit that script, not this file.
#pragma once

#include "core/lanes.h"

namespace softlane::core {

template <class Real>
struct Constants;

/// For an exponential that looks up the first bits of its fraction.
template <int kSize>
struct ExpTable;

template <>
struct Constants<float> {
  /// the largest finite value
  static constexpr float kLargest = 0x1.fffffep+127F;
  /// of the exponent field
  static constexpr float kBias = 0x1.fcp+6F;
  /// adding it rounds to an integer
  static constexpr float kRounder = 0x1.8p+23F;
  /// from this |max| up, x - max is exact
  static constexpr float kExactFrom = 0x1.8p+7F;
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

template <>
struct ExpTable<8> {
  /// The bits of kGain 2^(j / 8), less (127 + j / 8) << 23.
  static constexpr std::uint32_t kEntries[] = {0x000b3a3e, 0x0007d424, 0x00059202, 0x00048e45,
                                               0x0004e5be, 0x0006b7da, 0x000a26de, 0x000f5829};
  static constexpr float kGainHi = 0x1.16747cp+0F;
  static constexpr float kGainLo = 0x1.3f7614p-26F;
  /// The same with a gain of 1.
  static constexpr std::uint32_t kPlainEntries[] = {0x00000000, 0xfffb95c2, 0xfff837f0, 0xfff5fed7,
                                                    0xfff504f3, 0xfff5672a, 0xfff744fd, 0xfffac0c7};
  /// Their product is ln 2, to a relative 1.9e-11. The first has few bits.
  static constexpr float kLn2Factor = 0x1.426p+11F;
  static constexpr float kLn2Cofactor = 0x1.19d24ap-12F;

  /// exp(x) = 1 + x + x^2 exp_tail(x) for |x| <= ln(2) / 16. With the entries' roundings, that is
  /// to 0.365 u.
  template <class V>
  SOFTLANE_INLINE static V exp_tail(const V& x) {
    V p(0x1.555c7ap-3F);
    p = mul_add(p, x, V(0x1.000a46p-1F));
    return p;
  }
};

template <>
struct ExpTable<16> {
  /// The bits of kGain 2^(j / 16), less (127 + j / 16) << 23.
  static constexpr std::uint32_t kEntries[] = {0x00042491, 0x0001fe49, 0x00001a50, 0xfffe7b96,
                                               0xfffd252c, 0xfffc1a45, 0xfffb5e39, 0xfffaf486,
                                               0xfffae0d1, 0xfffb26e9, 0xfffbcac8, 0xfffcd094,
                                               0xfffe3ca4, 0x0000137e, 0x000259dd, 0x000514b1};
  static constexpr float kGainHi = 0x1.084922p+0F;
  static constexpr float kGainLo = -0x1.59701ap-27F;
  /// The same with a gain of 1.
  static constexpr std::uint32_t kPlainEntries[] = {0x00000000, 0xfffdaac3, 0xfffb95c2, 0xfff9c3d3,
                                                    0xfff837f0, 0xfff6f532, 0xfff5fed7, 0xfff5583f,
                                                    0xfff504f3, 0xfff508a4, 0xfff5672a, 0xfff6248c,
                                                    0xfff744fd, 0xfff8ccdf, 0xfffac0c7, 0xfffd257d};
  /// Their product is ln 2, to a relative 1.9e-11. The first has few bits.
  static constexpr float kLn2Factor = 0x1.426p+11F;
  static constexpr float kLn2Cofactor = 0x1.19d24ap-12F;

  /// exp(x) = 1 + x + x^2 exp_tail(x) for |x| <= ln(2) / 32. With the entries' roundings, that is
  /// to 0.279 u.
  template <class V>
  SOFTLANE_INLINE static V exp_tail(const V& x) {
    V p(0x1.55571ep-3F);
    p = mul_add(p, x, V(0x1.000292p-1F));
    return p;
  }
};

/// 2^x, to a relative 7.5e-05.
struct CoarseExp2 {
  /// For |x| <= 1/2.
  template <class V>
  SOFTLANE_INLINE static V around_zero(const V& x) {
    V p(0x1.c3f79ap-5F);
    p = mul_add(p, x, V(0x1.f0dea6p-3F));
    p = mul_add(p, x, V(0x1.62f31cp-1F));
    p = mul_add(p, x, V(0x1.fff69p-1F));
    return p;
  }

  /// For x from 0 to 1.
  template <class V>
  SOFTLANE_INLINE static V of_fraction(const V& x) {
    V p(0x1.3f96cep-4F);
    p = mul_add(p, x, V(0x1.cefcf4p-3F));
    p = mul_add(p, x, V(0x1.64442p-1F));
    p = mul_add(p, x, V(0x1.fff63ap-1F));
    return p;
  }
};

}  // namespace softlane::core
