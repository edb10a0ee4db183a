// 64-bit Arm: NEON.
#pragma once

#include <arm_neon.h>

#include "cpu/simd/lane_masks.h"
#include "cpu/simd/piecewise.h"

namespace softlane::cpu::neon::simd {

inline constexpr int kRegisters = 32;
inline constexpr bool kFused = true;
// Its lookup takes an index for each byte, and making those costs what the table would save.
inline constexpr int kTableSize = 0;
inline constexpr bool kCanScale = false;

SOFTLANE_INLINE F32 fused_mul_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
SOFTLANE_INLINE F64 fused_mul_add(F64 a, F64 b, F64 c) { return vfmaq_f64(c, a, b); }
SOFTLANE_INLINE F32 maximum(F32 a, F32 b) { return vmaxq_f32(a, b); }
SOFTLANE_INLINE F64 maximum(F64 a, F64 b) { return vmaxq_f64(a, b); }
SOFTLANE_INLINE F32 minimum(F32 a, F32 b) { return vminq_f32(a, b); }
SOFTLANE_INLINE F64 minimum(F64 a, F64 b) { return vminq_f64(a, b); }

SOFTLANE_INLINE U32 add_word_products(U32 sums, I16 a, I16 b) {
  const auto x = bits_as<int16x8_t>(a);
  const auto y = bits_as<int16x8_t>(b);
  return sums + bits_as<U32>(
                    vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}

SOFTLANE_INLINE F32 widen(Halves halves, Float16 /*type*/) {
  return vcvt_f32_f16(bits_as<float16x4_t>(halves));
}

SOFTLANE_INLINE F32 widen(Halves halves, BFloat16 /*type*/) {
  return bits_as<F32>(vshll_n_u16(bits_as<uint16x4_t>(halves), 16));
}

SOFTLANE_INLINE Bytes narrow(F32 a, F32 b, Float16 /*type*/) {
  return bits_as<Bytes>(vcvt_high_f16_f32(vcvt_f16_f32(a), b));
}

SOFTLANE_INLINE Bytes narrow(F32 a, F32 b, BFloat16 /*type*/) {
  // The rounding shift is round_to_upper_half and the narrowing in one instruction.
  const uint16x4_t low = vrshrn_n_u32(bits_as<uint32x4_t>(a), 16);
  return bits_as<Bytes>(vrshrn_high_n_u32(low, bits_as<uint32x4_t>(b), 16));
}

}  // namespace softlane::cpu::neon::simd
