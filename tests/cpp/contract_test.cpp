// Makes a test of each clause of the contract.
#include <gtest/gtest.h>

#include "support/clauses.h"

namespace softlane::test {
namespace {

class Contract : public testing::Test {
 public:
  explicit Contract(Clause clause) : clause_(std::move(clause)) {}
  void TestBody() override { clause_.check(); }

 private:
  Clause clause_;
};

const bool kAreRegistered = [] {
  for (const Clause& clause : contract_clauses()) {
    testing::RegisterTest("Contract", clause.name.c_str(), nullptr, nullptr, __FILE__, __LINE__,
                          [clause] { return new Contract(clause); });
  }
  return true;
}();

}  // namespace
}  // namespace softlane::test
