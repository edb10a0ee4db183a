// The calls of a GPU's self-check. Each runs on the CPU and on the GPU, with the same small inputs.
#pragma once

#include <string>

#include "ops/self_check.h"

namespace softlane::ops {

/// Returns the first disagreement, or nothing. It sets `limits` for each call, which must plan by
/// them.
std::string run_trials(Family family, cuda::Stream stream, cuda::Limits& limits);

}  // namespace softlane::ops
