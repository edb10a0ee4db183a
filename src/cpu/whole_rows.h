// Threads and scratch memory for the ops that give each thread whole rows: sampling and
// distillation.
#pragma once

#include <algorithm>

#include "cpu/kernel.h"
#include "cpu/launch.h"
#include "cpu/threads.h"
#include "cpu/tuning.h"

namespace softlane::cpu {

class WholeRows {
 public:
  /// Each row has `row_bytes` for its results, which wait there until all rows are done.
  WholeRows(std::int64_t rows, std::int64_t classes, bool is_double, std::size_t row_bytes,
            const Context& context)
      : rows_(rows),
        threads_(threads_of(context)),
        worker_bytes_(3 * padded_classes(classes) * (is_double ? 8 : 4)) {
    const std::int64_t work = rows * (classes + tuning::kSelectionRowClasses);
    workers_ = static_cast<int>(
        std::clamp<std::int64_t>(std::min(work / tuning::thresholds.elements_per_thread, rows), 1,
                                 std::max(threads_.size(), 1)));
    Workspace& workspace = context.workspace != nullptr ? *context.workspace : own_workspace_.get();
    scratch_ = workspace.reserve(workers_ * worker_bytes_ + rows * row_bytes);
  }

  template <class T>
  T* results() const {
    return reinterpret_cast<T*>(scratch_ + workers_ * worker_bytes_);
  }

  /// Calls `f(row, scratch)`. The scratch is three times padded_classes() in the compute type.
  template <class F>
  void for_each(F f) const {
    const auto shares = static_cast<int>(std::min<std::int64_t>(rows_, tuning::kShares));
    if (shares == 0) return;
    for_each_share(threads_, workers_, shares, [&](int share, int worker) {
      const std::int64_t end = rows_ * (share + 1) / shares;
      for (std::int64_t row = rows_ * share / shares; row < end; ++row) {
        f(row, scratch_ + worker * worker_bytes_);
      }
    });
  }

 private:
  std::int64_t rows_;
  ThreadPool& threads_;
  ThreadWorkspace own_workspace_;
  std::size_t worker_bytes_;
  int workers_;
  std::byte* scratch_;
};

}  // namespace softlane::cpu
