#include "cpu/cpu_quota.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace softlane::cpu {
namespace {

/// The quota of one group in CPUs, or 0. No limit reads "max" in version 2 and -1 in version 1.
double group_quota(const std::string& folder) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : 0;
}

int affinity_cpus() {
#if defined(_OPENMP)
  // Under OMP_PROC_BIND the main thread's own mask is one CPU, but OpenMP remembers the process's.
  return omp_get_num_procs();
#else
  return static_cast<int>(std::thread::hardware_concurrency());
#endif
}

}  // namespace

int cgroup_cpu_quota(const std::string& root) {
  double tightest = 0;
  std::ifstream groups(root + "/proc/self/cgroup");
  // Each line is "id:controllers:path". A limit on any ancestor of the path counts.
  for (std::string line; std::getline(groups, line);) {
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) {
      continue;
    }
    const std::string mount =
        root + (controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    for (std::string path = line.substr(second + 1);; path.erase(path.rfind('/'))) {
      const double quota = group_quota(mount + path);
      if (quota > 0 && (tightest == 0 || quota < tightest)) tightest = quota;
      if (path.find('/') == std::string::npos) break;
    }
  }
  return static_cast<int>(std::ceil(tightest));
}

int usable_cpus() {
  const int cpus = std::max(affinity_cpus(), 1);
  const int quota = cgroup_cpu_quota();
  return quota > 0 ? std::min(cpus, quota) : cpus;
}

}  // namespace softlane::cpu
