#pragma once

#include <thread>
#include <vector>

#include "softlane/context.h"

namespace softlane::test {

/// Stands for any number of threads, by running the tasks on the caller's from last to first.
/// Under ThreadSanitizer, each task has a real thread.
class BackwardsPool final : public ThreadPool {
 public:
  explicit BackwardsPool(int size) : size_(size) {}

  int size() const override { return size_; }

  void run(int count, Task task, void* state) override {
    tasks_ += count;
#ifdef __SANITIZE_THREAD__
    std::vector<std::jthread> threads;
    while (count > 0) threads.emplace_back(task, state, --count);
#else
    while (count > 0) task(state, --count);
#endif
  }

  /// How many it has run.
  int tasks() const { return tasks_; }

 private:
  int size_;
  int tasks_ = 0;
};

}  // namespace softlane::test
