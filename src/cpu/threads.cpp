#include "cpu/threads.h"

#include <algorithm>
#include <atomic>

#include "cpu/float_mode.h"
#include "cpu/team.h"
#include "softlane/config.h"

namespace softlane::cpu {
namespace {

std::atomic<ThreadPool*> lent_pool = nullptr;

class DefaultPool final : public ThreadPool {
 public:
  int size() const override { return get_num_threads(); }

#ifdef _OPENMP
  void run(int count, Task task, void* state) override {
    // Always the whole team: GNU OpenMP ends the threads that a smaller one leaves out, and starts
    // new ones for the next call.
#pragma omp parallel for num_threads(size()) schedule(static, 1)
    for (int i = 0; i < count; ++i) task(state, i);
  }
#else
  void run(int count, Task task, void* state) override {
    ThreadPool* const lent = lent_pool;
    lent != nullptr ? lent->run(count, task, state) : team_.run(size(), count, task, state);
  }

 private:
  Team team_;
#endif
};

}  // namespace

ThreadPool& default_pool() {
  // Never destroyed, so that it serves threads that outlive main().
  static auto* const pool = new DefaultPool;
  return *pool;
}

void lend_threads(ThreadPool& pool) { lent_pool = &pool; }

void parallel_for(ThreadPool& pool, int count, ThreadPool::Task task, void* state) {
  if (count == 1) return task(state, 0);
  struct Call {
    ThreadPool::Task task;
    void* state;
  } call{task, state};
  const auto in_kernel_mode = [](void* pointer, int i) {
    const KernelFloatMode mode;
    const auto* inner = static_cast<const Call*>(pointer);
    inner->task(inner->state, i);
  };
  pool.run(count, in_kernel_mode, &call);
}

ShareQueue::ShareQueue(int shares, int workers, bool evens_out)
    : runs_(std::min(workers, kMaxRuns)), evens_out_(evens_out) {
  for (int i = 0, first = 0; i < runs_; first = run_[i++].end) {
    run_[i] = {first, first, shares * (i + 1) / runs_};
  }
}

int ShareQueue::take(int worker, int& visited) {
  if (runs_ == 1) return run_[0].next < run_[0].end ? run_[0].next++ : -1;
  for (bool is_own = true; visited < runs_; ++visited, is_own = false) {
    Run& run = run_[(worker + visited) % runs_];
    if (!is_own && !evens_out_ && __atomic_load_n(&run.next, __ATOMIC_RELAXED) > run.first)
      continue;
    const int share = __atomic_fetch_add(&run.next, 1, __ATOMIC_RELAXED);
    if (share < run.end) return share;
  }
  return -1;
}

}  // namespace softlane::cpu
