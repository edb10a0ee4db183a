#include "core/os/cgroups.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <sstream>
#include <vector>

namespace softlane::os {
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

bool lists_cpu(const std::string& controllers) {
  return ("," + controllers + ",").find(",cpu,") != std::string::npos;
}

/// The kernel writes a space or a backslash in a path as a backslash and three octal digits.
std::string unescaped(std::string path) {
  for (std::size_t i = 0; i + 3 < path.size(); ++i) {
    if (path[i] != '\\') continue;
    const auto digit = [&](std::size_t place) { return path[i + place] - '0'; };
    path.replace(i, 4, 1, static_cast<char>(digit(1) * 64 + digit(2) * 8 + digit(3)));
  }
  return path;
}

struct Mount {
  /// The group that `folder` shows, which in a container is the container's own. The root is "".
  std::string group;
  std::string folder;
};

/// Where the hierarchy of version 2 is mounted, or else that of version 1's cpu controller.
std::vector<Mount> mounts_of(bool is_version_2, const std::string& root) {
  std::ifstream table(root + "/proc/self/mountinfo");
  if (!table) return {{"", is_version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu"}};
  std::vector<Mount> mounts;
  // Each line is "id parent device group folder options [tags] - type source controllers".
  for (std::string line; std::getline(table, line);) {
    std::istringstream words(line);
    std::string word;
    Mount mount;
    words >> word >> word >> word >> mount.group >> mount.folder;
    while (word != "-" && words >> word) {
    }
    words >> word;
    const bool is_wanted = is_version_2
                               ? word == "cgroup2"
                               : word == "cgroup" && lists_cpu(line.substr(line.rfind(' ') + 1));
    if (is_wanted)
      mounts.push_back({mount.group == "/" ? "" : unescaped(mount.group), unescaped(mount.folder)});
  }
  return mounts;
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
    if (!controllers.empty() && !lists_cpu(controllers)) continue;
    const std::string group = line.substr(second + 1);
    for (const Mount& mount : mounts_of(controllers.empty(), root)) {
      if (!(group + "/").starts_with(mount.group + "/")) continue;
      const std::string folder = root + mount.folder;
      for (std::string path = group.substr(mount.group.size());; path.erase(path.rfind('/'))) {
        const double quota = group_quota(folder + path);
        if (quota > 0 && (tightest == 0 || quota < tightest)) tightest = quota;
        if (path.find('/') == std::string::npos) break;
      }
    }
  }
  return static_cast<int>(std::ceil(tightest));
}

}  // namespace softlane::os
