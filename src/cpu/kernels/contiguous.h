// The geometry in which a vector holds neighbouring classes of one row.
#pragma once

#include "cpu/kernels/fold.h"
#include "cpu/kernels/load_step.h"
#include "cpu/kernels/sweep.h"
#include "cpu/kernels/transfer.h"

namespace softlane::cpu::SOFTLANE_ISA {

template <class Op>
class Contiguous {
  using R = RowVector<Op>;
  using Real = typename R::Real;
  static constexpr core::OpTraits kTraits = Op::kTraits;
  static constexpr bool kMasks = kTraits.addend == core::Addend::kMask;

 public:
  /// `buffers` is this worker's own scratch memory. `kept` may be shared by those that split a row.
  Contiguous(const Job& job, const Op& op, std::byte* kept, std::byte* buffers)
      : job_(job), op_(op), kept_(reinterpret_cast<Real*>(kept)), buffers_(buffers) {}

  /// Either step may be null.
  [[gnu::noinline]] void step(const Block& block, ReduceStep<Op>* reduce,
                              const StoreStep<Op>* store) const {
    const Plan& plan = job_.plan;
    const core::Matrix& output = job_.problem.output;
    Sweep<Op> sweep;
    const core::LoadStep& load = job_.problem.load;
    sweep.first_class = block.first;
    sweep.classes = block.classes;
    sweep.class_weights = class_weights_of<Real>(job_, block);
    sweep.kept = kept_ + (kTraits.keeps && plan.resident ? block.first : 0);
    sweep.pitch = plan.pitch;
    sweep.reduce = reduce;
    sweep.store = store;
    sweep.streaming = plan.streaming;
    sweep.next_output = plan.tile_rows * output.rows.stride();

    int visible[R::kSize];
    if (kMasks && load.hides() && reduce != nullptr) {
      for (int lane = 0; lane < reduce->tile.rows; ++lane) {
        visible[lane] = read_mask(load, reduce->tile.first + lane, block, addend_of(lane));
      }
      sweep.visible = visible;
    }
    const bool is_capped = load.scaling.is_capped();
    for (int i = 0; i < kTraits.inputs; ++i) {
      sweep.prefetch_bytes[i] = plan.prefetch_bytes[i];
      if (reduce != nullptr) {
        fetch(i, reduce->tile, block, i, sweep.reduce_rows.input[i], sweep.visible);
      }
      if (store != nullptr && (i > 0 || !kTraits.keeps || is_capped)) {
        fetch(i, store->tile, block, kTraits.inputs + i, sweep.store_rows.input[i], nullptr);
      }
    }
    const bool stages_output = store != nullptr && (stages(output) || is_capped);
    if (store != nullptr && !stages_output) locate(output, store->tile, block, sweep.output);
    for (int lane = 0; stages_output && lane < store->tile.rows; ++lane) {
      sweep.output[lane] = in_buffer(2 * kTraits.inputs, lane);
    }

    with_storage<Real>(plan, [&]<class T>(std::type_identity<T>) {
      if (kTraits.shifts && reduce != nullptr) find_shift<T>(sweep, *reduce);
      run_sweep<T>(op_, sweep);
    });

    if (reduce != nullptr) {
      const int rows = reduce->tile.rows;
      for_each_sum(op_, [&](int i) SOFTLANE_INLINE_LAMBDA {
        fold_tile<Real>(sweep.sums[i], rows, reduce->totals.sum[i], JoinBySum());
      });
      if (kTraits.counts) fold_tile<Real>(sweep.counts, rows, reduce->totals.count, JoinBySum());
    }
    for (int lane = 0; stages_output && lane < store->tile.rows; ++lane) {
      Real* const line = line_in(2 * kTraits.inputs, lane);
      if (is_capped && store->tile.is_live(lane)) {
        back_through_cap(load.scaling, line_in(kTraits.inputs, lane), block.classes, line);
      }
      write_line(output.data + output.rows.offset(store->tile.first + lane), output.dtype,
                 output.classes, block.first, block.classes, line);
    }
  }

 private:
  template <class T>
  static void find_shift(const Sweep<Op>& sweep, ReduceStep<Op>& reduce) {
    Vec<Real> lane_maxima[R::kSize];
    find_lane_maxima<T>(reduce.tile, sweep.reduce_rows.input[0], sweep.classes, sweep.visible,
                        lane_maxima);
    R max;
    fold_tile<Real>(lane_maxima, reduce.tile.rows, max, JoinByMaximum());
    reduce.shift = core::shift_for(max);
  }

  bool stages(const core::Matrix& matrix) const {
    return job_.plan.buffers > 0 && !is_direct(matrix, job_.plan.storage);
  }

  std::byte* in_buffer(int buffer, int lane) const {
    return buffers_ + buffer * job_.plan.buffer_bytes + lane * job_.plan.pitch * sizeof(Real);
  }

  Real* line_in(int buffer, int lane) const {
    return reinterpret_cast<Real*>(in_buffer(buffer, lane));
  }

  Real* addend_of(int lane) const {
    return job_.problem.load.addend.data != nullptr ? line_in(kTraits.inputs, lane) : nullptr;
  }

  /// Where a block of each row of a tile starts in `matrix` itself.
  template <class Byte>
  SOFTLANE_INLINE static void locate(const core::Matrix& matrix, const Tile& tile,
                                     const Block& block, Byte** rows) {
    std::byte* const start = matrix.data + block.first * matrix.classes.stride();
    const std::ptrdiff_t stride = matrix.rows.stride();
    matrix.rows.for_each_run(tile.first, tile.rows,
                             [&](int lane, int count, std::int64_t offset) SOFTLANE_INLINE_LAMBDA {
                               for (int i = 0; i < count; ++i)
                                 rows[lane + i] = start + offset + i * stride;
                             });
  }

  /// Finds a block of each row of an input, after copying it to `buffer` if need be.
  SOFTLANE_INLINE void fetch(int input, const Tile& tile, const Block& block, int buffer,
                             const std::byte** rows, const int* visible) const {
    const core::Matrix& matrix = job_.problem.inputs[input];
    const bool changes = input == 0 && job_.problem.load.changes_values();
    if (changes || stages(matrix))
      return stage(matrix, changes, tile, block, buffer, rows, visible);
    locate(matrix, tile, block, rows);
  }

  void stage(const core::Matrix& matrix, bool changes, const Tile& tile, const Block& block,
             int buffer, const std::byte** rows, const int* visible) const {
    for (int lane = 0; lane < tile.rows; ++lane) {
      rows[lane] = in_buffer(buffer, lane);
      if (!tile.is_live(lane)) continue;
      const int classes = visible != nullptr ? visible[lane] : block.classes;
      Real* const line = line_in(buffer, lane);
      read_line(matrix.data + matrix.rows.offset(tile.first + lane), matrix.dtype, matrix.classes,
                block.first, classes, line);
      if (!changes) continue;
      const core::LoadStep& load = job_.problem.load;
      // A mask has been read before, to find the classes that are visible.
      if (!kMasks && addend_of(lane) != nullptr) {
        read_addend(load.addend, tile.first + lane, block.first, classes, addend_of(lane));
      }
      load_line(load.scaling, kTraits.addend, addend_of(lane), classes, line);
    }
  }

  const Job& job_;
  const Op& op_;
  Real* kept_;
  std::byte* buffers_;
};

}  // namespace softlane::cpu::SOFTLANE_ISA
