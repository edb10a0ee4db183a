// The backward passes of softmax and log-softmax, for rows whose classes are adjacent in memory.
//
// They have so little arithmetic that the caches set their pace. So a small group of rows is
// reduced and then stored at once, while its inputs are still in L1. A group has at most one row
// for each lane of a register, so one vector holds all of its per-row values.
#pragma once

#include "cpu/kernels/fold.h"
#include "cpu/kernels/row_access.h"
#include "cpu/kernels/transpose.h"
#include "cpu/tuning.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// `Op` has no per-row arguments, and its per-row values are a Vec.
template <class T, class Op>
class Group {
  using Real = ComputeType<T>;
  using V = Vec<Real>;
  using C = Quad<Real>;
  using Row = typename Op::Row;
  static constexpr std::ptrdiff_t kSize = sizeof(T);
  static constexpr int kShortRow = tuning::kShortRowBytes / sizeof(Real);
  static_assert(Op::kTraits.sums == 1 && !Op::kTraits.shifts && sizeof(Row) == sizeof(V));

 public:
  SOFTLANE_INLINE Group(const Job& job, const Op& op)
      : op_(op),
        classes_(job.problem.classes),
        blocks_(job.plan.blocks),
        streaming_(job.plan.streaming),
        aligns_(job.plan.aligns_stores),
        ahead_(job.plan.prefetch_bytes[0]) {
    for (int i = 0; i < 3; ++i) {
      const core::Matrix& matrix = i < 2 ? job.problem.inputs[i] : job.problem.output;
      data_[i] = matrix.data;
      row_stride_[i] = matrix.rows.stride();
      next_group_[i] = job.plan.tile_rows * row_stride_[i];
    }
  }

  SOFTLANE_INLINE void run(std::int64_t first, int rows) const {
    typename Op::Stats stats;
    for (std::int64_t index = 0; index < blocks_; ++index) {
      const Block block(index, classes_);
      DoubleWord<V> sums[V::kSize];
      for (int lane = 0; lane < rows; ++lane) sums[lane] = sum(source(first, lane, block), block);
      const auto own = summarize(fold_up_to<V::kSize>(sums, rows, JoinBySum()));
      stats = index == 0 ? own : op_.merge(stats, own);
    }
    const Row row = op_.finish(stats, {});
    // From the last block, which is the likeliest to be in a cache still.
    for (std::int64_t index = blocks_ - 1; index >= 0; --index) {
      const Block block(index, classes_);
      for (int lane = 0; lane < rows; ++lane) store_row(row, first, lane, block);
    }
  }

  /// The same for at most kRows rows of one block. Unrolled, so that the sums stay in registers.
  template <int kRows>
  SOFTLANE_INLINE void run_few(std::int64_t first, int rows) const {
    const Block block(0, classes_);
    DoubleWord<V> sums[kRows];
#pragma GCC unroll 4
    for (int lane = 0; lane < kRows; ++lane) {
      sums[lane] = lane == 0 || lane < rows ? sum(source(first, lane, block), block) : sums[0];
    }
    const Row row = op_.finish(summarize(fold_register<V::kSize>(sums, kRows, JoinBySum())), {});
#pragma GCC unroll 4
    for (int lane = 0; lane < kRows; ++lane) {
      if (lane == 0 || lane < rows) store_row(row, first, lane, block);
    }
  }

  /// For short rows that follow each other without a gap. Both steps take the elements as they lie,
  /// and only the terms of the sums are transposed.
  SOFTLANE_INLINE void run_short(std::int64_t first, int rows) const {
    const int classes = static_cast<int>(classes_);
    const int elements = rows * classes;
    const RowSource<Real> all = source(first, 0, Block(0, classes));
    // A value for each element: its term, and later its row's Row.
    alignas(C) Real values[C::kSize * kShortRow + V::kSize];
    for_each_vector(elements,
                    [&]<class W>(std::type_identity<W>, int i, int count) SOFTLANE_INLINE_LAMBDA {
                      TermWriter writer{values + i};
                      op_.accumulate(ContiguousAccess<T, W>{all, i, count}, kNoShift, writer);
                      prefetch_ahead<W>(i, all.input[0], all.input[1]);
                    });

    C of_rows;
    for (int part = 0; part * V::kSize < rows; ++part) {
      const DoubleWord<V> sum = sum_short(values + part * V::kSize * classes, classes);
      set_part(of_rows, part, core::bits_as<V>(op_.finish(summarize(sum), {})));
    }
    // A row's last store runs on into the next row, whose first one then puts that right.
    for (int c = (classes - 1) & -V::kSize; c >= 0; c -= V::kSize) {
      for (int i = 0; i < rows; ++i) store<Real>(values + i * classes + c, V(of_rows.lane(i)));
    }

    std::byte* const output = address(2, first, 0);
    for (int i = 0; i < elements; i += V::kSize) {
      const int count = elements - i < V::kSize ? elements - i : V::kSize;
      const auto row = core::bits_as<Row>(load<Real, V>(values + i));
      store_first<T>(output + i * kSize, op_.output(FlatAccess{{all, i, count}}, row), count);
      prefetch_ahead<V>(i, output);
    }
  }

 private:
  struct TermWriter {
    Real* to;
    template <class W>
    SOFTLANE_INLINE void add(int /*sum*/, const W& term) const {
      store<Real>(to, term);
    }
  };

  /// Its Row has a value for each element.
  struct FlatAccess : ContiguousAccess<T, V> {
    SOFTLANE_INLINE static V row(const V& values) { return values; }
  };

  template <class F>
  SOFTLANE_INLINE static void for_each_vector(int elements, F&& f) {
    int i = 0;
    for (; i + C::kSize <= elements; i += C::kSize) f(std::type_identity<C>(), i, C::kSize);
    for (; i < elements; i += V::kSize) {
      f(std::type_identity<V>(), i, elements - i < V::kSize ? elements - i : V::kSize);
    }
  }

  SOFTLANE_INLINE std::byte* address(int operand, std::int64_t row, std::int64_t c) const {
    return data_[operand] + row * row_stride_[operand] + c * kSize;
  }

  SOFTLANE_INLINE RowSource<Real> source(std::int64_t first, int lane, const Block& block) const {
    return {{address(0, first + lane, block.first), address(1, first + lane, block.first)},
            nullptr,
            nullptr,
            lane};
  }

  /// For a W of each operand from element `c` on, if the plan asks for it.
  template <class W>
  SOFTLANE_INLINE void prefetch_ahead(std::ptrdiff_t c, const auto*... operands) const {
    if (ahead_ != 0) (prefetch<W::kSize * kSize>(operands, c * kSize + ahead_), ...);
  }

  SOFTLANE_INLINE typename Op::Stats summarize(const DoubleWord<V>& sum) const {
    return op_.summarize(kNoShift, {{sum}, {}});
  }

  SOFTLANE_INLINE DoubleWord<V> sum(const RowSource<Real>& source, const Block& block) const {
    Sums<Op> sums(op_);
    int c = 0;
    for (; c + C::kSize <= block.classes; c += C::kSize) {
      op_.accumulate(ContiguousAccess<T, C>{source, c}, kNoShift, sums);
      prefetch_ahead<C>(c, source.input[0], source.input[1]);
    }
    if (c < block.classes) prefetch_ahead<C>(c, source.input[0], source.input[1]);
    accumulate_tail<T>(op_, kNoShift, source, block.classes, sums);
    return sums.sum(0);
  }

  /// The sums of a register of rows of terms, in the order of one accumulator: see Sums.
  SOFTLANE_INLINE DoubleWord<V> sum_short(const Real* terms, int classes) const {
    Sums<Op> sums(op_);
    for (int c = 0; c < classes; c += kPiece<Real>) {
      V square[kPiece<Real>];
      load_transposed(reinterpret_cast<const std::byte*>(terms + c), classes * sizeof(Real),
                      square);
#pragma GCC unroll 2
      for (int i = 0; i < kPiece<Real>; i += 2) {
        const bool is_paired = c + i < paired_classes(classes, 1);
        if (c + i < classes) sums.add(0, is_paired ? square[i] + square[i + 1] : square[i]);
      }
    }
    return sums.sum(0);
  }

  SOFTLANE_INLINE void store_row(const Row& row, std::int64_t first, int lane,
                                 const Block& block) const {
    const RowSource<Real> source = this->source(first, lane, block);
    std::byte* const output = address(2, first + lane, block.first);
    const int classes = block.classes;
    const Middle<T> middle(output, classes, aligns_);
    for (std::ptrdiff_t c = middle.first; c < middle.first + middle.size; c += C::kSize) {
      store<T>(output + c * kSize, op_.output(ContiguousAccess<T, C>{source, c}, row), streaming_);
      if constexpr (Op::kTraits.memory_bound) {
        prefetch_ahead<C>(c, output);
      } else {
        // The exponentials make a pause in the reading, which the next group can use.
        prefetch<C::kSize * kSize, Intent::kLater>(source.input[0], c * kSize + next_group_[0]);
        prefetch<C::kSize * kSize, Intent::kLater>(source.input[1], c * kSize + next_group_[1]);
      }
    }
    if (middle.size < classes) prefetch_ahead<C>(middle.size, output);
    store_edges(op_, row, source, output, middle, classes);
    if (streaming_) prefetch_edges<T>(output, next_group_[2], classes);
  }

  static constexpr Shift<V> kNoShift{};

  const Op op_;
  std::int64_t classes_;
  std::int64_t blocks_;
  bool streaming_;
  bool aligns_;
  std::ptrdiff_t ahead_;
  /// Of the inputs, then of the output.
  std::byte* data_[3];
  std::ptrdiff_t row_stride_[3];
  std::ptrdiff_t next_group_[3];
};

/// kRows is the rows of a group, or 0 for any number.
template <class T, class Op, int kRows = 0>
[[gnu::noinline]] void run_groups(const Job& job, const Op& op, ShareQueue& queue, int worker) {
  const Plan plan = job.plan;
  if constexpr (kRows == 0 && Op::kTraits.memory_bound) {
    constexpr int kFew = tuning::few_rows(sizeof(T));
    if (plan.accumulators > 1 && plan.blocks == 1) {
      if (plan.tile_rows == 1) return run_groups<T, Op, 1>(job, op, queue, worker);
      if (plan.tile_rows == kFew) return run_groups<T, Op, kFew>(job, op, queue, worker);
    }
  }
  const std::int64_t all_rows = job.problem.rows;
  const Group<T, Op> group(job, op);
  for_each_tile(plan, queue, worker, [&](std::int64_t index, int /*share*/) SOFTLANE_INLINE_LAMBDA {
    const std::int64_t first = index * plan.tile_rows;
    const int rows =
        all_rows - first < plan.tile_rows ? static_cast<int>(all_rows - first) : plan.tile_rows;
    if constexpr (kRows > 0) {
      group.template run_few<kRows>(first, rows);
    } else {
      plan.accumulators == 1 ? group.run_short(first, rows) : group.run(first, rows);
    }
  });
}

template <class Op>
void walk_contiguous_backward(const Job& job, const Op& op) {
  run_workers(job, [&](ShareQueue& queue, int worker) {
    with_storage<Op>(job.plan, [&]<class T>(std::type_identity<T>) {
      run_groups<T>(job, on_one_register(op), queue, worker);
    });
  });
}

}  // namespace softlane::cpu::SOFTLANE_ISA
