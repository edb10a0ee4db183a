// The load step (core/load_step.h), on a chunk that has arrived in shared memory.
#pragma once

#include "cuda/kernels/row_memory.h"

namespace softlane::cuda {

template <class Real>
SOFTLANE_INLINE const core::Scaler<Real>& scaler(const WalkArguments& a) {
  if constexpr (std::is_same_v<Real, double>) {
    return a.load.double_scaler;
  } else {
    return a.load.float_scaler;
  }
}

/// The end of the span, or of the part of it that a causal row sees.
SOFTLANE_INLINE int visible_end(const WalkArguments& a, std::int64_t row, const Span& span) {
  if (!a.load.is_causal) return span.end;
  const std::int64_t seen = offset_of(a.load.positions, row) + 1 - span.origin;
  return seen < span.end ? static_cast<int>(seen < 0 ? 0 : seen) : span.end;
}

template <class Real>
SOFTLANE_INLINE Real mask_value(const std::byte* from, DType dtype) {
  if (dtype != DType::kBool) return load_real<Real>(from, dtype);
  return device::load_global<std::uint8_t>(from) != 0 ? 0 : -core::infinity<Real>();
}

template <bool kMasks, class Holder>
SOFTLANE_INLINE void scale_and_mask(const WalkArguments& a, std::int64_t row,
                                    const Holder& holder) {
  using Real = typename Holder::Element;
  using V = Pack<Real>;
  const Span& span = holder.span;
  const Matrix& mask = a.load.mask;
  const bool has_mask = kMasks && mask.data != nullptr;
  const std::int64_t start = has_mask ? offset_of(mask.rows, row) : 0;
  holder.for_each_pack([&](int slot, int position) SOFTLANE_INLINE_LAMBDA {
    const V loaded = decode<Real>(holder.input(0, slot));
    V x = scaler<Real>(a)(loaded);
    if (has_mask) {
      x = core::masked(
          x, V::generate([&](int i) SOFTLANE_INLINE_LAMBDA {
            const std::int64_t offset = start + (span.origin + position + i) * mask.classes.stride;
            return span.has(position + i) ? mask_value<Real>(mask.data + offset, mask.dtype) : 0;
          }));
    }
    // Padding stays as it is.
    Holder::replace(slot, V::generate([&](int i) {
                      return span.has(position + i) ? x.lane[i] : loaded.lane[i];
                    }));
  });
}

}  // namespace softlane::cuda
