// Finds a call's kernel, plan and scratch memory.
#pragma once

#include <cstddef>

#include "cpu/kernel.h"

namespace softlane::cpu {

/// The calling thread's own workspace. A pool may run other work on a thread that waits for it, so
/// that one may be in use already; a new one then stands in.
class ThreadWorkspace {
 public:
  ThreadWorkspace();
  ~ThreadWorkspace();
  ThreadWorkspace(const ThreadWorkspace&) = delete;
  ThreadWorkspace& operator=(const ThreadWorkspace&) = delete;

  Workspace& get();

 private:
  bool is_nested_;
  Workspace stand_in_;
};

class Launch {
 public:
  /// Reserves `extra_bytes` for the caller too. Throws MemoryError.
  Launch(const core::Problem& problem, const Context& context, std::size_t extra_bytes = 0);

  /// The extra bytes, aligned to a cache line.
  std::byte* extra() const { return extra_; }

  /// How many of LossJob::share_sums run() adds to.
  int shares() const { return plan_.shares; }

  ThreadPool& threads() const { return threads_; }
  /// How many of them run() uses.
  int workers() const { return plan_.workers; }

  /// Does nothing if there are no elements. The caller is in KernelFloatMode.
  void run(const LossJob* loss = nullptr) const;

 private:
  const core::Problem& problem_;
  ThreadPool& threads_;
  ThreadWorkspace own_workspace_;
  Kernel kernel_;
  Plan plan_{};
  std::byte* scratch_;
  std::byte* block_statistics_;
  std::byte* extra_;
};

}  // namespace softlane::cpu
