// The kernels of every op for one element type. This file is compiled once for each.
#include "core/op_table.h"
#include "cuda/kernel.h"
#include "cuda/kernels/join_parts.h"
#include "cuda/kernels/row_values.h"
#include "cuda/lean.h"

namespace softlane::cuda {
namespace {

/// The RowValues of an op.
template <class T, Accuracy kAccuracy, class Op>
struct RowValuesOf {
  using Type = PlainValues;
};

template <class T, Accuracy kAccuracy, class R, core::Labels kLabels>
struct RowValuesOf<T, kAccuracy, core::CrossEntropy<R, kLabels>> {
  using Type = LossValues<T, kAccuracy, kLabels, false>;
};

template <class T, Accuracy kAccuracy, class R, core::Labels kLabels>
struct RowValuesOf<T, kAccuracy, core::CrossEntropyBackward<R, kLabels>> {
  using Type = LossValues<T, kAccuracy, kLabels, true>;
};

template <class Op, class RowValues, class Holder, Accuracy kAccuracy>
WalkKernels walks_in() {
  using Kernels = Walk<Op, RowValues, Holder, kAccuracy>;
  constexpr bool kIsSmoothed = kAccuracy == Accuracy::kExact;
  constexpr bool kIsIndexLoss = Op::kTraits.has_target && Op::kTraits.inputs == 1;
  // The others have little set-up, or are slow enough for it to matter little.
  if constexpr (!core::Half<typename Holder::Element> || !Op::kTraits.has_load_step ||
                (kIsSmoothed && (!kIsIndexLoss || Holder::kHoldsWholeRows))) {
    return {device::entry<Kernels>(), nullptr};
  } else {
    // Where rows are held in registers, a load step takes twice as many of them.
    constexpr bool kHasLoadStep = !Holder::kHoldsWholeRows && !kIsSmoothed;
    using Stores = Lean<Op, true, kHasLoadStep, kIsSmoothed>;
    using Reduces = Lean<Op, false, kHasLoadStep, kIsSmoothed>;
    const auto find_lean = [](WalkArguments& a) -> Kernel {
      if constexpr (Op::kTraits.stores) {
        if (is_lean<Stores>(a)) return device::entry_with_constants<Kernels, Stores>();
      }
      // Of the ops that store, only a loss's forward pass may go without an output.
      if constexpr (!Op::kTraits.stores || (Op::kTraits.has_target && Op::kTraits.sums > 0)) {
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
  using RowValues = typename RowValuesOf<T, kAccuracy, Op>::Type;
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
  if constexpr (kTraits.is_double_only && !std::is_same_v<T, double>) {
    return {};
  } else if constexpr (!core::Half<T> || !kTraits.allows_fast_exp) {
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
  return core::with_op(op, [&]<class Family>(Family /*family*/) {
    return kernels_of<SOFTLANE_ELEMENT, Family>(op, accuracy);
  });
}

}  // namespace softlane::cuda
