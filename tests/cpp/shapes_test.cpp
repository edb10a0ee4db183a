// Ranks, dims, broadcasts and empty arrays, against values worked out by hand.
#include <gmock/gmock.h>

#include <cmath>

#include "softlane/ops.h"
#include "support/array.h"

namespace softlane::test {
namespace {

using testing::DoubleEq;
using testing::Each;
using testing::ElementsAre;
using testing::IsNan;
using testing::Pointwise;

constexpr DType kF64 = DType::kFloat64;

/// Logits whose exponentials are `weights`.
Values logs(Values weights) {
  for (double& weight : weights) weight = std::log(weight);
  return weights;
}

TEST(Shapes, AnyDimOrDimsMayBeTheClasses) {
  const Array x(kF64, {2, 2, 2}, {}, logs({1, 3, 1, 1, 1, 1, 3, 5}));
  const std::vector<std::pair<Dims, Values>> table = {
      {0, {2, 4, 4, 6}}, {-2, {2, 4, 4, 6}}, {-1, {4, 2, 2, 8}},
      {{0, 2}, {6, 10}}, {{2, 1}, {6, 10}},  {{0, 1, 2}, {16}},
  };
  for (const auto& [dims, sums] : table) {
    const Array out(kF64, Dims(std::vector<std::int64_t>(3 - dims.size(), 2)));
    ops::logsumexp(x, out, dims);
    EXPECT_THAT(out.values(), Pointwise(DoubleEq(), logs(sums)));
  }
  const Array kept(kF64, {1, 2, 1});
  ops::logsumexp(x, kept, {0, -1});
  EXPECT_THAT(kept.values(), Pointwise(DoubleEq(), logs({6, 10})));
  const Array p(kF64, {2, 2, 2});
  ops::softmax(x, p, {0, 2});
  EXPECT_THAT(p.values(),
              Pointwise(DoubleEq(), Values{1 / 6., .5, .1, .1, 1 / 6., 1 / 6., .3, .5}));
}

TEST(Shapes, RankMayBe64) {
  Dims shape(std::vector<std::int64_t>(kMaxRank, 1));
  shape[0] = shape[kMaxRank - 1] = 2;
  const Array x(kF64, shape, {}, logs({1, 3, 4, 1}));
  ops::softmax(x, x, 63);
  EXPECT_THAT(x.values(), Pointwise(DoubleEq(), Values{.25, .75, .8, .2}));
}

TEST(Shapes, AZeroDimensionalArrayIsOneClass) {
  const Array x(kF64, {}, {}, {7});
  const Array out(kF64, {});
  ops::softmax(x, out, 0);
  EXPECT_THAT(out.values(), ElementsAre(DoubleEq(1)));
  ops::log_softmax(x, out);
  EXPECT_THAT(out.values(), ElementsAre(0));
  ops::logsumexp(x, out);
  EXPECT_THAT(out.values(), ElementsAre(7));
}

TEST(Shapes, EveryInputMayBeBroadcast) {
  for (const std::int64_t classes : {4, 400}) {
    const Array five(kF64, {}, {}, {5});
    const Array label(DType::kInt8, {}, {}, {1});
    const View per_row = five.broadcast(3);
    const Array loss(kF64, 3);
    const Array grad(kF64, {3, classes});
    ops::cross_entropy_with_grad(five.broadcast({3, classes}), label.broadcast(3), per_row, loss,
                                 grad,
                                 {.weight = five.broadcast(classes),
                                  .reduction = ops::Reduction::kNone,
                                  .sample_weight = per_row});
    const auto count = static_cast<double>(classes);
    EXPECT_THAT(loss.values(), Each(DoubleEq(25 * std::log(count))));
    EXPECT_DOUBLE_EQ(grad.values()[2 * classes], 125 / count);
    EXPECT_DOUBLE_EQ(grad.values()[2 * classes + 1], 125 / count - 125);
  }
}

TEST(Shapes, EmptyArraysGiveWhatPyTorchGives) {
  const Array no_rows(kF64, {0, 3});
  const Array no_classes(kF64, {2, 0});
  ops::softmax(no_rows, no_rows);
  ops::softmax(no_classes, no_classes);
  EXPECT_TRUE(no_rows.gaps_are_intact() && no_classes.gaps_are_intact());

  const Array per_row(kF64, 2);
  ops::logsumexp(no_classes, per_row);
  EXPECT_THAT(per_row.values(), Each(-HUGE_VAL));
  ops::cross_entropy(no_classes, no_classes, per_row, {.reduction = ops::Reduction::kNone});
  EXPECT_THAT(per_row.values(), Each(0));

  const Array no_labels(DType::kInt64, 0);
  const Array loss(kF64, {});
  for (const auto& [logits, target] :
       {std::pair(&no_rows, &no_labels), std::pair(&no_classes, &no_classes)}) {
    ops::cross_entropy(*logits, *target, loss, {.reduction = ops::Reduction::kSum});
    EXPECT_THAT(loss.values(), ElementsAre(0));
    ops::cross_entropy(*logits, *target, loss);
    EXPECT_THAT(loss.values(), ElementsAre(IsNan()));
  }
}

TEST(Values, AConfidentRowKeepsItsSmallLoss) {
  const Array logits(DType::kFloat32, 2, {}, {30, 0});
  const Array label(DType::kInt32, {}, {}, {0});
  const Array loss(DType::kFloat32, {});
  const Array grad(DType::kFloat32, 2);
  ops::cross_entropy_with_grad(logits, label, std::nullopt, loss, grad);
  EXPECT_FLOAT_EQ(loss.values()[0], 9.357623e-14F);
  EXPECT_FLOAT_EQ(grad.values()[0], -9.357623e-14F);
  EXPECT_FLOAT_EQ(grad.values()[1], 9.357623e-14F);
}

TEST(Values, TheSavedStatisticsAreMaxAndRest) {
  const Array logits(kF64, {1, 3}, {}, logs({8, 2, 8}));
  const Array label(DType::kInt64, 1, {}, {0});
  const Array loss(kF64, {});
  const Array statistics(kF64, {1, 2});
  ops::cross_entropy_forward(logits, label, loss, statistics);
  EXPECT_THAT(statistics.values(), Pointwise(DoubleEq(), Values{std::log(8), 1.25}));
}

TEST(Values, ANanWithAnyPayloadStaysNanInBFloat16) {
  // Every bit is set.
  const Array nan(DType::kFloat32, {});
  for (const std::int64_t classes : {8, 80}) {
    const Array logits(DType::kBFloat16, {9, classes}, {}, Values(9 * classes, 1));
    const Array labels(DType::kInt64, 9, {}, Values(9, 0));
    const Array loss(DType::kBFloat16, {});
    const auto expect_nan = [&](auto op) {
      const Array out(DType::kBFloat16, {9, classes}, {}, Values(9 * classes, 1));
      op(out);
      EXPECT_THAT(out.values(), Each(IsNan()));
    };
    expect_nan([&](const Array& out) { ops::softmax(nan.broadcast({9, classes}), out); });
    expect_nan([&](const Array& out) {
      ops::cross_entropy_with_grad(logits, labels, nan.view(), loss, out);
    });
    expect_nan([&](const Array& out) {
      ops::cross_entropy_with_grad(
          logits, labels, {}, loss, out,
          {.weight = nan.broadcast(classes), .reduction = ops::Reduction::kSum});
    });
  }
}

}  // namespace
}  // namespace softlane::test
