// The walk that every op takes over a row, in every tier: load, reduce, finish, store.
//
// `Op` is a row op (core/row_op.h), and `Holder` is where its chunks are held (holders.h).
// `RowValues` moves its per-row arguments and results:
//
//   RowValues::make<Op>(arguments) -> the op
//   RowValues(arguments, part)
//   kIgnoresRows, kReadsLogits
//   is_live()                  whether the row is to be read. If not, its results are zeros
//   inputs()                   for the op's finish()
//   class_values(span)
//   write(row)                 called by one thread for each part
#pragma once

#include "cuda/kernels/accessor.h"
#include "cuda/kernels/holders.h"
#include "cuda/kernels/load_step.h"

namespace softlane::cuda {

/// The classes of a row that one team takes.
struct Part {
  /// If not, the team only keeps the rest of its warp company.
  bool exists;
  std::int64_t row;
  /// The start of the row in input 0.
  const std::byte* logits;
  /// They may reach beyond the row.
  std::int64_t first_class;
  std::int64_t end_class;

  SOFTLANE_INLINE bool has(std::int64_t c) const { return c >= first_class && c < end_class; }
};

template <class Op, class RowValues, class Holder>
class Walk {
  using T = typename Holder::Element;
  using V = Pack<T>;
  using Real = typename V::Real;
  using R = Scalar<Real>;
  using Stats = typename Op::Stats;
  using Shift = core::Shift<R>;
  static constexpr int kInputs = Op::kTraits.inputs;
  static constexpr bool kReduces = Op::kTraits.sums > 0;
  static constexpr bool kWhole = Holder::kHoldsWholeRows;
  static constexpr bool kHasLoadStep = !kWhole && !core::Half<T>;
  static constexpr bool kMasks = kHasLoadStep && Op::kTraits.masks;
  static constexpr bool kCaps = kHasLoadStep && RowValues::kIgnoresRows;
  static constexpr Accuracy kAccuracy = kAccuracyFor<Op, T>;
  using At = Accessor<T, kInputs, kAccuracy>;

 public:
  using Arguments = WalkArguments;
  /// This caps the registers, at 80 or 128. Shared memory has room for three large blocks.
  static constexpr int kBlocksPerMultiprocessor =
      std::is_same_v<Real, double> ? 1 : (RowValues::kIgnoresRows ? 2 : 3);

  SOFTLANE_INLINE static void run(const Arguments& a) {
    Team team(a.geometry.team, kWhole ? 1 : a.geometry.cluster);
    const Op op = RowValues::template make<Op>(a);
    const int parts = kWhole ? 1 : a.geometry.parts;
    // One task for each team: a loop over tasks would hold a quarter more registers.
    const bool exists = a.first_task + team.number() < a.rows * parts;
    const std::int64_t task = exists ? a.first_task + team.number() : 0;
    const std::int64_t part = parts > 1 ? task / a.rows : 0;
    Walk(a, op, team, task - part * a.rows).take(part, exists);
    team.leave();
  }

 private:
  SOFTLANE_INLINE Walk(const Arguments& a, const Op& op, Team& team, std::int64_t row)
      : a_(a), op_(op), team_(team), row_(row), holder_(a.geometry, team) {}

  SOFTLANE_INLINE bool stores() const { return Op::kTraits.stores && a_.output.data != nullptr; }
  SOFTLANE_INLINE bool keeps() const {
    return Op::kTraits.keeps && (kWhole || (kAccuracy == Accuracy::kExact && a_.geometry.keeps));
  }
  SOFTLANE_INLINE std::int64_t chunks() const { return kWhole ? 1 : a_.geometry.chunks; }
  SOFTLANE_INLINE int chunk_size() const { return a_.geometry.chunk_packs * V::kSize; }

  SOFTLANE_INLINE std::byte* start_in(const Matrix& matrix) const {
    return matrix.data + offset_of(matrix.rows, row_);
  }

  SOFTLANE_INLINE void take(std::int64_t part, bool exists) {
    // The cuts between packs suit the output if they can. A skewed load costs less than a store.
    logits_ = start_in(a_.inputs[0]);
    output_ = stores() ? start_in(a_.output) : nullptr;
    const bool by_output = stores() && a_.output.access == Access::kPacks;
    const int skew = misalignment(by_output ? output_ : logits_, kPackBytes) / int{sizeof(T)};
    const int before = by_output || a_.inputs[0].access == Access::kPacks ? skew : 0;
    const std::int64_t part_size = chunks() * chunk_size() * (kWhole ? 1 : a_.geometry.cluster);
    const std::int64_t first_class = part * part_size - before;
    origin_ = first_class + std::int64_t{team_.block()} * chunk_size();

    const RowValues values(a_, {exists, row_, logits_, first_class, first_class + part_size});
    const bool is_live = exists && values.is_live();
    const Steps steps = kWhole ? Steps::kAll : a_.steps;
    auto* const saved = reinterpret_cast<Stats*>(a_.part_statistics) + row_;
    Stats stats{};
    if constexpr (kReduces) {
      stats = steps == Steps::kFinish ? device::load_global<Stats>(saved) : reduce(values, is_live);
      if (steps == Steps::kReduce) {
        if (exists && team_.is_leader()) device::store_global(saved + part * a_.rows, stats);
        return;
      }
    }

    const typename Op::Row row = op_.finish(stats, values.inputs());
    if (exists && team_.is_leader()) values.write(row);
    if constexpr (Op::kTraits.stores) {
      if (!stores()) return;
      // The output may be the logits, and every thread has read the one at the label.
      if (RowValues::kReadsLogits) kWhole ? device::sync_warp() : team_.sync();
      const bool holds_last = kReduces && steps == Steps::kAll;
      // Backwards: the last chunk is still here, and those before it are the likeliest in L2.
      SOFTLANE_NO_UNROLL
      for (std::int64_t chunk = chunks(); chunk-- > 0;) {
        if (!holds_last || chunk + 1 < chunks()) load(chunk, is_live);
        enter(chunk, exists);
        store(values.class_values(holder_.span), stats, row, is_live);
      }
    }
  }

  SOFTLANE_INLINE void enter(std::int64_t chunk, bool has_classes) {
    Span& span = holder_.span;
    span.origin = origin_ + chunk * chunk_size();
    const std::int64_t left = has_classes && a_.classes > 0 ? a_.classes - span.origin : 0;
    span.begin = span.origin < 0 ? static_cast<int>(-span.origin) : 0;
    span.end = left < chunk_size() ? static_cast<int>(left < 0 ? 0 : left) : chunk_size();
  }

  SOFTLANE_INLINE void load(std::int64_t chunk, bool is_live) {
    enter(chunk, is_live);
    if constexpr (kMasks) visible_end_ = holder_.span.end = visible_end(a_, row_, holder_.span);
    Holder::for_each_input([&](int i) SOFTLANE_INLINE_LAMBDA {
      const Matrix& input = a_.inputs[i];
      const Real padding = i == 0 && Op::kTraits.shifts ? -core::infinity<Real>() : 0;
      holder_.load(i, RowMemory<T>(input, i == 0 ? logits_ : start_in(input), holder_.span),
                   padding);
    });
    Holder::await();
    if constexpr (kHasLoadStep) {
      if (a_.load.changes_values) scale_and_mask<kMasks>(a_, row_, holder_);
    }
  }

  /// The part's statistics, kept running from chunk to chunk.
  SOFTLANE_INLINE Stats reduce(const RowValues& values, bool is_live) {
    Stats stats{};
    SOFTLANE_NO_UNROLL
    for (std::int64_t chunk = 0; chunk < chunks(); ++chunk) {
      load(chunk, is_live);
      const Stats next = reduce_chunk(values.class_values(holder_.span));
      if (chunk == 0) {
        stats = next;
      } else {
        stats = op_.merge(stats, next);
      }
    }
    return stats;
  }

  template <class Value, class Join>
  SOFTLANE_INLINE void reduce_team(Value& value, [[maybe_unused]] const Value& nothing, Join join) {
    if constexpr (kWhole) {
      Team::reduce_lanes(value, team_.threads(), join);
    } else {
      team_.reduce(value, nothing, join);
    }
  }

  template <class F>
  SOFTLANE_INLINE void for_each_pack(F&& f) const {
    const auto loop = [&](const Op& op) SOFTLANE_INLINE_LAMBDA {
      holder_.for_each_pack([&](int slot, int position)
                                SOFTLANE_INLINE_LAMBDA { f(op, slot, position); });
    };
    // With a second copy of its loops, a dense loss would spill.
    if constexpr (kInputs == 1) {
      core::specialize(op_, loop);
    } else {
      loop(op_);
    }
  }

  SOFTLANE_INLINE R find_maximum() {
    const R lowest = -core::infinity<R>();
    R max = lowest;
    holder_.for_each_pack([&](int slot, int /*position*/) SOFTLANE_INLINE_LAMBDA {
      max = maximum(max, R(largest_in<T>(holder_.input(0, slot))));
    });
    reduce_team(max, lowest, [](R& x, const R& other) { x = maximum(x, other); });
    return max;
  }

  SOFTLANE_INLINE Stats reduce_chunk(const ClassValues& classes) {
    Shift shift{};
    if constexpr (Op::kTraits.shifts) shift = core::shift_for(find_maximum());
    Sums<Op, Real, kAccuracy> sums;
    for_each_pack([&](const Op& op, int slot, int position) SOFTLANE_INLINE_LAMBDA {
      const At at(holder_, slot, position, classes);
      op.gather(at, shift, sums);
      if (keeps()) holder_.keep(slot, V(at.kept()));
    });
    using Totals = core::Totals<R, Op::kTraits.sums>;
    Totals totals = sums.totals();
    reduce_team(totals, Totals{},
                [&](Totals& x, const Totals& other) { core::add_totals(op_, x, other); });
    return op_.summarize(shift, totals);
  }

  SOFTLANE_INLINE void store(const ClassValues& classes, [[maybe_unused]] const Stats& stats,
                             const typename Op::Row& row, bool is_live) {
    const RowMemory<T> output(a_.output, output_, holder_.span);
    [[maybe_unused]] Shift shift{};
    if constexpr (Op::kTraits.keeps) {
      if (!keeps()) shift = core::shift_for(stats.max);
    }
    for_each_pack([&](const Op& op, int slot, int position) SOFTLANE_INLINE_LAMBDA {
      V result(0);
      if (!RowValues::kIgnoresRows || is_live) {
        const At at(holder_, slot, position, classes);
        if (kMasks && position >= visible_end_) {
          at.keep(typename At::Value(0));
        } else if (keeps()) {
          at.keep(typename At::Value(holder_.kept(slot)));
        } else if constexpr (Op::kTraits.keeps) {
          NoSums none;
          op.gather(at, shift, none);
        }
        result = V(op.output(at, row));
        if (kCaps && scaler<Real>(a_).is_capped()) {
          result = scaler<Real>(a_).through_cap(result, V(at.input(0)));
        }
      }
      holder_.store(output, position, result);
    });
  }

  const Arguments& a_;
  const Op& op_;
  Team& team_;
  std::int64_t row_;
  std::byte* logits_;
  std::byte* output_;
  /// That of this block's first chunk.
  std::int64_t origin_;
  /// Where a causal row's loads have stopped in the chunk at hand.
  int visible_end_ = 0;
  Holder holder_;
};

/// Merges the statistics of each split row's parts into those of its first, in a fixed order.
/// A team is at most a warp, and at most as many threads as there are parts.
template <class Op, class RowValues>
struct JoinParts {
  using Arguments = WalkArguments;
  using Stats = typename Op::Stats;
  static constexpr int kBlocksPerMultiprocessor = 1;

  SOFTLANE_INLINE static void run(const Arguments& a) {
    const Team team(a.geometry.team, 1);
    const Op op = RowValues::template make<Op>(a);
    const auto merge = [&](Stats& stats, const Stats& other) { stats = op.merge(stats, other); };
    const std::int64_t row = a.first_task + team.number();
    const bool exists = row < a.rows;
    auto* const parts = reinterpret_cast<Stats*>(a.part_statistics) + row;
    Stats stats{};
    if (exists) stats = device::load_global<Stats>(parts + team.rank() * a.rows);
    SOFTLANE_NO_UNROLL
    for (int part = team.rank() + team.threads(); exists && part < a.geometry.parts;
         part += team.threads()) {
      merge(stats, device::load_global<Stats>(parts + part * a.rows));
    }
    Team::reduce_lanes(stats, team.threads(), merge);
    if (exists && team.is_leader()) device::store_global(parts, stats);
  }
};

}  // namespace softlane::cuda
