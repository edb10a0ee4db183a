// Which plan a shape gets, so that the other tests are known to reach them all.
#include "cpu/plan.h"

#include <gtest/gtest.h>

#include <set>

#include "cpu/isa.h"
#include "support/plan_shapes.h"
#include "support/plan_sweep.h"

namespace softlane::test {
namespace {

using core::OpKind;
using cpu::Geometry;

/// For float32 arrays whose classes are dim 1. Their memory is never touched.
cpu::Plan plan_for(OpKind op, const Dims& shape, int threads = 1, const Dims& strides = {},
                   bool has_slow_misses = false, bool has_slow_l2 = false) {
  alignas(64) static std::array<float, 32> memory;
  const View input(memory.data(), shape, strides);
  const core::Folding folding(input, 2);
  core::Problem problem(op, folding, false);
  folding.fold(input, problem.inputs[0]);
  folding.fold(input, problem.inputs[1]);
  folding.fold(View(memory.data() + 16, shape, strides), problem.output);
  const cpu::KernelSet& kernels = cpu::active_kernels();
  return cpu::make_plan(
      problem, kernels.find(op, cpu::Precision::kFloat).traits,
      {kernels.register_bytes, threads, has_slow_misses, /*is_minimal=*/false, has_slow_l2});
}

TEST(Plans, AreAllReachedByTheContractsShapes) {
  std::set<std::string> seen;
  for (const Dims& shape : one_of_each_plan()) {
    const Dims strides = strides_for(shape, layout_for_plan(shape));
    for (const OpKind op : {OpKind::kSoftmax, OpKind::kSoftmaxBackward, OpKind::kIndexLoss}) {
      const cpu::Plan plan = plan_for(op, shape, 2, strides);
      constexpr std::array<const char*, 5> kNames = {
          "contiguous", "row per lane", "strided backward", "small inner", "contiguous backward"};
      seen.insert(std::string(kNames.at(static_cast<int>(plan.geometry))) +
                  (plan.accumulators == 1 ? " short" : "") + (plan.blocks > 1 ? " blocks" : "") +
                  (plan.geometry == Geometry::kContiguous && plan.buffers > 0 ? " staged" : ""));
    }
  }
  EXPECT_EQ(seen,
            (std::set<std::string>{
                "contiguous", "contiguous blocks", "contiguous blocks staged", "contiguous staged",
                "row per lane", "row per lane short", "row per lane blocks", "strided backward",
                "strided backward short", "small inner", "small inner short", "small inner blocks",
                "contiguous backward", "contiguous backward short", "contiguous backward blocks"}));
}

TEST(Plans, ForLargeInputsAreAllReachedByTheSweep) {
  // Any two of a plan's choices meet, on the contiguous geometry that has them all.
  std::set<std::pair<std::string, std::string>> pairs;
  std::set<Geometry> streamed;
  for (const cpu::tuning::Thresholds& thresholds : lowered_thresholds()) {
    const WithThresholds lowered(thresholds);
    for (const Case& c : cases_for_sweep({.shape = {}})) {
      for (const OpKind op : {OpKind::kSoftmax, OpKind::kSoftmaxBackward}) {
        const cpu::Plan plan =
            plan_for(op, c.shape, c.workers, strides_for(c.shape, c.input.layout),
                     thresholds.has_slow_misses.value_or(false));
        if (plan.streaming) streamed.insert(plan.geometry);
        if (plan.geometry != Geometry::kContiguous) continue;
        const std::pair<const char*, bool> choices[] = {
            {"buffered", plan.buffers > 0}, {"prefetched", plan.prefetch_bytes[0] != 0},
            {"streamed", plan.streaming},   {"split", plan.split_rows},
            {"threaded", plan.workers > 1}, {"not kept", !plan.resident},
            {"in blocks", plan.blocks > 1}};
        for (const auto& [a, has_a] : choices) {
          for (const auto& [b, has_b] : choices) {
            if (has_a && has_b) pairs.emplace(a, b);
          }
        }
      }
    }
  }
  // A strided output cannot stream. The options bring buffers to those that can.
  EXPECT_EQ(pairs.size(), 7 * 7 - 2);
  EXPECT_EQ(streamed, (std::set{Geometry::kContiguous, Geometry::kRowPerLane,
                                Geometry::kStridedBackward, Geometry::kContiguousBackward}));
}

TEST(Plans, ThreadsSplitRowsOnlyWhenThoseAreFewAndLong) {
  EXPECT_TRUE(plan_for(OpKind::kSoftmax, {1, 100003}, 7).split_rows);
  EXPECT_TRUE(plan_for(OpKind::kSoftmax, {3, 1000000}, 2).split_rows);
  EXPECT_FALSE(plan_for(OpKind::kSoftmax, {1, 100003}, 1).split_rows);
  EXPECT_FALSE(plan_for(OpKind::kSoftmax, {512, 50257}, 8).split_rows);
}

TEST(Plans, PermutedAndPaddedRowsAreNotCopied) {
  const std::vector<std::pair<Dims, Dims>> table = {
      {{50, 999}, {1000, 1}}, {{2, 99, 5, 7}, {3465, 1, 693, 99}}, {{50, 999}, {-999, 1}}};
  for (const auto& [shape, strides] : table) {
    const cpu::Plan plan = plan_for(OpKind::kSoftmax, shape, 1, strides);
    EXPECT_EQ(plan.geometry, Geometry::kContiguous);
    EXPECT_EQ(plan.buffers, 0);
  }
}

TEST(Plans, ALossOverAFewInterleavedRowsTakesSlabs) {
  constexpr std::int64_t kClasses = cpu::tuning::kSlabClasses;
  for (const OpKind op : {OpKind::kIndexLoss, OpKind::kDenseLoss}) {
    EXPECT_EQ(plan_for(op, {9, kClasses, 5}).geometry, Geometry::kSmallInner);
    EXPECT_EQ(plan_for(op, {9, kClasses - 1, 5}).geometry, Geometry::kRowPerLane);
  }
}

TEST(Plans, OnlyLargeOutputsStream) {
  constexpr std::int64_t kFloats = cpu::tuning::Thresholds{}.most_cached_bytes / sizeof(float);
  EXPECT_TRUE(plan_for(OpKind::kSoftmax, {kFloats / 2 / 9001 + 1, 9001}).streaming);
  EXPECT_TRUE(plan_for(OpKind::kSoftmax, {kFloats / 2 / 128 + 1, 128}).streaming);
  EXPECT_FALSE(plan_for(OpKind::kSoftmax, {256, 1024}).streaming);
}

TEST(Plans, WithSlowMissesALargeMemoryBoundOpPrefetchesInPlaceOfStreaming) {
  const Dims large = {8192, 1024};
  for (const bool is_slow : {false, true}) {
    const cpu::Plan plan = plan_for(OpKind::kSoftmaxBackward, large, 1, {}, is_slow);
    EXPECT_EQ(plan.streaming, !is_slow);
    EXPECT_EQ(plan.prefetch_bytes[0] > 0, is_slow);
    EXPECT_EQ(plan_for(OpKind::kSoftmaxBackward, {9, 99}, 1, {}, is_slow).prefetch_bytes[0], 0);
    EXPECT_TRUE(plan_for(OpKind::kLogSoftmaxBackward, large, 1, {}, is_slow).streaming);
  }
}

TEST(Plans, WithASlowL2OnlyStoresThroughTheCachesArePrefetched) {
  for (const Dims& shape : {Dims{100, 1024}, Dims{8192, 1024}}) {
    const cpu::Plan plan = plan_for(OpKind::kSoftmaxBackward, shape, 1, {}, false, true);
    EXPECT_EQ(plan.streaming, shape[0] > 100);
    EXPECT_NE(plan.prefetch_bytes[0] > 0, plan.streaming);
  }
}

TEST(Plans, ALargeMemoryBoundOpTakesOneOrTwoRowsAtATime) {
  EXPECT_EQ(plan_for(OpKind::kSoftmaxBackward, {9000, 101}).tile_rows, 2);
  EXPECT_EQ(plan_for(OpKind::kSoftmaxBackward, {9000, 128}).tile_rows, 1);
  EXPECT_GT(plan_for(OpKind::kSoftmaxBackward, {900, 128}).tile_rows, 2);
  EXPECT_GT(plan_for(OpKind::kLogSoftmaxBackward, {9000, 128}).tile_rows, 2);
}

TEST(Plans, ScratchIsBoundedForAnySize) {
  constexpr std::int64_t kHuge = std::int64_t{1} << 33;
  for (const Dims& shape :
       {Dims{kHuge, 3}, Dims{kHuge, 1000}, Dims{3, kHuge}, Dims{1, kHuge, 64}, Dims{2, kHuge, 7}}) {
    const cpu::Plan plan = plan_for(OpKind::kDenseLoss, shape, 64);
    EXPECT_LE(plan.worker_bytes(), 4U << 20U);
    EXPECT_LE(plan.shares, cpu::tuning::kShares);
    EXPECT_GE(plan.shares * plan.tiles_per_share, plan.tiles);
  }
  EXPECT_LE(plan_for(OpKind::kSoftmax, {2, kHuge, 7}, 64).worker_bytes(), 4U << 20U);
}

}  // namespace
}  // namespace softlane::test
