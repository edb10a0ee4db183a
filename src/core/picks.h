// The log-probabilities of a few classes of each row, which are its *picks*, and their gradient.
//
// The cross-entropy's kernels find a row's statistics, and the gradient of the classes that are not
// picked. What is left takes a few numbers for each row. `Io` is as in tokens.h, and also has
// read_element(matrix, row, column) and write_element(matrix, row, column, x).
#pragma once

#include "core/product.h"
#include "core/tokens.h"

namespace softlane::core {

/// The entries [first, first + logits.rows) of a table.
struct PicksProblem {
  enum class Step : std::uint8_t {
    /// Writes the table's values. A class of another shard gets 0.
    kRead,
    /// Mends the picks' places in `logits`, which has become the gradient of a cross-entropy.
    kWriteGradient,
  };

  Step step;
  StridedMatrix logits;
  TokenTable table;
  std::int64_t first;
  std::int64_t picks;
  std::int64_t first_class;
  Scaling scaling;
  /// For a gradient: the picks' logits, which the first step leaves for the second.
  double* picked;
};

template <class Real, class Io>
SOFTLANE_INLINE void take_picks(const PicksProblem& problem, std::int64_t row, Io& io) {
  const TokenTable& table = problem.table;
  const std::int64_t entry = problem.first + row;
  // In the precision of the kernels, so that the largest logit is their maximum.
  const Scaler<Real> scaler(problem.scaling);
  const double max = load_result(io, table, table.statistics, 2 * entry);
  const DoubleWord<double> rest =
      double_word(load_result(io, table, table.statistics, 2 * entry + 1));
  const auto for_each_own = [&](auto f) {
    for (std::int64_t k = 0; k < problem.picks; ++k) {
      const std::int64_t column =
          io.load(table.picks + entry * problem.picks + k) - problem.first_class;
      f(k, column >= 0 && column < problem.logits.columns ? column : -1);
    }
  };

  if (problem.step == PicksProblem::Step::kRead) {
    const double log_sum = rounded(log1p_double_word(rest));
    return for_each_own([&](std::int64_t k, std::int64_t column) {
      const double z =
          column < 0 ? 0 : scaler(static_cast<Real>(io.read_element(problem.logits, row, column)));
      if (problem.picked != nullptr) io.store(problem.picked + row * problem.picks + k, z);
      const double logprob = column < 0 ? 0 : (z > max ? 0 : z - max) - log_sum;
      io.store(reinterpret_cast<Real*>(table.values) + entry * problem.picks + k,
               static_cast<Real>(logprob));
    });
  }

  // A class may be picked twice. NaN marks the places that no pick has written to.
  for_each_own([&](std::int64_t /*k*/, std::int64_t column) {
    if (column >= 0) io.write_element(problem.logits, row, column, not_a_number<double>());
  });
  const double total = -io.load(table.upstream + entry);
  for_each_own([&](std::int64_t k, std::int64_t column) {
    if (column < 0) return;
    const double z = io.load(problem.picked + row * problem.picks + k);
    const double own = io.load(table.pick_upstream + entry * problem.picks + k);
    const DoubleWord<double> p = exp_of_difference(z > max ? max : z, max) / (rest + 1.0);
    const double before = io.read_element(problem.logits, row, column);
    const bool is_first = !equal(before, before);
    double gradient =
        problem.scaling.scale * (is_first ? rounded(p * double_word(-total) + own) : own);
    if (scaler.is_capped()) gradient *= scaler.through_cap(Real{1}, static_cast<Real>(z));
    io.write_element(problem.logits, row, column, is_first ? gradient : before + gradient);
  });
}

}  // namespace softlane::core
