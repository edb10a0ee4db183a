// Collects and checks one call of a selection, on given logits or on a DecodingHead's.
#pragma once

#include "ops/checks.h"
#include "ops/head/matrices.h"
#include "softlane/sampling.h"

namespace softlane::ops {

class SelectionCall {
 public:
  /// The results may have no views.
  SelectionCall(core::SelectionKind kind, const View& logits, Named values, Named tokens,
                const Context& context);

  void set(const Filters& filters);
  void set(const Randomness& randomness);
  /// For the best classes, of which the results' last dim says how many.
  void set_top(const PerRow<double>& temperature);
  void set_min_keep(std::int64_t min_keep);

  const core::SelectionProblem& problem() const { return problem_; }
  core::PenaltyProblem& penalties() { return penalties_; }

  /// Leaves the logits as they are.
  void run();

  /// For logits that are in the penalties' scratch memory.
  void run_in_place(head::Matrices& matrices);

 private:
  /// `neutral` stands for an option that is an array.
  template <class T>
  void set(std::string_view name, const PerRow<T>& given, core::RowOption<T>& option, T neutral);
  void set_penalties(const Filters& filters);
  /// Returns the length of the array's rows.
  std::int64_t set_rows(Named given, core::Line& line) const;
  void check_integers(Named given) const;
  /// Both results must have this shape.
  void set_results(const Dims& shape, std::string_view why);

  std::string_view op_;
  Named logits_;
  Named values_;
  Named tokens_;
  const Context& context_;
  core::SelectionProblem problem_;
  core::PenaltyProblem penalties_;
};

}  // namespace softlane::ops
