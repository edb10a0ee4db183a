#include "cuda/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>

#include "cuda/tuning.h"

namespace softlane::cuda {
namespace {

using core::Problem;
using std::int64_t;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// The least power of two that is `wanted` or more, but at most `most`.
int power_of_two(int64_t wanted, int most) {
  return static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(std::clamp<int64_t>(wanted, 1, most))));
}

/// Whether `f(matrix)` holds for each array that has one element per logit.
template <class F>
bool all_matrices(const Problem& problem, F f) {
  const auto holds = [&](const core::Matrix& matrix) {
    return matrix.data == nullptr || f(matrix);
  };
  return holds(problem.inputs[0]) && holds(problem.inputs[1]) && holds(problem.output);
}

int64_t address_of(const core::Matrix& matrix) {
  return static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(matrix.data));
}

/// A number that a power of two divides only if it divides the address of every row.
int64_t row_alignment(const core::Matrix& matrix) {
  int64_t bits = address_of(matrix);
  for (int d = 0; d < matrix.rows.dims(); ++d) bits |= matrix.rows.dim(d).stride;
  return bits;
}

/// Whether each row of `a` starts as far into a pack as the same row of `b`.
bool start_alike(const core::Matrix& a, const core::Matrix& b) {
  int64_t difference = address_of(a) - address_of(b);
  // The two have the same dims, but may have joined different ones.
  for (const core::Axis* axis : {&a.rows, &b.rows}) {
    int64_t step = 1;
    for (int d = 0; d < axis->dims() && axis->dim(d).size > 1; step *= axis->dim(d++).size) {
      difference |= a.rows.offset(step) - b.rows.offset(step);
    }
  }
  return difference % kPackBytes == 0;
}

/// See Geometry::is_staged. A positive scale changes neither which entry is the largest nor the
/// padding of -inf, so halves can stay halves under it.
bool is_staged(const core::LoadStep& load, DType element) {
  const auto scale = static_cast<float>(load.scaling.scale);
  const bool is_scale_alone =
      scale > 0 && std::isfinite(scale) && !load.scaling.is_capped() && load.addend.data == nullptr;
  return load.changes_values() && !(size_of(element) == 2 && is_scale_alone);
}

/// A walk has every tier. The others hold a row for several passes (kernels/held_row.h), so they
/// neither split it nor have it in registers.
enum class Family { kWalk, kDistillation, kSelection };

class Planner {
 public:
  Planner(const Problem& problem, Family family, const core::OpTraits& traits, Accuracy accuracy,
          const Limits& limits)
      : problem_(problem),
        family_(family),
        traits_(traits),
        limits_(limits),
        element_(element_type(problem)),
        is_fast_(accuracy == Accuracy::kFast),
        is_staged_(is_staged(problem.load, element_)),
        // The hardware's exponential is cheaper to take again than to find shared memory for.
        keeps_(traits_.keeps && !is_fast_ && problem.output.data != nullptr &&
               !problem.load.scaling.is_capped()),
        full_threads_(int64_t{limits.multiprocessors} * tuning::kFullThreads) {
    const auto size = static_cast<int64_t>(size_of(element_));
    const bool starts_are_aligned = all_matrices(problem, [&](const core::Matrix& matrix) {
      return !moves_in_packs(matrix) || has_aligned_rows(matrix);
    });
    const bool is_cut_at_start = family == Family::kSelection && problem.output.data == nullptr;
    const int64_t most_before = starts_are_aligned || is_cut_at_start ? 0 : kPackBytes - size;
    packs_ = std::max<int64_t>(divide_up(problem.classes * size + most_before, kPackBytes), 1);
    // Halves need a second plane once they have become floats.
    loaded_planes_ = traits_.inputs + (is_staged_ && size == 2 ? 1 : 0);
    kept_planes_ = keeps_ && size == 2 ? traits_.inputs + 1 : loaded_planes_;
  }

  Plan plan() const {
    if (!selects() && is_interleaved()) return across();
    if (!selects() && packs_ <= kWarpSize * kRegisterPacks) return short_rows();
    if (traits_.sums == 0)
      return packs_ <= 2 * kMostThreads * kRegisterPacks ? held(1) : in_slices();

    const int64_t bytes = packs_ * kept_planes_ * kPackBytes;
    const int64_t for_speed = std::min(divide_up(full_threads_, problem_.rows * kMostThreads),
                                       bytes / (kMostThreads * tuning::kLeastThreadBytes));
    const int block_bytes = selects() ? tuning::kSelectionBlockBytes : tuning::kBlockBytes;
    const int cluster =
        power_of_two(std::max(divide_up(bytes, block_bytes), for_speed), limits_.cluster_blocks);
    // In whole rounds of threads.
    const int64_t planes = divide_up(packs_, int64_t{cluster} * kMostThreads) * kMostThreads *
                           kPackBytes * kept_planes_;
    return planes + bytes_beside(planes, cluster) <= limits_.block_shared_bytes ? held(cluster)
                                                                                : in_slices();
  }

 private:
  bool selects() const { return family_ == Family::kSelection; }

  int one_mailbox_bytes(int cluster) const {
    return mailbox_bytes(cluster, selects() ? kWideMailSlotBytes : kMailSlotBytes);
  }

  /// The shared memory that a block needs beside its planes.
  int64_t bytes_beside(int64_t plane_bytes, int cluster) const {
    const int64_t for_searches = SelectionArguments::kBins * sizeof(std::uint64_t) +
                                 plane_bytes / kPackBytes * sizeof(std::uint16_t);
    return kExchangeBytes + (family_ == Family::kWalk ? 1 : 2) * one_mailbox_bytes(cluster) +
           (selects() ? for_searches : 0);
  }

  bool moves_in_packs(const core::Matrix& matrix) const {
    return access_for(matrix, problem_.classes, element_) == Access::kPacks;
  }

  bool is_interleaved() const {
    // A backward pass is folded in the order of the saved output: its gradient may be broadcast.
    const core::Matrix& lead = problem_.inputs[traits_.no_row_arguments ? 1 : 0];
    return lead.rows.run() >= tuning::kInterleavedRows && lead.rows.stride() != 0 &&
           std::abs(lead.rows.stride()) < std::abs(lead.classes.stride());
  }

  static int thread_packs(int thread_bytes, int planes) {
    return thread_bytes / kPackBytes / planes;
  }

  /// Completes a plan that holds its slices in shared memory.
  Plan in_shared_memory(Tier tier, int team, int cluster, int64_t slice_packs, int64_t slices,
                        int64_t parts) const {
    const int threads = team > kWarpSize || selects() ? team : tuning::kWarpTierThreads;
    const auto plane_bytes = static_cast<int>(divide_up(slice_packs, team) * threads * kPackBytes);
    const auto other_bytes = static_cast<int>(bytes_beside(plane_bytes, cluster));
    const bool keeps = keeps_ && slices * parts == 1 &&
                       other_bytes + plane_bytes * kept_planes_ <= limits_.block_shared_bytes;
    const int all_planes = plane_bytes * (keeps ? kept_planes_ : loaded_planes_);
    return {tier,
            {team, cluster, static_cast<int>(slice_packs), static_cast<int>(slices),
             static_cast<int>(parts), plane_bytes, kExchangeBytes + all_planes,
             one_mailbox_bytes(cluster), is_staged_, keeps},
            threads,
            other_bytes + all_planes};
  }

  Plan short_rows() const {
    if (is_busy() && size_of(element_) == 2) {
      const int few = power_of_two(
          std::max<int64_t>(divide_up(packs_, thread_packs(tuning::kBusyThreadBytes, kept_planes_)),
                            2),
          kWarpSize);
      if (packs_ > 2 * kRegisterPacks && problem_.rows * few >= full_threads_) {
        return in_shared_memory(Tier::kBlock, few, 1, packs_, 1, 1);
      }
    }
    // Two threads at least, so that an access covers a whole sector.
    const int team = power_of_two(
        std::max(divide_up(packs_, kRegisterPacks), std::min<int64_t>(packs_, 2)), kWarpSize);
    const bool suits_registers = all_matrices(problem_, [&](const core::Matrix& matrix) {
      return moves_in_packs(matrix) && start_alike(matrix, problem_.inputs[0]);
    });
    if (family_ != Family::kWalk || !suits_registers || (problem_.load.is_active() && !is_fast_)) {
      return in_shared_memory(Tier::kBlock, team, 1, packs_, 1, 1);
    }
    return {Tier::kRegisters,
            {team, 1, team * kRegisterPacks, 1, 1, 0, 0, 0, is_staged_, keeps_},
            tuning::kWarpTierThreads,
            0};
  }

  /// Whether instructions rather than memory set the pace, so that a thread's set-up counts.
  bool is_busy() const {
    return family_ != Family::kWalk || (traits_.sums > 1 && !is_fast_) ||
           problem_.load.scaling.is_capped();
  }

  Plan held(int cluster) const {
    // A whole number of 128-byte lines, so that no two blocks share one in an aligned row.
    const int64_t packs = divide_up(divide_up(packs_, cluster), 8) * 8;
    const int64_t for_speed =
        std::min(divide_up(full_threads_, problem_.rows * cluster),
                 divide_up(packs, thread_packs(tuning::kLeastThreadBytes, kept_planes_)));
    // A block a little over its usual size keeps its usual threads.
    const int64_t wanted =
        std::max(divide_up(packs * 7 / 8,
                           thread_packs(is_busy() ? tuning::kBusyThreadBytes : tuning::kThreadBytes,
                                        kept_planes_)),
                 for_speed);
    const int least = cluster > 1 ? 2 * kWarpSize : kWarpSize;
    return in_shared_memory(cluster > 1 ? Tier::kCluster : Tier::kBlock,
                            power_of_two(std::max<int64_t>(wanted, least), kMostThreads), cluster,
                            packs, 1, 1);
  }

  /// Cuts each row into slices, and into as many parts as it takes to fill the card twice over.
  Plan divided(Tier whole, Tier split, int team, int64_t slice_packs) const {
    const int64_t slices = divide_up(packs_, slice_packs);
    const int64_t threads = problem_.rows * team;
    int64_t parts = family_ == Family::kWalk && threads < full_threads_
                        ? divide_up(2 * full_threads_, threads)
                        : 1;
    // With nothing to join, parts cost nothing, and small ones keep all multiprocessors busy.
    if (traits_.sums == 0 && team > 1) parts = slices;
    const int64_t part_slices = divide_up(slices, std::min<int64_t>(parts, tuning::kMostParts));
    parts = divide_up(slices, part_slices);
    return in_shared_memory(parts > 1 ? split : whole, team, 1, slice_packs, part_slices, parts);
  }

  Plan in_slices() const {
    const bool is_split = family_ == Family::kWalk &&
                          (traits_.sums == 0 || problem_.rows * kMostThreads < full_threads_);
    const int thread_bytes = tuning::kThreadBytes / (is_split ? 2 : 1);
    return divided(Tier::kStreamed, Tier::kSplit, kMostThreads,
                   int64_t{kMostThreads} * thread_packs(thread_bytes, loaded_planes_));
  }

  Plan across() const {
    const int64_t slice_packs =
        std::min<int64_t>(packs_, thread_packs(tuning::kThreadBytes, kept_planes_));
    return divided(Tier::kRowPerLane, Tier::kRowPerLane, 1, slice_packs);
  }

  const Problem& problem_;
  Family family_;
  core::OpTraits traits_;
  const Limits& limits_;
  DType element_;
  bool is_fast_;
  bool is_staged_;
  bool keeps_;
  int64_t full_threads_;
  /// The most that any row lies in.
  int64_t packs_;
  /// The planes of shared memory that a slice takes once it is loaded, and with what the op keeps.
  int loaded_planes_;
  int kept_planes_;
};

}  // namespace

DType element_type(const Problem& problem) {
  if (problem.is_double) return DType::kFloat64;
  const DType own = problem.inputs[0].dtype;
  const bool is_uniform =
      all_matrices(problem, [&](const core::Matrix& matrix) { return matrix.dtype == own; });
  return is_uniform ? own : DType::kFloat32;
}

Access access_for(const core::Matrix& matrix, int64_t classes, DType element) {
  const auto size = static_cast<int64_t>(size_of(matrix.dtype));
  const bool has_loop = matrix.dtype == element || element == DType::kFloat32;
  if (!has_loop || !matrix.classes.is_uniform() || address_of(matrix) % size != 0) {
    return Access::kAnyhow;
  }
  const bool is_adjacent = classes > 1 && matrix.classes.stride() == size;
  return matrix.dtype == element && is_adjacent ? Access::kPacks : Access::kStrided;
}

bool is_skewed(const core::Matrix& matrix, const Problem& problem, DType element) {
  const auto is_cut_by = [&](const core::Matrix& other) {
    return other.data != nullptr && access_for(other, problem.classes, element) == Access::kPacks;
  };
  if (matrix.data == nullptr) return false;
  if (is_cut_by(problem.output)) return !start_alike(matrix, problem.output);
  return !is_cut_by(problem.inputs[0]) || !start_alike(matrix, problem.inputs[0]);
}

Plan make_plan(const Problem& problem, const OpKernels& kernels, const Limits& limits) {
  return Planner(problem, Family::kWalk, kernels.traits, kernels.accuracy, limits).plan();
}

Plan plan_distillation(const Problem& problem, bool keeps, const Limits& limits) {
  const core::OpTraits traits{.inputs = 2, .sums = 3, .keeps = keeps};
  return Planner(problem, Family::kDistillation, traits, Accuracy::kExact, limits).plan();
}

Plan plan_selection(const Problem& problem, const Limits& limits) {
  return Planner(problem, Family::kSelection, {}, Accuracy::kExact, limits).plan();
}

bool has_aligned_rows(const core::Matrix& matrix) {
  return row_alignment(matrix) % kPackBytes == 0;
}

Plan join_plan(const Plan& walk) {
  Plan join = walk;
  join.geometry.team = static_cast<int>(
      std::bit_floor(static_cast<unsigned>(std::min(walk.geometry.parts, kWarpSize))));
  join.threads = tuning::kWarpTierThreads;
  join.shared_bytes = 0;
  return join;
}

}  // namespace softlane::cuda
