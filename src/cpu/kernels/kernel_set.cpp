#include "cpu/kernels/kernel_set.h"

namespace softlane::cpu::SOFTLANE_ISA {
namespace {

Kernel find(core::OpKind op, bool is_double) {
  const Kernel kernel = find_plain_kernel(op, is_double);
  return kernel.run != nullptr ? kernel : find_loss_kernel(op, is_double);
}

}  // namespace

constinit const KernelSet kKernels{SOFTLANE_ISA_BYTES, find};

}  // namespace softlane::cpu::SOFTLANE_ISA
