// Turns a few adjacent classes of a register of rows into one vector for each class, and back.
#pragma once

#include "cpu/simd/memory.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// The elements in 16 bytes, within which shuffles are cheap on every instruction set.
template <class Real>
constexpr int kPiece = 16 / sizeof(Real);

/// Interleaves the lower or the upper halves of each piece of a and b.
template <bool kUpper, class Real>
SOFTLANE_INLINE Vec<Real> zip(const Vec<Real>& a, const Vec<Real>& b) {
  constexpr auto kPick = [](int i) {
    const int within = i % kPiece<Real>;
    return (i - within) + within / 2 + (kUpper ? kPiece<Real> / 2 : 0) + i % 2 * kLanes<Real>;
  };
  return shuffle<kPick>(a, b);
}

/// Transposes the square that the vectors' pieces form, for each piece.
template <class Real>
SOFTLANE_INLINE void transpose_pieces(Vec<Real> (&v)[kPiece<Real>]) {
  constexpr int kHalf = kPiece<Real> / 2;
#pragma GCC unroll 2
  for (int round = 0; round < kHalf; ++round) {
    Vec<Real> next[kPiece<Real>];
#pragma GCC unroll 2
    for (int i = 0; i < kHalf; ++i) {
      next[2 * i] = zip<false>(v[i], v[i + kHalf]);
      next[2 * i + 1] = zip<true>(v[i], v[i + kHalf]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kPiece<Real>; ++i) v[i] = next[i];
  }
}

/// Lane r of square[c] is the element c of the row that starts at `first + r * row_stride`.
template <class Real>
SOFTLANE_INLINE void load_transposed(const std::byte* first, std::ptrdiff_t row_stride,
                                     Vec<Real> (&square)[kPiece<Real>]) {
#pragma GCC unroll 4
  for (int i = 0; i < kPiece<Real>; ++i) {
    square[i] = core::bits_as<Vec<Real>>(
        simd::load_pieces(first + i * row_stride, kPiece<Real> * row_stride));
  }
  transpose_pieces(square);
}

/// The inverse. Overwrites `square`.
template <class Real>
SOFTLANE_INLINE void store_transposed(std::byte* first, std::ptrdiff_t row_stride,
                                      Vec<Real> (&square)[kPiece<Real>]) {
  transpose_pieces(square);
#pragma GCC unroll 4
  for (int i = 0; i < kPiece<Real>; ++i) {
    simd::store_pieces(first + i * row_stride, kPiece<Real> * row_stride,
                       core::bits_as<simd::Bytes>(square[i]));
  }
}

}  // namespace softlane::cpu::SOFTLANE_ISA
