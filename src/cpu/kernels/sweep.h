// The inner loop for rows whose classes are adjacent in memory.
//
// One loop works on three tiles. It stores the results of the previous one, reduces this one, and
// finds the maxima of the next. Reading, arithmetic and writing then overlap, where separate passes
// would take turns, and the maximum costs one instruction for each vector.
#pragma once

#include <cstring>

#include "cpu/kernels/fold.h"
#include "cpu/kernels/maximum.h"
#include "cpu/kernels/per_row.h"
#include "cpu/tuning.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// Where one block of each row of a tile starts, in each input and in the kept values.
template <class Real>
struct RowPointers {
  const std::byte* input[2][Quad<Real>::kSize];
  std::byte* kept[Quad<Real>::kSize];
};

/// One of an op's sums for each row of a tile, before the lanes have been joined.
template <class Op>
class LaneSums {
  using R = RowVector<Op>;
  using V = Vec<typename R::Real>;
  static constexpr bool kIsPlain = Op::kTraits.precision == core::ExpPrecision::kCoarse;

 public:
  SOFTLANE_INLINE void set(std::ptrdiff_t row, const DoubleWord<V>& sum) {
    if constexpr (kIsPlain) {
      rows_[row] = sum.hi;
    } else {
      rows_[row] = sum;
    }
  }

  SOFTLANE_INLINE void fold(int rows, DoubleWord<R>& totals) {
    if constexpr (kIsPlain) {
      fold_tile<typename R::Real>(rows_, rows, totals.hi, JoinBySum());
    } else {
      fold_tile<typename R::Real>(rows_, rows, totals, JoinBySum());
    }
  }

 private:
  std::conditional_t<kIsPlain, V, DoubleWord<V>> rows_[R::kSize];
};

/// Everything that a sweep reads and writes. A step that is null is left out.
template <class Op>
struct Sweep {
  using Real = typename RowVector<Op>::Real;
  static constexpr int kRows = Quad<Real>::kSize;

  const Plan* plan;
  std::int64_t first_class;
  int classes;
  /// Null, or for each row of the reduce step, how many of those come before the hidden rest.
  const int* visible = nullptr;
  const Real* class_weights;

  /// The tile whose maxima are to be found. It may have no rows.
  Tile next;
  int next_classes = 0;
  const std::byte* next_rows[kRows];
  /// For each of its live rows, a vector whose largest lane is the maximum.
  Vec<Real> next_maxima[kRows];

  const ReduceStep<Op>* reduce;
  /// The two steps may keep their values in the same place. The store step then uses them up as the
  /// reduce step replaces them.
  RowPointers<Real> reduce_rows;
  /// For each input, the rows that prefetches count from: those in memory, and not their copies.
  const std::byte* const* origins[2];
  /// The results: each row's partial sums.
  LaneSums<Op> sums[core::array_size(Op::kTraits.sums)];
  Vec<Real> counts[kRows];

  const StoreStep<Op>* store;
  RowPointers<Real> store_rows;
  std::byte* output[kRows];
  /// The bytes from there to the same in the next tile.
  std::ptrdiff_t next_output;
};

/// Neighbouring lanes whose rows all have the same work: so many classes for each step.
struct RowRun {
  int first;
  int end;
  int store_classes;
  int reduce_classes;
  int next_classes;
};

/// The steps that a copy of the loop takes. The last copy is for any call, and tests all as it
/// goes. The others are for an op without options or offsets, whose steps all have the same
/// classes.
enum class Steps { kReduce, kStore, kBoth, kAny };

template <class T, Steps kSteps, class TileOp>
[[gnu::noinline]] void sweep_rows(const TileOp& tile_op, const RowRun& rows, Sweep<TileOp>& sweep) {
  using Real = ComputeType<T>;
  using Op = OnOneRegister<TileOp>;
  using At = ContiguousAccess<T, Quad<Real>, true>;
  constexpr core::OpTraits kTraits = Op::kTraits;
  constexpr bool kIsAny = kSteps == Steps::kAny;
  constexpr Intent kFirstInput = kTraits.shifts ? Intent::kLater : Intent::kSoon;
  constexpr int kStep = Quad<Real>::kSize;
  constexpr int kStepBytes = kStep * sizeof(T);

  // Local copies, which the stores below cannot be suspected of changing.
  Op op = on_one_register(tile_op);
  if constexpr (!kIsAny && core::HasPlainForm<Op>) op.make_plain();
  const RowRun run = rows;
  const Plan& plan = *sweep.plan;
  const bool stores = kTraits.stores && (kIsAny ? run.store_classes > 0 : kSteps != Steps::kReduce);
  const bool reduces =
      kTraits.sums > 0 && (kIsAny ? run.reduce_classes > 0 : kSteps != Steps::kStore);
  const bool looks_ahead = kTraits.shifts && kSteps != Steps::kStore && run.next_classes > 0;
  const bool streaming = stores && plan.streaming;
  const bool aligns = stores && plan.aligns_stores;
  const std::ptrdiff_t ahead[2] = {plan.prefetch_bytes[0], plan.prefetch_bytes[1]};
  const bool is_large = aligns || ahead[0] != 0;
  const std::ptrdiff_t reduce_end = reduces ? run.reduce_classes & -kStep : 0;
  const std::ptrdiff_t end = stores ? run.store_classes & -kStep : reduce_end;
  const std::ptrdiff_t next_end = looks_ahead ? run.next_classes & -kStep : 0;
  const bool has_edges = stores && (aligns || end < run.store_classes);
  const bool has_tail = reduces && reduce_end < run.reduce_classes;
  const bool seeks_maximum = run.reduce_classes >= tuning::kSparseMaximumQuads * kStep;
  Middle<T> middle(nullptr, run.store_classes, false);

  for (std::ptrdiff_t lane = run.first; lane < run.end; ++lane) {
    const auto source = [&](const RowPointers<Real>& from) SOFTLANE_INLINE_LAMBDA {
      return RowSource<Real>{{from.input[0][lane], from.input[1][lane]},
                             reinterpret_cast<Real*>(from.kept[lane]),
                             sweep.class_weights,
                             0,
                             plan.keeps_in_output,
                             seeks_maximum};
    };
    RowSource<Real> current = source(sweep.reduce_rows);
    RowSource<Real> previous = source(sweep.store_rows);
    std::byte* const output = sweep.output[lane];
    const std::byte* const origin[2] = {sweep.origins[0][lane],
                                        sweep.origins[kTraits.inputs - 1][lane]};
    // With nothing to look at, the search goes over this row, and its result is dropped.
    const std::byte* const next = looks_ahead ? sweep.next_rows[lane] : current.input[0];

    Shift<Vec<Real>> shift{};
    if (kTraits.shifts && reduces)
      shift = values_of_row<Shift<Vec<Real>>, Real>(sweep.reduce->shift, lane);
    if (!kIsAny) shift.has_offset = false;
    // Halves that are so large lie far apart, and many of them tie for the maximum.
    if (sizeof(T) == 2 && shift.has_offset) current.seeks_maximum = false;
    if constexpr (requires { op.has_entropy(); }) {
      if (op.has_entropy() && reduces) {
        const std::int64_t label = sweep.reduce->tile.labels[lane] - sweep.first_class;
        current.label =
            static_cast<int>(label < 0 ? 0 : (label < kBlockClasses ? label : kBlockClasses));
      }
    }
    typename Op::Row row{};
    if constexpr (kTraits.stores) {
      if (stores) {
        row = values_of_row<typename Op::Row, Real>(sweep.store->row, lane);
        if constexpr (requires { row.label_index; }) {
          previous.label = static_cast<int>(sweep.store->row.label_index.lane(lane));
        }
      }
      // The edges go first, while the kept values that they need are still there.
      if (has_edges) {
        if (aligns) middle = {output, run.store_classes, true};
        if (streaming) prefetch_edges<T>(output, sweep.next_output, run.store_classes);
        store_edges<T, true>(op, row, previous, output, middle, run.store_classes);
      }
    }
    const auto store_quad = [&](std::ptrdiff_t c, bool is_aligned) SOFTLANE_INLINE_LAMBDA {
      if constexpr (kTraits.stores) {
        store<T>(output + c * sizeof(T),
                 op.output(At{previous, c, kStep, kIsAny || is_aligned}, row),
                 is_aligned && streaming);
      }
    };

    DeferredSums<Op> sums(op);
    RunningMaximum<T> running;
    for (std::ptrdiff_t c = 0; c < end; c += kStep) {
      if (kIsAny || is_large) {
        if (aligns && c < middle.size) store_quad(middle.first + c, true);
        if (stores && !aligns) store_quad(c, false);
        if (is_large && stores && !streaming)
          prefetch<kStepBytes>(output, c * sizeof(T) + tuning::kPrefetchBytes);
      } else if (stores) {
        store_quad(c, false);
      }
      if (kIsAny ? c < reduce_end : reduces) {
        if (c > 0) sums.catch_up();
        op.accumulate(At{current, c}, shift, sums);
      }
      if (kIsAny ? c < next_end : kTraits.shifts && reduces) running.add(next + c * sizeof(T));
      if (is_large && (kTraits.sums == 0 || reduces)) {
        prefetch<kStepBytes, kFirstInput>(origin[0], c * sizeof(T) + ahead[0]);
        if (kTraits.inputs > 1) prefetch<kStepBytes>(origin[1], c * sizeof(T) + ahead[1]);
      }
    }
    if constexpr (!kIsAny && requires { row.label_gradient; }) {
      // In the loop, this would be a mispredicted branch for each row.
      if (stores && !aligns && previous.label >= 0) {
        store_first<T>(output + previous.label * sizeof(T), row.label_gradient, 1);
      }
    }
    if (reduce_end > 0) sums.catch_up();
    if (has_tail) {
      accumulate_tail<T, true>(op, shift, current, run.reduce_classes, sums);
      if (is_large) prefetch<kStepBytes, kFirstInput>(origin[0], reduce_end * sizeof(T) + ahead[0]);
    }
    if (looks_ahead) {
      sweep.next_maxima[lane] =
          lane_maxima<T>(next, run.next_classes, running, end < next_end ? end : next_end);
    }
    for_each_sum(op, [&](int i) SOFTLANE_INLINE_LAMBDA { sweep.sums[i].set(lane, sums.sum(i)); });
    if constexpr (kTraits.counts) sweep.counts[lane] = sums.count();
  }
}

/// Chooses the copy of the loop.
template <class T, class Op>
SOFTLANE_INLINE void sweep_run(const Op& op, const RowRun& run, Sweep<Op>& sweep) {
  constexpr core::OpTraits kTraits = Op::kTraits;
  // Softmax's backward passes come here only with strides or dtypes that call for a copy.
  if constexpr (kSpecializes<Op> && !kTraits.no_row_arguments) {
    const int classes = sweep.classes;
    const bool is_usual = is_plain(op, sweep.reduce != nullptr ? &sweep.reduce->shift : nullptr);
    const bool reduces =
        run.reduce_classes == classes && (run.next_classes == 0 || run.next_classes >= classes);
    if constexpr (kTraits.sums > 0) {
      if (is_usual && reduces && run.store_classes == 0)
        return sweep_rows<T, Steps::kReduce>(op, run, sweep);
    }
    if constexpr (kTraits.sums > 0 && kTraits.stores) {
      if (is_usual && reduces) return sweep_rows<T, Steps::kBoth>(op, run, sweep);
    }
    if constexpr (kTraits.stores) {
      if (is_usual && run.store_classes > 0 && sweep.reduce == nullptr)
        return sweep_rows<T, Steps::kStore>(op, run, sweep);
    }
  }
  sweep_rows<T, Steps::kAny>(op, run, sweep);
}

/// Cuts the lanes into runs, so that the loop over a run's rows has nothing left to decide.
template <class T, class Op>
void run_sweep(const Op& op, Sweep<Op>& sweep) {
  const Tile reduced = sweep.reduce != nullptr ? sweep.reduce->tile : Tile();
  const Tile stored = sweep.store != nullptr ? sweep.store->tile : Tile();
  const int classes = sweep.classes;
  const int lanes = reduced.rows > stored.rows ? reduced.rows : stored.rows;
  if (lanes == 0) return;
  const auto changes = [](const Tile& tile) { return tile.live ^ (tile.live >> 1U); };
  // Bit i is set if a run ends with lane i.
  std::uint64_t ends = changes(reduced) | changes(stored) | changes(sweep.next);
  ends |= sweep.visible != nullptr ? ~std::uint64_t{0} : std::uint64_t{1} << (lanes - 1);
  for (int first = 0; first < lanes; ends &= ends - 1) {
    RowRun run{first, __builtin_ctzll(ends) + 1, stored.is_live(first) ? classes : 0,
               reduced.is_live(first) ? classes : 0,
               sweep.next.is_live(first) ? sweep.next_classes : 0};
    const bool hides = sweep.visible != nullptr && first < reduced.rows;
    if (hides) run.reduce_classes = sweep.visible[first];
    sweep_run<T>(op, run, sweep);
    if (hides) {
      using Real = ComputeType<T>;
      std::memset(sweep.reduce_rows.kept[first] + run.reduce_classes * sizeof(Real), 0,
                  (classes - run.reduce_classes) * sizeof(Real));
    }
    for (; first < run.end; ++first) {
      if (run.store_classes > 0 || first >= stored.rows) break;
      std::memset(sweep.output[first], 0, classes * sizeof(T));
    }
    first = run.end;
  }
}

}  // namespace softlane::cpu::SOFTLANE_ISA
