// The contract's table: every op in every dtype, over widths, values, plans and layouts.
#include "support/clauses.h"

#include <algorithm>

#include "support/decoding.h"
#include "support/formats.h"
#include "support/full_card.h"
#include "support/heads.h"
#include "support/last_dim.h"
#include "support/linear.h"
#include "support/plan_shapes.h"
#include "support/plan_sweep.h"
#include "support/random_cases.h"

namespace softlane::test {
namespace {

Case with_shape(Case c, const Dims& shape) {
  c.shape = shape;
  return c;
}

constexpr std::int64_t kWidest = 4200;

// The ops share one walk, so beyond a few quads of the widest register they take the widths in
// turn. Each still meets every remainder, as 29 has no factor in common with a register's lanes.
void holds_at_every_width(const Case& base) {
  Case c = with_shape(base, {3, 1});
  const int turn = static_cast<int>(c.op) * 4 + static_cast<int>(c.dtype);
  for (c.shape[1] = 1; c.shape[1] <= kWidest; ++c.shape[1]) {
    c.input.at_start = c.shape[1] % 3 == 0;
    if (c.shape[1] <= 200 || c.shape[1] % 29 % 28 == turn) expect_contract(c);
  }
}

void holds_for_hostile_and_special_values(const Case& base) {
  const std::vector<Dims> shapes = {{40, 1},  {200, 2},    {70, 11},
                                    {24, 70}, {1, 53, 17}, {8, core::kBlockClasses + 70}};
  for (int kind = 0; kind < kLogitKinds; ++kind) {
    for (const Dims& shape : shapes) {
      Case c = with_shape(base, shape);
      c.logits = static_cast<Logits>(kind);
      if (shape[1] > 1000 && c.logits != Logits::kNotFinite) c.shape[0] = 3;
      expect_contract(c);
    }
  }
}

void holds_at_the_plans_thresholds(const Case& base) {
  for (const Dims& shape : shapes_at_thresholds(base.dtype)) {
    Case c = with_shape(base, shape);
    // A GPU sums the losses of many rows in two steps.
    if (shape[0] > 4000) c.loss.reduction = ops::Reduction::kMean;
    expect_contract(c);
  }
}

void holds_for_every_pair_of_layouts(const Case& base) {
  for (const Dims& shape : {Dims{35, 9}, Dims{5, 70}, Dims{2, 6, 3, 23}, Dims{2, 51, 17}}) {
    for (const Layout input : kLayouts) {
      for (const Layout others : kLayouts) {
        Case c = with_shape(base, shape);
        c.input = {input};
        c.others = {others};
        c.loss = all_options(input < others ? Form::kFused : Form::kForwardThenBackward,
                             ops::Reduction::kNone);
        expect_contract(c);
      }
    }
  }
}

void holds_at_every_misalignment(const Case& base) {
  for (const Dims& shape : {Dims{19, 5}, Dims{2, 139}, Dims{1, 3, 67}}) {
    for (int gap = 0; gap < 64; ++gap) {
      Case c = with_shape(base, shape);
      c.input = {.gap = gap};
      c.others = {.gap = gap * 7 % 64};
      expect_contract(c);
    }
  }
}

void holds_when_the_output_is_the_input(const Case& base) {
  for (const Dims& shape : one_of_each_plan()) {
    Case c = with_shape(base, shape);
    c.in_place = true;
    c.workers = 3;
    c.input = {shape[1] % 2 == 0 ? Layout::kPaddedRows : layout_for_plan(shape)};
    expect_contract(c);
  }
}

void holds_for_mixed_types(const Case& base) {
  for (const Dims& shape : {Dims{35, 9}, Dims{5, 139}, Dims{1, 51, 70}}) {
    for (const DType result : kFloatTypes) {
      for (const DType second : kFloatTypes) {
        Case c = with_shape(base, shape);
        c.result_type = result;
        c.second_type = second;
        // These give a saved softmax entries that are subnormal in float32.
        if (result == DType::kFloat64 && shape[0] == 5) c.logits = Logits::kSpread;
        expect_contract(c);
      }
    }
  }
}

void holds_for_every_combination_of_options(const Case& base) {
  // An odd number of shapes, so that each meets every set of flags.
  const std::array<Dims, 5> shapes = {Dims{21, 5}, Dims{7, 75}, Dims{1, 50, 17}, Dims{2, 197, 3},
                                      Dims{1, 203, 5}};
  unsigned seed = 0;
  for (const Form form : {Form::kFused, Form::kForwardThenBackward, Form::kLossOnly}) {
    for (const auto reduction :
         {ops::Reduction::kNone, ops::Reduction::kSum, ops::Reduction::kMean}) {
      for (const double smoothing : {0.0, 0.1, 1.0}) {
        for (unsigned flags = 0; flags < 16; ++flags) {
          Case c = with_shape(base, shapes.at(++seed % shapes.size()));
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

void holds_with_all_options_for_hostile_values(const Case& base) {
  for (int kind = 0; kind < kLogitKinds; ++kind) {
    for (const Dims& shape :
         {Dims{70, 3}, Dims{20, 70}, Dims{3, 197, 6}, Dims{5, core::kBlockClasses + 70}}) {
      Case c = with_shape(base, shape);
      c.logits = static_cast<Logits>(kind);
      c.loss = all_options(kind % 2 == 0 ? Form::kFused : Form::kForwardThenBackward,
                           ops::Reduction::kNone);
      expect_contract(c);
    }
  }
}

// Each row has weights of its own, so many short rows try many ways for the roundings to add up.
void holds_for_many_draws_of_the_weights(const Case& base) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    Case c = with_shape(base, {500, 3});
    c.seed = seed;
    c.loss = all_options(seed % 2 == 0 ? Form::kFused : Form::kForwardThenBackward,
                         seed % 3 == 0 ? ops::Reduction::kMean : ops::Reduction::kNone);
    c.loss.smoothing = seed % 4 < 2 ? 0 : 0.013 * seed;
    expect_contract(c);
  }
}

void holds_in_every_plan_and_form(const Case& base) {
  for (const Dims& shape : one_of_each_plan()) {
    for (const Form form : {Form::kForwardThenBackward, Form::kLossOnly}) {
      Case c = with_shape(base, shape);
      c.loss = {.form = form, .reduction = ops::Reduction::kMean, .ignores = true};
      c.input = {layout_for_plan(shape)};
      c.workers = 4;
      expect_contract(c);
    }
  }
}

void takes_weights_of_any_type(const Case& base) {
  for (const DType type : kFloatTypes) {
    for (const auto reduction : {ops::Reduction::kNone, ops::Reduction::kMean}) {
      Case c = with_shape(base, {40, 60});
      c.loss = all_options(Form::kFused, reduction);
      c.loss.weight_type = type;
      expect_contract(c);
    }
  }
}

void mean_of_huge_losses_does_not_overflow(const Case& base) {
  Case c = with_shape(base, {3000, 6});
  c.logits = Logits::kMaskedByLowest;
  c.loss = {.reduction = ops::Reduction::kMean, .smoothing = 0.1};
  Inputs inputs = make_inputs(c);
  if (c.op == Op::kDenseLoss) std::fill(inputs.second.begin(), inputs.second.end(), 0.125);
  expect_contract(c, inputs);
  // Now the weighted losses of single rows overflow too.
  inputs.sample_weight.assign(c.shape[0], 1000);
  expect_contract(c, inputs);
}

void mean_over_no_weight_is_nan_with_zero_gradient(const Case& base) {
  for (const Dims& shape : {Dims{5, 4}, Dims{5, 100}}) {
    Case c = with_shape(base, shape);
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

void takes_labels_of_any_integer_type(const Case& base) {
  for (int type = static_cast<int>(DType::kInt8); type <= static_cast<int>(DType::kUInt64);
       ++type) {
    expect_contract({.op = base.op,
                     .dtype = base.dtype,
                     .shape = {300, 120},
                     .others = Placement{Layout::kReversed, 1},
                     .loss = {.ignores = true, .label_type = static_cast<DType>(type)}});
  }
}

Case through_log_prob(const Case& base, const Dims& shape, unsigned turn) {
  Case c = with_shape(base, shape);
  c.logits = static_cast<Logits>(turn % kLogitKinds);
  c.input = {kLayouts.at(turn % 3 == 0 ? turn / 3 % kLayouts.size() : 0)};
  c.loss = {.form = Form::kThroughLogProb,
            .reduction = turn % 2 == 0 ? ops::Reduction::kMean : ops::Reduction::kSum,
            .sample_weights = c.op == Op::kIndexLoss && turn % 4 < 2,
            .grad_output = true};
  return c;
}

void holds_for_the_training_ops(const Case& base) {
  auto turn = static_cast<unsigned>(base.dtype);
  for (int kind = 0; kind < kLogitKinds; ++kind) {
    for (const Dims& shape : {Dims{70, 3}, Dims{9, 70}, Dims{2, 50, 9}, Dims{2, 197, 3}}) {
      expect_contract(through_log_prob(base, shape, ++turn));
    }
  }
  for (const Dims& shape : tests_run_on_gpu() ? one_of_each_tier(base.dtype) : one_of_each_plan()) {
    Case c = through_log_prob(base, shape, ++turn);
    c.workers = 3;
    expect_contract(c);
  }
  if (base.op == Op::kDenseLoss) return;
  const Case c = through_log_prob(base, {5, 100}, 0);
  Inputs no_weight = make_inputs(c);
  no_weight.sample_weight.assign(5, 0);
  expect_contract(c, no_weight);
}

// A GPU's tiers begin at other widths than the CPU's plans, and depend on the card.
void holds_in_every_tier(const Case& base) {
  unsigned turn = static_cast<unsigned>(base.op) * 4 + static_cast<unsigned>(base.dtype);
  for (const Dims& shape : one_of_each_tier(base.dtype)) {
    for (int device = 0; device < cuda::device_count(); ++device) {
      Case c = with_shape(base, shape);
      c.device = device;
      c.logits = static_cast<Logits>(++turn % kLogitKinds);
      c.in_place = turn % 3 == 0;
      c.input = {turn % 4 == 0 ? Layout::kPaddedRows : Layout::kDense};
      c.others = {.gap = static_cast<int>(turn % 5 / 3 * size_of(c.dtype))};
      c.loss =
          all_options(static_cast<Form>(turn / 2 % 3), static_cast<ops::Reduction>(turn / 5 % 3));
      if (turn % 7 < 3) c.loss = {.form = c.loss.form};
      if (turn % 7 == 3 || turn % 7 == 4) c.loss.smoothing = 0;
      expect_contract(c);
    }
  }
}

// A result in the logits' own type would hide all but the largest errors of a fast exponential.
void gives_float32_results_of_halves(const Case& base) {
  std::vector<Dims> shapes = {{24, 2}, {24, 200}, {8, 3001}};
  if (tests_run_on_gpu()) shapes.insert(shapes.end(), {{4, 60001}, {1, 700, 9}});
  for (int kind = 0; kind < kLogitKinds; ++kind) {
    for (const Dims& shape : shapes) {
      Case c = with_shape(base, shape);
      c.logits = static_cast<Logits>(kind);
      c.result_type = DType::kFloat32;
      c.seed = kind + static_cast<unsigned>(c.dtype);
      c.loss = {.form = Form::kLossOnly, .class_weights = kind % 3 == 0};
      expect_contract(c);
    }
  }
}

// Five dims of rows that do not continue each other are more than a launch's parameters hold.
void holds_for_deeply_nested_rows(const Case& base) {
  Case c = with_shape(base, {2, 9, 2, 3, 2, 3});
  c.input = {Layout::kPaddedRows};
  c.others = {Layout::kTransposed};
  c.loss = all_options(Form::kForwardThenBackward, ops::Reduction::kNone);
  expect_contract(c);
}

enum class Scope {
  kEveryOp,
  kSoftmax,
  kLogSumExp,
  kLosses,
  kIndexLoss,
  kRowResultsOfHalves,
  kOnCpu,
  kProducts,
  kOnGpu,
  kSoftmaxOnGpu
};

struct Row {
  const char* name;
  void (*check)(const Case& base);
  Scope scope;
};

constexpr Row kTable[] = {
    {"HoldsAtEveryWidth", holds_at_every_width, Scope::kEveryOp},
    {"HoldsForHostileAndSpecialValues", holds_for_hostile_and_special_values, Scope::kEveryOp},
    {"HoldsAtThePlansThresholds", holds_at_the_plans_thresholds, Scope::kEveryOp},
    {"HoldsForEveryPairOfLayouts", holds_for_every_pair_of_layouts, Scope::kEveryOp},
    {"HoldsAtEveryMisalignment", holds_at_every_misalignment, Scope::kEveryOp},
    {"HoldsWhenTheOutputIsTheInput", holds_when_the_output_is_the_input, Scope::kEveryOp},
    {"HoldsForMixedTypes", holds_for_mixed_types, Scope::kEveryOp},
    {"HoldsForEveryCombinationOfOptions", holds_for_every_combination_of_options, Scope::kLosses},
    {"HoldsWithAllOptionsForHostileValues", holds_with_all_options_for_hostile_values,
     Scope::kLosses},
    {"HoldsForManyDrawsOfTheWeights", holds_for_many_draws_of_the_weights, Scope::kLosses},
    {"HoldsInEveryPlanAndForm", holds_in_every_plan_and_form, Scope::kLosses},
    {"TakesWeightsOfAnyType", takes_weights_of_any_type, Scope::kLosses},
    {"MeanOfHugeLossesDoesNotOverflow", mean_of_huge_losses_does_not_overflow, Scope::kLosses},
    {"MeanOverNoWeightIsNanWithZeroGradient", mean_over_no_weight_is_nan_with_zero_gradient,
     Scope::kLosses},
    {"HoldsForTheTrainingOps", holds_for_the_training_ops, Scope::kLosses},
    {"HoldsWithMasks", holds_with_masks, Scope::kSoftmax},
    {"HoldsWithBiasesAndFactors", holds_with_biases_and_factors, Scope::kLogSumExp},
    {"HoldsWithExtras", holds_with_extras, Scope::kLosses},
    {"TakesLabelsOfAnyIntegerType", takes_labels_of_any_integer_type, Scope::kIndexLoss},
    {"HoldsForRandomCases", holds_for_random_cases, Scope::kEveryOp},
    {"SamplesRandomCases", samples_random_cases, Scope::kSoftmax},
    {"PenalizesRandomCases", penalizes_random_cases, Scope::kSoftmax},
    {"DecodesRandomCases", decodes_random_cases, Scope::kSoftmax},
    {"DistillsRandomCases", distills_random_cases, Scope::kSoftmax},
    {"HeadsHoldForRandomCases", heads_hold_for_random_cases, Scope::kSoftmax},
    {"MultipliesAtEveryRemainder", multiplies_at_every_remainder, Scope::kProducts},
    {"GivesFloat32ResultsOfHalves", gives_float32_results_of_halves, Scope::kRowResultsOfHalves},
    {"HoldsOnEveryPlan", holds_on_every_plan, Scope::kOnCpu},
    {"HoldsInEveryTier", holds_in_every_tier, Scope::kOnGpu},
    {"SamplesInEveryTier", samples_in_every_tier, Scope::kSoftmaxOnGpu},
    {"DistillsInEveryTier", distills_in_every_tier, Scope::kSoftmaxOnGpu},
    {"HoldsWithTheCardFull", holds_with_the_card_full, Scope::kOnGpu},
    {"HoldsForDeeplyNestedRows", holds_for_deeply_nested_rows, Scope::kEveryOp},
};

void passes_its_self_check() {
  for (int device = 0; device < cuda::device_count(); ++device) {
    for (const auto& [family, failure] : cuda::self_check(device)) {
      if (!failure.empty()) throw std::runtime_error(std::string(family) + ": " + failure);
    }
  }
}

bool applies(Scope scope, Op op, DType dtype) {
  if (scope == Scope::kRowResultsOfHalves) {
    return is_half(dtype) && (op == Op::kLogSumExp || op == Op::kIndexLoss);
  }
  if (scope == Scope::kOnGpu) return tests_run_on_gpu();
  if (scope == Scope::kSoftmaxOnGpu) return op == Op::kSoftmax && tests_run_on_gpu();
  if (scope == Scope::kOnCpu) return !tests_run_on_gpu();
  if (scope == Scope::kProducts) return op == Op::kSoftmax && !tests_run_on_gpu();
  if (scope == Scope::kSoftmax) return op == Op::kSoftmax;
  if (scope == Scope::kLogSumExp) return op == Op::kLogSumExp;
  if (scope == Scope::kIndexLoss) return op == Op::kIndexLoss;
  return scope == Scope::kEveryOp || is_loss(op);
}

}  // namespace

std::vector<Clause> contract_clauses() {
  std::vector<Clause> clauses;
  for (const Row& row : kTable) {
    for (const Op op : kOps) {
      for (const DType dtype : kFloatTypes) {
        if (!applies(row.scope, op, dtype)) continue;
        clauses.push_back({row.name + ("/" + name_of(op, dtype)),
                           [=] { row.check({.op = op, .dtype = dtype, .shape = {}}); }});
      }
    }
  }
  if (tests_run_on_gpu())
    clauses.push_back({"PassesItsSelfCheck/every_family", passes_its_self_check});
  return clauses;
}

}  // namespace softlane::test
