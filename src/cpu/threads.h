// The one way that work gets onto threads.
#pragma once

#include "core/lanes.h"
#include "softlane/context.h"

namespace softlane::cpu {

/// It has get_num_threads() threads, which are OpenMP's if the build has that.
ThreadPool& default_pool();

/// Without OpenMP, the default pool runs on `pool` from now on, so that two do not compete.
void lend_threads(ThreadPool& pool);

inline ThreadPool& threads_of(const Context& context) {
  return context.threads != nullptr ? *context.threads : default_pool();
}

/// Calls `task(state, i)` for each i in [0, count), each in KernelFloatMode. The caller is in that
/// mode already.
void parallel_for(ThreadPool& pool, int count, ThreadPool::Task task, void* state);

template <class F>
SOFTLANE_INLINE void parallel_for(ThreadPool& pool, int count, F f) {
  parallel_for(
      pool, count, [](void* state, int i) { (*static_cast<F*>(state))(i); }, &f);
}

/// Hands out the shares [0, shares). A worker gets the same run of them in every call, which its
/// caches may still hold, and then helps with the runs of the others. Unless the queue `evens_out`,
/// it helps only with those that nobody has begun.
class ShareQueue {
 public:
  ShareQueue(int shares, int workers, bool evens_out = true);

  /// The next share for a worker, or -1 when all are taken. `visited` starts at 0.
  int take(int worker, int& visited);

 private:
  static constexpr int kMaxRuns = 64;
  struct alignas(64) Run {
    // Not a std::atomic, which would have every unused run initialised on each call.
    int next;
    int first;
    int end;
  };

  int runs_;
  bool evens_out_;
  Run run_[kMaxRuns];
};

/// Calls `f(share, worker)` for each share in [0, shares), on `workers` threads.
template <class F>
SOFTLANE_INLINE void for_each_share(ThreadPool& pool, int workers, int shares, F f) {
  ShareQueue queue(shares, workers);
  parallel_for(pool, workers, [&](int worker) {
    for (int visited = 0, share = 0; (share = queue.take(worker, visited)) >= 0;) f(share, worker);
  });
}

}  // namespace softlane::cpu
