#include "cuda/launch.h"

#include "cuda/backend.h"

namespace softlane::cuda {

Launch::Launch(const core::Problem& problem, Accuracy accuracy, Stream stream)
    : Submission(stream),
      problem_(problem),
      element_(element_type(problem)),
      kernels_(runtime().kernels(problem.op, element_, accuracy)) {
  if (problem.rows == 0) return;
  plan_ = make_plan(problem, kernels_, limits());
  arguments_.geometry = plan_.geometry;
  translate(problem, arguments_);
  const core::LoadStep& load = problem.load;
  arguments_.load = {load.changes_values(), core::Scaler<float>(load.scaling),
                     core::Scaler<double>(load.scaling),
                     // An addend is read in its own dtype, whatever that of the logits.
                     translate(load.addend, problem, load.addend.dtype), load.is_causal,
                     translate(load.positions)};
  arguments_.row_output = translate(problem.row_output);
  arguments_.row_sign = translate(problem.row_sign);
  if (plan_.geometry.parts > 1 && kernels_.traits.sums > 0) {
    arguments_.part_statistics =
        scratch(problem.rows * plan_.geometry.parts * kernels_.statistics_bytes);
  }
}

Kernel Launch::walk_kernel() {
  const WalkKernels& kernels =
      plan_.tier == Tier::kRegisters ? kernels_.in_registers : kernels_.in_shared_memory;
  const Kernel lean = kernels.find_lean != nullptr ? kernels.find_lean(arguments_) : nullptr;
  return lean != nullptr ? lean : kernels.general;
}

void Launch::take_steps(Kernel kernel, const Plan& plan, Steps steps, std::int64_t tasks) {
  arguments_.steps = steps;
  launch_tasks(kernel, plan, tasks, arguments_);
}

void Launch::walk() {
  if (problem_.rows == 0) return;
  const Kernel kernel = walk_kernel();
  const std::int64_t tasks = problem_.rows * plan_.geometry.parts;
  if (arguments_.part_statistics == nullptr) return take_steps(kernel, plan_, Steps::kAll, tasks);

  take_steps(kernel, plan_, Steps::kReduce, tasks);
  take_steps(kernels_.join_parts, join_plan(plan_), Steps::kAll, problem_.rows);
  Plan last = plan_;
  if (problem_.output.data == nullptr) {
    // With nothing to store, one part finishes the row.
    last.geometry.slices *= std::exchange(last.geometry.parts, 1);
  }
  take_steps(kernel, last, Steps::kFinish, problem_.rows * last.geometry.parts);
}

void run(const core::Problem& problem, Stream stream) {
  Launch launch(problem, Accuracy::kFast, stream);
  if (problem.classes > 0 || core::is_logsumexp(problem.op)) launch.walk();
}

}  // namespace softlane::cuda
