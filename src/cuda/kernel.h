// What the compiled kernels offer to the rest of the back end.
#pragma once

#include <cstddef>

#include "core/op_kind.h"
#include "core/row_op.h"
#include "softlane/dtype.h"

namespace softlane::cuda {

/// The address by which the CUDA runtime knows a kernel. Each takes one argument.
using Kernel = const void*;

/// One op for one element type. All three take WalkArguments.
struct OpKernels {
  core::OpTraits traits;
  std::size_t statistics_bytes;
  Kernel in_registers;
  Kernel in_shared_memory;
  /// Null if the op has no reduce step.
  Kernel join_parts;
};

template <class T>
OpKernels kernels_for(core::OpKind op);

template <>
OpKernels kernels_for<Float16>(core::OpKind op);
template <>
OpKernels kernels_for<BFloat16>(core::OpKind op);
template <>
OpKernels kernels_for<float>(core::OpKind op);
template <>
OpKernels kernels_for<double>(core::OpKind op);

enum class SmallKernel {
  /// Takes SumArguments.
  kSum,
  /// Takes DimsArguments, and one thread for each dim.
  kDims,
};

Kernel find_small_kernel(SmallKernel which);

}  // namespace softlane::cuda
