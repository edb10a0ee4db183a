#include "cuda/submission.h"

#include <algorithm>

namespace softlane::cuda {

Submission::Submission(Stream stream)
    : stream_(stream),
      scope_(stream.device),
      limits_(stream.limits != nullptr ? *stream.limits : runtime().limits(stream.device)) {
  throw_if_label_was_bad(stream);
}

Axis Submission::translate(const core::Axis& axis) {
  Axis result{};
  result.inner_dims = axis.dims() - 1;
  result.stride = axis.dim(result.inner_dims).stride;
  const auto dim = [&](int d) { return Dim{axis.dim(d).size, axis.dim(d).stride}; };
  for (int d = 0; d < std::min(result.inner_dims, Axis::kNearDims); ++d) result.near[d] = dim(d);
  if (const int far_dims = result.inner_dims - Axis::kNearDims; far_dims > 0) {
    DimsArguments table{scratch<Dim>(far_dims), {}};
    for (int d = 0; d < far_dims; ++d) table.dims[d] = dim(Axis::kNearDims + d);
    launch(runtime().small_kernel(SmallKernel::kDims), {1, far_dims}, &table);
    result.far = table.to;
  }
  return result;
}

Line Submission::translate(const core::Line& line) {
  // A stride is always a whole number of elements.
  const bool is_aligned = reinterpret_cast<std::uintptr_t>(line.data) % size_of(line.dtype) == 0;
  return {line.data, line.dtype, is_aligned && line.axis.is_uniform(), translate(line.axis)};
}

StridedRows Submission::translate_rows(const core::Matrix& matrix) {
  const auto address = reinterpret_cast<std::uintptr_t>(matrix.data);
  const bool is_regular = address % size_of(matrix.dtype) == 0 && matrix.rows.is_uniform();
  return {{matrix.data, matrix.dtype, is_regular, translate(matrix.rows)}, matrix.classes.stride()};
}

Matrix Submission::translate(const core::Matrix& matrix, const core::Problem& problem,
                             DType element) {
  return {matrix.data,
          matrix.dtype,
          access_for(matrix, problem.classes, element),
          is_skewed(matrix, problem, element),
          translate(matrix.rows),
          translate(matrix.classes)};
}

void Submission::translate(const core::Problem& problem, RowArguments& arguments) {
  const DType element = element_type(problem);
  arguments.rows = problem.rows;
  arguments.classes = problem.classes;
  arguments.inputs[0] = translate(problem.inputs[0], problem, element);
  arguments.inputs[1] = translate(problem.inputs[1], problem, element);
  arguments.has_output = problem.output.data != nullptr;
  arguments.output = translate(problem.output, problem, element);
}

std::int64_t Submission::blocks_for(std::int64_t items, int per_block) const {
  return std::min({(items - 1) / per_block + 1, std::int64_t{32} * limits_.multiprocessors,
                   limits_.grid_blocks});
}

void Submission::launch_tasks(Kernel kernel, const Plan& plan, std::int64_t tasks,
                              RowArguments& arguments) const {
  arguments.geometry = plan.geometry;
  for_each_grid(plan, tasks, limits_, [&](std::int64_t first_task, const LaunchShape& shape) {
    arguments.first_task = first_task;
    launch(kernel, shape, &arguments);
  });
}

}  // namespace softlane::cuda
