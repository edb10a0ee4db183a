// What the compiled kernels offer to the rest of the back end.
#pragma once

#include <cstddef>

#include "core/op_kind.h"
#include "core/row_op.h"
#include "cuda/arguments.h"

namespace softlane::cuda {

/// The address by which the CUDA runtime knows a kernel. Each takes one argument.
using Kernel = const void*;

/// How exponentials are taken. An H100 has time for about 15 instructions each time that it moves a
/// half-precision element, and the exact exponential and its compensated sum take 21.
enum class Accuracy {
  /// As on the CPU.
  kExact,
  /// By the hardware (kernels/fast_math.h), where the op allows it and the elements are halves.
  kFast,
};

/// The walk of one op for one place where rows are held. Each takes WalkArguments.
struct WalkKernels {
  Kernel general;
  /// Returns a lean kernel (lean.h) if there is one for the call, and otherwise null. It is null
  /// itself for most ops.
  Kernel (*find_lean)(WalkArguments& arguments);
};

/// One op for one element type.
struct OpKernels {
  core::OpTraits traits;
  /// It is kExact unless kFast was both asked for and possible.
  Accuracy accuracy;
  std::size_t statistics_bytes;
  WalkKernels in_registers;
  WalkKernels in_shared_memory;
  /// It takes WalkArguments, and is null if the op has no reduce step.
  Kernel join_parts;
};

template <class T>
OpKernels kernels_for(core::OpKind op, Accuracy accuracy);

template <>
OpKernels kernels_for<Float16>(core::OpKind op, Accuracy accuracy);
template <>
OpKernels kernels_for<BFloat16>(core::OpKind op, Accuracy accuracy);
template <>
OpKernels kernels_for<float>(core::OpKind op, Accuracy accuracy);
template <>
OpKernels kernels_for<double>(core::OpKind op, Accuracy accuracy);

/// Those that go through a row several times (kernels/held_row.h), for one element type. Each
/// function returns the kernel for a call.
struct HeldRowKernels {
  Kernel (*select)(SelectionArguments& arguments);
  Kernel (*distill)(DistillationArguments& arguments);
};

template <class T>
HeldRowKernels held_row_kernels();

template <>
HeldRowKernels held_row_kernels<Float16>();
template <>
HeldRowKernels held_row_kernels<BFloat16>();
template <>
HeldRowKernels held_row_kernels<float>();
template <>
HeldRowKernels held_row_kernels<double>();

enum class SmallKernel {
  /// Takes SumArguments.
  kSum,
  /// Takes DimsArguments, and one thread for each dim.
  kDims,
  /// Takes MergeArguments.
  kMergeShards,
  /// Takes PickArguments.
  kOrderPicks,
  /// These two take PenaltyArguments.
  kPenalizeFloats,
  kPenalizeDoubles,
  /// Takes CopyArguments.
  kCopy,
  /// Takes TokenArguments, and one block.
  kTokens,
  /// Takes a core::PicksProblem. Each thread takes whole rows.
  kPicks,
};

Kernel find_small_kernel(SmallKernel which);

}  // namespace softlane::cuda
