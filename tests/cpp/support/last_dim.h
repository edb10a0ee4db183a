// The clauses on sampling and on distillation, whose classes are the last dim.
#pragma once

#include "support/case.h"

namespace softlane::test {

/// Holds the three selections to a reference that sorts.
void samples_random_cases(const Case& base);

/// Holds the loss, its gradient and the entropy to their textbook formulas, in every stage.
void distills_random_cases(const Case& base);

}  // namespace softlane::test
