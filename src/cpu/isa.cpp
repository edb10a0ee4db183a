#include "cpu/isa.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/message.h"
#include "core/os.h"
#include "softlane/config.h"

namespace softlane::cpu {

// Each is defined by kernels/kernel_set.cpp, if the build has that instruction set.
// clang-format off
namespace avx512 { extern const KernelSet kKernels; }
namespace avx2 { extern const KernelSet kKernels; }
namespace neon { extern const KernelSet kKernels; }
namespace portable { extern const KernelSet kKernels; }
// clang-format on

namespace {

struct Isa {
  std::string_view name;
  const KernelSet* kernels = nullptr;
};

/// The best first.
constexpr std::array<Isa, 4> kIsas = {{
#ifdef SOFTLANE_WITH_AVX512
    {"avx512", &avx512::kKernels},
#else
    {"avx512"},
#endif
#ifdef SOFTLANE_WITH_AVX2
    {"avx2", &avx2::kKernels},
#else
    {"avx2"},
#endif
#ifdef SOFTLANE_WITH_NEON
    {"neon", &neon::kKernels},
#else
    {"neon"},
#endif
#ifdef SOFTLANE_WITH_PORTABLE
    {"portable", &portable::kKernels},
#else
    {"portable"},
#endif
}};

bool cpu_supports(std::string_view isa) {
  const os::Processor& cpu = os::processor();
  return (isa == "avx512" && cpu.has_avx512) || (isa == "avx2" && cpu.has_avx2) ||
         (isa == "neon" && cpu.has_neon) || isa == "portable";
}

const Isa& choose() {
  const char* cap = std::getenv("SOFTLANE_ISA");  // NOLINT(concurrency-mt-unsafe): only read
  const Isa* first = kIsas.data();
  const Isa* const end = first + kIsas.size();
  if (cap != nullptr && *cap != '\0') {
    first = std::find_if(first, end, [&](const Isa& isa) { return isa.name == cap; });
    if (first == end) {
      core::fail<ValueError>("softlane", "SOFTLANE_ISA is '", cap,
                             "', but must be avx512, avx2, neon or portable");
    }
  }
  const auto* chosen = std::find_if(
      first, end, [](const Isa& isa) { return isa.kernels != nullptr && cpu_supports(isa.name); });
  if (chosen == end) {
    core::fail<Error>("softlane", "this build has no kernels that the CPU and SOFTLANE_ISA allow");
  }
  return *chosen;
}

const Isa& active() {
  static const Isa& isa = choose();
  return isa;
}

}  // namespace

const KernelSet& active_kernels() { return *active().kernels; }

}  // namespace softlane::cpu

std::string_view softlane::isa() { return cpu::active().name; }
