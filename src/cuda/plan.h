// Decides how a call is laid over a GPU's threads. Nothing here touches a device.
#pragma once

#include "core/problem.h"
#include "cuda/runtime.h"

namespace softlane::cuda {

/// Named for where a row is held.
enum class Tier {
  /// In the registers of part of a warp.
  kRegisters,
  /// In shared memory, by a block or by part of a warp.
  kBlock,
  /// In the shared memory of a cluster of blocks.
  kCluster,
  /// Nowhere: one block reads it slice by slice, and then again.
  kStreamed,
  /// The same, with several blocks to a row.
  kSplit,
  /// Each thread has a row, or part of one, and neighbouring threads have neighbouring rows.
  kRowPerLane,
};

struct Plan {
  Tier tier;
  Geometry geometry;
  int threads;
  int shared_bytes;
};

/// The type that the kernel holds elements in: the arrays' own, unless they differ.
DType element_type(const core::Problem& problem);

Access access_for(const core::Matrix& matrix, std::int64_t classes, DType element);

/// See Matrix::is_skewed.
bool is_skewed(const core::Matrix& matrix, const core::Problem& problem, DType element);

/// For one row or more.
Plan make_plan(const core::Problem& problem, const OpKernels& kernels, const Limits& limits);

/// `keeps` says whether the divergence's pass leaves values on the chip for the gradient's.
Plan plan_distillation(const core::Problem& problem, bool keeps, const Limits& limits);

/// Each row gets a block or a cluster. Without an output, its packs are to be cut at class 0.
Plan plan_selection(const core::Problem& problem, const Limits& limits);

/// Whether every row starts a pack.
bool has_aligned_rows(const core::Matrix& matrix);

/// The plan for joining the parts of split rows.
Plan join_plan(const Plan& walk);

/// Calls `f(first_task, shape)` for each grid that it takes to give every task a team.
template <class F>
void for_each_grid(const Plan& plan, std::int64_t tasks, const Limits& limits, F&& f) {
  const int cluster = plan.geometry.cluster;
  const int teams_per_block = plan.threads / plan.geometry.team;
  const std::int64_t most_tasks = limits.grid_blocks / cluster * teams_per_block;
  for (std::int64_t first = 0; first < tasks; first += most_tasks) {
    const std::int64_t count = std::min(most_tasks, tasks - first);
    const std::int64_t blocks = (count + teams_per_block - 1) / teams_per_block * cluster;
    f(first, LaunchShape{blocks, plan.threads, cluster, plan.shared_bytes});
  }
}

}  // namespace softlane::cuda
