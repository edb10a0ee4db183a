// What a row op sees of one pack, and the sums that it adds to (see core/row_op.h).
#pragma once

#include "core/row_op.h"
#include "cuda/kernels/row_memory.h"

namespace softlane::cuda {

/// What a chunk's classes mean to a loss.
struct ClassValues {
  /// The position of the row's label. It lies before or after the span if the chunk does not hold
  /// it.
  int label;
  /// The weight of the class at position 0.
  const std::byte* weights;
};

template <class T, int kInputs, Accuracy kAccuracy>
class Accessor {
 public:
  using Value = Pack<T, kAccuracy>;
  using Real = typename Value::Real;

  template <class Holder>
  SOFTLANE_INLINE Accessor(const Holder& holder, int slot, int position, const ClassValues& classes)
      : position_(position), span_(holder.span), classes_(classes) {
    SOFTLANE_UNROLL
    for (int i = 0; i < kInputs; ++i) inputs_[i] = Value(decode<T>(holder.input(i, slot)));
  }

  SOFTLANE_INLINE const Value& input(int i) const { return inputs_[i]; }
  SOFTLANE_INLINE static Value row(const Scalar<Real>& value) { return Value(value.lane[0]); }
  SOFTLANE_INLINE void keep(const Value& values) const { kept_ = values; }
  SOFTLANE_INLINE Value kept() const { return kept_; }

  SOFTLANE_INLINE Value class_weight() const {
    const std::byte* const first = classes_.weights + position_ * int{sizeof(Real)};
    return Value::generate(
        [&](int i) { return device::load_global<Real>(first + i * sizeof(Real)); });
  }

  /// Counted from the label, so every row's `label_index` is 0.
  SOFTLANE_INLINE Value class_index() const {
    return Value::generate(
        [&](int i) { return position_ + i == classes_.label ? Real{0} : Real{1}; });
  }

  SOFTLANE_INLINE auto before_label() const {
    const Value index = Value::generate([](int i) { return static_cast<Real>(i); });
    return less(index, Value(static_cast<Real>(classes_.label - position_)));
  }

  SOFTLANE_INLINE bool may_hold_label() const {
    return static_cast<unsigned>(classes_.label - position_) < Value::kSize;
  }

  SOFTLANE_INLINE Value without_padding(const Value& x) const {
    if (span_.has_all(position_, Value::kSize)) [[likely]] {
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
};

/// One thread's share of an op's sums. Terms are added in pairs, and each pair joins a compensated
/// sum, so the error does not grow with the width. A rough sum, of one chunk, is not compensated.
template <class Op, class Real, Accuracy kAccuracy>
class Sums {
  using R = Scalar<Real>;
  static constexpr int kSums = Op::kTraits.sums;
  static constexpr Real kSeed = kAccuracy == Accuracy::kExact ? Op::kTraits.seed : 0;

 public:
  using Totals = core::Totals<R, kSums>;

  SOFTLANE_INLINE Sums() {
    SOFTLANE_UNROLL
    for (core::Wide<Real>& sum : sums_) sum = {kSeed, 0};
  }

  template <class V>
  SOFTLANE_INLINE void add(int i, const V& terms) {
    SOFTLANE_UNROLL
    for (int k = 0; k < V::kSize; k += 2) {
      const auto next = core::fast_two_sum(sums_[i].hi, terms.lane[k] + terms.lane[k + 1]);
      sums_[i].hi = next.hi;
      if constexpr (kAccuracy == Accuracy::kExact) sums_[i].lo += next.lo;
    }
  }

  template <class Mask>
  SOFTLANE_INLINE void count(const Mask& mask) {
    SOFTLANE_UNROLL
    for (const bool is_set : mask.lane) {
      if (is_set) count_ += 1;
    }
  }

  SOFTLANE_INLINE Totals totals() const {
    Totals totals{};
    SOFTLANE_UNROLL
    for (int i = 0; i < kSums; ++i) totals.sum[i] = {R(sums_[i].hi - kSeed), R(sums_[i].lo)};
    totals.count = R(count_);
    return totals;
  }

 private:
  core::Wide<Real> sums_[core::array_size(kSums)];
  Real count_ = 0;
};

/// Lets gather() be run again for what it keeps.
struct NoSums {
  template <class V>
  SOFTLANE_INLINE static void add(int /*i*/, const V& /*terms*/) {}
  template <class Mask>
  SOFTLANE_INLINE static void count(const Mask& /*mask*/) {}
};

}  // namespace softlane::cuda
