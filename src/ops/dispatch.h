// Hands a checked call to the back end of its device.
#pragma once

#include "cpu/backend.h"
#include "cuda/backend.h"

namespace softlane::ops {

template <class Problem>
void dispatch(const Problem& problem, Device device, const Context& context) {
  if (device.type == DeviceType::kCuda) {
    cuda::run(problem, {device.index, context.stream});
  } else {
    cpu::run(problem, context);
  }
}

}  // namespace softlane::ops
