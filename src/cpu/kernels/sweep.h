// The inner loops for rows whose classes are adjacent in memory.
//
// One loop does the store step of the previous tile and the reduce step of this one, and prefetches
// the next. Reading, arithmetic and writing then overlap, where separate passes would take turns.
#pragma once

#include <cstring>

#include "cpu/kernels/row_access.h"
#include "cpu/tuning.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// Where one block of each row of a tile starts, in each input.
template <class Real>
struct RowPointers {
  const std::byte* input[2][Quad<Real>::kSize];
};

/// Everything that a sweep reads and writes. A step that is null is left out.
template <class Op>
struct Sweep {
  using Real = typename RowVector<Op>::Real;
  static constexpr int kRows = Quad<Real>::kSize;

  std::int64_t first_class;
  int classes;
  /// Null, or for each row of the reduce step, how many of those come before the hidden rest.
  const int* visible = nullptr;
  const Real* class_weights;
  /// Row i keeps its values at kept + i * pitch. The store step uses them up as the reduce step
  /// replaces them.
  Real* kept;
  std::int64_t pitch;

  const ReduceStep<Op>* reduce;
  RowPointers<Real> reduce_rows;
  std::ptrdiff_t prefetch_bytes[2];
  /// The results: each row's partial sums.
  DoubleWord<Vec<Real>> sums[core::array_size(Op::kTraits.sums)][kRows];
  Vec<Real> counts[kRows];

  const StoreStep<Op>* store;
  RowPointers<Real> store_rows;
  std::byte* output[kRows];
  bool streaming;
  /// The bytes from there to the same in the next tile.
  std::ptrdiff_t next_output;
};

/// For each live row, a vector whose largest lane is the row's maximum.
template <class T>
void find_lane_maxima(const Tile& tile, const std::byte* const* rows, int all_classes,
                      const int* visible, Vec<ComputeType<T>>* maxima) {
  using V = Vec<ComputeType<T>>;
  using C = Quad<ComputeType<T>>;
  const V lowest = -core::infinity<V>();
  for (int lane = 0; lane < tile.rows; ++lane) {
    maxima[lane] = V(0);
    if (!tile.is_live(lane)) continue;
    const std::byte* row = rows[lane];
    const int classes = visible != nullptr ? visible[lane] : all_classes;
    C wide = -core::infinity<C>();
    int c = 0;
    for (; c + C::kSize <= classes; c += C::kSize) {
      wide = maximum(wide, load<T, C>(row + c * sizeof(T)));
    }
    V narrow = lowest;
    for (; c + V::kSize <= classes; c += V::kSize) {
      narrow = maximum(narrow, load<T, V>(row + c * sizeof(T)));
    }
    if (c < classes) {
      const V last = load_first<T>(row + c * sizeof(T), classes - c);
      narrow = maximum(narrow, select(first_lanes<V>(classes - c), last, lowest));
    }
    maxima[lane] = maximum(maximum(maximum(V(wide.part[0]), V(wide.part[1])),
                                   maximum(V(wide.part[2]), V(wide.part[3]))),
                           narrow);
  }
}

template <class T, class Op, class Accumulate>
SOFTLANE_INLINE void sweep_rows(const Op& op, const Accumulate& accumulate, Sweep<Op>& sweep) {
  using Real = ComputeType<T>;
  using At = ContiguousAccess<T, Quad<Real>>;
  constexpr core::OpTraits kTraits = Op::kTraits;
  constexpr Intent kFirstInput = kTraits.shifts ? Intent::kLater : Intent::kSoon;
  constexpr int kStep = Quad<Real>::kSize;
  constexpr int kStepBytes = kStep * sizeof(T);

  // Local copies, which the stores below cannot be suspected of changing.
  const int classes = sweep.classes;
  const bool streaming = sweep.streaming;
  const ReduceStep<Op>* const reduce = kTraits.sums > 0 ? sweep.reduce : nullptr;
  const StoreStep<Op>* const store_step = kTraits.stores ? sweep.store : nullptr;
  const typename Op::Row* const row = store_step != nullptr ? &store_step->row : nullptr;
  const std::ptrdiff_t prefetch_bytes[2] = {sweep.prefetch_bytes[0], sweep.prefetch_bytes[1]};
  const int reduce_rows = reduce != nullptr ? reduce->tile.rows : 0;
  const int store_rows = store_step != nullptr ? store_step->tile.rows : 0;

  for (int lane = 0; lane < reduce_rows || lane < store_rows; ++lane) {
    const auto source = [&](const RowPointers<Real>& rows) SOFTLANE_INLINE_LAMBDA {
      return RowSource<Real>{{rows.input[0][lane], rows.input[1][lane]},
                             sweep.kept + (kTraits.keeps ? lane * sweep.pitch : 0),
                             sweep.class_weights,
                             lane};
    };
    RowSource<Real> current = source(sweep.reduce_rows);
    RowSource<Real> previous = source(sweep.store_rows);
    std::byte* const output = sweep.output[lane];
    int reduce_classes = lane < reduce_rows && reduce->tile.is_live(lane) ? classes : 0;
    const bool hides =
        kTraits.addend == core::Addend::kMask && sweep.visible != nullptr && lane < reduce_rows;
    if (hides) reduce_classes = sweep.visible[lane];
    if constexpr (requires { row->is_argmax; }) {
      if (op.has_entropy() && lane < reduce_rows) {
        const std::int64_t label = reduce->tile.labels[lane] - sweep.first_class;
        current.label = static_cast<int>(label < 0 ? 0 : (label < classes ? label : classes));
      }
    }
    const std::ptrdiff_t reduce_end = reduce_classes & -kStep;

    // The edges go first, while the kept values that they need are still there.
    Middle<T> middle;
    if constexpr (kTraits.stores) {
      if (lane < store_rows && store_step->tile.is_live(lane)) {
        if constexpr (requires { row->label_index; }) {
          previous.label = static_cast<int>(row->label_index.lane(lane));
        }
        middle = {output, classes, streaming};
        store_edges(op, *row, previous, output, middle, classes);
        if (streaming) prefetch_edges<T>(output, sweep.next_output, classes);
      } else if (lane < store_rows) {
        std::memset(output, 0, classes * sizeof(T));
      }
    }

    Sums<Op> sums(op);
    for (std::ptrdiff_t c = 0; c < reduce_end || c < middle.size; c += kStep) {
      if constexpr (kTraits.stores) {
        if (c < middle.size) {
          std::byte* const to = output + (middle.first + c) * sizeof(T);
          store<T>(to, op.output(At{previous, middle.first + c}, *row), streaming);
          if (!streaming) prefetch<kStepBytes>(to, tuning::kPrefetchBytes);
          if constexpr (kTraits.sums == 0) {
            prefetch<kStepBytes>(previous.input[0], c * sizeof(T) + tuning::kPrefetchBytes);
          }
        }
      }
      if (c < reduce_end) {
        accumulate(At{current, c}, sums);
        prefetch<kStepBytes, kFirstInput>(current.input[0], c * sizeof(T) + prefetch_bytes[0]);
        if constexpr (kTraits.inputs > 1) {
          prefetch<kStepBytes>(current.input[1], c * sizeof(T) + prefetch_bytes[1]);
        }
      }
    }
    if (reduce_end < reduce_classes) {
      accumulate_tail<T>(op, reduce->shift, current, reduce_classes, sums);
      prefetch<kStepBytes, kFirstInput>(current.input[0],
                                        reduce_end * sizeof(T) + prefetch_bytes[0]);
    }
    if (hides) {
      std::memset(current.kept + reduce_classes, 0, (classes - reduce_classes) * sizeof(Real));
    }

    for_each_sum(op, [&](int i) SOFTLANE_INLINE_LAMBDA { sweep.sums[i][lane] = sums.sum(i); });
    if constexpr (kTraits.counts) sweep.counts[lane] = sums.count();
  }
}

template <class T, class Op>
[[gnu::noinline]] void run_sweep(const Op& op, Sweep<Op>& sweep) {
  // The half types gain nothing from the split.
  constexpr bool kSplits = Op::kTraits.shifts && std::is_same_v<T, float>;
  specialize_accumulate<kSplits>(op, sweep.reduce != nullptr ? &sweep.reduce->shift : nullptr,
                                 [&](const Op& own, const auto& accumulate) SOFTLANE_INLINE_LAMBDA {
                                   sweep_rows<T>(own, accumulate, sweep);
                                 });
}

}  // namespace softlane::cpu::SOFTLANE_ISA
