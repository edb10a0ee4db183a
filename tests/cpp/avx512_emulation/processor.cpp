// Replaces src/core/os/processor.cpp in the program whose AVX-512 kernels are emulated.
#include "core/os.h"

const softlane::os::Processor& softlane::os::processor() {
  // The last two let the tests reach those plans on other CPUs too.
  static const Processor cpu{.has_avx512 = true, .has_fast_pairs = true, .has_slow_misses = true};
  return cpu;
}
