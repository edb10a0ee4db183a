// Queues checked calls on a GPU.
#pragma once

#include "core/penalties.h"
#include "core/picks.h"
#include "core/problem.h"
#include "cuda/runtime.h"

namespace softlane::cuda {

void run(const core::Problem& problem, Stream stream);

void run(const core::MergeProblem& merge, Stream stream);

void run(const core::DistillationProblem& problem, Stream stream);

void run(const core::CopyProblem& problem, Stream stream);

/// The step that scatters reports a bad label, as run_loss does.
void run(const core::TokenProblem<core::Line>& problem, Stream stream);

void run(const core::PicksProblem& problem, Stream stream);

void run(const core::PenaltyProblem& problem, Stream stream);

/// A bad row is reported later, as a bad label is.
void run(const core::SelectionProblem& problem, Stream stream);

/// Bad labels are reported later: see throw_if_label_was_bad(). A `grad_output` that has no data
/// is `scalar_grad_output`.
void run_loss(const core::Problem& problem, const core::LossProblem& loss,
              double scalar_grad_output, Stream stream);

}  // namespace softlane::cuda
