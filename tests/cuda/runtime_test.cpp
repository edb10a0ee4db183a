// Devices, streams, memory and errors, on the test runtime's two cards.
#include <gmock/gmock.h>

#include <cmath>
#include <thread>

#include "cuda/devices.h"
#include "support/plan_shapes.h"
#include "support/suite.h"
#include "test_runtime.h"

namespace softlane::test {
namespace {

using cuda::Buffer;
using cuda::Stream;
using testing::DoubleEq;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsNan;
using testing::ThrowsMessage;

constexpr DType kF64 = DType::kFloat64;

Device gpu(int index) { return {DeviceType::kCuda, index}; }

Array zeros(const Dims& shape, Device device) {
  return {kF64, shape, {}, Values(Array(kF64, shape, {}, {}, {}).view().numel(), 0), device};
}

void expect_next_call_works(int device = 0) {
  const Array x = zeros({1, 4}, gpu(device));
  ops::softmax(x, x);
  EXPECT_THAT(x.values(), Each(0.25));
}

TEST(CudaDevices, AnOpRunsOnTheDeviceOfItsViewsAndLeavesTheCurrentOne) {
  ASSERT_EQ(cuda::device_count(), 2);
  for (const int current : {1, 0}) {
    const cuda::DeviceScope scope(current);
    expect_next_call_works(1 - current);
    cuda::synchronize(1 - current);
    cuda::empty_cache();
    EXPECT_EQ(cuda::current_device(), current);
  }
}

TEST(CudaDevices, AMissingDeviceIsAnError) {
  const Array x = zeros(4, gpu(0));
  for (const int index : {2, -1}) {
    const MutableView nowhere(x.view().data(), kF64, 4, {}, gpu(index));
    const std::string message =
        "cuda:" + std::to_string(index) + ", but there is no such device (valid: cuda:0..cuda:1)";
    EXPECT_THAT([&] { ops::softmax(nowhere, nowhere); },
                ThrowsMessage<DeviceError>(HasSubstr("softmax: x is on " + message)));
    EXPECT_THAT([&] { cuda::synchronize(index); }, ThrowsMessage<DeviceError>(HasSubstr(message)));
    EXPECT_THAT([&] { cuda::memory_allocated(index); },
                ThrowsMessage<DeviceError>(HasSubstr(message)));
    EXPECT_THAT([&] { Buffer(8, {index}); }, ThrowsMessage<DeviceError>(HasSubstr(message)));
  }
  expect_next_call_works();
}

TEST(CudaDevices, MixingDevicesIsAnError) {
  const Array x = zeros({1, 4}, gpu(0));
  const Array other = zeros({1, 4}, gpu(1));
  const Array host = zeros({1, 4}, {});
  EXPECT_THAT([&] { ops::softmax(x, other); },
              ThrowsMessage<DeviceError>(
                  "softmax: out is on cuda:1, but x is on cuda:0; move out with .to('cuda:0')"));
  EXPECT_THAT([&] { ops::cross_entropy(x, host, zeros({}, gpu(0))); },
              ThrowsMessage<DeviceError>(HasSubstr("target is on cpu, but logits is on cuda:0")));
  for (const Array* elsewhere : {&other, &host}) {
    const View mislabelled(elsewhere->view().data(), kF64, {1, 4}, {}, gpu(0));
    EXPECT_THAT(
        [&] { ops::softmax(mislabelled, x); },
        ThrowsMessage<DeviceError>(HasSubstr("x is said to be on cuda:0, but its data is not")));
  }
  EXPECT_THAT(x.values(), Each(0));
  expect_next_call_works();
}

TEST(CudaDevices, AScalarGradOutputMayBeOnTheHost) {
  const Array x = zeros({1, 2}, gpu(1));
  const float three = 3;
  ops::cross_entropy_with_grad(x, Array(DType::kInt64, 1, {}, {0}, gpu(1)), View(&three, {}),
                               zeros({}, gpu(1)), x);
  EXPECT_THAT(x.values(), ElementsAre(DoubleEq(-1.5), DoubleEq(1.5)));
}

TEST(CudaDevices, ThreadsMayCallAtOnce) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([i] {
      for (int call = 0; call < 50; ++call) expect_next_call_works(i % 2);
    });
  }
}

TEST(CudaStreams, AnOpIsQueuedOnTheCallersStreamAndNeverWaits) {
  for (const int device : {0, 1}) {
    const Stream stream = cuda::runtime().create_stream(device);
    for (const std::int64_t classes : {4, 4096, 131072}) {
      const Array x = zeros({1, classes}, gpu(device));
      const Array weight(kF64, classes, {}, Values(classes, 2), gpu(device));
      const Array label(DType::kInt64, 1, {}, {0}, gpu(device));
      const Array loss = zeros({}, gpu(device));
      cuda::synchronize(device);
      cuda::host::take_journal();
      ops::cross_entropy_with_grad(x, label, {}, loss, x,
                                   {.weight = weight.view(), .label_smoothing = 0.5},
                                   {.stream = stream.handle});
      EXPECT_EQ(cuda::host::take_journal().waits, 0);
      // Reading waits for the default stream alone.
      EXPECT_THAT(loss.values(), ElementsAre(0));
      cuda::runtime().order(stream, {device});
      EXPECT_THAT(loss.values(), ElementsAre(DoubleEq(std::log(classes))));
    }
    cuda::runtime().destroy_stream(stream);
  }
}

TEST(CudaStreams, CopiesKeepTheOrderOfBothStreams) {
  const Stream first = cuda::runtime().create_stream(0);
  const Stream second = cuda::runtime().create_stream(1);
  std::array<float, 4> values = {1, 2, 3, 4};
  const Buffer a(sizeof(values), first);
  const Buffer b(sizeof(values), second);
  const Buffer c(sizeof(values), {1});
  cuda::copy_to_device(a.data(), first, values.data(), sizeof(values));
  values = {};
  cuda::copy(b.data(), second, a.data(), first, sizeof(values));
  cuda::copy(c.data(), {1}, b.data(), second, sizeof(values));
  cuda::copy_to_host(values.data(), c.data(), {1}, sizeof(values));
  EXPECT_THAT(values, ElementsAre(1, 2, 3, 4));
}

TEST(CudaKernels, PlainCallsOnHalvesTakeTheLeanKernels) {
  using core::OpKind;
  const auto is_general = [](OpKind op) {
    const cuda::OpKernels kernels =
        cuda::runtime().kernels(op, DType::kBFloat16, cuda::Accuracy::kFast);
    const auto launches = cuda::host::take_journal().launches;
    return launches.contains(kernels.in_registers.general) ||
           launches.contains(kernels.in_shared_memory.general);
  };
  for (const std::int64_t classes : {128, 4096, 50257}) {
    const Array x(DType::kBFloat16, {2, classes}, {}, Values(2 * classes, 0));
    const Array loss(DType::kBFloat16, {});
    const Array saved(DType::kFloat32, {2, 2});
    for (const DType label_type : {DType::kInt64, DType::kInt32}) {
      const Array labels(label_type, 2, {}, {1, -100});
      const bool is_unusual = label_type != DType::kInt64;
      cuda::host::take_journal();
      ops::cross_entropy_forward(x, labels, loss, saved);
      EXPECT_EQ(is_general(OpKind::kIndexLoss), is_unusual);
      ops::cross_entropy_backward(x, labels, saved, loss.view(), x);
      EXPECT_EQ(is_general(OpKind::kIndexLossBackward), is_unusual);
      ops::cross_entropy_with_grad(x, labels, {}, loss, x);
      EXPECT_EQ(is_general(OpKind::kIndexLoss), is_unusual);
    }
    ops::softmax(x, x);
    EXPECT_FALSE(is_general(OpKind::kSoftmax));
  }
}

TEST(CudaMemory, FreedMemoryIsKeptUntilTheCacheIsEmptied) {
  cuda::empty_cache();
  ASSERT_EQ(cuda::memory_allocated(1), 0);
  {
    const Buffer buffer(1000, {1});
    EXPECT_EQ(cuda::memory_allocated(1), 1000);
    EXPECT_EQ(cuda::memory_allocated(0), 0);
  }
  cuda::synchronize(1);
  EXPECT_EQ(cuda::memory_allocated(1), 0);
  EXPECT_GE(cuda::memory_reserved(1), 1000);
  cuda::empty_cache();
  EXPECT_EQ(cuda::memory_reserved(1), 0);
}

TEST(CudaMemory, RunningOutIsAnErrorThatLeavesTheArraysAlone) {
  const Array x = zeros({1, 4}, gpu(0));
  const Array label(DType::kInt64, 1, {}, {0});
  const Array loss = zeros({}, gpu(0));
  EXPECT_THAT(
      [] { Buffer(1ULL << 40U, {0}); },
      ThrowsMessage<MemoryError>(HasSubstr("could not allocate 1099511627776 bytes on cuda:0")));
  {
    const Buffer all(cuda::host::kDeviceBytes - cuda::memory_allocated(0), {0});
    EXPECT_THROW(ops::cross_entropy_with_grad(x, label, {}, loss, x), MemoryError);
    EXPECT_THAT(x.values(), Each(0));
  }
  // That memory's release is still waiting in its stream.
  ops::cross_entropy(x, label, loss);
  EXPECT_THAT(loss.values(), ElementsAre(DoubleEq(std::log(4))));
}

TEST(CudaLabels, ABadOneMakesItsLossNanAndIsReportedOnce) {
  constexpr const char* kMessage =
      "cross_entropy, in an earlier call on cuda:0: target.flatten()[2] is 4, but logits has 4 "
      "classes (valid: 0..3, or ignore_index=-100)";
  const Array logits(kF64, {2, 4, 2}, {Layout::kTransposed}, Values(16, 0));
  const Array labels(DType::kInt64, {2, 2}, {}, {0, -100, 4, 1});
  const Array losses(kF64, {2, 2});
  const std::vector<std::function<void()>> reporters = {
      cuda::check_errors, [] { cuda::synchronize(0); }, [&] { losses.values(); },
      [&] {
        cuda::runtime().synchronize(Stream{0});
        ops::softmax(losses, losses);
      }};
  for (const auto& report : reporters) {
    ops::cross_entropy(logits, labels, losses, {.reduction = ops::Reduction::kNone});
    EXPECT_THAT(report, ThrowsMessage<IndexError>(kMessage));
    EXPECT_THAT(losses.values(),
                ElementsAre(DoubleEq(std::log(4)), 0, IsNan(), DoubleEq(std::log(4))));
    expect_next_call_works();
  }
}

TEST(CudaLabels, BadOnesAreCaughtInEveryTierAndForm) {
  for (const Dims& shape : one_of_each_tier(DType::kFloat32)) {
    for (const int device : {0, 1}) {
      for (const Form form : {Form::kFused, Form::kForwardThenBackward}) {
        const Case c{
            .op = Op::kIndexLoss,
            .shape = shape,
            .loss = {.form = form, .reduction = ops::Reduction::kMean, .class_weights = true},
            .device = device};
        Inputs inputs = make_inputs(c);
        inputs.second.back() = form == Form::kFused ? -1 : 0x1p40;
        EXPECT_THROW(run(c, inputs), IndexError) << c;
        cuda::check_errors();
      }
    }
  }
}

TEST(CudaLabels, AHugeUnsignedOneIsNotMistakenForTheIgnoredOne) {
  const Array loss(kF64, {});
  // Every bit is set.
  ops::cross_entropy(zeros({1, 4}, gpu(0)), Array(DType::kUInt64, 1), loss, {.ignore_index = -1});
  EXPECT_THAT(cuda::check_errors, ThrowsMessage<IndexError>(HasSubstr("is 18446744073709551615,")));
  EXPECT_THAT(loss.values(), ElementsAre(IsNan()));
}

using CudaDeterminism = EachOpAndType;
INSTANTIATE_TEST_SUITE_P(, CudaDeterminism,
                         testing::Combine(testing::ValuesIn(kOps),
                                          testing::Values(DType::kFloat32)),
                         op_and_type_name);

TEST_P(CudaDeterminism, ForAnyOrderOfThreadsAndBlocks) {
  for (const Dims& shape : one_of_each_tier(DType::kFloat32)) {
    for (const int device : {0, 1}) {
      Case c = with_shape(shape);
      c.device = device;
      c.in_place = true;
      c.loss = all_options(device == 0 ? Form::kFused : Form::kForwardThenBackward,
                           ops::Reduction::kMean);
      Inputs inputs = make_inputs(c);
      cuda::host::set_order(cuda::host::Order::kForwards);
      const Outputs expected = run(c, inputs);
      cuda::host::set_order(cuda::host::Order::kBackwards);
      const Outputs got = run(c, inputs);
      cuda::host::set_order(std::nullopt);
      EXPECT_TRUE(got.elements == expected.elements && got.rows == expected.rows) << c;
    }
  }
}

}  // namespace
}  // namespace softlane::test
