// Hands a checked call to the back end of its device.
#pragma once

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "ops/self_check.h"

namespace softlane::ops {

template <class Problem>
constexpr Family family_of() {
  if (std::is_same_v<Problem, core::Problem>) return Family::kSoftmax;
  if (std::is_same_v<Problem, core::MergeProblem>) return Family::kLoss;
  if (std::is_same_v<Problem, core::DistillationProblem>) return Family::kDistillation;
  if (std::is_same_v<Problem, core::CopyProblem>) return Family::kNone;
  const bool samples = std::is_same_v<Problem, core::SelectionProblem> ||
                       std::is_same_v<Problem, core::PenaltyProblem>;
  return samples ? Family::kSampling : Family::kHead;
}

template <class Problem>
void dispatch(const Problem& problem, Device device, const Context& context) {
  if (device.type == DeviceType::kCuda) {
    cuda::run(problem, gpu_stream(device, context, family_of<Problem>()));
  } else {
    cpu::run(problem, context);
  }
}

}  // namespace softlane::ops
