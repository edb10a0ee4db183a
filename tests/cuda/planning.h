// The plan that a dense array gets, without any memory behind it.
#pragma once

#include "cuda/devices.h"
#include "cuda/plan.h"

namespace softlane::test {

/// The classes are dim 1.
inline cuda::Plan plan_for(core::OpKind op, DType dtype, const Dims& shape,
                           const cuda::Limits& limits,
                           cuda::Accuracy accuracy = cuda::Accuracy::kFast) {
  alignas(cuda::kPackBytes) static const char kAligned = 0;
  const View view(&kAligned, dtype, shape);
  const cuda::OpKernels kernels = cuda::runtime().kernels(op, dtype, accuracy);
  const core::OpTraits& traits = kernels.traits;
  const core::Folding folding(view, 1U << 1U);
  core::Problem problem(op, folding, dtype == DType::kFloat64);
  for (int i = 0; i < traits.inputs; ++i) folding.fold(view, problem.inputs[i]);
  if (traits.stores) folding.fold(view, problem.output);
  return cuda::make_plan(problem, kernels, limits);
}

}  // namespace softlane::test
