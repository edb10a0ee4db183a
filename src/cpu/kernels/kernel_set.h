// The kernels of one instruction set. They are spread over files that compile side by side.
#pragma once

#include "cpu/kernel.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// Each returns a Kernel without a `run` for the ops of the other.
Kernel find_plain_kernel(core::OpKind op, Precision precision);
Kernel find_loss_kernel(core::OpKind op, Precision precision);

SelectionKernels selection_kernels(bool is_double);

void distill_row(const DistillationJob& job);
void distill_tile(const DistillationJob& job);

extern const ProductKernels kProductKernels;

extern const KernelSet kKernels;

}  // namespace softlane::cpu::SOFTLANE_ISA
