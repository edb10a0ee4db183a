#include "cpu/launch.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/os.h"
#include "cpu/backend.h"
#include "cpu/float_mode.h"
#include "cpu/isa.h"
#include "cpu/row_values.h"
#include "cpu/threads.h"
#include "cpu/tuning.h"

namespace softlane::cpu {

namespace {
thread_local bool thread_is_in_call = false;

Precision precision_of(const core::Problem& problem) {
  if (problem.is_double) return Precision::kDouble;
  const bool are_halves = problem.output.data != nullptr && size_of(problem.output.dtype) == 2 &&
                          size_of(problem.inputs[0].dtype) == 2;
  return are_halves ? Precision::kHalf : Precision::kFloat;
}

}  // namespace

ThreadWorkspace::ThreadWorkspace() : is_nested_(std::exchange(thread_is_in_call, true)) {}

ThreadWorkspace::~ThreadWorkspace() { thread_is_in_call = is_nested_; }

Workspace& ThreadWorkspace::get() {
  thread_local Workspace workspace;
  return is_nested_ ? stand_in_ : workspace;
}

Launch::Launch(const core::Problem& problem, const Context& context, std::size_t extra_bytes)
    : problem_(problem),
      threads_(threads_of(context)),
      kernel_(active_kernels().find(problem.op, precision_of(problem))) {
  if (problem.rows > 0 && problem.classes > 0) {
    plan_ = make_plan(problem, kernel_.traits,
                      {active_kernels().register_bytes, std::max(threads_.size(), 1),
                       tuning::thresholds.has_slow_misses.value_or(os::processor().has_slow_misses),
                       active_kernels().is_minimal, os::processor().has_slow_l2});
  }
  const std::size_t worker_bytes = plan_.workers * plan_.worker_bytes();
  const std::size_t statistics_bytes =
      plan_.split_rows ? kernel_.statistics_bytes * plan_.shared_blocks : 0;
  // All of it comes from the calling thread, so running out shows before anything is written.
  Workspace& workspace = context.workspace != nullptr ? *context.workspace : own_workspace_.get();
  scratch_ = workspace.reserve(worker_bytes + statistics_bytes + extra_bytes);
  block_statistics_ = scratch_ + worker_bytes;
  extra_ = block_statistics_ + statistics_bytes;
}

void Launch::run(const LossJob* loss) const {
  if (plan_.tiles > 0) kernel_.run({problem_, plan_, threads_, scratch_, block_statistics_, loss});
}

void run(const core::Problem& problem, const Context& context) {
  const Launch launch(problem, context);
  const KernelFloatMode mode;
  launch.run();
  if (problem.classes == 0 && core::is_logsumexp(problem.op)) {
    for (std::int64_t row = 0; row < problem.rows; ++row) {
      write_if_wanted(problem.row_output, row, -std::numeric_limits<double>::infinity());
      write_if_wanted(problem.row_sign, row, 0);
    }
  }
}

}  // namespace softlane::cpu
