// The usual geometry, for rows whose classes are adjacent in memory: a vector holds neighbouring
// classes of one row. This file prepares each tile of rows, and sweep.h has the inner loop.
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
                              const StoreStep<Op>* store) {
    const Plan& plan = job_.plan;
    const core::Matrix& output = job_.problem.output;
    Sweep<Op> sweep;
    const core::LoadStep& load = job_.problem.load;
    sweep.first_class = block.first;
    sweep.classes = block.classes;
    sweep.class_weights = class_weights_of<Real>(job_, block);
    sweep.plan = &plan;
    sweep.reduce = reduce;
    sweep.store = store;
    sweep.next_output = plan.tile_rows * output.rows.stride();

    int visible[R::kSize];
    if (kMasks && load.hides() && reduce != nullptr) {
      for (int lane = 0; lane < reduce->tile.rows; ++lane) {
        visible[lane] = read_mask(load, reduce->tile.first + lane, block, addend_of(lane));
      }
      sweep.visible = visible;
    }
    const bool is_capped = load.scaling.is_capped();
    const std::byte* origins[kTraits.inputs][R::kSize];
    // The tile that this step brings in from memory, if any. An op without sums has only to store.
    const Tile* first_read = reduce != nullptr ? &reduce->tile : nullptr;
    if (kTraits.sums == 0) first_read = store != nullptr ? &store->tile : nullptr;
    // From the last, as the load step of the logits may need the factors.
    for (int i = kTraits.inputs - 1; i >= 0; --i) {
      sweep.origins[i] = (kTraits.sums > 0 ? sweep.reduce_rows : sweep.store_rows).input[i];
      if (plan.buffers > 0 && plan.prefetch_bytes[0] != 0 && first_read != nullptr) {
        locate(job_.problem.inputs[i], *first_read, block, origins[i]);
        sweep.origins[i] = origins[i];
      }
      if (reduce != nullptr) {
        fetch(i, reduce->tile, block, i, sweep.reduce_rows.input[i], sweep.visible);
      }
      if (store != nullptr && (i > 0 || !kTraits.keeps || is_capped)) {
        fetch(i, store->tile, block, kTraits.inputs + i, sweep.store_rows.input[i], nullptr);
      }
    }
    if (kTraits.keeps && reduce != nullptr)
      locate_kept(reduce->tile, block, sweep.reduce_rows.kept);
    if (kTraits.keeps && store != nullptr) locate_kept(store->tile, block, sweep.store_rows.kept);
    const bool stages_output = store != nullptr && (stages(output) || is_capped);
    if (store != nullptr && !stages_output) locate(output, store->tile, block, sweep.output);
    for (int lane = 0; stages_output && lane < store->tile.rows; ++lane) {
      sweep.output[lane] = in_buffer(2 * kTraits.inputs, lane);
    }

    with_storage<Op>(plan, [&]<class T>(std::type_identity<T>) {
      if (kTraits.shifts && reduce != nullptr) {
        find_maxima<T>(reduce->tile, block, sweep);
        set_shift(*reduce);
        look_ahead(*reduce, block, sweep);
      }
      run_sweep<T>(op_, sweep);
    });
    if (sweep.next.rows > 0) {
      fold_tile<Real>(sweep.next_maxima, sweep.next.rows, found_.max, JoinByMaximum());
    }

    if (reduce != nullptr) {
      const int rows = reduce->tile.rows;
      for_each_sum(op_, [&](int i) SOFTLANE_INLINE_LAMBDA {
        sweep.sums[i].fold(rows, reduce->totals.sum[i]);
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
  /// In a pass of their own, unless the last sweep has found them.
  template <class T>
  void find_maxima(const Tile& tile, const Block& block, const Sweep<Op>& sweep) {
    if (found_.first_row == tile.first && found_.block == block.index) return;
    Vec<Real> maxima[R::kSize];
    for (int lane = 0; lane < tile.rows; ++lane) {
      const int classes = sweep.visible != nullptr ? sweep.visible[lane] : block.classes;
      maxima[lane] = tile.is_live(lane) ? lane_maxima<T>(sweep.reduce_rows.input[0][lane], classes)
                                        : Vec<Real>(0);
    }
    fold_tile<Real>(maxima, tile.rows, found_.max, JoinByMaximum());
  }

  void set_shift(ReduceStep<Op>& reduce) const {
    for_rows(op_, reduce.tile.rows, reduce.shift,
             [&](const auto& /*op*/, auto values) SOFTLANE_INLINE_LAMBDA {
               return core::shift_for(values(kType<Vec<Real>>, found_.max));
             });
  }

  /// Has the sweep find the maxima of what comes next.
  void look_ahead(const ReduceStep<Op>& reduce, const Block& block, Sweep<Op>& sweep) {
    const core::Problem& problem = job_.problem;
    found_.first_row = -1;
    if (reduce.next == Next::kUnknown || !job_.plan.looks_ahead) return;
    const bool is_same_tile = reduce.next == Next::kBlock;
    const Block next(is_same_tile ? block.index + 1 : 0, problem.classes);
    sweep.next = is_same_tile ? reduce.tile : tile_from(job_, reduce.tile.first + reduce.tile.rows);
    sweep.next_classes = next.classes;
    locate(problem.inputs[0], sweep.next, next, sweep.next_rows);
    for (int lane = 0; sweep.next.live != sweep.next.all() && lane < sweep.next.rows; ++lane) {
      sweep.next_maxima[lane] = Vec<Real>(0);
    }
    found_.first_row = sweep.next.first;
    found_.block = next.index;
  }

  SOFTLANE_INLINE void locate_kept(const Tile& tile, const Block& block, std::byte** rows) const {
    const Plan& plan = job_.plan;
    if (plan.keeps_in_output) return locate(job_.problem.output, tile, block, rows);
    Real* const first = kept_ + (plan.resident ? block.first : 0);
    step_through(reinterpret_cast<std::byte*>(first), plan.pitch * sizeof(Real), tile.rows, rows);
  }

  /// Sets at least `count` of a tile's pointers, a register at a time.
  template <class Byte>
  SOFTLANE_INLINE static void step_through(std::byte* first, std::uint64_t stride, int count,
                                           Byte** rows) {
    constexpr int kSize = kLanes<double>;
    static_assert(sizeof(first) == sizeof(std::uint64_t));
    simd::U64 addresses = __builtin_convertvector(Vec<double>::iota().part[0], simd::U64) * stride +
                          reinterpret_cast<std::uintptr_t>(first);
    for (int i = 0; i < count; i += kSize, addresses += kSize * stride) {
      core::store_unaligned(static_cast<void*>(rows + i), addresses);
    }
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
    if (matrix.rows.is_uniform())
      return step_through(start + tile.first * stride, stride, tile.rows, rows);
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
    if (changes || stages(matrix) || kTraits.addend == core::Addend::kFactor)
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
      const Real* addend = addend_of(lane);
      if constexpr (kTraits.addend == core::Addend::kFactor) {
        addend = line_in(1, lane);
      } else if (!kMasks && addend != nullptr) {
        // A mask has been read before, to find the classes that are visible.
        read_addend(load.addend, tile.first + lane, block.first, classes, addend_of(lane));
      }
      load_line(load.scaling, kTraits.addend, addend, classes, line);
    }
  }

  const Job& job_;
  const Op& op_;
  Real* kept_;
  std::byte* buffers_;
  /// The maxima that the last sweep has found, and the tile and the block that they belong to.
  struct {
    R max;
    std::int64_t first_row = -1;
    std::int64_t block = 0;
  } found_;
};

}  // namespace softlane::cpu::SOFTLANE_ISA
