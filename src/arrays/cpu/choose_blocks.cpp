#include "arrays/cpu/blocks.h"
#include "softlane/config.h"

namespace softlane::cpu {
// Each is defined by blocks.cpp, if the build has that instruction set.
// clang-format off
namespace avx512 { extern const arrays::on_cpu::AllBlockLoops kBlockLoops; }
namespace avx2 { extern const arrays::on_cpu::AllBlockLoops kBlockLoops; }
namespace neon { extern const arrays::on_cpu::AllBlockLoops kBlockLoops; }
namespace portable { extern const arrays::on_cpu::AllBlockLoops kBlockLoops; }
// clang-format on
}  // namespace softlane::cpu

namespace softlane::arrays::on_cpu {

const AllBlockLoops* find_loops() {
  const std::string_view name = isa();
#ifdef SOFTLANE_WITH_AVX512
  if (name == "avx512") return &cpu::avx512::kBlockLoops;
#endif
#ifdef SOFTLANE_WITH_AVX2
  if (name == "avx2") return &cpu::avx2::kBlockLoops;
#endif
#ifdef SOFTLANE_WITH_NEON
  if (name == "neon") return &cpu::neon::kBlockLoops;
#endif
#ifdef SOFTLANE_WITH_PORTABLE
  if (name == "portable") return &cpu::portable::kBlockLoops;
#endif
  return nullptr;
}

}  // namespace softlane::arrays::on_cpu
