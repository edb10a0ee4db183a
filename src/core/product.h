// The work on matrices that the head asks of a back end: products and copies.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/layout.h"

// Never a shared copy, as code for every instruction set calls these.
#define SOFTLANE_ACCESSOR __attribute__((always_inline))

namespace softlane::core {

/// Strides count bytes. Without data, the matrix is absent.
struct StridedMatrix {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::ptrdiff_t row_stride = 0;
  std::ptrdiff_t column_stride = 0;

  SOFTLANE_ACCESSOR std::byte* at(std::int64_t row, std::int64_t column) const {
    return data == nullptr ? nullptr : data + row * row_stride + column * column_stride;
  }

  /// At most `count` rows from `first` on.
  SOFTLANE_ACCESSOR StridedMatrix with_rows(std::int64_t first, std::int64_t count) const {
    const std::int64_t left = rows - first;
    return {at(first, 0), dtype, count < left ? count : left, columns, row_stride, column_stride};
  }

  SOFTLANE_ACCESSOR StridedMatrix with_columns(std::int64_t first, std::int64_t count) const {
    return transposed().with_rows(first, count).transposed();
  }

  SOFTLANE_ACCESSOR StridedMatrix transposed() const {
    return {data, dtype, columns, rows, column_stride, row_stride};
  }
};

/// The same array, as the row ops take it.
inline Matrix folded(const StridedMatrix& x) {
  Matrix matrix{x.data, x.dtype, {}, {}};
  matrix.rows.nest(x.rows, x.row_stride);
  matrix.classes.nest(x.columns, x.column_stride);
  return matrix;
}

struct ProductOperand {
  StridedMatrix values;
  /// The dtype that the values are rounded to as they are read.
  DType precision = values.dtype;
  /// Whether they may be rounded further, to the other operand's precision, where that is faster.
  bool may_be_rounded = false;

  SOFTLANE_ACCESSOR ProductOperand with(const StridedMatrix& other_values) const {
    return {other_values, precision, may_be_rounded};
  }
  SOFTLANE_ACCESSOR ProductOperand transposed() const { return with(values.transposed()); }
};

/// out = addend + a b^T, summed in float32, or in float64 if that is the operands' precision.
struct ProductProblem {
  ProductOperand a;
  ProductOperand b;
  StridedMatrix out;
  /// Absent, or in the dtype of the sums. It may be `out` itself, or a bias with a stride of 0.
  StridedMatrix addend = {};
  /// Whether no sum is cut into slices. A sum then has the same bits whatever other rows b has.
  bool has_whole_sums = false;
};

/// Says where the rows of a matrix lie, if no stride does: row r is the token `tokens[r]` on
/// `axis`.
struct RowMap {
  /// Null for a matrix that has its stride.
  const Axis* axis = nullptr;
  /// Null stands for 0, 1, 2 and so on. A negative token is read as zeros, and is not written.
  const std::int64_t* tokens = nullptr;
};

/// to = from * factor. A zero stays one whatever the factor is. `factor` and a map's tokens are in
/// the device's memory.
struct CopyProblem {
  /// If it is absent, zeros are written.
  ProductOperand from;
  /// It has the number of rows and columns.
  StridedMatrix to;
  RowMap from_rows = {};
  RowMap to_rows = {};
  /// Null stands for 1.
  const double* factor = nullptr;
};

}  // namespace softlane::core
