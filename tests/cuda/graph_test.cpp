// Calls that are captured in a graph, and what softlane does beside another library's capture.
#include <cuda_runtime_api.h>
#include <gmock/gmock.h>

#include <cmath>
#include <cstdlib>

#include "cuda/devices.h"
#include "global_memory.h"
#include "softlane/cuda.h"
#include "softlane/distillation.h"
#include "softlane/head.h"
#include "support/formats.h"
#include "support/plan_shapes.h"
#include "support/suite.h"

namespace softlane::test {
namespace {

/// A stream of the current device, and the graph that was last captured from it.
class Recorder {
 public:
  explicit Recorder(unsigned flags = cudaStreamNonBlocking) {
    cudaStreamCreateWithFlags(&stream_, flags);
  }

  cuda::Stream stream() const { return {cuda::current_device(), stream_}; }

  /// Returns whether the capture of `work(context)` has succeeded.
  template <class F>
  bool capture(F&& work) {
    cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal);
    EXPECT_NO_THROW(work(Context{.stream = stream_}));
    return cudaStreamEndCapture(stream_, &captured_) == cudaSuccess && instantiate();
  }

  bool instantiate() { return cudaGraphInstantiate(&graph_, captured_, 0) == cudaSuccess; }

  bool replay() const {
    return cudaGraphLaunch(graph_, stream_) == cudaSuccess &&
           cudaStreamSynchronize(stream_) == cudaSuccess;
  }

 private:
  cudaStream_t stream_ = nullptr;
  cudaGraph_t captured_ = nullptr;
  cudaGraphExec_t graph_ = nullptr;
};

TEST(CudaGraphs, TheTestRuntimeRefusesWhatCudaDoes) {
  Recorder blocking(cudaStreamDefault);
  Recorder recorder;
  void* pinned = nullptr;
  float value = 0;
  const auto use_default_stream = [&](const Context& /*context*/) {
    cudaMemcpyAsync(&value, &value, 0, cudaMemcpyDefault, nullptr);
  };
  EXPECT_FALSE(recorder.capture([](const Context& /*context*/) { cudaDeviceSynchronize(); }));
  EXPECT_FALSE(recorder.capture([](const Context& context) {
    cudaStreamSynchronize(static_cast<cudaStream_t>(context.stream));
  }));
  EXPECT_FALSE(recorder.capture([&](const Context& /*context*/) { cudaHostAlloc(&pinned, 8, 0); }));
  EXPECT_FALSE(blocking.capture(use_default_stream));
  EXPECT_TRUE(recorder.capture(use_default_stream));
  cuda::synchronize(0);

  ASSERT_TRUE(recorder.capture(
      [&](const Context& /*context*/) { cuda::runtime().allocate(8, recorder.stream()); }));
  EXPECT_TRUE(recorder.replay());
  EXPECT_FALSE(recorder.replay()) << "a graph that does not free what it allocates";
}

TEST(CudaGraphs, AHeadIsReplayedOnNewLabelsAndReportsABadOneLater) {
  const Array input(DType::kFloat16, {3, 2}, {}, Values(6, 1));
  const Array weight(DType::kFloat16, {4, 2}, {}, Values(8, 0));
  const Array labels(DType::kInt64, 3, {}, {0, 0, 0});
  const Array loss(DType::kFloat32, {});
  const Array grad(DType::kFloat16, {4, 2});
  const auto head = [&](const Context& context) {
    ops::linear_cross_entropy({input.view(), weight.view()}, labels, loss, {},
                              {{.weight = &grad.view()}}, {.memory_budget = 1}, context);
  };
  head({});
  Recorder recorder;
  ASSERT_TRUE(recorder.capture(head));
  labels.assign({1, -100, 3});
  ASSERT_TRUE(recorder.replay());
  EXPECT_NEAR(loss.values()[0], std::log(4.0), 1e-6);
  EXPECT_THAT(grad.values(),
              testing::ElementsAre(0.25, 0.25, -0.25, -0.25, 0.25, 0.25, -0.25, -0.25));

  labels.assign({1, 2, 4});
  ASSERT_TRUE(recorder.replay());
  EXPECT_THAT(cuda::check_errors,
              testing::ThrowsMessage<IndexError>(testing::HasSubstr("[2] is 4")));
  EXPECT_TRUE(std::isnan(loss.values()[0]));
}

TEST(CudaGraphs, SamplingAndDistillationAreReplayedOnNewLogits) {
  for (const int device : {0, 1}) {
    const cuda::DeviceScope scope(device);
    constexpr std::int64_t kClasses = 60001;
    const Array x(DType::kBFloat16, {1, kClasses});
    const Array uniform(DType::kBFloat16, {1, kClasses}, {}, Values(kClasses, 0));
    const Array history(DType::kInt64, {1, 1}, {}, {0});
    const Array token(DType::kInt64, 1);
    const Array best(DType::kInt64, {1, 2});
    const Array values(DType::kFloat32, {1, 2});
    const Array loss(DType::kFloat32, {});
    Recorder recorder;
    ASSERT_TRUE(recorder.capture([&](const Context& context) {
      ops::sample(x, token, {}, {.top_p = 0.5, .history = history.view(), .presence_penalty = 9.0},
                  {}, context);
      ops::top_logprobs(x, values, best, 1.0, context);
      ops::distillation_loss(uniform, x, {&loss.view()}, {}, nullptr, context);
    }));
    for (const std::int64_t other : {std::int64_t{77}, kClasses - 1}) {
      Values logits(kClasses, -HUGE_VAL);
      logits[0] = logits[other] = 1;
      x.assign(logits);
      ASSERT_TRUE(recorder.replay());
      EXPECT_THAT(token.values(), testing::ElementsAre(other));
      EXPECT_THAT(best.values(), testing::ElementsAre(0, other));
      EXPECT_NEAR(loss.values()[0], std::log(kClasses / 2.0), 1e-5);
    }
  }
}

TEST(CudaGraphs, WithTheCallersScratchAGraphCanBeInstantiatedTwice) {
  const Array logits(DType::kFloat32, {1, 4}, {}, Values(4, 0));
  const Array label(DType::kInt64, 1, {}, {1});
  const Array loss(DType::kFloat32, {});
  const cuda::Buffer room(1 << 16, {0});
  cuda::synchronize(0);
  std::pmr::monotonic_buffer_resource own(room.data(), 1 << 16, std::pmr::null_memory_resource());
  for (const bool has_own : {false, true}) {
    Recorder recorder;
    ASSERT_TRUE(recorder.capture([&](Context context) {
      if (has_own) context.gpu_memory = &own;
      ops::cross_entropy(logits, label, loss, {}, context);
    }));
    EXPECT_EQ(recorder.instantiate(), has_own);
    ASSERT_TRUE(recorder.replay());
    EXPECT_NEAR(loss.values()[0], std::log(4), 2e-7);
  }
  const Context without_room{.gpu_memory = std::pmr::null_memory_resource()};
  EXPECT_THROW(ops::cross_entropy(logits, label, loss, {}, without_room), MemoryError);
}

TEST(CudaGraphs, ALossIsReplayedOnNewLogitsInEveryTier) {
  std::vector<Dims> shapes = one_of_each_tier(DType::kBFloat16);
  // This one's rows need a table of dims.
  shapes.push_back({2, 9, 2, 3, 2, 3});
  for (const Dims& shape : shapes) {
    for (const int index : {0, 1}) {
      const cuda::DeviceScope scope(index);
      const Device device{DeviceType::kCuda, index};
      Case c{.op = Op::kIndexLoss,
             .dtype = DType::kBFloat16,
             .shape = shape,
             .loss = {.reduction = ops::Reduction::kMean, .ignores = true},
             .device = index};
      const Placement place{shape.size() > 3 ? Layout::kPaddedRows : Layout::kDense};
      const Array logits(c.dtype, shape, place, {}, device);
      const Array labels(DType::kInt64, batch_shape(shape), {}, {}, device);
      const Array loss(c.dtype, {}, {}, {}, device);
      const Array grad(c.dtype, shape, {}, {}, device);
      Recorder recorder;
      ASSERT_TRUE(recorder.capture([&](const Context& context) {
        ops::cross_entropy_with_grad(logits, labels, {}, loss, grad, {}, context);
      })) << c;
      for (c.seed = 0; c.seed < 2; ++c.seed) {
        Inputs inputs = make_inputs(c);
        logits.assign(inputs.first);
        labels.assign(inputs.second);
        inputs.first = logits.values();
        ASSERT_TRUE(recorder.replay()) << c;
        expect_results(c, inputs, {grad.values(), loss.values()});
      }
    }
  }
}

TEST(CudaGraphs, AProcesssFirstCallMayBeCaptured) {
  const auto run = [] {
    auto* const x = reinterpret_cast<float*>(cuda::host::allocate(2 * sizeof(float), 0).data);
    x[0] = x[1] = 7;
    const MutableView view(x, DType::kFloat32, 2, {}, {DeviceType::kCuda, 0});
    Recorder recorder;
    return !cuda::runtime().is_in_use(0) && recorder.capture([&](const Context& context) {
      ops::softmax(view, view, 0, context);
    }) && x[0] == 7 &&
           recorder.replay() && x[0] == 0.5;
  };
  // This style starts the program anew.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(std::_Exit(run() ? 0 : 1), testing::ExitedWithCode(0), "");
}

TEST(CudaGraphs, ABadLabelIsReportedAfterACaptureAndAfterEachReplay) {
  const Array logits(DType::kFloat32, {1, 4}, {}, Values(4, 0));
  const Array label(DType::kInt64, 1, {}, {4});
  const Array loss(DType::kFloat32, {});
  const auto call = [&](const Context& context) {
    ops::cross_entropy(logits, label, loss, {.reduction = ops::Reduction::kSum}, context);
  };
  call({});
  cuda::runtime().synchronize(0);
  Recorder recorder;
  ASSERT_TRUE(recorder.capture(call));
  EXPECT_THROW(cuda::check_errors(), IndexError);
  ASSERT_TRUE(recorder.replay());
  EXPECT_THROW(cuda::check_errors(), IndexError);
  label.assign({3});
  ASSERT_TRUE(recorder.replay());
  EXPECT_THAT(loss.values(), testing::ElementsAre(testing::DoubleNear(std::log(4), 2e-7)));
}

TEST(CudaGraphs, RunningOutOfMemoryDoesNotSpoilTheCapture) {
  Recorder recorder;
  EXPECT_TRUE(recorder.capture([&](const Context& /*context*/) {
    EXPECT_THROW(cuda::Buffer(1ULL << 40U, recorder.stream()), MemoryError);
  }));
}

TEST(CudaGraphs, FreeingMemoryDoesNotSpoilAnotherStreamsCapture) {
  for (const unsigned flags : {cudaStreamDefault, cudaStreamNonBlocking}) {
    cuda::synchronize(0);
    const std::size_t before = cuda::memory_allocated(0);
    auto own = std::make_unique<cuda::Buffer>(100, cuda::Stream{0});
    auto lent = std::make_unique<cuda::Buffer>(100, cuda::Stream{0});
    EXPECT_TRUE(Recorder(flags).capture([&](const Context& /*context*/) {
      own.reset();
      cuda::release_later(0, std::move(lent));
    }));
    EXPECT_GT(cuda::memory_allocated(0), before);
    cuda::synchronize(0);
    EXPECT_EQ(cuda::memory_allocated(0), before);
  }
}

TEST(CudaGraphs, ACallOnAnotherStreamDoesNotSpoilACapture) {
  const Array logits(DType::kFloat32, {1, 4}, {}, Values(4, 0));
  const Array label(DType::kInt64, 1, {}, {1});
  const Array loss(DType::kFloat32, {});
  EXPECT_TRUE(Recorder().capture(
      [&](const Context& /*context*/) { ops::cross_entropy(logits, label, loss); }));
  EXPECT_THAT(loss.values(), testing::ElementsAre(testing::DoubleNear(std::log(4), 2e-7)));
}

}  // namespace
}  // namespace softlane::test
