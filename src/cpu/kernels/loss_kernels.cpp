#include "cpu/kernels/kernel_set.h"
#include "cpu/kernels/loss_rows.h"
#include "cpu/kernels/walk.h"

namespace softlane::cpu::SOFTLANE_ISA {

Kernel find_loss_kernel(core::OpKind op, Precision precision) {
  return find_kernel<LossRows>(op, precision);
}

}  // namespace softlane::cpu::SOFTLANE_ISA
