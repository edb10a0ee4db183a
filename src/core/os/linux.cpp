#include <malloc.h>
#include <sched.h>
#include <sys/auxv.h>
#include <unistd.h>

#ifdef _OPENMP
#include <omp.h>
#endif

#include <algorithm>
#include <fstream>
#include <sstream>

#include "core/os.h"
#include "core/os/cgroups.h"

namespace softlane::os {
namespace {

int affinity_cpus() {
#ifdef _OPENMP
  // Under OMP_PROC_BIND the main thread's own mask is one CPU, but OpenMP remembers the process's.
  return omp_get_num_procs();
#else
  cpu_set_t cpus;
  return sched_getaffinity(0, sizeof(cpus), &cpus) == 0 ? CPU_COUNT(&cpus) : CPU_SETSIZE;
#endif
}

}  // namespace

std::string library_file(const std::string& name, int version) {
  return "lib" + name + ".so." + std::to_string(version);
}

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

int usable_cpus() {
  const int cpus = std::max(affinity_cpus(), 1);
  const int quota = cgroup_cpu_quota();
  return quota > 0 ? std::min(cpus, quota) : cpus;
}

std::int64_t last_level_cache_bytes() {
#ifdef _SC_LEVEL3_CACHE_SIZE
  return std::max<std::int64_t>(sysconf(_SC_LEVEL3_CACHE_SIZE), 0);
#else
  return 0;
#endif
}

bool has_arm_bfloat16() {
  constexpr unsigned kBf16 = 1U << 14U;
  return (getauxval(AT_HWCAP2) & kBf16) != 0;
}

bool is_forked_without_exec() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::string stat;
  std::getline(std::ifstream("/proc/self/stat"), stat);
  // The flags are the seventh field after the command name, which ends at the last ')'.
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  std::string skipped;
  for (int i = 0; i < 6; ++i) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

}  // namespace softlane::os
