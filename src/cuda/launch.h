// The launches of a row op.
#pragma once

#include "cuda/plan.h"
#include "cuda/submission.h"

namespace softlane::cuda {

class Launch : public Submission {
 public:
  Launch(const core::Problem& problem, Accuracy accuracy, Stream stream);

  WalkArguments& arguments() { return arguments_; }

  /// Queues the walk over all rows.
  void walk();

 private:
  Kernel walk_kernel();
  void take_steps(Kernel kernel, const Plan& plan, Steps steps, std::int64_t tasks);

  const core::Problem& problem_;
  DType element_;
  OpKernels kernels_;
  Plan plan_{};
  WalkArguments arguments_{};
};

}  // namespace softlane::cuda
