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

StridedRows Submission::translate_rows(const core::Matrix& matrix) {
  const auto address = reinterpret_cast<std::uintptr_t>(matrix.data);
  const bool is_regular = address % size_of(matrix.dtype) == 0 && matrix.rows.is_uniform();
  return {{matrix.data, matrix.dtype, is_regular, translate(matrix.rows)}, matrix.classes.stride()};
}

LaunchShape Submission::block_per_row(std::int64_t rows, std::int64_t classes) const {
  // Enough blocks to fill the card several times over, which bounds their scratch. A short row
  // takes one warp, which needs no barriers.
  return {std::min({rows, std::int64_t{32} * limits_.multiprocessors, limits_.grid_blocks}),
          classes > 8 * kWarpSize ? kMostThreads : kWarpSize, 1, kExchangeBytes};
}

}  // namespace softlane::cuda
