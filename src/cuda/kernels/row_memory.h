// Moves the packs of a row between global memory and registers.
//
// A row is cut into packs where its address is a multiple of 16 bytes, so its first and last pack
// may be partial. Those move element by element, and their other lanes are padding.
#pragma once

#include "cuda/kernels/elements.h"

namespace softlane::cuda {

/// The classes of a slice. Its *positions* count elements from the start of its first pack.
struct Span {
  /// The class at position 0, which may lie before the row.
  std::int64_t origin;
  /// The positions that are in the row.
  int begin;
  int end;

  SOFTLANE_INLINE static Span of_slice(std::int64_t origin, int size, std::int64_t classes) {
    const std::int64_t left = classes > 0 ? classes - origin : 0;
    return {origin, origin < 0 ? static_cast<int>(-origin) : 0,
            left < size ? static_cast<int>(left < 0 ? 0 : left) : size};
  }

  SOFTLANE_INLINE bool has(int position) const { return position >= begin && position < end; }
  SOFTLANE_INLINE bool has_all(int position, int count) const {
    return position >= begin && position + count <= end;
  }
};

/// How far a row lies into its first pack, from its starts in input 0 and in the output. The cuts
/// suit the output if they can, as a skewed load costs less than a store.
template <class T>
SOFTLANE_INLINE int elements_before(const RowArguments& a, const std::byte* input,
                                    const std::byte* output, bool stores) {
  const bool by_output = stores && a.output.access == Access::kPacks;
  const int skew = misalignment(by_output ? output : input, kPackBytes) / int{sizeof(T)};
  return by_output || (a.inputs[0].access == Access::kPacks && !a.inputs[0].is_skewed) ? skew : 0;
}

/// Reads the elements of a pack one by one, `stride` bytes apart. Those outside the row are
/// `filler`.
template <class Bits, int kSize>
SOFTLANE_INLINE void load_elements(const std::byte* first, std::int64_t stride, const Span& span,
                                   int position, Bits filler, Bits (&bits)[kSize]) {
  SOFTLANE_UNROLL
  for (int i = 0; i < kSize; ++i, first += stride) {
    bits[i] = span.has(position + i) ? device::load_global<Bits>(first) : filler;
  }
}

/// Lane i is `f(i)`, from a loop that is not unrolled. The lanes move down by one at each step, as
/// a run-time index would put them in local memory.
template <class V, class F>
SOFTLANE_INLINE V generate_in_turn(F&& f) {
  V values(0);
  SOFTLANE_NO_UNROLL
  for (int i = 0; i < V::kSize; ++i) values = values.shifted_down(f(i));
  return values;
}

/// One slice of one row of a matrix, for a kernel whose elements are of type T.
template <class T>
class RowMemory {
  using V = Pack<T>;
  using Real = typename V::Real;
  static constexpr int kSize = V::kSize;

 public:
  SOFTLANE_INLINE RowMemory(const Matrix& matrix, std::byte* row, const Span& span)
      : matrix_(matrix),
        row_(row),
        start_(device::in_register(row + span.origin * std::int64_t{sizeof(T)})),
        span_(span) {}

  SOFTLANE_INLINE Access access() const { return matrix_.access; }

  // The next five are for Access::kPacks.

  SOFTLANE_INLINE std::byte* address(int position) const {
    return start_ + static_cast<unsigned>(position) * sizeof(T);
  }

  /// How far the packs lie from where they could be moved in one piece.
  SOFTLANE_INLINE int skew() const {
    return matrix_.is_skewed ? misalignment(address(0), kPackBytes) : 0;
  }

  /// For no skew.
  SOFTLANE_INLINE Raw load(int position, Real padding) const {
    if (span_.has_all(position, kSize)) [[likely]] {
      return device::load_global<Raw>(address(position));
    }
    return gather_as<T>(address(position), sizeof(T), position, padding);
  }

  SOFTLANE_INLINE void store(int position, const V& values) const {
    if (span_.has_all(position, kSize)) [[likely]] {
      return device::store_global(address(position), encode<T>(values));
    }
    scatter_as<T>(address(position), sizeof(T), position, values);
  }

  /// Cuts a pack out of the two aligned ones that it lies across. Those must be in the row.
  SOFTLANE_INLINE Raw load_skewed(int position) const {
    const int bytes = skew();
    const Raw low = device::load_global<Raw>(address(position) - bytes);
    const Raw high = device::load_global<Raw>(address(position) - bytes + kPackBytes);
    std::uint32_t words[] = {low.word[0],  low.word[1],  low.word[2],  low.word[3],
                             high.word[0], high.word[1], high.word[2], high.word[3]};
    SOFTLANE_UNROLL
    for (int i = 0; i < 6; ++i) words[i] = (bytes & 8) != 0 ? words[i + 2] : words[i];
    SOFTLANE_UNROLL
    for (int i = 0; i < 5; ++i) words[i] = (bytes & 4) != 0 ? words[i + 1] : words[i];
    Raw raw;
    SOFTLANE_UNROLL
    for (int i = 0; i < Raw::kWords; ++i) {
      raw.word[i] =
          core::Half<T> ? device::funnel(words[i], words[i + 1], bytes % 4 * 8) : words[i];
    }
    return raw;
  }

  /// Element by element. The loads of all the packs are in flight together.
  template <int kPacks>
  SOFTLANE_INLINE void gather(const int (&positions)[kPacks], Real padding,
                              Raw (&packs)[kPacks]) const {
    with_stored_type([&]<class Stored>(std::type_identity<Stored>) {
      SOFTLANE_UNROLL
      for (int i = 0; i < kPacks; ++i) {
        packs[i] =
            gather_as<Stored>(strided(positions[i]), matrix_.classes.stride, positions[i], padding);
      }
    });
  }

  /// For Access::kAnyhow.
  SOFTLANE_INLINE Raw gather_anyhow(int position, Real padding) const {
    return encode<T>(generate_in_turn<V>([&](int i) SOFTLANE_INLINE_LAMBDA {
      const int at = position + i;
      return span_.has(at) ? load_real<Real>(nested(at), matrix_.dtype) : padding;
    }));
  }

  SOFTLANE_INLINE void scatter(int position, V values) const {
    if (matrix_.access != Access::kAnyhow) {
      return with_stored_type([&]<class Stored>(std::type_identity<Stored>) {
        scatter_as<Stored>(strided(position), matrix_.classes.stride, position, values);
      });
    }
    SOFTLANE_NO_UNROLL
    for (int at = position; at < position + kSize; ++at) {
      if (span_.has(at)) store_real(nested(at), matrix_.dtype, values.lane[0]);
      values = values.shifted_down(0);
    }
  }

 private:
  /// Only the float kernels have loops for other types than their own: see access_for().
  template <class F>
  SOFTLANE_INLINE void with_stored_type(F&& f) const {
    if constexpr (std::is_same_v<T, float>) {
      if (matrix_.dtype == DType::kFloat16) return f(std::type_identity<Float16>{});
      if (matrix_.dtype == DType::kBFloat16) return f(std::type_identity<BFloat16>{});
    }
    f(std::type_identity<T>{});
  }

  SOFTLANE_INLINE std::byte* strided(int position) const {
    return row_ + (span_.origin + position) * matrix_.classes.stride;
  }

  SOFTLANE_INLINE std::byte* nested(int position) const {
    return row_ + offset_of(matrix_.classes, span_.origin + position);
  }

  template <class Stored>
  SOFTLANE_INLINE Raw gather_as(const std::byte* first, std::int64_t stride, int position,
                                Real padding) const {
    using Bits = BitsOf<Stored>;
    Bits bits[kSize];
    load_elements(first, stride, span_, position, core::bits_as<Bits>(to_element<Stored>(padding)),
                  bits);
    if constexpr (core::Half<T>) {
      const auto pair = [&](int i) { return std::uint32_t{bits[i + 1]} << 16U | bits[i]; };
      return {{pair(0), pair(2), pair(4), pair(6)}};
    } else {
      return encode<T>(
          V::generate([&](int i) { return to_real<Real>(core::bits_as<Stored>(bits[i])); }));
    }
  }

  template <class Stored>
  SOFTLANE_INLINE void scatter_as(std::byte* first, std::int64_t stride, int position,
                                  const V& values) const {
    SOFTLANE_UNROLL
    for (int i = 0; i < kSize; ++i, first += stride) {
      const auto bits = core::bits_as<BitsOf<Stored>>(to_element<Stored>(values.lane[i]));
      if (span_.has(position + i)) device::store_global(first, bits);
    }
  }

  const Matrix& matrix_;
  std::byte* row_;
  /// For Access::kPacks, the element at position 0.
  std::byte* start_;
  Span span_;
};

}  // namespace softlane::cuda
