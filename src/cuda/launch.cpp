#include "cuda/launch.h"

#include "cuda/backend.h"

namespace softlane::cuda {

Launch::Launch(const core::Problem& problem, Stream stream)
    : problem_(problem),
      stream_(stream),
      scope_(stream.device),
      limits_(runtime().limits(stream.device)),
      element_(element_type(problem)),
      kernels_(runtime().kernels(problem.op, element_)) {
  throw_if_label_was_bad(stream);
  if (problem.rows == 0) return;
  plan_ = make_plan(problem, kernels_.traits, limits_);
  arguments_.rows = problem.rows;
  arguments_.classes = problem.classes;
  arguments_.inputs[0] = translate(problem.inputs[0]);
  arguments_.inputs[1] = translate(problem.inputs[1]);
  arguments_.output = translate(problem.output);
  arguments_.row_output = translate(problem.row_output);
  if (plan_.geometry.parts > 1 && kernels_.traits.sums > 0) {
    arguments_.part_statistics =
        scratch(problem.rows * plan_.geometry.parts * kernels_.statistics_bytes);
  }
}

Axis Launch::translate(const core::Axis& axis) {
  Axis result{};
  result.inner_dims = axis.dims() - 1;
  result.stride = axis.dim(result.inner_dims).stride;
  const auto dim = [&](int d) { return Dim{axis.dim(d).size, axis.dim(d).stride}; };
  for (int d = 0; d < std::min(result.inner_dims, Axis::kNearDims); ++d) result.near[d] = dim(d);
  if (const int far_dims = result.inner_dims - Axis::kNearDims; far_dims > 0) {
    DimsArguments table{scratch<Dim>(far_dims), {}};
    for (int d = 0; d < far_dims; ++d) table.dims[d] = dim(Axis::kNearDims + d);
    launch(SmallKernel::kDims, {1, far_dims}, &table);
    result.far = table.to;
  }
  return result;
}

Line Launch::translate(const core::Line& line) {
  return {line.data, line.dtype, translate(line.axis)};
}

Matrix Launch::translate(const core::Matrix& matrix) {
  return {matrix.data, matrix.dtype, access_for(matrix, problem_.classes, element_),
          translate(matrix.rows), translate(matrix.classes)};
}

void Launch::launch(SmallKernel kernel, const LaunchShape& shape, const void* arguments) const {
  runtime().launch(runtime().small_kernel(kernel), shape, arguments, stream_);
}

void Launch::launch(Kernel kernel, const Plan& plan, Steps steps, std::int64_t tasks) {
  arguments_.geometry = plan.geometry;
  arguments_.steps = steps;
  for_each_grid(plan, tasks, limits_, [&](std::int64_t first_task, const LaunchShape& shape) {
    arguments_.first_task = first_task;
    runtime().launch(kernel, shape, &arguments_, stream_);
  });
}

void Launch::walk() {
  if (problem_.rows == 0) return;
  const Kernel kernel =
      plan_.tier == Tier::kRegisters ? kernels_.in_registers : kernels_.in_shared_memory;
  const std::int64_t tasks = problem_.rows * plan_.geometry.parts;
  if (arguments_.part_statistics == nullptr) return launch(kernel, plan_, Steps::kAll, tasks);

  launch(kernel, plan_, Steps::kReduce, tasks);
  launch(kernels_.join_parts, join_plan(plan_), Steps::kAll, problem_.rows);
  Plan last = plan_;
  if (problem_.output.data == nullptr) {
    // With nothing to store, one part finishes the row.
    last.geometry.chunks *= std::exchange(last.geometry.parts, 1);
  }
  launch(kernel, last, Steps::kFinish, problem_.rows * last.geometry.parts);
}

void run(const core::Problem& problem, Stream stream) {
  Launch launch(problem, stream);
  if (problem.classes > 0 || problem.op == core::OpKind::kLogSumExp) launch.walk();
}

}  // namespace softlane::cuda
