// How a product is cut into tasks, and what the kernels get for each.
//
// The order of a sum depends on whether a has few rows, on the length of the sum and on the
// result's width. It never depends on the threads.
#pragma once

#include "core/lanes.h"
#include "core/product.h"
#include "cpu/screen_kernels.h"
#include "cpu/tuning.h"

namespace softlane::cpu {

/// The distance between packed rows. It is a constant, so that a tile needs one pointer for all.
inline constexpr int kPackedRowBytes = tuning::kMostProductRowBytes + 64;

/// The tiles of every instruction set divide these.
inline constexpr int kRowMultiple = 8;
inline constexpr int kColumnMultiple = 48;

/// The room for `count` elements that are written two vectors at a time. It is an odd number of
/// cache lines of floats, so that rows do not share their sets of the cache.
SOFTLANE_INLINE std::int64_t padded_length(std::int64_t count) { return (count | 31) + 17; }

/// A part of a product, for one thread. The buffers are aligned to a cache line.
struct ProductTask {
  core::ProductProblem problem;
  /// Whether b is read where it lies, and not packed.
  bool has_few_rows;
  /// Whether what is packed is pairs of bfloat16, and not numbers in the type of the sums.
  bool has_pairs;
  /// The columns of the operands, and the rows of b, that are packed at a time.
  std::int64_t block_depth;
  std::int64_t block_columns;
  std::byte* packed_a;
  std::byte* packed_b;
  /// Rows of b that are about to be transposed.
  std::byte* staged;
  /// Sums that cannot go straight from registers into the result.
  std::byte* waiting;
  /// Absent, or the place for unfinished sums, if the result cannot hold them.
  core::StridedMatrix sums;
};

/// Some rows of a copy. What it copies is the sum of `terms` matrices, `term_stride` bytes apart.
struct CopyTask {
  const core::CopyProblem& problem;
  std::int64_t first_row;
  std::int64_t end_row;
  int terms;
  std::ptrdiff_t term_stride;
};

struct ProductKernels {
  bool has_pairs;
  void (*multiply)(const ProductTask& task);
  void (*copy)(const CopyTask& task);
  ScreenKernels screen;
};

struct ProductPlan {
  /// The problem has at least one row, one column and one term in each sum.
  ProductPlan(const core::ProductProblem& problem, bool may_use_pairs, int threads);

  int tasks() const { return row_parts * column_parts * slices; }
  std::size_t worker_bytes() const {
    return packed_a_bytes + packed_b_bytes + staged_bytes + waiting_bytes + sums_bytes;
  }

  /// As in a ProductTask.
  bool has_few_rows;
  bool has_pairs;
  DType sum_dtype;
  /// A long sum is cut into slices, whose results are added up at the end.
  int slices;
  std::int64_t slice_depth;
  int row_parts;
  int column_parts;
  std::int64_t task_rows;
  std::int64_t task_columns;
  std::int64_t block_depth = 0;
  std::int64_t block_columns = 0;
  int workers;
  /// The sizes of a ProductTask's buffers.
  std::size_t packed_a_bytes = 0;
  std::size_t packed_b_bytes = 0;
  std::size_t staged_bytes = 0;
  std::size_t waiting_bytes = 0;
  std::size_t sums_bytes = 0;

 private:
  void cut_result(std::int64_t rows, std::int64_t columns, std::int64_t most_rows);
  void plan_blocks(bool needs_sums);
};

}  // namespace softlane::cpu
