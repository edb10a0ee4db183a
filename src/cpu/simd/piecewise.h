// Partial loads and stores from plain moves, for hardware whose masked ones are missing or slow.
#pragma once

#include "cpu/simd/registers.h"

namespace softlane::cpu::SOFTLANE_ISA::simd {

using Piece [[gnu::vector_size(16)]] = std::uint64_t;

/// The first `count` elements at `from`, which fill less than a Piece.
template <class T>
SOFTLANE_INLINE Piece load_short(const std::byte* from, int count) {
  const std::size_t bytes = count * sizeof(T);
  std::uint64_t last = 0;
  if ((bytes & 2U) != 0) last = load_unaligned<std::uint16_t>(from + (bytes & 12U));
  if ((bytes & 4U) != 0) last = last << 32U | load_unaligned<std::uint32_t>(from + (bytes & 8U));
  return (bytes & 8U) != 0 ? Piece{load_unaligned<std::uint64_t>(from), last} : Piece{last, 0};
}

template <class T>
SOFTLANE_INLINE void store_short(std::byte* to, Piece piece, int count) {
  const std::size_t bytes = count * sizeof(T);
  std::uint64_t next = piece[0];
  if ((bytes & 8U) != 0) {
    store_unaligned(to, next);
    next = piece[1];
  }
  if ((bytes & 4U) != 0) {
    store_unaligned(to + (bytes & 8U), static_cast<std::uint32_t>(next));
    next >>= 32U;
  }
  if ((bytes & 2U) != 0) store_unaligned(to + (bytes & 12U), static_cast<std::uint16_t>(next));
}

#if SOFTLANE_ISA_BYTES == 16

// A register is one Piece, and there is no store that bypasses the caches.

template <class T>
SOFTLANE_INLINE Bytes load_first(const std::byte* from, int count) {
  return load_short<T>(from, count);
}

template <class T>
SOFTLANE_INLINE void store_first(std::byte* to, Bytes bytes, int count) {
  store_short<T>(to, bytes, count);
}

SOFTLANE_INLINE Bytes load_pieces(const std::byte* from, std::ptrdiff_t /*stride*/) {
  return load_unaligned<Bytes>(from);
}

SOFTLANE_INLINE void store_pieces(std::byte* to, std::ptrdiff_t /*stride*/, Bytes bytes) {
  store_unaligned(to, bytes);
}

SOFTLANE_INLINE void stream(std::byte* to, Bytes bytes) { store_unaligned(to, bytes); }
SOFTLANE_INLINE void stream_fence() {}

#endif

}  // namespace softlane::cpu::SOFTLANE_ISA::simd
