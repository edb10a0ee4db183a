// Hands the tasks of a product, and the rows of a copy, to threads.
#include <algorithm>
#include <utility>

#include "core/os.h"
#include "cpu/backend.h"
#include "cpu/float_mode.h"
#include "cpu/isa.h"
#include "cpu/launch.h"
#include "cpu/threads.h"

namespace softlane::cpu {
namespace {

bool is_dense_along_rows(const core::StridedMatrix& x) {
  return x.column_stride == static_cast<std::ptrdiff_t>(size_of(x.dtype));
}

bool is_dense_down_columns(const core::StridedMatrix& x) {
  return !is_dense_along_rows(x) && x.rows > 1 && is_dense_along_rows(x.transposed());
}

core::StridedMatrix sums_at(std::byte* data, DType dtype, std::int64_t rows, std::int64_t columns) {
  const auto bytes = static_cast<std::ptrdiff_t>(size_of(dtype));
  return {data, dtype, rows, columns, padded_length(columns) * bytes, bytes};
}

void copy_on_threads(const core::CopyProblem& problem, ThreadPool& threads, int terms = 1,
                     std::ptrdiff_t term_stride = 0) {
  const std::int64_t rows = problem.to.rows;
  const std::int64_t work = rows * problem.to.columns * terms;
  const auto workers = static_cast<int>(
      std::clamp<std::int64_t>(std::min(work / (4 * tuning::thresholds.elements_per_thread), rows),
                               1, std::max(threads.size(), 1)));
  const auto copy = active_kernels().products->copy;
  parallel_for(threads, workers, [&](int worker) {
    copy({problem, rows * worker / workers, rows * (worker + 1) / workers, terms, term_stride});
  });
}

/// The part of the problem that task `index` does, with its buffers from `scratch`. The sums of the
/// slices, if there are several, lie one above the other in `slices`.
ProductTask task_at(int index, const core::ProductProblem& problem, const ProductPlan& plan,
                    const core::StridedMatrix& slices, std::byte* scratch) {
  const int slice = index / (plan.row_parts * plan.column_parts);
  const std::int64_t row = index / plan.column_parts % plan.row_parts * plan.task_rows;
  const std::int64_t column = index % plan.column_parts * plan.task_columns;
  const auto operand = [&](core::ProductOperand x, std::int64_t first, std::int64_t count) {
    // Making a pair rounds its halves.
    if (plan.has_pairs) x.precision = x.values.dtype;
    return x.with(
        x.values.with_rows(first, count).with_columns(slice * plan.slice_depth, plan.slice_depth));
  };
  const auto part = [&](const core::StridedMatrix& x) {
    return x.with_rows(row, plan.task_rows).with_columns(column, plan.task_columns);
  };
  const std::int64_t rows = problem.out.rows;
  const core::StridedMatrix out =
      part(plan.slices == 1 ? problem.out : slices.with_rows(slice * rows, rows));
  const auto take = [&](std::size_t bytes) {
    return bytes == 0 ? nullptr : std::exchange(scratch, scratch + bytes);
  };
  return {.problem = {operand(problem.a, row, plan.task_rows),
                      operand(problem.b, column, plan.task_columns), out,
                      slice == 0 ? part(problem.addend) : core::StridedMatrix{}},
          .has_few_rows = plan.has_few_rows,
          .has_pairs = plan.has_pairs,
          .block_depth = plan.block_depth,
          .block_columns = plan.block_columns,
          .packed_a = take(plan.packed_a_bytes),
          .packed_b = take(plan.packed_b_bytes),
          .staged = take(plan.staged_bytes),
          .waiting = take(plan.waiting_bytes),
          .sums = sums_at(take(plan.sums_bytes), plan.sum_dtype, out.rows, out.columns)};
}

}  // namespace

void run(const core::CopyProblem& problem, const Context& context) {
  if (problem.to.rows == 0 || problem.to.columns == 0) return;
  const bool is_mapped = problem.from_rows.axis != nullptr || problem.to_rows.axis != nullptr;
  if (!is_mapped && is_dense_down_columns(problem.to)) {
    return run({problem.from.transposed(), problem.to.transposed(), {}, {}, problem.factor},
               context);
  }
  const KernelFloatMode mode;
  copy_on_threads(problem, threads_of(context));
}

void run(const core::ProductProblem& problem, const Context& context) {
  const core::StridedMatrix& out = problem.out;
  if (out.rows == 0 || out.columns == 0) return;
  if (problem.a.values.columns == 0) return run(core::CopyProblem{{problem.addend}, out}, context);
  if (is_dense_down_columns(out)) {
    return run({problem.b, problem.a, out.transposed(), problem.addend.transposed()}, context);
  }
  const ProductKernels& kernels = *active_kernels().products;
  ThreadPool& threads = threads_of(context);
  const bool may_use_pairs = kernels.has_pairs && tuning::thresholds.multiplies_pairs.value_or(
                                                      os::processor().has_fast_pairs);
  const ProductPlan plan(problem, may_use_pairs, threads.size());

  core::StridedMatrix slices =
      sums_at(nullptr, plan.sum_dtype, plan.slices * out.rows, out.columns);
  const std::size_t slices_bytes = plan.slices == 1 ? 0 : slices.rows * slices.row_stride;
  ThreadWorkspace own_workspace;
  Workspace& workspace = context.workspace != nullptr ? *context.workspace : own_workspace.get();
  slices.data = workspace.reserve(slices_bytes + plan.workers * plan.worker_bytes());

  const KernelFloatMode mode;
  for_each_share(threads, plan.workers, plan.tasks(), [&](int index, int worker) {
    std::byte* const scratch = slices.data + slices_bytes + worker * plan.worker_bytes();
    kernels.multiply(task_at(index, problem, plan, slices, scratch));
  });
  if (plan.slices == 1) return;
  copy_on_threads({{slices}, out}, threads, plan.slices, out.rows * slices.row_stride);
}

}  // namespace softlane::cpu
