// The clauses on the head's products, and on the heads.
#pragma once

#include "support/case.h"

namespace softlane::test {

/// Holds the CPU's products to long double, and to the same bits on any number of threads.
void multiplies_at_every_remainder(const Case& base);

/// Holds the four heads' results and gradients to their textbook formulas.
void heads_hold_for_random_cases(const Case& base);

}  // namespace softlane::test
