// The load step (core/load_step.h), on lines of scratch memory that are padded to whole chunks.
#pragma once

#include "core/load_step.h"
#include "cpu/kernels/tile.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// Returns how many classes of a block of a row are left when the hidden ones at its end are cut
/// off. If there is a mask, it goes to `mask`, as numbers to add.
template <class Real>
int read_mask(const core::LoadStep& load, std::int64_t row, const Block& block, Real* mask);

/// `mask` may be null.
template <class Real>
void scale_and_mask(const core::Scaling& scaling, const Real* mask, int count, Real* logits);

/// For logits that scale_and_mask() has changed.
template <class Real>
void back_through_cap(const core::Scaling& scaling, const Real* logits, int count, Real* gradient);

}  // namespace softlane::cpu::SOFTLANE_ISA
