// The clauses on sampling and on distillation, whose classes are the last dim.
#pragma once

#include "support/case.h"

namespace softlane::test {

/// Holds the three selections to a reference that sorts.
void samples_random_cases(const Case& base);

/// Holds the loss, its gradient and the entropy to their textbook formulas, in every stage.
void distills_random_cases(const Case& base);

/// The same two on rows that take a GPU's clusters, and on rows that it cannot hold.
void samples_in_every_tier(const Case& base);
void distills_in_every_tier(const Case& base);

}  // namespace softlane::test
