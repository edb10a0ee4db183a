// The work on matrices that the head asks of a back end: products and copies.
#pragma once

#include <cstddef>
#include <cstdint>

#include "softlane/dtype.h"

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
};

/// In a table of rows' offsets, a row that does not exist.
inline constexpr std::int64_t kNoRow = INT64_MIN;

/// to = from * factor. A zero stays one whatever the factor is. The pointers are the device's.
struct CopyProblem {
  /// If it is absent, zeros are written.
  ProductOperand from;
  /// It has the number of rows and columns.
  StridedMatrix to;
  /// Null, or each row's distance from the data in bytes. A row that is kNoRow is read as zeros.
  const std::int64_t* from_offsets = nullptr;
  const std::int64_t* to_offsets = nullptr;
  /// Null stands for 1.
  const double* factor = nullptr;
};

}  // namespace softlane::core
