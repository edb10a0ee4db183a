// Chooses the instruction set at run time.
#pragma once

#include <string_view>

#include "cpu/kernel.h"

namespace softlane::cpu {

/// Whether this processor and its operating system can run the named instruction set.
bool cpu_supports(std::string_view isa);

/// Whether a core gets so little from memory by itself that a loop with next to no arithmetic does
/// best to prefetch all its operands, and to store through the caches. That was measured on Skylake
/// servers, whose core Cascade Lake and Cooper Lake share. Zen 4 is the other way round.
bool has_slow_misses();

/// The kernels of softlane::isa().
const KernelSet& active_kernels();

}  // namespace softlane::cpu
