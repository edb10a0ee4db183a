// Every op and option on every plan of the CPU. Lowered thresholds let small inputs reach the plans
// that are meant for large ones.
#pragma once

#include <vector>

#include "cpu/tuning.h"
#include "support/case.h"

namespace softlane::test {

/// Puts thresholds in force for as long as it lives.
class WithThresholds {
 public:
  explicit WithThresholds(const cpu::tuning::Thresholds& own) { cpu::tuning::thresholds = own; }
  WithThresholds(const WithThresholds&) = delete;
  WithThresholds& operator=(const WithThresholds&) = delete;
  ~WithThresholds() { cpu::tuning::thresholds = {}; }
};

/// Each prefetches or not, streams or not, keeps rows or not, and splits them or not.
std::vector<cpu::tuning::Thresholds> lowered_thresholds();

/// A case for each geometry, with and without buffers and blocks.
std::vector<Case> cases_for_sweep(const Case& base);

void holds_on_every_plan(const Case& base);

}  // namespace softlane::test
