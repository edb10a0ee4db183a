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

/// Whether such a loop gains from prefetches even where its operands are in L2, as on Intel's
/// cores.
bool has_slow_l2();

/// Whether it has AVX512_BF16, and multiplies pairs faster with that than floats without. By their
/// published timings, Intel's cores do not: it takes as long there as two multiply-adds or more.
bool has_fast_pairs();

/// Whether it has AVX512_VNNI.
bool has_vnni();

/// Whether it has a unit for matrices in half precision that softlane has no kernel for: Intel's
/// AMX, or Arm's BF16 or SME.
bool has_matrix_unit();

/// The kernels of softlane::isa().
const KernelSet& active_kernels();

}  // namespace softlane::cpu
