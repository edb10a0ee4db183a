#include "cuda/submission.h"

#include <algorithm>

namespace softlane::cuda {

Submission::Submission(Stream stream)
    : stream_(stream), scope_(stream.device), limits_(runtime().limits(stream.device)) {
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

}  // namespace softlane::cuda
