// Any CPU: 16-byte vectors, lowered by the compiler to whatever the baseline offers.
#pragma once

#include "cpu/simd/lane_masks.h"
#include "cpu/simd/piecewise.h"

namespace softlane::cpu::portable::simd {

inline constexpr int kRegisters = 16;
inline constexpr bool kFused = false;
inline constexpr int kTableSize = 0;
inline constexpr bool kCanScale = false;

/// a * b + c to well within one rounding, from products of half-length numbers, which are exact.
/// The halves are cut with a mask because Dekker's multiplication would overflow.
template <class Register>
SOFTLANE_INLINE Register fused_mul_add(Register a, Register b, Register c) {
  constexpr bool kFloat = std::is_same_v<Register, F32>;
  constexpr std::uint64_t kUpperBits = kFloat ? 0xfffff000'fffff000U : 0xffffffff'f8000000U;
  const auto a_hi = bits_as<Register>(bits_as<U64>(a) & kUpperBits);
  const auto b_hi = bits_as<Register>(bits_as<U64>(b) & kUpperBits);
  const Register a_lo = a - a_hi;
  const Register b_lo = b - b_hi;
  const Register product = a * b;
  const Register error = (((a_hi * b_hi - product) + a_hi * b_lo) + a_lo * b_hi) + a_lo * b_lo;
  // Callers pass a c that either cancels the product or is far smaller. Near underflow the partial
  // products are flushed and say nothing about the error.
  constexpr auto kTiny =
      static_cast<std::conditional_t<kFloat, float, double>>(kFloat ? 0x1p-100 : 0x1p-968);
  const Register sum = product + c;
  const Register rest = (c - (sum - product)) + error;
  return ((product < kTiny) & (product > -kTiny)) ? sum : sum + rest;
}

template <class Register>
SOFTLANE_INLINE Register maximum(Register a, Register b) {
  return a > b ? a : b;
}

template <class Register>
SOFTLANE_INLINE Register minimum(Register a, Register b) {
  return a < b ? a : b;
}

SOFTLANE_INLINE U32 add_word_products(U32 sums, I16 a, I16 b) {
  const auto upper = [](U32 x) { return bits_as<U32>(bits_as<I32>(x) >> 16); };
  const auto x = bits_as<U32>(a);
  const auto y = bits_as<U32>(b);
  return sums + upper(x) * upper(y) + upper(x << 16U) * upper(y << 16U);
}

SOFTLANE_INLINE F32 widen(Halves halves, BFloat16 /*type*/) {
  return bits_as<F32>(__builtin_convertvector(halves, U32) << 16U);
}

// Inlined, the conversions of float16 would be a third of the kernels' time to compile.
[[gnu::noinline]] inline F32 widen(Halves halves, Float16 /*type*/) {
  F32 result{};
  for (int i = 0; i < 4; ++i) result[i] = core::to_float(Float16{halves[i]});
  return result;
}

SOFTLANE_INLINE Bytes narrow(F32 a, F32 b, BFloat16 /*type*/) {
  const auto upper = [](F32 x) {
    return bits_as<std::uint64_t>(__builtin_convertvector(round_to_upper_half(x) >> 16U, Halves));
  };
  return Bytes{upper(a), upper(b)};
}

[[gnu::noinline]] inline Bytes narrow(F32 a, F32 b, Float16 /*type*/) {
  Float16 result[8];
  for (int i = 0; i < 8; ++i) result[i] = core::to_float16(i < 4 ? a[i] : b[i - 4]);
  return load_unaligned<Bytes>(result);
}

}  // namespace softlane::cpu::portable::simd
