// Makes a block of a weight's int8 copy, and the checksum that says when to make it again.
#pragma once

#include "cpu/kernels/matrix_rows.h"
#include "cpu/screen_kernels.h"
#include "cpu/tuning.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// Each step is one to one in the state and in the value, so a change to one value always shows.
inline std::uint64_t checksum_of(const ProductOperand& classes) {
  using V = Vec<float>;
  const StridedMatrix values = classes.values;
  simd::U32 states[4] = {};
  with_reader<float>(classes, [&](auto read) SOFTLANE_INLINE_LAMBDA {
    for (std::int64_t row = 0; row < values.rows; ++row) {
      const std::byte* const from = values.at(row, 0);
      for_each_step<4 * V::kSize>(
          values.columns, [&](std::int64_t i, int count) SOFTLANE_INLINE_LAMBDA {
            prefetch<16 * V::kSize>(from + i * read.stride(), tuning::kPrefetchBytes);
            unrolled<4>([&](int part) SOFTLANE_INLINE_LAMBDA {
              const int lane = part * V::kSize;
              const V x = read(from + (i + lane) * read.stride(), count - lane);
              // By MurmurHash3's multipliers.
              simd::U32 mixed = (states[part] ^ V::to_bits(x.part[0])) * 0x85ebca6bU;
              mixed = (mixed ^ (mixed >> 15U)) * 0xc2b2ae35U;
              states[part] = mixed ^ (mixed >> 13U);
            });
          });
    }
  });
  std::uint64_t sum = 0;
  for (const simd::U32& state : states) {
    for (int i = 0; i < V::kSize; ++i) sum = (sum ^ (sum >> 29U) ^ state[i]) * 0xbf58476d1ce4e5b9U;
  }
  return sum;
}

using ByteLanes [[gnu::vector_size(simd::kRegisterBytes / 4)]] = std::uint8_t;

/// Writes one class, whose first four bytes are at `to`. Returns as ScreenKernels::quantize does.
template <class Reader>
SOFTLANE_INLINE float quantize_class(const std::byte* from, std::int64_t features,
                                     const Reader& read, std::byte* to) {
  using V = Vec<float>;
  V sizes(0);
  V zeros(0);
  for_each_step<V::kSize>(features, [&](std::int64_t i, int count) SOFTLANE_INLINE_LAMBDA {
    const V x = read(from + i * read.stride(), count);
    sizes = maximum(magnitude(x), sizes);
    zeros = zeros + x * V(0);
  });
  if (!all_of(both(equal(zeros, V(0)), less(sizes, V(kMostScreened))))) return __builtin_inff();
  float scale = kLeastScreenScale;
  for (int i = 0; i < V::kSize; ++i) scale = core::maximum(scale, sizes.lane(i) * (1.0F / 127));

  const V inverse(1 / scale);
  const V rounder(0x1.8p23F);
  V squares(0);
  V errors(0);
  for_each_step<V::kSize>(features, [&](std::int64_t i, int count) SOFTLANE_INLINE_LAMBDA {
    const V x = read(from + i * read.stride(), count) * inverse;
    const V shifted = x + rounder;
    const V q = shifted - rounder;
    squares = mul_add(q, q, squares);
    errors = mul_add(x - q, x - q, errors);
    const ByteLanes bytes = __builtin_convertvector(V::to_bits(shifted.part[0]), ByteLanes);
    for (int k = 0; k < count; k += kScreenLineFeatures) {
      __builtin_memcpy(to + (i + k) / kScreenLineFeatures * kScreenLineBytes,
                       reinterpret_cast<const std::byte*>(&bytes) + k, kScreenLineFeatures);
    }
  });
  const float roundoff = roundoff_of(features);
  const auto root_of_sum = [&](const V& x) {
    float sum = 0;
    for (int i = 0; i < V::kSize; ++i) sum += x.lane(i);
    return __builtin_sqrtf(sum) * (1 + roundoff);
  };
  const float norm = root_of_sum(squares);
  // The last term stands for squares that have underflowed.
  const float error = root_of_sum(errors) + 0x1p-20F;
  std::byte* const end = to + screen_lines(features) * kScreenLineBytes;
  core::store_unaligned(end, scale);
  core::store_unaligned(end + kScreenLineBytes, scale * (error + roundoff * (norm + error)));
  return norm;
}

inline float quantize_block(const ProductOperand& classes, std::byte* block) {
  const StridedMatrix values = classes.values;
  float largest = 0;
  with_reader<float>(classes, [&](auto read) SOFTLANE_INLINE_LAMBDA {
    for (std::int64_t row = 0; row < values.rows; ++row) {
      largest = core::maximum(largest, quantize_class(values.at(row, 0), values.columns, read,
                                                      block + row * kScreenLineFeatures));
    }
  });
  return largest;
}

}  // namespace softlane::cpu::SOFTLANE_ISA
