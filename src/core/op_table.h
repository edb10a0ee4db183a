// The one table of row ops, from which both back ends make their kernels.
#pragma once

#include "core/loss_ops.h"
#include "core/op_kind.h"
#include "core/softmax_ops.h"
#include "core/weighted_logsumexp.h"

namespace softlane::core {

/// An op before a back end has chosen the vector type of its per-row values.
template <template <class> class Formulas>
struct OpFamily {
  template <class R>
  using Op = Formulas<R>;
};

/// The same for an op that has a coarse form.
template <template <class, ExpPrecision> class Formulas>
struct TwoPrecisions {
  template <class R>
  using Op = Formulas<R, ExpPrecision::kFine>;
  template <class R>
  using CoarseOp = Formulas<R, ExpPrecision::kCoarse>;
};

/// Calls `f(family)` with the family of `kind`.
template <class F>
decltype(auto) with_op(OpKind kind, F&& f) {
  switch (kind) {
    case OpKind::kSoftmax:
      return f(TwoPrecisions<Softmax>());
    case OpKind::kLogSoftmax:
      return f(TwoPrecisions<LogSoftmax>());
    case OpKind::kLogSumExp:
      return f(OpFamily<LogSumExp>());
    case OpKind::kWeightedLogSumExp:
      return f(OpFamily<WeightedLogSumExp>());
    case OpKind::kSoftmaxBackward:
      return f(OpFamily<SoftmaxBackward>());
    case OpKind::kLogSoftmaxBackward:
      return f(OpFamily<LogSoftmaxBackward>());
    case OpKind::kIndexLoss:
      return f(OpFamily<IndexLoss>());
    case OpKind::kDenseLoss:
      return f(OpFamily<DenseLoss>());
    case OpKind::kIndexLossBackward:
      return f(OpFamily<IndexLossBackward>());
    case OpKind::kDenseLossBackward:
      return f(OpFamily<DenseLossBackward>());
  }
  // There is no default, so that the compiler names a kind that is missing here.
  __builtin_unreachable();
}

}  // namespace softlane::core
