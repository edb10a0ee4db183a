// x86-64 with AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

#include "cpu/simd/lane_masks.h"
#include "cpu/simd/piecewise.h"

namespace softlane::cpu::avx2::simd {

inline constexpr int kRegisters = 16;
inline constexpr bool kFused = true;
inline constexpr int kTableSize = 8;
inline constexpr bool kCanScale = false;

SOFTLANE_INLINE U32 look_up(U32 table, U32 indices) {
  return bits_as<U32>(
      _mm256_permutevar8x32_epi32(bits_as<__m256i>(table), bits_as<__m256i>(indices)));
}

SOFTLANE_INLINE F32 fused_mul_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
SOFTLANE_INLINE F64 fused_mul_add(F64 a, F64 b, F64 c) { return _mm256_fmadd_pd(a, b, c); }
SOFTLANE_INLINE F32 maximum(F32 a, F32 b) { return _mm256_max_ps(a, b); }
SOFTLANE_INLINE F64 maximum(F64 a, F64 b) { return _mm256_max_pd(a, b); }
SOFTLANE_INLINE F32 minimum(F32 a, F32 b) { return _mm256_min_ps(a, b); }
SOFTLANE_INLINE F64 minimum(F64 a, F64 b) { return _mm256_min_pd(a, b); }

SOFTLANE_INLINE U32 add_word_products(U32 sums, I16 a, I16 b) {
  return sums + bits_as<U32>(_mm256_madd_epi16(bits_as<__m256i>(a), bits_as<__m256i>(b)));
}

// GCC would turn the generic form into a blend, which is slower.
SOFTLANE_INLINE F32 zero_where(decltype(F32{} < F32{}) mask, F32 x) {
  return _mm256_andnot_ps(bits_as<F32>(mask), x);
}

/// For each mask of eight lanes, the numbers of those that are set, in four bits each.
struct PackedLanes {
  constexpr PackedLanes() {
    for (unsigned mask = 0; mask < 256; ++mask) {
      for (unsigned lane = 8; lane-- > 0;) {
        if (((mask >> lane) & 1U) != 0) of[mask] = of[mask] << 4U | lane;
      }
    }
  }

  std::uint32_t of[256]{};
};

SOFTLANE_INLINE int store_selected(float* to, decltype(F32{} < F32{}) mask, F32 x) {
  static constexpr PackedLanes kPacked;
  const int bits = _mm256_movemask_ps(bits_as<F32>(mask));
  const U32 lanes = (U32{} + kPacked.of[bits]) >> U32{0, 4, 8, 12, 16, 20, 24, 28};
  store_unaligned(to, look_up(bits_as<U32>(x), lanes));
  return __builtin_popcount(bits);
}

SOFTLANE_INLINE F32 widen(Halves halves, Float16 /*type*/) {
  return _mm256_cvtph_ps(bits_as<__m128i>(halves));
}

SOFTLANE_INLINE F32 widen(Halves halves, BFloat16 /*type*/) {
  // The broadcast is part of the load, which leaves one shuffle in place of an extend and a shift.
  const __m256i spread = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706,  //
                                           -1, 0x908, -1, 0xb0a, -1, 0xd0c, -1, 0xf0e);
  const __m256i twice = _mm256_broadcastsi128_si256(bits_as<__m128i>(halves));
  return bits_as<F32>(_mm256_shuffle_epi8(twice, spread));
}

SOFTLANE_INLINE Bytes narrow(F32 a, F32 b, Float16 /*type*/) {
  return bits_as<Bytes>(_mm256_set_m128i(_mm256_cvtps_ph(b, 0), _mm256_cvtps_ph(a, 0)));
}

SOFTLANE_INLINE Bytes narrow(F32 a, F32 b, BFloat16 /*type*/) {
  const __m256i packed = _mm256_packus_epi32(bits_as<__m256i>(round_to_upper_half(a) >> 16U),
                                             bits_as<__m256i>(round_to_upper_half(b) >> 16U));
  return bits_as<Bytes>(_mm256_permute4x64_epi64(packed, 0xd8));
}

template <class T>
SOFTLANE_INLINE Bytes load_first(const std::byte* from, int count) {
  const int bytes = count * static_cast<int>(sizeof(T));
  const __m256i mask =
      _mm256_cmpgt_epi32(_mm256_set1_epi32(bytes / 4), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  const __m256i words = _mm256_maskload_epi32(reinterpret_cast<const int*>(from), mask);
  if constexpr (sizeof(T) == 2) {
    // The mask works in pairs, so an odd last element arrives by filling the remaining lanes.
    const __m256i last = _mm256_set1_epi16(load_unaligned<std::int16_t>(from + bytes - 2));
    return bits_as<Bytes>(_mm256_blendv_epi8(last, words, mask));
  }
  return bits_as<Bytes>(words);
}

// AVX2's masked store takes dozens of cycles on AMD processors.
template <class T>
SOFTLANE_INLINE void store_first(std::byte* to, Bytes bytes, int count) {
  constexpr int kPerPiece = sizeof(Piece) / sizeof(T);
  __m128i next = _mm256_castsi256_si128(bits_as<__m256i>(bytes));
  if (count >= kPerPiece) {
    store_unaligned(to, next);
    to += sizeof(Piece);
    next = _mm256_extracti128_si256(bits_as<__m256i>(bytes), 1);
  }
  store_short<T>(to, bits_as<Piece>(next), count & (kPerPiece - 1));
}

SOFTLANE_INLINE Bytes load_pieces(const std::byte* from, std::ptrdiff_t stride) {
  return bits_as<Bytes>(
      _mm256_set_m128(load_unaligned<__m128>(from + stride), load_unaligned<__m128>(from)));
}

SOFTLANE_INLINE void store_pieces(std::byte* to, std::ptrdiff_t stride, Bytes bytes) {
  store_unaligned(to, _mm256_castps256_ps128(bits_as<__m256>(bytes)));
  store_unaligned(to + stride, _mm256_extractf128_ps(bits_as<__m256>(bytes), 1));
}

SOFTLANE_INLINE void stream(std::byte* to, Bytes bytes) {
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), bits_as<__m256i>(bytes));
}

SOFTLANE_INLINE void stream_fence() { _mm_sfence(); }

}  // namespace softlane::cpu::avx2::simd
