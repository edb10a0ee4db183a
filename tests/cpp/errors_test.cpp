// Bad input: the error's type and message, and that nothing was written.
#include <gmock/gmock.h>

#include <cmath>
#include <functional>
#include <random>
#include <set>

#include "ops/overlap.h"
#include "softlane/head.h"
#include "support/array.h"

namespace softlane::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr DType kF32 = DType::kFloat32;

class Errors : public testing::Test {
 protected:
  struct Row {
    const char* message;
    std::function<void()> call;
  };

  template <class E>
  void expect_each(const std::vector<Row>& table) {
    const auto memory = [&] { return x.bytes() + out.bytes() + loss.bytes() + pairs.bytes(); };
    const std::string before = memory();
    for (const Row& row : table) {
      EXPECT_THAT(row.call, ThrowsMessage<E>(HasSubstr(row.message)));
      EXPECT_TRUE(memory() == before) << row.message;
    }
  }

  void fused(const View& target, const ops::LossOptions& options = {},
             const Context& context = {}) {
    ops::cross_entropy_with_grad(x, target, std::nullopt, loss, out, options, context);
  }

  static float* data(const Array& array) { return static_cast<float*>(array.view().data()); }

  // NOLINTBEGIN(misc-non-private-member-variables-in-classes)
  const Array x{kF32, {2, 3}, {}, {1, 2, 3, 4, 5, 6}};
  const Array out{kF32, {2, 3}};
  const Array loss{kF32, {}};
  const Array pairs{kF32, {2, 2}};
  const Array labels{DType::kInt64, 2, {}, {0, 2}};
  // NOLINTEND(misc-non-private-member-variables-in-classes)
};

TEST_F(Errors, WhatOnlyCppCanAskForIsChecked) {
  using enum ops::DistillationStage::Kind;
  constexpr ops::Reduction kNone = ops::Reduction::kNone;
  const Array rows(kF32, 2);
  const Array summaries(kF32, {1, 2, 7});
  const Array narrow(kF32, {2, ops::kDistillationSummaryValues});
  const ops::Linear layer{x.view(), x.view()};
  const auto distill = [&](const ops::DistillationResults& results,
                           const ops::DistillationStage& stage) {
    ops::distillation_loss(x, x, results, {}, nullptr, {}, stage);
  };
  expect_each<ValueError>({
      {"must be (shards, ..., 7)", [&] { ops::merge_shards(x, {}, {}); }},
      {"the results may be", [&] { ops::merge_shards(summaries, {.grad = &out.view()}, {}); }},
      {"lacks with_entropy", [&] { ops::merge_shards(summaries, {.entropy = &rows.view()}, {}); }},
      {"must lie among its all_classes, 4",
       [&] {
         ops::loss_forward(x, labels, {.summary = &out.view()},
                           {.reduction = kNone, .shard = {{2, 4}}});
       }},
      {"must be a LossResult",
       [&] { ops::loss_result_form(static_cast<ops::LossResult>(9), x, labels); }},
      {"dense, aligned array of float64", [&] { distill({.summary = &narrow.view()}, {}); }},
      {"the stage is 9", [&] { distill({}, {static_cast<ops::DistillationStage::Kind>(9)}); }},
      {"summaries must be given", [&] { distill({}, {kFinish}); }},
      {"no result but the summary", [&] { distill({.loss = &loss.view()}, {kNormalizers}); }},
      {"must be kMean or kSum",
       [&] { ops::softmax_cross_entropy(x, x, loss, std::nullopt, kNone); }},
      {"must both be given", [&] { ops::linear_distillation_loss(layer, {x.view()}, {}); }},
      {"grad or summary is asked for",
       [&] { ops::linear_distillation_loss(layer, layer, {.grad = &out.view()}); }},
      {"needs a weight and no shards",
       [&] {
         ops::linear_cross_entropy({x.view()}, labels, loss, {}, {},
                                   {.kept_logits = {{out.view()}}});
       }},
  });
  expect_each<TypeError>({
      {"correct has dtype float32",
       [&] { ops::loss_forward(x, labels, {.loss = &loss.view(), .correct = &rows.view()}); }},
      {"correct has dtype float32",
       [&] { ops::linear_token_logprobs(layer, labels, {.correct = &rows.view()}); }},
      {"must hold integer labels",
       [&] { ops::loss_forward(x, x, {.loss = &loss.view(), .entropy = &rows.view()}); }},
      {"label has dtype float32",
       [&] { ops::sparse_softmax_cross_entropy(x, rows, std::nullopt, loss); }},
      {"but must be int64", [&] { ops::sample(x, rows, std::nullopt, {}, {}); }},
  });
}

TEST_F(Errors, OutOfRangeIsAnIndexError) {
  const auto huge = static_cast<std::uint64_t>(-100);
  expect_each<IndexError>({
      {"softmax: dim is 2, but x has shape (2, 3) (valid: -2..1)",
       [&] { ops::softmax(x, out, 2); }},
      {"logsumexp: dim is -3",
       [&] {
         ops::logsumexp(x, loss, {0, -3});
       }},
      {"dim is 5, but logits has shape (2, 3)", [&] { fused(labels, {.dim = 5}); }},
      {"logits is 0-D", [&] { ops::cross_entropy(loss, labels, loss); }},
      {"cross_entropy_with_grad: target[1] is 3, but logits has 3 classes (valid: 0..2, or "
       "ignore_index=-100)",
       [&] {
         fused(Array(DType::kInt8, 2, {}, {0, 3}));
       }},
      {"target[0] is -100",
       [&] {
         fused(Array(DType::kInt32, 2, {}, {-100, 0}), {.ignore_index = 7});
       }},
      {"target[0] is 18446744073709551516", [&] { fused(View(&huge, 2, 0)); }},
      {"target[1, 0] is -1",
       [&] {
         ops::cross_entropy(Array(kF32, {2, 3, 2}, {Layout::kTransposed}),
                            Array(DType::kInt16, {2, 2}, {}, {0, 0, -1, 9}), loss);
       }},
  });
}

TEST_F(Errors, BadShapesOptionsAndOverlapsAreValueErrors) {
  expect_each<ValueError>({
      {"out has shape (2, 2), but must be (2, 3)", [&] { ops::log_softmax(x, pairs); }},
      {"grad has shape (2, 2), but must be (2, 3)", [&] { ops::softmax_backward(pairs, x, out); }},
      {"out has shape (2, 3), but must be (2, 1)", [&] { ops::logsumexp(x, out); }},
      {"may name dim 1 only once",
       [&] {
         ops::softmax(x, out, {1, -1});
       }},
      {"target has shape (3,), but must be (2,)", [&] { fused(Array(DType::kInt64, 3)); }},
      {"labels need an integer dtype", [&] { fused(Array(kF32, 2)); }},
      {"weight has shape (2,), but must be (3,)",
       [&] { fused(labels, {.weight = View(data(x), 2)}); }},
      {"sample_weight has shape (3,)", [&] { fused(labels, {.sample_weight = View(data(x), 3)}); }},
      {"loss has shape (), but must be (2,)",
       [&] { fused(labels, {.reduction = ops::Reduction::kNone}); }},
      {"reduction is 9", [&] { fused(labels, {.reduction = static_cast<ops::Reduction>(9)}); }},
      {"label_smoothing is 1.5, but must be from 0 to 1",
       [&] { fused(labels, {.label_smoothing = 1.5}); }},
      {"label_smoothing is nan", [&] { fused(labels, {.label_smoothing = std::nan("")}); }},
      {"ignore_index is 0, but a target of probabilities", [&] { fused(x, {.ignore_index = 0}); }},
      {"grad_output has shape (2,), but must be ()",
       [&] { ops::cross_entropy_with_grad(x, labels, View(data(x), 2), loss, out); }},
      {"statistics has shape (2, 3), but must be (2, 2)",
       [&] { ops::cross_entropy_forward(x, labels, loss, out); }},
      {"out partly overlaps x",
       [&] { ops::softmax(View(data(x), 5), MutableView(data(x) + 1, 5)); }},
      {"out partly overlaps x",
       [&] {
         ops::softmax(x, MutableView(data(x), {2, 3}, {1, 2}));
       }},
      {"its elements overlap",
       [&] {
         ops::softmax(x, MutableView(data(out), {2, 3}, {0, 1}));
       }},
      {"grad overlaps weight", [&] { fused(labels, {.weight = View(data(out), 3)}); }},
      {"loss overlaps logits", [&] { ops::cross_entropy(x, labels, MutableView(data(x), {})); }},
      {"sizes must be 0 or more",
       [&] {
         fused(View(data(x), {2, -3}));
       }},
      {"needs 2 strides",
       [&] {
         fused(View(data(x), {2, 3}, 1));
       }},
      {"the most that softlane can address",
       [&] {
         fused(View(data(x), {1LL << 40, 1LL << 40}));
       }},
      {"the most that softlane can address", [&] { fused(View(data(x), 4, INT64_MIN / 2)); }},
      {"data is null", [&] { fused(View(nullptr, kF32, 2)); }},
      {"the rank is above 64", [&] { ops::softmax(x, out, Dims(std::vector<std::int64_t>(65))); }},
      {"the count is 0, but must be from 1 to 1024", [] { set_num_threads(0); }},
  });
}

TEST_F(Errors, UnsupportedTypesAreTypeErrors) {
  expect_each<TypeError>({
      {"softmax: x has dtype int64, but must be float16, bfloat16, float32 or float64",
       [&] { ops::softmax(labels, out); }},
      {"weight has dtype int64", [&] { fused(labels, {.weight = labels.view()}); }},
      {"statistics has dtype float32, but must be float64",
       [&] {
         ops::cross_entropy_forward(Array(DType::kFloat64, {2, 3}), labels, loss, pairs);
       }},
  });
}

TEST_F(Errors, AnotherDeviceIsADeviceError) {
  const View elsewhere(data(x), {2, 3}, {}, {DeviceType::kCuda, 99});
  expect_each<DeviceError>({
      {"softmax: x is on cuda:99", [&] { ops::softmax(elsewhere, out); }},
      {"target is on cuda:99, but logits is on cpu; move target with .to('cpu')",
       [&] { fused(elsewhere); }},
  });
}

TEST_F(Errors, AFailedAllocationIsAMemoryError) {
  Workspace empty(std::pmr::null_memory_resource());
  expect_each<MemoryError>({
      {"bytes of scratch memory", [&] { ops::softmax(x, out, 1, {.workspace = &empty}); }},
      {"bytes of scratch memory", [&] { fused(labels, {}, {.workspace = &empty}); }},
  });
}

TEST(Overlap, AgreesWithListingEveryByte) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the same cases on every run
  const auto between = [&](int low, int high) {
    return low + static_cast<std::int64_t>(random() % (high - low + 1));
  };
  std::array<std::byte, 4096> memory{};
  const auto draw = [&](std::set<const std::byte*>& bytes) {
    View view(&memory[2048 + between(-60, 60)], between(0, 1) == 0 ? kF32 : DType::kFloat16,
              {between(1, 4), between(1, 4)}, {between(-20, 20), between(-6, 6)});
    const auto size = static_cast<std::int64_t>(size_of(view.dtype()));
    for (std::int64_t i = 0; i < view.numel() * size; ++i) {
      const std::int64_t element = i / size % view.shape()[0] * view.strides()[0] +
                                   i / size / view.shape()[0] * view.strides()[1];
      bytes.insert(static_cast<const std::byte*>(view.data()) + element * size + i % size);
    }
    return view;
  };
  for (int trial = 0; trial < 3000; ++trial) {
    std::set<const std::byte*> first;
    std::set<const std::byte*> second;
    const View a = draw(first);
    const View b = draw(second);
    if (first.size() < a.numel() * size_of(a.dtype())) {
      EXPECT_TRUE(ops::may_overlap_itself(a));
    }
    first.merge(second);  // Leaves the common bytes behind.
    EXPECT_EQ(ops::may_overlap(a, b), !second.empty()) << trial;
  }
}

}  // namespace
}  // namespace softlane::test
