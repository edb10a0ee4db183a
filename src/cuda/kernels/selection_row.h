// The searches of sampling on a GPU: the `Row` of core/selection.h, and the draw.
//
// A threshold is found by histograms, each of which narrows a range of values 256-fold. Their
// counts and masses are integers, so atomic additions give the same bits in any order. Other masses
// are added a pack at a time, and the packs' sums in double. So the number of threads and blocks,
// which depends on the batch, moves a boundary only by the rounding of a double.
//
// All threads of the team get the same bits from each reduction, and so take the same branches.
#pragma once

#include "core/selection.h"
#include "cuda/kernels/fast_math.h"
#include "cuda/kernels/listed_row.h"
#include "cuda/kernels/scan.h"

namespace softlane::cuda {

template <class T>
class SelectionRow {
  using V = Pack<T>;
  using Real = typename V::Real;
  /// The hardware's exponential is well within the 1e-6 that filters and draws are held to.
  using Rough = Pack<T, std::is_same_v<Real, float> ? Accuracy::kFast : Accuracy::kExact>;
  using Count = std::uint64_t;
  /// It counts the numbers of type T from the row's maximum down.
  using Place = BitsOf<Real>;
  static constexpr int kBins = SelectionArguments::kBins;
  static constexpr int kBinsPerLane = kBins / kWarpSize;
  static constexpr Real kLowest = -core::Constants<Real>::kLargest;

 public:
  /// One thread of the team has it, and the others have a token of -1.
  struct Pick {
    std::int64_t token = -1;
    Real logit = 0;
  };

  SOFTLANE_INLINE SelectionRow(const SelectionArguments& a, Team& team, std::int64_t row)
      : a_(a), team_(team), row_(a, team, row, a.bins + kBins * int{sizeof(Count)}) {}

  SOFTLANE_INLINE ListedRow<T>& listed() { return row_; }

  /// Finds the maximum, and returns false for a bad row. It also guesses where searches will end:
  /// the least of the maxima of `rank` groups of threads has at least so many logits from it up.
  SOFTLANE_INLINE bool survey(std::int64_t rank) {
    RunningMaximum<T> own;
    SOFTLANE_NO_UNROLL
    for (int slice = 0; slice < row_.slices(); ++slice) {
      row_.hold(slice);
      const auto& holder = row_.held().holder();
      holder.for_each_pack([&](int slot, int /*position*/)
                               SOFTLANE_INLINE_LAMBDA { own.add(holder.input(0, slot)); });
    }
    int group = kWarpSize;
    while (group > 1 && group * rank > team_.threads() * team_.blocks()) group /= 2;
    Real largest = own.value();
    Team::reduce_lanes(largest, group, [](Real& x, Real other) { x = device::maximum(x, other); });
    struct Extremes {
      Real max;
      Real guess;
    } found{largest, largest};
    reduce(found, [](Extremes& x, const Extremes& other) {
      x = {device::maximum(x.max, other.max), device::minimum(x.guess, other.guess)};
    });
    max_ = found.max;
    guess_ = found.guess;
    return core::is_finite(max_);
  }

  /// Comes before anything that weighs logits.
  SOFTLANE_INLINE void set_temperature(double temperature) {
    temperature_ = temperature;
    rough_ = {max_, temperature};
    // The exponentials below this are 0, and their quotients might overflow.
    negligible_ = device::maximum(kLowest, max_ - 1024 * static_cast<Real>(temperature));
  }

  SOFTLANE_INLINE Real max() const { return max_; }

  SOFTLANE_INLINE Real kth_largest(std::int64_t k) {
    Count left = k - 1;
    return search(kLowest, left, false);
  }

  SOFTLANE_INLINE double mass_from(Real threshold) {
    double mass = 0;
    SOFTLANE_NO_UNROLL
    for (int slice = 0; slice < row_.slices(); ++slice) mass += own_mass(slice, threshold);
    reduce(mass, [](double& x, double other) { x += other; });
    unit_ = static_cast<Real>(0x1p61 / mass);
    return mass / rough_peak();
  }

  /// After mass_from() a threshold that is not above `lowest`.
  SOFTLANE_INLINE Real threshold_for(double mass, Real lowest) {
    auto left = static_cast<Count>(mass * rough_peak() * unit_);
    // A mass that is just reached is kept.
    if (left > 0) --left;
    return device::maximum(lowest, search(lowest, left, true));
  }

  SOFTLANE_INLINE core::Tempered<V> tempered() const { return {max_, temperature_}; }

  /// core::log_sum_of() the logits from the threshold up, with exact exponentials.
  SOFTLANE_INLINE double log_sum_from(Real threshold) {
    const core::Tempered<V> tempered = this->tempered();
    const Real lowest = device::maximum(threshold, negligible_);
    struct Mass {
      core::DoubleWord<double> below;
      std::int64_t maxima;
    } mass{};
    row_.for_each_from(threshold, [&](const V& x) SOFTLANE_INLINE_LAMBDA {
      V terms = zero_where(less(x, V(lowest)), tempered.term(x));
      if (largest_of(kLowest, x) == max_) [[unlikely]] {
        mass.maxima += static_cast<int>(sum_of_lanes(select(equal(x, V(max_)), V(1), V(0))));
        terms = zero_where(equal(x, V(max_)), terms);
      }
      mass.below = mass.below + double{sum_of_lanes(terms)};
    });
    reduce(mass, [](Mass& x, const Mass& other) {
      x = {x.below + other.below, x.maxima + other.maxima};
    });
    const core::DoubleWord<V> peak = tempered.peak();
    const auto below = core::normalized(mass.below) /
                       core::two_sum(double{peak.hi.lane[0]}, double{peak.lo.lane[0]});
    return core::log_sum_of({core::normalized(below + static_cast<double>(mass.maxima - 1))});
  }

  /// Draws among the logits from the threshold up. A `uniform` of 0 takes the first of them.
  /// Threads leave early, so it is the last thing that the team does together.
  SOFTLANE_INLINE Pick draw(Real threshold, double uniform) {
    const auto weights = [&](const V& x)
                             SOFTLANE_INLINE_LAMBDA { return terms_from(threshold, x); };
    // Lane i gets the mass of warp i.
    const auto weigh_warps = [&](int first_slice, int end_slice) SOFTLANE_INLINE_LAMBDA {
      double mass = 0;
      SOFTLANE_NO_UNROLL
      for (int slice = first_slice; slice < end_slice; ++slice) {
        mass += own_mass(slice, threshold);
      }
      return first_lanes(team_.warps(), team_.gather_warps(sum_over_warp(mass)));
    };
    double of_warps = weigh_warps(0, row_.slices());
    double left = sum_over_warp(of_warps);
    if (team_.is_cluster()) {
      const double of_blocks = first_lanes(team_.blocks(), team_.gather_blocks(a_.geometry, left));
      left = uniform * sum_over_warp(of_blocks);
      if (choose_lane(of_blocks, left).lane != team_.block()) return {};
    } else {
      left *= uniform;
    }
    if (row_.slices() > 1) {
      const int slice = choose_in_turn(
          row_.slices(), left, [&](int i) SOFTLANE_INLINE_LAMBDA { return weigh_warps(i, i + 1); },
          of_warps);
      row_.enter(slice, threshold);
    }
    if (choose_lane(of_warps, left).lane != team_.warp()) return {};

    double of_packs = 0;
    const int trips = (row_.listed() + kWarpSize - 1) / kWarpSize;
    const int trip = choose_in_turn(
        trips, left,
        [&](int i) SOFTLANE_INLINE_LAMBDA {
          const int own = i * kWarpSize + Team::lane();
          return own < row_.listed() ? double{sum_of_lanes(weights(row_.logits(row_.entry(own))))}
                                     : 0;
        },
        of_packs);
    const Choice<double> choice = choose_lane(of_packs, left);
    const int pack = row_.entry(trip * kWarpSize + choice.lane);
    const V x = row_.logits(pack);
    const double of_classes = own_lane(weights(x));
    // The pack's sum was rounded, which must not cost a small class its share.
    left = left / choice.mass * sum_over_warp(of_classes);
    if (choose_lane(of_classes, left).lane != Team::lane()) return {};
    return {row_.span().origin + pack * V::kSize + Team::lane(), own_lane(x)};
  }

  /// Calls `f(place, token, logit)` for each of the k best classes, with places from 0 to k - 1 in
  /// no order. Among equal logits, the first classes are the best.
  template <class F>
  SOFTLANE_INLINE void for_each_best(std::int64_t k, F&& f) {
    Count left = k - 1;
    const Real last = search(kLowest, left, false);
    const auto wanted_ties = static_cast<std::int64_t>(left + 1);
    // The logits above the last count in the high word, and its ties in the low one.
    const auto counts_in = [&](int i, auto&& each) SOFTLANE_INLINE_LAMBDA {
      Count count = 0;
      if (i >= row_.listed()) return count;
      const int pack = row_.entry(i);
      V x = row_.logits(pack);
      SOFTLANE_NO_UNROLL
      for (int at = pack * V::kSize; at < (pack + 1) * V::kSize; ++at, x = x.shifted_down(0)) {
        if (x.lane[0] < last || !row_.span().has(at)) continue;
        each(count, at, x.lane[0]);
        count += x.lane[0] > last ? Count{1} << 32U : 1;
      }
      return count;
    };
    const auto only_count = [](Count /*earlier*/, int /*at*/, Real /*x*/) {};
    std::int64_t above = 0;
    std::int64_t ties = 0;
    SOFTLANE_NO_UNROLL
    for (int slice = 0; slice < row_.slices(); ++slice) {
      row_.enter(slice, last);
      Count own = 0;
      SOFTLANE_NO_UNROLL
      for (int i = Team::lane(); i < row_.listed(); i += kWarpSize) own += counts_in(i, only_count);
      const Scan<Count> warps = scan_team(sum_over_warp(own));
      Count before = warps.before;
      SOFTLANE_NO_UNROLL
      for (int first = 0; first < row_.listed(); first += kWarpSize) {
        const Scan<Count> lanes = scan_warp(counts_in(first + Team::lane(), only_count));
        counts_in(first + Team::lane(), [&](Count earlier, int at, Real x) SOFTLANE_INLINE_LAMBDA {
          earlier += before + lanes.before;
          const std::int64_t tie = ties + static_cast<std::uint32_t>(earlier);
          if (x == last && tie >= wanted_ties) return;
          f(x > last ? above + static_cast<std::int64_t>(earlier >> 32U) : k - 1 - tie,
            row_.span().origin + at, x);
        });
        before += lanes.total;
      }
      above += static_cast<std::int64_t>(warps.total >> 32U);
      ties += static_cast<std::uint32_t>(warps.total);
    }
  }

 private:
  /// Over the whole team.
  template <class Value, class Join>
  SOFTLANE_INLINE void reduce(Value& value, Join join) {
    team_.template reduce<true>(value, join);
    if (team_.is_cluster()) team_.reduce_blocks(a_.geometry, value, join);
  }

  /// Over the team's warps, for a count that is the same throughout each.
  SOFTLANE_INLINE Scan<Count> scan_team(Count count) {
    const Scan<Count> warps = scan_warp(first_lanes(team_.warps(), team_.gather_warps(count)));
    const Count before = value_in_lane(warps.before, team_.warp());
    if (!team_.is_cluster()) return {before, warps.total};
    const Scan<Count> blocks =
        scan_warp(first_lanes(team_.blocks(), team_.gather_blocks(a_.geometry, warps.total)));
    return {before + value_in_lane(blocks.before, team_.block()), blocks.total};
  }

  template <class Value>
  SOFTLANE_INLINE static Value first_lanes(int lanes, Value value) {
    return Team::lane() < lanes ? value : 0;
  }

  /// Spreads a pack over the first lanes of a warp.
  SOFTLANE_INLINE static Real own_lane(const V& x) {
    Real own = 0;
    SOFTLANE_UNROLL
    for (int i = 0; i < V::kSize; ++i) own = i == Team::lane() ? x.lane[i] : own;
    return own;
  }

  /// As choose_lane(), but among parts that take a warp each to weigh. `chosen` gets what
  /// `masses_of(part)` gave for the part that is returned.
  template <class MassesOf>
  SOFTLANE_INLINE static int choose_in_turn(int parts, double& left, MassesOf&& masses_of,
                                            double& chosen) {
    int last = 0;
    double passed = 0;
    SOFTLANE_NO_UNROLL
    for (int part = 0; part < parts && left >= passed; ++part) {
      const double masses = masses_of(part);
      const double mass = sum_over_warp(masses);
      if (mass == 0) continue;
      left -= passed;
      passed = mass;
      last = part;
      chosen = masses;
    }
    return last;
  }

  SOFTLANE_INLINE double rough_peak() const { return core::rounded(rough_.peak()).lane[0]; }

  SOFTLANE_INLINE V terms_from(Real threshold, const V& x) const {
    return zero_where(less(x, V(device::maximum(threshold, negligible_))),
                      V(rough_.term(Rough(x))));
  }

  /// That of this thread's share of a slice, from the threshold up.
  SOFTLANE_INLINE double own_mass(int slice, Real threshold) {
    row_.enter(slice, threshold);
    double mass = 0;
    if (threshold == kLowest && rough_.is_moderate()) {
      // The one pass that takes every exponential has a loop of its own.
      row_.for_each_of_all([&](const V& x) SOFTLANE_INLINE_LAMBDA {
        mass += sum_of_lanes(rough_.term(Rough(maximum(x, V(negligible_))), true));
      });
    } else {
      row_.for_each_listed([&](const V& x) SOFTLANE_INLINE_LAMBDA {
        mass += sum_of_lanes(terms_from(threshold, x));
      });
    }
    return mass;
  }

  /// The keys of halves end in many zeros.
  static constexpr int kUnusedBits =
      std::is_same_v<T, BFloat16> ? 16 : (std::is_same_v<T, Float16> ? 13 : 0);

  /// Rounded down, for a number that T does not have.
  SOFTLANE_INLINE Place place_of(Real x) const {
    return (static_cast<Place>(core::key_of(max_)) - static_cast<Place>(core::key_of(x))) >>
           kUnusedBits;
  }

  SOFTLANE_INLINE Real number_at(Place place) const {
    const Place key = static_cast<Place>(core::key_of(max_)) - (place << kUnusedBits);
    return core::number_of<Real>(static_cast<std::make_signed_t<Place>>(key));
  }

  /// With the logits from `lowest` up laid end to end from the largest down, each as long as its
  /// mass or as 1, returns the one that has the point `left`, or -inf if that is past their end.
  /// `left` loses the length of all that are larger.
  SOFTLANE_INLINE Real search(Real lowest, Count& left, bool by_mass) {
    const Place end = place_of(lowest);
    Place first = 0;
    Place last = place_of(device::maximum(lowest, guess_));
    SOFTLANE_NO_UNROLL
    while (true) {
      const int shift = device::bit_width((last - first) / kBins);
      fill_bins(first, last, shift, by_mass);
      const int bin = choose_bin(left);
      if (bin < 0) {
        if (last == end) return -core::infinity<Real>();
        // The guess was too high.
        first = last + 1;
        last = end;
        continue;
      }
      first += static_cast<Place>(bin) << shift;
      if (shift == 0) return number_at(first);
      if ((last - first) >> shift != 0) last = first + (Place{1} << shift) - 1;
    }
  }

  SOFTLANE_INLINE int bin_address(int bin) const {
    return device::shared_start() + a_.bins + bin * int{sizeof(Count)};
  }

  SOFTLANE_INLINE void fill_bins(Place first, Place last, int shift, bool by_mass) {
    device::sync_block();
    SOFTLANE_NO_UNROLL
    for (int bin = 2 * team_.rank(); bin < kBins; bin += 2 * team_.threads()) {
      device::store_shared(bin_address(bin), Raw{});
    }
    device::sync_block();
    const Real high = number_at(first);
    const Real low = number_at(last);
    row_.for_each_from(low, [&](const V& x) SOFTLANE_INLINE_LAMBDA {
      const V lengths = by_mass ? terms_from(low, x) * V(unit_) : V(1);
      SOFTLANE_UNROLL
      for (int i = 0; i < V::kSize; ++i) {
        if (x.lane[i] < low || x.lane[i] > high) continue;
        const int bin = bin_address(static_cast<int>((place_of(x.lane[i]) - first) >> shift));
        // Shared memory adds 32 bits at a time.
        const auto length = static_cast<Count>(lengths.lane[i]);
        const auto low_word = static_cast<std::uint32_t>(length);
        const Count sum = length + device::add_shared(bin, low_word);
        if (sum >> 32U != 0) device::add_shared(bin + 4, static_cast<std::uint32_t>(sum >> 32U));
      }
    });
    device::sync_block();
  }

  /// As choose_lane(), for the bins of all blocks together. Past their end it returns -1.
  SOFTLANE_INLINE int choose_bin(Count& left) {
    int first = 0;
    // First among groups of bins, and then within one.
    SOFTLANE_NO_UNROLL
    for (int size = kBinsPerLane;; size = 1) {
      Count length = 0;
      const int own = first + Team::lane() * size;
      SOFTLANE_NO_UNROLL
      for (int bin = own; bin < own + size && bin < kBins; ++bin) {
        length += device::load_shared<Count>(bin_address(bin));
      }
      const Choice<Count> choice = choose_lane(team_.add_over_blocks(a_.geometry, length), left);
      if (left >= choice.mass) {
        left -= choice.mass;
        return -1;
      }
      first += choice.lane * size;
      if (size == 1) return first;
    }
  }

  const SelectionArguments& a_;
  Team& team_;
  ListedRow<T> row_;
  Real max_;
  Real guess_;
  double temperature_;
  Real negligible_;
  core::Tempered<Rough> rough_;
  /// Turns terms into integers whose sum has 61 bits.
  Real unit_ = 0;
};

}  // namespace softlane::cuda
