// Hands the rows of a distillation loss to threads, and adds their losses up in order.
#include "core/convert.h"
#include "cpu/backend.h"
#include "cpu/float_mode.h"
#include "cpu/isa.h"
#include "cpu/row_values.h"
#include "cpu/whole_rows.h"

namespace softlane::cpu {
namespace {

[[gnu::noinline]] void distill_rows(const core::DistillationProblem& problem, const WholeRows& rows,
                                    const KernelSet& kernels) {
  core::DoubleWord<double> divisor = core::double_word(1.0);
  if (problem.is_mean) {
    core::LossSum weights;
    for (std::int64_t row = 0; row < problem.rows; ++row) {
      weights.add(core::double_word(value_or(problem.sample_weight, row, 1)));
    }
    divisor = core::mean_divisor(weights.total(), 1);
  }
  auto* const losses = rows.results<double>();
  rows.for_each([&](std::int64_t row, std::byte* scratch) {
    const double weight = divisor.hi == 0 ? 0 : value_or(problem.sample_weight, row, 1);
    const double upstream = value_or(problem.grad_output, row, problem.scalar_grad_output);
    const core::DistilledRow result =
        kernels.distill({problem, row, weight == 0, upstream * weight / divisor.hi, scratch});
    losses[row] = weight * result.loss;
    write_if_wanted(problem.row_loss, row, losses[row]);
    write_if_wanted(problem.entropy, row, result.entropy);
    if (problem.summary == nullptr) return;
    core::store_unaligned(problem.summary + row * sizeof(result.summary), result.summary);
  });
  core::LossSum sum;
  for (std::int64_t row = 0; row < problem.rows; ++row) sum.add(core::double_word(losses[row]));
  write_if_wanted(problem.reduced_loss, 0,
                  core::reduced_loss(sum, divisor, core::not_a_number<double>()));
}

}  // namespace

void run(const core::DistillationProblem& problem, const Context& context) {
  const WholeRows rows(problem.rows, problem.classes, problem.is_double, sizeof(double), context);
  const KernelSet& kernels = active_kernels();
  const KernelFloatMode mode;
  distill_rows(problem, rows, kernels);
}

}  // namespace softlane::cpu
