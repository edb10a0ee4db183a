// Chooses the instruction set at run time.
#pragma once

#include <string_view>

#include "cpu/kernel.h"

namespace softlane::cpu {

/// Whether this processor and its operating system can run the named instruction set.
bool cpu_supports(std::string_view isa);

/// The kernels of softlane::isa().
const KernelSet& active_kernels();

}  // namespace softlane::cpu
