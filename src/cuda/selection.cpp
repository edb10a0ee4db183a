// The launches of a selection and of its penalties: none waits for the host.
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
  const std::int64_t pieces = (logits.columns - 1) / PenaltyArguments::kPieceSize + 1;
  const LaunchShape shape{submission.blocks_for(logits.rows * pieces, 1), kMostThreads, 1,
                          kExchangeBytes + kMostThreads * kPackBytes};
  const PenaltyArguments arguments{logits,
                                   problem.steps,
                                   submission.translate_rows(problem.bias),
                                   submission.translate(problem.history),
                                   problem.history_length,
                                   option(problem.repetition),
                                   option(problem.frequency),
                                   option(problem.presence),
                                   submission.translate(problem.bitmask),
                                   problem.bitmask_words,
                                   problem.faults};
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
  const bool is_filter = problem.kind == core::SelectionKind::kFilter;
  const bool is_top = core::is_top(problem.kind);
  core::Problem rows(problem.rows, problem.classes, problem.is_double);
  rows.inputs[0] = problem.logits;
  if (is_filter) rows.output = problem.values;
  const Plan plan = plan_selection(rows, submission.limits());
  SelectionArguments arguments{};
  submission.translate(rows, arguments);
  // With cuts that do not depend on its address, a row has the same sums anywhere in a batch.
  if (!is_filter) arguments.inputs[0].is_skewed = !has_aligned_rows(problem.logits);
  arguments.geometry = plan.geometry;
  arguments.kind = problem.kind;
  arguments.bins = plan.geometry.mailbox + 2 * plan.geometry.mailbox_bytes;
  arguments.temperature = option(problem.temperature);
  arguments.top_k = option(problem.top_k);
  arguments.top_p = option(problem.top_p);
  arguments.min_p = option(problem.min_p);
  arguments.seed = option(problem.seed);
  arguments.offset = option(problem.offset);
  arguments.shares_seed = problem.shares_seed;
  arguments.min_keep = problem.min_keep;
  arguments.results = {problem.rows, problem.picks, submission.translate_rows(problem.values),
                       submission.translate_rows(problem.tokens),
                       is_top ? submission.scratch<Picked>(problem.rows * problem.picks) : nullptr};
  arguments.fault = &runtime().label_fault(stream.device);
  arguments.earlier_faults = problem.earlier_faults;
  submission.launch_tasks(runtime().held_row_kernels(element_type(rows)).select(arguments), plan,
                          problem.rows, arguments);
  if (!is_top || problem.picks == 0) return;
  submission.launch(
      runtime().small_kernel(SmallKernel::kOrderPicks),
      {submission.blocks_for(problem.rows * problem.picks, kMostThreads), kMostThreads},
      &arguments.results);
}

}  // namespace softlane::cuda
