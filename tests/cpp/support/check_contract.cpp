// Checks the contract without a test framework: all of it, or the clauses whose names contain one
// of the arguments. With SOFTLANE_TEST_DEVICE=cuda it runs on the GPUs. With --list before the
// arguments it prints the clauses' names instead, so that a script can deal them out to processes.
#include <algorithm>
#include <iostream>
#include <span>
#include <string_view>

#include "softlane/cuda.h"
#include "support/clauses.h"

int main(int count, char** arguments) {
  if (softlane::test::tests_run_on_gpu() && !softlane::cuda::is_available()) {
    std::cerr << "There is no usable GPU: " << softlane::cuda::status() << '\n';
    return 1;
  }
  const bool lists = count > 1 && std::string_view(arguments[1]) == "--list";
  const auto parts = std::span(arguments, count).subspan(lists ? 2 : 1);
  int passed = 0;
  int failed = 0;
  for (const softlane::test::Clause& clause : softlane::test::contract_clauses()) {
    const auto is_named = [&](const char* part) {
      return clause.name.find(part) != std::string::npos;
    };
    if (!parts.empty() && std::none_of(parts.begin(), parts.end(), is_named)) continue;
    try {
      if (!lists) clause.check();
      std::cout << (lists ? "" : "passed ") + clause.name + '\n' << std::flush;
      ++passed;
    } catch (const std::exception& error) {
      std::cout << "FAILED " + clause.name + ": " + error.what() + '\n' << std::flush;
      ++failed;
    }
  }
  if (!lists) std::cout << passed << " clauses passed, " << failed << " failed\n";
  return failed == 0 && passed > 0 ? 0 : 1;
}
