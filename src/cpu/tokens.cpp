// The head's steps for single tokens. They take a few numbers for each, so one thread does them.
#include "core/convert.h"
#include "core/dispatch.h"
#include "cpu/backend.h"
#include "cpu/float_mode.h"
#include "cpu/row_values.h"

namespace softlane::cpu {
namespace {

/// See core/tokens.h.
struct TokenIo {
  static int rank() { return 0; }
  static int threads() { return 1; }

  template <class T, class Join>
  static void reduce(T& /*value*/, Join /*join*/) {}

  template <class T>
  static T load(const T* from) {
    return *from;
  }

  template <class T>
  static void store(T* to, const T& value) {
    *to = value;
  }

  static double read(const core::Line& line, std::int64_t i) { return value_or(line, i, 0); }

  static std::int64_t read_label(const core::Line& line, std::int64_t i) {
    std::int64_t label = 0;
    read_labels(line, i, 1, &label);
    return label;
  }

  static void write(const core::Line& line, std::int64_t i, double x) {
    write_if_wanted(line, i, x);
  }

  static double read_element(const core::StridedMatrix& matrix, std::int64_t row,
                             std::int64_t column) {
    return core::with_floating(matrix.dtype, [&]<class T>(std::type_identity<T>) {
      return core::convert<double>(core::load_unaligned<T>(matrix.at(row, column)));
    });
  }

  static void write_element(const core::StridedMatrix& matrix, std::int64_t row,
                            std::int64_t column, double x) {
    core::with_floating(matrix.dtype, [&]<class T>(std::type_identity<T>) {
      core::store_unaligned(matrix.at(row, column), core::convert<T>(without_payload(x)));
    });
  }
};

// Out of line, so that no arithmetic can be moved across the change of floating-point mode.
[[gnu::noinline]] void take_step(const core::TokenProblem<core::Line>& problem) {
  TokenIo io;
  const core::TokenSteps steps(problem, io);
  problem.settings.step == core::TokenSettings::Step::kGather ? steps.gather() : steps.scatter();
}

[[gnu::noinline]] void take_step(const core::PicksProblem& problem) {
  TokenIo io;
  for (std::int64_t row = 0; row < problem.logits.rows; ++row) {
    problem.table.is_double ? core::take_picks<double>(problem, row, io)
                            : core::take_picks<float>(problem, row, io);
  }
}

}  // namespace

void run(const core::TokenProblem<core::Line>& problem, const Context& /*context*/) {
  const KernelFloatMode mode;
  take_step(problem);
}

void run(const core::PicksProblem& problem, const Context& /*context*/) {
  const KernelFloatMode mode;
  take_step(problem);
}

}  // namespace softlane::cpu
