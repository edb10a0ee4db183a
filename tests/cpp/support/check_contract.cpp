// Checks the contract without a test framework: all of it, or the clauses whose names contain one
// of the arguments. With SOFTLANE_TEST_DEVICE=cuda it runs on the GPUs.
#include <algorithm>
#include <iostream>

#include "support/clauses.h"

int main(int count, char** arguments) {
  int passed = 0;
  int failed = 0;
  for (const softlane::test::Clause& clause : softlane::test::contract_clauses()) {
    const auto is_named = [&](const char* part) {
      return clause.name.find(part) != std::string::npos;
    };
    if (count > 1 && std::none_of(arguments + 1, arguments + count, is_named)) continue;
    try {
      clause.check();
      ++passed;
    } catch (const std::exception& error) {
      std::cout << "FAILED " << clause.name << ": " << error.what() << '\n' << std::flush;
      ++failed;
    }
  }
  std::cout << passed << " clauses passed, " << failed << " failed\n";
  return failed == 0 && passed > 0 ? 0 : 1;
}
