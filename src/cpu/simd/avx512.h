// x86-64 with AVX-512 F, BW, DQ and VL (Skylake and later, Zen 4 and later).
#pragma once

#include <immintrin.h>

#include "cpu/simd/registers.h"

namespace softlane::cpu::avx512::simd {

inline constexpr int kRegisters = 32;
inline constexpr bool kFused = true;
inline constexpr int kTableSize = 16;
inline constexpr bool kCanScale = true;

SOFTLANE_INLINE U32 look_up(U32 table, U32 indices) {
  return bits_as<U32>(_mm512_permutexvar_epi32(bits_as<__m512i>(indices), bits_as<__m512i>(table)));
}

SOFTLANE_INLINE F32 fraction_of(F32 x) { return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF); }
SOFTLANE_INLINE F32 times_power_of_floor(F32 a, F32 x) { return _mm512_scalef_ps(a, x); }

SOFTLANE_INLINE F32 fused_mul_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
SOFTLANE_INLINE F64 fused_mul_add(F64 a, F64 b, F64 c) { return _mm512_fmadd_pd(a, b, c); }
SOFTLANE_INLINE F32 maximum(F32 a, F32 b) { return _mm512_max_ps(a, b); }
SOFTLANE_INLINE F64 maximum(F64 a, F64 b) { return _mm512_max_pd(a, b); }
SOFTLANE_INLINE F32 minimum(F32 a, F32 b) { return _mm512_min_ps(a, b); }
SOFTLANE_INLINE F64 minimum(F64 a, F64 b) { return _mm512_min_pd(a, b); }

SOFTLANE_INLINE __mmask16 equal(F32 a, F32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
SOFTLANE_INLINE __mmask8 equal(F64 a, F64 b) { return _mm512_cmp_pd_mask(a, b, _CMP_EQ_OQ); }
SOFTLANE_INLINE __mmask16 less(F32 a, F32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
SOFTLANE_INLINE __mmask8 less(F64 a, F64 b) { return _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ); }

SOFTLANE_INLINE __mmask16 at_most(F32 a, F32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ); }
SOFTLANE_INLINE __mmask8 at_most(F64 a, F64 b) { return _mm512_cmp_pd_mask(a, b, _CMP_LE_OQ); }

// The form that packs straight into memory takes over a hundred cycles on Zen 4.
SOFTLANE_INLINE int store_selected(float* to, __mmask16 mask, F32 x) {
  store_unaligned(to, _mm512_maskz_compress_ps(mask, x));
  return __builtin_popcount(mask);
}

SOFTLANE_INLINE int store_selected(double* to, __mmask8 mask, F64 x) {
  store_unaligned(to, _mm512_maskz_compress_pd(mask, x));
  return __builtin_popcount(mask);
}

SOFTLANE_INLINE F32 select(__mmask16 mask, F32 if_set, F32 if_clear) {
  return _mm512_mask_blend_ps(mask, if_clear, if_set);
}

SOFTLANE_INLINE F64 select(__mmask8 mask, F64 if_set, F64 if_clear) {
  return _mm512_mask_blend_pd(mask, if_clear, if_set);
}

template <class Mask, class Register>
SOFTLANE_INLINE Register zero_where(Mask mask, Register x) {
  return select(mask, Register{}, x);
}

SOFTLANE_INLINE bool all_of(__mmask16 mask) { return mask == 0xffffU; }
SOFTLANE_INLINE bool all_of(__mmask8 mask) { return mask == 0xffU; }

SOFTLANE_INLINE U32 tally(U32 counts, __mmask16 mask) {
  return bits_as<U32>(
      _mm512_mask_blend_epi32(mask, bits_as<__m512i>(counts), bits_as<__m512i>(counts + 1U)));
}

SOFTLANE_INLINE U64 tally(U64 counts, __mmask8 mask) {
  return bits_as<U64>(
      _mm512_mask_blend_epi64(mask, bits_as<__m512i>(counts), bits_as<__m512i>(counts + 1U)));
}

SOFTLANE_INLINE F32 widen(Halves halves, Float16 /*type*/) {
  return _mm512_cvtph_ps(bits_as<__m256i>(halves));
}

SOFTLANE_INLINE F32 widen(Halves halves, BFloat16 /*type*/) {
  // One shuffle in place of an extend and a shift: word 2 i + 1 is word i, and the others are 0.
  const U32 lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return bits_as<F32>(
      _mm512_maskz_permutexvar_epi16(0xaaaa'aaaaU, bits_as<__m512i>(lane << 16U),
                                     _mm512_castsi256_si512(bits_as<__m256i>(halves))));
}

SOFTLANE_INLINE Bytes narrow(F32 a, F32 b, Float16 /*type*/) {
  const __m512i low = _mm512_castsi256_si512(_mm512_cvtps_ph(a, 0));
  return bits_as<Bytes>(_mm512_inserti64x4(low, _mm512_cvtps_ph(b, 0), 1));
}

SOFTLANE_INLINE Bytes narrow(F32 a, F32 b, BFloat16 /*type*/) {
  // Word i of the result is word 2 i + 1 of a and b laid end to end.
  const U32 pair = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const U32 odd_words = pair * 0x4'0004U + 0x3'0001U;
  return bits_as<Bytes>(_mm512_permutex2var_epi16(bits_as<__m512i>(round_to_upper_half(a)),
                                                  bits_as<__m512i>(odd_words),
                                                  bits_as<__m512i>(round_to_upper_half(b))));
}

SOFTLANE_INLINE U32 add_word_products(U32 sums, I16 a, I16 b) {
  return sums + bits_as<U32>(_mm512_madd_epi16(bits_as<__m512i>(a), bits_as<__m512i>(b)));
}

#ifdef __AVX512F__
#define SOFTLANE_WITH_VNNI
/// In assembly, since a compiler that had the flag for VNNI might use it in the function above too.
SOFTLANE_INLINE U32 add_word_products_by_vnni(U32 sums, I16 a, I16 b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
#endif

#ifdef SOFTLANE_WITH_PAIRS
SOFTLANE_INLINE F32 pair_neighbours(F32 a, F32 b) {
  return bits_as<F32>(_mm512_cvtne2ps_pbh(b, a));
}

SOFTLANE_INLINE F32 pair_lanes(F32 a, F32 b) {
  const U32 lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const U32 words = lane * 0x1'0001U + 0x10'0000U;
  return bits_as<F32>(
      _mm512_permutexvar_epi16(bits_as<__m512i>(words), bits_as<__m512i>(pair_neighbours(a, b))));
}

SOFTLANE_INLINE F32 add_pair_products(F32 a, F32 b, F32 sums) {
  return _mm512_dpbf16_ps(sums, bits_as<__m512bh>(a), bits_as<__m512bh>(b));
}
#endif

/// The 16-bit words of the first `count` elements.
template <class T>
SOFTLANE_INLINE __mmask32 first_words(int count) {
  return (1U << (count * sizeof(T) / 2)) - 1U;
}

template <class T>
SOFTLANE_INLINE Bytes load_first(const std::byte* from, int count) {
  return bits_as<Bytes>(_mm512_maskz_loadu_epi16(first_words<T>(count), from));
}

template <class T>
SOFTLANE_INLINE void store_first(std::byte* to, Bytes bytes, int count) {
  _mm512_mask_storeu_epi16(to, first_words<T>(count), bits_as<__m512i>(bytes));
}

SOFTLANE_INLINE Bytes load_pieces(const std::byte* from, std::ptrdiff_t stride) {
  __m512i pieces = _mm512_castsi128_si512(load_unaligned<__m128i>(from));
  pieces = _mm512_inserti32x4(pieces, load_unaligned<__m128i>(from + stride), 1);
  pieces = _mm512_inserti32x4(pieces, load_unaligned<__m128i>(from + 2 * stride), 2);
  pieces = _mm512_inserti32x4(pieces, load_unaligned<__m128i>(from + 3 * stride), 3);
  return bits_as<Bytes>(pieces);
}

SOFTLANE_INLINE void store_pieces(std::byte* to, std::ptrdiff_t stride, Bytes bytes) {
  const auto pieces = bits_as<__m512i>(bytes);
  store_unaligned(to, _mm512_castsi512_si128(pieces));
  store_unaligned(to + stride, _mm512_extracti32x4_epi32(pieces, 1));
  store_unaligned(to + 2 * stride, _mm512_extracti32x4_epi32(pieces, 2));
  store_unaligned(to + 3 * stride, _mm512_extracti32x4_epi32(pieces, 3));
}

SOFTLANE_INLINE void stream(std::byte* to, Bytes bytes) {
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), bits_as<__m512i>(bytes));
}

SOFTLANE_INLINE void stream_fence() { _mm_sfence(); }

}  // namespace softlane::cpu::avx512::simd
