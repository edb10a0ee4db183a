// What the code compiled for one instruction set offers to the rest of the back end.
#pragma once

#include <cstddef>

#include "core/loss_sum.h"
#include "core/problem.h"
#include "cpu/plan.h"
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
  /// With plan.split_rows, Kernel::statistics_bytes for each of tuning::kSharedBlocks.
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

struct KernelSet {
  int register_bytes;
  /// See Machine.
  bool is_minimal;
  Kernel (*find)(core::OpKind op, Precision precision);
};

}  // namespace softlane::cpu
