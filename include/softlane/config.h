// Process-wide settings, and what the library found out about the machine.
#pragma once

#include <string_view>

namespace softlane {

/// Sets the most threads a call may use. Throws ValueError unless 1 <= count <= 1024.
void set_num_threads(int count);

/// The most threads a call may use: the last set_num_threads(), else SOFTLANE_NUM_THREADS, else
/// OMP_NUM_THREADS, else the CPUs that affinity and the container's quota allow. It is 1 in a
/// forked child.
int get_num_threads();

/// The instruction set in use: "avx512", "avx2", "neon" or "portable". It is the best one that the
/// CPU has and SOFTLANE_ISA allows. Throws ValueError if SOFTLANE_ISA names none of these.
std::string_view isa();

/// The library's version, such as "0.2.0".
std::string_view version();

}  // namespace softlane
