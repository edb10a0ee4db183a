// The walk that every op takes: over tiles of rows, and over the blocks of each tile.
//
// `Op` is a row op (core/row_op.h). `Rows` moves its per-row arguments and results:
//
//   Rows::kHasTarget, which says which ops it is for
//   Rows::make<Op>(job) -> the op
//   Rows(job)
//   are_all_live() -> whether no row of the call is ignored
//   read(tile) -> the op's inputs; may mark rows of the tile as ignored
//   write(tile, row, share)
#pragma once

#include "core/op_table.h"
#include "cpu/kernels/contiguous.h"
#include "cpu/kernels/contiguous_backward.h"
#include "cpu/kernels/row_per_lane.h"
#include "cpu/kernels/small_inner.h"
#include "cpu/kernels/strided_backward.h"
#include "cpu/threads.h"
#include "cpu/tuning.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// A tile that has been reduced, and awaits its store step.
template <class Op>
struct Reduced {
  Tile tile;
  RowVector<Op> max;
  typename Op::Row row;
};

/// Does the steps for one worker, one block at a time.
template <class Op>
class BlockWalker {
  using R = RowVector<Op>;
  using V = Vec<typename R::Real>;
  using Row = typename Op::Row;
  static constexpr core::OpTraits kTraits = Op::kTraits;

 public:
  BlockWalker(const Job& job, const Op& op, int worker)
      : BlockWalker(job, op, job.scratch + worker * job.plan.worker_bytes(),
                    // Workers that split a row hand its kept values over from step to step.
                    job.scratch + (job.plan.split_rows && job.plan.resident ? 0 : worker) *
                                      job.plan.worker_bytes()) {}

  /// Reduces a block of `tile`, and stores that block of `previous` unless it is null.
  void reduce(const Tile& tile, std::int64_t block, const Reduced<Op>* previous, Next next,
              typename Op::Stats& stats) {
    ReduceStep<Op> step(tile, next);
    run(block, kTraits.sums > 0 ? &step : nullptr, previous, block_maxima_ + kept_index(block));
    if constexpr (kTraits.keeps) {
      copy_rows(step.shift.max, tile.rows,
                job_.plan.maxima_bytes > 0 ? block_maxima_[block] : latest_max_);
    }
    if constexpr (kTraits.sums > 0) summarize(step, stats);
  }

  void store(const Reduced<Op>& reduced, std::int64_t block) {
    if (!kTraits.keeps || job_.plan.resident) {
      return run(block, nullptr, &reduced, block_maxima_ + kept_index(block));
    }
    ReduceStep<Op> again(reduced.tile, Next::kUnknown);
    run(block, &again, nullptr, nullptr);
    run(block, nullptr, &reduced, &again.shift.max);
  }

  /// Stores the tile that this walker has reduced last.
  void store_all(const Reduced<Op>& reduced) {
    std::int64_t blocks = job_.plan.blocks;
    // What the last block keeps is still there, so it goes first and is not reduced again.
    if (kTraits.keeps && !job_.plan.resident) run(--blocks, nullptr, &reduced, &latest_max_);
    for (std::int64_t block = 0; block < blocks; ++block) store(reduced, block);
  }

 private:
  BlockWalker(const Job& job, const Op& op, std::byte* own, std::byte* kept)
      : job_(job),
        op_(op),
        kept_(kept),
        buffers_(own + job.plan.kept_bytes),
        contiguous_(job, op, kept_, buffers_),
        row_per_lane_(job, op, buffers_),
        block_maxima_(
            reinterpret_cast<R*>(kept + job.plan.worker_bytes() - job.plan.maxima_bytes)) {}

  std::int64_t kept_index(std::int64_t block) const {
    return job_.plan.maxima_bytes > 0 ? block : 0;
  }

  /// `block_max` is the maximum that the kept values of `reduced` were shifted by.
  [[gnu::noinline]] void run(std::int64_t index, ReduceStep<Op>* reduce, const Reduced<Op>* reduced,
                             const R* block_max) {
    const Block block(index, job_.problem.classes);
    if (reduced == nullptr) return step(block, reduce, nullptr);
    if constexpr (core::HasBlockRows<Op>) {
      if (job_.plan.blocks > 1) {
        Row row;
        rescale(*reduced, kTraits.keeps ? *block_max : reduced->max, index, row);
        const StoreStep<Op> store{reduced->tile, row};
        return step(block, reduce, &store);
      }
    }
    const StoreStep<Op> store{reduced->tile, reduced->row};
    step(block, reduce, &store);
  }

  [[gnu::noinline]] void summarize(const ReduceStep<Op>& step, typename Op::Stats& stats) const {
    for_rows(op_, step.tile.rows, stats, [&](const auto& op, auto values) SOFTLANE_INLINE_LAMBDA {
      return op.summarize(values(kType<Shift<V>>, step.shift),
                          values(kType<Totals<V, kTraits.sums>>, step.totals));
    });
  }

  void rescale(const Reduced<Op>& reduced, const R& block_max, std::int64_t block, Row& row) const {
    by_register(
        op_, reduced.tile.rows, row, [&](const auto& op, auto values) SOFTLANE_INLINE_LAMBDA {
          return op.rescale_for_block(values(kType<typename OnOneRegister<Op>::Row>, reduced.row),
                                      values(kType<V>, reduced.max), values(kType<V>, block_max),
                                      block);
        });
  }

  void step(const Block& block, ReduceStep<Op>* reduce, const StoreStep<Op>* store) {
    if constexpr (!kIsMinimal) {
      if (job_.plan.geometry == Geometry::kSmallInner) {
        return step_small_inner(job_, op_, block, kept_, buffers_, reduce, store);
      }
    }
    if (job_.plan.geometry == Geometry::kRowPerLane) {
      row_per_lane_.step(block, reduce, store);
    } else {
      contiguous_.step(block, reduce, store);
    }
  }

  const Job& job_;
  const Op& op_;
  std::byte* kept_;
  std::byte* buffers_;
  Contiguous<Op> contiguous_;
  RowPerLane<Op> row_per_lane_;
  R* block_maxima_;
  R latest_max_;
};

template <class Op, class Rows>
class Walk {
  using Stats = typename Op::Stats;
  static constexpr auto kOwnStats = kType<typename OnOneRegister<Op>::Stats>;

 public:
  Walk(const Job& job, const Op& op)
      : job_(job),
        plan_(job.plan),
        op_(op),
        stores_(Op::kTraits.stores && job.problem.output.data != nullptr) {}

  void run() const {
    if (plan_.split_rows) {
      for (std::int64_t tile = 0; tile < plan_.tiles; ++tile) run_split(tile);
    } else {
      run_workers(job_, [&](ShareQueue& queue, int worker) { run_shares(queue, worker); });
    }
  }

 private:
  /// Whether the tile after this one may be read before it has been handed out.
  bool may_read_after(std::int64_t index, const Rows& rows) const {
    if (index + 1 == plan_.tiles || !rows.are_all_live()) return false;
    // Another worker might be overwriting it.
    const bool is_in_place = job_.problem.output.data == job_.problem.inputs[0].data;
    return !is_in_place || plan_.workers == 1 || (index + 1) % plan_.tiles_per_share != 0;
  }

  [[gnu::noinline]] void merge(const Tile& tile, Stats& stats, const Stats& next) const {
    by_register(op_, tile.rows, stats, [&](const auto& op, auto values) SOFTLANE_INLINE_LAMBDA {
      return op.merge(values(kOwnStats, stats), values(kOwnStats, next));
    });
  }

  template <class Inputs>
  [[gnu::noinline]] void finish(const Tile& tile, const Stats& stats, const Inputs& inputs,
                                Reduced<Op>& reduced) const {
    using OwnInputs = typename core::InputsOf<OnOneRegister<Op>>::Type;
    reduced.tile = tile;
    if constexpr (Op::kTraits.keeps) copy_rows(stats.max, tile.rows, reduced.max);
    for_rows(op_, tile.rows, reduced.row, [&](const auto& op, auto values) SOFTLANE_INLINE_LAMBDA {
      return op.finish(values(kOwnStats, stats), values(kType<OwnInputs>, inputs));
    });
  }

  /// One worker takes whole tiles. Each is stored while the next is reduced.
  void run_shares(ShareQueue& queue, int worker) const {
    BlockWalker<Op> walker(job_, op_, worker);
    Rows rows(job_);
    Reduced<Op> reduced;
    const Reduced<Op>* pending = nullptr;

    for_each_tile(plan_, queue, worker, [&](std::int64_t index, int share) {
      Tile tile = tile_from(job_, index * plan_.tile_rows);
      const auto& inputs = rows.read(tile);
      const Next after = may_read_after(index, rows) ? Next::kTile : Next::kUnknown;
      Stats stats;
      Stats next;
      for (std::int64_t block = 0; block < plan_.blocks; ++block) {
        walker.reduce(tile, block, pending, block + 1 < plan_.blocks ? Next::kBlock : after,
                      block == 0 ? stats : next);
        if (block > 0 && Op::kTraits.sums > 0) merge(tile, stats, next);
      }
      finish(tile, stats, inputs, reduced);
      rows.write(tile, reduced.row, share);
      if (stores_ && plan_.resident) pending = &reduced;
      if (stores_ && !plan_.resident) walker.store_all(reduced);
    });
    if (pending != nullptr) walker.store_all(reduced);
  }

  /// Calls `f(walker, block, next)` for `count` blocks from `first`, each worker taking a run of
  /// them.
  template <class F>
  void split_blocks(std::int64_t first, std::int64_t count, F f) const {
    run_workers(job_, [&](ShareQueue& /*queue*/, int worker) {
      BlockWalker<Op> walker(job_, op_, worker);
      const std::int64_t end = count * (worker + 1) / plan_.workers;
      for (std::int64_t i = count * worker / plan_.workers; i < end; ++i) {
        f(walker, first + i, i + 1 < end ? Next::kBlock : Next::kUnknown);
      }
    });
  }

  /// All workers take one tile. Its blocks are merged in the same order as by one worker.
  void run_split(std::int64_t index) const {
    Rows rows(job_);
    Tile tile = tile_from(job_, index * plan_.tile_rows);
    const auto& inputs = rows.read(tile);
    auto* const parts = reinterpret_cast<Stats*>(job_.block_statistics);
    Stats stats{};
    for (std::int64_t first = 0; Op::kTraits.sums > 0 && first < plan_.blocks;
         first += plan_.shared_blocks) {
      const std::int64_t left = plan_.blocks - first;
      const std::int64_t count = left < plan_.shared_blocks ? left : plan_.shared_blocks;
      split_blocks(first, count, [&](BlockWalker<Op>& walker, std::int64_t block, Next next) {
        walker.reduce(tile, block, nullptr, next, parts[block - first]);
      });
      if (first == 0) stats = parts[0];
      for (std::int64_t i = first == 0 ? 1 : 0; i < count; ++i) merge(tile, stats, parts[i]);
    }
    Reduced<Op> reduced;
    finish(tile, stats, inputs, reduced);
    rows.write(tile, reduced.row, static_cast<int>(index / plan_.tiles_per_share));
    if (!stores_) return;
    split_blocks(0, plan_.blocks, [&](BlockWalker<Op>& walker, std::int64_t block, Next /*next*/) {
      walker.store(reduced, block);
    });
  }

  const Job& job_;
  const Plan& plan_;
  const Op& op_;
  bool stores_;
};

/// The Kernel for an op that `Rows::make<Op>(job)` builds.
template <class Op, class Rows>
requires core::RowOp<Op, RowVector<Op>> Kernel kernel_for() {
  return {Op::kTraits, sizeof(typename Op::Stats), [](const Job& job) {
            const Op op = Rows::template make<Op>(job);
            if constexpr (Op::kTraits.no_row_arguments && !kIsMinimal) {
              if (job.plan.geometry == Geometry::kStridedBackward)
                return walk_strided_backward(job, op);
              if (job.plan.geometry == Geometry::kContiguousBackward)
                return walk_contiguous_backward(job, op);
            }
            Walk<Op, Rows>(job, op).run();
          }};
}

/// Looks an op up in the table, if it is one of those that `Rows` is for.
template <template <class> class Rows>
Kernel find_kernel(core::OpKind kind, Precision precision) {
  return core::with_op(kind, [&]<class Family>(Family /*family*/) -> Kernel {
    using InDouble = typename Family::template Op<Quad<double>>;
    using InFloat = typename Family::template Op<Quad<float>>;
    if constexpr (InDouble::kTraits.has_target != Rows<double>::kHasTarget) {
      return {};
    } else if constexpr (InDouble::kTraits.is_double_only) {
      return kernel_for<InDouble, Rows<double>>();
    } else {
      if (precision == Precision::kDouble) return kernel_for<InDouble, Rows<double>>();
      if constexpr (InFloat::kTraits.has_coarse_form) {
        using Coarse = typename Family::template CoarseOp<Quad<float>>;
        if (precision == Precision::kHalf) return kernel_for<Coarse, Rows<float>>();
      }
      return kernel_for<InFloat, Rows<float>>();
    }
  });
}

}  // namespace softlane::cpu::SOFTLANE_ISA
