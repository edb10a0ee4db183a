// The check of each family of kernels at a device's first use.
#include <gmock/gmock.h>

#include <cstdlib>
#include <set>

#include "cuda/devices.h"
#include "softlane/distillation.h"
#include "softlane/head.h"
#include "support/array.h"
#include "test_runtime.h"

namespace softlane::test {
namespace {

using testing::HasSubstr;

/// A verdict lasts as long as its process, so each case has a new one.
void expect_in_new_process(const std::function<void()>& check) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [&] {
    check();
    std::_Exit(testing::Test::HasFailure() ? 1 : 0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

std::string failed_families(int device) {
  std::string names;
  for (const auto& [family, failure] : cuda::self_check(device)) {
    if (!failure.empty()) names += std::string(family) + " ";
  }
  return names;
}

TEST(CudaSelfCheck, ItRunsOnceOnEachCard) {
  for (const int device : {0, 1}) {
    EXPECT_EQ(cuda::self_check(device).size(), 5);
    EXPECT_EQ(failed_families(device), "");
    cuda::host::take_journal();
    cuda::self_check(device);
    EXPECT_THAT(cuda::host::take_journal().launches, testing::IsEmpty());
  }
}

TEST(CudaSelfCheck, ItFailsJustTheFamiliesThatUseABrokenKernel) {
  const std::pair<const char*, const char*> table[] = {{"JoinParts", "softmax loss "},
                                                       {"InRegisters", "softmax loss head "},
                                                       {"LogSumExp", "softmax "},
                                                       {"CrossEntropyBackward", "loss "},
                                                       {"Tokens", "head "},
                                                       {"OrderPicks", "sampling "},
                                                       {"Penalize", "sampling "},
                                                       {"7DistillI", "distillation "}};
  for (const auto& [kernel, families] : table) {
    SCOPED_TRACE(kernel);
    expect_in_new_process([kernel = kernel, families = families] {
      cuda::host::break_kernels(kernel);
      EXPECT_EQ(failed_families(0), families);
    });
  }
}

TEST(CudaSelfCheck, AFamilyThatHasFailedThrowsAndTheOthersWork) {
  expect_in_new_process([] {
    cuda::host::break_kernels("7DistillI");
    const Array x(DType::kFloat32, {1, 4}, {}, Values(4, 0));
    const Array loss(DType::kFloat32, {});
    const auto refuses = testing::ThrowsMessage<DeviceError>(
        HasSubstr("distillation: these kernels have failed their self-check on cuda:0 (for "
                  "bfloat16 (5, 83)"));
    EXPECT_THAT([&] { ops::distillation_loss(x, x, {&loss.view(), &x.view()}); }, refuses);
    const ops::Linear layer{x.view(), x.view()};
    const Array grad(DType::kFloat32, {1, 4}, {}, Values(4, 7));
    EXPECT_THAT(
        [&] { ops::linear_distillation_loss(layer, layer, {&loss.view()}, {}, {{&grad.view()}}); },
        refuses);
    EXPECT_THAT(grad.values(), testing::Each(7));
    ops::softmax(x, x);
    EXPECT_THAT(x.values(), testing::Each(0.25));
  });
}

TEST(CudaSelfCheck, RunningOutOfMemoryIsNoVerdict) {
  expect_in_new_process([] {
    {
      const cuda::Buffer all(cuda::host::kDeviceBytes, {0});
      EXPECT_THROW(cuda::self_check(0), MemoryError);
    }
    EXPECT_EQ(failed_families(0), "");
  });
}

}  // namespace
}  // namespace softlane::test
