// The heads by their textbook formulas, in long double.
#pragma once

#include <vector>

#include "softlane/ops.h"
#include "support/array.h"

namespace softlane::test {

enum class HeadKind { kLoss, kScores, kPicks, kDivergence };

/// A call of a head on logits. An array that is empty is left out.
struct HeadProblem {
  HeadKind kind;
  std::int64_t tokens;
  std::int64_t classes;
  std::int64_t picks = 1;
  std::vector<long double> logits = {};
  std::vector<long double> teacher = {};
  /// A negative one is ignored.
  Values labels = {};
  Values class_weight = {};
  Values sample_weight = {};
  /// One for each value, whether or not they are reduced.
  Values upstream = {};
  Values entropy_upstream = {};
  ops::Reduction reduction = ops::Reduction::kNone;
  double smoothing = 0;
  double z_loss = 0;
  std::optional<double> softcap = std::nullopt;
  double temperature = 1;

  bool counts(std::int64_t token) const;
};

struct HeadOutcome {
  /// The loss, or the losses or log-probabilities.
  Values values;
  Values entropy;
  Values correct;
  Values mean_logit;
  /// The logits' gradient, and the sum of the sizes of each one's terms.
  std::vector<long double> gradient;
  std::vector<long double> gradient_size;
};

HeadOutcome textbook_head(const HeadProblem& problem);

}  // namespace softlane::test
