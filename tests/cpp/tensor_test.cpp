// The tensor library from C++. tests/tensor compares its ops with PyTorch's.
#include <gmock/gmock.h>

#include <cmath>
#include <sstream>

#include "core/random.h"
#include "softlane/softlane.h"
#include "support/array.h"

namespace softlane::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using testing::ThrowsMessage;

Tensor matrix(std::vector<float> values, const Dims& shape, bool requires_grad = false) {
  return tensor(View(values.data(), shape),
                {.device = test_device(), .requires_grad = requires_grad});
}

TEST(Tensors, PhiloxGivesThePublishedAnswers) {
  const auto zero = core::philox({0, 0}, 0);
  EXPECT_EQ(std::pair(zero.low, zero.high), std::pair(0xe169c58d6627e8d5UL, 0x9b00dbd8bc57ac4cUL));
  const auto pi = core::philox({0x85a308d3243f6a88, 0x0370734413198a2e}, 0x299f31d0a4093822);
  EXPECT_EQ(std::pair(pi.low, pi.high), std::pair(0x94fdccebd16cfe09UL, 0x24126ea15001e420UL));
}

TEST(Tensors, ComputeAndPrint) {
  const Tensor x = matrix({1, 2, 3, 4, 5, 6}, {2, 3});
  EXPECT_THAT((2 * x.t()[1] - 0.5).to_vector(), ElementsAre(3.5, 9.5));
  EXPECT_THAT(x.index({Ellipsis{}, Slice{.step = 2}}).sum(0).to_vector(), ElementsAre(5, 9));
  EXPECT_THAT(x[x > 4].to_vector<int>(), ElementsAre(5, 6));
  EXPECT_THAT((x == 2)[0].to_vector<bool>(), ElementsAre(false, true, false));
  EXPECT_THAT(x.max(1).indices.to_vector<std::int64_t>(), ElementsAre(2, 2));
  EXPECT_THAT(softmax(x * 0, 0).to_vector(), Each(0.5));
  EXPECT_EQ((std::ostringstream() << x.cpu() / 2).str(),
            "tensor([[0.5000, 1.0000, 1.5000],\n        [2.0000, 2.5000, 3.0000]])");
}

TEST(Tensors, LoopsReachEveryRemainderInEveryDType) {
  for (const DType dtype :
       {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64, DType::kInt64}) {
    for (const int count :
         {1, 2, 3, 7, 8, 15, 17, 31, 32, 33, 63, 64, 65, 127, 1023, 1025, 70001}) {
      std::vector<float> values(count);
      double sum = 0;
      for (int i = 0; i < count; ++i)
        sum += values[i] = i + 1 == count ? 12.0F : static_cast<float>(1 + i % 11);
      const Tensor x = matrix(values, count).to(dtype);
      EXPECT_EQ((x + x - x).to_vector(), values);
      EXPECT_EQ(x.to(DType::kFloat64).sum().item(), sum);
      EXPECT_EQ(x.argmax().item(), count - 1);
      EXPECT_EQ((x.unsqueeze(1) * arange(0, 3, 1, {dtype, x.device()})).argmax(1).min().item(), 2);
      const double tolerance = size_of(dtype) == 2 ? 0.1 : 4e-6;
      EXPECT_THAT((x.log().exp() - x).to_vector(), Each(FloatNear(0, tolerance)));
    }
  }
}

TEST(Tensors, GradientsFlowThroughAChangeInPlaceOfAView) {
  const Tensor x = matrix({1, 2, 3, 4}, {2, 2}, true);
  const Tensor y = x * 1;
  const Tensor column = y.t()[0];
  y[1].mul_(x[0]);
  // y = ((x00, x01), (x10 x00, x11 x01))
  (y.sum() + 10 * column.sum()).backward();
  EXPECT_THAT(x.grad().to_vector(), ElementsAre(11 + 11 * 3, 1 + 4, 11 * 1, 2));
}

TEST(Tensors, AGraphDeeperThanTheStackRunsAndIsFreed) {
  const Tensor x = ones(1, {.requires_grad = true});
  Tensor y = x;
  for (int i = 0; i < 100000; ++i) y = y + x;
  y.backward();
  EXPECT_EQ(x.grad().item(), 100001);
}

TEST(Tensors, BadCallsThrow) {
  const Tensor x = matrix({1, 2}, 2, true);
  EXPECT_THAT([&] { x.grad().shape(); }, ThrowsMessage<ValueError>(HasSubstr("not defined")));
  EXPECT_THAT([&] { x.add_(1); }, ThrowsMessage<Error>(HasSubstr("leaf")));
  EXPECT_THROW(x.view({3}), ShapeError);
  EXPECT_THROW(x.to(DType::kInt8), DTypeError);
  EXPECT_THROW(x[2], IndexError);
  EXPECT_THROW(x.cuda(99), DeviceError);
}

TEST(Tensors, AViewOfOtherMemoryKeepsItsOwner) {
  auto memory = std::make_shared<std::array<double, 2>>();
  const std::weak_ptr<void> watcher = memory;
  Tensor last = from_view({memory->data(), 2}, memory)[-1];
  last.fill_(3);
  EXPECT_THAT(*std::exchange(memory, nullptr), ElementsAre(0, 3));
  EXPECT_FALSE(watcher.expired());
  last = {};
  EXPECT_TRUE(watcher.expired());
}

class Scaled : public nn::Module {
 public:
  Tensor forward(const Tensor& x) override { return (*layer_)(x)*scale_; }

 private:
  std::shared_ptr<nn::Linear> layer_ = register_module("layer", std::make_shared<nn::Linear>(2, 1));
  Tensor scale_ = register_parameter("scale", ones({}));
};

TEST(Products, AModuleTakesAScaledStepUnderAutocast) {
  Scaled model;
  optim::SGD optimizer(model.parameters(), {.lr = 0.5});
  model.to(test_device());
  nn::StateDict state = {{"layer.weight", matrix({1, 2}, {1, 2})}, {"scale", full({}, 2.0)}};
  EXPECT_THAT([&] { model.load_state_dict(state); },
              ThrowsMessage<Error>(HasSubstr("missing: ['layer.bias']")));
  state["layer.bias"] = zeros(1);
  model.load_state_dict(state);

  // The first step overflows float16, and is left out.
  optim::GradScaler scaler({.init_scale = 8192});
  for (int step = 0; step < 2; ++step) {
    optimizer.zero_grad();
    const Autocast autocast(test_device().type, DType::kFloat16);
    scaler.scale(model(matrix({3, 4}, {1, 2})).sum().to(DType::kFloat32)).backward();
    scaler.step(optimizer);
    scaler.update();
  }
  EXPECT_EQ(scaler.get_scale(), 4096);
  EXPECT_THAT(model.state_dict().at("layer.weight").to_vector(), ElementsAre(1 - 3, 2 - 4));
  EXPECT_EQ(model.state_dict().at("scale").item(), 2 - 5.5);
}

}  // namespace
}  // namespace softlane::test
