// Finds out what the CPU can run. The bits are those of Intel's manual for CPUID and XGETBV.
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "core/os.h"

namespace softlane::os {
namespace {

#ifdef __x86_64__

struct Leaf {
  explicit Leaf(unsigned number, unsigned part = 0) {
    __get_cpuid_count(number, part, &eax, &ebx, &ecx, &edx);
  }

  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
};

template <class... Bits>
bool has(unsigned word, Bits... bits) {
  return (((word >> static_cast<unsigned>(bits) & 1U) != 0) && ...);
}

Processor detect() {
  const Leaf basic(1);
  const Leaf extended(7);
  // The registers that the system saves for each thread.
  unsigned saved = 0;
  if (has(basic.ecx, 27)) asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  const bool is_intel = Leaf(0).ebx == signature_INTEL_ebx;
  constexpr unsigned kFamilyAndModel = 0xf0ff0;
  constexpr unsigned kSkylakeServer = 0x50650;

  Processor cpu;
  cpu.has_avx2 = has(saved, 1, 2) && has(basic.ecx, 12, 28, 29) && has(extended.ebx, 5);
  cpu.has_avx512 = cpu.has_avx2 && has(saved, 5, 6, 7) && has(extended.ebx, 16, 17, 30, 31);
  cpu.has_vnni = cpu.has_avx512 && has(extended.ecx, 11);
  cpu.has_fast_pairs = cpu.has_avx512 && has(Leaf(7, 1).eax, 5) && !is_intel;
  cpu.has_matrix_unit = has(extended.edx, 22);
  cpu.has_slow_misses = is_intel && (basic.eax & kFamilyAndModel) == kSkylakeServer;
  cpu.has_slow_l2 = is_intel;
  return cpu;
}

#elif defined(__aarch64__)

// A core with SME has BF16 too.
Processor detect() { return {.has_neon = true, .has_matrix_unit = has_arm_bfloat16()}; }

#else

Processor detect() { return {}; }

#endif

}  // namespace

const Processor& processor() {
  static const Processor cpu = detect();
  return cpu;
}

}  // namespace softlane::os
