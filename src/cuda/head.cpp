// Queues the head's copies, and its steps for single tokens.
#include <algorithm>

#include "cuda/backend.h"
#include "cuda/submission.h"

namespace softlane::cuda {
namespace {

CopySide side_of(Submission& submission, const core::StridedMatrix& x, const core::RowMap& map) {
  const Axis rows =
      map.axis != nullptr ? submission.translate(*map.axis) : Axis{x.row_stride, 0, {}, nullptr};
  return {{{x.data, x.dtype, false, rows}, x.column_stride}, map.tokens};
}

bool is_aligned(const core::StridedMatrix& x) {
  // A stride is always a whole number of elements.
  return reinterpret_cast<std::uintptr_t>(x.data) % size_of(x.dtype) == 0;
}

}  // namespace

void run(const core::CopyProblem& problem, Stream stream) {
  Submission submission(stream);
  const core::StridedMatrix& to = problem.to;
  if (to.rows == 0 || to.columns == 0) return;
  const CopyArguments arguments{.rows = to.rows,
                                .columns = to.columns,
                                .from = side_of(submission, problem.from.values, problem.from_rows),
                                .to = side_of(submission, to, problem.to_rows),
                                .precision = problem.from.precision,
                                .is_aligned = is_aligned(problem.from.values) && is_aligned(to),
                                .factor = problem.factor};
  const std::int64_t pieces = to.rows * ((to.columns - 1) / CopyArguments::kPieceSize + 1);
  submission.launch(runtime().small_kernel(SmallKernel::kCopy),
                    {submission.blocks_for(pieces, kMostThreads / kWarpSize), kMostThreads},
                    &arguments);
}

void run(const core::TokenProblem<core::Line>& problem, Stream stream) {
  Submission submission(stream);
  const auto lines =
      problem.lines.transformed([&](const core::Line& line) { return submission.translate(line); });
  const TokenArguments arguments{{problem.settings, lines, problem.table},
                                 &runtime().label_fault(stream.device)};
  submission.launch(runtime().small_kernel(SmallKernel::kTokens),
                    {1, kMostThreads, 1, kExchangeBytes}, &arguments);
}

void run(const core::PicksProblem& problem, Stream stream) {
  const Submission submission(stream);
  // A warp to a block spreads the rows over many multiprocessors.
  submission.launch(runtime().small_kernel(SmallKernel::kPicks),
                    {submission.blocks_for(problem.logits.rows, kWarpSize), kWarpSize}, &problem);
}

}  // namespace softlane::cuda
