// Hands the rows of a distillation loss to threads, and adds their losses up in order.
#include <algorithm>
#include <array>
#include <memory>

#include "core/convert.h"
#include "cpu/backend.h"
#include "cpu/float_mode.h"
#include "cpu/isa.h"
#include "cpu/row_values.h"
#include "cpu/whole_rows.h"

namespace softlane::cpu {
namespace {

using Values = std::array<double, kDistilledTile>;

/// Elements of a line from `first` on, or `otherwise` if it has no data.
Values values_or(const core::Line& line, std::int64_t first, int count, double otherwise) {
  Values values;
  values.fill(otherwise);
  if (line.data != nullptr) read_doubles(line, first, count, values.data());
  return values;
}

core::DoubleWord<double> divisor_of(const core::DistillationProblem& problem) {
  if (!problem.is_mean) return core::double_word(1.0);
  if (problem.sample_weight.data == nullptr) {
    return core::double_word(static_cast<double>(problem.rows));
  }
  core::LossSum sum;
  for (std::int64_t first = 0; first < problem.rows; first += kDistilledTile) {
    const auto rows =
        static_cast<int>(std::min<std::int64_t>(kDistilledTile, problem.rows - first));
    const Values weights = values_or(problem.sample_weight, first, rows, 1);
    for (int i = 0; i < rows; ++i) sum.add(core::double_word(weights[i]));
  }
  return core::mean_divisor(sum.total(), 1);
}

[[gnu::noinline]] void distill_tiles(const core::DistillationProblem& problem,
                                     const WholeRows& tiles, int tile_rows) {
  const KernelSet& kernels = active_kernels();
  const core::DoubleWord<double> divisor = divisor_of(problem);
  auto* const losses = tiles.results<core::LossSum>();
  tiles.for_each([&](std::int64_t tile, std::byte* scratch) {
    const std::int64_t first = tile * tile_rows;
    const auto rows = static_cast<int>(std::min<std::int64_t>(tile_rows, problem.rows - first));
    Values weights = values_or(problem.sample_weight, first, rows, 1);
    if (divisor.hi == 0) weights.fill(0);
    Values upstream = values_or(problem.grad_output, first, rows, problem.scalar_grad_output);
    for (int i = 0; i < rows; ++i) upstream[i] = upstream[i] * weights[i] / divisor.hi;
    std::array<core::DistilledRow, kDistilledTile> results;
    (tile_rows > 1 ? kernels.distill_tile : kernels.distill_row)(
        {problem, first, rows, weights.data(), upstream.data(), scratch, results.data()});
    core::LossSum sum;
    for (int i = 0; i < rows; ++i) {
      const auto& [summary, loss, entropy] = results[i];
      const std::int64_t row = first + i;
      sum.add(core::double_word(weights[i] * loss));
      if (problem.row_loss.data != nullptr)
        write_if_wanted(problem.row_loss, row, weights[i] * loss);
      if (problem.entropy.data != nullptr) write_if_wanted(problem.entropy, row, entropy);
      if (problem.summary == nullptr) continue;
      core::store_unaligned(problem.summary + row * sizeof(summary), summary);
    }
    std::construct_at(losses + tile, sum);
  });
  core::LossSum sum;
  for (std::int64_t tile = 0; tile * tile_rows < problem.rows; ++tile) sum.add(losses[tile]);
  write_if_wanted(problem.reduced_loss, 0,
                  core::reduced_loss(sum, divisor, core::not_a_number<double>()));
}

}  // namespace

void run(const core::DistillationProblem& problem, const Context& context) {
  // By the classes alone, so that a row's bits do not depend on its batch.
  const bool are_few = problem.classes > 0 && problem.classes <= tuning::kFewDistilledClasses;
  const int tile_rows = are_few ? kDistilledTile : 1;
  const WholeRows tiles((problem.rows + tile_rows - 1) / tile_rows, problem.classes * tile_rows,
                        problem.is_double, sizeof(core::LossSum), context);
  const KernelFloatMode mode;
  distill_tiles(problem, tiles, tile_rows);
}

}  // namespace softlane::cpu
