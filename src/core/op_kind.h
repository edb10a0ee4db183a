// The row ops, as a back end is asked for them. op_table.h maps each to its formulas.
#pragma once

#include "core/lanes.h"

namespace softlane::core {

enum class OpKind {
  kSoftmax,
  kLogSoftmax,
  kLogSumExp,
  kSoftmaxBackward,
  kLogSoftmaxBackward,
  kIndexLoss,
  kDenseLoss,
  kIndexLossBackward,
  kDenseLossBackward,
  kWeightedLogSumExp,
};

SOFTLANE_INLINE bool is_loss_backward(OpKind op) {
  return op == OpKind::kIndexLossBackward || op == OpKind::kDenseLossBackward;
}

/// Whether the op stores nothing for each class, and so has a result even for a row without any.
SOFTLANE_INLINE bool is_logsumexp(OpKind op) {
  return op == OpKind::kLogSumExp || op == OpKind::kWeightedLogSumExp;
}

SOFTLANE_INLINE bool has_labels(OpKind op) {
  return op == OpKind::kIndexLoss || op == OpKind::kIndexLossBackward;
}

}  // namespace softlane::core
