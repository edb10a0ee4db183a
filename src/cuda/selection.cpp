// The launch of sample, filter_logits and top_logprobs: one kernel, and no wait on the host.
#include <algorithm>

#include "cuda/backend.h"
#include "cuda/submission.h"

namespace softlane::cuda {

void run(const core::SelectionProblem& problem, Stream stream) {
  Submission submission(stream);
  if (problem.rows == 0) return;
  const auto rows_of = [&](const core::Matrix& matrix) {
    const auto address = reinterpret_cast<std::uintptr_t>(matrix.data);
    const bool is_regular = address % size_of(matrix.dtype) == 0 && matrix.rows.is_uniform();
    return StridedRows{{matrix.data, matrix.dtype, is_regular, submission.translate(matrix.rows)},
                       matrix.classes.stride()};
  };
  const auto option = [&]<class T>(const core::RowOption<T>& given) {
    return RowOption<T>{given.number, submission.translate(given.line)};
  };
  // Enough blocks to fill the card several times over, which bounds their scratch.
  const Limits& limits = submission.limits();
  const std::int64_t blocks =
      std::min({problem.rows, std::int64_t{32} * limits.multiprocessors, limits.grid_blocks});
  const bool is_top = problem.kind == core::SelectionKind::kTop;
  const SelectionArguments arguments{
      problem.kind,
      problem.rows,
      problem.classes,
      rows_of(problem.logits),
      option(problem.temperature),
      option(problem.top_k),
      option(problem.top_p),
      option(problem.min_p),
      option(problem.seed),
      option(problem.offset),
      problem.shares_seed,
      problem.min_keep,
      problem.picks,
      rows_of(problem.values),
      rows_of(problem.tokens),
      is_top ? submission.scratch<std::int64_t>(blocks * (kMostThreads + problem.picks)) : nullptr,
      &runtime().label_fault(stream.device)};
  // A short row takes one warp, which needs no barriers.
  const int threads = problem.classes > 8 * kWarpSize ? kMostThreads : kWarpSize;
  const SmallKernel kernel =
      problem.is_double ? SmallKernel::kSelectDoubles : SmallKernel::kSelectFloats;
  submission.launch(runtime().small_kernel(kernel), {blocks, threads, 1, kExchangeBytes},
                    &arguments);
}

}  // namespace softlane::cuda
