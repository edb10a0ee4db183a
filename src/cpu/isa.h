// Chooses the instruction set at run time.
#pragma once

#include "cpu/kernel.h"

namespace softlane::cpu {

/// The kernels of softlane::isa().
const KernelSet& active_kernels();

}  // namespace softlane::cpu
