// Sampling on a GPU. A block takes a row, and reads it several times, after the first from L2.
//
// Every search narrows a range by a factor of eight in each pass: a range of values to find a
// threshold, and a range of classes to draw. Sums are joined in a fixed tree, without atomics, and
// all threads get the same bits, so they take the same branches.
#pragma once

#include "core/selection.h"
#include "cuda/kernels/labels.h"
#include "cuda/kernels/team.h"

namespace softlane::cuda {

template <class Real>
class SelectionRow {
  using V = Scalar<Real, Accuracy::kExact>;
  using DoubleWord = core::DoubleWord<double>;
  static constexpr int kParts = 8;

 public:
  SOFTLANE_INLINE SelectionRow(const SelectionArguments& a, Team& team, std::int64_t row)
      : a_(a), team_(team), data_(start_of(a.logits, row)) {}

  SOFTLANE_INLINE Real logit(std::int64_t c) const { return element_of<Real>(a_.logits, data_, c); }

  /// Calls `f(c, logit)` for this thread's classes in [first, end).
  template <class F>
  SOFTLANE_INLINE void for_each(std::int64_t first, std::int64_t end, F&& f) const {
    for (std::int64_t c = first + team_.rank(); c < end; c += team_.threads()) f(c, logit(c));
  }

  /// Finds the maximum. Returns false for a bad row.
  SOFTLANE_INLINE bool survey(double temperature) {
    Real max = -core::infinity<Real>();
    for_each(0, a_.classes, [&](std::int64_t /*c*/, Real x) { max = device::maximum(max, x); });
    team_.template reduce<true>(max, [](Real& x, Real other) { x = device::maximum(x, other); });
    max_ = max;
    tempered_ = {max, temperature > 0 ? temperature : 1};
    const core::DoubleWord<V> peak = tempered_.peak();
    peak_ = core::two_sum(double{peak.hi.lane[0]}, double{peak.lo.lane[0]});
    return core::is_finite(max);
  }

  SOFTLANE_INLINE Real max() const { return max_; }

  SOFTLANE_INLINE Real kth_largest(std::int64_t k) {
    return search(-core::infinity<Real>(), static_cast<double>(k), false);
  }

  SOFTLANE_INLINE Real threshold_for(double mass, Real lowest) {
    return search(lowest, mass * peak_.hi, true);
  }

  SOFTLANE_INLINE core::KeptMass weigh(Real threshold) {
    struct Mass {
      DoubleWord below;
      double maxima;
    } mass{};
    for_each(0, a_.classes, [&](std::int64_t /*c*/, Real x) {
      if (x == max_) {
        mass.maxima += 1;
      } else if (x >= threshold) {
        mass.below = mass.below + term(x);
      }
    });
    team_.template reduce<true>(mass, [](Mass& x, const Mass& other) {
      x = {x.below + other.below, x.maxima + other.maxima};
    });
    return {core::normalized(core::normalized(mass.below) / peak_ + (mass.maxima - 1))};
  }

  /// Draws among the logits from the threshold up.
  SOFTLANE_INLINE std::int64_t draw(Real threshold, double uniform) {
    return descend([&](Real x) { return x >= threshold ? term(x) : 0; },
                   [&](const Parts& masses) {
                     return core::choose_part(uniform, kParts,
                                              [&](std::int64_t i) { return masses.at(i); });
                   });
  }

  /// The class of the n-th logit that equals `value`, counted from 0.
  SOFTLANE_INLINE std::int64_t find_tie(Real value, std::int64_t n) {
    auto left = static_cast<double>(n);
    return descend([&](Real x) { return x == value ? 1.0 : 0.0; },
                   [&](const Parts& counts) {
                     int part = 0;
                     for (; part < kParts - 1 && left >= counts.at(part); ++part)
                       left -= counts.at(part);
                     return part;
                   });
  }

  SOFTLANE_INLINE double log_prob(Real x, double log_sum) const {
    return tempered_.log_prob(x, log_sum);
  }

 private:
  /// A run-time index into the array itself would put it in local memory.
  struct Parts {
    double sum[kParts];

    SOFTLANE_INLINE double at(std::int64_t i) const {
      double value = 0;
      SOFTLANE_UNROLL
      for (int k = 0; k < kParts; ++k) value = k == i ? sum[k] : value;
      return value;
    }
    SOFTLANE_INLINE void add(std::int64_t i, double value) {
      SOFTLANE_UNROLL
      for (int k = 0; k < kParts; ++k) sum[k] += k == i ? value : 0;
    }
  };

  SOFTLANE_INLINE double term(Real x) const { return tempered_.term(V(x)).lane[0]; }

  SOFTLANE_INLINE void join(Parts& parts) {
    team_.template reduce<true>(parts, [](Parts& x, const Parts& other) {
      SOFTLANE_UNROLL
      for (int k = 0; k < kParts; ++k) x.sum[k] += other.sum[k];
    });
  }

  /// The least power of two by which `span` may be divided to give under kParts.
  SOFTLANE_INLINE static int shift_for(std::uint64_t span) {
    int shift = 0;
    while (span >> shift >= kParts) ++shift;
    return shift;
  }

  /// The largest logit from which up the logits weigh at least `goal`, or else the least one that
  /// is not below `lowest`.
  SOFTLANE_INLINE Real search(Real lowest, double goal, bool by_mass) {
    // Places count the numbers from the maximum down. Those of halves end in many zeros.
    const DType dtype = a_.logits.first.dtype;
    const int digits =
        dtype == DType::kBFloat16 ? 8 : (dtype == DType::kFloat16 ? 11 : 8 * int{sizeof(Real)});
    const int unused = digits < 16 ? std::numeric_limits<Real>::digits - digits : 0;
    const auto top = static_cast<std::uint64_t>(core::key_of(max_));
    const auto place_of = [&](Real x) {
      return (top - static_cast<std::uint64_t>(core::key_of(x))) >> unused;
    };
    std::uint64_t first = 0;
    for (std::uint64_t span = place_of(lowest); span > 0;) {
      const int shift = shift_for(span);
      Parts parts{};
      for_each(0, a_.classes, [&](std::int64_t /*c*/, Real x) {
        const std::uint64_t place = place_of(x) - first;
        if (place <= span && x >= lowest) parts.add(place >> shift, by_mass ? term(x) : 1);
      });
      join(parts);
      int chosen = 0;
      double before = 0;
      double seen = 0;
      SOFTLANE_UNROLL
      for (int k = 0; k < kParts; ++k) {
        if (parts.sum[k] > 0 && seen < goal) {
          chosen = k;
          before = seen;
        }
        seen += parts.sum[k];
      }
      goal -= before;
      first += static_cast<std::uint64_t>(chosen) << shift;
      span = (std::uint64_t{1} << shift) - 1;
    }
    return core::number_of<Real>(static_cast<std::int64_t>(top - (first << unused)));
  }

  /// Narrows the classes down to one. `choose(parts)` says which eighth of them to go on with.
  template <class Weight, class Choose>
  SOFTLANE_INLINE std::int64_t descend(Weight&& weight, Choose&& choose) {
    std::int64_t first = 0;
    for (std::int64_t end = a_.classes; end - first > 1;) {
      const int shift = shift_for(end - first - 1);
      Parts parts{};
      for_each(first, end,
               [&](std::int64_t c, Real x) { parts.add((c - first) >> shift, weight(x)); });
      join(parts);
      first += std::int64_t{choose(parts)} << shift;
      end = first + (std::int64_t{1} << shift) < end ? first + (std::int64_t{1} << shift) : end;
    }
    return first < a_.classes ? first : a_.classes - 1;
  }

  const SelectionArguments& a_;
  Team& team_;
  const std::byte* data_;
  Real max_;
  core::Tempered<V> tempered_;
  DoubleWord peak_;
};

template <class Real>
struct Select {
  using Arguments = SelectionArguments;
  using Row = SelectionRow<Real>;
  static constexpr int kBlocksPerMultiprocessor = 1;

  SOFTLANE_INLINE static void run(const Arguments& a) {
    Team team(device::block_threads(), 1);
    SOFTLANE_NO_UNROLL
    for (std::int64_t row = device::block_index(); row < a.rows; row += device::grid_blocks()) {
      take_row(a, team, row);
    }
  }

 private:
  SOFTLANE_INLINE static void write_value(const Arguments& a, std::int64_t row, std::int64_t i,
                                          Real value) {
    if (a.values.first.data == nullptr) return;
    store_real(start_of(a.values, row) + i * a.values.stride, a.values.first.dtype, value);
  }

  SOFTLANE_INLINE static void write_pick(const Arguments& a, std::int64_t row, std::int64_t i,
                                         std::int64_t token, double logprob) {
    // As a double, which may lie anywhere and keeps its bits.
    store_real(start_of(a.tokens, row) + i * a.tokens.stride, DType::kFloat64,
               core::bits_as<double>(token));
    write_value(a, row, i, static_cast<Real>(logprob));
  }

  SOFTLANE_INLINE static void take_row(const Arguments& a, Team& team, std::int64_t index) {
    const core::Filters filters{option(a.temperature, index), option(a.top_k, index),
                                option(a.top_p, index), option(a.min_p, index)};
    core::FoundFault found = core::fault_of(filters, a.kind);
    if (found.fault == core::RowFault::kNone && a.earlier_faults != nullptr) {
      found = device::load_global<core::FoundFault>(a.earlier_faults + index);
    }
    Row row(a, team, index);
    if (found.fault == core::RowFault::kNone && !row.survey(filters.temperature)) {
      found.fault = core::RowFault::kLogits;
    }
    if (found.fault != core::RowFault::kNone) return refuse(a, team, index, found);
    if (core::is_top(a.kind)) return write_best(a, team, row, index);
    if (filters.temperature == 0) {
      const std::int64_t token = row.find_tie(row.max(), 0);
      if (team.rank() == 0) write_pick(a, index, 0, token, 0);
      return;
    }
    const Real threshold = core::find_threshold(row, filters, a.min_keep, a.classes);
    if (a.kind == core::SelectionKind::kFilter) {
      return row.for_each(0, a.classes, [&](std::int64_t c, Real x) {
        write_value(
            a, index, c,
            x < threshold ? -core::infinity<Real>() : x / static_cast<Real>(filters.temperature));
      });
    }
    const std::int64_t token =
        row.draw(threshold, core::uniform_for(option(a.seed, index), option(a.offset, index),
                                              a.shares_seed ? index : 0));
    const double log_sum =
        a.values.first.data != nullptr ? core::log_sum_of(row.weigh(threshold)) : 0;
    if (team.rank() == 0) write_pick(a, index, 0, token, row.log_prob(row.logit(token), log_sum));
  }

  /// Lists the best classes in scratch memory. Each then finds its place by counting the better
  /// ones.
  SOFTLANE_INLINE static void write_best(const Arguments& a, Team& team, Row& row,
                                         std::int64_t index) {
    if (a.picks == 0) return;
    const Real last = row.kth_largest(a.picks);
    std::int64_t above = 0;
    row.for_each(0, a.classes, [&](std::int64_t /*c*/, Real x) { above += x > last ? 1 : 0; });
    team.reduce<true>(above, [](std::int64_t& x, std::int64_t other) { x += other; });
    const std::int64_t last_tie = row.find_tie(last, a.picks - above - 1);
    const auto is_picked = [&](std::int64_t c, Real x) {
      return x > last || (x == last && c <= last_tie);
    };

    std::int64_t* const counts = a.scratch + device::block_index() * (kMostThreads + a.picks);
    std::int64_t* const listed = counts + kMostThreads;
    std::int64_t place = 0;
    row.for_each(0, a.classes, [&](std::int64_t c, Real x) { place += is_picked(c, x) ? 1 : 0; });
    device::store_global(counts + team.rank(), place);
    device::sync_block();
    place = 0;
    for (int i = 0; i < team.rank(); ++i) place += device::load_global<std::int64_t>(counts + i);
    row.for_each(0, a.classes, [&](std::int64_t c, Real x) {
      if (is_picked(c, x) && place < a.picks) device::store_global(listed + place++, c);
    });
    const double log_sum = core::log_sum_of(row.weigh(-core::Constants<Real>::kLargest));
    device::sync_block();
    for (std::int64_t i = team.rank(); i < a.picks; i += team.threads()) {
      const auto own = device::load_global<std::int64_t>(listed + i);
      const Real x = row.logit(own);
      std::int64_t better = 0;
      for (std::int64_t k = 0; k < a.picks; ++k) {
        const auto other = device::load_global<std::int64_t>(listed + k);
        const Real y = row.logit(other);
        better += y > x || (y == x && other < own) ? 1 : 0;
      }
      write_pick(a, index, better, own,
                 a.kind == core::SelectionKind::kTopLogits ? x : row.log_prob(x, log_sum));
    }
    // The block's next row uses the same scratch memory.
    device::sync_block();
  }

  SOFTLANE_INLINE static void refuse(const Arguments& a, const Team& team, std::int64_t row,
                                     const core::FoundFault& found) {
    const bool is_filter = a.kind == core::SelectionKind::kFilter;
    for (std::int64_t i = team.rank(); i < (is_filter ? a.classes : a.picks); i += team.threads()) {
      is_filter ? write_value(a, row, i, core::not_a_number<Real>())
                : write_pick(a, row, i, -1, core::not_a_number<double>());
    }
    if (team.rank() != 0 ||
        !device::claim(&a.fault->state, LabelFault::kNone, LabelFault::kWriting))
      return;
    device::store_global(&a.fault->position, row);
    device::store_global(&a.fault->of_row, found);
    device::store_global(&a.fault->selection, a.kind);
    device::publish(&a.fault->state, LabelFault::kWritten);
  }
};

}  // namespace softlane::cuda
