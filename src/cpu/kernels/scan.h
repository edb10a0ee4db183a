// Scans a weight's int8 copy for an upper bound of each logit. Each lane has a class of its own,
// and its sum is exact.
#pragma once

#include "cpu/kernels/matrix_rows.h"
#include "cpu/screen_kernels.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// The registers of classes that are scanned together.
inline constexpr int kScanVectors = 4;

template <bool kVnni>
SOFTLANE_INLINE simd::U32 add_word_products(simd::U32 sums, simd::I16 a, simd::I16 b) {
#ifdef SOFTLANE_WITH_VNNI
  if constexpr (kVnni) return simd::add_word_products_by_vnni(sums, a, b);
#endif
  return simd::add_word_products(sums, a, b);
}

/// For kRows rows, and the classes from `first` on. It asks for the memory `ahead` unless that is
/// 0.
template <bool kVnni, int kRows>
SOFTLANE_INLINE void scan_tile(const ScanTask& task, const ScannedRow* rows, std::int64_t first,
                               std::ptrdiff_t ahead) {
  using V = Vec<float>;
  const std::int64_t lines = screen_lines(task.features);
  const std::byte* from[kScanVectors];
  unrolled<kScanVectors>([&](int v) SOFTLANE_INLINE_LAMBDA {
    from[v] = task.blocks +
              (first / kScreenBlockClasses + v * V::kSize / kScreenBlockClasses) *
                  screen_block_bytes(task.features) +
              v * V::kSize % kScreenBlockClasses * sizeof(float);
  });
  simd::U32 sums[kRows][kScanVectors] = {};
  for (std::int64_t line = 0; line < lines; ++line) {
    simd::I16 words[kRows][2];
    unrolled<2 * kRows>([&](int i) SOFTLANE_INLINE_LAMBDA {
      words[i / 2][i % 2] =
          core::bits_as<simd::I16>(simd::U32{} + rows[i / 2].words[2 * line + i % 2]);
    });
    unrolled<kScanVectors>([&](int v) SOFTLANE_INLINE_LAMBDA {
      const std::byte* const at = from[v] + line * kScreenLineBytes;
      if (ahead != 0 && v * V::kSize % kScreenBlockClasses == 0) prefetch<1>(at, ahead);
      const auto bytes = core::load_unaligned<simd::U16>(at);
      const simd::I16 even = core::bits_as<simd::I16>(bytes << 8U) >> 8;
      const simd::I16 odd = core::bits_as<simd::I16>(bytes) >> 8;
      unrolled<kRows>([&](int r) SOFTLANE_INLINE_LAMBDA {
        sums[r][v] = add_word_products<kVnni>(sums[r][v], even, words[r][0]);
        sums[r][v] = add_word_products<kVnni>(sums[r][v], odd, words[r][1]);
      });
    });
  }
  unrolled<kScanVectors>([&](int v) SOFTLANE_INLINE_LAMBDA {
    const std::int64_t c = first + std::int64_t{v} * V::kSize;
    const V scale = load<float, V>(from[v] + lines * kScreenLineBytes);
    const V error = load<float, V>(from[v] + (lines + 1) * kScreenLineBytes);
    const V center =
        task.center_products != nullptr ? load<float, V>(task.center_products + c) : V(0);
    const V bias = task.bias != nullptr ? load<float, V>(task.bias + c) : V(0);
    unrolled<kRows>([&](int r) SOFTLANE_INLINE_LAMBDA {
      const ScannedRow& row = rows[r];
      const V sum(__builtin_convertvector(core::bits_as<simd::I32>(sums[r][v]), simd::F32));
      const V bound = mul_add(scale, mul_add(sum, V(row.step), V(row.slack)),
                              mul_add(error, V(row.norm), V(row.floor)));
      store<float>(row.bounds + c, mul_add(center, V(row.centers), bound) + bias);
    });
  });
}

/// A tile comes from memory, and then meets every row.
template <bool kVnni>
[[gnu::noinline]] void scan_classes(const ScanTask task) {
  constexpr int kTileClasses = kScanVectors * kLanes<float>;
  const std::ptrdiff_t ahead =
      kTileClasses / kScreenBlockClasses * screen_block_bytes(task.features);
  for (std::int64_t first = task.first_class; first < task.end_class; first += kTileClasses) {
    for_each_tile_of_rows(task.row_count, [&]<int kRows>(std::int64_t row) SOFTLANE_INLINE_LAMBDA {
      scan_tile<kVnni, kRows>(task, task.rows + row, first, row == 0 ? ahead : 0);
    });
  }
}

inline void scan(const ScanTask& task) {
#ifdef SOFTLANE_WITH_VNNI
  if (task.has_vnni) return scan_classes<true>(task);
#endif
  scan_classes<false>(task);
}

}  // namespace softlane::cpu::SOFTLANE_ISA
