// A selection that scores only the classes that can matter.
//
// Somewhat more than k classes with the largest bounds are scored first. Their k-th largest logit
// is a floor for the k-th largest of all, and only a class whose bound reaches it is a *candidate*.
// The selection runs on the candidates' logits, which have the bits that the full product gives
// them.
#pragma once

#include "core/penalties.h"
#include "core/problem.h"
#include "cpu/screen.h"

namespace softlane::cpu {

struct ScreenedProblem {
  /// The full product. Its result is scratch memory, whose rows have room for Screen::padded().
  const core::ProductProblem& product;
  /// On that result.
  const core::PenaltyProblem& penalties;
  const core::SelectionProblem& selection;
};

enum class Screening : std::uint8_t {
  kDone,
  /// The call needs the full product, and nothing has been written.
  kUnsuited,
  /// The same, after a scan that has left too many candidates.
  kWasted,
};

Screening select_screened(const Screen& screen, const ScreenedProblem& problem,
                          const Context& context);

}  // namespace softlane::cpu
