#include "support/linear_reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace softlane::test {
namespace {

using Long = long double;

struct SeenRow {
  SeenRow(const Long* x, const HeadProblem& problem, std::optional<double> softcap) {
    for (std::int64_t c = 0; c < problem.classes; ++c) {
      const Long tanh = softcap ? std::tanh(x[c] / *softcap) : 0;
      z.push_back((softcap ? *softcap * tanh : x[c]) / problem.temperature);
      slope.push_back((1 - tanh * tanh) / problem.temperature);
      log_sum += std::exp(z.back());
    }
    log_sum = std::log(log_sum);
  }

  Long log_p(std::int64_t c) const { return z[c] - log_sum; }

  std::vector<Long> z;
  std::vector<Long> slope;
  Long log_sum = 0;
};

Long value_at(const Values& values, std::int64_t i, Long otherwise) {
  return values.empty() ? otherwise : values[i];
}

/// What a token counts for in a mean.
Long weight_of(const HeadProblem& problem, std::int64_t t) {
  const auto label = static_cast<std::int64_t>(value_at(problem.labels, t, 0));
  return value_at(problem.sample_weight, t, 1) * value_at(problem.class_weight, label, 1);
}

/// Every head's value is a constant minus sum(mass * log_p), but for a z-loss.
std::vector<Long> mass_of(const HeadProblem& problem, std::int64_t t, std::int64_t pick,
                          Long& constant) {
  std::vector<Long> mass(problem.classes);
  const Long weight = value_at(problem.sample_weight, t, 1);
  if (problem.kind == HeadKind::kDivergence) {
    const SeenRow teacher(&problem.teacher[t * problem.classes], problem, std::nullopt);
    for (std::int64_t c = 0; c < problem.classes; ++c) {
      mass[c] = weight * std::exp(teacher.log_p(c));
      constant += mass[c] * teacher.log_p(c);
    }
    return mass;
  }
  const auto label = static_cast<std::int64_t>(problem.labels[t * problem.picks + pick]);
  for (std::int64_t c = 0; label >= 0 && c < problem.classes; ++c) {
    const Long share = problem.smoothing / static_cast<Long>(problem.classes) +
                       (c == label ? 1 - problem.smoothing : 0);
    mass[c] = problem.kind == HeadKind::kLoss
                  ? weight * share * value_at(problem.class_weight, c, 1)
                  : -share;
  }
  return mass;
}

void add_token(const HeadProblem& problem, std::int64_t t, Long divisor, HeadOutcome& outcome) {
  const std::int64_t classes = problem.classes;
  const SeenRow row(&problem.logits[t * classes], problem, problem.softcap);
  const auto add = [&](std::int64_t c, Long term) {
    outcome.gradient[t * classes + c] += term * row.slope[c];
    outcome.gradient_size[t * classes + c] += std::abs(term) / problem.temperature;
  };
  for (std::int64_t pick = 0; pick < problem.picks; ++pick) {
    const Long z_weight = problem.z_loss == 0 ? 0 : problem.z_loss * weight_of(problem, t);
    Long value = z_weight * row.log_sum * row.log_sum;
    const std::vector<Long> mass = mass_of(problem, t, pick, value);
    const Long total = std::accumulate(mass.begin(), mass.end(), Long{0});
    const Long upstream = problem.upstream[t * problem.picks + pick] / divisor;
    for (std::int64_t c = 0; c < classes; ++c) {
      value -= mass[c] * row.log_p(c);
      add(c, upstream * total * std::exp(row.log_p(c)));
      add(c, upstream * 2 * z_weight * row.log_sum * std::exp(row.log_p(c)));
      add(c, -upstream * mass[c]);
    }
    outcome.values[t * problem.picks + pick] = static_cast<double>(value);
  }
  Long entropy = 0;
  for (std::int64_t c = 0; c < classes; ++c) entropy -= std::exp(row.log_p(c)) * row.log_p(c);
  for (std::int64_t c = 0; c < classes; ++c) {
    const Long factor = -value_at(problem.entropy_upstream, t, 0) * std::exp(row.log_p(c));
    add(c, factor * row.log_p(c));
    add(c, factor * entropy);
  }
  outcome.entropy[t] = static_cast<double>(entropy);
  const auto best =
      static_cast<double>(std::max_element(row.z.begin(), row.z.end()) - row.z.begin());
  outcome.correct[t] = problem.kind == HeadKind::kScores && problem.labels[t] == best ? 1 : 0;
  outcome.mean_logit[t] =
      static_cast<double>(std::accumulate(row.z.begin(), row.z.end(), Long{0}) / classes);
}

}  // namespace

bool HeadProblem::counts(std::int64_t token) const {
  const auto is_class = [](double label) { return label >= 0; };
  const bool has_label =
      kind == HeadKind::kDivergence ||
      std::any_of(labels.begin() + token * picks, labels.begin() + (token + 1) * picks, is_class);
  return has_label && value_at(sample_weight, token, 1) != 0;
}

HeadOutcome textbook_head(const HeadProblem& problem) {
  const Values zeros(problem.tokens);
  const std::vector<Long> none(problem.logits.size());
  HeadOutcome outcome{Values(problem.tokens * problem.picks), zeros, zeros, zeros, none, none};
  const bool is_mean = problem.reduction == ops::Reduction::kMean;
  Long divisor = is_mean ? 0 : 1;
  for (std::int64_t t = 0; is_mean && t < problem.tokens; ++t)
    divisor += problem.counts(t) ? weight_of(problem, t) : 0;
  for (std::int64_t t = 0; t < problem.tokens; ++t) {
    if (problem.counts(t)) add_token(problem, t, divisor, outcome);
  }
  if (problem.reduction != ops::Reduction::kNone) {
    outcome.values = {static_cast<double>(
        std::accumulate(outcome.values.begin(), outcome.values.end(), Long{0}) / divisor)};
  }
  return outcome;
}

}  // namespace softlane::test
