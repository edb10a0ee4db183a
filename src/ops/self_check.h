// The gate before a GPU's kernels: they serve only once they have agreed with the CPU's.
#pragma once

#include <cstdint>

#include "cuda/runtime.h"
#include "softlane/context.h"
#include "softlane/view.h"

namespace softlane::ops {

/// In the order of cuda::self_check(). Copies are part of several families, and need none.
enum class Family : std::uint8_t { kSoftmax, kLoss, kHead, kSampling, kDistillation, kNone };

/// Where a call's work is queued. Throws DeviceError if its family has failed on the device.
cuda::Stream gpu_stream(Device device, const Context& context, Family family);

}  // namespace softlane::ops
