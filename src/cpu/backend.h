// Runs checked calls on the CPU.
#pragma once

#include "core/penalties.h"
#include "core/picks.h"
#include "core/problem.h"
#include "softlane/context.h"

namespace softlane::cpu {

void run(const core::Problem& problem, const Context& context);

void run(const core::MergeProblem& merge, const Context& context);

void run(const core::DistillationProblem& problem, const Context& context);

void run(const core::ProductProblem& problem, const Context& context);

void run(const core::CopyProblem& problem, const Context& context);

void run(const core::TokenProblem<core::Line>& problem, const Context& context);

void run(const core::PicksProblem& problem, const Context& context);

/// Throws for a bad option or history.
void run(const core::PenaltyProblem& problem, const Context& context);

/// Throws ValueError for a bad row, with nothing written.
void run(const core::SelectionProblem& problem, const Context& context);

/// Returns false, with nothing written, if a label is neither a class nor ignored.
[[nodiscard]] bool run_loss(const core::Problem& problem, const core::LossProblem& loss,
                            const Context& context);

}  // namespace softlane::cpu
