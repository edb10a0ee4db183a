// A product of packed operands, one tile of the result at a time.
//
// A block of b stays in L2 while each panel of a meets all of its panels. Meanwhile, what will be
// packed next is fetched from memory, a few cache lines at a time.
#pragma once

#include "cpu/kernels/product_packing.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// A tile's sums take three quarters of the registers, as rows of three vectors. With rows of two,
/// the loads cost an Ice Lake core a tenth of its peak.
inline constexpr int kTileRows = simd::kRegisters / 4;
inline constexpr int kTileVectors = 3;

/// A tile takes a step of each Lookahead in so many words.
inline constexpr int kStepWords = 8;

/// Prefetches a matrix into L2, evenly over a number of steps.
class Lookahead {
 public:
  Lookahead() = default;

  SOFTLANE_INLINE Lookahead(const StridedMatrix& matrix, std::int64_t steps) {
    const StridedMatrix x = is_column_major(matrix) ? matrix.transposed() : matrix;
    if (x.data == nullptr || !has_dense_rows(x) || steps <= 0) return;
    row_ = x.data;
    row_stride_ = x.row_stride;
    last_byte_ = x.columns * x.column_stride - 1;
    rows_ = x.rows;
    lines_per_step_ = parts(rows_ * (parts(last_byte_, 64) + 1), steps);
  }

  SOFTLANE_INLINE void step() {
    for (std::int64_t i = 0; i < lines_per_step_ && rows_ > 0; ++i) {
      const bool is_last = offset_ >= last_byte_;
      prefetch<64, Intent::kLater>(row_, row_offset_ + (is_last ? last_byte_ : offset_));
      offset_ = is_last ? 0 : offset_ + 64;
      row_offset_ += is_last ? row_stride_ : 0;
      rows_ -= is_last ? 1 : 0;
    }
  }

 private:
  const std::byte* row_ = nullptr;
  std::ptrdiff_t row_stride_ = 0;
  std::ptrdiff_t last_byte_ = 0;
  std::ptrdiff_t row_offset_ = 0;
  std::ptrdiff_t offset_ = 0;
  std::int64_t rows_ = 0;
  std::int64_t lines_per_step_ = 0;
};

/// Where a tile's sums go, and what is added to them. Both have dense rows in the sums' type.
struct TileSums {
  /// Null stands for zeros.
  const std::byte* from;
  std::ptrdiff_t from_stride;
  std::byte* to;
  std::ptrdiff_t to_stride;
};

/// Multiplies the first kRows rows of a panel of a by the first kVectors of a panel of b.
template <class Format, int kRows, int kVectors, bool kInterleaved>
[[gnu::noinline]] void multiply_tile(const typename Format::Real* a, const typename Format::Real* b,
                                     std::int64_t words, const TileSums& place, Lookahead& next_a,
                                     Lookahead& next_b) {
  using Real = typename Format::Real;
  using V = Vec<Real>;
  constexpr int kRowStep = kInterleaved ? 1 : kPackedRowBytes / sizeof(Real);
  constexpr int kWordStep = kInterleaved ? kTileRows : 1;
  const auto for_each_sum = [](auto f) SOFTLANE_INLINE_LAMBDA {
    unrolled<kRows * kVectors>([&](int i)
                                   SOFTLANE_INLINE_LAMBDA { f(i / kVectors, i % kVectors); });
  };

  V sums[kRows][kVectors];
  for_each_sum([&](int row, int i) SOFTLANE_INLINE_LAMBDA { sums[row][i] = V(0); });
  const auto add_word = [&]() SOFTLANE_INLINE_LAMBDA {
    V columns[kVectors];
    unrolled<kVectors>(
        [&](int i) SOFTLANE_INLINE_LAMBDA { columns[i] = load<Real, V>(b + i * V::kSize); });
    for_each_sum([&](int row, int i) SOFTLANE_INLINE_LAMBDA {
      sums[row][i] = Format::multiply_add(repeated(a + row * kRowStep), columns[i], sums[row][i]);
    });
    a += kWordStep;
    b += kTileVectors * V::kSize;
  };
  for (int step = 0; words >= kStepWords; words -= kStepWords, ++step) {
    next_a.step();
    next_b.step();
    if (step < kRows) {
      prefetch<kVectors * sizeof(V) + 1, Intent::kLater>(place.to, step * place.to_stride);
    }
#pragma GCC unroll 2
    for (int i = 0; i < kStepWords; ++i) add_word();
  }
  for (; words > 0; --words) add_word();

  const TileSums at = place;
  if (at.from != nullptr) {
    for_each_sum([&](int row, int i) SOFTLANE_INLINE_LAMBDA {
      sums[row][i] = sums[row][i] + load<Real, V>(at.from + row * at.from_stride + i * sizeof(V));
    });
  }
  for_each_sum([&](int row, int i) SOFTLANE_INLINE_LAMBDA {
    store<Real>(at.to + row * at.to_stride + i * sizeof(V), sums[row][i]);
  });
}

template <class Format>
class PackedProduct {
  using Real = typename Format::Real;
  static constexpr int kTileColumns = kTileVectors * kLanes<Real>;
  static constexpr std::int64_t kPitch = kPackedRowBytes / sizeof(Real);
  /// The rows of a that are packed together. Even a column-major a then has whole cache lines.
  static constexpr int kGroupRows = 48;

 public:
  explicit PackedProduct(const ProductTask& task)
      : task_(task), a_(task.problem.a.values), b_(task.problem.b.values) {}

  void run() {
    const core::ProductProblem& problem = task_.problem;
    // Sums that are rounded as they are written cannot be added to later.
    const StridedMatrix& unfinished = task_.sums.data != nullptr ? task_.sums : problem.out;
    for (first_ = 0; first_ < a_.columns; first_ += task_.block_depth) {
      const bool is_last = first_ + task_.block_depth >= a_.columns;
      const StridedMatrix& addend = first_ == 0 ? problem.addend : unfinished;
      const StridedMatrix& out = is_last ? problem.out : unfinished;
      words_ = parts(least(task_.block_depth, a_.columns - first_), Format::kDepth);
      for (std::int64_t column = 0; column < b_.rows; column += task_.block_columns) {
        multiply_block(column, addend.with_columns(column, task_.block_columns),
                       out.with_columns(column, task_.block_columns));
      }
    }
  }

 private:
  /// Some rows of an operand, with the block of its columns that starts at `first`.
  StridedMatrix part(const StridedMatrix& x, std::int64_t row, std::int64_t rows,
                     std::int64_t first) const {
    if (first >= x.columns) return {};
    return x.with_rows(row, rows).with_columns(first, task_.block_depth);
  }

  Real* packed_a(std::int64_t row) const {
    const bool is_needed_again = b_.rows > task_.block_columns;
    return reinterpret_cast<Real*>(task_.packed_a) +
           (is_needed_again ? row : row % kGroupRows) * kPitch;
  }

  /// One word more, so that panels do not share their sets of the cache.
  std::int64_t panel_words() const { return (parts(words_, 4) * 4 + 1) * kTileColumns; }

  void multiply_block(std::int64_t column, const StridedMatrix& addend, const StridedMatrix& out) {
    pack_b(task_.problem.b.with(part(b_, column, out.columns, first_)));
    const std::int64_t steps = parts(out.columns, kTileColumns) * (words_ / kStepWords);
    const bool ends_pass = column + out.columns == b_.rows;
    const std::int64_t next_first = ends_pass ? first_ + task_.block_depth : first_;
    next_b_ =
        Lookahead(part(b_, ends_pass ? 0 : column + out.columns, task_.block_columns, next_first),
                  steps * parts(a_.rows, kTileRows));
    for (std::int64_t group = 0; group < a_.rows; group += kGroupRows) {
      if (column == 0)
        pack_a(task_.problem.a.with(part(a_, group, kGroupRows, first_)), packed_a(group));
      const std::int64_t end = least(group + kGroupRows, a_.rows);
      const StridedMatrix next = end < a_.rows ? group_to_fetch(end, first_, column == 0)
                                               : group_to_fetch(0, next_first, ends_pass);
      next_a_ = Lookahead(next, steps * parts(end - group, kTileRows));
      for (std::int64_t row = group; row < end; row += kTileRows) {
        multiply_panel(packed_a(row), addend.with_rows(row, kTileRows),
                       out.with_rows(row, kTileRows));
      }
    }
  }

  StridedMatrix group_to_fetch(std::int64_t row, std::int64_t first, bool is_unpacked) const {
    if (is_unpacked) return part(a_, row, kGroupRows, first);
    auto* const data = reinterpret_cast<std::byte*>(packed_a(row));
    const std::int64_t rows = least(kGroupRows, a_.rows - row);
    if (!is_column_major(a_)) {
      return {data, dtype_of<Real>(), rows, words_, kPackedRowBytes, sizeof(Real)};
    }
    return {data,
            dtype_of<Real>(),
            parts(rows, kTileRows),
            words_ * kTileRows,
            kTileRows * kPackedRowBytes,
            sizeof(Real)};
  }

  void pack_a(const ProductOperand& rows, Real* to) const {
    if (!is_column_major(a_)) return pack_rows<Format>(rows, to, kPitch);
    interleave_columns<Format, kTileRows>(rows, to, kTileRows * kPitch);
  }

  void pack_b(const ProductOperand& rows) const {
    auto* const to = reinterpret_cast<Real*>(task_.packed_b);
    if (is_column_major(b_))
      return interleave_columns<Format, kTileColumns>(rows, to, panel_words());
    interleave_rows<Format, kTileColumns>(rows, to, panel_words(),
                                          reinterpret_cast<Real*>(task_.staged));
  }

  /// At the result's edges, a tile has half the height or fewer vectors.
  template <bool kInterleaved, int kRows>
  static auto* tile_of_width(std::int64_t columns) {
    if (columns <= kLanes<Real>) return &multiply_tile<Format, kRows, 1, kInterleaved>;
    if (columns <= 2 * kLanes<Real>) return &multiply_tile<Format, kRows, 2, kInterleaved>;
    return &multiply_tile<Format, kRows, kTileVectors, kInterleaved>;
  }

  template <bool kInterleaved>
  static auto* tile_of_size(std::int64_t rows, std::int64_t columns) {
    return rows <= kTileRows / 2 ? tile_of_width<kInterleaved, kTileRows / 2>(columns)
                                 : tile_of_width<kInterleaved, kTileRows>(columns);
  }

  void multiply_panel(const Real* a, const StridedMatrix& addend, const StridedMatrix& out) {
    const bool is_interleaved = is_column_major(a_);
    const bool is_plain = out.rows % (kTileRows / 2) == 0 && out.dtype == dtype_of<Real>() &&
                          has_dense_rows(out) && (addend.data == nullptr || has_dense_rows(addend));
    // So many columns go straight into the result. The others wait, and are written by the row.
    std::int64_t direct = is_plain ? out.columns : 0;
    if (direct % kLanes<Real> != 0) direct -= direct % kTileColumns;
    auto* const waiting = reinterpret_cast<Real*>(task_.waiting);
    const std::int64_t pitch = task_.block_columns + kTileColumns;
    const auto* b = reinterpret_cast<const Real*>(task_.packed_b);
    for (std::int64_t column = 0; column < out.columns;
         column += kTileColumns, b += panel_words()) {
      const TileSums place =
          column < direct
              ? TileSums{addend.at(0, column), addend.row_stride, out.at(0, column), out.row_stride}
              : TileSums{nullptr, 0, reinterpret_cast<std::byte*>(waiting + column - direct),
                         pitch * static_cast<std::ptrdiff_t>(sizeof(Real))};
      auto* const tile = is_interleaved ? tile_of_size<true>(out.rows, out.columns - column)
                                        : tile_of_size<false>(out.rows, out.columns - column);
      tile(a, b, words_, place, next_a_, next_b_);
    }
    if (direct == out.columns) return;
    write_sums(waiting, pitch, addend.with_columns(direct, out.columns),
               out.with_columns(direct, out.columns));
  }

  const ProductTask& task_;
  const StridedMatrix& a_;
  const StridedMatrix& b_;
  /// The present block of the operands' columns: where it starts, and its words.
  std::int64_t first_ = 0;
  std::int64_t words_ = 0;
  Lookahead next_a_;
  Lookahead next_b_;
};

}  // namespace softlane::cpu::SOFTLANE_ISA
