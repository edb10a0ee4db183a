// The launches of a selection and of its penalties: one kernel each, and no wait on the host.
#include "cuda/backend.h"
#include "cuda/submission.h"

namespace softlane::cuda {

void run(const core::PenaltyProblem& problem, Stream stream) {
  Submission submission(stream);
  const core::StridedMatrix& logits = problem.logits;
  if (logits.rows == 0 || problem.is_identity()) return;
  const auto option = [&](const core::RowOption<double>& given) {
    return RowOption<double>{given.number, submission.translate(given.line)};
  };
  const LaunchShape shape = submission.block_per_row(logits.rows, logits.columns);
  const PenaltyArguments arguments{
      logits,
      problem.steps,
      submission.translate_rows(problem.bias),
      submission.translate(problem.history),
      problem.history_length,
      option(problem.repetition),
      option(problem.frequency),
      option(problem.presence),
      submission.translate(problem.bitmask),
      problem.bitmask_words,
      problem.faults,
      submission.scratch<std::uint32_t>(shape.blocks * logits.columns)};
  const SmallKernel kernel = logits.dtype == DType::kFloat64 ? SmallKernel::kPenalizeDoubles
                                                             : SmallKernel::kPenalizeFloats;
  submission.launch(runtime().small_kernel(kernel), shape, &arguments);
}

void run(const core::SelectionProblem& problem, Stream stream) {
  Submission submission(stream);
  if (problem.rows == 0) return;
  const auto option = [&]<class T>(const core::RowOption<T>& given) {
    return RowOption<T>{given.number, submission.translate(given.line)};
  };
  const LaunchShape shape = submission.block_per_row(problem.rows, problem.classes);
  const bool is_top = core::is_top(problem.kind);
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
      &runtime().label_fault(stream.device),
      problem.earlier_faults};
  const SmallKernel kernel =
      problem.is_double ? SmallKernel::kSelectDoubles : SmallKernel::kSelectFloats;
  submission.launch(runtime().small_kernel(kernel), shape, &arguments);
}

}  // namespace softlane::cuda
