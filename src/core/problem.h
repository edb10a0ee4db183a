// A checked call, as the ops layer hands it to a back end.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "core/distillation.h"
#include "core/load_step.h"
#include "core/op_kind.h"
#include "core/selection.h"

namespace softlane::core {

/// The part of a call that every op has. There may be no rows, or no classes.
struct Problem {
  Problem(OpKind kind, const Folding& folding, bool computes_in_double)
      : op(kind), rows(folding.rows()), classes(folding.classes()), is_double(computes_in_double) {}

  /// For the layout of another kind of call, whose `op` means nothing.
  Problem(std::int64_t all_rows, std::int64_t all_classes, bool computes_in_double)
      : op(OpKind::kSoftmax), rows(all_rows), classes(all_classes), is_double(computes_in_double) {}

  OpKind op;
  std::int64_t rows;
  std::int64_t classes;
  /// Whether to compute in float64 rather than float32.
  bool is_double;
  /// Whether the reduce step has to know which classes come before each row's label.
  bool finds_argmax = false;
  /// In the order that the op's formula numbers them.
  Matrix inputs[2];
  LoadStep load;
  /// No data: the op has no store step, or the caller wants no gradient.
  Matrix output;
  /// One result per row: logsumexp, or a loss that is not reduced.
  Line row_output;
  /// For a weighted logsumexp. Without it, the result of a negative sum is NaN.
  Line row_sign;
};

/// The further arguments of a cross-entropy.
struct LossProblem {
  explicit LossProblem(std::int64_t classes) : all_classes(classes) {}

  /// The logits may be a *shard*: a run of the classes that the labels, the class weights and the
  /// smoothing refer to. The forward pass then writes a `summary`. The backward pass takes the
  /// statistics of all classes, and gives the true gradient.
  std::int64_t first_class = 0;
  std::int64_t all_classes;
  std::optional<std::int64_t> ignore_index;
  double smoothing = 0;
  double z_loss = 0;
  /// Whether the loss is divided by the sum of the weights.
  bool is_mean = false;
  /// The mean where that sum is 0.
  double empty_mean = std::numeric_limits<double>::quiet_NaN();
  /// See LossSettings.
  bool log_probs = false;
  bool has_entropy = false;
  /// Whether the rows' results, and so their gradients, are those of minus the loss.
  bool is_negated = false;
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
  Line entropy;
  /// The forward pass writes the first, which is boolean, and the backward pass reads the second.
  Line is_argmax;
  Line entropy_grad;
  /// Where the sum or the mean of the losses goes, if it has data.
  Line reduced_loss;
  /// The first value of each row's ShardSummary, and the bytes from one value to the next.
  Line summary;
  std::int64_t summary_stride = 0;
};

/// A merge of shards' summaries. The results that have no data are not wanted.
struct MergeProblem {
  std::int64_t rows;
  std::int64_t shards;
  /// As in a LossProblem, for the first shard.
  Line summary;
  std::int64_t summary_stride;
  std::int64_t shard_stride;
  double z_loss;
  bool is_negated;
  Line loss;
  Line entropy;
  Line is_argmax;
  Line row_max;
  Line row_rest;
};

/// An option that is one number, unless its line has data.
template <class T>
struct RowOption {
  T number{};
  Line line;
};

/// A call of sample, filter_logits or top_logprobs. Its rows are numbered in row-major order.
struct SelectionProblem {
  SelectionKind kind;
  std::int64_t rows;
  std::int64_t classes;
  bool is_double;
  Matrix logits;
  RowOption<double> temperature;
  RowOption<std::int64_t> top_k;
  RowOption<double> top_p;
  RowOption<double> min_p;
  RowOption<std::int64_t> seed;
  RowOption<std::int64_t> offset;
  /// Whether all rows have one seed, and so need their numbers to tell them apart.
  bool shares_seed = true;
  std::int64_t min_keep = 1;
  /// The tokens that each row gives: 1 for a sample, k for the best ones, and 0 for a filter.
  std::int64_t picks = 0;
  /// A filter's logits, or the picks' logits or log-probabilities. It may have no data.
  Matrix values;
  /// The picks' classes, as int64.
  Matrix tokens;
  /// On a GPU: null, or what an earlier kernel of this call has found wrong with each row.
  const FoundFault* earlier_faults = nullptr;
};

/// A call of distillation_loss. Its rows are numbered in row-major order. The arguments and results
/// that have no data are left out.
struct DistillationProblem {
  DistillationSettings settings;
  std::int64_t rows;
  std::int64_t classes;
  bool is_double;
  bool is_mean;
  Matrix student;
  Matrix teacher;
  Line sample_weight;
  Line grad_output;
  /// It stands for a `grad_output` that has no data.
  double scalar_grad_output = 1;
  /// A DistillationSummary for each row of each shard.
  const std::byte* summaries = nullptr;
  Matrix grad;
  Line row_loss;
  Line reduced_loss;
  Line entropy;
  std::byte* summary = nullptr;
};

}  // namespace softlane::core
