#pragma once

#include "softlane/context.h"

namespace softlane::test {

/// Stands for any number of threads, by running the tasks on the caller's from last to first.
class BackwardsPool final : public ThreadPool {
 public:
  explicit BackwardsPool(int size) : size_(size) {}

  int size() const override { return size_; }

  void run(int count, Task task, void* state) override {
    tasks_ += count;
    while (count > 0) task(state, --count);
  }

  /// How many it has run.
  int tasks() const { return tasks_; }

 private:
  int size_;
  int tasks_ = 0;
};

}  // namespace softlane::test
