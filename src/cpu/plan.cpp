#include "cpu/plan.h"

#include <algorithm>
#include <cstdlib>

#include "cpu/tuning.h"

namespace softlane::cpu {
namespace {

using core::kBlockClasses;
using core::Matrix;
using core::Problem;

constexpr std::int64_t kCacheLine = 64;

std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
std::int64_t round_up(std::int64_t a, std::int64_t b) { return divide_up(a, b) * b; }

/// Whether neighbouring rows lie closer together than neighbouring classes, and are enough to be
/// worth a vector.
bool rows_interleave(const Problem& problem, int lanes) {
  const Matrix& lead = problem.inputs[0];
  return problem.rows >= lanes && std::abs(lead.rows.stride()) < std::abs(lead.classes.stride()) &&
         !is_direct(lead, lead.dtype);
}

bool all_direct(const Problem& problem, int inputs, DType storage) {
  const auto direct = [&](const Matrix& m) { return m.data == nullptr || is_direct(m, storage); };
  return std::all_of(problem.inputs, problem.inputs + inputs, direct) && direct(problem.output);
}

bool should_stream(const Problem& problem, const Plan& plan) {
  const Matrix& output = problem.output;
  if (plan.across || output.data == nullptr || !is_direct(output, plan.storage)) return false;
  const std::int64_t size = output.classes.stride();
  const std::int64_t row_bytes = problem.classes * size;
  // An output that overwrites an input is in the cache already.
  const bool in_place = output.data == problem.inputs[0].data || output.data == problem.inputs[1].data;
  if (in_place || problem.rows * row_bytes < tuning::kStreamingBytes) return false;
  const auto address = reinterpret_cast<std::intptr_t>(output.data);
  if (address % size != 0) return false;
  return row_bytes >= tuning::kStreamingRowBytes ||
         (address | row_bytes | output.rows.stride()) % kCacheLine == 0;
}

void assign_workers(const Problem& problem, int threads, Plan& plan) {
  const std::int64_t worthwhile = problem.rows * problem.classes / tuning::kElementsPerThread;
  const std::int64_t workers = std::clamp<std::int64_t>(worthwhile, 1, threads);
  // In blocks of time. Splitting a row costs about one more, for joining the threads twice.
  const std::int64_t by_tiles = divide_up(plan.tiles, workers) * plan.blocks;
  const std::int64_t by_blocks = plan.tiles * (divide_up(plan.blocks, workers) + 1);
  plan.split_rows = by_blocks < by_tiles;
  plan.tiles_per_share = divide_up(plan.tiles, tuning::kShares);
  plan.shares = static_cast<int>(divide_up(plan.tiles, plan.tiles_per_share));
  plan.workers =
      static_cast<int>(std::min<std::int64_t>(workers, plan.split_rows ? plan.blocks : plan.shares));
}

}  // namespace

Plan make_plan(const Problem& problem, const core::OpTraits& traits, int register_bytes,
               int threads) {
  const std::int64_t real_bytes = problem.is_double ? 8 : 4;
  const int lanes = register_bytes / static_cast<int>(real_bytes);
  const int chunk = 4 * lanes;
  const bool is_short = problem.classes * real_bytes <= tuning::kShortRowBytes;
  const std::int64_t block = std::min<std::int64_t>(problem.classes, kBlockClasses);

  Plan plan{};
  plan.across = is_short || rows_interleave(problem, lanes);
  plan.ways = is_short ? 1 : lanes;
  plan.blocks = divide_up(problem.classes, kBlockClasses);
  plan.storage = problem.is_double ? DType::kFloat64 : DType::kFloat32;

  if (plan.across) {
    plan.tile_rows = chunk;
    plan.resident = plan.blocks == 1;
    plan.buffers = traits.inputs;
    plan.buffer_bytes = block * chunk * real_bytes;
  } else {
    const DType own = problem.inputs[0].dtype;
    const bool same_precision = (own == DType::kFloat64) == problem.is_double;
    const bool direct = same_precision && all_direct(problem, traits.inputs, own);
    if (direct) plan.storage = own;
    plan.pitch = round_up(block, chunk);
    plan.tile_rows = static_cast<int>(
        std::clamp<std::int64_t>(tuning::kTileBytes / (problem.classes * real_bytes), 1, chunk));
    plan.resident = problem.output.data != nullptr &&
                    (!traits.keeps || problem.classes * real_bytes <= tuning::kKeptBytes);
    const std::int64_t tile_bytes = plan.tile_rows * plan.pitch * real_bytes;
    // One more register, for the last load of a row whose stores are shifted into alignment.
    if (traits.keeps) plan.kept_bytes = (plan.resident ? plan.blocks : 1) * tile_bytes + kCacheLine;
    // Each input for the reduce step and for the store step, and the output.
    plan.buffers = direct ? 0 : 2 * traits.inputs + 1;
    plan.buffer_bytes = tile_bytes;
  }
  if (traits.keeps && plan.resident && plan.blocks > 1) {
    plan.maxima_bytes = plan.blocks * chunk * real_bytes;
  }
  plan.tiles = divide_up(problem.rows, plan.tile_rows);
  plan.streaming = should_stream(problem, plan);
  assign_workers(problem, threads, plan);
  return plan;
}

}  // namespace softlane::cpu
