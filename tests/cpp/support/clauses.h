// The contract as a list of checks. It needs no test framework, as a machine with a GPU may have
// none.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "support/case.h"

namespace softlane::test {

/// One behaviour of one op in one dtype.
struct Clause {
  std::string name;
  /// Throws Broken.
  std::function<void()> check;
};

std::vector<Clause> contract_clauses();

}  // namespace softlane::test
