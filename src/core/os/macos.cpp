#include <malloc/malloc.h>
#include <sys/sysctl.h>

#include "core/os.h"

namespace softlane::os {
namespace {

/// 0 if there is no such number. It may have 32 bits, which then fill the low half.
std::int64_t number_of(const char* name) {
  std::int64_t value = 0;
  std::size_t size = sizeof(value);
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}

}  // namespace

std::string library_file(const std::string& name, int version) {
  return "lib" + name + "." + std::to_string(version) + ".dylib";
}

void trim_heap() { malloc_zone_pressure_relief(nullptr, 0); }

int usable_cpus() {
  const std::int64_t cpus = number_of("hw.perflevel0.logicalcpu");
  return cpus > 0 ? static_cast<int>(cpus) : 1;
}

std::int64_t last_level_cache_bytes() { return number_of("hw.perflevel0.l2cachesize"); }

bool has_arm_bfloat16() { return number_of("hw.optional.arm.FEAT_BF16") != 0; }

bool is_forked_without_exec() { return false; }

}  // namespace softlane::os
