#include "cpu/plan.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>

#include "core/os.h"
#include "cpu/tuning.h"

namespace softlane::cpu {
namespace {

using core::kBlockClasses;
using core::Matrix;
using core::Problem;
using tuning::thresholds;

constexpr std::int64_t kCacheLine = 64;

std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
std::int64_t round_up(std::int64_t a, std::int64_t b) { return divide_up(a, b) * b; }

/// Whether neighbouring rows lie closer together than neighbouring classes, and are enough to be
/// worth a vector.
bool rows_interleave(const Problem& problem) {
  const Matrix& lead = problem.inputs[0];
  return problem.rows >= tuning::kFewestInterleavedRows &&
         lead.rows.run() >= tuning::kShortestRun &&
         std::abs(lead.rows.stride()) < std::abs(lead.classes.stride()) &&
         !is_direct(lead, lead.dtype);
}

/// The inputs and the output. The first input stands in for those that the call lacks.
std::array<const Matrix*, 3> operands(const Problem& problem, const core::OpTraits& traits) {
  return {&problem.inputs[0], &problem.inputs[traits.inputs - 1],
          problem.output.data != nullptr ? &problem.output : &problem.inputs[0]};
}

bool all_direct(const Problem& problem, const core::OpTraits& traits, DType storage) {
  return std::ranges::all_of(operands(problem, traits),
                             [&](const Matrix* matrix) { return is_direct(*matrix, storage); });
}

bool is_in_place(const Problem& problem) {
  return problem.output.data == problem.inputs[0].data ||
         problem.output.data == problem.inputs[1].data;
}

/// The bytes that a call can touch and still find in the last-level cache afterwards.
std::int64_t cached_bytes() {
  static const std::int64_t reported = os::last_level_cache_bytes();
  if (reported <= 0) return thresholds.most_cached_bytes;
  return std::clamp(reported / 4 * 3, thresholds.least_cached_bytes, thresholds.most_cached_bytes);
}

bool should_stream(const Problem& problem, const core::OpTraits& traits, const Machine& machine,
                   const Plan& plan) {
  const Matrix& output = problem.output;
  // An output that overwrites an input is in the cache already.
  if (output.data == nullptr || is_in_place(problem)) return false;
  if (problem.load.scaling.is_capped()) return false;
  const auto size = static_cast<std::int64_t>(size_of(output.dtype));
  if (problem.rows * problem.classes < cached_bytes() / size / (traits.inputs + 1)) return false;
  if (traits.memory_bound && machine.has_slow_misses) return false;
  // Stores across rows check their own alignment.
  if (plan.geometry == Geometry::kSmallInner) return false;
  if (plan.geometry == Geometry::kRowPerLane || plan.geometry == Geometry::kStridedBackward) {
    return output.rows.stride() == size;
  }

  const auto address = reinterpret_cast<std::intptr_t>(output.data);
  if (!is_direct(output, plan.storage) || address % size != 0) return false;
  const std::int64_t row_bytes = problem.classes * size;
  return row_bytes >= (traits.memory_bound ? thresholds.memory_bound_streaming_row_bytes
                                           : thresholds.streaming_row_bytes) ||
         (address | row_bytes | output.rows.stride()) % kCacheLine == 0;
}

/// A store of a whole cache line's width is much slower if it lies across two.
bool should_align(const Problem& problem, const Machine& machine, const Plan& plan) {
  const Matrix& output = problem.output;
  const auto size = static_cast<std::int64_t>(size_of(output.dtype));
  const auto address = reinterpret_cast<std::intptr_t>(output.data);
  if (machine.register_bytes < kCacheLine || !is_direct(output, plan.storage)) return false;
  return problem.classes * size >= thresholds.aligned_row_bytes && address % size == 0 &&
         (address | output.rows.stride()) % kCacheLine != 0;
}

void assign_workers(const Problem& problem, int threads, Plan& plan) {
  const std::int64_t worthwhile = problem.rows * problem.classes / thresholds.elements_per_thread;
  const std::int64_t workers = std::clamp<std::int64_t>(worthwhile, 1, threads);
  // In the time of blocks.
  const std::int64_t by_tiles = divide_up(plan.tiles, workers) * plan.blocks;
  const std::int64_t by_blocks =
      plan.tiles * (divide_up(plan.blocks, workers) + thresholds.split_blocks);
  plan.split_rows = by_blocks < by_tiles && plan.geometry != Geometry::kContiguousBackward;
  plan.shared_blocks = std::min<std::int64_t>(plan.blocks, thresholds.shared_blocks);
  const std::int64_t fewest = thresholds.share_elements / (plan.tile_rows * problem.classes);
  plan.tiles_per_share =
      round_up(std::max(divide_up(plan.tiles, tuning::kShares), fewest), plan.band_tiles);
  plan.shares = static_cast<int>(divide_up(plan.tiles, plan.tiles_per_share));
  plan.workers = static_cast<int>(
      std::min<std::int64_t>(workers, plan.split_rows ? plan.blocks : plan.shares));
  plan.evens_out = plan.shares >= tuning::kFewShares * plan.workers ||
                   problem.rows * problem.classes > thresholds.resident_elements * plan.workers;
}

/// The sizes that the geometries are measured out in.
struct Units {
  std::int64_t real_bytes;
  /// The elements of a Quad, and its bytes.
  int quad;
  std::int64_t quad_bytes;
  /// The classes of the largest block.
  std::int64_t block;
};

/// The lead's dtype, if the op computes in that type's own precision.
std::optional<DType> native_storage(const Problem& problem) {
  const DType own = problem.inputs[0].dtype;
  if ((own == DType::kFloat64) != problem.is_double) return std::nullopt;
  return own;
}

/// Returns false unless the op and every operand allow strips.
bool plan_strided_backward(const Problem& problem, const core::OpTraits& traits, const Units& units,
                           Plan& plan) {
  const std::optional<DType> storage = native_storage(problem);
  if (!traits.no_row_arguments || plan.blocks > 1 || !storage || is_in_place(problem)) return false;
  const auto size = static_cast<std::int64_t>(size_of(*storage));
  std::int64_t run = problem.rows;
  for (const Matrix* matrix : operands(problem, traits)) {
    if (matrix->dtype != storage || matrix->rows.stride() != size ||
        !matrix->classes.is_uniform()) {
      return false;
    }
    run = std::min(run, matrix->rows.run());
  }
  if (run < units.quad) return false;

  plan.geometry = Geometry::kStridedBackward;
  plan.storage = *storage;
  plan.run_rows = run;
  plan.tile_rows = static_cast<int>(std::min(run, tuning::kStripBytes / units.real_bytes));
  plan.tiles = problem.rows / run * (run / plan.tile_rows);
  // For each quad of the longest strip: Totals for each accumulator, running Sums, and a Row.
  plan.pitch = divide_up(2 * std::int64_t{plan.tile_rows}, units.quad);
  plan.buffers = plan.accumulators + 2;
  plan.buffer_bytes = plan.pitch * (2 * traits.sums + 1) * units.quad_bytes;
  return true;
}

bool suits_contiguous_backward(const Problem& problem, const core::OpTraits& traits,
                               const Plan& plan, int threads) {
  const std::optional<DType> storage = native_storage(problem);
  if (!traits.no_row_arguments || !storage) return false;
  // Threads cannot share the rows of a group.
  if (plan.blocks > 1 && threads > 1 && problem.rows < tuning::kLongRowsPerThread * threads) {
    return false;
  }
  const auto row_bytes = static_cast<std::int64_t>(problem.classes * size_of(*storage));
  return std::ranges::all_of(operands(problem, traits), [&](const Matrix* matrix) {
    const bool has_gaps = problem.rows > 1 && matrix->rows.stride() != row_bytes;
    return is_direct(*matrix, *storage) && matrix->rows.is_uniform() &&
           (plan.accumulators > 1 || !has_gaps);
  });
}

std::int64_t rows_of_group(const Problem& problem, const core::OpTraits& traits, std::int64_t lanes,
                           const Machine& machine, const Plan& plan) {
  const auto size = static_cast<int>(size_of(plan.storage));
  const std::int64_t row_bytes = problem.classes * size;
  if (traits.memory_bound && plan.accumulators > 1 && !machine.has_slow_misses) {
    if (row_bytes >= tuning::kSmallGroupBytes) return 1;
    if (problem.rows > thresholds.few_rows_from_bytes / row_bytes) {
      const std::int64_t few = tuning::few_rows(size);
      return row_bytes >= few * tuning::kSingleRowBytes ? 1 : few;
    }
  }
  const bool are_small =
      traits.memory_bound && problem.rows > thresholds.small_groups_from_bytes / row_bytes;
  const std::int64_t fitting =
      (are_small ? tuning::kSmallGroupBytes : tuning::kGroupBytes) / row_bytes;
  return plan.accumulators == 1 ? std::clamp<std::int64_t>(fitting / lanes, 1, 4) * lanes
                                : std::clamp<std::int64_t>(fitting, 1, lanes);
}

void plan_contiguous_backward(const Problem& problem, const core::OpTraits& traits,
                              const Units& units, const Machine& machine, Plan& plan) {
  plan.geometry = Geometry::kContiguousBackward;
  plan.storage = problem.output.dtype;
  const auto row_bytes = static_cast<std::int64_t>(problem.classes * size_of(plan.storage));
  plan.tile_rows = static_cast<int>(rows_of_group(problem, traits, units.quad / 4, machine, plan));
  plan.tiles = divide_up(problem.rows, plan.tile_rows);
  const bool prefetches = machine.has_slow_misses ||
                          (machine.has_slow_l2 && !should_stream(problem, traits, machine, plan));
  if (prefetches && (traits.memory_bound || plan.accumulators == 1) &&
      problem.rows > thresholds.groups_prefetch_from_bytes / row_bytes) {
    plan.prefetch_bytes[0] = tuning::kPrefetchBytes;
  }
}

void plan_row_per_lane(const Problem& problem, const core::OpTraits& traits, const Units& units,
                       Plan& plan) {
  plan.geometry = Geometry::kRowPerLane;
  plan.tile_rows = units.quad;
  plan.tiles = divide_up(problem.rows, plan.tile_rows);
  plan.resident = plan.blocks == 1;
  while (plan.resident &&
         plan.band_tiles < std::min<std::int64_t>(tuning::kBandTiles, plan.tiles) &&
         2 * units.block * units.quad_bytes * plan.band_tiles <= thresholds.band_bytes) {
    plan.band_tiles *= 2;
  }
  // An odd number of quads, so that a tile's classes do not crowd into a few cache sets.
  plan.pitch = std::int64_t{plan.band_tiles | 1} * units.quad;
  // One more for an addend, or for the capped logits that a gradient goes back through.
  const bool needs_spare = problem.load.addend.data != nullptr || problem.load.scaling.is_capped();
  plan.buffers = traits.inputs + (needs_spare ? 1 : 0);
  plan.buffer_bytes = units.block * plan.pitch * units.real_bytes;
}

/// For a tile that takes `bytes` to keep one block of its rows.
void plan_kept(std::size_t bytes, const Units& units, Plan& plan) {
  // One more register, for the last load of a row whose stores are shifted into alignment.
  plan.kept_bytes = (plan.resident ? plan.blocks : 1) * bytes + kCacheLine;
  if (plan.resident && plan.blocks > 1) plan.maxima_bytes = plan.blocks * units.quad_bytes;
}

/// Returns false unless the op and every operand allow slabs.
bool plan_small_inner(const Problem& problem, const core::OpTraits& traits, const Units& units,
                      Plan& plan) {
  const std::optional<DType> storage = native_storage(problem);
  const std::int64_t run = problem.inputs[0].rows.run();
  if (!storage || run < 2 || run >= units.quad) return false;
  static_assert(tuning::kSlabClasses * sizeof(float) > tuning::kShortRowBytes,
                "a loss finds its classes by the accumulators of a long row");
  const bool is_light = !traits.shifts && !traits.has_target;
  if (is_light ? problem.classes * run < tuning::kLightSlabElements
               : problem.classes < tuning::kSlabClasses)
    return false;
  const auto size = static_cast<std::int64_t>(size_of(*storage));
  const auto is_slabs = [&](const Matrix* matrix) {
    return matrix->dtype == storage && matrix->rows.run() == run && matrix->rows.stride() == size &&
           matrix->classes.is_uniform() && matrix->classes.stride() == run * size;
  };
  if (!std::ranges::all_of(operands(problem, traits), is_slabs)) return false;

  plan.geometry = Geometry::kSmallInner;
  plan.storage = *storage;
  plan.run_rows = run;
  const std::int64_t lanes = units.quad / 4;
  const std::int64_t period = round_up(plan.accumulators * run, lanes);
  plan.pitch = divide_up(units.block, plan.accumulators) * period;
  const std::int64_t slab_bytes = plan.pitch * units.real_bytes;
  // A loss has more arithmetic for each tile to spread.
  const int wanted_bytes = traits.has_target ? thresholds.tile_bytes : thresholds.light_tile_bytes;
  const std::int64_t most_slabs = plan.blocks > 1 ? 1 : units.quad / run;
  const std::int64_t slabs = std::clamp<std::int64_t>(wanted_bytes / slab_bytes, 1, most_slabs);
  plan.tile_rows = static_cast<int>(slabs * run);
  plan.tiles = divide_up(problem.rows, plan.tile_rows);
  plan.resident = problem.output.data != nullptr &&
                  (!traits.keeps || plan.blocks * slab_bytes <= thresholds.kept_bytes);
  plan.buffers = 1;
  plan.buffer_bytes = (period + lanes) * units.real_bytes * kColumnRegisters;
  if (traits.keeps) plan_kept(slabs * slab_bytes, units, plan);
  return true;
}

void plan_contiguous(const Problem& problem, const core::OpTraits& traits, const Units& units,
                     const Machine& machine, Plan& plan) {
  plan.geometry = Geometry::kContiguous;
  const std::int64_t row_bytes = problem.classes * units.real_bytes;
  const bool is_light = !traits.shifts || problem.rows <= thresholds.few_tiles_bytes / row_bytes;
  const int wanted_bytes = is_light ? thresholds.light_tile_bytes : thresholds.tile_bytes;
  plan.tile_rows =
      static_cast<int>(std::clamp<std::int64_t>(wanted_bytes / row_bytes, 1, units.quad));
  plan.tiles = divide_up(problem.rows, plan.tile_rows);
  plan.resident =
      problem.output.data != nullptr && (!traits.keeps || row_bytes <= thresholds.kept_bytes);
  plan.pitch = round_up(units.block, units.quad);
  plan.buffer_bytes = plan.tile_rows * plan.pitch * units.real_bytes;

  const std::optional<DType> storage = native_storage(problem);
  if (storage && (!machine.is_minimal || storage == plan.storage) &&
      all_direct(problem, traits, *storage) && !problem.load.changes_values()) {
    plan.storage = *storage;
  } else {
    // Each input for the reduce step and for the store step, and the output. An addend uses the
    // first for the store step, as an op that has one keeps its values or stores nothing.
    plan.buffers = 2 * traits.inputs + 1;
  }
  // A long row would not fit L2 a third time. The store step still needs a dense target.
  plan.keeps_in_output = traits.keeps && plan.resident && plan.blocks > 1 && plan.buffers == 0 &&
                         size_of(plan.storage) > 2 &&
                         problem.output.data != problem.inputs[1].data &&
                         !should_stream(problem, traits, machine, plan);
  if (traits.keeps) plan_kept(plan.keeps_in_output ? 0 : plan.buffer_bytes, units, plan);

  const Matrix& logits = problem.inputs[0];
  const auto size = static_cast<std::int64_t>(size_of(logits.dtype));
  const std::int64_t from = machine.has_slow_misses ? thresholds.slow_prefetch_from_bytes
                                                    : thresholds.prefetch_from_bytes;
  const bool is_large = problem.rows * problem.classes >= from / size;
  plan.looks_ahead = traits.shifts && !problem.load.is_active() && is_direct(logits, plan.storage);
  if (!is_large) return;
  plan.prefetch_bytes[0] = plan.prefetch_bytes[1] = tuning::kPrefetchBytes;
  if (traits.shifts) {
    // The search for the maximum is too quick to hide a wait, so its tile must already be there.
    const auto bytes_to_next = [&](const Matrix& input) {
      return plan.blocks > 1 ? kBlockClasses * input.classes.stride()
                             : plan.tile_rows * input.rows.stride();
    };
    plan.prefetch_bytes[0] = (plan.looks_ahead ? 2 : 1) * bytes_to_next(logits);
    // So is the copy of a second input.
    if (traits.inputs > 1 && plan.buffers > 0)
      plan.prefetch_bytes[1] = bytes_to_next(problem.inputs[1]);
  }
}

void plan_geometry(const Problem& problem, const core::OpTraits& traits, const Units& units,
                   const Machine& machine, Plan& plan) {
  // Only the two general geometries have a load step, or tell the reduce step of the labels.
  const bool is_free = !problem.load.is_active() && !problem.finds_argmax && !machine.is_minimal;
  if (is_free && suits_contiguous_backward(problem, traits, plan, machine.threads)) {
    return plan_contiguous_backward(problem, traits, units, machine, plan);
  }
  if (is_free && plan_small_inner(problem, traits, units, plan)) return;
  if (plan.accumulators > 1 && !rows_interleave(problem)) {
    return plan_contiguous(problem, traits, units, machine, plan);
  }
  if (is_free && plan_strided_backward(problem, traits, units, plan)) return;
  plan_row_per_lane(problem, traits, units, plan);
}

}  // namespace

Plan make_plan(const Problem& problem, const core::OpTraits& traits, const Machine& machine) {
  const int real_bytes = problem.is_double ? 8 : 4;
  const int lanes = machine.register_bytes / real_bytes;
  const Units units{real_bytes, 4 * lanes, std::int64_t{4} * machine.register_bytes,
                    std::min<std::int64_t>(problem.classes, kBlockClasses)};
  const bool is_short = problem.classes * real_bytes <= tuning::kShortRowBytes;

  Plan plan{};
  plan.accumulators = is_short ? 1 : lanes;
  plan.storage = problem.is_double ? DType::kFloat64 : DType::kFloat32;
  plan.blocks = divide_up(problem.classes, kBlockClasses);
  plan.band_tiles = 1;
  plan_geometry(problem, traits, units, machine, plan);
  plan.streaming = should_stream(problem, traits, machine, plan);
  plan.aligns_stores = plan.streaming || should_align(problem, machine, plan);
  assign_workers(problem, machine.threads, plan);
  return plan;
}

}  // namespace softlane::cpu
