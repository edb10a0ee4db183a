// The backward passes of softmax and log-softmax, for rows that interleave in memory.
//
// They have so little arithmetic that the copy in row_per_lane.h would double their time. So they
// work straight from memory on a strip, which is a long run of adjacent rows. The reduce step and
// the store step each go through it class by class, with the sums of all its rows in scratch
// memory.
#pragma once

#include <new>

#include "cpu/kernels/sums.h"
#include "cpu/tuning.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// The accessor of core/row_op.h for one class of a quad of adjacent rows.
template <class T>
struct StripAccess {
  using Value = Quad<ComputeType<T>>;

  const std::byte* address[2];

  SOFTLANE_INLINE Value input(int i) const { return load<T, Value>(address[i]); }
  SOFTLANE_INLINE Value row(const Value& values) const { return values; }
};

template <class T, class Op>
class Strip {
  using R = RowVector<Op>;
  using BlockTotals = Totals<R, Op::kTraits.sums>;
  using Row = typename Op::Row;
  static constexpr int kInputs = Op::kTraits.inputs;
  static constexpr std::ptrdiff_t kQuadBytes = R::kSize * sizeof(T);
  static_assert(!Op::kTraits.shifts && sizeof(Sums<Op, R>) <= sizeof(BlockTotals) &&
                sizeof(Row) <= sizeof(BlockTotals));

 public:
  /// `rows` is at least a quad.
  SOFTLANE_INLINE Strip(const Job& job, const Op& op, std::int64_t first, int rows)
      : op_(op),
        classes_(static_cast<int>(job.problem.classes)),
        quads_((rows + R::kSize - 1) / R::kSize),
        last_quad_((rows - R::kSize) * sizeof(T)) {
    for (int i = 0; i <= kInputs; ++i) {
      const core::Matrix& matrix = i < kInputs ? job.problem.inputs[i] : job.problem.output;
      start_[i] = matrix.data + matrix.rows.offset(first);
      class_stride_[i] = matrix.classes.stride();
    }
  }

  SOFTLANE_INLINE void run(const Plan& plan, std::byte* scratch) const {
    auto* const totals = reinterpret_cast<BlockTotals*>(scratch);
    auto* const sums =
        reinterpret_cast<Sums<Op, R>*>(scratch + plan.accumulators * plan.buffer_bytes);
    auto* const rows =
        reinterpret_cast<Row*>(scratch + (plan.accumulators + 1) * plan.buffer_bytes);
    for (int accumulator = 0; accumulator < plan.accumulators; ++accumulator) {
      sum_accumulator(accumulator, plan.accumulators, sums);
      for (int k = 0; k < quads_; ++k) sums[k].get(op_, totals[accumulator * plan.pitch + k]);
    }
    for (int k = 0; k < quads_; ++k) {
      join_accumulators(op_, totals + k, plan.accumulators, plan.pitch);
      rows[k] = op_.finish(op_.summarize(kNoShift, totals[k]), {});
    }
    store_rows(rows, plan.streaming);
  }

 private:
  /// The last quad overlaps the one before it, in place of a tail.
  SOFTLANE_INLINE std::ptrdiff_t offset(int quad) const {
    return quad * kQuadBytes < last_quad_ ? quad * kQuadBytes : last_quad_;
  }

  SOFTLANE_INLINE std::byte* address(int operand, int c, int quad) const {
    return start_[operand] + c * class_stride_[operand] + offset(quad);
  }

  /// Also prefetches the same quad `classes_ahead` classes on.
  SOFTLANE_INLINE StripAccess<T> access(int c, int quad, int classes_ahead) const {
    const StripAccess<T> at{{address(0, c, quad), address(kInputs - 1, c, quad)}};
#pragma GCC unroll 2
    for (int i = 0; i < kInputs; ++i) {
      prefetch<kQuadBytes>(at.address[i], classes_ahead * class_stride_[i]);
    }
    return at;
  }

  SOFTLANE_INLINE void sum_accumulator(int accumulator, int accumulators, Sums<Op, R>* sums) const {
    for (int k = 0; k < quads_; ++k) new (sums + k) Sums<Op, R>(op_);
    for_each_term(
        accumulator, accumulators, classes_,
        [&](int first, int second) SOFTLANE_INLINE_LAMBDA {
          for (int k = 0; k < quads_; ++k) {
            add_pair<Op>(sums[k], first, second, [&](int c, auto& pair) SOFTLANE_INLINE_LAMBDA {
              op_.accumulate(access(c, k, 2 * accumulators), kNoShift, pair);
            });
          }
        },
        [&](int c) SOFTLANE_INLINE_LAMBDA {
          for (int k = 0; k < quads_; ++k) op_.accumulate(access(c, k, 0), kNoShift, sums[k]);
        });
  }

  SOFTLANE_INLINE void store_rows(const Row* rows, bool streaming) const {
    // From the last class, which is the likeliest to be in the cache still.
    for (int c = classes_ - 1; c >= 0; --c) {
      for (int k = 0; k < quads_; ++k) {
        std::byte* const to = address(kInputs, c, k);
        const bool streams = streaming && reinterpret_cast<std::uintptr_t>(to) % 64 == 0;
        store<T>(to, op_.output(access(c, k, -1), rows[k]), streams);
        if (!streams) prefetch<kQuadBytes>(to, -class_stride_[kInputs]);
      }
    }
  }

  static constexpr Shift<R> kNoShift{};

  const Op op_;
  int classes_;
  int quads_;
  std::ptrdiff_t last_quad_;
  /// Of the inputs, then of the output.
  std::byte* start_[kInputs + 1];
  std::ptrdiff_t class_stride_[kInputs + 1];
};

template <class Op>
void walk_strided_backward(const Job& job, const Op& op) {
  const Plan& plan = job.plan;
  const std::int64_t per_run = plan.run_rows / plan.tile_rows;
  run_workers(job, [&](ShareQueue& queue, int worker) {
    for_each_tile(plan, queue, worker, [&](std::int64_t index, int /*share*/) {
      const std::int64_t skipped = index % per_run * plan.tile_rows;
      const bool is_last = index % per_run == per_run - 1;
      const int rows = is_last ? static_cast<int>(plan.run_rows - skipped) : plan.tile_rows;
      with_storage<Op>(plan, [&]<class T>(std::type_identity<T>) {
        const Strip<T, Op> strip(job, op, index / per_run * plan.run_rows + skipped, rows);
        strip.run(plan, job.scratch + worker * plan.worker_bytes());
      });
    });
  });
}

}  // namespace softlane::cpu::SOFTLANE_ISA
