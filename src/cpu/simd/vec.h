// Vectors of one or four registers, with the operations that core's formulas are written in.
#pragma once

#include <limits>
#include <utility>

#include SOFTLANE_ISA_HEADER

namespace softlane::cpu::SOFTLANE_ISA {

template <class Real>
using Register = std::conditional_t<std::is_same_v<Real, float>, simd::F32, simd::F64>;

/// The lanes of one register.
template <class Real>
inline constexpr int kLanes = simd::kRegisterBytes / sizeof(Real);

/// One register for each I. An operation is applied to all of them before the next begins, which
/// hands the processor independent work to overlap.
template <class T, int... I>
struct Registers {
  using Real = T;
  static constexpr int kRegisters = sizeof...(I);
  static constexpr int kSize = kRegisters * kLanes<T>;
  static constexpr int kTableSize = std::is_same_v<T, float> ? simd::kTableSize : 0;
  static constexpr bool kCanScale = std::is_same_v<T, float> && simd::kCanScale;

  // Mutable for GCC, which keeps a const local aggregate in memory unless it has such a member.
  mutable Register<T> part[kRegisters];

  Registers() = default;
  SOFTLANE_INLINE explicit Registers(T x) : part{(void(I), x - Register<T>{})...} {}
  SOFTLANE_INLINE explicit Registers(std::conditional_t<I >= 0, Register<T>, void>... parts)
      : part{parts...} {}

  /// Register i is `f(i)`.
  template <class F>
  SOFTLANE_INLINE static Registers generate(F&& f) {
    return Registers(f(I)...);
  }

  /// 0, 1, 2, ...
  SOFTLANE_INLINE static Registers iota() {
    const Register<T> first = lane_numbers(std::make_index_sequence<kLanes<T>>());
    return Registers((first + static_cast<T>(I * kLanes<T>))...);
  }

  SOFTLANE_INLINE T lane(std::ptrdiff_t i) const {
    return core::load_unaligned<T>(reinterpret_cast<const T*>(part) + i);
  }
  SOFTLANE_INLINE void set_lane(int i, T x) {
    core::store_unaligned(reinterpret_cast<T*>(part) + i, x);
  }

  using V = Registers;
  friend SOFTLANE_INLINE V operator+(const V& a, const V& b) { return V(a.part[I] + b.part[I]...); }
  friend SOFTLANE_INLINE V operator-(const V& a, const V& b) { return V(a.part[I] - b.part[I]...); }
  friend SOFTLANE_INLINE V operator*(const V& a, const V& b) { return V(a.part[I] * b.part[I]...); }
  friend SOFTLANE_INLINE V operator/(const V& a, const V& b) { return V(a.part[I] / b.part[I]...); }
  friend SOFTLANE_INLINE V operator-(const V& a) { return V(-a.part[I]...); }

  friend SOFTLANE_INLINE T first_lane(const V& a) { return a.part[0][0]; }

  /// a * b + c, rounded once.
  friend SOFTLANE_INLINE V fused_mul_add(const V& a, const V& b, const V& c) {
    return V(simd::fused_mul_add(a.part[I], b.part[I], c.part[I])...);
  }
  /// a * b + c, rounded once where that is free.
  friend SOFTLANE_INLINE V mul_add(const V& a, const V& b, const V& c) {
    if constexpr (simd::kFused) {
      return fused_mul_add(a, b, c);
    } else {
      return a * b + c;
    }
  }

  /// a * (1 + b) for a power of two a, rounded once. Unfused, a * b alone might be flushed to zero.
  friend SOFTLANE_INLINE V times_one_plus(const V& a, const V& b) {
    if constexpr (simd::kFused) {
      return fused_mul_add(b, a, a);
    } else {
      return (V(1) + b) * a;
    }
  }

  /// NaN if b is.
  friend SOFTLANE_INLINE V maximum(const V& a, const V& b) {
    return V(simd::maximum(a.part[I], b.part[I])...);
  }
  friend SOFTLANE_INLINE V minimum(const V& a, const V& b) {
    return V(simd::minimum(a.part[I], b.part[I])...);
  }
  friend SOFTLANE_INLINE V magnitude(const V& a) {
    return V(from_bits(to_bits(a.part[I]) & ~to_bits(-Register<T>{}))...);
  }

  using Flags = decltype(simd::equal(Register<T>{}, Register<T>{}));
  struct Mask {
    mutable Flags part[kRegisters];
  };
  friend SOFTLANE_INLINE Mask equal(const V& a, const V& b) {
    return {{simd::equal(a.part[I], b.part[I])...}};
  }
  friend SOFTLANE_INLINE Mask less(const V& a, const V& b) {
    return {{simd::less(a.part[I], b.part[I])...}};
  }
  friend SOFTLANE_INLINE Mask at_most(const V& a, const V& b) {
    return {{simd::at_most(a.part[I], b.part[I])...}};
  }
  /// Packs the lanes that are set, and returns the place after them. It may write kSize elements.
  friend SOFTLANE_INLINE T* store_selected(T* to, const Mask& mask, const V& a) {
    ((to += simd::store_selected(to, mask.part[I], a.part[I])), ...);
    return to;
  }
  friend SOFTLANE_INLINE V select(const Mask& mask, const V& if_set, const V& if_clear) {
    return V(simd::select(mask.part[I], if_set.part[I], if_clear.part[I])...);
  }
  friend SOFTLANE_INLINE V zero_where(const Mask& mask, const V& a) {
    return V(simd::zero_where(mask.part[I], a.part[I])...);
  }
  friend SOFTLANE_INLINE Mask both(const Mask& a, const Mask& b) {
    return {{static_cast<Flags>(a.part[I] & b.part[I])...}};
  }
  friend SOFTLANE_INLINE bool all_of(const Mask& mask) {
    return simd::all_of(static_cast<Flags>((mask.part[I] & ...)));
  }

  /// The power of two whose exponent field is the low bits of a.
  friend SOFTLANE_INLINE V low_bits_to_exponent(const V& a) {
    return V(from_bits(to_bits(a.part[I]) << kFractionBits)...);
  }
  /// The inverse: the exponent field of a positive a, plus 1.5 * 2^kFractionBits.
  friend SOFTLANE_INLINE V exponent_to_low_bits(const V& a) {
    const Bits rounder = to_bits(static_cast<T>(3LL << (kFractionBits - 1)) - Register<T>{});
    return V(from_bits(to_bits(a.part[I]) >> kFractionBits | rounder)...);
  }

  /// The low bits of a are an exponent, and below that an index into core::ExpTable's entries. The
  /// low bits of `bias`, a V or one number, are added to that exponent.
  template <class Bias>
  friend SOFTLANE_INLINE V table_power(const V& a, const std::uint32_t* entries, const Bias& bias) {
    constexpr unsigned kShift = kFractionBits - std::countr_zero(unsigned{kTableSize});
    const V biases = low_bits_to_exponent(V(bias));
    const auto table = core::load_unaligned<Bits>(entries);
    const auto entry = [&](int i) SOFTLANE_INLINE_LAMBDA {
      const Bits added = to_bits(biases.part[i]);
      return std::is_same_v<Bias, T> ? simd::look_up(table + added, to_bits(a.part[i]))
                                     : simd::look_up(table, to_bits(a.part[i])) + added;
    };
    return V(from_bits(entry(I) + (to_bits(a.part[I]) << kShift))...);
  }
  friend SOFTLANE_INLINE V fraction_of(const V& a) { return V(simd::fraction_of(a.part[I])...); }
  friend SOFTLANE_INLINE V times_power_of_floor(const V& a, const V& b) {
    return V(simd::times_power_of_floor(a.part[I], b.part[I])...);
  }

  // For the friends above.
  using Bits = std::conditional_t<std::is_same_v<T, float>, simd::U32, simd::U64>;
  static constexpr unsigned kFractionBits = std::numeric_limits<T>::digits - 1;
  SOFTLANE_INLINE static Bits to_bits(Register<T> x) { return core::bits_as<Bits>(x); }
  SOFTLANE_INLINE static Register<T> from_bits(Bits x) { return core::bits_as<Register<T>>(x); }

 private:
  template <std::size_t... L>
  SOFTLANE_INLINE static Register<T> lane_numbers(std::index_sequence<L...> /*lanes*/) {
    return Register<T>{static_cast<T>(L)...};
  }
};

template <class Real>
using Vec = Registers<Real, 0>;

/// What one step of an inner loop takes, and the per-row values of a tile of rows.
template <class Real>
using Quad = Registers<Real, 0, 1, 2, 3>;

/// The maximum of the four registers, lane by lane.
template <class Real>
SOFTLANE_INLINE Vec<Real> largest_register(const Quad<Real>& x) {
  return Vec<Real>(
      simd::maximum(simd::maximum(x.part[0], x.part[1]), simd::maximum(x.part[2], x.part[3])));
}

/// Counts how often each lane of a V is set in a series of masks. A wider mask counts as several.
template <class V>
class Tally {
  using Real = typename V::Real;

 public:
  template <class Mask>
  SOFTLANE_INLINE void add(const Mask& mask) {
#pragma GCC unroll 4
    for (int i = 0; i < static_cast<int>(std::extent_v<decltype(mask.part)>); ++i) {
      Register<Real>& count = counts_.part[i % V::kRegisters];
      count = V::from_bits(simd::tally(V::to_bits(count), mask.part[i]));
    }
  }

  SOFTLANE_INLINE V total() const { return counts_ - V(kUnit); }

 private:
  // The count is the fraction of a number whose last place is 1: an integer addition steps it.
  static constexpr Real kUnit = 1LL << V::kFractionBits;
  V counts_ = V(kUnit);
};

/// Lane i of the result is lane kPick(i) of a and b laid end to end.
template <auto kPick, class Real>
SOFTLANE_INLINE Vec<Real> shuffle(const Vec<Real>& a, const Vec<Real>& b) {
  return [&]<int... L>(std::integer_sequence<int, L...>) SOFTLANE_INLINE_LAMBDA {
#if __has_builtin(__builtin_shufflevector)
    return Vec<Real>(__builtin_shufflevector(a.part[0], b.part[0], kPick(L)...));
#else
    return Vec<Real>(
        __builtin_shuffle(a.part[0], b.part[0], typename Vec<Real>::Bits{kPick(L)...}));
#endif
  }
  (std::make_integer_sequence<int, kLanes<Real>>());
}

}  // namespace softlane::cpu::SOFTLANE_ISA
