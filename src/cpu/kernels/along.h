// The geometry in which a vector holds neighbouring classes of one row.
#pragma once

#include "cpu/kernels/fold.h"
#include "cpu/kernels/sweep.h"
#include "cpu/kernels/transfer.h"

namespace softlane::cpu::SOFTLANE_ISA {

template <class Op>
class Along {
  using R = RowVector<Op>;
  using Real = typename R::Real;
  static constexpr core::OpTraits kTraits = Op::kTraits;

 public:
  /// `buffers` is this worker's own scratch memory. `kept` may be shared by those that split a row.
  Along(const Job& job, const Op& op, std::byte* kept, std::byte* buffers)
      : job_(job), op_(op), kept_(reinterpret_cast<Real*>(kept)), buffers_(buffers) {}

  /// Either step may be null.
  [[gnu::noinline]] void step(const Block& block, ReduceStep<Op>* reduce,
                              const StoreStep<Op>* store) const {
    const Plan& plan = job_.plan;
    const core::Matrix& output = job_.problem.output;
    Sweep<Op> sweep;
    sweep.classes = block.classes;
    sweep.class_weights = class_weights_of<Real>(job_, block);
    sweep.kept = kept_ + (kTraits.keeps && plan.resident ? block.first : 0);
    sweep.pitch = plan.pitch;
    sweep.reduce = reduce;
    sweep.store = store;
    sweep.streaming = plan.streaming;

    for (int i = 0; i < kTraits.inputs; ++i) {
      const core::Matrix& input = job_.problem.inputs[i];
      sweep.next_sweep[i] = plan.blocks > 1 ? kBlockClasses * input.classes.stride()
                                            : plan.tile_rows * input.rows.stride();
      if (reduce != nullptr) fetch(i, reduce->tile, block, buffer(i), sweep.reduce_rows.input[i]);
      if (store != nullptr && (i > 0 || !kTraits.keeps)) {
        fetch(i, store->tile, block, buffer(kTraits.inputs + i), sweep.store_rows.input[i]);
      }
    }
    const bool stages_output = store != nullptr && stages(output);
    for (int lane = 0; store != nullptr && lane < store->tile.rows; ++lane) {
      sweep.output[lane] = stages_output ? in_buffer(buffer(2 * kTraits.inputs), lane)
                                         : in_place(output, store->tile.first + lane, block);
    }

    core::with_floating(plan.storage, [&]<class T>(std::type_identity<T>) {
      if constexpr (std::is_same_v<ComputeType<T>, Real>) {
        if (kTraits.shifts && reduce != nullptr) find_shift<T>(sweep, *reduce);
        run_sweep<T>(op_, sweep);
      }
    });

    if (reduce != nullptr) {
      const int rows = reduce->tile.rows;
      for_each_sum(op_, [&](int i) SOFTLANE_INLINE_LAMBDA {
        fold_tile<Real>(sweep.sums[i], rows, reduce->totals.sum[i], JoinBySum());
      });
      if (kTraits.counts) fold_tile<Real>(sweep.counts, rows, reduce->totals.count, JoinBySum());
    }
    for (int lane = 0; stages_output && lane < store->tile.rows; ++lane) {
      write_line(output.data + output.rows.offset(store->tile.first + lane), output.dtype,
                 output.classes, block.first, block.classes,
                 reinterpret_cast<Real*>(sweep.output[lane]));
    }
  }

 private:
  template <class T>
  static void find_shift(const Sweep<Op>& sweep, ReduceStep<Op>& reduce) {
    Vec<Real> lane_maxima[R::kSize];
    find_lane_maxima<T>(reduce.tile, sweep.reduce_rows.input[0], sweep.classes, lane_maxima);
    R max;
    fold_tile<Real>(lane_maxima, reduce.tile.rows, max, JoinByMaximum());
    reduce.shift = core::shift_for(max);
  }

  bool stages(const core::Matrix& matrix) const {
    return job_.plan.buffers > 0 && !is_direct(matrix, job_.plan.storage);
  }

  std::byte* buffer(int index) const {
    return job_.plan.buffers > 0 ? buffers_ + index * job_.plan.buffer_bytes : nullptr;
  }

  std::byte* in_buffer(std::byte* buffer, int lane) const {
    return buffer + lane * job_.plan.pitch * sizeof(Real);
  }

  static std::byte* in_place(const core::Matrix& matrix, std::int64_t row, const Block& block) {
    return matrix.data + matrix.rows.offset(row) + block.first * matrix.classes.stride();
  }

  /// Finds a block of each row of an input, after copying it to `buffer` if need be.
  void fetch(int input, const Tile& tile, const Block& block, std::byte* buffer,
             const std::byte** rows) const {
    const core::Matrix& matrix = job_.problem.inputs[input];
    if (!stages(matrix)) {
      for (int lane = 0; lane < tile.rows; ++lane) {
        rows[lane] = in_place(matrix, tile.first + lane, block);
      }
      return;
    }
    for (int lane = 0; lane < tile.rows; ++lane) {
      rows[lane] = in_buffer(buffer, lane);
      if (!tile.is_live(lane)) continue;
      read_line(matrix.data + matrix.rows.offset(tile.first + lane), matrix.dtype, matrix.classes,
                block.first, block.classes, reinterpret_cast<Real*>(in_buffer(buffer, lane)));
    }
  }

  const Job& job_;
  const Op& op_;
  Real* kept_;
  std::byte* buffers_;
};

}  // namespace softlane::cpu::SOFTLANE_ISA
