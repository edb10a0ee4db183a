// Hands the rows of a sampling call to threads. Nothing is written until all of them have passed.
#include <algorithm>
#include <atomic>

#include "core/dispatch.h"
#include "core/message.h"
#include "cpu/backend.h"
#include "cpu/float_mode.h"
#include "cpu/isa.h"
#include "cpu/row_values.h"
#include "cpu/whole_rows.h"

namespace softlane::cpu {
namespace {

using core::SelectionKind;
using core::SelectionProblem;

class Selection {
 public:
  Selection(const SelectionProblem& problem, const Context& context)
      : problem_(problem),
        kernels_(active_kernels().selection(problem.is_double)),
        picks_per_row_(std::max<std::int64_t>(problem.picks, 1)),
        rows_(problem.rows, problem.classes, problem.is_double, picks_per_row_ * sizeof(Pick),
              context),
        picks_(rows_.results<Pick>()) {}

  /// Returns the first row that is bad, or the number of rows.
  [[gnu::noinline]] std::int64_t select() const {
    std::atomic<std::int64_t> first_bad = problem_.rows;
    for_each_row([&](SelectionJob job) {
      if (problem_.kind == SelectionKind::kSample) {
        job.uniform = core::uniform_for(option_of(problem_.seed, job.row),
                                        option_of(problem_.offset, job.row),
                                        problem_.shares_seed ? job.row : 0);
      }
      if (core::fault_of(job.filters, problem_.kind).fault == core::RowFault::kNone &&
          kernels_.select(job)) {
        return std::sort(job.picks, job.picks + problem_.picks, [](const Pick& a, const Pick& b) {
          return a.logit != b.logit ? a.logit > b.logit : a.token < b.token;
        });
      }
      for (std::int64_t seen = first_bad;
           job.row < seen && !first_bad.compare_exchange_weak(seen, job.row);) {
      }
    });
    return first_bad;
  }

  [[gnu::noinline]] void write() const {
    if (problem_.kind == SelectionKind::kFilter) return for_each_row(kernels_.write_filtered);
    const auto address = [](const core::Matrix& matrix, std::int64_t row, std::int64_t i) {
      return matrix.data + matrix.rows.offset(row) + matrix.classes.offset(i);
    };
    core::with_floating(problem_.values.dtype, [&]<class T>(std::type_identity<T>) {
      for (std::int64_t row = 0; row < problem_.rows; ++row) {
        for (std::int64_t i = 0; i < problem_.picks; ++i) {
          const Pick& pick = picks_[row * picks_per_row_ + i];
          core::store_unaligned(address(problem_.tokens, row, i), pick.token);
          if (problem_.values.data == nullptr) continue;
          const double value =
              problem_.kind == SelectionKind::kTopLogits ? pick.logit : pick.logprob;
          core::store_unaligned(address(problem_.values, row, i), core::convert<T>(value));
        }
      }
    });
  }

 private:
  template <class F>
  void for_each_row(F f) const {
    rows_.for_each([&](std::int64_t row, std::byte* scratch) {
      f(SelectionJob{problem_, row, filters_of(problem_, row), 0, scratch,
                     picks_ + row * picks_per_row_});
    });
  }

  const SelectionProblem& problem_;
  SelectionKernels kernels_;
  std::int64_t picks_per_row_;
  WholeRows rows_;
  Pick* picks_;
};

}  // namespace

void run(const SelectionProblem& problem, const Context& context) {
  if (problem.rows == 0) return;
  const Selection selection(problem, context);
  const KernelFloatMode mode;
  const std::int64_t bad = selection.select();
  if (bad == problem.rows) return selection.write();
  core::FoundFault found = core::fault_of(filters_of(problem, bad), problem.kind);
  if (found.fault == core::RowFault::kNone) found.fault = core::RowFault::kLogits;
  core::fail_selection(problem.kind, found, " in row " + core::text(bad));
}

}  // namespace softlane::cpu
