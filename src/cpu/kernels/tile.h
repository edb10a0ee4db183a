// The pieces that a walk cuts its work into, tiles of rows and blocks of classes, and the arguments
// that its steps receive.
#pragma once

#include <cstdint>

#include "core/loss_ops.h"
#include "cpu/kernel.h"
#include "cpu/simd/memory.h"
#include "cpu/threads.h"

namespace softlane::cpu::SOFTLANE_ISA {

using core::DoubleWord;
using core::kBlockClasses;
using core::Shift;
using core::Totals;

/// See Machine.
inline constexpr bool kIsMinimal = !simd::kFused;

/// Rows that go through the steps together. Row i has lane i of each per-row Quad.
struct Tile {
  std::int64_t first = 0;
  int rows = 0;
  /// Bit i is clear if row i is ignored: its logits play no part and its results are 0.
  std::uint64_t live = 0;
  /// The rows' labels, if the reduce step needs them.
  const std::int64_t* labels = nullptr;

  SOFTLANE_INLINE std::uint64_t all() const { return ~std::uint64_t{0} >> (64 - rows); }
  SOFTLANE_INLINE bool is_live(int row) const { return ((live >> row) & 1U) != 0; }

  template <class R>
  SOFTLANE_INLINE typename R::Mask live_lanes() const {
    if (live == all()) return less(R::iota(), R(static_cast<typename R::Real>(rows)));
    typename R::Real flags[R::kSize];
    for (int i = 0; i < R::kSize; ++i) flags[i] = is_live(i) ? 1 : 0;
    return less(R(0), load<typename R::Real, R>(flags));
  }
};

/// The plan's tile that starts at a row, with all of its rows live.
SOFTLANE_INLINE Tile tile_from(const Job& job, std::int64_t first) {
  const std::int64_t left = job.problem.rows - first;
  Tile tile{first, left < job.plan.tile_rows ? static_cast<int>(left) : job.plan.tile_rows};
  tile.live = tile.all();
  return tile;
}

/// Calls `work(queue, worker)` on each of the plan's threads, which share the queue.
template <class F>
SOFTLANE_INLINE void run_workers(const Job& job, F&& work) {
  ShareQueue queue(job.plan.shares, job.plan.workers, job.plan.evens_out);
  parallel_for(job.threads, job.plan.workers, [&](int worker) {
    work(queue, worker);
    // This makes streamed stores visible to other threads.
    if (job.plan.streaming) simd::stream_fence();
  });
}

/// Calls `f(tile_index, share)` for the tiles of each share that a worker gets from `queue`.
template <class F>
SOFTLANE_INLINE void for_each_tile(const Plan& plan, ShareQueue& queue, int worker, F&& f) {
  for (int visited = 0, share = 0; (share = queue.take(worker, visited)) >= 0;) {
    const std::int64_t first = share * plan.tiles_per_share;
    for (std::int64_t i = first; i < first + plan.tiles_per_share && i < plan.tiles; ++i)
      f(i, share);
  }
}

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
  using Narrowed = Op<Vec<typename R::Real>>;
};

template <template <class, core::Labels> class Op, class R, core::Labels kLabels>
struct RowVectorOf<Op<R, kLabels>> {
  using Type = R;
  using Narrowed = Op<Vec<typename R::Real>, kLabels>;
};

template <template <class, core::ExpPrecision> class Op, class R, core::ExpPrecision kPrecision>
struct RowVectorOf<Op<R, kPrecision>> {
  using Type = R;
  using Narrowed = Op<Vec<typename R::Real>, kPrecision>;
};

/// The Quad that holds an op's per-row values.
template <class Op>
using RowVector = typename RowVectorOf<Op>::Type;

/// The same op, with a Vec for its per-row values.
template <class Op>
using OnOneRegister = typename RowVectorOf<Op>::Narrowed;

/// It has all the options of `op`, as they do not depend on the vector type.
template <class Op>
SOFTLANE_INLINE OnOneRegister<Op> on_one_register(const Op& op) {
  return core::bits_as<OnOneRegister<Op>>(op);
}

/// Most calls have no options and no offset, and get copies of the loops that are free of both. In
/// float64 the arithmetic takes so long that this would not repay its time to compile.
template <class Op>
inline constexpr bool kSpecializes =
    !kIsMinimal && std::is_same_v<typename RowVector<Op>::Real, float>;

/// Calls `f(std::type_identity<T>{})` with the element type of the plan's inner loops.
template <class Op, class F>
SOFTLANE_INLINE void with_storage(const Plan& plan, F&& f) {
  constexpr bool kTakesHalves = !kIsMinimal && !Op::kTraits.has_coarse_form;
  core::with_floating(
      plan.storage, [&]<class T>(std::type_identity<T> type) SOFTLANE_INLINE_LAMBDA {
        if constexpr (std::is_same_v<ComputeType<T>, typename RowVector<Op>::Real> &&
                      (kTakesHalves || !core::Half<T>))
          f(type);
      });
}

/// What a worker expects to reduce next, and may read already.
enum class Next { kUnknown, kBlock, kTile };

/// The reduce step on one block of a tile. The geometry fills in `shift` and `totals`.
template <class Op>
struct ReduceStep {
  SOFTLANE_INLINE ReduceStep(const Tile& rows, Next after) : tile(rows), next(after) {
    // An op without exponentials never sets its shift, which is copied all the same.
    shift.has_offset = false;
  }

  const Tile& tile;
  Next next;
  Shift<RowVector<Op>> shift;
  Totals<RowVector<Op>, Op::kTraits.sums> totals;
};

/// The store step on one block of a tile.
template <class Op>
struct StoreStep {
  const Tile& tile;
  const typename Op::Row& row;
};

/// The class weights from a block's first class on, or null.
template <class Real>
SOFTLANE_INLINE const Real* class_weights_of(const Job& job, const Block& block) {
  if (job.loss == nullptr || job.loss->padded_class_weight == nullptr) return nullptr;
  return static_cast<const Real*>(job.loss->padded_class_weight) + block.first;
}

}  // namespace softlane::cpu::SOFTLANE_ISA
