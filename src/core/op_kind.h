// The row ops, as a back end is asked for them.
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
};

SOFTLANE_INLINE bool is_loss_backward(OpKind op) {
  return op == OpKind::kIndexLossBackward || op == OpKind::kDenseLossBackward;
}

SOFTLANE_INLINE bool has_labels(OpKind op) {
  return op == OpKind::kIndexLoss || op == OpKind::kIndexLossBackward;
}

}  // namespace softlane::core
