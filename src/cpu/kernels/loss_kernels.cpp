#include "cpu/kernels/kernel_set.h"
#include "cpu/kernels/loss_rows.h"
#include "cpu/kernels/walk.h"

namespace softlane::cpu::SOFTLANE_ISA {
namespace {

template <template <class, core::Labels> class Op, class Real>
Kernel for_labels(core::Labels labels) {
  return labels == core::Labels::kDense
             ? kernel_for<Op<Chunk<Real>, core::Labels::kDense>, LossRows<Real>>()
             : kernel_for<Op<Chunk<Real>, core::Labels::kIndex>, LossRows<Real>>();
}

}  // namespace

Kernel loss_kernel(core::Labels labels, bool is_double) {
  return is_double ? for_labels<core::CrossEntropy, double>(labels)
                   : for_labels<core::CrossEntropy, float>(labels);
}

Kernel loss_backward_kernel(core::Labels labels, bool is_double) {
  return is_double ? for_labels<core::CrossEntropyBackward, double>(labels)
                   : for_labels<core::CrossEntropyBackward, float>(labels);
}

}  // namespace softlane::cpu::SOFTLANE_ISA
