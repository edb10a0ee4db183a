// The units of a walk, and the running sums that both of its geometries add to.
#pragma once

#include <cstdint>

#include "core/row_op.h"
#include "cpu/kernel.h"
#include "cpu/simd/memory.h"

namespace softlane::cpu::SOFTLANE_ISA {

using core::kBlockClasses;
using core::Shift;
using core::Totals;
using core::Wide;

/// Rows that go through the steps together. Row i has lane i of each per-row Chunk.
struct Tile {
  std::int64_t first = 0;
  int rows = 0;
  /// Bit i is clear if row i is ignored: its logits play no part and its results are 0.
  std::uint64_t live = 0;

  SOFTLANE_INLINE std::uint64_t all() const { return ~std::uint64_t{0} >> (64 - rows); }
  SOFTLANE_INLINE bool is_live(int row) const { return ((live >> row) & 1U) != 0; }

  template <class R>
  SOFTLANE_INLINE typename R::Mask live_lanes() const {
    typename R::Real flags[R::kSize];
    for (int i = 0; i < R::kSize; ++i) flags[i] = is_live(i) ? 1 : 0;
    return less(R(0), load<typename R::Real, R>(flags));
  }
};

/// Up to kBlockClasses classes of a row.
struct Block {
  SOFTLANE_INLINE Block(std::int64_t block_index, std::int64_t all_classes)
      : index(block_index),
        first(block_index * kBlockClasses),
        classes(all_classes - first < kBlockClasses ? static_cast<int>(all_classes - first)
                                                    : kBlockClasses) {}

  std::int64_t index;
  std::int64_t first;
  int classes;
};

template <class Op>
struct RowVectorOf;

template <template <class> class Op, class R>
struct RowVectorOf<Op<R>> {
  using Type = R;
};

template <template <class, core::Labels> class Op, class R, core::Labels kLabels>
struct RowVectorOf<Op<R, kLabels>> {
  using Type = R;
};

/// The Chunk that holds an op's per-row values.
template <class Op>
using RowVector = typename RowVectorOf<Op>::Type;

/// The reduce step on one block of a tile. The geometry fills in `shift` and `totals`.
template <class Op>
struct ReduceStep {
  SOFTLANE_INLINE explicit ReduceStep(const Tile& rows) : tile(rows) {}

  const Tile& tile;
  Shift<RowVector<Op>> shift;
  Totals<RowVector<Op>, Op::kTraits.sums> totals;
};

/// The store step on one block of a tile.
template <class Op>
struct StoreStep {
  const Tile& tile;
  const typename Op::Row& row;
};

/// Calls `f(i)` for each sum that the op adds to in this call, with the loop unrolled.
template <class Op, class F>
SOFTLANE_INLINE void for_each_sum(const Op& op, F&& f) {
  int in_use = Op::kTraits.sums;
  if constexpr (requires { op.sums_in_use(); }) in_use = op.sums_in_use();
  [&]<int... I>(std::integer_sequence<int, I...>) SOFTLANE_INLINE_LAMBDA {
    ((I < in_use ? f(I) : void()), ...);
  }(std::make_integer_sequence<int, Op::kTraits.sums>());
}

/// One partial sum per lane, for each of an op's sums. Terms are added in pairs, and each pair
/// joins a compensated sum, so the error does not grow with the width.
///
/// The order is fixed by the width alone. With w ways, way i takes the classes i, i + w, i + 2 w,
/// and so on: four at a time while every way has four left, then singly. The ways are joined in a
/// binary tree.
template <class Op>
class Sums {
 public:
  using Real = typename RowVector<Op>::Real;
  using V = Vec<Real>;

  SOFTLANE_INLINE explicit Sums(const Op& op) {
    totals_.count = V(0);
    for_each_sum(op, [&](int i) SOFTLANE_INLINE_LAMBDA { totals_.sum[i] = {V(kSeed), V(0)}; });
  }

  SOFTLANE_INLINE void add(int i, const V& term) {
    const Wide<V> next = core::fast_two_sum(totals_.sum[i].hi, term);
    totals_.sum[i] = {next.hi, totals_.sum[i].lo + next.lo};
  }

  SOFTLANE_INLINE void add(int i, const Chunk<Real>& terms) {
    add(i, V(terms.part[0] + terms.part[1]));
    add(i, V(terms.part[2] + terms.part[3]));
  }

  SOFTLANE_INLINE void count(const V& ones) { totals_.count = totals_.count + ones; }

  SOFTLANE_INLINE void count(const Chunk<Real>& ones) {
    count(V((ones.part[0] + ones.part[1]) + (ones.part[2] + ones.part[3])));
  }

  SOFTLANE_INLINE Wide<V> sum(int i) const {
    return {totals_.sum[i].hi - V(kSeed), totals_.sum[i].lo};
  }

  SOFTLANE_INLINE V count() const { return totals_.count; }

 private:
  static constexpr Real kSeed = Op::kTraits.seed;

  Totals<V, Op::kTraits.sums> totals_{};
};

/// Sets one register of a tile's per-row values.
template <class Real>
SOFTLANE_INLINE void set_part(Chunk<Real>& rows, int part, const Vec<Real>& value) {
  rows.part[part] = value.part[0];
}

template <class Real>
SOFTLANE_INLINE void set_part(Wide<Chunk<Real>>& rows, int part, const Wide<Vec<Real>>& value) {
  set_part(rows.hi, part, value.hi);
  set_part(rows.lo, part, value.lo);
}

/// The class weights from a block's first class on, or null.
template <class Real>
SOFTLANE_INLINE const Real* class_weights_of(const Job& job, const Block& block) {
  if (job.loss == nullptr || job.loss->padded_class_weight == nullptr) return nullptr;
  return static_cast<const Real*>(job.loss->padded_class_weight) + block.first;
}

}  // namespace softlane::cpu::SOFTLANE_ISA
