// The steps, penalties and masks of a PenaltyProblem, for screening's bounds and candidates.
#pragma once

#include <span>

#include "core/penalties.h"
#include "softlane/context.h"

namespace softlane::cpu {

/// As run() does, for a problem whose logits are upper bounds.
void penalize_bounds(const core::PenaltyProblem& problem, const Context& context);

/// For the logits of some classes of a row, after the problem has passed the function above.
void penalize_classes(const core::PenaltyProblem& problem, std::int64_t row,
                      std::span<const std::int64_t> classes, float* logits, const Context& context);

}  // namespace softlane::cpu
