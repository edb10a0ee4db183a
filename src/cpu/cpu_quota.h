// How many CPUs the process may really use.
#pragma once

#include <string>

namespace softlane::cpu {

/// The CPUs that the control groups of the process allow it, rounded up, or 0 for no limit.
/// `root` is put before the paths under /proc and /sys.
int cgroup_cpu_quota(const std::string& root = "");

/// The smaller of that and the CPUs in the process's affinity mask.
int usable_cpus();

}  // namespace softlane::cpu
