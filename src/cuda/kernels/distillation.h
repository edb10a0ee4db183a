// The distillation loss on a GPU. A team holds a pair of rows on the chip, and takes them through
// the passes of core/distillation.h there. Sums are joined in a fixed tree.
//
// Each block finds the normalisers of its own classes under its own maxima, so a cluster makes one
// exchange for them and one for the divergence.
#pragma once

#include "core/distillation.h"
#include "cuda/kernels/fast_math.h"
#include "cuda/kernels/held_row.h"

namespace softlane::cuda {

template <class T, Accuracy kAccuracy>
class DistillationPair {
  using Arguments = DistillationArguments;
  static constexpr int kStudent = Arguments::kStudent;
  static constexpr int kTeacher = Arguments::kTeacher;

 public:
  using V = Pack<T, kAccuracy>;
  using Real = typename V::Real;
  using Rows = core::OneRow<V>;

  /// A team whose row is not live goes through every step, but has no classes.
  SOFTLANE_INLINE DistillationPair(const Arguments& a, Team& team, std::int64_t row, bool is_live)
      : a_(a), team_(team), row_(a, team, row), is_live_(is_live) {}

  SOFTLANE_INLINE HeldRow<T, 2>& held() { return row_; }
  SOFTLANE_INLINE bool leads() const { return team_.is_first_warp(); }
  SOFTLANE_INLINE bool is_capped() const { return a_.is_capped; }
  /// The dominant class is stored again, from logits that must not have been overwritten.
  SOFTLANE_INLINE bool can_store_early() const { return row_.slices() == 1; }

  SOFTLANE_INLINE V through_cap(const V& gradient, const V& student) const {
    const core::Scaler<Real>& own = scaler(kStudent);
    return is_capped() && own.is_capped() ? own.through_cap(gradient, student) : gradient;
  }

  template <class Value>
  SOFTLANE_INLINE void share(Value& value) {
    team_.broadcast(value);
  }

  SOFTLANE_INLINE void normalize(core::DistillationSummary& row) {
    struct Both {
      core::Normalizer student;
      core::Normalizer teacher;
    } both;
    const auto join = [](Both& x, const Both& other) SOFTLANE_INLINE_LAMBDA {
      x = {core::merged(x.student, other.student), core::merged(x.teacher, other.teacher)};
    };
    SOFTLANE_NO_UNROLL
    for (int slice = 0; slice < row_.slices(); ++slice) {
      row_.hold(slice, is_live_);
      core::find_normalizers(*this, a_.settings.has_entropy, row);
      if (slice == 0) {
        both = {row.student, row.teacher};
      } else if (leads()) {
        join(both, {row.student, row.teacher});
      }
    }
    if (team_.is_cluster() && leads()) team_.reduce_blocks(a_.geometry, both, join);
    row.student = both.student;
    row.teacher = both.teacher;
  }

  SOFTLANE_INLINE core::Sums<2> maxima() {
    using Two = LanesOf<Real, kAccuracy, 0, 1>;
    Two both = -core::infinity<Two>();
    if (is_capped()) {
      holder().for_each_pack([&](int slot, int position) SOFTLANE_INLINE_LAMBDA {
        both = Two::of(largest_of(both.lane[0], logits(kStudent, slot, position)),
                       largest_of(both.lane[1], logits(kTeacher, slot, position)));
      });
    } else {
      RunningMaximum<T> student;
      RunningMaximum<T> teacher;
      holder().for_each_pack([&](int slot, int /*position*/) SOFTLANE_INLINE_LAMBDA {
        student.add(holder().input(kStudent, slot));
        teacher.add(holder().input(kTeacher, slot));
      });
      both = Two::of(student.value() * scaler(kStudent).factor(),
                     teacher.value() * scaler(kTeacher).factor());
    }
    team_.template reduce<true>(both, [](Two& x, const Two& other) { x = maximum(x, other); });
    return {{both.lane[0], both.lane[1]}};
  }

  template <int N, class F>
  SOFTLANE_INLINE core::Sums<N> sum(bool has_offset, const F& f) {
    core::Sums<N> sums{};
    add_up(has_offset, sums,
           [&](const V& s, const V& t, V(&terms)[N], int /*slot*/, int /*position*/)
               SOFTLANE_INLINE_LAMBDA { f(s, t, terms); });
    team_.reduce(sums, Add<N>());
    return sums;
  }

  template <int N, class F>
  SOFTLANE_INLINE core::Sums<N> sum_and_keep(bool has_offset, const F& f) {
    has_kept_ = a_.geometry.keeps;
    return sum_over_row<N>(has_offset, f,
                           [&](const RowMemory<T>& /*output*/, const V& kept, int slot,
                               int /*position*/) SOFTLANE_INLINE_LAMBDA {
                             if (has_kept_) holder().keep(slot, Pack<T>(kept));
                           });
  }

  template <int N, class F>
  SOFTLANE_INLINE core::Sums<N> sum_and_store(bool has_offset, bool stores, const F& f) {
    return sum_over_row<N>(has_offset, f,
                           [&](const RowMemory<T>& output, const V& gradient, int /*slot*/,
                               int position) SOFTLANE_INLINE_LAMBDA {
                             if (stores) holder().store(output, position, Pack<T>(gradient));
                           });
  }

  template <class G, class F>
  SOFTLANE_INLINE void store(Real least, const G& g, const F& f) {
    if (least == core::infinity<Real>()) return;
    SOFTLANE_NO_UNROLL
    for (int slice = 0; slice < row_.slices(); ++slice) {
      row_.hold(slice, is_live_);
      const RowMemory<T> output = row_.output();
      holder().for_each_pack([&](int slot, int position) SOFTLANE_INLINE_LAMBDA {
        const Real largest = largest_in<T>(holder().input(kStudent, slot));
        if (!is_capped() && largest * scaler(kStudent).factor() < least) return;
        const V s = logits(kStudent, slot, position);
        const V kept = has_kept_ ? V(holder().kept(slot)) : f(s, logits(kTeacher, slot, position));
        holder().store(output, position, Pack<T>(g(s, kept)));
      });
    }
  }

 private:
  template <int N>
  struct Add {
    SOFTLANE_INLINE void operator()(core::Sums<N>& x, const core::Sums<N>& other) const {
      SOFTLANE_UNROLL
      for (int k = 0; k < N; ++k) x.of[k] += other.of[k];
    }
  };

  SOFTLANE_INLINE const auto& holder() const { return row_.holder(); }

  SOFTLANE_INLINE const core::Scaler<Real>& scaler(int side) const {
    if constexpr (std::is_same_v<Real, double>) {
      return a_.double_scalers[side];
    } else {
      return a_.float_scalers[side];
    }
  }

  SOFTLANE_INLINE V stored(int side, int slot) const {
    return V(decode<T>(holder().input(side, slot)));
  }

  /// After the cap and the scale.
  SOFTLANE_INLINE V logits(int side, int slot, int position) const {
    if (!is_capped()) return stored(side, slot) * V(scaler(side).factor());
    const V x = scaler(side)(stored(side, slot));
    const Span& span = holder().span;
    if (span.has_all(position, V::kSize)) return x;
    return V::generate(
        [&](int i) { return span.has(position + i) ? x.lane[i] : -core::infinity<Real>(); });
  }

  /// Adds this thread's terms in the slice at hand to `sums`.
  template <int N, class F>
  SOFTLANE_INLINE void add_up(bool has_offset, core::Sums<N>& sums, const F& f) const {
    // Fast terms need no compensation, as a thread has few packs in a slice.
    constexpr bool kIsFast = kAccuracy == Accuracy::kFast;
    std::conditional_t<kIsFast, Real, core::DoubleWord<Real>> own[N] = {};
    const auto loop = [&](auto&& load) SOFTLANE_INLINE_LAMBDA {
      holder().for_each_pack([&](int slot, int position) SOFTLANE_INLINE_LAMBDA {
        V terms[N];
        f(load(kStudent, slot, position), load(kTeacher, slot, position), terms, slot, position);
        SOFTLANE_UNROLL
        for (int k = 0; k < N; ++k) own[k] = own[k] + sum_of_lanes(terms[k]);
      });
    };
    const bool is_plain = kIsFast && !has_offset && !is_capped();
    if (is_plain && scaler(kStudent).factor() == 1 && scaler(kTeacher).factor() == 1) {
      loop([&](int side, int slot, int /*position*/)
               SOFTLANE_INLINE_LAMBDA { return stored(side, slot); });
    } else if (is_plain) {
      loop([&](int side, int slot, int /*position*/)
               SOFTLANE_INLINE_LAMBDA { return stored(side, slot) * V(scaler(side).factor()); });
    } else {
      loop([&](int side, int slot, int position)
               SOFTLANE_INLINE_LAMBDA { return logits(side, slot, position); });
    }
    SOFTLANE_UNROLL
    for (int k = 0; k < N; ++k) {
      if constexpr (kIsFast) {
        sums.of[k] += own[k];
      } else {
        sums.of[k] += core::rounded(core::DoubleWord<double>{own[k].hi, own[k].lo});
      }
    }
  }

  /// `use(output, value, slot, position)` takes what `f` returns.
  template <int N, class F, class Use>
  SOFTLANE_INLINE core::Sums<N> sum_over_row(bool has_offset, const F& f, const Use& use) {
    core::Sums<N> sums{};
    // Backwards: the last slice is still here, and those before it are the likeliest in L2.
    SOFTLANE_NO_UNROLL
    for (int slice = row_.slices() - 1; slice >= 0; --slice) {
      row_.hold(slice, is_live_);
      const RowMemory<T> output = row_.output();
      add_up(has_offset, sums,
             [&](const V& s, const V& t, V(&terms)[N], int slot, int position)
                 SOFTLANE_INLINE_LAMBDA { use(output, f(s, t, terms), slot, position); });
    }
    team_.reduce(sums, Add<N>());
    if (team_.is_cluster() && leads()) team_.reduce_blocks(a_.geometry, sums, Add<N>());
    return sums;
  }

  const Arguments& a_;
  Team& team_;
  HeldRow<T, 2> row_;
  bool is_live_;
  bool has_kept_ = false;
};

/// With kIsForward, it has code only for the forward KL.
template <class T, bool kIsForward>
struct Distill {
  using Arguments = DistillationArguments;
  static constexpr int kBlocksPerMultiprocessor = kIsForward && !std::is_same_v<T, double> ? 2 : 1;

  SOFTLANE_INLINE static void run(const Arguments& a) {
    Team team(a.geometry.team, a.geometry.cluster);
    if (team.is_cluster()) team.open_mailboxes(a.geometry, 2);
    const bool exists = a.first_task + team.number() < a.rows;
    const std::int64_t row = exists ? a.first_task + team.number() : 0;
    const Norm norm = read(a.norm);
    const double weight = norm.divisor.hi == 0 ? 0 : value_or(a.sample_weight, row, 1);
    const bool is_live = exists && weight != 0;
    DistillationPair<T, kIsForward && core::Half<T> ? Accuracy::kFast : Accuracy::kExact> pair(
        a, team, row, is_live);
    pair.held().hold(0, is_live);
    if (team.is_cluster()) Team::await_open_mailboxes();

    const auto summary_of = [&](std::int64_t shard) {
      const std::byte* const from = a.summaries + (shard * a.rows + row) * sizeof(Summary);
      const auto at = [&](int i) { return device::load_global<double>(from + 8 * i); };
      return Summary{{at(0), at(1), at(2)}, {at(3), at(4), at(5)}, at(6), at(7), at(8), at(9)};
    };
    core::DistillationSettings settings = a.settings;
    if (kIsForward) settings.beta = 0;
    const double upstream = value_or(a.grad_output, row, a.scalar_grad_output);
    const core::DistilledRow result = core::distill(
        pair, settings, [&] { return core::joined(settings, summary_of); }, a.has_output,
        upstream * weight * norm.inverse.hi);
    if (exists && !is_live && a.has_output) pair.held().fill_output(0);
    if (exists && team.is_leader()) write(a, row, weight, is_live ? result : core::DistilledRow{});
  }

 private:
  using Summary = core::DistillationSummary;

  SOFTLANE_INLINE static double value_or(const Line& line, std::int64_t row, double otherwise) {
    return line.data != nullptr ? read<double>(line, row) : otherwise;
  }

  SOFTLANE_INLINE static void write(const Arguments& a, std::int64_t row, double weight,
                                    const core::DistilledRow& result) {
    const double loss = weight * result.loss;
    write_if_wanted(a.row_loss, row, loss);
    write_if_wanted(a.entropy, row, result.entropy);
    if (a.row_losses != nullptr) {
      // A loss that is not finite goes in both parts: see LossSum::add_loss.
      const core::DoubleWord<double> both{loss, core::is_finite(loss) ? 0 : loss};
      device::store_global(a.row_losses + row * sizeof(both), both);
    }
    if (a.summary == nullptr) return;
    const Summary& s = result.summary;
    const double values[] = {s.student.max, s.student.sum, s.student.gap, s.teacher.max,
                             s.teacher.sum, s.teacher.gap, s.of_student,  s.of_teacher,
                             s.rest,        s.rest_slope};
    SOFTLANE_UNROLL
    for (int i = 0; i < 10; ++i)
      device::store_global(a.summary + row * sizeof(s) + 8 * i, values[i]);
  }
};

}  // namespace softlane::cuda
