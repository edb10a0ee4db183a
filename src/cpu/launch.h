// Finds a call's kernel, plan and scratch memory.
#pragma once

#include <cstddef>

#include "cpu/kernel.h"

namespace softlane::cpu {

class Launch {
 public:
  /// Reserves `extra_bytes` for the caller too. Throws MemoryError.
  Launch(const core::Problem& problem, const Context& context, std::size_t extra_bytes = 0);

  /// The extra bytes, aligned to a cache line.
  std::byte* extra() const { return extra_; }

  /// How many of LossJob::share_sums run() adds to.
  int shares() const { return plan_.shares; }

  /// Does nothing if there are no elements. The caller is in KernelFloatMode.
  void run(const LossJob* loss = nullptr) const;

 private:
  const core::Problem& problem_;
  ThreadPool& threads_;
  Kernel kernel_;
  Plan plan_{};
  std::byte* scratch_;
  std::byte* block_statistics_;
  std::byte* extra_;
};

}  // namespace softlane::cpu
