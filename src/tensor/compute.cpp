#include "tensor/compute.h"

#include <limits>

#include "ops/checks.h"

namespace softlane::detail {

WaitHooks wait_hooks;

namespace {

/// The same elements in one piece of memory: those of `x` if they are, and otherwise a copy.
Tensor densely(const Tensor& x, DType dtype) {
  const bool is_dense = x.is_contiguous() || core::strides_like(x.data()) == x.strides();
  return is_dense && x.dtype() == dtype ? x : copy_of(x, dtype);
}

/// A copy on another device, with the same strides.
Tensor transferred(const Tensor& dense, Device device) {
  Tensor result = allocate(dense.shape(), dense.dtype(), device, dense.strides());
  void* const to = result.data().data();
  const void* const from = dense.data().data();
  const Device source = dense.device();
  const std::size_t bytes = dense.numel() * size_of(dense.dtype());
  const LongWork waiting(std::numeric_limits<double>::infinity());
  if (source.type == DeviceType::kCpu) {
    cuda::copy_to_device(to, {device.index}, from, bytes);
  } else if (device.type == DeviceType::kCpu) {
    cuda::copy_to_host(to, from, {source.index}, bytes);
  } else {
    cuda::copy(to, {device.index}, from, {source.index}, bytes);
  }
  return result;
}

}  // namespace

Geometry broadcast(const Geometry& x, const Dims& shape) {
  Geometry result{shape, shape, x.offset};
  const std::size_t added = shape.size() - x.shape.size();
  for (std::size_t d = 0; d < shape.size(); ++d) {
    result.strides[d] = d < added || x.shape[d - added] != shape[d] ? 0 : x.strides[d - added];
  }
  return result;
}

void map_into(const Tensor& output, const Formula& formula, Inputs inputs) {
  const MutableView written = output.data();
  if (written.numel() == 0) return;
  const core::Folding folding(written, 0);
  arrays::MapProblem problem(formula);
  problem.count = written.numel();
  folding.fold(written, problem.output);
  for (const Tensor& input : inputs) {
    const MutableView own = input.data();
    core::Line& line = problem.inputs[problem.input_count];
    problem.is_on_host.at(problem.input_count++) = own.device().type == DeviceType::kCpu;
    if (own.numel() == 1 || own.shape() == written.shape()) {
      folding.fold(own, line);
    } else {
      const Dims strides = broadcast(input.state().geometry, written.shape()).strides;
      folding.fold(View(own.data(), own.dtype(), written.shape(), strides), line);
    }
  }
  run_on(written.device(), problem, static_cast<double>(problem.count));
}

Tensor map_like(const Tensor& like, const Formula& formula, Inputs inputs) {
  Tensor result = allocate_like(like, formula.dtype);
  map_into(result, formula, inputs);
  return result;
}

void copy_into(const Tensor& output, const Tensor& source) {
  const bool is_number = source.ndim() == 0 && source.device().type == DeviceType::kCpu;
  if (source.device() != output.device() && !is_number) {
    return copy_into(output, transferred(densely(source, output.dtype()), output.device()));
  }
  // The type in between must hold the source's values, or else be the output's own.
  const bool by_source = is_floating(source.dtype()) || !is_floating(output.dtype());
  map_into(output, {MapOp::kCopy, by_source ? source.dtype() : output.dtype()}, {source});
}

Tensor copy_of(const Tensor& x, DType dtype) {
  Tensor result = allocate_like(x, dtype);
  copy_into(result, x);
  return result;
}

Tensor copy_on(const Tensor& x, Device device) {
  return transferred(densely(x, x.dtype()), device);
}

void reduce_into(const Tensor& values, const Tensor& indices, arrays::ReduceOp op, const Tensor& x,
                 core::DimSet dims, double divisor) {
  const MutableView input = x.data();
  const core::Folding folding(input, dims);
  arrays::ReduceProblem problem(op, divisor);
  problem.rows = folding.rows();
  problem.classes = folding.classes();
  if (problem.rows == 0) return;
  folding.fold(input, problem.input);
  if (values.defined()) folding.fold(values.data(), problem.values, true);
  if (indices.defined()) folding.fold(indices.data(), problem.indices, true);
  run_on(x.device(), problem, static_cast<double>(input.numel()));
}

Tensor sum_to(const Tensor& x, const Dims& shape) {
  if (x.shape() == shape) return x;
  const std::size_t added = x.shape().size() - shape.size();
  core::DimSet dims = 0;
  for (std::size_t d = 0; d < x.shape().size(); ++d) {
    if (d < added || shape[d - added] == 1) dims |= core::DimSet{1} << d;
  }
  Tensor result = allocate(shape, x.dtype(), x.device());
  const Dims kept = ops::reduced_shape(x.shape(), dims, true);
  reduce_into(alias(result, {kept, row_major_strides(kept)}), {}, arrays::ReduceOp::kSum, x, dims);
  return result;
}

}  // namespace softlane::detail
