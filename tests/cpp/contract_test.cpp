// The contract's table: every op in every dtype, over widths, values, plans and layouts.
#include "support/plan_shapes.h"
#include "support/suite.h"

namespace softlane::test {
namespace {

using Contract = EachOpAndType;
SOFTLANE_FOR_OPS(Contract, testing::ValuesIn(kOps));

constexpr std::int64_t kWidest = 4200;

// The ops share one walk, so beyond a few chunks of the widest register they take the widths in
// turn. Each still meets every remainder, as 29 has no factor in common with a register's lanes.
TEST_P(Contract, HoldsAtEveryWidth) {
  Case c = with_shape({3, 1});
  const int turn = static_cast<int>(c.op) * 4 + static_cast<int>(c.dtype);
  for (c.shape[1] = 1; c.shape[1] <= kWidest && !HasFailure(); ++c.shape[1]) {
    c.input.at_start = c.shape[1] % 3 == 0;
    if (c.shape[1] <= 200 || c.shape[1] % 29 % 28 == turn) expect_contract(c);
  }
}

TEST_P(Contract, HoldsForHostileAndSpecialValues) {
  const std::vector<Dims> shapes = {{40, 1},  {200, 2},    {70, 11},
                                    {24, 70}, {1, 53, 17}, {8, core::kBlockClasses + 70}};
  for (int kind = 0; kind < kLogitKinds; ++kind) {
    for (const Dims& shape : shapes) {
      Case c = with_shape(shape);
      c.logits = static_cast<Logits>(kind);
      if (shape[1] > 1000 && c.logits != Logits::kNotFinite) c.shape[0] = 3;
      expect_contract(c);
    }
  }
}

TEST_P(Contract, HoldsAtThePlansThresholds) {
  for (const Dims& shape : shapes_at_thresholds(std::get<DType>(GetParam()))) {
    expect_contract(with_shape(shape));
  }
}

TEST_P(Contract, HoldsForEveryPairOfLayouts) {
  for (const Dims& shape : {Dims{35, 9}, Dims{5, 70}, Dims{2, 6, 3, 23}, Dims{2, 51, 17}}) {
    for (const Layout input : kLayouts) {
      for (const Layout others : kLayouts) {
        Case c = with_shape(shape);
        c.input = {input};
        c.others = {others};
        c.loss = all_options(input < others ? Form::kFused : Form::kForwardThenBackward,
                             ops::Reduction::kNone);
        expect_contract(c);
      }
    }
  }
}

TEST_P(Contract, HoldsAtEveryMisalignment) {
  for (const Dims& shape : {Dims{19, 5}, Dims{2, 139}, Dims{1, 3, 67}}) {
    for (int gap = 0; gap < 64; ++gap) {
      Case c = with_shape(shape);
      c.input = {.gap = gap};
      c.others = {.gap = gap * 7 % 64};
      expect_contract(c);
    }
  }
}

TEST_P(Contract, HoldsWhenTheOutputIsTheInput) {
  for (const Dims& shape : one_of_each_plan()) {
    Case c = with_shape(shape);
    c.in_place = true;
    c.workers = 3;
    c.input = {shape[1] % 2 == 0 ? Layout::kPaddedRows : Layout::kDense};
    expect_contract(c);
  }
}

TEST_P(Contract, HoldsForMixedTypes) {
  for (const Dims& shape : {Dims{35, 9}, Dims{5, 139}, Dims{1, 51, 70}}) {
    for (const DType result : kFloatTypes) {
      for (const DType second : kFloatTypes) {
        Case c = with_shape(shape);
        c.result_type = result;
        c.second_type = second;
        expect_contract(c);
      }
    }
  }
}

using LossContract = EachOpAndType;
SOFTLANE_FOR_OPS(LossContract, testing::Values(Op::kIndexLoss, Op::kDenseLoss));

TEST_P(LossContract, HoldsForEveryCombinationOfOptions) {
  const std::array<Dims, 3> shapes = {Dims{21, 5}, Dims{7, 75}, Dims{1, 50, 17}};
  unsigned seed = 0;
  for (const Form form : {Form::kFused, Form::kForwardThenBackward, Form::kLossOnly}) {
    for (const auto reduction :
         {ops::Reduction::kNone, ops::Reduction::kSum, ops::Reduction::kMean}) {
      for (const double smoothing : {0.0, 0.1, 1.0}) {
        for (unsigned flags = 0; flags < 16; ++flags) {
          Case c = with_shape(shapes.at(++seed % 3));
          c.seed = seed;
          c.loss = {form,
                    reduction,
                    smoothing,
                    (flags & 1U) != 0,
                    (flags & 2U) != 0,
                    (flags & 4U) != 0,
                    (flags & 8U) != 0};
          expect_contract(c);
        }
      }
    }
  }
}

TEST_P(LossContract, HoldsWithAllOptionsForHostileValues) {
  for (int kind = 0; kind < kLogitKinds; ++kind) {
    for (const Dims& shape : {Dims{70, 3}, Dims{20, 70}, Dims{5, core::kBlockClasses + 70}}) {
      Case c = with_shape(shape);
      c.logits = static_cast<Logits>(kind);
      c.loss = all_options(kind % 2 == 0 ? Form::kFused : Form::kForwardThenBackward,
                           ops::Reduction::kNone);
      expect_contract(c);
    }
  }
}

// Each row has weights of its own, so many short rows try many ways for the roundings to add up.
TEST_P(LossContract, HoldsForManyDrawsOfTheWeights) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    Case c = with_shape({500, 3});
    c.seed = seed;
    c.loss = all_options(seed % 2 == 0 ? Form::kFused : Form::kForwardThenBackward,
                         seed % 3 == 0 ? ops::Reduction::kMean : ops::Reduction::kNone);
    c.loss.smoothing = seed % 4 < 2 ? 0 : 0.013 * seed;
    expect_contract(c);
  }
}

TEST_P(LossContract, HoldsInEveryPlanAndForm) {
  for (const Dims& shape : one_of_each_plan()) {
    for (const Form form : {Form::kForwardThenBackward, Form::kLossOnly}) {
      Case c = with_shape(shape);
      c.loss = {.form = form, .reduction = ops::Reduction::kMean, .ignores = true};
      c.workers = 4;
      expect_contract(c);
    }
  }
}

TEST_P(LossContract, TakesWeightsOfAnyType) {
  for (const DType type : kFloatTypes) {
    for (const auto reduction : {ops::Reduction::kNone, ops::Reduction::kMean}) {
      Case c = with_shape({40, 60});
      c.loss = all_options(Form::kFused, reduction);
      c.loss.weight_type = type;
      expect_contract(c);
    }
  }
}

TEST_P(LossContract, MeanOfHugeLossesDoesNotOverflow) {
  Case c = with_shape({3000, 6});
  c.logits = Logits::kMaskedByLowest;
  c.loss = {.reduction = ops::Reduction::kMean, .smoothing = 0.1};
  Inputs inputs = make_inputs(c);
  if (c.op == Op::kDenseLoss) std::fill(inputs.second.begin(), inputs.second.end(), 0.125);
  expect_contract(c, inputs);
}

TEST_P(LossContract, MeanOverNoWeightIsNanWithZeroGradient) {
  for (const Dims& shape : {Dims{5, 4}, Dims{5, 100}}) {
    Case c = with_shape(shape);
    c.loss.reduction = ops::Reduction::kMean;
    Inputs no_samples = make_inputs(c);
    no_samples.sample_weight.assign(5, 0);
    expect_contract(c, no_samples);
    Inputs no_classes = make_inputs(c);
    no_classes.class_weight.assign(shape[1], 0);
    expect_contract(c, no_classes);
    Inputs all_ignored = make_inputs(c);
    if (c.op == Op::kIndexLoss) all_ignored.second.assign(5, -100);
    expect_contract(c, all_ignored);
  }
}

TEST(IndexLabels, MayHaveAnyIntegerType) {
  for (int type = static_cast<int>(DType::kInt8); type <= static_cast<int>(DType::kUInt64);
       ++type) {
    expect_contract({.op = Op::kIndexLoss,
                     .shape = {300, 120},
                     .others = Placement{Layout::kReversed, 1},
                     .loss = {.ignores = true, .label_type = static_cast<DType>(type)}});
  }
}

}  // namespace
}  // namespace softlane::test
