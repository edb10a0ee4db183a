// Cases drawn at random, over shapes, layouts, dtypes, values, threads and options.
#pragma once

#include "support/case.h"

namespace softlane::test {

/// For the op and the dtype of `base`. SOFTLANE_RANDOM_CASES sets how many, and
/// SOFTLANE_RANDOM_SEED which.
void holds_for_random_cases(const Case& base);

/// SOFTLANE_RANDOM_CASES, or else `usual`.
int random_case_count(int usual);

}  // namespace softlane::test
