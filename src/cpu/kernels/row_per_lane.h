// The geometry for short rows and for rows that interleave in memory, as in NCHW. Each lane of a
// vector holds a different row, so no lane idles and nothing is reduced horizontally.
//
// Several tiles of rows are first copied, class by class, into a scratch buffer called a panel. The
// steps then work on that copy in the compute type, so they need no special case for the end of a
// row, a dtype or a layout.
#pragma once

#include "cpu/kernels/load_step.h"
#include "cpu/kernels/sums.h"
#include "cpu/kernels/transfer.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// One tile's part of the panels.
template <class Real>
struct TilePanels {
  /// Kept values, and then the results, replace input 0.
  Quad<Real>* input[2];
  /// In quads.
  std::ptrdiff_t pitch;
  const Real* class_weights;
  /// For an entropy: the rows' labels, counted from the start of the block.
  const Quad<Real>* labels = nullptr;

  SOFTLANE_INLINE Quad<Real>& at(int i, std::ptrdiff_t c) const { return input[i][c * pitch]; }
};

/// The accessor of core/row_op.h for one class of every row.
template <class Real>
struct ClassAccess {
  using Value = Quad<Real>;

  const TilePanels<Real>& panels;
  int index;

  SOFTLANE_INLINE Value input(int i) const { return panels.at(i, index); }
  SOFTLANE_INLINE Value row(const Value& values) const { return values; }
  SOFTLANE_INLINE void keep(const Value& x) const { panels.at(0, index) = x; }
  SOFTLANE_INLINE Value kept() const { return input(0); }
  SOFTLANE_INLINE Value class_weight() const { return Value(panels.class_weights[index]); }
  SOFTLANE_INLINE Value class_index() const { return Value(static_cast<Real>(index)); }
  SOFTLANE_INLINE auto before_label() const { return less(class_index(), *panels.labels); }
  SOFTLANE_INLINE static bool may_hold_label() { return true; }
};

/// Prefetches a band of one matrix in as many runs as it has classes, so that the waiting for
/// memory can be spread over the arithmetic on the band before it.
class BandPrefetcher {
 public:
  BandPrefetcher() = default;

  /// For the band of `rows` rows that starts `skip` rows after `first_row`.
  SOFTLANE_INLINE BandPrefetcher(const core::Matrix& matrix, const Block& block,
                                 std::int64_t first_row, int skip, int rows)
      : base_(matrix.data + matrix.rows.offset(first_row)),
        next_(skip * matrix.rows.stride() + block.first * matrix.classes.stride()) {
    const bool by_rows = matrix.rows.stride() > matrix.classes.stride();
    const std::ptrdiff_t step = by_rows ? matrix.classes.stride() : matrix.rows.stride();
    run_bytes_ = step <= std::ptrdiff_t{sizeof(double)} ? rows * step : 0;
    run_stride_ = by_rows ? run_bytes_ : matrix.classes.stride();
  }

  SOFTLANE_INLINE void next_run() {
    for (std::ptrdiff_t i = 0; i < run_bytes_; i += 128)
      prefetch<128, Intent::kLater>(base_, next_ + i);
    next_ += run_stride_;
  }

 private:
  const std::byte* base_ = nullptr;
  std::ptrdiff_t next_ = 0;
  std::ptrdiff_t run_bytes_ = 0;
  std::ptrdiff_t run_stride_ = 0;
};

template <class Op>
class RowPerLane {
  using R = RowVector<Op>;
  using Real = typename R::Real;
  static constexpr core::OpTraits kTraits = Op::kTraits;

 public:
  RowPerLane(const Job& job, const Op& op, std::byte* buffers)
      : job_(job), op_(op), buffers_(buffers), band_rows_(job.plan.band_tiles * R::kSize) {}

  /// Either step may be null. A worker must take the tiles of a band in order.
  void step(const Block& block, ReduceStep<Op>* reduce, const StoreStep<Op>* store) {
    if constexpr (kTraits.stores) {
      if (store != nullptr) {
        // For an op that keeps values, the walk has repeated the reduce step if it had to.
        const bool loaded = kTraits.keeps || (kTraits.sums > 0 && job_.plan.resident);
        if (!loaded) enter(store->tile, block);
        run_store(panels_of(store->tile, block), block.classes, *store);
        leave(store->tile, block);
      }
    }
    if constexpr (kTraits.sums > 0) {
      if (reduce != nullptr) {
        enter(reduce->tile, block);
        TilePanels<Real> panels = panels_of(reduce->tile, block);
        R labels;
        for (int i = 0; reduce->tile.labels != nullptr && i < reduce->tile.rows; ++i) {
          labels.set_lane(i, static_cast<Real>(reduce->tile.labels[i] - block.first));
        }
        panels.labels = &labels;
        run_reduce(panels, block.classes, *reduce);
      }
    }
  }

 private:
  int row_in_band(const Tile& tile) const {
    return static_cast<int>(tile.first & (band_rows_ - 1));
  }

  Panel<Real> panel(int input, const Tile& tile) const {
    const std::int64_t first = tile.first - row_in_band(tile);
    const std::int64_t left = job_.problem.rows - first;
    return {reinterpret_cast<Real*>(buffers_ + input * job_.plan.buffer_bytes), job_.plan.pitch,
            first, left < band_rows_ ? static_cast<int>(left) : band_rows_};
  }

  TilePanels<Real> panels_of(const Tile& tile, const Block& block) const {
    const auto start = [&](int input) {
      return reinterpret_cast<R*>(panel(input, tile).data + row_in_band(tile));
    };
    return {{start(0), start(kTraits.inputs - 1)},
            job_.plan.pitch / R::kSize,
            class_weights_of<Real>(job_, block)};
  }

  /// Loads the band at its first tile.
  void enter(const Tile& tile, const Block& block) {
    if (row_in_band(tile) != 0) return;
    const core::Problem& problem = job_.problem;
    for (int i = 0; i < kTraits.inputs; ++i) {
      read_panel(problem.inputs[i], block, panel(i, tile));
      ahead_[i] = {problem.inputs[i], block, tile.first, band_rows_, band_rows_};
    }
    if (kTraits.has_load_step && problem.load.is_active()) {
      const int spare = kTraits.addend == core::Addend::kFactor ? 1 : kTraits.inputs;
      load_panel(problem.load, kTraits.addend, block, panel(0, tile), panel(spare, tile));
    }
    if (problem.output.data != nullptr && !job_.plan.streaming) {
      ahead_[kTraits.inputs] = {problem.output, block, tile.first, 0, band_rows_};
    }
    until_prefetch_ = 1;
  }

  /// Writes the band's results at its last tile.
  void leave(const Tile& tile, const Block& block) const {
    const Panel<Real> results = panel(0, tile);
    if (row_in_band(tile) + tile.rows < results.rows) return;
    write_panel(job_.problem.output, block, results, job_.plan.streaming);
  }

  void run_reduce(const TilePanels<Real> panels, int classes, ReduceStep<Op>& reduce) {
    if constexpr (kTraits.shifts) {
      R max = panels.at(0, 0);
      for (int c = 1; c < classes; ++c) max = maximum(max, panels.at(0, c));
      reduce.shift = core::shift_for(max);
    }

    const int accumulators = job_.plan.accumulators;
    if (accumulators == 1) return sum_accumulator(panels, 0, classes, reduce.shift, reduce.totals);
    Totals<R, kTraits.sums> totals[kLanes<Real>];
    for (int accumulator = 0; accumulator < accumulators; ++accumulator)
      sum_accumulator(panels, accumulator, classes, reduce.shift, totals[accumulator]);
    join_accumulators(op_, totals, accumulators, 1);
    reduce.totals = totals[0];
  }

  /// The same terms in the same order as one lane of a sweep along each row would add: see Sums.
  [[gnu::noinline]] void sum_accumulator(const TilePanels<Real> panels, int accumulator,
                                         int classes, const Shift<R>& shift,
                                         Totals<R, kTraits.sums>& totals) {
    if constexpr (kSpecializes<Op> && kTraits.shifts) {
      if (is_plain(op_, &shift)) {
        Op plain = op_;
        if constexpr (core::HasPlainForm<Op>) plain.make_plain();
        return sum_accumulator<false>(plain, shift, panels, accumulator, classes, totals);
      }
    }
    sum_accumulator<true>(op_, shift, panels, accumulator, classes, totals);
  }

  template <bool kMayHaveOffset>
  SOFTLANE_INLINE void sum_accumulator(const Op op, const Shift<R>& shift,
                                       const TilePanels<Real> panels, int accumulator, int classes,
                                       Totals<R, kTraits.sums>& totals) {
    const int accumulators = job_.plan.accumulators;
    const int band_tiles = job_.plan.band_tiles;
    int until_prefetch = until_prefetch_;
    const auto prefetch_for = [&](int count) SOFTLANE_INLINE_LAMBDA {
      for (until_prefetch -= count; until_prefetch <= 0; until_prefetch += band_tiles) {
#pragma GCC unroll 3
        for (BandPrefetcher& matrix : ahead_) matrix.next_run();
      }
    };

    Sums<Op, R> sums(op);
    const auto accumulate_class = [&](int c, auto& to) SOFTLANE_INLINE_LAMBDA {
      if (!kMayHaveOffset && shift.has_offset) __builtin_unreachable();
      op.accumulate(ClassAccess<Real>{panels, c}, shift, to);
    };
    for_each_term(
        accumulator, accumulators, classes,
        [&](int first, int second) SOFTLANE_INLINE_LAMBDA {
          prefetch_for(2);
          add_pair<Op>(sums, first, second, accumulate_class);
        },
        [&](int c) SOFTLANE_INLINE_LAMBDA {
          prefetch_for(1);
          accumulate_class(c, sums);
        });
    sums.get(op, totals);
    until_prefetch_ = until_prefetch;
  }

  [[gnu::noinline]] void run_store(const TilePanels<Real> panels, int classes,
                                   const StoreStep<Op>& store) const {
    specialize(op_, [&](const Op op) SOFTLANE_INLINE_LAMBDA {
      for (int c = 0; c < classes; ++c) {
        panels.at(0, c) = op.output(ClassAccess<Real>{panels, c}, store.row);
      }
    });
    if (kTraits.has_target && job_.problem.load.scaling.is_capped()) {
      const auto* const capped =
          reinterpret_cast<R*>(panel(kTraits.inputs, store.tile).data + row_in_band(store.tile));
      for (int c = 0; c < classes; ++c) {
        back_through_cap(job_.problem.load.scaling,
                         reinterpret_cast<const Real*>(capped + c * panels.pitch), R::kSize,
                         reinterpret_cast<Real*>(&panels.at(0, c)));
      }
    }
    if (store.tile.live != store.tile.all()) {
      const auto live = store.tile.template live_lanes<R>();
      for (int c = 0; c < classes; ++c) panels.at(0, c) = select(live, panels.at(0, c), R(0));
    }
  }

  const Job& job_;
  const Op& op_;
  std::byte* buffers_;
  int band_rows_;
  /// For the next band of each input, and this band of the output.
  BandPrefetcher ahead_[kTraits.inputs + 1];
  /// Counts classes down to the next run, as each tile of the band does its part.
  int until_prefetch_ = 1;
};

}  // namespace softlane::cpu::SOFTLANE_ISA
