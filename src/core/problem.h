// A checked call, as the ops layer hands it to a back end.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "core/layout.h"
#include "core/op_kind.h"

namespace softlane::core {

/// The part of a call that every op has. There may be no rows, or no classes.
struct Problem {
  Problem(OpKind kind, const Folding& folding, bool computes_in_double)
      : op(kind), rows(folding.rows()), classes(folding.classes()), is_double(computes_in_double) {}

  OpKind op;
  std::int64_t rows;
  std::int64_t classes;
  /// Whether to compute in float64 rather than float32.
  bool is_double;
  /// In the order that the op's formula numbers them.
  Matrix inputs[2];
  /// No data: the op has no store step, or the caller wants no gradient.
  Matrix output;
  /// One result per row: logsumexp, or a loss that is not reduced.
  Line row_output;
};

/// The further arguments of a cross-entropy.
struct LossProblem {
  LossProblem(std::optional<std::int64_t> ignored_label, double label_smoothing, bool takes_mean)
      : ignore_index(ignored_label), smoothing(label_smoothing), is_mean(takes_mean) {}

  std::optional<std::int64_t> ignore_index;
  double smoothing;
  /// Whether the loss is divided by the sum of the weights.
  bool is_mean;
  /// The mean where that sum is 0.
  double empty_mean = std::numeric_limits<double>::quiet_NaN();
  /// See LossSettings.
  bool log_probs = false;
  /// No data for a dense target.
  Line labels;
  /// Each label's place in the target's row-major order. For a back end that reports bad ones
  /// later.
  Axis label_positions;
  Line class_weight;
  Line sample_weight;
  Line grad_output;
  /// If they have data, the forward pass writes them and the backward pass reads them.
  Line row_max;
  Line row_rest;
  /// Where the sum or the mean of the losses goes, if it has data.
  Line reduced_loss;
};

}  // namespace softlane::core
