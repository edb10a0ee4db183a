// Takes the place of contract.cpp for scripts/other_commit.py. It prints a hash of each case's
// results rather than checking them. It is compiled with the tests of other commits too, so it uses
// nothing but case.h.
#include <bit>
#include <cmath>
#include <iostream>

#include "support/case.h"

namespace softlane::test {
namespace {

/// FNV-1a over whole numbers, with a rotation that lets their high bits reach the low ones.
std::uint64_t hash_of(std::initializer_list<const Values*> arrays) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const Values* values : arrays) {
    for (const double x : *values) {
      const std::uint64_t bits = std::isnan(x) ? 1 : std::bit_cast<std::uint64_t>(x);
      hash = std::rotl((hash ^ bits) * 0x100000001b3, 29);
    }
  }
  return hash;
}

}  // namespace

double fast_exp_share(const Case& /*c*/) { return 0; }

void expect_results(const Case& c, const Inputs& inputs, const Outputs& outputs) {
  std::cout << "hash " << hash_of({&outputs.elements, &outputs.rows, &outputs.log_prob}) << ' ' << c
            << ", inputs " << hash_of({&inputs.first, &inputs.second}) << '\n';
}

void expect_contract(const Case& c) { expect_contract(c, make_inputs(c)); }

void expect_contract(const Case& c, Inputs inputs) {
  const Outputs outputs = run(c, inputs);
  expect_results(c, inputs, outputs);
}

}  // namespace softlane::test
