#include <gmock/gmock.h>

#include <set>

#include "planning.h"
#include "support/formats.h"
#include "support/plan_shapes.h"

namespace softlane::test {
namespace {

using core::OpKind;
using cuda::Limits;
using cuda::Plan;
using cuda::Tier;

constexpr Limits kH100{132, cuda::tuning::kMostBlockBytes, 16, INT32_MAX};
constexpr Limits kA100{108, cuda::tuning::kMostBlockBytes, 1, INT32_MAX};
constexpr Limits kRtx3090{82, 99 << 10, 1, INT32_MAX};

template <class F>
void for_each_op_and_type(F f) {
  for (int op = 0; op <= static_cast<int>(OpKind::kDenseLossBackward); ++op) {
    for (const DType dtype : kFloatTypes) {
      SCOPED_TRACE("op " + std::to_string(op) + ", " + std::string(name_of(dtype)));
      f(static_cast<OpKind>(op), dtype);
    }
  }
}

std::set<Tier> tiers_of(OpKind op, bool has_clusters) {
  std::set<Tier> tiers = {Tier::kRegisters, Tier::kBlock, Tier::kSplit, Tier::kRowPerLane};
  // With nothing to reduce, there is no reason to keep a long row together.
  if (op == OpKind::kIndexLossBackward) return tiers;
  tiers.insert(Tier::kStreamed);
  if (has_clusters) tiers.insert(Tier::kCluster);
  return tiers;
}

/// For rows that start packs.
core::Problem held_rows(DType dtype, const Dims& shape, int inputs) {
  alignas(cuda::kPackBytes) static const char kAligned = 0;
  const View view(&kAligned, dtype, shape);
  core::Problem problem(shape[0], shape[1], dtype == DType::kFloat64);
  for (int i = 0; i < inputs; ++i) core::Folding(view, 1U << 1U).fold(view, problem.inputs[i]);
  return problem;
}

TEST(CudaPlan, AnH100HoldsAVocabularyForSamplingAndDistillation) {
  for (const std::int64_t classes : {32768, 151936, 262144}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
      const Dims shape = {4096, classes};
      EXPECT_EQ(cuda::plan_selection(held_rows(dtype, shape, 1), kH100).geometry.slices, 1);
      EXPECT_EQ(cuda::plan_distillation(held_rows(dtype, shape, 2), true, kH100).geometry.slices,
                1);
    }
  }
  const Plan one = cuda::plan_selection(held_rows(DType::kBFloat16, {1, 151936}, 1), kH100);
  EXPECT_EQ(one.geometry.cluster, 16);
}

TEST(CudaPlan, TheContractSuiteReachesEveryTierOfSamplingAndDistillation) {
  const std::vector<Limits> machines[] = {{kH100},
                                          {cuda::runtime().limits(0), cuda::runtime().limits(1)}};
  for (const std::vector<Limits>& cards : machines) {
    for (const DType dtype : kFloatTypes) {
      std::set<Tier> sampled;
      std::set<Tier> distilled;
      for (const Limits& limits : cards) {
        for (const Dims& shape : shapes_of_held_rows(limits, dtype, 1)) {
          sampled.insert(cuda::plan_selection(held_rows(dtype, shape, 1), limits).tier);
        }
        for (const Dims& shape : shapes_of_held_rows(limits, dtype, 2)) {
          distilled.insert(cuda::plan_distillation(held_rows(dtype, shape, 2), false, limits).tier);
        }
      }
      EXPECT_EQ(sampled, (std::set{Tier::kBlock, Tier::kCluster, Tier::kStreamed}));
      EXPECT_EQ(distilled, sampled);
    }
  }
}

TEST(CudaPlan, TheContractSuiteReachesEveryTierWithEveryOp) {
  for_each_op_and_type([](OpKind op, DType dtype) {
    std::set<Tier> reached;
    std::set<bool> splits_across;
    for (const Dims& shape : one_of_each_tier(dtype)) {
      for (const int device : {0, 1}) {
        const Plan plan = plan_for(op, dtype, shape, cuda::runtime().limits(device));
        reached.insert(plan.tier);
        if (plan.tier == Tier::kRowPerLane) splits_across.insert(plan.geometry.parts > 1);
      }
    }
    EXPECT_EQ(reached, tiers_of(op, true));
    EXPECT_EQ(splits_across.size(), 2);
  });
}

// These are the shapes that scripts/gpu-check runs under compute-sanitizer.
TEST(CudaPlan, TheContractSuiteReachesEveryTierOnEachRealCard) {
  for_each_op_and_type([](OpKind op, DType dtype) {
    for (const Limits& limits : {kH100, kA100, kRtx3090}) {
      std::set<Tier> reached;
      std::set<bool> splits_across;
      for (const auto& shapes : {one_of_each_tier(dtype), shapes_that_fill(limits, dtype)}) {
        for (const Dims& shape : shapes) {
          const Plan plan = plan_for(op, dtype, shape, limits);
          reached.insert(plan.tier);
          if (plan.tier == Tier::kRowPerLane) splits_across.insert(plan.geometry.parts > 1);
        }
      }
      EXPECT_EQ(reached, tiers_of(op, limits.cluster_blocks > 1)) << limits.multiprocessors;
      EXPECT_EQ(splits_across.size(), 2);
    }
  });
}

TEST(CudaPlan, RowsStayOnTheChipAsFarAsTheCardAllows) {
  struct Row {
    Limits limits;
    Dims shape;
    Tier tier;
  };
  const std::vector<Row> table = {
      {kH100, {65536, 10}, Tier::kRegisters}, {kH100, {8192, 512}, Tier::kRegisters},
      {kH100, {8192, 1024}, Tier::kBlock},    {kH100, {8192, 16384}, Tier::kBlock},
      {kH100, {8192, 50257}, Tier::kCluster}, {kH100, {8192, 262144}, Tier::kCluster},
      {kH100, {1, 128256}, Tier::kCluster},   {kH100, {8192, 1000000}, Tier::kStreamed},
      {kH100, {2, 10000000}, Tier::kSplit},   {kH100, {8, 21, 128, 128}, Tier::kRowPerLane},
      {kA100, {8192, 32768}, Tier::kBlock},   {kA100, {8192, 50257}, Tier::kStreamed},
      {kA100, {1, 128256}, Tier::kSplit},     {kRtx3090, {8192, 32768}, Tier::kStreamed},
  };
  for (const auto& [limits, shape, tier] : table) {
    for (const OpKind op : {OpKind::kSoftmax, OpKind::kIndexLoss}) {
      EXPECT_EQ(plan_for(op, DType::kFloat32, shape, limits).tier, tier)
          << shape[0] << 'x' << shape[1];
    }
  }
}

void expect_covers(const Plan& plan, std::int64_t rows, std::int64_t row_bytes,
                   const Limits& limits) {
  const cuda::Geometry& g = plan.geometry;
  const std::int64_t part_bytes =
      std::int64_t{g.slices} * g.slice_packs * g.cluster * cuda::kPackBytes;
  // An odd row may start at the last element of a pack.
  EXPECT_GE(part_bytes * g.parts,
            row_bytes + (rows > 1 && row_bytes % 16 != 0 && g.team > 1 ? 8 : 0));
  EXPECT_LT(part_bytes * (g.parts - 1), row_bytes + cuda::kPackBytes);
  std::int64_t covered = 0;
  cuda::for_each_grid(plan, rows * g.parts, limits,
                      [&](std::int64_t first, const cuda::LaunchShape& shape) {
                        EXPECT_EQ(first, covered);
                        EXPECT_TRUE(shape.blocks > 0 && shape.blocks <= INT32_MAX &&
                                    shape.blocks % shape.cluster == 0);
                        EXPECT_LE(shape.threads, cuda::kMostThreads);
                        EXPECT_LE(shape.cluster, limits.cluster_blocks);
                        EXPECT_LE(shape.shared_bytes, limits.block_shared_bytes);
                        covered += shape.blocks / shape.cluster * (shape.threads / g.team);
                      });
  EXPECT_GE(covered, rows * g.parts);
  EXPECT_LT(covered, rows * g.parts + plan.threads);
}

TEST(CudaPlan, CoversAnyShapeWithinTheLimitsOfTheCard) {
  constexpr std::int64_t kBeyond = (std::int64_t{1} << 31) + 5;
  std::vector<Dims> shapes = {{kBeyond, 3},     {64 * kBeyond, 100}, {kBeyond, 5000},
                              {kBeyond, 50257}, {1, kBeyond},        {3, 8 * kBeyond},
                              {5000, kBeyond},  {65537, 65537},      {1, 21, kBeyond},
                              {1, kBeyond, 9},  {kBeyond, 3, 512}};
  for (std::int64_t classes = 1; classes < 3000000; classes += classes / 8 + 1) {
    for (const std::int64_t rows : {1, 100, 100000}) shapes.push_back({rows, classes});
  }
  for_each_op_and_type([&](OpKind op, DType dtype) {
    for (const Limits& limits : {kH100, kA100, kRtx3090}) {
      for (const Dims& shape : shapes) {
        expect_covers(plan_for(op, dtype, shape, limits),
                      shape[0] * (shape.size() > 2 ? shape[2] : 1),
                      shape[1] * static_cast<std::int64_t>(size_of(dtype)), limits);
        ASSERT_FALSE(HasFailure()) << shape[0] << 'x' << shape[1];
      }
    }
  });
}

}  // namespace
}  // namespace softlane::test
