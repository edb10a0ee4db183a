// The launch of sample, filter_logits and top_logprobs: one kernel, and no wait on the host.
#include "cuda/backend.h"
#include "cuda/submission.h"

namespace softlane::cuda {

void run(const core::SelectionProblem& problem, Stream stream) {
  Submission submission(stream);
  if (problem.rows == 0) return;
  const auto option = [&]<class T>(const core::RowOption<T>& given) {
    return RowOption<T>{given.number, submission.translate(given.line)};
  };
  const LaunchShape shape = submission.block_per_row(problem.rows, problem.classes);
  const bool is_top = problem.kind == core::SelectionKind::kTop;
  const SelectionArguments arguments{
      problem.kind,
      problem.rows,
      problem.classes,
      submission.translate_rows(problem.logits),
      option(problem.temperature),
      option(problem.top_k),
      option(problem.top_p),
      option(problem.min_p),
      option(problem.seed),
      option(problem.offset),
      problem.shares_seed,
      problem.min_keep,
      problem.picks,
      submission.translate_rows(problem.values),
      submission.translate_rows(problem.tokens),
      is_top ? submission.scratch<std::int64_t>(shape.blocks * (kMostThreads + problem.picks))
             : nullptr,
      &runtime().label_fault(stream.device)};
  const SmallKernel kernel =
      problem.is_double ? SmallKernel::kSelectDoubles : SmallKernel::kSelectFloats;
  submission.launch(runtime().small_kernel(kernel), shape, &arguments);
}

}  // namespace softlane::cuda
