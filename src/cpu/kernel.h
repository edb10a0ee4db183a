// What the code compiled for one instruction set offers to the rest of the back end.
#pragma once

#include <cstddef>

#include "core/convert.h"
#include "core/loss_sum.h"
#include "core/problem.h"
#include "cpu/plan.h"
#include "cpu/product_plan.h"
#include "softlane/context.h"

namespace softlane::cpu {

/// A loss's arguments, made ready for the kernels.
struct LossJob {
  const core::LossProblem& problem;
  /// With none, a value that no checked label has.
  std::int64_t ignore_index;
  /// The weights of the classes. It is null if there are none, or if too few are needed to repay
  /// it.
  const double* class_weight;
  /// The same in the compute type and padded by a register, if the inner loop needs them.
  const void* padded_class_weight;
  core::DoubleWord<double> total_weight;
  /// What the losses are divided by. If it is 0, no row counts.
  core::DoubleWord<double> divisor;
  /// Whether any row may be ignored.
  bool may_skip_rows;
  /// The sum of the losses in each share.
  core::LossSum* share_sums;
};

struct Job {
  const core::Problem& problem;
  const Plan& plan;
  ThreadPool& threads;
  /// plan.worker_bytes() for each worker.
  std::byte* scratch;
  /// With plan.split_rows, Kernel::statistics_bytes for each of plan.shared_blocks.
  std::byte* block_statistics;
  const LossJob* loss;
};

/// kHalf computes in float32, for logits and results in half precision.
enum class Precision { kHalf, kFloat, kDouble };

/// One op in one precision.
struct Kernel {
  core::OpTraits traits;
  std::size_t statistics_bytes;
  void (*run)(const Job& job);
};

/// A class that has been selected, with its log-probability. A filter has its threshold in `logit`.
struct Pick {
  std::int64_t token;
  double logit;
  double logprob;
};

/// One row of a SelectionProblem.
struct SelectionJob {
  const core::SelectionProblem& problem;
  std::int64_t row;
  core::Filters filters;
  double uniform;
  /// Three times padded_classes() in the compute type, aligned to a cache line.
  std::byte* scratch;
  /// The row's picks, in no order. A filter has one.
  Pick* picks;
};

/// The elements of each of a row's three arrays of scratch: its logits, and the candidates' logits
/// and terms. Whole registers may be stored past the last.
constexpr std::int64_t padded_classes(std::int64_t classes) { return (classes | 63) + 1 + 64; }

struct SelectionKernels {
  /// Fills in the picks. Returns false if the row's logits are not fit to be sampled.
  bool (*select)(const SelectionJob& job);
  /// Writes a row of filter_logits, from the pick that select() has left.
  void (*write_filtered)(const SelectionJob& job);
};

/// Rows of a DistillationProblem: one, or up to kDistilledTile if they have few classes.
struct DistillationJob {
  const core::DistillationProblem& problem;
  std::int64_t first_row;
  int rows;
  /// A row that has no weight gets zeros, whatever its logits are.
  const double* weight;
  const double* upstream;
  /// As in a SelectionJob, for the classes of kDistilledTile rows if they are few.
  std::byte* scratch;
  core::DistilledRow* results;
};

inline constexpr int kDistilledTile = 64;

/// What the stage before has found for a row.
SOFTLANE_INLINE core::DistillationSummary earlier_summary(const core::DistillationProblem& problem,
                                                          std::int64_t row) {
  using Summary = core::DistillationSummary;
  return core::joined(problem.settings, [&](std::int64_t shard) SOFTLANE_INLINE_LAMBDA {
    return core::load_unaligned<Summary>(problem.summaries +
                                         (shard * problem.rows + row) * sizeof(Summary));
  });
}

struct KernelSet {
  int register_bytes;
  /// See Machine.
  bool is_minimal;
  Kernel (*find)(core::OpKind op, Precision precision);
  SelectionKernels (*selection)(bool is_double);
  void (*distill_row)(const DistillationJob& job);
  void (*distill_tile)(const DistillationJob& job);
  const ProductKernels* products;
};

}  // namespace softlane::cpu
