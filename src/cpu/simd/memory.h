// Loads and stores of vectors, from and to elements of any floating type at any alignment.
#pragma once

#include "core/dispatch.h"
#include "cpu/simd/vec.h"

namespace softlane::cpu::SOFTLANE_ISA {

using core::ComputeType;

template <class T, class V>
SOFTLANE_INLINE V load(const void* from) {
  return V::generate([from](int i) SOFTLANE_INLINE_LAMBDA {
    const auto* bytes = static_cast<const std::byte*>(from);
    if constexpr (core::Half<T>) {
      return simd::widen(core::load_unaligned<simd::Halves>(bytes + i * sizeof(simd::Halves)), T{});
    } else {
      return core::load_unaligned<Register<T>>(bytes + i * sizeof(Register<T>));
    }
  });
}

/// The bits at `from` in every lane. No arithmetic touches them, so they may be a pair.
template <class Real>
SOFTLANE_INLINE Vec<Real> repeated(const Real* from) {
  const Real x = *from;
  return [x]<int... L>(std::integer_sequence<int, L...>) SOFTLANE_INLINE_LAMBDA {
    return Vec<Real>(Register<Real>{(void(L), x)...});
  }
  (std::make_integer_sequence<int, kLanes<Real>>());
}

/// Loads 1 to kLanes elements. The other lanes hold anything.
template <class T>
SOFTLANE_INLINE Vec<ComputeType<T>> load_first(const std::byte* from, int count) {
  using V = Vec<ComputeType<T>>;
  if (count == V::kSize) return load<T, V>(from);
  const simd::Bytes bytes = simd::load_first<T>(from, count);
  return load<T, V>(&bytes);
}

/// Hands each register's worth of `x`, as elements of type T, to `put(byte_offset, bytes)`.
template <class T, class Real, class Put>
SOFTLANE_INLINE void for_each_packed(const Quad<Real>& x, Put&& put) {
  if constexpr (core::Half<T>) {
    put(0, simd::narrow(x.part[0], x.part[1], T{}));
    put(simd::kRegisterBytes, simd::narrow(x.part[2], x.part[3], T{}));
  } else {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i)
      put(i * simd::kRegisterBytes, core::bits_as<simd::Bytes>(x.part[i]));
  }
}

/// With `streaming`, `to` must be aligned to a register, and the store bypasses the caches.
template <class T, class Real>
SOFTLANE_INLINE void store(void* to, const Quad<Real>& x, bool streaming = false) {
  auto* bytes = static_cast<std::byte*>(to);
  if (streaming) {
    for_each_packed<T>(x, [bytes](int offset, simd::Bytes packed)
                              SOFTLANE_INLINE_LAMBDA { simd::stream(bytes + offset, packed); });
  } else {
    for_each_packed<T>(x, [bytes](int offset, simd::Bytes packed) SOFTLANE_INLINE_LAMBDA {
      core::store_unaligned(bytes + offset, packed);
    });
  }
}

template <class T>
SOFTLANE_INLINE void store(void* to, const Vec<T>& x) {
  core::store_unaligned(to, x.part[0]);
}

/// Stores 1 to kLanes elements.
template <class T, class Real>
SOFTLANE_INLINE void store_first(std::byte* to, const Vec<Real>& x, int count) {
  if constexpr (core::Half<T>) {
    simd::store_first<T>(to, simd::narrow(x.part[0], x.part[0], T{}), count);
  } else if (count == kLanes<Real>) {
    store<T>(to, x);
  } else {
    simd::store_first<T>(to, core::bits_as<simd::Bytes>(x.part[0]), count);
  }
}

/// What prefetched memory is for. It need not be in the first-level cache if it is used later.
enum class Intent { kSoon, kLater };

/// Asks for the cache lines of kBytes bytes, `ahead` bytes past `base`. They need not exist.
template <int kBytes, Intent kIntent = Intent::kSoon>
SOFTLANE_INLINE void prefetch(const void* base, std::ptrdiff_t ahead) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(base) + ahead;
#pragma GCC unroll 4
  for (int line = 0; line < kBytes; line += 64) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not leave the array
    __builtin_prefetch(reinterpret_cast<const void*>(address + line), 0,
                       kIntent == Intent::kSoon ? 3 : 2);
  }
}

}  // namespace softlane::cpu::SOFTLANE_ISA
