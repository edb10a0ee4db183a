// The number of threads: its default, its setting, and the rule for forked children.

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>

#include "core/message.h"
#include "core/os.h"
#include "softlane/config.h"

namespace softlane {
namespace {

constexpr int kMaxThreads = 1024;

/// 0 until it is set or first read.
std::atomic<int> thread_count{0};

// A forked child has none of its parent's threads, and GNU OpenMP would wait for them for ever. So
// a child runs on one thread.
std::atomic<bool> is_forked_child{false};

[[gnu::constructor]] void watch_for_forks() {
  os::at_fork(nullptr, nullptr, [] { is_forked_child = true; });
}

/// The count at the start of `text`, or 0. With `whole`, nothing may follow it.
int parse_count(std::string_view text, bool whole) {
  int count = 0;
  const char* const first = std::to_address(text.begin());
  const char* const last = first + text.size();
  const char* const end = std::from_chars(first, last, count).ptr;
  return count >= 1 && count <= kMaxThreads && (!whole || end == last) ? count : 0;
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
  return std::min(os::usable_cpus(), kMaxThreads);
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
  if (is_forked_child) return 1;
  static const bool loaded_in_child = os::is_forked_without_exec();
  return loaded_in_child ? 1 : thread_count.load();
}

}  // namespace softlane
