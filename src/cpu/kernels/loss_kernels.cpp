#include "cpu/kernels/kernel_set.h"
#include "cpu/kernels/loss_rows.h"
#include "cpu/kernels/walk.h"

namespace softlane::cpu::SOFTLANE_ISA {

Kernel find_loss_kernel(core::OpKind op, bool is_double) {
  return find_kernel<LossRows>(op, is_double);
}

}  // namespace softlane::cpu::SOFTLANE_ISA
