#include "cpu/product_plan.h"

#include <algorithm>

namespace softlane::cpu {
namespace {

std::int64_t parts_of(std::int64_t count, std::int64_t size) { return (count + size - 1) / size; }

/// The least multiple of `multiple` of which `count` hold `total`.
std::int64_t even_size(std::int64_t total, std::int64_t count, std::int64_t multiple) {
  return parts_of(parts_of(total, count), multiple) * multiple;
}

/// The size of even parts of `total`, which are about `most` or less.
std::int64_t even_size_up_to(std::int64_t total, std::int64_t most, std::int64_t multiple) {
  return even_size(total, parts_of(total, std::max(most / multiple, std::int64_t{1}) * multiple),
                   multiple);
}

bool suits_pairs(const core::ProductProblem& problem, bool has_few_rows) {
  const auto suits = [](const core::ProductOperand& x, const core::ProductOperand& other) {
    return x.precision == DType::kBFloat16 ||
           (x.may_be_rounded && other.precision == DType::kBFloat16);
  };
  // Pairs across the rows of b would cost a few rows of a more than they save.
  const core::StridedMatrix& b = problem.b.values;
  const bool has_neighbours = b.column_stride == static_cast<std::ptrdiff_t>(size_of(b.dtype));
  return suits(problem.a, problem.b) && suits(problem.b, problem.a) &&
         (has_neighbours || !has_few_rows);
}

}  // namespace

ProductPlan::ProductPlan(const core::ProductProblem& problem, bool may_use_pairs, int threads)
    : has_few_rows(problem.out.rows <= tuning::kFewRows),
      has_pairs(may_use_pairs && suits_pairs(problem, has_few_rows)),
      sum_dtype(problem.a.precision == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32) {
  const tuning::Thresholds& limits = tuning::thresholds;
  const core::StridedMatrix& out = problem.out;
  const std::int64_t depth = problem.a.values.columns;
  // The slices' sums then take at most an eighth of the room of a.
  const std::int64_t most_slices =
      problem.has_whole_sums ? 1 : depth / std::max(limits.slice_depth, 8 * out.columns);
  slice_depth = even_size(depth, std::clamp<std::int64_t>(most_slices, 1, tuning::kMostSlices), 32);
  slices = static_cast<int>(parts_of(depth, slice_depth));

  // Reading an element of b costs about as much as multiplying it by so many rows.
  const double work = static_cast<double>(out.rows + 16) * static_cast<double>(out.columns) *
                      static_cast<double>(depth + 16);
  workers = static_cast<int>(std::clamp<double>(
      work / static_cast<double>(limits.products_per_thread), 1, std::max(threads, 1)));

  const std::size_t sum_bytes = size_of(sum_dtype);
  if (has_few_rows) {
    cut_result(out.rows, out.columns, out.rows);
    packed_a_bytes = out.rows * padded_length(slice_depth) * sum_bytes;
    waiting_bytes = out.rows * padded_length(task_columns) * sum_bytes;
    return;
  }
  const std::int64_t element_bytes = has_pairs ? 2 : size_of(sum_dtype);
  block_depth = even_size_up_to(std::min(depth, slice_depth),
                                limits.product_row_bytes / element_bytes, 64 / element_bytes);
  const bool holds_sums =
      slices > 1 || (out.dtype == sum_dtype && out.column_stride == std::ptrdiff_t(sum_bytes));
  const bool needs_sums = !holds_sums && depth > block_depth;
  cut_result(out.rows, out.columns, needs_sums ? limits.task_rows / 2 : limits.task_rows);
  plan_blocks(needs_sums);
}

void ProductPlan::cut_result(std::int64_t rows, std::int64_t columns, std::int64_t most_rows) {
  std::int64_t down = parts_of(rows, most_rows);
  std::int64_t across = parts_of(columns, tuning::thresholds.task_columns);
  // Each task packs its own operands, so the longer side is cut until the threads have even shares.
  const auto is_even = [&] {
    const std::int64_t count = down * across * slices;
    return 8 * parts_of(count, workers) * workers <= 9 * count;
  };
  while (!is_even()) {
    const bool can_cut_rows = !has_few_rows && rows / (down + 1) >= kRowMultiple;
    const bool can_cut_columns = columns / (across + 1) >= kColumnMultiple;
    if (!can_cut_rows && !can_cut_columns) break;
    ++(can_cut_rows && (!can_cut_columns || rows / down > columns / across) ? down : across);
  }
  task_rows = even_size(rows, down, kRowMultiple);
  task_columns = even_size(columns, across, kColumnMultiple);
  row_parts = static_cast<int>(parts_of(rows, task_rows));
  column_parts = static_cast<int>(parts_of(columns, task_columns));
  workers = std::min(workers, tasks());
}

void ProductPlan::plan_blocks(bool needs_sums) {
  const auto sum_bytes = static_cast<std::int64_t>(size_of(sum_dtype));
  const std::int64_t row_bytes = block_depth * (has_pairs ? 2 : sum_bytes);
  block_columns = even_size_up_to(task_columns, tuning::thresholds.product_block_bytes / row_bytes,
                                  kColumnMultiple);
  packed_a_bytes = task_rows * kPackedRowBytes;
  packed_b_bytes = block_columns * (row_bytes + sum_bytes);
  staged_bytes = std::size_t{16} * kPackedRowBytes;
  waiting_bytes = kRowMultiple * (block_columns + kColumnMultiple) * sum_bytes;
  if (needs_sums) sums_bytes = task_rows * padded_length(task_columns) * sum_bytes;
}

}  // namespace softlane::cpu
