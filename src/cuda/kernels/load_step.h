// Applies a scale, a soft cap, a mask or a bias (see core/load_step.h) to the part of a row that
// has just been loaded onto the chip.
#pragma once

#include <algorithm>

#include "cuda/kernels/fast_math.h"
#include "cuda/kernels/row_memory.h"
#include "cuda/kernels/team.h"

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

/// One slice of one row of the addend, for logits of type T. It is read once, so it is not held.
template <class T, core::Addend kKind>
class AddendRow {
  using V = Pack<T>;
  using Real = typename V::Real;

 public:
  SOFTLANE_INLINE AddendRow(const Matrix& addend, std::int64_t row, const Span& span)
      : addend_(addend),
        span_(span),
        start_(device::in_register(addend.data + offset_of(addend.rows, row) +
                                   (is_nested() ? 0 : span.origin * addend.classes.stride))) {}

  /// Otherwise each pack's part of it would make its own trip to memory, one after another.
  SOFTLANE_INLINE void prefetch(const Team& team) const {
    constexpr int kLineBytes = 128;
    if (addend_.access != Access::kPacks) return;
    const auto size = static_cast<int>(addend_.classes.stride);
    SOFTLANE_NO_UNROLL
    for (int at = span_.begin * size + team.rank() * kLineBytes; at < span_.end * size;
         at += team.threads() * kLineBytes) {
      device::prefetch(start_ + at);
    }
  }

  /// Calls `loop(apply)` once, with an `apply(x, position)` that joins it to a pack of logits.
  template <class Loop>
  SOFTLANE_INLINE void specialize(Loop&& loop) const {
    constexpr DType kOwnType = dtype_of<T>();
    const auto loop_for = [&]<class Stored>(std::type_identity<Stored>) SOFTLANE_INLINE_LAMBDA {
      constexpr int kAlignment = std::min<int>(V::kSize * sizeof(Stored), kPackBytes);
      const bool is_aligned =
          addend_.access == Access::kPacks && misalignment(start_, kAlignment) == 0;
      loop([&](const V& x, int position) SOFTLANE_INLINE_LAMBDA {
        if (is_aligned && span_.has_all(position, V::kSize)) [[likely]] {
          return apply_pack<Stored>(x, position);
        }
        return apply_elements<Stored>(x, position);
      });
    };
    if (addend_.access != Access::kAnyhow) {
      if constexpr (kKind == core::Addend::kMask) {
        if (addend_.dtype == DType::kBool) return loop_for(std::type_identity<bool>{});
      }
      if (addend_.dtype == kOwnType) return loop_for(std::type_identity<T>{});
      // Under autocast the scores are halves and the mask is not.
      if constexpr (core::Half<T>) {
        if (addend_.dtype == DType::kFloat32) return loop_for(std::type_identity<float>{});
      }
    }
    loop([&](const V& x, int position) SOFTLANE_INLINE_LAMBDA {
      return core::with_addend<kKind>(x, generate_in_turn<V>([&](int i) SOFTLANE_INLINE_LAMBDA {
                                        return span_.has(position + i) ? element(position + i)
                                                                       : Real{0};
                                      }));
    });
  }

 private:
  SOFTLANE_INLINE const std::byte* address(int position) const {
    return start_ + position * addend_.classes.stride;
  }

  /// If so, start_ is that of the row rather than of the slice, and only element() uses it.
  SOFTLANE_INLINE bool is_nested() const { return addend_.classes.inner_dims > 0; }

  /// For any dtype and strides.
  SOFTLANE_INLINE Real element(int position) const {
    const std::byte* const from =
        start_ + offset_of(addend_.classes, is_nested() ? span_.origin + position : position);
    if (addend_.dtype != DType::kBool) return load_real<Real>(from, addend_.dtype);
    return device::load_global<std::uint8_t>(from) == 0 ? -core::infinity<Real>() : 0;
  }

  template <class IsHidden>
  SOFTLANE_INLINE static V hide(const V& x, IsHidden&& is_hidden) {
    return select(V::mask_where(is_hidden), -core::infinity<V>(), x);
  }

  template <class Stored>
  SOFTLANE_INLINE V apply_pack(const V& x, int position) const {
    const std::byte* const first = start_ + static_cast<unsigned>(position) * sizeof(Stored);
    if constexpr (std::is_same_v<Stored, bool>) {
      using Flags = BitsOf<bool[V::kSize]>;
      const auto flags = device::load_global<Flags>(first);
      return hide(x, [&](int i) {
        return (static_cast<std::uint32_t>(flags >> i / 4 * 32) & 0xffU << i % 4 * 8) == 0;
      });
    } else {
      return core::with_addend<kKind>(
          x, join_pieces<V, Pack<Stored>>([&](int piece) SOFTLANE_INLINE_LAMBDA {
            return decode<Stored>(device::load_global<Raw>(first + piece * kPackBytes));
          }));
    }
  }

  template <class Stored>
  SOFTLANE_INLINE V apply_elements(const V& x, int position) const {
    constexpr bool kIsBool = std::is_same_v<Stored, bool>;
    using Bits = std::conditional_t<kIsBool, std::uint8_t, BitsOf<Stored>>;
    Bits bits[V::kSize];
    load_elements(address(position), addend_.classes.stride, span_, position, Bits{0}, bits);
    if constexpr (kIsBool) {
      return hide(x, [&](int i) { return bits[i] == 0; });
    } else {
      return core::with_addend<kKind>(
          x, V::generate([&](int i) { return to_real<Real>(core::bits_as<Stored>(bits[i])); }));
    }
  }

  const Matrix& addend_;
  Span span_;
  /// The element at position 0.
  const std::byte* start_;
};

/// Waits for the holder's loads, takes each of this thread's packs through the load step, and
/// leaves the results as the holder's kept values. Returns the largest. Positions outside the row
/// get `padding`.
template <class Op, class Holder, class Real>
SOFTLANE_INLINE Real stage_logits(const WalkArguments& a, std::int64_t row, const Team& team,
                                  Real padding, Holder& holder) {
  using T = typename Holder::Element;
  using V = Pack<T>;
  const Span& span = holder.span;
  Real largest = -core::infinity<Real>();
  const auto padded = [&](const V& x, int position) SOFTLANE_INLINE_LAMBDA {
    if (span.has_all(position, V::kSize)) [[likely]] {
      return x;
    }
    return V::generate([&](int i) { return span.has(position + i) ? x.lane[i] : padding; });
  };
  const auto stage = [&](auto&& step, bool pads = true) SOFTLANE_INLINE_LAMBDA {
    Holder::await();
    holder.for_each_pack([&](int slot, int position) SOFTLANE_INLINE_LAMBDA {
      V x = step(decode<T>(holder.input(0, slot)), position);
      if (pads) x = padded(x, position);
      holder.keep(slot, x);
      largest = largest_of(largest, x);
    });
  };
  const core::Scaler<Real>& scaling = scaler<Real>(a);
  if constexpr (Op::kTraits.addend != core::Addend::kNone) {
    if (a.load.addend.data != nullptr) {
      const AddendRow<T, Op::kTraits.addend> addend(a.load.addend, row, span);
      addend.prefetch(team);
      addend.specialize([&](auto&& apply) SOFTLANE_INLINE_LAMBDA {
        stage([&](const V& x, int position)
                  SOFTLANE_INLINE_LAMBDA { return apply(x * V(scaling.factor()), position); });
      });
      return largest;
    }
  }
  // Only a loss may have a cap.
  if (Op::kTraits.has_target && scaling.is_capped()) {
    stage([&](const V& x, int /*position*/) SOFTLANE_INLINE_LAMBDA { return scaling(x); }, false);
    // The padding has become the least capped value, and so has not changed the largest.
    holder.for_each_end_pack([&](int slot, int position) SOFTLANE_INLINE_LAMBDA {
      holder.keep(slot, padded(holder.kept(slot), position));
    });
  } else {
    stage([&](const V& x, int /*position*/)
              SOFTLANE_INLINE_LAMBDA { return x * V(scaling.factor()); });
  }
  return largest;
}

}  // namespace softlane::cuda
