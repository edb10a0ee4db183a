// What the kernels move through global memory, as the executor counts it.
#include <gtest/gtest.h>

#include "global_memory.h"
#include "planning.h"
#include "softlane/distillation.h"
#include "support/array.h"
#include "support/formats.h"

namespace softlane::test {
namespace {

using cuda::Tier;
using cuda::host::Traffic;

struct Moved {
  /// The size of the logits.
  std::int64_t bytes;
  Traffic input;
  Traffic output;
};

Moved measure(bool is_loss, DType dtype, const Dims& shape, int device, Placement input = {}) {
  const Device gpu{DeviceType::kCuda, device};
  const Placement aligned{.at_start = true};
  input.at_start = input.gap == 0;
  const Array out(dtype, shape, aligned, {}, gpu);
  const Array x(dtype, shape, input, Values(out.view().numel(), 1), gpu);
  if (is_loss) {
    const Dims batch = shape.size() == 2 ? Dims(shape[0]) : Dims{shape[0], shape[2]};
    const Array labels(DType::kInt64, batch, {}, Values(out.view().numel() / shape[1], 3), gpu);
    ops::cross_entropy_with_grad(x, labels, {}, Array(dtype, {}, {}, {}, gpu), out);
  } else {
    ops::softmax(x, out, 1);
  }
  cuda::synchronize(device);
  return {out.view().numel() * static_cast<std::int64_t>(size_of(dtype)),
          cuda::host::find_allocation(x.view().data())->traffic,
          cuda::host::find_allocation(out.view().data())->traffic};
}

TEST(CudaTraffic, OnChipTiersReadAndWriteEachElementOnce) {
  const std::vector<std::pair<Dims, Tier>> table = {{{40, 201}, Tier::kRegisters},
                                                    {{9, 4099}, Tier::kBlock},
                                                    {{3, 50257}, Tier::kCluster},
                                                    {{8, 21, 160}, Tier::kRowPerLane}};
  for (const auto& [shape, tier] : table) {
    for (const DType dtype : kFloatTypes) {
      for (const bool is_loss : {false, true}) {
        SCOPED_TRACE(std::to_string(shape[1]) + " " + std::string(name_of(dtype)));
        const cuda::Plan plan =
            plan_for(is_loss ? core::OpKind::kIndexLoss : core::OpKind::kSoftmax, dtype, shape,
                     cuda::runtime().limits(0));
        ASSERT_EQ(plan.tier, tier);
        const Moved moved = measure(is_loss, dtype, shape, 0);
        // A team's first warp also asks for the label's logit, which is one broadcast.
        const std::int64_t at_labels =
            is_loss ? moved.bytes / shape[1] * std::min(plan.geometry.team, cuda::kWarpSize) : 0;
        EXPECT_EQ(moved.input.read, moved.bytes + at_labels);
        EXPECT_EQ(moved.output.written, moved.bytes);
        EXPECT_EQ(moved.input.written + moved.output.read, 0);
      }
    }
  }
}

TEST(CudaTraffic, AnOddWidthStillMovesInPacks) {
  for (const DType dtype : kFloatTypes) {
    for (const bool is_loss : {false, true}) {
      for (const int device : {0, 1}) {
        // Rows that start as those of the output do, rows that are padded, and a shifted array.
        for (const Placement input :
             {Placement{}, Placement{Layout::kPaddedRows}, Placement{.gap = 8}}) {
          const Moved moved = measure(is_loss, dtype, {3, 50257}, device, input);
          EXPECT_GE(moved.input.in_packs, 0.95 * moved.input.read);
          EXPECT_GE(moved.output.in_packs, 0.95 * moved.output.written);
          EXPECT_GE(moved.input.read, moved.bytes);
        }
      }
    }
  }
}

TEST(CudaTraffic, HalvesMoveInPacksUnderALoadStep) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    for (const Dims& shape : {Dims{8, 1024}, Dims{2, 50257}}) {
      const Values ones(shape[0] * shape[1], 1);
      const Array x(dtype, shape, {.at_start = true}, ones);
      const Array mask(dtype, shape, {.at_start = true}, ones);
      const Array out(dtype, shape, {.at_start = true});
      const Array labels(DType::kInt64, shape[0], {}, Values(shape[0], 3));
      const Array loss(DType::kFloat32, {});
      ops::scaled_softmax(x, out, 1, {.scale = 0.5, .mask = mask.view()});
      ops::scaled_softmax(x, out, 1, {.scale = 0.5});
      ops::cross_entropy_with_grad(x, labels, {}, loss, out, {.temperature = 2});
      ops::cross_entropy_with_grad(x, labels, {}, loss, out, {.softcap = 30});
      cuda::synchronize(0);
      for (const Array* const array : {&x, &mask, &out}) {
        const Traffic traffic = cuda::host::find_allocation(array->view().data())->traffic;
        const auto bytes = static_cast<double>(2 * ones.size() * (array == &mask ? 1 : 4));
        EXPECT_GE(traffic.in_packs, 0.99 * bytes);
        EXPECT_LE(traffic.read + traffic.written, 1.02 * bytes);
      }
    }
  }
}

TEST(CudaTraffic, SamplingAndDistillationReadEachInputOnceInPacks) {
  for (const std::int64_t classes : {32768, 151936, 262144}) {
    Values values(classes);
    for (std::int64_t c = 0; c < classes; ++c) values[c] = 9 * std::sin(c * c);
    const auto row = [&] {
      return Array(DType::kBFloat16, {1, classes}, {.at_start = true}, values);
    };
    const Array by_rank = row();
    const Array by_mass = row();
    const Array student = row();
    const Array teacher = row();
    const Array grad = row();
    const Array token(DType::kInt64, 1);
    const Array value(DType::kFloat32, 1);
    ops::sample(by_rank, token, value.view(), {.top_k = std::int64_t{50}}, {});
    ops::sample(by_mass, token, value.view(), {.temperature = 0.7, .top_p = 0.9}, {});
    ops::distillation_loss(student, teacher, {&value.view(), &grad.view()},
                           {.reduction = ops::Reduction::kNone});
    cuda::synchronize(0);
    for (const Array* const array : {&by_rank, &by_mass, &student, &teacher, &grad}) {
      const Traffic traffic = cuda::host::find_allocation(array->view().data())->traffic;
      EXPECT_EQ(array == &grad ? traffic.written : traffic.read, 2 * classes);
      EXPECT_EQ(traffic.in_packs, 2 * classes);
    }
  }
}

TEST(CudaTraffic, ARowTooLongToHoldIsReadAtMostTwice) {
  for (const std::int64_t rows : {1, 17}) {
    const Moved moved = measure(false, DType::kFloat32, {rows, 50257}, 1);
    EXPECT_GT(moved.input.read, moved.bytes);
    EXPECT_LE(moved.input.read, 2 * moved.bytes);
    EXPECT_EQ(moved.output.written, moved.bytes);
  }
}

TEST(CudaTraffic, AnIgnoredRowIsNotRead) {
  for (const std::int64_t classes : {100, 5000, 50257}) {
    const Array logits(DType::kFloat32, {2, classes});
    const Array grad(DType::kFloat32, {2, classes});
    ops::cross_entropy_with_grad(logits, Array(DType::kInt64, 2, {}, {-100, -100}), {},
                                 Array(DType::kFloat32, {}), grad,
                                 {.reduction = ops::Reduction::kSum});
    EXPECT_EQ(grad.values(), Values(2 * classes, 0));
    EXPECT_EQ(cuda::host::find_allocation(logits.view().data())->traffic.read, 0);
  }
}

}  // namespace
}  // namespace softlane::test
