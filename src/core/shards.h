// The merge of a row's loss over the shards that hold its classes.
//
// A class's probability is that within its shard, times the shard's share of the whole. So the loss
// is the sum of the shards' own losses and of what their masses lose by those shares, and likewise
// for the entropy. No term is negative.
#pragma once

#include "core/spread.h"

namespace softlane::core {

/// The values that a shard reports for each row. They are all 0 if it has not read the row.
enum class ShardSummary {
  /// 0 for a row that was not read, 2 if the label is the shard's first maximal entry, else 1.
  kState,
  kMax,
  kRest,
  /// Under the shard's own softmax, and without a z-loss.
  kLoss,
  kEntropy,
  /// The mass of the target on the shard's classes, times the sample weight.
  kMass,
  /// The label's weight times the sample weight, or 0 if another shard holds the label.
  kWeight,
};

inline constexpr int kShardSummaryValues = static_cast<int>(ShardSummary::kWeight) + 1;

struct MergedRow {
  double loss;
  double entropy;
  bool is_argmax;
  double max;
  double rest;
};

/// `read(shard, value)` returns a ShardSummary value of the row.
template <class Read>
SOFTLANE_INLINE MergedRow merge_row(std::int64_t shards, double z_loss, Read&& read) {
  using enum ShardSummary;
  MaxRest<double> all{};
  bool is_live = false;
  bool is_argmax = false;
  for (std::int64_t shard = 0; shard < shards; ++shard) {
    if (read(shard, kState) == 0) continue;
    const MaxRest<double> own{read(shard, kMax), double_word(read(shard, kRest))};
    if (!is_live || all.max < own.max) is_argmax = read(shard, kState) == 2;
    all = is_live ? merge_rest(all, own) : own;
    is_live = true;
  }
  if (!is_live) return {};

  const DoubleWord<double> rest = checked_rest(all);
  const DoubleWord<double> log_sum = log1p_double_word(rest);
  // These are NaN if the row's statistics are.
  DoubleWord<double> loss = scaled(log_sum, 0.0);
  DoubleWord<double> entropy = loss;
  double weight = 0;
  for (std::int64_t shard = 0; shard < shards; ++shard) {
    if (read(shard, kState) == 0) continue;
    const double max = read(shard, kMax);
    const DoubleWord<double> own_rest = double_word(read(shard, kRest));
    // Minus the logarithm of the shard's share.
    const DoubleWord<double> surprise =
        two_sum(all.max, -max) + (log_sum + scaled(log1p_double_word(own_rest), -1.0));
    loss = loss + weigh(double_word(read(shard, kMass)), surprise);
    weight += read(shard, kWeight);
    // A shard that is all -inf has no softmax of its own.
    if (max == -infinity<double>()) continue;
    loss = loss + read(shard, kLoss);
    const DoubleWord<double> share =
        exp_of_difference(max, all.max) * (own_rest + 1.0) / (rest + 1.0);
    entropy = entropy + weigh(share, surprise + read(shard, kEntropy));
  }
  if (z_loss != 0)
    loss = loss + double_word(z_loss * weight) * (log_sum + all.max) * (log_sum + all.max);
  return {rounded(loss), rounded(entropy), is_argmax, all.max, rounded(rest)};
}

}  // namespace softlane::core
