// The kernels of every op for one element type. This file is compiled once for each.
#include "core/softmax_ops.h"
#include "cuda/kernel.h"
#include "cuda/kernels/row_values.h"

namespace softlane::cuda {

template <class T, class Op, class RowValues>
OpKernels kernels_of(core::OpKind op) {
  constexpr int kInputs = Op::kTraits.inputs;
  OpKernels kernels{Op::kTraits, sizeof(typename Op::Stats),
                    device::entry<Walk<Op, RowValues, InRegisters<T, kInputs>>>(),
                    device::entry<Walk<Op, RowValues, InSharedMemory<T, kInputs>>>(), nullptr};
  // A rough exponential is cheaper to take again than to find shared memory for.
  if (kAccuracyFor<Op, T> == Accuracy::kRough) kernels.traits.keeps = false;
  if constexpr (core::Half<T>) {
    // The join depends only on the compute type.
    kernels.join_parts = kernels_for<float>(op).join_parts;
  } else if constexpr (Op::kTraits.sums > 0) {
    kernels.join_parts = device::entry<JoinParts<Op, RowValues>>();
  }
  return kernels;
}

template <>
OpKernels kernels_for<SOFTLANE_ELEMENT>(core::OpKind op) {
  using T = SOFTLANE_ELEMENT;
  using Real = core::ComputeType<T>;
  using R = Scalar<Real>;
  using enum core::OpKind;
  constexpr core::Labels kIndex = core::Labels::kIndex;
  constexpr core::Labels kDense = core::Labels::kDense;
  switch (op) {
    case kSoftmax:
      return kernels_of<T, core::Softmax<R>, PlainValues>(op);
    case kLogSoftmax:
      return kernels_of<T, core::LogSoftmax<R>, PlainValues>(op);
    case kLogSumExp:
      return kernels_of<T, core::LogSumExp<R>, PlainValues>(op);
    case kSoftmaxBackward:
      return kernels_of<T, core::SoftmaxBackward<R>, PlainValues>(op);
    case kLogSoftmaxBackward:
      return kernels_of<T, core::LogSoftmaxBackward<R>, PlainValues>(op);
    case kIndexLoss:
      return kernels_of<T, core::CrossEntropy<R, kIndex>, LossValues<Real, kIndex, false>>(op);
    case kDenseLoss:
      return kernels_of<T, core::CrossEntropy<R, kDense>, LossValues<Real, kDense, false>>(op);
    case kIndexLossBackward:
      return kernels_of<T, core::CrossEntropyBackward<R, kIndex>, LossValues<Real, kIndex, true>>(
          op);
    default:
      return kernels_of<T, core::CrossEntropyBackward<R, kDense>, LossValues<Real, kDense, true>>(
          op);
  }
}

}  // namespace softlane::cuda
