// How a product's operands are held once they are packed, and how two of them are multiplied.
//
// A packed operand is made of words of the size of a sum. A word holds kDepth elements that follow
// each other along the dim that is summed over. A format offers:
//
//   along(read, p, count)       the words of up to kLanes * kDepth adjacent elements
//   across(read, p, next, count)   a word for each of up to kLanes adjacent elements, whose second
//                               halves, if they have any, are at `next` or, if that is null, zeros
//   multiply_add(a, b, sums)    adds the dot product of each lane's words
#pragma once

#include "cpu/kernels/matrix_rows.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// A word is one element, widened to the type of the sums.
template <class T>
struct Widened {
  using Real = T;
  using V = Vec<Real>;
  static constexpr int kDepth = 1;

  template <class Reader>
  SOFTLANE_INLINE static V along(const Reader& read, const std::byte* from, std::int64_t count) {
    return read(from, count);
  }

  template <class Reader>
  SOFTLANE_INLINE static V across(const Reader& read, const std::byte* from,
                                  const std::byte* /*next*/, std::int64_t count) {
    return read(from, count);
  }

  SOFTLANE_INLINE static V multiply_add(const V& a, const V& b, const V& sums) {
    return mul_add(a, b, sums);
  }
};

#ifdef SOFTLANE_WITH_PAIRS
/// A word is two bfloat16 numbers, and one instruction multiplies and adds both.
struct Pairs {
  using Real = float;
  using V = Vec<float>;
  static constexpr int kDepth = 2;

  template <class Reader>
  SOFTLANE_INLINE static V along(const Reader& read, const std::byte* from, std::int64_t count) {
    if (Reader::kReadsBFloat16 && count >= kDepth * V::kSize) return load<float, V>(from);
    const V second =
        count > V::kSize ? read(from + V::kSize * read.stride(), count - V::kSize) : V(0);
    return V(simd::pair_neighbours(read(from, count).part[0], second.part[0]));
  }

  template <class Reader>
  SOFTLANE_INLINE static V across(const Reader& read, const std::byte* from, const std::byte* next,
                                  std::int64_t count) {
    const V second = next == nullptr ? V(0) : read(next, count);
    return V(simd::pair_lanes(read(from, count).part[0], second.part[0]));
  }

  SOFTLANE_INLINE static V multiply_add(const V& a, const V& b, const V& sums) {
    return V(simd::add_pair_products(a.part[0], b.part[0], sums.part[0]));
  }
};
#endif

}  // namespace softlane::cpu::SOFTLANE_ISA
