// Stands in for <immintrin.h>, so that src/cpu/simd/avx512.h runs on a CPU that has only AVX2.
// SIMDe supplies the AVX-512 intrinsics. The few that its version 0.7.4 lacks follow here.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

#include <cmath>
#include <cstring>

#define SIMDE_ENABLE_NATIVE_ALIASES
// Halves the time that the kernels take to compile.
#define SIMDE_NO_INLINE
#include <simde/x86/avx512.h>

namespace avx512_emulation {

template <class Whole, class Half>
Whole join(Half low, Half high) {
  const Half halves[2] = {low, high};
  Whole whole;
  std::memcpy(&whole, halves, sizeof(whole));
  return whole;
}

/// Touches only the 16-bit words that `mask` selects.
inline void copy_words(void* to, const void* from, unsigned mask) {
  for (int i = 0; i < 32; ++i) {
    if ((mask >> i) & 1U) {
      std::memcpy(static_cast<char*>(to) + 2 * i, static_cast<const char*>(from) + 2 * i, 2);
    }
  }
}

inline simde__m512i maskz_loadu_epi16(unsigned mask, const void* from) {
  simde__m512i result{};
  copy_words(&result, from, mask);
  return result;
}

inline void mask_storeu_epi16(void* to, unsigned mask, simde__m512i x) { copy_words(to, &x, mask); }

inline simde__m512 cvtph_ps(__m256i x) {
  return join<simde__m512>(_mm256_cvtph_ps(_mm256_castsi256_si128(x)),
                           _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1)));
}

template <int kRounding>
__m256i cvtps_ph(simde__m512 x) {
  __m256 halves[2];
  std::memcpy(halves, &x, sizeof(x));
  return join<__m256i>(_mm256_cvtps_ph(halves[0], kRounding),
                       _mm256_cvtps_ph(halves[1], kRounding));
}

/// Rounding down. An infinity gives 0.
inline simde__m512 reduce_ps(simde__m512 x) {
  float lanes[16];
  std::memcpy(lanes, &x, sizeof(x));
  for (float& a : lanes) a = std::isinf(a) ? 0 : a - __builtin_floorf(a);
  std::memcpy(&x, lanes, sizeof(x));
  return x;
}

inline simde__m512 scalef_ps(simde__m512 a, simde__m512 x) {
  float lanes[2][16];
  std::memcpy(lanes[0], &a, sizeof(a));
  std::memcpy(lanes[1], &x, sizeof(x));
  for (int i = 0; i < 16; ++i) {
    lanes[0][i] = static_cast<float>(lanes[0][i] * __builtin_exp2(__builtin_floor(lanes[1][i])));
  }
  std::memcpy(&a, lanes[0], sizeof(a));
  return a;
}

/// To nearest, ties to even. A subnormal number becomes a zero, and a NaN stays one.
inline simde__m512i cvtne2ps_pbh(simde__m512 high, simde__m512 low) {
  unsigned floats[32];
  unsigned short halves[32];
  std::memcpy(floats, &low, sizeof(low));
  std::memcpy(floats + 16, &high, sizeof(high));
  for (int i = 0; i < 32; ++i) {
    const unsigned x = floats[i];
    const unsigned size = x & 0x7fffffffU;
    halves[i] = size > 0x7f800000U ? x >> 16 | 0x40U
                : size < 0x800000U ? x >> 31 << 15
                                   : (x + 0x7fffU + (x >> 16 & 1U)) >> 16;
  }
  simde__m512i result;
  std::memcpy(&result, halves, sizeof(result));
  return result;
}

/// Each lane adds the product of the upper halves, and then that of the lower ones.
inline simde__m512 dpbf16_ps(simde__m512 sums, simde__m512i a, simde__m512i b) {
  __m256 total[2];
  __m256i left[2];
  __m256i right[2];
  std::memcpy(total, &sums, sizeof(sums));
  std::memcpy(left, &a, sizeof(a));
  std::memcpy(right, &b, sizeof(b));
  const auto upper = [](__m256i x) {
    return _mm256_castsi256_ps(_mm256_and_si256(x, _mm256_set1_epi32(-65536)));
  };
  const auto lower = [](__m256i x) { return _mm256_castsi256_ps(_mm256_slli_epi32(x, 16)); };
  for (int i = 0; i < 2; ++i) {
    total[i] = _mm256_fmadd_ps(upper(left[i]), upper(right[i]), total[i]);
    total[i] = _mm256_fmadd_ps(lower(left[i]), lower(right[i]), total[i]);
  }
  return join<simde__m512>(total[0], total[1]);
}

/// Faults on a misaligned address, as the instruction does.
inline void stream_si512(void* to, simde__m512i x) {
  if (reinterpret_cast<unsigned long>(to) % 64 != 0) __builtin_trap();
  std::memcpy(to, &x, sizeof(x));
}

}  // namespace avx512_emulation

#undef _mm512_maskz_loadu_epi16
#undef _mm512_mask_storeu_epi16
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_stream_si512
#undef _mm512_reduce_ps
#undef _mm512_scalef_ps
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define __m512bh simde__m512i
#define _mm512_cvtne2ps_pbh avx512_emulation::cvtne2ps_pbh
#define _mm512_dpbf16_ps avx512_emulation::dpbf16_ps
#define _mm512_reduce_ps(x, rounding) avx512_emulation::reduce_ps(x)
#define _mm512_scalef_ps avx512_emulation::scalef_ps
#define _mm512_maskz_loadu_epi16 avx512_emulation::maskz_loadu_epi16
#define _mm512_mask_storeu_epi16 avx512_emulation::mask_storeu_epi16
#define _mm512_cvtph_ps avx512_emulation::cvtph_ps
#define _mm512_cvtps_ph(x, rounding) avx512_emulation::cvtps_ph<rounding>(x)
#define _mm512_stream_si512 avx512_emulation::stream_si512
