// How vectors lie along a row whose classes are adjacent in memory, and its two ragged ends.
#pragma once

#include "cpu/kernels/sums.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// One block of one row.
template <class Real>
struct RowSource {
  const std::byte* input[2];
  Real* kept;
  const Real* class_weights;
  int lane;
  /// The class of an index label. In the reduce step it is set only if the tile has labels.
  int label = 0;
};

/// The accessor of core/row_op.h for classes [first, first + count) of a row with elements of type
/// T. A Quad is always full.
template <class T, class V>
struct ContiguousAccess {
  using Value = V;
  using Real = typename V::Real;

  const RowSource<Real>& source;
  std::ptrdiff_t first;
  int count = V::kSize;

  SOFTLANE_INLINE V input(int i) const {
    if constexpr (V::kRegisters == 1) {
      return load_first<T>(source.input[i] + first * sizeof(T), count);
    } else {
      return load<T, V>(source.input[i] + first * sizeof(T));
    }
  }
  template <class R>
  SOFTLANE_INLINE V row(const R& values) const {
    return V(values.lane(source.lane));
  }
  SOFTLANE_INLINE void keep(const V& x) const { store<Real>(source.kept + first, x); }
  SOFTLANE_INLINE V kept() const { return load<Real, V>(source.kept + first); }
  SOFTLANE_INLINE V class_weight() const { return load<Real, V>(source.class_weights + first); }
  SOFTLANE_INLINE V class_index() const { return V::iota() + V(static_cast<Real>(first)); }
  SOFTLANE_INLINE auto before_label() const {
    return less(class_index(), V(static_cast<Real>(source.label)));
  }
  SOFTLANE_INLINE bool may_hold_label() const {
    return static_cast<std::size_t>(source.label - first) < V::kSize;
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
template <class T, class Op, class Real>
SOFTLANE_INLINE void accumulate_tail(const Op& op, const Shift<RowVector<Op>>& shift,
                                     const RowSource<Real>& source, int classes, Sums<Op>& sums) {
  using V = Vec<Real>;
  int c = classes & -Quad<Real>::kSize;
  for (; c + V::kSize <= classes; c += V::kSize)
    op.accumulate(ContiguousAccess<T, V>{source, c}, shift, sums);
  if (c == classes) return;
  PartialSums<Op> partial{sums, first_lanes<V>(classes - c)};
  op.accumulate(ContiguousAccess<T, V>{source, c, classes - c}, shift, partial);
}

/// The classes of a row that are stored in whole Quads. Streaming stores start at a cache line.
template <class T>
struct Middle {
  static constexpr int kStep = Quad<ComputeType<T>>::kSize;

  Middle() = default;
  SOFTLANE_INLINE Middle(const std::byte* output, int classes, bool streaming) {
    if (streaming) first = (-reinterpret_cast<std::uintptr_t>(output) & 63U) / sizeof(T);
    if (first > classes) first = classes;
    size = (classes - first) & -kStep;
  }

  std::ptrdiff_t first = 0;
  std::ptrdiff_t size = 0;
};

/// The store step on the other classes, a vector at a time.
template <class T, class Op, class Real>
SOFTLANE_INLINE void store_edges(const Op& op, const typename Op::Row& row,
                                 const RowSource<Real>& source, std::byte* output,
                                 const Middle<T>& middle, int classes) {
  const auto store_some = [&](std::ptrdiff_t c, int count) SOFTLANE_INLINE_LAMBDA {
    store_first<T>(output + c * sizeof(T),
                   op.output(ContiguousAccess<T, Vec<Real>>{source, c, count}, row), count);
  };
  const auto store_run = [&](std::ptrdiff_t c, std::ptrdiff_t end) SOFTLANE_INLINE_LAMBDA {
    for (; c + kLanes<Real> <= end; c += kLanes<Real>) store_some(c, kLanes<Real>);
    if (c < end) store_some(c, static_cast<int>(end - c));
  };
  if (middle.first > 0) store_run(0, middle.first);
  store_run(middle.first + middle.size, classes);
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
