#include "cpu/penalties.h"

#include <array>
#include <bit>

#include "core/message.h"
#include "cpu/backend.h"
#include "cpu/float_mode.h"
#include "cpu/isa.h"
#include "cpu/row_values.h"
#include "cpu/whole_rows.h"

namespace softlane::cpu {
namespace {

/// Calls `f(i, value)` for elements [first, first + count) of a line. `read` is from row_values.h.
template <class T, class F>
void for_each_in(void (*read)(const core::Line&, std::int64_t, int, T*), const core::Line& line,
                 std::int64_t first, std::int64_t count, F f) {
  std::array<T, 256> piece;
  for (std::int64_t done = 0; done < count; done += std::ssize(piece)) {
    const auto size = static_cast<int>(std::min<std::int64_t>(count - done, piece.size()));
    read(line, first + done, size, piece.data());
    for (int i = 0; i < size; ++i) f(done + i, piece[i]);
  }
}

class RowPenalties {
 public:
  RowPenalties(const core::PenaltyProblem& problem, std::int64_t row)
      : problem_(problem),
        row_(row),
        classes_(problem.logits.columns),
        penalties_{option_of(problem.repetition, row), option_of(problem.frequency, row),
                   option_of(problem.presence, row)} {
    if (const core::Matrix& bias = problem.bias; bias.data != nullptr) {
      bias_ = {bias.data + bias.rows.offset(row), bias.dtype, bias.classes};
    }
  }

  core::FoundFault fault() const {
    core::FoundFault found = core::fault_of(penalties_);
    for_each_token([&](std::int64_t token) {
      if (token >= classes_ && found.fault == core::RowFault::kNone) {
        found = {core::RowFault::kHistory, static_cast<double>(token), classes_};
      }
    });
    return found;
  }

  /// `counts` is scratch memory, with an element for each class.
  template <class Real>
  [[gnu::noinline]] void apply_to_row(bool is_bound, std::uint32_t* counts) const {
    take_steps(problem_.logits.with_rows(row_, 1), is_bound);
    auto* const x = reinterpret_cast<Real*>(problem_.logits.at(row_, 0));
    if (bias_.data != nullptr) {
      for_each_in(read_doubles, bias_, 0, classes_,
                  [&](std::int64_t c, double bias) { x[c] = biased(x[c], bias); });
    }
    count_tokens(counts);
    for_each_token([&](std::int64_t token) {
      if (counts[token] > 0) x[token] = core::penalized(x[token], counts[token], penalties_);
      counts[token] = 0;
    });
    if (problem_.bitmask_words >= 0) apply_bitmask(x);
  }

  [[gnu::noinline]] void apply_to_classes(std::span<const std::int64_t> classes, float* x,
                                          std::uint32_t* counts) const {
    take_steps({reinterpret_cast<std::byte*>(x), DType::kFloat32, 1, std::ssize(classes), 0,
                sizeof(float)},
               false);
    for (const std::int64_t c : classes) counts[c] = 0;
    count_tokens(counts);
    for (const std::int64_t c : classes) {
      if (bias_.data != nullptr) *x = biased(*x, value_or(bias_, c, 0));
      if (counts[c] > 0) *x = core::penalized(*x, counts[c], penalties_);
      if (!core::is_allowed(word_at(c / core::kClassesPerWord), c)) *x = -core::infinity<float>();
      ++x;
    }
  }

 private:
  template <class Real>
  static Real biased(Real x, double bias) {
    return core::with_addend<core::Addend::kMask>(x, static_cast<Real>(bias));
  }

  void take_steps(const core::StridedMatrix& x, bool is_bound) const {
    if (problem_.steps.is_identity()) return;
    active_kernels().products->screen.take_steps(x, problem_.steps, is_bound);
  }

  /// Leaves out the padding.
  template <class F>
  void for_each_token(F f) const {
    const std::int64_t length = problem_.history_length;
    for_each_in(read_labels, problem_.history, row_ * length, length,
                [&](std::int64_t /*i*/, std::int64_t token) {
                  if (token >= 0) f(token);
                });
  }

  /// Touches only the counts of the history's tokens.
  void count_tokens(std::uint32_t* counts) const {
    for_each_token([&](std::int64_t token) { counts[token] = 0; });
    for_each_token([&](std::int64_t token) { ++counts[token]; });
  }

  std::int64_t word_at(std::int64_t i) const {
    const std::int64_t words = problem_.bitmask_words;
    if (words < 0) return -1;
    return i < words ? read_integer(problem_.bitmask, row_ * words + i) : 0;
  }

  template <class Real>
  void apply_bitmask(Real* x) const {
    for (std::int64_t first = 0; first < classes_; first += core::kClassesPerWord) {
      const auto word = static_cast<std::uint32_t>(word_at(first / core::kClassesPerWord));
      const std::int64_t end = std::min(first + core::kClassesPerWord, classes_);
      if (word == 0) {
        std::fill(x + first, x + end, -core::infinity<Real>());
        continue;
      }
      for (std::uint32_t banned = ~word; banned != 0; banned &= banned - 1) {
        const std::int64_t c = first + std::countr_zero(banned);
        if (c < end) x[c] = -core::infinity<Real>();
      }
    }
  }

  const core::PenaltyProblem& problem_;
  std::int64_t row_;
  std::int64_t classes_;
  core::Penalties penalties_;
  core::Line bias_;
};

void penalize(const core::PenaltyProblem& problem, bool is_bound, const Context& context) {
  if (problem.is_identity()) return;
  const core::StridedMatrix& logits = problem.logits;
  for (std::int64_t row = 0; row < logits.rows; ++row) {
    const core::FoundFault found = RowPenalties(problem, row).fault();
    if (found.fault != core::RowFault::kNone) {
      core::fail_selection(problem.kind, found, " in row " + core::text(row));
    }
  }
  const WholeRows rows(logits.rows, logits.columns, false, 0, context);
  const KernelFloatMode mode;
  rows.for_each([&](std::int64_t row, std::byte* scratch) {
    const RowPenalties penalties(problem, row);
    auto* const counts = reinterpret_cast<std::uint32_t*>(scratch);
    logits.dtype == DType::kFloat64 ? penalties.apply_to_row<double>(is_bound, counts)
                                    : penalties.apply_to_row<float>(is_bound, counts);
  });
}

}  // namespace

void run(const core::PenaltyProblem& problem, const Context& context) {
  penalize(problem, false, context);
}

void penalize_bounds(const core::PenaltyProblem& problem, const Context& context) {
  penalize(problem, true, context);
}

void penalize_classes(const core::PenaltyProblem& problem, std::int64_t row,
                      std::span<const std::int64_t> classes, float* logits,
                      const Context& context) {
  if (problem.is_identity()) return;
  const WholeRows one(1, problem.logits.columns, false, 0, context);
  const KernelFloatMode mode;
  one.for_each([&](std::int64_t /*row*/, std::byte* scratch) {
    RowPenalties(problem, row)
        .apply_to_classes(classes, logits, reinterpret_cast<std::uint32_t*>(scratch));
  });
}

}  // namespace softlane::cpu
