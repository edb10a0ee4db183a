#include "cpu/kernels/kernel_set.h"

#include "cpu/kernels/tile.h"

namespace softlane::cpu::SOFTLANE_ISA {
namespace {

Kernel find(core::OpKind op, Precision precision) {
  const Kernel kernel = find_plain_kernel(op, precision);
  return kernel.run != nullptr ? kernel : find_loss_kernel(op, precision);
}

}  // namespace

constinit const KernelSet kKernels{SOFTLANE_ISA_BYTES, kIsMinimal,  find,
                                   selection_kernels,  distill_row, distill_tile,
                                   &kProductKernels};

}  // namespace softlane::cpu::SOFTLANE_ISA
