// Applies a scale, a soft cap, a mask or a bias to logits (see core/load_step.h). It works on a
// copy in scratch memory, which is padded to a whole number of four-register steps.
#pragma once

#include "core/load_step.h"
#include "cpu/kernels/transfer.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// Elements [first, first + count) of a row of a LoadStep's addend, as numbers.
template <class Real>
void read_addend(const core::Matrix& addend, std::int64_t row, std::int64_t first, int count,
                 Real* line);

/// Returns how many classes of a block of a row are left when the hidden ones at its end are cut
/// off. If there is a mask, it goes to `mask`, as numbers to add.
template <class Real>
int read_mask(const core::LoadStep& load, std::int64_t row, const Block& block, Real* mask);

/// Takes a line of logits through the load step. `addend` may be null.
template <class Real>
void load_line(const core::Scaling& scaling, core::Addend kind, const Real* addend, int count,
               Real* logits);

/// The same for a panel. `scratch` is another. It takes the addend, or a copy of capped logits.
/// Factors are an input of their op, and are there already.
template <class Real>
void load_panel(const core::LoadStep& load, core::Addend kind, const Block& block,
                const Panel<Real>& logits, const Panel<Real>& scratch);

/// For logits that load_line() has changed.
template <class Real>
void back_through_cap(const core::Scaling& scaling, const Real* logits, int count, Real* gradient);

}  // namespace softlane::cpu::SOFTLANE_ISA
