// Inputs that take the plans for rows and batches beyond the caches.
#include <cmath>

#include "support/plan_shapes.h"
#include "support/suite.h"

namespace softlane::test {
namespace {

namespace tuning = cpu::tuning;

TEST(LongRows, HoldOnBothSidesOfWhatIsKept) {
  constexpr std::int64_t kKept = tuning::Thresholds{}.kept_bytes / sizeof(float);
  for (const Op op : {Op::kSoftmax, Op::kIndexLoss}) {
    for (const std::int64_t classes : {kKept, kKept + 1}) {
      for (const int workers : {1, 3}) {
        expect_contract({.op = op,
                         .shape = {2, classes},
                         .logits = Logits::kAscending,
                         .in_place = workers == 1,
                         .workers = workers});
      }
    }
  }
}

TEST(LongRows, HoldWhenASlabIsTooLargeToKeep) {
  for (const Op op : {Op::kSoftmax, Op::kIndexLoss, Op::kDenseLoss}) {
    for (const int workers : {1, 3}) {
      expect_contract({.op = op,
                       .shape = {2, tuning::Thresholds{}.kept_bytes / sizeof(float) / 3 + 1, 3},
                       .logits = Logits::kAscending,
                       .workers = workers});
    }
  }
}

TEST(LongRows, HoldWhenThreadsJoinMoreThanOnce) {
  constexpr std::int64_t kClasses =
      std::int64_t{tuning::Thresholds{}.shared_blocks} * core::kBlockClasses + 5;
  expect_contract(
      {.op = Op::kLogSoftmax, .shape = {1, kClasses}, .logits = Logits::kTwoValued, .workers = 5});
  expect_contract({.op = Op::kDenseLoss, .shape = {1, kClasses}, .workers = 5});
}

TEST(LargeBatches, HoldWithStreamingStores) {
  constexpr std::int64_t kFloats = tuning::Thresholds{}.most_cached_bytes / sizeof(float);
  const std::vector<Case> cases = {
      {.op = Op::kSoftmax, .shape = {kFloats / 2 / 9001 + 1, 9001}},
      {.op = Op::kIndexLoss, .shape = {kFloats / 2 / 128 + 1, 128}, .loss = {.ignores = true}},
      {.op = Op::kDenseLoss, .dtype = DType::kBFloat16, .shape = {kFloats / 3 / 4099 + 1, 8197}},
      {.op = Op::kLogSoftmax, .shape = {kFloats / 2 / 3120 + 1, 3, 1040}},
      {.op = Op::kSoftmaxBackward, .shape = {kFloats / 3 / 3003 + 1, 3, 1001}},
      {.op = Op::kLogSoftmaxBackward, .shape = {kFloats / 3 / 601 + 1, 601}},
      {.op = Op::kSoftmaxBackward, .shape = {kFloats / 3 / 128 + 1, 128}},
  };
  for (const Case& c : cases) expect_contract(c);
}

TEST(LargeBatches, ReducedLossDoesNotDrift) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
    expect_contract(
        {.op = Op::kIndexLoss,
         .dtype = dtype,
         .shape = {300000, 2},
         .logits = Logits::kConstant,
         .loss = {
             .form = Form::kLossOnly, .reduction = ops::Reduction::kMean, .class_weights = true}});
  }
}

// The next two broadcast a little memory to more than 2^32 elements.

TEST(BeyondFourBillion, ElementsInABatch) {
  constexpr std::int64_t kSide = 65537;
  std::vector<float> row(kSide, 0);
  row.back() = 12;
  std::vector<std::int32_t> labels(kSide, kSide - 1);
  labels.back() = 0;
  float loss = 0;
  ops::cross_entropy(View(row.data(), {kSide, kSide}, {0, 1}), View(labels.data(), kSide),
                     MutableView(&loss, {}), {.reduction = ops::Reduction::kSum});
  EXPECT_FLOAT_EQ(loss, kSide * std::log1p((kSide - 1) * std::exp(-12.0)) + 12);
}

TEST(BeyondFourBillion, ClassesInARow) {
  constexpr std::int64_t kRepeats = (1 << 18) + 1;
  constexpr std::int64_t kRun = 1 << 14;
  std::vector<float> run(kRun, -1);
  run.front() = 3;
  float result = 0;
  ops::logsumexp(View(run.data(), {kRepeats, kRun}, {0, 1}), MutableView(&result, {}), {0, 1});
  EXPECT_FLOAT_EQ(result, std::log(kRepeats * (std::exp(3.0) + (kRun - 1) * std::exp(-1.0))));
}

}  // namespace
}  // namespace softlane::test
