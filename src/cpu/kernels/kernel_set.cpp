#include "cpu/kernels/kernel_set.h"

namespace softlane::cpu::SOFTLANE_ISA {
namespace {

Kernel find(core::OpKind op, bool is_double) {
  switch (op) {
    case core::OpKind::kIndexLoss:
      return loss_kernel(core::Labels::kIndex, is_double);
    case core::OpKind::kDenseLoss:
      return loss_kernel(core::Labels::kDense, is_double);
    case core::OpKind::kIndexLossBackward:
      return loss_backward_kernel(core::Labels::kIndex, is_double);
    case core::OpKind::kDenseLossBackward:
      return loss_backward_kernel(core::Labels::kDense, is_double);
    default:
      return softmax_kernel(op, is_double);
  }
}

}  // namespace

constinit const KernelSet kKernels{SOFTLANE_ISA_BYTES, find};

}  // namespace softlane::cpu::SOFTLANE_ISA
