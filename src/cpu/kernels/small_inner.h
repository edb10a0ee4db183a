// The geometry for a few rows that interleave in memory, as in softmax over dim 1 of (B, C, 5).
//
// Those rows and their classes form one unbroken run of memory, called a slab, and vectors load it
// in that order without a transpose. The pattern of rows in the lanes repeats after `accumulators`
// classes. So, from one repeat to the next, each lane keeps adding to the same partial sum of the
// same row (see Sums). With many accumulators no lane idles.
#pragma once

#include <new>

#include "cpu/kernels/row_access.h"
#include "cpu/tuning.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// Which accumulator each lane of a column belongs to.
template <class Real>
class ColumnAccumulators {
  using V = Vec<Real>;

 public:
  SOFTLANE_INLINE ColumnAccumulators(int column, int rows)
      : rows_(rows),
        first_(column * V::kSize / rows),
        lanes_of_first_(rows - column * V::kSize % rows) {}

  /// Each lane holds `value(accumulator)`.
  template <class F>
  SOFTLANE_INLINE V spread(F&& value) const {
    V values(value(first_));
    for (int accumulator = first_ + 1, lane = lanes_of_first_; lane < V::kSize;
         ++accumulator, lane += rows_) {
      values = select(first_lanes<V>(lane), values, V(value(accumulator)));
    }
    return values;
  }

  SOFTLANE_INLINE V numbers() const {
    return spread([](int accumulator)
                      SOFTLANE_INLINE_LAMBDA { return static_cast<Real>(accumulator); });
  }

 private:
  int rows_;
  int first_;
  int lanes_of_first_;
};

/// The accessor of core/row_op.h for the first `count` lanes of a column, in as many periods as W
/// has registers.
template <class T, class W>
struct SlabAccess {
  using Value = W;
  using Real = typename W::Real;
  using V = Vec<Real>;

  const std::byte* address[2];
  std::ptrdiff_t period_bytes;
  V* kept_at;
  std::ptrdiff_t columns;
  int count;
  // The rest is for a loss, whose periods have an accumulator for each lane of a register.
  ColumnAccumulators<Real> accumulators;
  int first_class;
  const Real* class_weights;
  /// accumulators.numbers(), which the store step makes once for a column.
  V accumulator_numbers{};

  SOFTLANE_INLINE W input(int i) const {
    return W::generate([&](int r) SOFTLANE_INLINE_LAMBDA {
      return load_first<T>(address[i] + r * period_bytes, count).part[0];
    });
  }
  SOFTLANE_INLINE static W row(const V& values) {
    return W::generate([&](int /*r*/) SOFTLANE_INLINE_LAMBDA { return values.part[0]; });
  }
  SOFTLANE_INLINE void keep(const W& x) const {
#pragma GCC unroll 2
    for (int r = 0; r < W::kRegisters; ++r) kept_at[r * columns] = V(x.part[r]);
  }
  SOFTLANE_INLINE V kept() const { return *kept_at; }
  SOFTLANE_INLINE W class_weight() const {
    return W::generate([&](int r) SOFTLANE_INLINE_LAMBDA {
      const Real* const weights = class_weights + first_class + r * V::kSize;
      return accumulators
          .spread([&](int accumulator) SOFTLANE_INLINE_LAMBDA { return weights[accumulator]; })
          .part[0];
    });
  }
  SOFTLANE_INLINE V class_index() const {
    return accumulator_numbers + V(static_cast<Real>(first_class));
  }
  SOFTLANE_INLINE static bool may_hold_label() { return true; }
};

/// One block of one slab. Its rows have the lanes from `lane` on in their tile's per-row values.
template <class T, class TileOp>
class Slab {
  using Op = OnOneRegister<TileOp>;
  using R = RowVector<TileOp>;
  using Real = typename R::Real;
  using V = Vec<Real>;
  using Pair = Registers<Real, 0, 1>;
  static constexpr core::OpTraits kTraits = Op::kTraits;
  static constexpr int kSegmentBytes = tuning::kSegmentVectors * sizeof(V);

 public:
  /// The first of its tile.
  SOFTLANE_INLINE Slab(const Job& job, const TileOp& op, const Block& block, std::byte* kept,
                       std::byte* scratch, const Tile& tile)
      : op_(on_one_register(op)),
        rows_(static_cast<int>(job.plan.run_rows)),
        accumulators_(job.plan.accumulators),
        period_(accumulators_ * rows_),
        periods_(accumulators_ == 1 ? block.classes : block.classes / V::kSize),
        paired_(paired_classes(periods_ * accumulators_, accumulators_) / accumulators_),
        rest_((block.classes - periods_ * accumulators_) * rows_),
        columns_((period_ + V::kSize - 1) / V::kSize),
        kept_(reinterpret_cast<V*>(kept)),
        scratch_(scratch),
        class_weights_(class_weights_of<Real>(job, block)) {
    to_next_tile_ = std::ptrdiff_t{block.classes} * tile.rows * sizeof(T);
  }

  /// Calls `f(*this)` as each slab of the tile in turn.
  template <class F>
  SOFTLANE_INLINE void for_each(const Job& job, const Block& block, const Tile& tile, F&& f) {
    const core::Problem& problem = job.problem;
    for (; lane_ < tile.rows; lane_ += rows_) {
      const auto start = [&](const core::Matrix& matrix) SOFTLANE_INLINE_LAMBDA {
        return matrix.data + matrix.rows.offset(tile.first + lane_) +
               block.first * rows_ * sizeof(T);
      };
      input_[0] = start(problem.inputs[0]);
      input_[1] = kTraits.inputs > 1 ? start(problem.inputs[1]) : nullptr;
      output_ = kTraits.stores ? start(problem.output) : nullptr;
      f(*this);
      if (kTraits.keeps) kept_ += job.plan.pitch / V::kSize;
    }
  }

  SOFTLANE_INLINE void find_maxima(R& max) const {
    const V lowest = -core::infinity<V>();
    V* const maxima = period(0);
    for (int k = 0; k <= columns_; ++k) maxima[k] = lowest;
    for_each_segment([&](int k, int j, int end, int count) SOFTLANE_INLINE_LAMBDA {
      Pair two = SlabAccess<T, Pair>::row(maxima[k]);
      for (; j + 2 <= end; j += 2) two = maximum(two, at<Pair>(k, j, count).input(0));
      maxima[k] = maximum(V(two.part[0]), V(two.part[1]));
      if (j < end) maxima[k] = maximum(maxima[k], at<V>(k, j, count).input(0));
    });
    for_each_last([&](int k, int count) SOFTLANE_INLINE_LAMBDA {
      const V last = at<V>(k, periods_, count).input(0);
      maxima[k] = maximum(maxima[k], select(first_lanes<V>(count), last, lowest));
    });
    for (int row = 0; row < rows_; row += V::kSize) {
      V joined = of_accumulator(maxima, 0, row);
      for (int accumulator = 1; accumulator < accumulators_; ++accumulator)
        joined = maximum(joined, of_accumulator(maxima, accumulator, row));
      put(joined, row, max);
    }
  }

  SOFTLANE_INLINE void reduce(ReduceStep<TileOp>& step) const {
    // Period 0 has the maxima, and later the counts. Each sum takes two more.
    constexpr int kPeriods = 1 + 2 * kTraits.sums;
    static_assert(kPeriods + sizeof(Column) / sizeof(V) <= kColumnRegisters);
    auto* const columns = reinterpret_cast<Column*>(period(kPeriods));
    if constexpr (kTraits.shifts) spread(step.shift.max, period(0));
    for (int k = 0; k < columns_; ++k) {
      new (&columns[k].sums) Sums<Op>(op_);
      if constexpr (kTraits.shifts) columns[k].shift = core::shift_for(period(0)[k]);
    }
    specialize(op_, [&](const Op op) SOFTLANE_INLINE_LAMBDA {
      // The search for the maximum is too quick to hide a wait, so its tile must already be there.
      std::ptrdiff_t ahead = kTraits.shifts ? to_next_tile_ : kSegmentBytes;
      for_each_segment([&](int k, int j, int end, int count) SOFTLANE_INLINE_LAMBDA {
        Column column = columns[k];
        for (; j < end && j < paired_; j += 2) {
          const auto two = at<Pair>(k, j, count);
          op.accumulate(two, column.shift, column.sums);
          prefetch_inputs<2 * sizeof(T) * V::kSize>(ahead);
          ahead += 2 * sizeof(T) * count;
        }
        for (; j < end; ++j) op.accumulate(at<V>(k, j, count), column.shift, column.sums);
        columns[k].sums = column.sums;
      });
    });
    for_each_last([&](int k, int count) SOFTLANE_INLINE_LAMBDA {
      PartialSums<Op> partial{columns[k].sums, first_lanes<V>(count)};
      op_.accumulate(at<V>(k, periods_, count), columns[k].shift, partial);
    });

    for (int k = 0; k < columns_; ++k) {
      period(0)[k] = columns[k].sums.count();
      for_each_sum(op_, [&](int i) SOFTLANE_INLINE_LAMBDA {
        const DoubleWord<V> sum = columns[k].sums.sum(i);
        period(2 * i + 1)[k] = sum.hi;
        period(2 * i + 2)[k] = sum.lo;
      });
    }
    for (int row = 0; row < rows_; row += V::kSize) {
      Totals<V, kTraits.sums> totals[V::kSize];
      for (int accumulator = 0; accumulator < accumulators_; ++accumulator) {
        for_each_sum(op_, [&](int i) SOFTLANE_INLINE_LAMBDA {
          totals[accumulator].sum[i] = {of_accumulator(period(2 * i + 1), accumulator, row),
                                        of_accumulator(period(2 * i + 2), accumulator, row)};
        });
        if (kTraits.counts) totals[accumulator].count = of_accumulator(period(0), accumulator, row);
      }
      if (accumulators_ > 1) join_accumulators(op_, totals, accumulators_, 1);
      for_each_sum(op_, [&](int i) SOFTLANE_INLINE_LAMBDA {
        put(totals[0].sum[i].hi, row, step.totals.sum[i].hi);
        put(totals[0].sum[i].lo, row, step.totals.sum[i].lo);
      });
      if (kTraits.counts) put(totals[0].count, row, step.totals.count);
    }
  }

  /// `ignored` is 1 for a row whose results are 0, and 0 for the others.
  SOFTLANE_INLINE void store(const typename TileOp::Row& of_tile, const R& ignored) const {
    // NOLINTNEXTLINE(bugprone-sizeof-expression): the remainder is the flag that ends a Shift
    constexpr int kValues = sizeof(of_tile) / sizeof(R);
    static_assert(kValues < kColumnRegisters);
    for (int i = 0; i < kValues; ++i) spread(reinterpret_cast<const R*>(&of_tile)[i], period(i));
    if (kTraits.has_target) spread(ignored, period(kValues));
    std::ptrdiff_t ahead = kSegmentBytes;
    const auto store_column = [&](const Op& op, int k, int j, int end,
                                  int count) SOFTLANE_INLINE_LAMBDA {
      V own[kValues];
#pragma GCC unroll 32
      for (int i = 0; i < kValues; ++i) own[i] = period(i)[k];
      typename Op::Row row;
      __builtin_memcpy(static_cast<void*>(&row), own, sizeof(own));
      if constexpr (requires { row.shift; }) row.shift.has_offset = of_tile.shift.has_offset;
      const auto is_ignored = less(V(0), kTraits.has_target ? period(kValues)[k] : V(0));
      const V accumulator_numbers =
          kTraits.has_target ? ColumnAccumulators<Real>(k, rows_).numbers() : V(0);
      for (; j < end; ++j) {
        std::byte* const to = output_ + offset(k, j);
        auto one = at<V>(k, j, count);
        one.accumulator_numbers = accumulator_numbers;
        const V result = op.output(one, row);
        store_first<T>(to, kTraits.has_target ? zero_where(is_ignored, result) : result, count);
        prefetch<1, Intent::kLater>(output_, ahead);
        if (!kTraits.keeps) prefetch_inputs<1>(ahead);
        ahead += count * sizeof(T);
      }
    };
    specialize(op_, [&](const Op op) SOFTLANE_INLINE_LAMBDA {
      for_each_segment([&](int k, int j, int end, int count)
                           SOFTLANE_INLINE_LAMBDA { store_column(op, k, j, end, count); });
    });
    for_each_last([&](int k, int count) SOFTLANE_INLINE_LAMBDA {
      store_column(op_, k, periods_, periods_ + 1, count);
    });
  }

 private:
  struct Column {
    Shift<V> shift;
    Sums<Op> sums;
  };

  /// In scratch: a value for each element of a period, and room for a last vector that runs over.
  SOFTLANE_INLINE V* period(std::ptrdiff_t i) const {
    return reinterpret_cast<V*>(scratch_) + i * (columns_ + 1);
  }

  /// Calls `f(column, first_period, end_period, lanes)` to cover the whole periods.
  template <class F>
  SOFTLANE_INLINE void for_each_segment(F&& f) const {
    const int step = (tuning::kSegmentVectors / columns_ + 1) & -2;
    for (int j = 0; j < periods_; j += step) {
      const int end = j + step < periods_ ? j + step : periods_;
      for (int k = 0; k < columns_; ++k) f(k, j, end, lanes_of(period_ - k * V::kSize));
    }
  }

  /// Calls `f(column, lanes)` to cover what follows them.
  template <class F>
  SOFTLANE_INLINE void for_each_last(F&& f) const {
    for (int k = 0; k * V::kSize < rest_; ++k) f(k, lanes_of(rest_ - k * V::kSize));
  }

  SOFTLANE_INLINE static int lanes_of(int left) { return left < V::kSize ? left : V::kSize; }

  SOFTLANE_INLINE std::ptrdiff_t offset(std::ptrdiff_t k, std::ptrdiff_t j) const {
    return (j * period_ + k * V::kSize) * sizeof(T);
  }

  template <class W>
  SOFTLANE_INLINE SlabAccess<T, W> at(int k, int j, int count) const {
    return {{input_[0] + offset(k, j), kTraits.inputs > 1 ? input_[1] + offset(k, j) : nullptr},
            offset(0, 1),
            kTraits.keeps ? kept_ + std::ptrdiff_t{j} * columns_ + k : nullptr,
            columns_,
            count,
            ColumnAccumulators<Real>(k, rows_),
            j * accumulators_,
            class_weights_};
  }

  /// `ahead` is counted from the start of the slab. The loops go by columns, but memory delivers up
  /// to twice as much when it is asked in order, so each counts its prefetches off as it goes.
  template <int kBytes>
  SOFTLANE_INLINE void prefetch_inputs(std::ptrdiff_t ahead) const {
    prefetch<kBytes, Intent::kLater>(input_[0], ahead);
    if (kTraits.inputs > 1) prefetch<kBytes, Intent::kLater>(input_[1], ahead);
  }

  /// The values of one accumulator, for a register of rows.
  SOFTLANE_INLINE V of_accumulator(const V* values, int accumulator, int row) const {
    return load<Real, V>(reinterpret_cast<const Real*>(values) + accumulator * rows_ + row);
  }

  SOFTLANE_INLINE void put(const V& values, int row, R& of_tile) const {
    store_first<Real>(reinterpret_cast<std::byte*>(&of_tile) + (lane_ + row) * sizeof(Real), values,
                      lanes_of(rows_ - row));
  }

  /// Gives each element of a period its row's value.
  SOFTLANE_INLINE void spread(const R& of_tile, V* values) const {
    // The last register of rows runs on into the next accumulator, whose first one then puts that
    // right.
    for (int row = (rows_ - 1) & -V::kSize; row >= 0; row -= V::kSize) {
      const auto* from =
          reinterpret_cast<const std::byte*>(&of_tile) + (lane_ + row) * sizeof(Real);
      const V own = load_first<Real>(from, lanes_of(rows_ - row));
      for (int accumulator = 0; accumulator < accumulators_; ++accumulator) {
        SOFTLANE_ISA::store<Real>(reinterpret_cast<Real*>(values) + accumulator * rows_ + row, own);
      }
    }
  }

  Op op_;
  int lane_ = 0;
  int rows_;
  int accumulators_;
  /// In elements.
  int period_;
  /// The whole periods, those of them that are added in pairs, and the elements after them.
  int periods_;
  int paired_;
  int rest_;
  int columns_;
  V* kept_;
  std::byte* scratch_;
  const Real* class_weights_;
  const std::byte* input_[2];
  std::byte* output_;
  /// In bytes. With several blocks, to the next of those.
  std::ptrdiff_t to_next_tile_;
};

template <class T, class Op>
[[gnu::noinline]] void step_small_inner_of(const Job& job, const Op& op, const Block& block,
                                           std::byte* kept, std::byte* scratch,
                                           ReduceStep<Op>* reduce, const StoreStep<Op>* store) {
  const Plan& plan = job.plan;
  const std::ptrdiff_t kept_bytes = Op::kTraits.keeps ? plan.pitch * sizeof(ComputeType<T>) : 0;
  const auto for_each_slab = [&](const Tile& tile, auto&& f) SOFTLANE_INLINE_LAMBDA {
    Slab<T, Op>(job, op, block, kept + (plan.resident ? block.index * kept_bytes : 0), scratch,
                tile)
        .for_each(job, block, tile, f);
  };
  if constexpr (Op::kTraits.stores) {
    if (store != nullptr) {
      using R = RowVector<Op>;
      R ignored(0);
      if (Op::kTraits.has_target && store->tile.live != store->tile.all()) {
        ignored = zero_where(store->tile.template live_lanes<R>(), R(1));
      }
      for_each_slab(store->tile, [&](const auto& slab)
                                     SOFTLANE_INLINE_LAMBDA { slab.store(store->row, ignored); });
    }
  }
  if (reduce == nullptr) return;
  if constexpr (Op::kTraits.shifts) {
    RowVector<Op> max(0);
    for_each_slab(reduce->tile,
                  [&](const auto& slab) SOFTLANE_INLINE_LAMBDA { slab.find_maxima(max); });
    reduce->shift = core::shift_for(max);
  }
  if constexpr (Op::kTraits.sums > 0) {
    for_each_slab(reduce->tile,
                  [&](const auto& slab) SOFTLANE_INLINE_LAMBDA { slab.reduce(*reduce); });
  }
}

/// Either step may be null. `kept` may be shared by the workers that split a row.
template <class Op>
void step_small_inner(const Job& job, const Op& op, const Block& block, std::byte* kept,
                      std::byte* scratch, ReduceStep<Op>* reduce, const StoreStep<Op>* store) {
  with_storage<Op>(job.plan, [&]<class T>(std::type_identity<T>) {
    step_small_inner_of<T>(job, op, block, kept, scratch, reduce, store);
  });
}

}  // namespace softlane::cpu::SOFTLANE_ISA
