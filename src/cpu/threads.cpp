#include "cpu/threads.h"

#include <algorithm>

#include "cpu/float_mode.h"
#include "softlane/config.h"

namespace softlane::cpu {
namespace {

class OpenMpPool final : public ThreadPool {
 public:
  int size() const override { return get_num_threads(); }

  void run(int count, Task task, void* state) override {
#ifdef _OPENMP
    // Always the whole team: GNU OpenMP ends the threads that a smaller one leaves out, and starts
    // new ones for the next call.
#pragma omp parallel for num_threads(size()) schedule(static, 1)
#endif
    for (int i = 0; i < count; ++i) task(state, i);
  }
};

}  // namespace

ThreadPool& default_pool() {
  // Never destroyed, so that it serves threads that outlive main().
  static auto* const pool = new OpenMpPool;
  return *pool;
}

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

ShareQueue::ShareQueue(int shares, int workers) : runs_(std::min(workers, kMaxRuns)) {
  for (int i = 0; i < runs_; ++i) run_[i] = {shares * i / runs_, shares * (i + 1) / runs_};
}

int ShareQueue::take(int worker, int& visited) {
  for (; visited < runs_; ++visited) {
    Run& run = run_[(worker + visited) % runs_];
    const int share = __atomic_fetch_add(&run.next, 1, __ATOMIC_RELAXED);
    if (share < run.end) return share;
  }
  return -1;
}

}  // namespace softlane::cpu
