// The contract on as many rows as it takes to fill the card that is present.
#pragma once

#include "support/case.h"

namespace softlane::test {

void holds_with_the_card_full(const Case& base);

}  // namespace softlane::test
