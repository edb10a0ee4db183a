// The kernels of one instruction set. They are spread over files that compile side by side.
#pragma once

#include "cpu/kernel.h"

namespace softlane::cpu::SOFTLANE_ISA {

Kernel softmax_kernel(core::OpKind op, bool is_double);
Kernel loss_kernel(core::Labels labels, bool is_double);
Kernel loss_backward_kernel(core::Labels labels, bool is_double);

extern const KernelSet kKernels;

}  // namespace softlane::cpu::SOFTLANE_ISA
