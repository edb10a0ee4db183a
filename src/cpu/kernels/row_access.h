// Loads and stores along a row whose classes are adjacent in memory. The first and the last vector
// of a row may be only partly inside it, and are masked.
#pragma once

#include "cpu/kernels/sums.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// One block of one row.
template <class Real>
struct RowSource {
  const std::byte* input[2];
  Real* kept;
  const Real* class_weights;
  /// Its place in the per-row values.
  int lane;
  /// Whether `kept` is the output itself, and so has no room for a whole last vector.
  bool is_kept_in_output = false;
  /// Whether the row is so long that few of its Quads hold a maximal entry.
  bool seeks_maximum = false;
  /// The class of an index label. In the reduce step it is set only if the tile has labels.
  int label = 0;
};

/// The accessor of core/row_op.h for classes [first, first + count) of a row with elements of type
/// T. A Quad is always full. With kIsSpread, every lane of the per-row values is this row's.
template <class T, class V, bool kIsSpread = false>
struct ContiguousAccess {
  using Value = V;
  using Real = typename V::Real;

  const RowSource<Real>& source;
  std::ptrdiff_t first;
  int count = V::kSize;
  /// False if the caller will store the label's gradient itself.
  bool minds_label = true;

  SOFTLANE_INLINE V input(int i) const {
    if constexpr (V::kRegisters == 1) {
      return load_first<T>(source.input[i] + first * sizeof(T), count);
    } else {
      return load<T, V>(source.input[i] + first * sizeof(T));
    }
  }
  SOFTLANE_INLINE V row(const Vec<Real>& values) const {
    if constexpr (kIsSpread) {
      return V::generate([&](int /*r*/) SOFTLANE_INLINE_LAMBDA { return values.part[0]; });
    } else {
      return V(values.lane(source.lane));
    }
  }
  SOFTLANE_INLINE Real row_number(const Vec<Real>& values) const {
    return kIsSpread ? first_lane(values) : values.lane(source.lane);
  }
  SOFTLANE_INLINE void keep(const V& x) const {
    if constexpr (V::kRegisters == 1) {
      store_first<Real>(reinterpret_cast<std::byte*>(source.kept + first), x, kept_count());
    } else {
      store<Real>(source.kept + first, x);
    }
  }
  SOFTLANE_INLINE V kept() const {
    if constexpr (V::kRegisters == 1) {
      return load_first<Real>(reinterpret_cast<std::byte*>(source.kept + first), kept_count());
    } else {
      return load<Real, V>(source.kept + first);
    }
  }
  SOFTLANE_INLINE int kept_count() const { return source.is_kept_in_output ? count : V::kSize; }
  SOFTLANE_INLINE V class_weight() const { return load<Real, V>(source.class_weights + first); }
  SOFTLANE_INLINE V class_index() const { return V::iota() + V(static_cast<Real>(first)); }
  SOFTLANE_INLINE auto before_label() const {
    return less(class_index(), V(static_cast<Real>(source.label)));
  }
  SOFTLANE_INLINE bool may_hold_maximum(const V& x, const Vec<Real>& top) const
      requires(V::kRegisters == 4 && kIsSpread) {
    return !source.seeks_maximum || !all_of(less(largest_register(x), top));
  }
  SOFTLANE_INLINE bool may_hold_label() const {
    return minds_label && static_cast<std::size_t>(source.label - first) < V::kSize;
  }
};

/// Passes on the terms of the first lanes of a vector only.
template <class Op>
struct PartialSums {
  using V = Vec<typename Sums<Op>::Real>;

  Sums<Op>& sums;
  typename V::Mask valid;

  SOFTLANE_INLINE void add(int i, const V& term) { sums.add(i, select(valid, term, V(0))); }
  SOFTLANE_INLINE void count(const typename V::Mask& mask) { sums.count(both(valid, mask)); }
};

template <class V>
SOFTLANE_INLINE typename V::Mask first_lanes(int count) {
  return less(V::iota(), V(static_cast<typename V::Real>(count)));
}

/// The reduce step on the classes after the last whole Quad, a vector at a time.
template <class T, bool kIsSpread = false, class Op, class Real>
SOFTLANE_INLINE void accumulate_tail(const Op& op, const Shift<RowVector<Op>>& shift,
                                     const RowSource<Real>& source, int classes, Sums<Op>& sums) {
  using V = Vec<Real>;
  int c = classes & -Quad<Real>::kSize;
  for (; c + V::kSize <= classes; c += V::kSize)
    op.accumulate(ContiguousAccess<T, V, kIsSpread>{source, c}, shift, sums);
  if (c == classes) return;
  PartialSums<Op> partial{sums, first_lanes<V>(classes - c)};
  op.accumulate(ContiguousAccess<T, V, kIsSpread>{source, c, classes - c}, shift, partial);
}

/// The classes of a row that are stored in whole Quads. Aligned ones start at a cache line.
template <class T>
struct Middle {
  static constexpr int kStep = Quad<ComputeType<T>>::kSize;

  Middle() = default;
  SOFTLANE_INLINE Middle(const std::byte* output, int classes, bool aligns) {
    if (aligns) first = (-reinterpret_cast<std::uintptr_t>(output) & 63U) / sizeof(T);
    if (first > classes) first = classes;
    size = (classes - first) & -kStep;
  }

  std::ptrdiff_t first = 0;
  std::ptrdiff_t size = 0;
};

/// The store step on the other classes, a vector at a time.
template <class T, bool kIsSpread = false, class Op, class Real>
SOFTLANE_INLINE void store_edges(const Op& op, const typename Op::Row& row,
                                 const RowSource<Real>& source, std::byte* output,
                                 const Middle<T>& middle, int classes) {
  const auto store_some = [&](std::ptrdiff_t c, int count) SOFTLANE_INLINE_LAMBDA {
    const ContiguousAccess<T, Vec<Real>, kIsSpread> at{source, c, count};
    store_first<T>(output + c * sizeof(T), op.output(at, row), count);
  };
  // First up to the middle, and then from its end.
  for (std::ptrdiff_t c = middle.first > 0 ? 0 : middle.size; c < classes;) {
    const std::ptrdiff_t end = c < middle.first ? middle.first : classes;
    for (; c + kLanes<Real> <= end; c += kLanes<Real>) store_some(c, kLanes<Real>);
    if (c < end) store_some(c, static_cast<int>(end - c));
    c = end + middle.size;
  }
}

/// The edges of a streamed row are cached stores, which would each wait for their cache line.
template <class T>
SOFTLANE_INLINE void prefetch_edges(const std::byte* output, std::ptrdiff_t ahead, int classes) {
  const std::ptrdiff_t end = ahead + classes * std::ptrdiff_t{sizeof(T)};
  const std::ptrdiff_t head = -(reinterpret_cast<std::uintptr_t>(output) + ahead) & 63U;
  const std::ptrdiff_t tail = (end - ahead - head) & (Middle<T>::kStep * sizeof(T) - 1);
  if (head > 0) prefetch<1>(output, ahead);
  for (std::ptrdiff_t at = end - tail; at < end; at += 64) prefetch<1>(output, at);
}

}  // namespace softlane::cpu::SOFTLANE_ISA
