// Shapes on both sides of each threshold of the plans. The classes are dim 1.
#pragma once

#include <vector>

#include "core/row_op.h"
#include "cpu/tuning.h"
#include "cuda/devices.h"
#include "cuda/tuning.h"
#include "softlane/cuda.h"
#include "support/case.h"

namespace softlane::test {

/// A few of each plan.
inline std::vector<Dims> one_of_each_plan() {
  constexpr std::int64_t kBlock = core::kBlockClasses;
  return {{150, 3},    {70, 10},       {37, 131},           {9, 2 * kBlock + 77},
          {2, 21, 67}, {2, 70, 3, 23}, {1, kBlock + 9, 17}, {9, 100, 2},
          {9, 11, 5},  {3, 211, 3},    {2, kBlock + 9, 3},  {1, kBlock + 9, 2}};
}

/// For one_of_each_plan(). Blocks of interleaved rows would all be slabs, were none padded.
inline Layout layout_for_plan(const Dims& shape) {
  const bool is_padded = shape.size() == 3 && shape[1] > core::kBlockClasses && shape[0] == 1;
  return is_padded ? Layout::kPaddedRows : Layout::kDense;
}

/// On the test runtime's two small cards, these reach every tier with every op.
inline std::vector<Dims> one_of_each_tier(DType dtype) {
  const auto wide = [&](std::int64_t bytes) {
    return bytes / static_cast<std::int64_t>(size_of(dtype)) + 1;
  };
  return {{70, 37},          {9, wide(3000)}, {5, wide(20000)}, {17, wide(100000)},
          {1, wide(700000)}, {2, 150, 37},    {9, 70, 500}};
}

/// The tiers that those leave out on a large card: rows that are too long for it to hold, both few
/// and enough to fill it, and enough interleaved ones to fill it.
inline std::vector<Dims> shapes_that_fill(const cuda::Limits& limits, DType dtype) {
  namespace tuning = cuda::tuning;
  const auto size = static_cast<std::int64_t>(size_of(dtype));
  const std::int64_t too_long =
      std::int64_t{limits.cluster_blocks} * limits.block_shared_bytes / size;
  const std::int64_t threads = std::int64_t{limits.multiprocessors} * tuning::kFullThreads;
  return {{2, too_long + 1},
          {threads / cuda::kMostThreads + 1, too_long},
          {threads / 32 + 1, tuning::kThreadBytes / size + 3, 32}};
}

/// For a kernel that holds `inputs` rows at once: many short ones, a few for a block or a cluster,
/// one that is spread out for speed, and one that is too long to hold. On the test runtime, that
/// is left to the card without clusters.
inline std::vector<Dims> shapes_of_held_rows(const cuda::Limits& limits, DType dtype, int inputs) {
  const auto wide = [&](std::int64_t bytes) {
    return bytes / inputs / static_cast<std::int64_t>(size_of(dtype)) + 1;
  };
  std::vector<Dims> shapes = {
      {40, wide(1200)}, {3, wide(24000)}, {5, wide(90000)}, {1, wide(280000)}};
  if (limits.cluster_blocks > 1 && limits.multiprocessors > 8) {
    shapes.push_back({1, wide(std::int64_t{limits.cluster_blocks} * limits.block_shared_bytes)});
  }
  return shapes;
}

/// Calls `check(c)` for each of those on each GPU, which is then the current one.
template <class Check>
void for_each_held_row_case(Case c, int inputs, Check check) {
  for (int device = 0; device < cuda::device_count(); ++device) {
    const cuda::DeviceScope scope(device);
    for (const Dims& shape : shapes_of_held_rows(cuda::runtime().limits(device), c.dtype, inputs)) {
      for (int turn = 0; turn < (shape[0] == 1 ? 3 : 1); ++turn, ++c.seed) {
        c.shape = shape;
        c.device = device;
        c.input = {c.seed % 4 == 3 ? Layout::kPaddedRows : Layout::kDense, 0, c.seed % 2 == 0};
        c.in_place = c.seed % 5 == 1;
        check(c);
      }
    }
  }
}

inline std::vector<Dims> shapes_at_gpu_thresholds(DType dtype) {
  namespace tuning = cuda::tuning;
  const auto size = static_cast<std::int64_t>(size_of(dtype));
  const std::int64_t pack = cuda::kPackBytes / size;
  std::vector<Dims> shapes;
  for (const std::int64_t step : {-1, 0, 1}) {
    for (std::int64_t team = 1; team <= 2 * cuda::kMostThreads; team *= 2) {
      shapes.push_back(
          {team < 32 ? 128 / team + step : 5, team * cuda::kRegisterPacks * pack + step});
    }
    shapes.push_back({2, tuning::kBlockBytes / size + step});
    shapes.push_back({2, tuning::kBlockBytes / size / 2 + step});
    shapes.push_back({3, 19, tuning::kInterleavedRows + step});
    shapes.push_back({2, tuning::kThreadBytes / size + step, 33});
    shapes.push_back({cuda::kMostThreads * tuning::kTermsPerThread + step, 2});
  }
  return shapes;
}

inline std::vector<Dims> shapes_at_thresholds(DType dtype) {
  if (tests_run_on_gpu()) return shapes_at_gpu_thresholds(dtype);
  namespace tuning = cpu::tuning;
  const std::int64_t real = dtype == DType::kFloat64 ? 8 : 4;
  std::vector<Dims> shapes;
  for (const std::int64_t step : {-1, 0, 1}) {
    const auto add = [&](const Dims& shape) { shapes.push_back(shape); };
    add({70, tuning::kShortRowBytes / real + step});
    add({5, tuning::Thresholds{}.light_tile_bytes / real / 2 + step});
    add({5, tuning::Thresholds{}.tile_bytes / real / 2 + step});
    add({3, core::kBlockClasses + step});
    add({2, std::int64_t{2} * core::kBlockClasses + step});
    add({2 * tuning::Thresholds{}.elements_per_thread / 128 + step, 128});
    add({2, 5, tuning::kStripBytes / real + step});
    add({1, 5, 2 * tuning::kStripBytes / real + step});
    add({5, tuning::kGroupBytes / real / 2 + step});
    add({3, tuning::kSlabClasses + step, 5});
    add({40, tuning::kLightSlabElements / 2 + step, 2});
    // Registers, quads and bands of rows, for every instruction set.
    for (std::int64_t rows = 2; rows <= std::int64_t{64} * tuning::kBandTiles; rows *= 2) {
      add({rows + step, 7});
      add({rows + step, 53});
      add({2, 53, rows + step});
      if (rows <= 64) add({2, tuning::kSlabClasses + 19, rows + step});
    }
  }
  return shapes;
}

}  // namespace softlane::test
