// Presents one 128-bit pack of elements to a row op, and holds the sums that the op adds to. These
// are the GPU's forms of AccessorModel and SumsModel in core/row_op.h.
#pragma once

#include "core/row_op.h"
#include "cuda/kernels/fast_math.h"
#include "cuda/kernels/row_memory.h"

namespace softlane::cuda {

/// What a slice's classes mean to a loss.
struct ClassValues {
  /// The position of the row's label. It lies before or after the span if the slice does not hold
  /// it.
  int label;
  /// The weight of the class at position 0.
  const std::byte* weights;
};

/// With kLooksForMaximum, a pack is searched for the maximum before its entries are counted. That
/// pays if a thread has many packs.
template <class T, int kInputs, Accuracy kAccuracy, bool kLooksForMaximum>
class Accessor {
 public:
  using Value = Pack<T, kAccuracy>;
  using Real = typename Value::Real;

  /// `first` is input 0 after the load step. Few threads have a pack that `may_hold_maximum`.
  template <class Holder>
  SOFTLANE_INLINE Accessor(const Pack<T>& first, const Holder& holder, int slot, int position,
                           const ClassValues& classes, bool may_hold_maximum)
      : position_(position),
        span_(holder.span),
        classes_(classes),
        may_hold_maximum_(may_hold_maximum) {
    inputs_[0] = Value(first);
    SOFTLANE_UNROLL
    for (int i = 1; i < kInputs; ++i) inputs_[i] = Value(decode<T>(holder.input(i, slot)));
  }

  SOFTLANE_INLINE const Value& input(int i) const { return inputs_[i]; }
  SOFTLANE_INLINE static Value row(const Scalar<Real, kAccuracy>& value) {
    return Value(value.lane[0]);
  }
  SOFTLANE_INLINE void keep(const Value& values) const { kept_ = values; }
  SOFTLANE_INLINE Value kept() const { return kept_; }

  template <class R>
  SOFTLANE_INLINE bool may_hold_maximum(const Value& x, const R& top) const {
    return may_hold_maximum_ && !(kLooksForMaximum && largest_of(x.lane[0], x) < top.lane[0]);
  }

  SOFTLANE_INLINE Value class_weight() const {
    const std::byte* const first = classes_.weights + position_ * int{sizeof(Real)};
    return Value::generate(
        [&](int i) { return device::load_global<Real>(first + i * sizeof(Real)); });
  }

  SOFTLANE_INLINE auto is_label() const {
    return Value::mask_where([&](int i) { return classes_.label - position_ == i; });
  }

  SOFTLANE_INLINE auto before_label() const {
    return Value::mask_where([&](int i) { return i < classes_.label - position_; });
  }

  SOFTLANE_INLINE bool may_hold_label() const {
    return static_cast<unsigned>(classes_.label - position_) < Value::kSize;
  }

  SOFTLANE_INLINE bool has_padding() const { return !span_.has_all(position_, Value::kSize); }

  SOFTLANE_INLINE Value without_padding(const Value& x) const {
    if (!has_padding()) [[likely]] {
      return x;
    }
    return Value::generate([&](int i) { return span_.has(position_ + i) ? x.lane[i] : Real{0}; });
  }

 private:
  Value inputs_[kInputs];
  mutable Value kept_;
  int position_;
  Span span_;
  ClassValues classes_;
  bool may_hold_maximum_;
};

/// One thread's share of an op's sums over a slice.
///
/// Exact terms are added in pairs, and each pair joins a compensated (Kahan) sum, so the error does
/// not grow with the width. Fast terms are added a pack at a time, and need no compensation: a
/// thread has few packs in a slice, and slices are merged exactly.
template <class Op, class Real, Accuracy kAccuracy>
class Sums {
  using R = Scalar<Real, kAccuracy>;
  static constexpr bool kIsExact = kAccuracy == Accuracy::kExact;
  static constexpr int kSums = Op::kTraits.sums;
  static constexpr Real kSeed = Op::kTraits.seed;

 public:
  SOFTLANE_INLINE Sums() {
    if constexpr (kIsExact) {
      SOFTLANE_UNROLL
      for (core::DoubleWord<Real>& sum : sums_) sum.hi = kSeed;
    }
  }

  template <class V>
  SOFTLANE_INLINE void add(int i, const V& terms) {
    if constexpr (kIsExact) {
      SOFTLANE_UNROLL
      for (int k = 0; k < V::kSize; k += 2) {
        const auto next = core::fast_two_sum(sums_[i].hi, terms.lane[k] + terms.lane[k + 1]);
        sums_[i] = {next.hi, sums_[i].lo + next.lo};
      }
    } else {
      sums_[i] += sum_of_lanes(terms);
    }
  }

  /// For a whole pack of halves of one mass, a power of two: sum i takes their mass, and the next
  /// one their terms. Those are mostly exact, so they are added up before they are compensated.
  template <class V>
  SOFTLANE_INLINE void add_even_spread(int i, Real mass,
                                       const V& terms) requires(kIsExact&& V::kSize == 8) {
    sums_[i].hi += mass * V::kSize;
    const auto next = core::fast_two_sum(sums_[i + 1].hi, sum_of_lanes(terms));
    sums_[i + 1] = {next.hi, sums_[i + 1].lo + next.lo};
  }

  /// Each addition is skipped by a predicate, which takes one instruction less than a selection.
  template <class V>
  SOFTLANE_INLINE void add_unless(int i, const typename V::Mask& skip,
                                  const V& terms) requires(!kIsExact) {
    Real sum = skip.lane[0] ? 0 : terms.lane[0];
    SOFTLANE_UNROLL
    for (int k = 1; k < V::kSize; ++k) {
      if (!skip.lane[k]) sum += terms.lane[k];
    }
    sums_[i] += sum;
  }

  template <class Mask>
  SOFTLANE_INLINE void count(const Mask& mask) {
    SOFTLANE_UNROLL
    for (const bool is_set : mask.lane) {
      if (is_set) count_ += 1;
    }
  }

  /// Call once, after the last add().
  SOFTLANE_INLINE void drop_seed() {
    if constexpr (kIsExact && kSeed != 0) {
      SOFTLANE_UNROLL
      for (core::DoubleWord<Real>& sum : sums_) sum.hi -= kSeed;
    }
  }

  /// Adds another thread's share.
  SOFTLANE_INLINE void join(const Op& op, const Sums& other) {
    core::for_each_sum(op, [&](int i) { sums_[i] = sums_[i] + other.sums_[i]; });
    if constexpr (Op::kTraits.counts) count_ += other.count_;
  }

  SOFTLANE_INLINE core::Totals<R, kSums> totals() const {
    core::Totals<R, kSums> totals;
    SOFTLANE_UNROLL
    for (int i = 0; i < kSums; ++i) {
      if constexpr (kIsExact) {
        totals.sum[i] = core::splat<R>(sums_[i]);
      } else {
        totals.sum[i] = core::double_word(R(sums_[i]));
      }
    }
    totals.count = R(count_);
    return totals;
  }

 private:
  std::conditional_t<kIsExact, core::DoubleWord<Real>, Real> sums_[core::array_size(kSums)]{};
  Real count_ = 0;
};

/// Lets accumulate() be run again for what it keeps.
struct NoSums {
  template <class V>
  SOFTLANE_INLINE static void add(int /*i*/, const V& /*terms*/) {}
  template <class Mask>
  SOFTLANE_INLINE static void count(const Mask& /*mask*/) {}
};

}  // namespace softlane::cuda
