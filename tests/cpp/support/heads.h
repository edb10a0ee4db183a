// The clauses on what attention and the heads of language models add: masks, scales, soft caps,
// z-losses, entropies and shards.
#pragma once

#include "support/case.h"

namespace softlane::test {

/// For Op::kSoftmax.
void holds_with_masks(const Case& base);

/// For Op::kLogSumExp.
void holds_with_biases_and_factors(const Case& base);

/// For the losses.
void holds_with_extras(const Case& base);

/// Whichever of those the op has, on the case's own shape and layout.
void holds_with_every_option(const Case& c);

}  // namespace softlane::test
