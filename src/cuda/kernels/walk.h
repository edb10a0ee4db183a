// The walk that every op takes over a row, in every tier: load, reduce, finish, store.
//
// `Op` is a row op (core/row_op.h), and `Holder` is where its slices are held (holders.h).
// `RowValues` moves its per-row arguments and results:
//
//   RowValues::make<Op>(arguments) -> the op
//   RowValues(arguments, part)
//   kIgnoresRows
//   is_live()                  whether the row is to be read. If not, its results are zeros
//   inputs()                   for the op's finish(). It may read the logits
//   class_values(span)
//   write(row)                 called by one thread for each Part
//
// Each block reduces its own classes under its own maximum, as an online softmax does. The blocks
// of a cluster then exchange their statistics once. One warp of each block finishes the row.
#pragma once

#include "cuda/kernels/accessor.h"
#include "cuda/kernels/holders.h"
#include "cuda/kernels/load_step.h"

namespace softlane::cuda {

/// The classes of a row that a team takes in one block.
struct Part {
  /// Threads without a row must still join their warp's shuffles.
  bool exists;
  std::int64_t row;
  /// The start of the row in input 0.
  const std::byte* logits;
  /// They may reach beyond the row.
  std::int64_t first_class;
  std::int64_t end_class;

  SOFTLANE_INLINE bool has(std::int64_t c) const { return c >= first_class && c < end_class; }
};

template <class Op, class RowValues, class Holder, Accuracy kAccuracy>
class Walk {
  using T = typename Holder::Element;
  using V = Pack<T>;
  using Real = typename V::Real;
  using R = Scalar<Real, kAccuracy>;
  using Stats = typename Op::Stats;
  using Row = typename Op::Row;
  using Shift = core::Shift<R>;
  static constexpr core::OpTraits kTraits = Op::kTraits;
  static constexpr bool kReduces = kTraits.sums > 0;
  static constexpr bool kWhole = Holder::kHoldsWholeRows;
  static constexpr bool kIsFast = kAccuracy == Accuracy::kFast;
  /// The exact kernels for short rows have no registers to spare for it.
  static constexpr bool kHasLoadStep = kTraits.has_load_step && (!kWhole || kIsFast);
  static constexpr bool kMasks = kHasLoadStep && kTraits.addend == core::Addend::kMask;
  static constexpr bool kCaps = kHasLoadStep && kTraits.has_target;
  /// Whether the loops have a second copy, for rows that need no option and no offset. A dense loss
  /// would spill with one.
  static constexpr bool kHasPlainLoops = kTraits.inputs == 1;
  /// The exact kernel of a half-precision loss gets only calls that have an option, so there that
  /// copy is for smoothing alone.
  static constexpr bool kIsPlainSmoothed = core::Half<T> && !kIsFast;
  static constexpr bool kNeedsManyRegisters =
      kWhole ? kTraits.has_target || kHasLoadStep : kTraits.has_target && kReduces;
  using At = Accessor<T, kTraits.inputs, kAccuracy, !kWhole>;

 public:
  using Arguments = WalkArguments;
  /// This caps the registers, at 80 or 128. Shared memory has room for three large blocks.
  static constexpr int kBlocksPerMultiprocessor =
      std::is_same_v<Real, double> ? 1 : (kNeedsManyRegisters ? 2 : 3);

  SOFTLANE_INLINE static void run(const Arguments& a) {
    // In here, because nvcc hides the bodies of the op's functions from the host's compiler.
    static_assert(core::RowOp<Op, Scalar<Real, kAccuracy>>);
    Team team(a.geometry.team, kWhole || !kReduces ? 1 : a.geometry.cluster, kWhole);
    if (team.is_cluster()) team.open_mailboxes(a.geometry, 1);
    const Op op = RowValues::template make<Op>(a);
    const int parts = kWhole ? 1 : a.geometry.parts;
    // One task for each team: a loop over tasks would hold a quarter more registers.
    const bool exists = a.first_task + team.number() < a.rows * parts;
    const std::int64_t task = exists ? a.first_task + team.number() : 0;
    const std::int64_t part = parts > 1 ? task / a.rows : 0;
    Walk(a, op, team, task - part * a.rows).take(part, exists);
  }

 private:
  /// What the store step needs of a finished row.
  struct Finished {
    Row row;
    R max;
  };

  /// What a loop over packs has to know. See for_each_pack().
  struct Loop {
    const Op& op;
    bool is_plain;
    bool is_staged;
    /// Whether logits that are not staged have a scale.
    bool is_scaled;

    SOFTLANE_INLINE Shift adapt(Shift shift) const {
      if (is_plain) shift.has_offset = false;
      return shift;
    }
  };

  SOFTLANE_INLINE Walk(const Arguments& a, const Op& op, Team& team, std::int64_t row)
      : a_(a), op_(op), team_(team), row_(row), holder_(a.geometry, team) {}

  SOFTLANE_INLINE bool stores() const { return kTraits.stores && a_.has_output; }
  SOFTLANE_INLINE bool is_staged() const { return kHasLoadStep && a_.geometry.is_staged; }
  SOFTLANE_INLINE bool is_scaled() const { return kHasLoadStep && a_.load.changes_values; }
  /// Whether staged logits have a cap.
  SOFTLANE_INLINE bool is_capped() const { return kCaps && scaler<Real>(a_).is_capped(); }
  /// The gradient of a cap needs the staged logits, which kept values would replace.
  SOFTLANE_INLINE bool keeps(bool is_staged) const {
    return kTraits.keeps && (kWhole ? !(kCaps && is_staged) : !kIsFast && a_.geometry.keeps);
  }
  SOFTLANE_INLINE Steps steps() const { return kWhole || !kReduces ? Steps::kAll : a_.steps; }
  SOFTLANE_INLINE int slices() const { return kWhole ? 1 : a_.geometry.slices; }
  SOFTLANE_INLINE int slice_size() const { return a_.geometry.slice_packs * V::kSize; }

  SOFTLANE_INLINE std::byte* start_in(const Matrix& matrix) const {
    return matrix.data + offset_of(matrix.rows, row_);
  }

  SOFTLANE_INLINE void take(std::int64_t part, bool exists) {
    logits_ = start_in(a_.inputs[0]);
    output_ = stores() ? start_in(a_.output) : nullptr;
    const int before = elements_before<T>(a_, logits_, output_, stores());
    // A row is either split into parts or spread over a cluster, so one of these numbers is 0.
    const std::int64_t part_size = std::int64_t{slices()} * slice_size();
    origin_ = (part + team_.block()) * part_size - before;

    const RowValues values(a_, {exists, row_, logits_, origin_, origin_ + part_size});
    const bool is_live = exists && values.is_live();
    auto* const saved = reinterpret_cast<Stats*>(a_.part_statistics) + row_;
    const int last = slices() - 1;
    Stats stats{};
    if constexpr (kReduces) {
      stats =
          steps() == Steps::kFinish ? device::load_global<Stats>(saved) : reduce(values, is_live);
      if (steps() == Steps::kReduce) {
        if (exists && team_.is_leader()) device::store_global(saved + part * a_.rows, stats);
        return;
      }
    } else {
      // These loads are in flight while the row is finished.
      fetch(last, is_live);
    }

    if (team_.is_cluster()) Team::await_open_mailboxes();
    Finished finished;
    if (team_.is_first_warp()) finished = finish(stats, values, exists);
    if constexpr (kTraits.stores) {
      if (!stores()) return;
      // This also keeps the gradient from replacing the label's logit before that has been read.
      team_.broadcast(finished);
      // Backwards: the last slice is still here, and those before it are the likeliest in L2.
      SOFTLANE_NO_UNROLL
      for (int slice = last; slice >= 0; --slice) {
        const bool is_fetched = slice == last && steps() == Steps::kAll;
        if (!is_fetched) fetch(slice, is_live);
        if (!is_fetched || !kReduces) receive();
        enter(slice, exists);
        store(values.class_values(holder_.span), finished, is_live);
      }
    }
  }

  SOFTLANE_INLINE void enter(int slice, bool has_classes) {
    holder_.span = Span::of_slice(origin_ + std::int64_t{slice} * slice_size(), slice_size(),
                                  has_classes ? a_.classes : 0);
  }

  /// What input `i` has outside the row.
  SOFTLANE_INLINE static Real padding(int i) {
    return i == 0 && kTraits.shifts ? -core::infinity<Real>() : 0;
  }

  /// Starts a slice's loads.
  SOFTLANE_INLINE void fetch(int slice, bool is_live) {
    enter(slice, is_live);
    if constexpr (kMasks) visible_end_ = holder_.span.end = visible_end(a_, row_, holder_.span);
    Holder::for_each_input([&](int i) SOFTLANE_INLINE_LAMBDA {
      const Matrix& input = a_.inputs[i];
      holder_.load(i, RowMemory<T>(input, i == 0 ? logits_ : start_in(input), holder_.span),
                   padding(i));
    });
  }

  /// Waits for those loads, and stages the logits if the load step needs that. Returns the largest
  /// of this thread's staged logits.
  SOFTLANE_INLINE Real receive() {
    if constexpr (kHasLoadStep) {
      if (is_staged()) return stage_logits<Op>(a_, row_, team_, padding(0), holder_);
    }
    Holder::await();
    return 0;
  }

  /// A pack of input 0, after the load step.
  SOFTLANE_INLINE V logits(const Loop& loop, int slot) const {
    if constexpr (kHasLoadStep && core::Half<T>) {
      if (loop.is_staged) return holder_.kept(slot);
      const V x = decode<T>(holder_.input(0, slot));
      return loop.is_scaled ? x * V(scaler<Real>(a_).factor()) : x;
    } else {
      // Floats and doubles are staged in place.
      return decode<T>(holder_.input(0, slot));
    }
  }

  /// The largest of this thread's logits, if they are not staged.
  SOFTLANE_INLINE Real largest_logit() const {
    RunningMaximum<T> max;
    holder_.for_each_pack([&](int slot, int /*position*/)
                              SOFTLANE_INLINE_LAMBDA { max.add(holder_.input(0, slot)); });
    return is_scaled() ? max.value() * scaler<Real>(a_).factor() : max.value();
  }

  /// Calls `f(loop, slot, position)` for this thread's packs. `is_plain` says whether the row is
  /// read and has no offset. If the op has no options either, it gets a copy of the loop in which
  /// all of that is constant.
  template <class F>
  SOFTLANE_INLINE void for_each_pack([[maybe_unused]] bool is_plain, F&& f) const {
    const auto run = [&](const Loop& loop) SOFTLANE_INLINE_LAMBDA {
      holder_.for_each_pack([&](int slot, int position)
                                SOFTLANE_INLINE_LAMBDA { f(loop, slot, position); });
    };
    if constexpr (kHasPlainLoops) {
      Op plain = op_;
      if constexpr (kTraits.has_target) {
        if (kIsPlainSmoothed) plain.settings.smoothed = !plain.settings.smoothed;
        is_plain = is_plain && plain.is_plain();
        plain.make_plain();
        plain.settings.smoothed = kIsPlainSmoothed;
      }
      if (is_plain) [[likely]] {
        if constexpr (kHasLoadStep && core::Half<T>) {
          if (is_staged()) return run({plain, true, true, false});
          if (!kWhole && !is_scaled()) return run({plain, true, false, false});
          return run({plain, true, false, is_scaled()});
        } else {
          return run({plain, true, is_staged(), false});
        }
      }
    }
    run({op_, false, is_staged(), is_scaled()});
  }

  /// The statistics of this block's part, kept running from slice to slice by its first warp.
  SOFTLANE_INLINE Stats reduce(const RowValues& values, bool is_live) {
    Stats stats{};
    SOFTLANE_NO_UNROLL
    for (int slice = 0; slice < slices(); ++slice) {
      fetch(slice, is_live);
      const Real staged_max = receive();
      Shift shift{};
      bool may_hold_maximum = true;
      if constexpr (kTraits.shifts) {
        const R own(is_staged() ? staged_max : largest_logit());
        R max = own;
        team_.template reduce<true>(max, [](R& x, const R& other) { x = maximum(x, other); });
        shift = core::shift_for(max);
        // In a team within a warp, some lane always does.
        may_hold_maximum = kWhole || !all_of(less(own, max));
      }
      const auto totals = add_up(shift, values.class_values(holder_.span), may_hold_maximum);
      if (!team_.is_first_warp()) continue;
      const Stats next = op_.summarize(shift, totals);
      if (slice == 0) {
        stats = next;
      } else {
        stats = op_.merge(stats, next);
      }
    }
    return stats;
  }

  SOFTLANE_INLINE auto add_up(const Shift& shift, const ClassValues& classes,
                              bool may_hold_maximum) {
    using OwnSums = Sums<Op, Real, kAccuracy>;
    OwnSums sums;
    for_each_pack(
        !shift.has_offset, [&](const Loop& loop, int slot, int position) SOFTLANE_INLINE_LAMBDA {
          const At at(logits(loop, slot), holder_, slot, position, classes, may_hold_maximum);
          loop.op.accumulate(at, loop.adapt(shift), sums);
          if (keeps(loop.is_staged)) holder_.keep(slot, V(at.kept()));
        });
    sums.drop_seed();
    team_.reduce(sums, [&](OwnSums& x, const OwnSums& other) { x.join(op_, other); });
    return sums.totals();
  }

  /// For the first warp. `own` covers this block's part, or for a split row all of it.
  SOFTLANE_INLINE Finished finish(const Stats& own, const RowValues& values, bool exists) const {
    const auto inputs = values.inputs();
    Stats stats = own;
    if (team_.is_cluster()) {
      team_.reduce_blocks(a_.geometry, stats,
                          [&](Stats& x, const Stats& other) { x = op_.merge(x, other); });
    }
    Finished finished{op_.finish(stats, inputs), R(0)};
    if (exists && team_.rank() == 0) values.write(finished.row);
    if constexpr (kTraits.keeps) {
      finished.max = stats.max;
      // What this block has kept is under its own maximum. The accessors know where the label is.
      if (team_.is_cluster() && keeps(is_staged())) {
        finished.row = op_.rescale_for_block(finished.row, stats.max, own.max, 0);
      }
    }
    return finished;
  }

  SOFTLANE_INLINE void store(const ClassValues& classes, const Finished& finished, bool is_live) {
    constexpr bool kRowHasShift = requires { finished.row.shift; };
    const RowMemory<T> output(a_.output, output_, holder_.span);
    Shift shift{};
    if constexpr (kRowHasShift) {
      shift = finished.row.shift;
    } else if constexpr (kTraits.keeps) {
      if (!keeps(is_staged())) shift = core::shift_for(finished.max);
    }
    const bool is_ignored = RowValues::kIgnoresRows && !is_live;
    const auto store_pack = [&](const Loop& loop, int slot, int position) SOFTLANE_INLINE_LAMBDA {
      V result(0);
      if (loop.is_plain || !is_ignored) {
        const At at(logits(loop, slot), holder_, slot, position, classes, true);
        if (kMasks && position >= visible_end_) {
          at.keep(typename At::Value(0));
        } else if (keeps(loop.is_staged)) {
          at.keep(typename At::Value(holder_.kept(slot)));
        } else if constexpr (kTraits.keeps) {
          NoSums none;
          loop.op.accumulate(at, loop.adapt(shift), none);
        }
        Row row = finished.row;
        if constexpr (kRowHasShift) row.shift = loop.adapt(shift);
        result = V(loop.op.output(at, row));
        if (loop.is_staged && is_capped())
          result = scaler<Real>(a_).through_cap(result, V(at.input(0)));
      }
      holder_.store(output, position, result);
    };
    for_each_pack(!shift.has_offset && !is_ignored, store_pack);
  }

  const Arguments& a_;
  const Op& op_;
  Team& team_;
  std::int64_t row_;
  std::byte* logits_;
  std::byte* output_;
  /// That of this block's first slice.
  std::int64_t origin_;
  /// Where a causal row's loads have stopped in the slice at hand.
  int visible_end_ = 0;
  Holder holder_;
};

}  // namespace softlane::cuda
