// When a few very long rows are split over several blocks, this kernel merges the parts'
// statistics. It runs between the walk that reduces and the walk that stores.
#pragma once

#include "cuda/kernels/team.h"

namespace softlane::cuda {

/// Merges the statistics of each split row's parts into those of its first, in a fixed order.
/// A team is at most a warp, and at most as many threads as there are parts.
template <class Op, class RowValues>
struct JoinParts {
  using Arguments = WalkArguments;
  using Stats = typename Op::Stats;
  static constexpr int kBlocksPerMultiprocessor = 1;

  SOFTLANE_INLINE static void run(const Arguments& a) {
    const Team team(a.geometry.team, 1);
    const Op op = RowValues::template make<Op>(a);
    const auto merge = [&](Stats& stats, const Stats& other) { stats = op.merge(stats, other); };
    const std::int64_t row = a.first_task + team.number();
    const bool exists = row < a.rows;
    auto* const parts = reinterpret_cast<Stats*>(a.part_statistics) + row;
    Stats stats{};
    if (exists) stats = device::load_global<Stats>(parts + team.rank() * a.rows);
    SOFTLANE_NO_UNROLL
    for (int part = team.rank() + team.threads(); exists && part < a.geometry.parts;
         part += team.threads()) {
      merge(stats, device::load_global<Stats>(parts + part * a.rows));
    }
    Team::reduce_lanes(stats, team.threads(), merge);
    if (exists && team.is_leader()) device::store_global(parts, stats);
  }
};

}  // namespace softlane::cuda
