// What the heads cost, and what they refuse. The contract's clauses hold their values.
#include "softlane/head.h"

#include <gmock/gmock.h>

#include <cmath>
#include <memory_resource>

#include "support/plain_products.h"

namespace softlane::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr DType kSingle = DType::kFloat32;

/// Notes the most bytes that it has given out at a time.
class CountingMemory final : public std::pmr::memory_resource {
 public:
  std::size_t peak() const { return peak_; }
  std::size_t in_use() const { return in_use_; }

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    peak_ = std::max(peak_, in_use_ += bytes);
    return std::pmr::new_delete_resource()->allocate(bytes, alignment);
  }
  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override {
    in_use_ -= bytes;
    std::pmr::new_delete_resource()->deallocate(data, bytes, alignment);
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::size_t in_use_ = 0;
  std::size_t peak_ = 0;
};

class Heads : public testing::Test {
 protected:
  void call(const ops::Linear& linear, const View& target, const ops::HeadGradients& gradients,
            const ops::HeadOptions& head = {}, const ops::LossOptions& options = {}) const {
    ops::linear_cross_entropy(linear, target, loss, options, gradients, head);
  }

  // NOLINTBEGIN(misc-non-private-member-variables-in-classes)
  const Array x{kSingle, {6, 4}, {}, Values(24, 1)};
  const Array w{kSingle, {5, 4}, {}, Values(20, 1)};
  const Array labels{DType::kInt64, 6, {}, {0, -100, 1, -100, 2, 3}};
  const Array loss{kSingle, {}};
  const Array dx{kSingle, {6, 4}};
  const Array dw{kSingle, {5, 4}};
  const ops::Linear layer{x.view(), w.view()};
  const ops::HeadGradients both{{&dx.view(), &dw.view()}};
  // NOLINTEND(misc-non-private-member-variables-in-classes)
};

TEST_F(Heads, OnlyWhatCountsIsMultiplied) {
  const auto products = [&](const ops::HeadGradients& gradients, ops::HeadOptions head) {
    PlainProducts counted;
    head.products = &counted;
    call(layer, labels, gradients, head);
    return static_cast<double>(counted.multiplications()) / (4 * 4 * 5);
  };
  EXPECT_EQ(products({}, {}), 1);
  EXPECT_EQ(products({{&dx.view()}}, {.memory_budget = 1}), 2);
  EXPECT_EQ(products(both, {.memory_budget = 1}), 3);
  const Array kept(DType::kUInt8, ops::kept_logits_bytes(layer, {}, true));
  EXPECT_EQ(products({}, {.kept_logits = {{kept.view()}}}), 1);
  EXPECT_EQ(products(both, {.kept_logits = {{kept.view(), true}}}), 2);
}

TEST_F(Heads, TheScratchHoldsTheBudgetAndNoCopyOfTheWeight) {
  constexpr std::int64_t kBudget = 200'000;
  const Array weight(DType::kBFloat16, {2000, 64}, {}, Values(128'000, 1));
  const Array one(DType::kBFloat16, 1, {}, {1});
  const Array label(DType::kInt64, 1, {}, {7});
  for (const std::int64_t tokens : {40, 400}) {
    CountingMemory memory;
    const Array grad(DType::kBFloat16, {tokens, 64});
    call({one.broadcast({tokens, 64}), weight.view()}, label.broadcast(tokens), {{&grad.view()}},
         {.memory_budget = kBudget, .memory = &memory});
    EXPECT_NEAR(loss.values()[0], std::log(2000.0), 1e-6);
    EXPECT_LT(memory.peak(), kBudget + 40 * tokens + 1000);
    EXPECT_GT(memory.peak(), kBudget / 2);
    EXPECT_EQ(memory.in_use(), 0);
  }
}

TEST_F(Heads, AnInterruptionEndsTheCallAndFreesItsMemory) {
  CountingMemory memory;
  const ops::HeadOptions head{
      .memory_budget = 1, .memory = &memory, .between_chunks = [] { throw Broken("stop"); }};
  EXPECT_THROW(call(layer, labels, both, head), Broken);
  EXPECT_EQ(memory.in_use(), 0);
}

TEST_F(Heads, BadArgumentsAreNamedAndNothingIsWritten) {
  const auto expect = [&]<class E>(const E& /*kind*/, const char* message,
                                   const std::function<void()>& work) {
    const std::string before = loss.bytes() + dx.bytes() + dw.bytes();
    EXPECT_THAT(work, ThrowsMessage<E>(HasSubstr(message)));
    EXPECT_TRUE(loss.bytes() + dx.bytes() + dw.bytes() == before) << message;
  };
  const ValueError value("");
  const TypeError type("");
  const Array bad(DType::kInt64, 6, {}, {0, 0, 0, 0, 5, 0});
  const Array doubles(DType::kFloat64, {5, 4});
  const Array halves(DType::kFloat16, {5, 4});
  const Array by_token(kSingle, 6);
  expect(IndexError(""), "target[4] is 5, but there are 5 classes",
         [&] { call(layer, bad, both); });
  expect(IndexError(""), "target[5] is 3, but there are 3 classes",
         [&] { call(layer, labels, both, {.num_classes = 3}); });
  expect(type, "target has dtype float32, but must hold integer",
         [&] { call(layer, by_token, both); });
  expect(value, "target has shape (5,), but must be (6,)",
         [&] { call(layer, bad.broadcast(5), both); });
  expect(value, "linear_weight has shape (5, 3), but must be (5, 4)", [&] {
    call({x.view(), w.broadcast({5, 3})}, labels, {});
  });
  expect(type, "linear_weight has dtype float16, but must have the input's", [&] {
    call({x.view(), halves.view()}, labels, both);
  });
  expect(type, "float64 mixes with no other", [&] {
    call({.input = x.view(), .weight = doubles.view(), .dtype = kSingle}, labels, both);
  });
  expect(type, "dtype is int8", [&] {
    call({.input = x.view(), .weight = w.view(), .dtype = DType::kInt8}, labels, both);
  });
  expect(value, "linear_bias has shape (6,), but must be (5,)", [&] {
    call({x.view(), w.view(), by_token.view()}, labels, both);
  });
  expect(value, "linear_bias is given, but linear_weight is not", [&] {
    call({x.view(), std::nullopt, by_token.view()}, labels, {});
  });
  expect(value, "the low-rank input has shape (5, 4)", [&] {
    call({x.view(), w.view(), std::nullopt, {{w.view(), w.view()}}}, labels, both);
  });
  expect(value, "input has shape (), but needs", [&] {
    call({x.broadcast({}), w.view()}, labels, {});
  });
  expect(value, "grad_weight has shape (6, 4)",
         [&] { call(layer, labels, {{.weight = &dx.view()}}); });
  expect(value, "grad_bias is asked for, but linear_bias is not",
         [&] { call(layer, labels, {{.bias = &dx.view()}}); });
  expect(value, "grad_input overlaps input", [&] {
    call(layer, labels, {{&x.view(), &dw.view()}});
  });
  expect(value, "grad_output has shape (6,)", [&] {
    call(layer, labels, {both.grads, &by_token.view()});
  });
  expect(value, "entropy_grad is given", [&] {
    call(layer, labels, {both.grads, nullptr, &by_token.view()});
  });
  expect(value, "memory_budget is 0", [&] { call(layer, labels, both, {.memory_budget = 0}); });
  expect(value, "num_classes is 6, but must be from 1 to the 5",
         [&] { call(layer, labels, both, {.num_classes = 6}); });
  expect(value, "kept_logits has dtype float32",
         [&] { call(layer, labels, both, {.kept_logits = {{by_token.view()}}}); });
  expect(value, "weight has shape (6,), but must be (5,)",
         [&] { call(layer, labels, both, {}, {.weight = by_token.view()}); });
  expect(value, "a shard or a dim is given", [&] { call(layer, labels, both, {}, {.dim = 0}); });
  expect(value, "temperature is 0", [&] { call(layer, labels, both, {}, {.temperature = 0}); });
  expect(MemoryError(""), "could not allocate",
         [&] { call(layer, labels, both, {.memory = std::pmr::null_memory_resource()}); });
  expect(value, "teacher_weight has shape (6, 4), but must be (5, 4)", [&] {
    ops::linear_distillation_loss(layer, {x.view(), x.view()}, {.loss = &loss.view()}, {}, both);
  });
  expect(IndexError(""), "index[0, 0] is -100, but there are 5 classes (valid: 0..4, or -1)", [&] {
    const Array index(DType::kInt64, {6, 1}, {}, Values(6, -100));
    ops::linear_gather_logprobs(layer, index, Array(kSingle, {6, 1}), {.ignore_index = -1}, both);
  });
}

TEST_F(Heads, AScaledGradientKeepsItsZeros) {
  const Array gradient(kSingle, 3, {}, {0, 1, -2});
  const Array out(DType::kBFloat16, 3, {Layout::kReversed});
  ops::scale_gradient(gradient, Array(kSingle, {}, {}, {HUGE_VAL}), out);
  EXPECT_THAT(out.values(), testing::ElementsAre(0, HUGE_VAL, -HUGE_VAL));
  ops::scale_gradient(gradient, Array(DType::kFloat16, {}, {}, {3}), gradient);
  EXPECT_THAT(gradient.values(), testing::ElementsAre(0, 3, -6));
  ops::scale_gradient(x.broadcast({}), w.broadcast({}), loss);
  EXPECT_EQ(loss.values()[0], 1);
}

}  // namespace
}  // namespace softlane::test
