// The share of the CPUs that a container on Linux may use.
#pragma once

#include <string>

namespace softlane::os {

/// The CPUs that the control groups of the process allow it, rounded up, or 0 for no limit.
/// `root` is put before the paths under /proc and /sys.
int cgroup_cpu_quota(const std::string& root = "");

}  // namespace softlane::os
