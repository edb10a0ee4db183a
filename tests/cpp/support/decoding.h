// The clauses on penalties and masks, and on a DecodingHead.
#pragma once

#include "support/case.h"

namespace softlane::test {

/// Holds them to the contract's words, in float64.
void penalizes_random_cases(const Case& base);

/// Holds a head's logits to float64, and its selections to the plain functions on those logits.
void decodes_random_cases(const Case& base);

}  // namespace softlane::test
