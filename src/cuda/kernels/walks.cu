// The kernels of every op for one element type. This file is compiled once for each.
#include "core/softmax_ops.h"
#include "cuda/kernel.h"
#include "cuda/kernels/join_parts.h"
#include "cuda/kernels/row_values.h"
#include "cuda/lean.h"

namespace softlane::cuda {
namespace {

using core::Labels;

/// An op and its RowValues, for any element type and accuracy.
template <template <class> class Formula>
struct PlainOp {
  template <class R>
  using Op = Formula<R>;
  template <class T, Accuracy kAccuracy>
  using RowValues = PlainValues;
};

template <Labels kLabels, bool kIsBackward>
struct LossOp {
  template <class R>
  using Op = std::conditional_t<kIsBackward, core::CrossEntropyBackward<R, kLabels>,
                                core::CrossEntropy<R, kLabels>>;
  template <class T, Accuracy kAccuracy>
  using RowValues = LossValues<T, kAccuracy, kLabels, kIsBackward>;
};

template <class Op, class RowValues, class Holder, Accuracy kAccuracy>
WalkKernels walks_in() {
  using Kernels = Walk<Op, RowValues, Holder, kAccuracy>;
  // The others have little set-up, or are slow enough for it to matter little.
  if constexpr (kAccuracy == Accuracy::kExact || !Op::kTraits.has_load_step) {
    return {device::entry<Kernels>(), nullptr};
  } else {
    // Where rows are held in registers, a load step takes twice as many of them.
    using Stores = Lean<Op, true, !Holder::kHoldsWholeRows>;
    using Reduces = Lean<Op, false, !Holder::kHoldsWholeRows>;
    const auto find_lean = [](WalkArguments& a) -> Kernel {
      if (is_lean<Stores>(a)) return device::entry_with_constants<Kernels, Stores>();
      // Only a loss's forward pass may go without an output.
      if constexpr (Op::kTraits.has_target && Op::kTraits.sums > 0) {
        if (is_lean<Reduces>(a)) return device::entry_with_constants<Kernels, Reduces>();
      }
      return nullptr;
    };
    return {device::entry<Kernels>(), find_lean};
  }
}

template <class T, class Family, Accuracy kAccuracy>
OpKernels kernels_with(core::OpKind kind) {
  using Op = typename Family::template Op<Scalar<core::ComputeType<T>, kAccuracy>>;
  using RowValues = typename Family::template RowValues<T, kAccuracy>;
  constexpr int kInputs = Op::kTraits.inputs;
  OpKernels kernels{Op::kTraits,
                    kAccuracy,
                    sizeof(typename Op::Stats),
                    walks_in<Op, RowValues, InRegisters<T, kInputs>, kAccuracy>(),
                    walks_in<Op, RowValues, InSharedMemory<T, kInputs>, kAccuracy>(),
                    nullptr};
  if constexpr (core::Half<T>) {
    // The join depends only on the compute type.
    kernels.join_parts = kernels_for<float>(kind, Accuracy::kExact).join_parts;
  } else if constexpr (Op::kTraits.sums > 0) {
    kernels.join_parts = device::entry<JoinParts<Op, RowValues>>();
  }
  return kernels;
}

template <class T, class Family>
OpKernels kernels_of(core::OpKind kind, [[maybe_unused]] Accuracy accuracy) {
  constexpr core::OpTraits kTraits = Family::template Op<Scalar<float, Accuracy::kExact>>::kTraits;
  if constexpr (!core::Half<T> || !kTraits.allows_fast_exp) {
    return kernels_with<T, Family, Accuracy::kExact>(kind);
  } else if constexpr (!kTraits.has_target) {
    // No call of these asks for more.
    return kernels_with<T, Family, Accuracy::kFast>(kind);
  } else {
    return accuracy == Accuracy::kFast ? kernels_with<T, Family, Accuracy::kFast>(kind)
                                       : kernels_with<T, Family, Accuracy::kExact>(kind);
  }
}

}  // namespace

template <>
OpKernels kernels_for<SOFTLANE_ELEMENT>(core::OpKind op, Accuracy accuracy) {
  using T = SOFTLANE_ELEMENT;
  using enum core::OpKind;
  switch (op) {
    case kSoftmax:
      return kernels_of<T, PlainOp<core::Softmax>>(op, accuracy);
    case kLogSoftmax:
      return kernels_of<T, PlainOp<core::LogSoftmax>>(op, accuracy);
    case kLogSumExp:
      return kernels_of<T, PlainOp<core::LogSumExp>>(op, accuracy);
    case kSoftmaxBackward:
      return kernels_of<T, PlainOp<core::SoftmaxBackward>>(op, accuracy);
    case kLogSoftmaxBackward:
      return kernels_of<T, PlainOp<core::LogSoftmaxBackward>>(op, accuracy);
    case kIndexLoss:
      return kernels_of<T, LossOp<Labels::kIndex, false>>(op, accuracy);
    case kDenseLoss:
      return kernels_of<T, LossOp<Labels::kDense, false>>(op, accuracy);
    case kIndexLossBackward:
      return kernels_of<T, LossOp<Labels::kIndex, true>>(op, accuracy);
    default:
      return kernels_of<T, LossOp<Labels::kDense, true>>(op, accuracy);
  }
}

}  // namespace softlane::cuda
