// The number of threads: its default, its setting, and the rule for forked children.
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "core/message.h"
#include "cpu/cpu_quota.h"
#include "softlane/config.h"

namespace softlane {
namespace {

constexpr int kMaxThreads = 1024;

/// 0 until it is set or first read.
std::atomic<int> thread_count{0};

/// Whether Linux says that the process has forked and not run a new program since.
[[maybe_unused]] bool was_forked_before_loading() {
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

// If anything in the parent has used GNU OpenMP, a parallel region in a forked child waits for
// ever for threads that were not copied. So a child runs on one thread.
std::atomic<bool> is_forked_child{false};

[[gnu::constructor]] void watch_for_forks() {
  pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
}

/// The count at the start of `text`, or 0. With `whole`, nothing may follow it.
int parse_count(std::string_view text, bool whole) {
  int count = 0;
  const char* end = std::from_chars(text.begin(), text.end(), count).ptr;
  return count >= 1 && count <= kMaxThreads && (!whole || end == text.end()) ? count : 0;
}

int default_count() {
  // NOLINTBEGIN(concurrency-mt-unsafe): softlane never changes the environment
  const char* own = std::getenv("SOFTLANE_NUM_THREADS");
  const char* openmp = std::getenv("OMP_NUM_THREADS");
  // NOLINTEND(concurrency-mt-unsafe)
  if (own != nullptr && *own != '\0') {
    if (const int count = parse_count(own, true)) return count;
    core::fail<ValueError>("softlane", "SOFTLANE_NUM_THREADS is '", own,
                           "', but must be a whole number from 1 to ", kMaxThreads);
  }
  // OpenMP's variable may be a list, and OpenMP reports a bad one itself.
  if (const int count = openmp != nullptr ? parse_count(openmp, false) : 0) return count;
  return std::min(cpu::usable_cpus(), kMaxThreads);
}

}  // namespace

void set_num_threads(int count) {
  if (count < 1 || count > kMaxThreads) {
    core::fail<ValueError>("set_num_threads", "the count is ", count, ", but must be from 1 to ",
                           kMaxThreads);
  }
  thread_count = count;
}

int get_num_threads() {
  if (int unset = 0; thread_count == 0)
    thread_count.compare_exchange_strong(unset, default_count());
#ifdef _OPENMP
  if (is_forked_child) return 1;
  static const bool loaded_in_child = was_forked_before_loading();
  return loaded_in_child ? 1 : thread_count.load();
#else
  return 1;
#endif
}

}  // namespace softlane
