// Copies parts of a product's operands into the order in which a tile reads them.
//
// An operand has a row for each row or column of the result, and is summed along its columns. A
// panel holds the rows that one tile needs.
#pragma once

#include "cpu/kernels/product_formats.h"
#include "cpu/kernels/transpose.h"
#include "cpu/product_plan.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// Whether an operand is best read down its columns.
SOFTLANE_INLINE bool is_column_major(const StridedMatrix& x) {
  return !has_dense_rows(x) && has_dense_rows(x.transposed());
}

/// Writes each row as words, in whole vectors, `pitch` words after the row before.
template <class Format>
[[gnu::noinline]] void pack_rows(const ProductOperand& x, typename Format::Real* to,
                                 std::int64_t pitch) {
  using Real = typename Format::Real;
  const StridedMatrix values = x.values;
  with_reader<Real>(x, [&](auto read) SOFTLANE_INLINE_LAMBDA {
    for (std::int64_t row = 0; row < values.rows; ++row, to += pitch) {
      const std::byte* const from = values.at(row, 0);
      for_each_step<kLanes<Real> * Format::kDepth>(
          values.columns, [&](std::size_t i, int count) SOFTLANE_INLINE_LAMBDA {
            store<Real>(
                to + i / Format::kDepth,
                Format::along(read, from + static_cast<std::ptrdiff_t>(i) * read.stride(), count));
          });
    }
  });
}

/// Writes panels of kHeight rows, `panel_words` apart, with the rows' first words side by side,
/// then their second words, and so on. The operand is column-major. It writes whole vectors, and so
/// may write past a panel's last word.
template <class Format, int kHeight>
[[gnu::noinline]] void interleave_columns(const ProductOperand& x, typename Format::Real* to,
                                          std::int64_t panel_words) {
  using Real = typename Format::Real;
  constexpr int kRead = (kHeight + kLanes<Real> - 1) / kLanes<Real> * kLanes<Real>;
  const StridedMatrix values = x.values;
  const ProductOperand by_column = x.transposed();
  with_reader<Real>(by_column, [&](auto read) SOFTLANE_INLINE_LAMBDA {
    for (std::int64_t column = 0; column < values.columns; column += Format::kDepth) {
      const std::byte* const from = values.at(0, column);
      const bool has_next = column + 1 < values.columns;
      Real* words = to + column / Format::kDepth * kHeight;
      const auto put = [&](std::int64_t row, std::int64_t count) SOFTLANE_INLINE_LAMBDA {
#pragma GCC unroll 4
        for (int i = 0; i < kHeight; i += kLanes<Real>) {
          const std::byte* const first = from + (row + i) * read.stride();
          const std::byte* const next = has_next ? first + values.column_stride : nullptr;
          store<Real>(words + i, Format::across(read, first, next, count - i));
        }
        words += panel_words;
      };
      std::int64_t row = 0;
      for (; row + kRead <= values.rows; row += kHeight) put(row, kRead);
      for (; row < values.rows; row += kHeight) put(row, values.rows - row);
    }
  });
}

/// The same for any other operand, whose rows pass through `staged` a vector's worth at a time. A
/// panel's words are padded to a multiple of kPiece.
template <class Format, int kHeight>
void interleave_rows(const ProductOperand& x, typename Format::Real* to, std::int64_t panel_words,
                     typename Format::Real* staged) {
  using Real = typename Format::Real;
  constexpr std::int64_t kPitch = kPackedRowBytes / sizeof(Real);
  const std::int64_t words = parts(x.values.columns, Format::kDepth);
  for (std::int64_t row = 0; row < parts(x.values.rows, kHeight) * kHeight; row += kLanes<Real>) {
    // Past the last row, the lanes repeat what was staged before. Their sums are never written.
    if (row < x.values.rows) {
      pack_rows<Format>(x.with(x.values.with_rows(row, kLanes<Real>)), staged, kPitch);
    }
    Real* const lanes = to + row / kHeight * panel_words + row % kHeight;
    for (std::int64_t word = 0; word < words; word += kPiece<Real>) {
      Vec<Real> square[kPiece<Real>];
      load_transposed(reinterpret_cast<const std::byte*>(staged + word), kPackedRowBytes, square);
#pragma GCC unroll 4
      for (int i = 0; i < kPiece<Real>; ++i) store<Real>(lanes + (word + i) * kHeight, square[i]);
    }
  }
}

}  // namespace softlane::cpu::SOFTLANE_ISA
