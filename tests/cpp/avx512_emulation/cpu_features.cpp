// Replaces src/cpu/cpu_features.cpp in the program whose AVX-512 kernels are emulated.
#include "cpu/isa.h"

bool softlane::cpu::cpu_supports(std::string_view isa) { return isa == "avx512"; }

// So that the tests reach those plans on other CPUs too.
bool softlane::cpu::has_slow_misses() { return true; }
bool softlane::cpu::has_fast_pairs() { return true; }

bool softlane::cpu::has_slow_l2() { return false; }
bool softlane::cpu::has_vnni() { return false; }
bool softlane::cpu::has_matrix_unit() { return false; }
